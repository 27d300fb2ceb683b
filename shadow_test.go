package rediscaps_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func onTrial(limit int64) rediscaps.Limit { return asShadow(capNamed("trial", limit)) }

// trialCounter counts the limit "trial" with counter, and others in the table.
func trialCounter(s *shop, counter func() (int64, error)) func(*rediscaps.CountConfig) {
	return withCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		if key.Limit == "trial" {
			return counter()
		}
		return s.count(ctx, key)
	})
}

// stuckTrial has the count of "trial" wait at a gate. Timeout is also the longest
// wait for a shadow; should it pass for Redis too, Counter decides the same.
func stuckTrial(s *shop) (*gate, func(*rediscaps.CountConfig)) {
	stuck := newGate(s.t)
	return stuck, func(cfg *rediscaps.CountConfig) {
		cfg.Timeout, cfg.CallbackTimeout = 100*time.Millisecond, time.Hour
		trialCounter(s, func() (int64, error) {
			stuck.pass()
			return 0, errDatabase
		})(cfg)
	}
}

func TestAShadowCountsAndReportsButNeverRefuses(t *testing.T) {
	t.Parallel()
	for name, shadow := range map[string]rediscaps.Limit{
		"a cap": onTrial(2), "a global cap": asGlobal(onTrial(2)), "a window": asShadow(hourly(2)),
	} {
		t.Run(name, func(t *testing.T) {
			p := newShop(t, shadow, projects(5)).start()
			p.mustCreate(acme, 4)
			assert.EqualValues(t, 1, p.available(acme))
			assert.Equal(t, byLimit{shadow.Name: 4, "projects": 4}, p.taken(acme))

			p.mustCreate(acme, 1)
			assert.Equal(t, "projects", p.refusedBy(acme))
			var reached []int64
			for _, e := range p.events.of(rediscaps.OpReserve, rediscaps.OutcomeShadowRefused) {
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
	p := newShop(t, onTrial(2)).start()
	p.mustCreate(acme, 2)
	p.mustDelete(acme)
	p.mustCreate(acme, 1)
	assert.Empty(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeShadowRefused))
	assert.Equal(t, rediscaps.Unlimited, p.available(acme))
}

func TestAShadowThatCannotBeCountedFailsNothing(t *testing.T) {
	t.Parallel()
	for name, counter := range map[string]func() (int64, error){
		"an error":   func() (int64, error) { return 0, errDatabase },
		"a 404":      func() (int64, error) { return 0, rediscaps.WithStatus(errDatabase, 404) },
		"a negative": func() (int64, error) { return -1, nil },
		"a panic":    func() (int64, error) { panic("boom") },
	} {
		t.Run(name, func(t *testing.T) {
			for _, shadow := range []rediscaps.Limit{onTrial(0), asGlobal(onTrial(0))} {
				s := newShop(t, shadow, projects(4))
				p := s.start(trialCounter(s, counter))
				p.mustCreate(acme, 3)
				assert.Equal(t, byLimit{"projects": 3}, p.taken(acme))
				assert.NotEmpty(t, p.events.of(rediscaps.OpRecount, rediscaps.OutcomeFailed))

				p.setDown(true)
				p.mustCreate(acme, 1)
				assert.Equal(t, "projects", p.refusedBy(acme))
			}
		})
	}
}

func TestASlowShadowIsNotWaitedFor(t *testing.T) {
	t.Parallel()
	for _, down := range []bool{false, true} {
		s := newShop(t, onTrial(0), projects(2))
		stuck, slow := stuckTrial(s)
		p := s.start(slow)
		p.setDown(down)
		for range 2 {
			require.NoError(t, background(t, func() error { return p.create(acme) })())
		}
		stuck.await()
		assert.Equal(t, "projects", p.refusedBy(acme))
	}
}

func TestSlowShadowsLeaveCallbacksForTheEnforcedLimits(t *testing.T) {
	t.Parallel()
	s := newShop(t, onlyIf(onTrial(0), rediscaps.Has("gpu")), onlyIf(projects(2), rediscaps.Has("cpu")))
	stuck, slow := stuckTrial(s)
	p := s.start(slow, func(cfg *rediscaps.CountConfig) { cfg.MaxCallbacks = 1 })
	p.mustCreate(acme.With("gpu", "1"), 1)
	stuck.await()
	require.NoError(t, background(t, func() error { return p.create(acme.With("cpu", "1")) })())
}

func TestAShadowThatCannotBeMatchedIsOnlyReported(t *testing.T) {
	t.Parallel()
	p := newShop(t, splitBy(onTrial(0), "user"), projects(5)).start()
	p.mustCreate(acme, 1)
	p.mustCreate(acme.With("user", strings.Repeat("x", rediscaps.MaxIDLength+1)), 1)
	failures := p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFailed)
	require.Len(t, failures, 2)
	assert.True(t, failures[0].Shadow)
	require.ErrorContains(t, failures[0].Err, `needs the attribute "user"`)
	require.ErrorIs(t, failures[1].Err, rediscaps.ErrInvalid)

	p.mustDelete(acme)
	assert.EqualValues(t, 4, p.available(acme))
}

func TestAShadowFailsNothingWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := newShop(t, onTrial(0), asShadow(hourly(0)), asGlobal(asShadow(projects(0))))
	for _, p := range []*process{s.start(), s.start(requireRedis), s.start(s.withPlans)} {
		before := p.mustReserve(acme)
		p.setDown(true)
		require.NoError(t, before.Extend(t.Context()))
		require.NoError(t, before.Grow(t.Context(), 1))
		require.NoError(t, before.Commit(t.Context()))
		require.NoError(t, p.mustReserve(acme).Commit(t.Context()))
		assert.Equal(t, rediscaps.Unlimited, p.available(acme))
		p.setDown(false)
	}
}

func TestAShadowNeverGivesAnOverrun(t *testing.T) {
	t.Parallel()
	s := newShop(t, onTrial(0))
	r := s.start().mustReserve(acme)
	s.flush()
	s.table.Insert(acme)
	require.NoError(t, r.Extend(t.Context()))
	require.NoError(t, r.Commit(t.Context()))
}

func TestAShadowDoesNotMakeAReservationAmbiguous(t *testing.T) {
	t.Parallel()
	p := newShop(t, capNamed("bytes", 100), onTrial(1)).start()
	r := p.mustReserve(fileOf(10))
	require.NoError(t, r.Grow(t.Context(), 10))
	p.shop.table.Insert(fileOf(15))
	require.NoError(t, r.CommitN(t.Context(), 15))
	assert.Equal(t, byLimit{"bytes": 15, "trial": 1}, p.taken(acme))
}

func TestEnforcingAShadowKeepsItsCount(t *testing.T) {
	t.Parallel()
	s := newShop(t, asShadow(hourly(2)), onTrial(3))
	p := s.start()
	p.mustCreate(acme, 1)

	// These pass while the cap cannot be recounted.
	require.NoError(t, p.Reset(t.Context(), shopKey("trial", "acme")))
	s.table.SetError(errDatabase)
	p.mustCreate(acme, 2)
	s.table.SetError(nil)
	s.advance(recheckAfter)

	p.mustSetLimits(hourly(2), onTrial(3))
	assert.EqualValues(t, 3, p.mustRefuse(acme).Counter.Used)
	p.mustSetLimits(asShadow(hourly(2)), capNamed("trial", 3))
	assert.EqualValues(t, 3, p.mustRefuse(acme).Counter.Used)
}
