package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

// MaxFunc's answer holds even if Counter then gives none.

func TestALoweredPlanHoldsWhileCounterFails(t *testing.T) {
	t.Parallel()
	for tenant, limit := range map[string]rediscaps.Limit{"acme": rig.Projects(1000), "": rig.AsGlobal(rig.Projects(1000))} {
		for plan, room := range map[int64]int{0: 0, 1: 0, 2: 0, 5: 3} {
			t.Run(fmt.Sprintf("global %t, plan %d", limit.Global, plan), func(t *testing.T) {
				s := rig.NewShop(t, limit)
				p := s.Start(s.WithPlans)
				p.MustCreate(rig.Acme, 2)
				s.Table.SetError(rig.ErrDatabase)
				s.SetPlan(tenant, plan)
				s.Advance(rig.RefreshEvery)

				p.MustCreate(rig.Acme, room)
				for _, asker := range []*rig.Process{p, s.Start(s.WithPlans, rig.Unobserved)} {
					c := asker.MustRefuse(rig.Acme).Counter
					assert.Equal(t, []int64{plan, int64(2 + room)}, []int64{c.Max, c.Used})
				}
			})
		}
	}
}

func TestALoweredPlanHoldsWhileCounterHangs(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1000))
	p := s.Start(s.WithPlans, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = 2 * time.Second })
	s.Start(s.WithPlans).MustCreate(rig.Acme, 1)
	s.SetPlan("acme", 1)
	s.Advance(rig.RefreshEvery)
	s.HoldCount()
	assert.EqualValues(t, 1, p.MustRefuse(rig.Acme).Counter.Max)
}

func TestALoweredPlanHoldsForThoseWhoDoNotWaitForAHungCounter(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1000))
	patient := s.Start(s.WithPlans, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Hour })
	p := s.Start(s.WithPlans, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour })
	p.MustCreate(rig.Acme, 1)
	s.SetPlan("acme", 3)
	s.Advance(rig.RefreshEvery)

	hung := s.HoldCount()
	done := rig.Background(t, func() error { return p.Create(rig.Acme) })
	hung.Await()
	rig.Eventually(t, "the new plan holds", func() bool { return patient.MustAvailable(rig.Acme) == 2 })
	hung.Open()
	require.NoError(t, done())
}

func TestARaisedPlanHoldsWhileCounterFails(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	s.Table.SetError(rig.ErrDatabase)
	s.SetPlan("acme", 3)
	s.Advance(rig.RecheckAfter)
	p.MustCreate(rig.Acme, 2)
	assert.EqualValues(t, 3, p.MustRefuse(rig.Acme).Counter.Max)
}

func TestANewPlanDoesNotMakeAnOldCountFresh(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1000))
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	s.Table.Insert(rig.Acme.N(8))
	s.Table.SetError(rig.ErrDatabase)
	s.SetPlan("acme", 10)
	s.Advance(rig.RefreshEvery)
	p.MustCreate(rig.Acme, 1)

	s.Table.SetError(nil)
	assert.EqualValues(t, 10, s.Start(s.WithPlans).MustRefuse(rig.Acme).Counter.Used)
}

func TestAnUnlimitedPlanThatEndsWhileCounterFailsFailsClosed(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	s.Table.Insert(rig.Acme.N(9))
	s.SetPlan("acme", rediscaps.Unlimited)
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)

	s.Table.SetError(rig.ErrDatabase)
	s.SetPlan("acme", 5)
	s.Advance(rig.RefreshEvery)
	for _, asker := range []*rig.Process{p, p, p, s.Start(s.WithPlans)} {
		require.ErrorIs(t, asker.Create(rig.Acme), rediscaps.ErrUnavailable)
	}
	s.Table.SetError(nil)
	s.Advance(rig.RecheckAfter)
	assert.EqualValues(t, 10, p.MustRefuse(rig.Acme).Counter.Used)
}

func TestALoweredPlanHoldsForBothDefaultsOfADeploy(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(50))
	both := []*rig.Process{s.Start(s.WithPlans), s.Start(rig.WithMax(60), s.WithPlans)}
	for _, p := range both {
		p.MustCreate(rig.Acme, 1)
	}
	s.Table.SetError(rig.ErrDatabase)
	s.SetPlan("acme", 2)
	s.Advance(rig.RefreshEvery)
	for _, p := range both {
		assert.EqualValues(t, 2, p.MustRefuse(rig.Acme).Counter.Max)
	}
}

func TestAPermanentErrorFromACallbackDropsTheOldNumbers(t *testing.T) {
	t.Parallel()
	for status, permanent := range map[int]error{
		http.StatusNotFound:  fmt.Errorf("no such tenant: %w", rediscaps.ErrNotFound),
		http.StatusForbidden: rediscaps.WithStatus(rig.ErrDatabase, http.StatusForbidden),
	} {
		for _, from := range []string{"MaxFunc", "Counter"} {
			t.Run(fmt.Sprint(status, " from ", from), func(t *testing.T) {
				s := rig.NewShop(t, rig.Projects(100))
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
					s.Table.SetError(err)
				}
				p := s.Start(callbacks)
				patient := s.Start(callbacks, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Hour })
				p.MustCreate(rig.Acme, 1)

				fail(permanent)
				s.Advance(rig.RefreshEvery)
				for _, asker := range []*rig.Process{p, p, patient} {
					assert.Equal(t, status, rediscaps.StatusCode(asker.Create(rig.Acme)))
				}
				fail(rig.ErrDatabase)
				require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable, "the old plan does not come back")
			})
		}
	}
}
