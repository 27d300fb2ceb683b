package rediscaps_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

var everyonesProjects = rediscaps.Limit{Namespace: "shop", Name: "all", Max: 100, Global: true}

func TestASlotLostDuringTheGlobalStepIsNotUsed(t *testing.T) {
	t.Parallel()
	const short = 30 * time.Millisecond
	s := newShop(t, projects(1), everyonesProjects)
	slow := s.start(func(cfg *rediscaps.CountConfig) { cfg.Lease = short })
	rival := s.start(withMax(1))
	require.EqualValues(t, 1, rival.available(acme))

	counting := s.holdCount() // Only the global counter is cold.
	done := background(t, func() error { return slow.create(acme) })
	counting.await()
	<-time.After(short) // The limiter times that step on the real clock.
	s.advance(recheckAfter)
	rival.mustCreate(acme, 1)
	counting.open()

	require.ErrorIs(t, done(), rediscaps.ErrLimitExceeded)
	eventually(t, "the global slot is free", func() bool { return slow.counter(acme, "all").Reserved == 0 })
}

func TestATenantsRefreshLetsTheGlobalRecountFinish(t *testing.T) {
	t.Parallel()
	s := newShop(t, everyonesProjects)
	p, billing := s.start(), s.start()
	counting := s.holdCount()
	created := background(t, func() error { return p.create(acme) })
	counting.await()

	s.table.Insert(rediscaps.For("imported").N(10))
	waiting := billing.holdAfter("begin")
	refreshed := background(t, func() error { return billing.Refresh(t.Context(), rediscaps.For("imported")) })
	waiting.await()
	counting.open()
	require.NoError(t, created())
	waiting.open()
	require.NoError(t, refreshed())

	assert.Empty(t, p.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
	assert.EqualValues(t, 89, p.available(acme))
}

func TestRefreshOfAGlobalLimitReachesProcessesWithAnotherDefault(t *testing.T) {
	t.Parallel()
	s := newShop(t, everyonesProjects)
	raised := everyonesProjects
	raised.Max++
	old, next := s.start(s.withPlans), s.start(s.withPlans)
	require.NoError(t, next.SetLimits([]rediscaps.Limit{raised}))
	old.mustCreate(acme, 1)
	next.mustCreate(acme, 1)

	s.setPlan("", 2)
	require.NoError(t, next.Refresh(t.Context(), acme))
	old.mustRefuse(acme)
}
