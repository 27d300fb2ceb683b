package rediscaps_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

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
