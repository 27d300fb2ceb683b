package rediscaps_test

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// MaxFunc's answer holds even if Counter then gives none.

func TestALoweredPlanHoldsWhileCounterFails(t *testing.T) {
	t.Parallel()
	for tenant, limit := range map[string]rediscaps.Limit{"acme": projects(1000), "": asGlobal(projects(1000))} {
		for plan, room := range map[int64]int{0: 0, 1: 0, 2: 0, 5: 3} {
			t.Run(fmt.Sprintf("global %t, plan %d", limit.Global, plan), func(t *testing.T) {
				s := newShop(t, limit)
				p := s.start(s.withPlans)
				p.mustCreate(acme, 2)
				s.table.SetError(errDatabase)
				s.setPlan(tenant, plan)
				s.advance(refreshEvery)

				p.mustCreate(acme, room)
				for _, asker := range []*process{p, s.start(s.withPlans, unobserved)} {
					c := asker.mustRefuse(acme).Counter
					assert.Equal(t, []int64{plan, int64(2 + room)}, []int64{c.Max, c.Used})
				}
			})
		}
	}
}

func TestALoweredPlanHoldsWhileCounterHangs(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1000))
	p := s.start(s.withPlans, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Second })
	p.mustCreate(acme, 1)
	s.setPlan("acme", 1)
	s.advance(refreshEvery)
	s.holdCount()
	assert.EqualValues(t, 1, p.mustRefuse(acme).Counter.Max)
}

func TestALoweredPlanHoldsForThoseWhoDoNotWaitForAHungCounter(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1000))
	patient := s.start(s.withPlans, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Hour })
	p := s.start(s.withPlans, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour })
	p.mustCreate(acme, 1)
	s.setPlan("acme", 3)
	s.advance(refreshEvery)

	hung := s.holdCount()
	done := background(t, func() error { return p.create(acme) })
	hung.await()
	eventually(t, "the new plan holds", func() bool { return patient.available(acme) == 2 })
	hung.open()
	require.NoError(t, done())
}

func TestARaisedPlanHoldsWhileCounterFails(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start(s.withPlans)
	p.mustCreate(acme, 1)
	s.table.SetError(errDatabase)
	s.setPlan("acme", 3)
	s.advance(recheckAfter)
	p.mustCreate(acme, 2)
	assert.EqualValues(t, 3, p.mustRefuse(acme).Counter.Max)
}

func TestANewPlanDoesNotMakeAnOldCountFresh(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1000))
	p := s.start(s.withPlans)
	p.mustCreate(acme, 1)
	s.table.Insert(acme.N(8))
	s.table.SetError(errDatabase)
	s.setPlan("acme", 10)
	s.advance(refreshEvery)
	p.mustCreate(acme, 1)

	s.table.SetError(nil)
	assert.EqualValues(t, 10, s.start(s.withPlans).mustRefuse(acme).Counter.Used)
}

func TestAnUnlimitedPlanThatEndsWhileCounterFailsFailsClosed(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	s.table.Insert(acme.N(9))
	s.setPlan("acme", rediscaps.Unlimited)
	p := s.start(s.withPlans)
	p.mustCreate(acme, 1)

	s.table.SetError(errDatabase)
	s.setPlan("acme", 5)
	s.advance(refreshEvery)
	for _, asker := range []*process{p, p, p, s.start(s.withPlans)} {
		require.ErrorIs(t, asker.create(acme), rediscaps.ErrUnavailable)
	}
	s.table.SetError(nil)
	s.advance(recheckAfter)
	assert.EqualValues(t, 10, p.mustRefuse(acme).Counter.Used)
}

func TestALoweredPlanHoldsForBothDefaultsOfADeploy(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(50))
	both := []*process{s.start(s.withPlans), s.start(withMax(60), s.withPlans)}
	for _, p := range both {
		p.mustCreate(acme, 1)
	}
	s.table.SetError(errDatabase)
	s.setPlan("acme", 2)
	s.advance(refreshEvery)
	for _, p := range both {
		assert.EqualValues(t, 2, p.mustRefuse(acme).Counter.Max)
	}
}

func TestAPermanentErrorFromACallbackDropsTheOldNumbers(t *testing.T) {
	t.Parallel()
	for status, permanent := range map[int]error{
		http.StatusNotFound:  fmt.Errorf("no such tenant: %w", rediscaps.ErrNotFound),
		http.StatusForbidden: rediscaps.WithStatus(errDatabase, http.StatusForbidden),
	} {
		for _, from := range []string{"MaxFunc", "Counter"} {
			t.Run(fmt.Sprint(status, " from ", from), func(t *testing.T) {
				s := newShop(t, projects(100))
				var failure atomic.Pointer[error]
				callbacks := func(cfg *rediscaps.CountConfig) {
					cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
						if err := failure.Load(); err != nil && from == "MaxFunc" {
							return 0, *err
						}
						return 100, nil
					}
				}
				fail := func(err error) {
					failure.Store(&err)
					s.table.SetError(err)
				}
				p := s.start(callbacks)
				patient := s.start(callbacks, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Hour })
				p.mustCreate(acme, 1)

				fail(permanent)
				s.advance(refreshEvery)
				for _, asker := range []*process{p, p, patient} {
					assert.Equal(t, status, rediscaps.StatusCode(asker.create(acme)))
				}
				fail(errDatabase)
				require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable, "the old plan does not come back")
			})
		}
	}
}
