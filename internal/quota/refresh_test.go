package quota_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// Refresh waits for a recount that began after it, and holds nobody up meanwhile.

func TestCreatesAreDecidedWhileRefreshesKeepComing(t *testing.T) {
	t.Parallel()
	for name, warm := range map[string]bool{"with a count": true, "with no count yet": false} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(3))
			slow := rig.WithCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
				defer time.Sleep(50 * time.Millisecond)
				return s.Table.Counter(ctx, key)
			})
			p, billing := s.Start(slow), s.Start(slow)
			if warm {
				require.EqualValues(t, 3, p.MustAvailable(rig.Acme))
			}
			var stop atomic.Bool
			refreshed := make(chan error, 1)
			go func() {
				var waits []func() error
				for !stop.Load() {
					waits = append(waits, rig.Background(t, func() error { return billing.Refresh(t.Context(), rig.Acme) }))
					time.Sleep(30 * time.Millisecond)
				}
				for _, wait := range waits {
					assert.NoError(t, wait())
				}
				close(refreshed)
			}()
			defer func() { assert.NoError(t, rig.Receive(t, refreshed)) }()
			defer stop.Store(true)

			rig.Eventually(t, "a Refresh has returned", func() bool {
				return !warm || len(billing.Events.Of(rediscaps.OpRefresh, rediscaps.OutcomeOK)) > 0
			})
			p.MustCreate(rig.Acme, 3)
			p.MustRefuse(rig.Acme)
		})
	}
}

func TestTheOldNumbersServeWhileRefreshRecounts(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p, billing := s.Start(), s.Start(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour })
	p.MustCreate(rig.Acme, 1)
	counting := s.HoldCount()
	refreshed := rig.Background(t, func() error { return billing.Refresh(t.Context(), rig.Acme) })
	counting.Await()
	require.NoError(t, rig.Background(t, func() error { return p.Create(rig.Acme) })())
	counting.Open()
	require.NoError(t, refreshed())
	assert.EqualValues(t, 3, p.MustAvailable(rig.Acme))
}

func TestRefreshHoldsThoughAnOlderRecountWasRunning(t *testing.T) {
	t.Parallel()
	for _, where := range []string{"in this process", "in another"} {
		for name, older := range map[string]error{"succeeds": nil, "fails": rig.ErrDatabase} {
			t.Run(where+", and "+name, func(t *testing.T) {
				s := rig.NewShop(t, rig.Projects(5))
				recounter := s.Start(s.WithPlans)
				billing := recounter
				if where == "in another" {
					billing = s.Start(s.WithPlans)
				}
				recounter.MustCreate(rig.Acme, 1)
				s.Table.SetError(older)
				finish := startHeldRecount(recounter, rig.RecheckAfter)
				s.Table.SetError(nil)

				s.Table.Insert(rig.Acme)
				s.SetPlan("acme", 2)
				refreshed := startRefresh(t.Context(), billing)
				finish()
				require.NoError(t, refreshed())

				s.Table.SetError(rig.ErrDatabase) // The numbers are there already.
				c := s.Start(s.WithPlans).MustRefuse(rig.Acme).Counter
				assert.Equal(t, []int64{2, 2}, []int64{c.Max, c.Used})
				assert.Empty(t, recounter.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
			})
		}
	}
}

// startRefresh returns once a Refresh of acme has gone to Redis.
func startRefresh(ctx context.Context, p *rig.Process) (wait func() error) {
	trips := func() int {
		p.Mu.Lock()
		defer p.Mu.Unlock()
		return len(p.Trips)
	}
	before := trips()
	wait = rig.Background(p.Shop.T, func() error { return p.Refresh(ctx, rig.Acme) })
	rig.Eventually(p.Shop.T, "Refresh has begun", func() bool { return trips() > before })
	time.Sleep(10 * time.Millisecond) // Nothing shows when it has begun to wait.
	return wait
}

func TestRefreshGoesOnAfterItsCallerHasLeft(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p, billing := s.Start(s.WithPlans), s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	finish := startHeldRecount(p, rig.RecheckAfter)

	s.SetPlan("acme", 2)
	ctx, leave := context.WithCancel(t.Context())
	refreshed := startRefresh(ctx, billing)
	leave()
	require.ErrorIs(t, refreshed(), context.Canceled)
	finish()
	rig.Eventually(t, "the new plan holds", func() bool { return p.MustAvailable(rig.Acme) == 1 })
	assert.Empty(t, p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
}

func TestAFailedRefreshDropsTheOldNumbersBeforeItReturns(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.Projects(5), rig.AsGlobal(rig.Projects(5))} {
		s := rig.NewShop(t, limit)
		p, billing := s.Start(), s.Start()
		p.MustCreate(rig.Acme, 1)
		s.Table.Insert(rig.Acme.N(4))
		s.Table.SetError(rig.ErrDatabase)
		require.ErrorIs(t, billing.Refresh(t.Context(), rig.Acme), rig.ErrDatabase)
		billing.SetDown(true)
		require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable)
	}
}

func TestOneTenantsFailedRefreshLeavesAGlobalCountInForce(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5), rig.AsGlobal(rig.CapNamed("all", 5)))
	p := s.Start(rig.WithCounter(func(ctx context.Context, key rediscaps.Key) (int64, error) {
		if key.Tenant == "gone" {
			return 0, rediscaps.ErrNotFound
		}
		return s.Table.Counter(ctx, key)
	}))
	p.MustCreate(rig.Acme, 1)
	require.ErrorIs(t, p.Refresh(t.Context(), rediscaps.For("gone")), rediscaps.ErrNotFound)
	s.Table.SetError(rig.ErrDatabase)
	p.MustCreate(rig.Acme, 1)
}

func TestRefreshReachesProcessesWithAnotherMax(t *testing.T) {
	t.Parallel()
	for _, plans := range []bool{false, true} {
		for _, otherMax := range []int64{60, rediscaps.Unlimited} {
			s := rig.NewShop(t, rig.Projects(5))
			p, billing := s.Start(), s.Start(rig.WithMax(otherMax))
			if plans {
				p, billing = s.Start(s.WithPlans), s.Start(rig.WithMax(otherMax), s.WithPlans)
			}
			p.MustCreate(rig.Acme, 1)
			s.Table.Insert(rig.Acme.N(4))
			require.NoError(t, billing.Refresh(t.Context(), rig.Acme))
			p.MustRefuse(rig.Acme)
		}
	}
}

func TestResetKillsARunningRecount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	finish := startHeldRecount(p, rig.RecheckAfter)
	s.SetPlan("acme", 1)
	require.NoError(t, s.Start(s.WithPlans).Reset(t.Context(), rig.ShopKey("projects", "acme")))
	finish()
	assert.EqualValues(t, 1, p.MustRefuse(rig.Acme).Counter.Max)
}

func TestResetEndsAWindow(t *testing.T) {
	t.Parallel()
	rig.EachWindowKind(t, 2, func(t *testing.T, p *rig.Process) {
		p.MustCreate(rig.Acme, 2)
		p.Shop.Advance(30 * time.Minute)
		require.NoError(t, p.Reset(t.Context(), p.MustRefuse(rig.Acme).Counter.Key))
		assert.Empty(t, rig.ListedUse(t, p.List(t.Context())))
		p.MustCreate(rig.Acme, 2)
		assert.Equal(t, 60, rig.MinutesLeft(p.MustRefuse(rig.Acme).RetryAfter))
	})
}

func TestResetRecountsACapAndKeepsItsReservations(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(4))
	p := s.Start()
	p.MustCreate(rig.Acme, 2)
	r := p.MustReserve(rig.Acme)
	s.Table.Delete(rig.Acme)

	resetAcme(s.Start())
	p.MustCreate(rig.Acme, 2)
	p.MustRefuse(rig.Acme)
	require.NoError(t, r.Extend(t.Context()))
}

func TestResetConcernsOneCounter(t *testing.T) {
	t.Parallel()
	everyone := rig.AsGlobal(rig.Hourly(9))
	everyone.Name = "all"
	s := rig.NewShop(t, rig.SplitBy(rig.Hourly(9), "user"), everyone)
	p, ann, bob := s.Start(), rig.Acme.With("user", "ann"), rig.Acme.With("user", "bob")
	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("all", "")))
	assert.Empty(t, s.Keys(), "it creates no key")
	p.MustCreate(ann, 1)
	p.MustCreate(bob, 2)

	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("hourly", "acme").With("user", "ann")))
	assert.Equal(t, rig.ByLimit{"hourly": 0, "all": 3}, p.Taken(ann))
	require.NoError(t, p.Reset(t.Context(), rig.ShopKey("all", "")))
	assert.Equal(t, rig.ByLimit{"hourly": 2, "all": 0}, p.Taken(bob))
}

func TestResetRefusesAKeyThatFitsNoLimit(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.SplitBy(rig.Hourly(9), "user"), rig.AsGlobal(rig.Projects(9))).Start()
	good := rig.ShopKey("hourly", "acme").With("user", "ann")
	for name, key := range map[string]rediscaps.Key{
		"zero":                {},
		"another namespace":   {Namespace: "mall", Limit: "projects"},
		"an unknown limit":    rig.ShopKey("daily", "acme"),
		"no tenant":           rig.ShopKey("hourly", "").With("user", "ann"),
		"a tenant too many":   rig.ShopKey("projects", "acme"),
		"no variable":         rig.ShopKey("hourly", "acme"),
		"a variable too many": good.With("zone", "eu"),
	} {
		require.ErrorIs(t, p.Reset(t.Context(), key), rediscaps.ErrInvalid, name)
	}
	p.SetDown(true)
	require.ErrorIs(t, p.Reset(t.Context(), good), rediscaps.ErrUnavailable)
}
