package quota_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAGlobalLimitIsSharedByAllTenants(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2), rig.AsGlobal(rig.CapNamed("all", 4)))
	s.Table.Insert(rediscaps.For("early"))
	p, other := s.Start(), rediscaps.For("other")
	p.MustCreate(rig.Acme, 2)
	p.MustCreate(other, 1)
	assert.Equal(t, rediscaps.Counter{Key: rig.ShopKey("all", ""), Max: 4, Used: 4}, p.MustRefuse(other).Counter)
	assert.Zero(t, p.MustAvailable(other))

	p.MustDelete(rig.Acme)
	p.MustCreate(other, 1)
}

func TestAGlobalLimitCanHaveVariables(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.AsGlobal(rig.SplitBy(rig.Projects(1), "zone"))).Start()
	other := rediscaps.For("other")
	p.MustCreate(rig.Acme.With("zone", "eu"), 1)
	assert.Equal(t, rig.ShopKey("projects", "").With("zone", "eu"), p.MustRefuse(other.With("zone", "eu")).Counter.Key)
	p.MustCreate(other.With("zone", "us"), 1)
}

func TestAGlobalRefusalRollsBackTheFirstStep(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5), rig.Hourly(5), rig.AsGlobal(rig.CapNamed("all", 1)))
	p := s.Start()
	p.MustCreate(rediscaps.For("other"), 1)
	for range 6 {
		assert.Equal(t, "all", p.RefusedBy(rig.Acme))
	}
	assert.Zero(t, rig.ReservationsIn(s))
	assert.Equal(t, rig.ByLimit{"projects": 0, "hourly": 0, "all": 1}, p.Taken(rig.Acme))
	assert.Zero(t, p.CounterOf(rig.Acme, "hourly").ResetsIn, "no window has begun")
	assert.Len(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeGranted), 3, "only the first create's")
}

func TestARepeatedRollbackGivesBackOnce(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(5), rig.Hourly(5), rig.AsGlobal(rig.CapNamed("all", 2))).Start()
	p.MustCreate(rig.Acme, 2)
	p.MustRefuse(rig.Acme)
	p.Last("settle")()
	assert.Equal(t, rig.ByLimit{"projects": 2, "hourly": 2, "all": 2}, p.Taken(rig.Acme))
}

func TestATenantsRefusalTakesNothingGlobal(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.AsGlobal(rig.Hourly(5)), rig.Projects(1)).Start()
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, "projects", p.RefusedBy(rig.Acme))
	assert.Equal(t, rig.ByLimit{"hourly": 1, "projects": 1}, p.Taken(rig.Acme))
}

func TestAFailedGlobalStepRollsBackTheFirst(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(5), rig.AsGlobal(rig.Projects(5)))
	p := s.Start()
	s.Table.SetError(rig.ErrDatabase)
	require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable)
	s.Table.SetError(nil)
	assert.Equal(t, rig.ByLimit{"hourly": 0, "projects": 0}, p.Taken(rig.Acme))
}

func TestACallerWhoLeavesBetweenTheStepsIsChargedNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(5), rig.AsGlobal(rig.Projects(5)))
	p, counting := s.Start(), s.HoldCount()
	ctx, cancel := context.WithCancel(t.Context())
	wait := rig.Background(t, func() error { return p.Do(ctx, rig.Acme, s.Table.Create(rig.Acme)) })
	counting.Await()
	assert.Equal(t, map[rediscaps.Key]int64{rig.ShopKey("hourly", "acme"): 1}, rig.ListedUse(t, p.ListTenant(t.Context(), "acme")))
	cancel()
	require.ErrorIs(t, wait(), context.Canceled)
	counting.Open()
	assert.Equal(t, rig.ByLimit{"hourly": 0, "projects": 0}, p.Taken(rig.Acme))
}

func TestARollbackDoesNotRefundALaterWindow(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Hourly(5), rig.OnlyIf(rig.AsGlobal(rig.Projects(0)), rediscaps.Has("gpu")))
	// With a MaxFunc the key, and the reservation in it, outlive the window.
	longLived := func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = 2 * rig.Hourly(0).Window }
	slow, other := s.Start(s.WithPlans, longLived), s.Start(s.WithPlans, longLived)
	require.EqualValues(t, 5, slow.MustAvailable(rig.Acme)) // Or the global cap would be asked first.
	rollingBack := slow.HoldBefore("apply")
	wait := rig.Background(t, func() error { return slow.Create(rig.Acme.With("gpu", "1")) })
	rollingBack.Await()

	s.Advance(rig.Hourly(0).Window)
	other.MustCreate(rig.Acme, 2)
	rollingBack.Open()
	require.ErrorIs(t, wait(), rediscaps.ErrLimitExceeded)
	assert.Equal(t, rig.ByLimit{"hourly": 2}, other.Taken(rig.Acme))
}

func TestRacingTenantsKeepAGlobalLimit(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(50), rig.AsGlobal(rig.CapNamed("all", 25)))
	processes := []*rig.Process{s.Start(), s.Start(rig.Unobserved)}
	tenant := func(i int) rediscaps.Request { return rediscaps.For(fmt.Sprint("tenant-", i%5)) }
	assert.Equal(t, 25, rig.Granted(t, rig.Together(100, func(i int) error { return processes[i%2].Create(tenant(i)) })))
	for i := range 5 {
		assert.Equal(t, rig.ByLimit{"projects": s.Table.Total(tenant(i).Tenant()), "all": 25}, processes[0].Taken(tenant(i)))
	}
}

func TestAGlobalRefusalRollsBackTheFirstStepWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(1), rig.AsGlobal(rig.CapNamed("all", 1))).Start()
	p.SetDown(true)
	other := rediscaps.For("other")
	p.MustCreate(other, 1)
	assert.Equal(t, "all", p.RefusedBy(rig.Acme))
	p.MustDelete(other)
	p.MustCreate(rig.Acme, 1)
}

var everyonesProjects = rediscaps.Limit{Namespace: "shop", Name: "all", Max: 100, Global: true}

func TestASlotLostDuringTheGlobalStepIsNotUsed(t *testing.T) {
	t.Parallel()
	const short = 30 * time.Millisecond
	s := rig.NewShop(t, rig.Projects(1), everyonesProjects)
	slow := s.Start(func(cfg *rediscaps.CountConfig) { cfg.Lease = short })
	rival := s.Start(rig.WithMax(1))
	require.EqualValues(t, 1, rival.MustAvailable(rig.Acme))

	counting := s.HoldCount() // Only the global counter is cold.
	done := rig.Background(t, func() error { return slow.Create(rig.Acme) })
	counting.Await()
	<-time.After(short) // The limiter times that step on the real clock.
	s.Advance(rig.RecheckAfter)
	rival.MustCreate(rig.Acme, 1)
	counting.Open()

	require.ErrorIs(t, done(), rediscaps.ErrLimitExceeded)
	rig.Eventually(t, "the global slot is free", func() bool { return slow.CounterOf(rig.Acme, "all").Reserved == 0 })
}

func TestATenantsRefreshLetsTheGlobalRecountFinish(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, everyonesProjects)
	p, billing := s.Start(), s.Start()
	counting := s.HoldCount()
	created := rig.Background(t, func() error { return p.Create(rig.Acme) })
	counting.Await()

	s.Table.Insert(rediscaps.For("imported").N(10))
	waiting := billing.HoldAfter("begin")
	refreshed := rig.Background(t, func() error { return billing.Refresh(t.Context(), rediscaps.For("imported")) })
	waiting.Await()
	counting.Open()
	require.NoError(t, created())
	waiting.Open()
	require.NoError(t, refreshed())

	assert.Empty(t, p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
	assert.EqualValues(t, 89, p.MustAvailable(rig.Acme))
}

func TestRefreshOfAGlobalLimitReachesProcessesWithAnotherDefault(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, everyonesProjects)
	raised := everyonesProjects
	raised.Max++
	old, next := s.Start(s.WithPlans), s.Start(s.WithPlans)
	require.NoError(t, next.SetLimits([]rediscaps.Limit{raised}))
	old.MustCreate(rig.Acme, 1)
	next.MustCreate(rig.Acme, 1)

	s.SetPlan("", 2)
	require.NoError(t, next.Refresh(t.Context(), rig.Acme))
	old.MustRefuse(rig.Acme)
}
