package quota_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func onTrial(limit int64) rediscaps.Limit { return rig.AsShadow(rig.CapNamed("trial", limit)) }

// trialCounter counts the limit "trial" with counter, and others in the table.
func trialCounter(s *rig.Shop, counter func() (int64, error)) func(*rediscaps.CountConfig) {
	return rig.WithCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		if key.Limit == "trial" {
			return counter()
		}
		return s.Count(ctx, key)
	})
}

// stuckTrial has the count of "trial" wait at a gate. Timeout is also the longest
// wait for a shadow; should it pass for Redis too, Counter decides the same.
func stuckTrial(s *rig.Shop) (*rig.Gate, func(*rediscaps.CountConfig)) {
	stuck := rig.NewGate(s.T)
	return stuck, func(cfg *rediscaps.CountConfig) {
		cfg.Timeout, cfg.CallbackTimeout = 2*time.Second, time.Hour
		trialCounter(s, func() (int64, error) {
			stuck.Pass()
			return 0, rig.ErrDatabase
		})(cfg)
	}
}

func TestAShadowCountsAndReportsButNeverRefuses(t *testing.T) {
	t.Parallel()
	for name, shadow := range map[string]rediscaps.Limit{
		"a cap": onTrial(2), "a global cap": rig.AsGlobal(onTrial(2)), "a window": rig.AsShadow(rig.Hourly(2)),
	} {
		t.Run(name, func(t *testing.T) {
			p := rig.NewShop(t, shadow, rig.Projects(5)).Start()
			p.MustCreate(rig.Acme, 4)
			assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
			assert.Equal(t, rig.ByLimit{shadow.Name: 4, "projects": 4}, p.Taken(rig.Acme))

			p.MustCreate(rig.Acme, 1)
			assert.Equal(t, "projects", p.RefusedBy(rig.Acme))
			var reached []int64
			for _, e := range p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeShadowRefused) {
				assert.True(t, e.Shadow)
				assert.Equal(t, shadow.Name, e.Counter.Key.Limit)
				reached = append(reached, e.Counter.Used+e.Counter.Reserved)
			}
			assert.Equal(t, []int64{3, 4, 5}, reached)
		})
	}
}

func TestAShadowTakesDeletesIntoAccount(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, onTrial(2)).Start()
	p.MustCreate(rig.Acme, 2)
	p.MustDelete(rig.Acme)
	p.MustCreate(rig.Acme, 1)
	assert.Empty(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeShadowRefused))
	assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(rig.Acme))
}

func TestAShadowThatCannotBeCountedFailsNothing(t *testing.T) {
	t.Parallel()
	for name, counter := range map[string]func() (int64, error){
		"an error":   func() (int64, error) { return 0, rig.ErrDatabase },
		"a 404":      func() (int64, error) { return 0, rediscaps.WithStatus(rig.ErrDatabase, 404) },
		"a negative": func() (int64, error) { return -1, nil },
		"a panic":    func() (int64, error) { panic("boom") },
	} {
		t.Run(name, func(t *testing.T) {
			for _, shadow := range []rediscaps.Limit{onTrial(0), rig.AsGlobal(onTrial(0))} {
				s := rig.NewShop(t, shadow, rig.Projects(4))
				p := s.Start(trialCounter(s, counter))
				p.MustCreate(rig.Acme, 3)
				assert.Equal(t, rig.ByLimit{"projects": 3}, p.Taken(rig.Acme))
				assert.NotEmpty(t, p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeFailed))

				p.SetDown(true)
				p.MustCreate(rig.Acme, 1)
				assert.Equal(t, "projects", p.RefusedBy(rig.Acme))
			}
		})
	}
}

func TestASlowShadowIsNotWaitedFor(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"with Redis": false, "in an outage": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := rig.NewShop(t, onTrial(0), rig.Projects(2))
			stuck, slow := stuckTrial(s)
			p := s.Start(slow)
			p.SetDown(down)
			for range 2 {
				require.NoError(t, rig.Background(t, func() error { return p.Create(rig.Acme) })())
			}
			stuck.Await()
			assert.Equal(t, "projects", p.RefusedBy(rig.Acme))
		})
	}
}

func TestSlowShadowsLeaveCallbacksForTheEnforcedLimits(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.OnlyIf(onTrial(0), rediscaps.Has("gpu")), rig.OnlyIf(rig.Projects(2), rediscaps.Has("cpu")))
	stuck, slow := stuckTrial(s)
	p := s.Start(slow, func(cfg *rediscaps.CountConfig) { cfg.MaxCallbacks = 1 })
	p.MustCreate(rig.Acme.With("gpu", "1"), 1)
	stuck.Await()
	require.NoError(t, rig.Background(t, func() error { return p.Create(rig.Acme.With("cpu", "1")) })())
}

func TestAShadowThatCannotBeMatchedIsOnlyReported(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.SplitBy(onTrial(0), "user"), rig.Projects(5)).Start()
	p.MustCreate(rig.Acme, 1)
	p.MustCreate(rig.Acme.With("user", strings.Repeat("x", rediscaps.MaxIDLength+1)), 1)
	failures := p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFailed)
	require.Len(t, failures, 2)
	assert.True(t, failures[0].Shadow)
	require.ErrorContains(t, failures[0].Err, `needs the attribute "user"`)
	require.ErrorIs(t, failures[1].Err, rediscaps.ErrInvalid)

	p.MustDelete(rig.Acme)
	assert.EqualValues(t, 4, p.MustAvailable(rig.Acme))
}

func TestAShadowFailsNothingWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, onTrial(0), rig.AsShadow(rig.Hourly(0)), rig.AsGlobal(rig.AsShadow(rig.Projects(0))))
	for _, p := range []*rig.Process{s.Start(), s.Start(rig.RequireRedis), s.Start(s.WithPlans)} {
		before := p.MustReserve(rig.Acme)
		p.SetDown(true)
		require.NoError(t, before.Extend(t.Context()))
		require.NoError(t, before.Grow(t.Context(), 1))
		require.NoError(t, before.Commit(t.Context()))
		require.NoError(t, p.MustReserve(rig.Acme).Commit(t.Context()))
		assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(rig.Acme))
		p.SetDown(false)
	}
}

func TestAShadowNeverGivesAnOverrun(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, onTrial(0))
	r := s.Start().MustReserve(rig.Acme)
	s.Flush()
	s.Table.Insert(rig.Acme)
	require.NoError(t, r.Extend(t.Context()))
	require.NoError(t, r.Commit(t.Context()))
}

func TestAShadowDoesNotMakeAReservationAmbiguous(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.CapNamed("bytes", 100), onTrial(1)).Start()
	r := p.MustReserve(rig.FileOf(10))
	require.NoError(t, r.Grow(t.Context(), 10))
	p.Shop.Table.Insert(rig.FileOf(15))
	require.NoError(t, r.CommitN(t.Context(), 15))
	assert.Equal(t, rig.ByLimit{"bytes": 15, "trial": 1}, p.Taken(rig.Acme))
}

func TestEnforcingAShadowKeepsItsCount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.AsShadow(rig.Hourly(2)), onTrial(3))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)

	// These pass while the cap cannot be recounted.
	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("trial", "acme")))
	s.Table.SetError(rig.ErrDatabase)
	p.MustCreate(rig.Acme, 2)
	s.Table.SetError(nil)
	s.Advance(rig.RecheckAfter)

	p.MustSetLimits(rig.Hourly(2), onTrial(3))
	assert.EqualValues(t, 3, p.MustRefuse(rig.Acme).Counter.Used)
	p.MustSetLimits(rig.AsShadow(rig.Hourly(2)), rig.CapNamed("trial", 3))
	assert.EqualValues(t, 3, p.MustRefuse(rig.Acme).Counter.Used)
}
