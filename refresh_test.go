package rediscaps_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// Refresh waits for a recount that began after it, and holds nobody up meanwhile.

func TestCreatesAreDecidedWhileRefreshesKeepComing(t *testing.T) {
	t.Parallel()
	for name, warm := range map[string]bool{"with a count": true, "with no count yet": false} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(3))
			slow := withCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
				defer time.Sleep(50 * time.Millisecond)
				return s.table.Counter(ctx, key)
			})
			p, billing := s.start(slow), s.start(slow)
			if warm {
				require.EqualValues(t, 3, p.available(acme))
			}
			var stop atomic.Bool
			refreshed := make(chan error, 1)
			go func() {
				var waits []func() error
				for !stop.Load() {
					waits = append(waits, background(t, func() error { return billing.Refresh(t.Context(), acme) }))
					time.Sleep(30 * time.Millisecond)
				}
				for _, wait := range waits {
					assert.NoError(t, wait())
				}
				close(refreshed)
			}()
			defer func() { assert.NoError(t, receive(t, refreshed)) }()
			defer stop.Store(true)

			eventually(t, "a Refresh has returned", func() bool {
				return !warm || len(billing.events.of(rediscaps.OpRefresh, rediscaps.OutcomeOK)) > 0
			})
			p.mustCreate(acme, 3)
			p.mustRefuse(acme)
		})
	}
}

func TestTheOldNumbersServeWhileRefreshRecounts(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p, billing := s.start(), s.start(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour })
	p.mustCreate(acme, 1)
	counting := s.holdCount()
	refreshed := background(t, func() error { return billing.Refresh(t.Context(), acme) })
	counting.await()
	require.NoError(t, background(t, func() error { return p.create(acme) })())
	counting.open()
	require.NoError(t, refreshed())
	assert.EqualValues(t, 3, p.available(acme))
}

func TestRefreshHoldsThoughAnOlderRecountWasRunning(t *testing.T) {
	t.Parallel()
	for _, where := range []string{"in this process", "in another"} {
		for name, older := range map[string]error{"succeeds": nil, "fails": errDatabase} {
			t.Run(where+", and "+name, func(t *testing.T) {
				s := newShop(t, projects(5))
				recounter := s.start(s.withPlans)
				billing := recounter
				if where == "in another" {
					billing = s.start(s.withPlans)
				}
				recounter.mustCreate(acme, 1)
				s.table.SetError(older)
				finish := startHeldRecount(recounter, recheckAfter)
				s.table.SetError(nil)

				s.table.Insert(acme)
				s.setPlan("acme", 2)
				refreshed := billing.startRefresh(t.Context())
				finish()
				require.NoError(t, refreshed())

				s.table.SetError(errDatabase) // The numbers are there already.
				c := s.start(s.withPlans).mustRefuse(acme).Counter
				assert.Equal(t, []int64{2, 2}, []int64{c.Max, c.Used})
				assert.Empty(t, recounter.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
			})
		}
	}
}

// startRefresh returns once a Refresh of acme has gone to Redis.
func (p *process) startRefresh(ctx context.Context) (wait func() error) {
	trips := func() int {
		p.mu.Lock()
		defer p.mu.Unlock()
		return len(p.trips)
	}
	before := trips()
	wait = background(p.shop.t, func() error { return p.Refresh(ctx, acme) })
	eventually(p.shop.t, "Refresh has begun", func() bool { return trips() > before })
	time.Sleep(10 * time.Millisecond) // Nothing shows when it has begun to wait.
	return wait
}

func TestRefreshGoesOnAfterItsCallerHasLeft(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p, billing := s.start(s.withPlans), s.start(s.withPlans)
	p.mustCreate(acme, 1)
	finish := startHeldRecount(p, recheckAfter)

	s.setPlan("acme", 2)
	ctx, leave := context.WithCancel(t.Context())
	refreshed := billing.startRefresh(ctx)
	leave()
	require.ErrorIs(t, refreshed(), context.Canceled)
	finish()
	eventually(t, "the new plan holds", func() bool { return p.available(acme) == 1 })
	assert.Empty(t, p.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
}

func TestAFailedRefreshDropsTheOldNumbersBeforeItReturns(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects(5), asGlobal(projects(5))} {
		s := newShop(t, limit)
		p, billing := s.start(), s.start()
		p.mustCreate(acme, 1)
		s.table.Insert(acme.N(4))
		s.table.SetError(errDatabase)
		require.ErrorIs(t, billing.Refresh(t.Context(), acme), errDatabase)
		billing.setDown(true)
		require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable)
	}
}

func TestOneTenantsFailedRefreshLeavesAGlobalCountInForce(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5), asGlobal(capNamed("all", 5)))
	p := s.start(withCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		if key.Tenant == "gone" {
			return 0, rediscaps.ErrNotFound
		}
		return s.table.Counter(ctx, key)
	}))
	p.mustCreate(acme, 1)
	require.ErrorIs(t, p.Refresh(t.Context(), rediscaps.For("gone")), rediscaps.ErrNotFound)
	s.table.SetError(errDatabase)
	p.mustCreate(acme, 1)
}

func TestRefreshReachesProcessesWithAnotherMax(t *testing.T) {
	t.Parallel()
	for _, plans := range []bool{false, true} {
		for _, otherMax := range []int64{60, rediscaps.Unlimited} {
			s := newShop(t, projects(5))
			p, billing := s.start(), s.start(withMax(otherMax))
			if plans {
				p, billing = s.start(s.withPlans), s.start(withMax(otherMax), s.withPlans)
			}
			p.mustCreate(acme, 1)
			s.table.Insert(acme.N(4))
			require.NoError(t, billing.Refresh(t.Context(), acme))
			p.mustRefuse(acme)
		}
	}
}

func TestResetKillsARunningRecount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	p := s.start(s.withPlans)
	p.mustCreate(acme, 1)
	finish := startHeldRecount(p, recheckAfter)
	s.setPlan("acme", 1)
	require.NoError(t, s.start(s.withPlans).Reset(t.Context(), shopKey("projects", "acme")))
	finish()
	assert.EqualValues(t, 1, p.mustRefuse(acme).Counter.Max)
}
