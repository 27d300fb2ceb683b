package quota_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAWindowRunsFromFirstUse(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 3, func(t *testing.T, p *rig.Process) {
		assert.Equal(t, rediscaps.Counter{Key: rig.ShopKey("hourly", "acme"), Max: 3, Window: time.Hour}, p.CounterOf(rig.Acme, "hourly"))
		p.Shop.Advance(10 * time.Minute)
		for range 3 {
			p.MustCreate(rig.Acme, 1)
			p.Shop.Advance(20 * time.Minute)
			p.MustCreate(rig.Acme, 2)

			refusal := p.MustRefuse(rig.Acme)
			assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
			assert.Equal(t, 40, rig.MinutesLeft(refusal.RetryAfter))
			assert.Equal(t, rediscaps.Counter{
				Key: rig.ShopKey("hourly", "acme"), Max: 3, Used: 3, Window: time.Hour, ResetsIn: refusal.RetryAfter,
			}, refusal.Counter)
			assert.Zero(t, p.MustRefuse(rig.Acme.N(4)).RetryAfter, "it can never fit")

			p.Shop.Advance(39 * time.Minute)
			p.MustRefuse(rig.Acme)
			p.Shop.Advance(time.Minute)
			assert.EqualValues(t, 3, p.MustAvailable(rig.Acme))
		}
	})
}

func TestAWindowGivesNothingBack(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 4, func(t *testing.T, p *rig.Process) {
		require.NoError(t, p.MustReserve(rig.Acme).Cancel(t.Context()))
		require.NoError(t, p.MustReserve(rig.Acme.N(2)).CommitN(t.Context(), 1))
		require.ErrorIs(t, p.Release(t.Context(), rig.Acme), rediscaps.ErrConfig)
		assert.Zero(t, rig.ReservationsIn(p.Shop))

		p.MustReserve(rig.Acme)
		p.Shop.Advance(2 * rig.Lease)
		require.NoError(t, p.Refresh(t.Context(), rig.Acme))
		assert.EqualValues(t, 4, p.MustRefuse(rig.Acme).Counter.Used)
	})
}

func TestARepeatedReserveChargesAWindowOnce(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 2, func(t *testing.T, p *rig.Process) {
		r := p.MustReserve(rig.Acme)
		p.Last("reserve")()
		require.NoError(t, r.Commit(t.Context()))
		p.Last("reserve")() // The commit has left no reservation to know it by.
		assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))

		p.Once("reserve", func(send func() error) error {
			_ = send() // Its reply is lost.
			return send()
		})
		p.MustCreate(rig.Acme, 1)
		assert.EqualValues(t, 2, p.MustRefuse(rig.Acme).Counter.Used)
	})
}

func TestRacingCallersFillAWindowExactly(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 30, func(t *testing.T, p *rig.Process) {
		for range 2 {
			assert.Equal(t, 30, rig.Granted(t, rig.Together(100, func(int) error { return p.Create(rig.Acme) })))
			p.Shop.Advance(time.Hour)
		}
	})
}

func TestACreateThatOutlivesItsWindowCommits(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 1, func(t *testing.T, p *rig.Process) {
		r := p.MustReserve(rig.Acme)
		p.Shop.Advance(time.Hour)
		require.NoError(t, r.Extend(t.Context()))
		require.NoError(t, r.Commit(t.Context()))
		assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	})
}

func TestAbandonedReservationsDoNotPileUpInAWindow(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 5, func(t *testing.T, p *rig.Process) {
		for range 4 {
			p.MustReserve(rig.Acme)
			p.Shop.Advance(time.Hour)
		}
		assert.LessOrEqual(t, rig.ReservationsIn(p.Shop), 1)
	})
}

func TestAWindowRestartsWhenRedisLosesIt(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 1, func(t *testing.T, p *rig.Process) {
		r := p.MustReserve(rig.Acme)
		p.Shop.Flush()
		p.MustCreate(rig.Acme, 1)
		require.NoError(t, r.Commit(t.Context()))
		p.MustRefuse(rig.Acme)
	})
}

func TestAChangeOfPlanKeepsAWindowsUsage(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(2))
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 2)

	s.SetPlan("acme", 3)
	s.Advance(rig.RecheckAfter)
	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)

	s.SetPlan("acme", rediscaps.Unlimited)
	require.NoError(t, p.Refresh(t.Context(), rig.Acme))
	p.MustCreate(rig.Acme, 2)

	s.SetPlan("acme", 4)
	s.Advance(rig.RefreshEvery)
	c := p.MustRefuse(rig.Acme).Counter
	assert.Equal(t, []int64{4, 5}, []int64{c.Max, c.Used})
	assert.Zero(t, s.Table.Calls())
}

func TestAWindowFailsClosedWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 5, func(t *testing.T, p *rig.Process) {
		r := p.MustReserve(rig.Acme)
		p.SetDown(true)
		_, err := p.Available(t.Context(), rig.Acme)
		for _, err := range []error{err, p.Create(rig.Acme)} {
			require.ErrorIs(t, err, rediscaps.ErrUnavailable)
			assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
		}
		require.NoError(t, r.Commit(t.Context()), "it was charged on admission")
		p.SetDown(false)
		assert.EqualValues(t, 4, p.MustAvailable(rig.Acme))
	})
}

func TestAnUnlimitedWindowNeedsNoRedis(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, rediscaps.Unlimited, func(t *testing.T, p *rig.Process) {
		p.SetDown(true)
		p.MustCreate(rig.Acme, 2)
		assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(rig.Acme))
	})
}

func TestFailOpenSkipsOnlyItsWindowAndOnlyWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.AsFailOpen(rig.Hourly(1)), rig.Projects(3))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, "hourly", p.RefusedBy(rig.Acme))

	p.SetDown(true)
	assert.Equal(t, rig.ByLimit{"projects": 1}, p.Taken(rig.Acme))
	p.MustCreate(rig.Acme, 2)
	assert.Equal(t, "projects", p.RefusedBy(rig.Acme))
	assert.NotEmpty(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback))

	p.SetDown(false)
	assert.Equal(t, rig.ByLimit{"hourly": 1, "projects": 3}, p.Taken(rig.Acme))
}

func TestFailOpenHoldsUnderRequireRedis(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.AsFailOpen(rig.Hourly(0))).Start(rig.RequireRedis)
	p.SetDown(true)
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(rig.Acme))
}

func TestFailOpenDoesNotCoverAFailingMaxFunc(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.AsFailOpen(rig.Hourly(5))).Start(func(cfg *rediscaps.CountConfig) {
		cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return 0, rig.ErrDatabase }
	})
	err := p.Create(rig.Acme)
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, rig.ErrDatabase)
}

func TestReleaseAndCommitNPassOverAWindow(t *testing.T) {
	t.Parallel()
	perAddress := rediscaps.Limit{Namespace: "shop", Name: "rate", Max: 9, Window: time.Hour, Variables: []string{"ip"}}
	s := rig.NewShop(t, rig.Projects(5), perAddress)
	p := s.Start()
	r := p.MustReserve(rig.Acme.N(5).NFor("rate", 1).With("ip", "::1"))
	s.Table.Insert(rig.Acme.N(4))
	require.NoError(t, r.CommitN(t.Context(), 4))
	assert.EqualValues(t, 4, p.CounterOf(rig.Acme, "projects").Used)

	p.MustDelete(rig.Acme)
	assert.EqualValues(t, 3, p.CounterOf(rig.Acme, "projects").Used)
}
