package rediscaps_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// eachWindowKind runs a test on an hourly limit from Max, and from a MaxFunc,
// with which the key outlives the window.
func eachWindowKind(t *testing.T, limit int64, test func(t *testing.T, p *process)) {
	t.Run("from Max", func(t *testing.T) { test(t, newShop(t, hourly(limit)).start(withCounter(nil))) })
	t.Run("from MaxFunc", func(t *testing.T) {
		s := newShop(t, hourly(0))
		s.setPlan("acme", limit)
		test(t, s.start(withCounter(nil), s.withPlans, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = 15 * time.Minute }))
	})
}

// minutesLeft rounds up, which hides the real time that passes on a real server.
func minutesLeft(d time.Duration) int { return int((d + time.Minute - 1) / time.Minute) }

func TestAWindowRunsFromFirstUse(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 3, func(t *testing.T, p *process) {
		assert.Equal(t, rediscaps.Counter{Key: shopKey("hourly", "acme"), Max: 3, Window: time.Hour}, p.counter(acme, "hourly"))
		p.shop.advance(10 * time.Minute)
		for range 3 {
			p.mustCreate(acme, 1)
			p.shop.advance(20 * time.Minute)
			p.mustCreate(acme, 2)

			refusal := p.mustRefuse(acme)
			assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
			assert.Equal(t, 40, minutesLeft(refusal.RetryAfter))
			assert.Equal(t, rediscaps.Counter{
				Key: shopKey("hourly", "acme"), Max: 3, Used: 3, Window: time.Hour, ResetsIn: refusal.RetryAfter,
			}, refusal.Counter)
			assert.Zero(t, p.mustRefuse(acme.N(4)).RetryAfter, "it can never fit")

			p.shop.advance(39 * time.Minute)
			p.mustRefuse(acme)
			p.shop.advance(time.Minute)
			assert.EqualValues(t, 3, p.available(acme))
		}
	})
}

func TestAWindowGivesNothingBack(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 4, func(t *testing.T, p *process) {
		require.NoError(t, p.mustReserve(acme).Cancel(t.Context()))
		require.NoError(t, p.mustReserve(acme.N(2)).CommitN(t.Context(), 1))
		require.ErrorIs(t, p.Release(t.Context(), acme), rediscaps.ErrConfig)
		assert.Zero(t, reservationsIn(p.shop))

		p.mustReserve(acme)
		p.shop.advance(2 * lease)
		require.NoError(t, p.Refresh(t.Context(), acme))
		assert.EqualValues(t, 4, p.mustRefuse(acme).Counter.Used)
	})
}

func TestARepeatedReserveChargesAWindowOnce(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 2, func(t *testing.T, p *process) {
		r := p.mustReserve(acme)
		p.last("reserve")()
		require.NoError(t, r.Commit(t.Context()))
		p.last("reserve")() // The commit has left no reservation to know it by.
		assert.EqualValues(t, 1, p.available(acme))

		p.once("reserve", func(send func() error) error {
			_ = send() // Its reply is lost.
			return send()
		})
		p.mustCreate(acme, 1)
		assert.EqualValues(t, 2, p.mustRefuse(acme).Counter.Used)
	})
}

func TestRacingCallersFillAWindowExactly(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 30, func(t *testing.T, p *process) {
		for range 2 {
			assert.Equal(t, 30, granted(t, together(100, func(int) error { return p.create(acme) })))
			p.shop.advance(time.Hour)
		}
	})
}

func TestACreateThatOutlivesItsWindowCommits(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 1, func(t *testing.T, p *process) {
		r := p.mustReserve(acme)
		p.shop.advance(time.Hour)
		require.NoError(t, r.Extend(t.Context()))
		require.NoError(t, r.Commit(t.Context()))
		assert.EqualValues(t, 1, p.available(acme))
	})
}

func TestAbandonedReservationsDoNotPileUpInAWindow(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 5, func(t *testing.T, p *process) {
		for range 4 {
			p.mustReserve(acme)
			p.shop.advance(time.Hour)
		}
		assert.LessOrEqual(t, reservationsIn(p.shop), 1)
	})
}

func TestAWindowRestartsWhenRedisLosesIt(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 1, func(t *testing.T, p *process) {
		r := p.mustReserve(acme)
		p.shop.flush()
		p.mustCreate(acme, 1)
		require.NoError(t, r.Commit(t.Context()))
		p.mustRefuse(acme)
	})
}

func TestAChangeOfPlanKeepsAWindowsUsage(t *testing.T) {
	t.Parallel()
	s := newShop(t, hourly(2))
	p := s.start(s.withPlans)
	p.mustCreate(acme, 2)

	s.setPlan("acme", 3)
	s.advance(recheckAfter)
	p.mustCreate(acme, 1)
	p.mustRefuse(acme)

	s.setPlan("acme", rediscaps.Unlimited)
	require.NoError(t, p.Refresh(t.Context(), acme))
	p.mustCreate(acme, 2)

	s.setPlan("acme", 4)
	s.advance(refreshEvery)
	c := p.mustRefuse(acme).Counter
	assert.Equal(t, []int64{4, 5}, []int64{c.Max, c.Used})
	assert.Zero(t, s.table.Calls())
}

func TestAWindowFailsClosedWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, 5, func(t *testing.T, p *process) {
		r := p.mustReserve(acme)
		p.setDown(true)
		_, err := p.Available(t.Context(), acme)
		for _, err := range []error{err, p.create(acme)} {
			require.ErrorIs(t, err, rediscaps.ErrUnavailable)
			assert.Equal(t, http.StatusServiceUnavailable, rediscaps.StatusCode(err))
		}
		require.NoError(t, r.Commit(t.Context()), "it was charged on admission")
		p.setDown(false)
		assert.EqualValues(t, 4, p.available(acme))
	})
}

func TestAnUnlimitedWindowNeedsNoRedis(t *testing.T) {
	t.Parallel()
	eachWindowKind(t, rediscaps.Unlimited, func(t *testing.T, p *process) {
		p.setDown(true)
		p.mustCreate(acme, 2)
		assert.Equal(t, rediscaps.Unlimited, p.available(acme))
	})
}

func TestFailOpenSkipsOnlyItsWindowAndOnlyWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := newShop(t, asFailOpen(hourly(1)), projects(3))
	p := s.start()
	p.mustCreate(acme, 1)
	assert.Equal(t, "hourly", p.refusedBy(acme))

	p.setDown(true)
	assert.Equal(t, byLimit{"projects": 1}, p.taken(acme))
	p.mustCreate(acme, 2)
	assert.Equal(t, "projects", p.refusedBy(acme))
	assert.NotEmpty(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback))

	p.setDown(false)
	assert.Equal(t, byLimit{"hourly": 1, "projects": 3}, p.taken(acme))
}

func TestFailOpenHoldsUnderRequireRedis(t *testing.T) {
	t.Parallel()
	p := newShop(t, asFailOpen(hourly(0))).start(requireRedis)
	p.setDown(true)
	p.mustCreate(acme, 1)
	assert.Equal(t, rediscaps.Unlimited, p.available(acme))
}

func TestFailOpenDoesNotCoverAFailingMaxFunc(t *testing.T) {
	t.Parallel()
	p := newShop(t, asFailOpen(hourly(5))).start(func(cfg *rediscaps.CountConfig) {
		cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return 0, errDatabase }
	})
	err := p.create(acme)
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, errDatabase)
}

func TestReleaseAndCommitNPassOverAWindow(t *testing.T) {
	t.Parallel()
	perAddress := rediscaps.Limit{Namespace: "shop", Name: "rate", Max: 9, Window: time.Hour, Variables: []string{"ip"}}
	s := newShop(t, projects(5), perAddress)
	p := s.start()
	r := p.mustReserve(acme.N(5).NFor("rate", 1).With("ip", "::1"))
	s.table.Insert(acme.N(4))
	require.NoError(t, r.CommitN(t.Context(), 4))
	assert.EqualValues(t, 4, p.counter(acme, "projects").Used)

	p.mustDelete(acme)
	assert.EqualValues(t, 3, p.counter(acme, "projects").Used)
}
