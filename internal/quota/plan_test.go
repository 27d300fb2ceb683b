package quota_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAChangeOfPlanKeepsTheUsage(t *testing.T) {
	t.Parallel()
	ways := map[string]func(p *rig.Process, raised bool){
		"after Refresh in another process": func(p *rig.Process, _ bool) {
			require.NoError(p.Shop.T, p.Shop.Start(p.Shop.WithPlans).Refresh(context.Background(), rig.Acme))
		},
		"in time": func(p *rig.Process, raised bool) {
			if raised {
				p.Shop.Advance(rig.RecheckAfter)
			} else {
				p.Shop.Advance(rig.RefreshEvery)
			}
		},
	}
	for name, takeEffect := range ways {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(2))
			p := s.Start(s.WithPlans)
			p.MustCreate(rig.Acme, 2)

			for _, step := range []struct {
				plan    int64
				raised  bool
				creates int
				used    int64 // at the refusal that follows, if one does
			}{
				{plan: 4, raised: true, creates: 2, used: 4},
				{plan: rediscaps.Unlimited, raised: true, creates: 3},
				{plan: 8, creates: 1, used: 8},
				{plan: 20, raised: true, creates: 1},
				{plan: 5, used: 9},
			} {
				s.SetPlan("acme", step.plan)
				takeEffect(p, step.raised)
				p.MustCreate(rig.Acme, step.creates)
				if step.used > 0 {
					c := p.MustRefuse(rig.Acme).Counter
					require.Equal(t, []int64{step.plan, step.used}, []int64{c.Max, c.Used})
				}
			}
		})
	}
}

func TestANewMaxHoldsAtOnceInTheProcessThatHasIt(t *testing.T) {
	t.Parallel()
	for _, dynamic := range []bool{false, true} {
		s := rig.NewShop(t, rig.Projects(5))
		start := func(limit int64) *rig.Process {
			if dynamic {
				return s.Start(rig.WithMax(limit), s.WithPlans)
			}
			return s.Start(rig.WithMax(limit))
		}
		start(5).MustCreate(rig.Acme, 2)
		assert.EqualValues(t, 2, start(2).MustRefuse(rig.Acme).Counter.Max)
		start(rediscaps.Unlimited).MustCreate(rig.Acme, 3)
		assert.EqualValues(t, 5, start(5).MustRefuse(rig.Acme).Counter.Used, "unlimited creates are not forgotten")
		start(6).MustCreate(rig.Acme, 1)
	}
}

func TestAFailedUnlimitedCreateCostsNothingWhenTheLimitReturns(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	limited := s.Start()
	limited.MustCreate(rig.Acme, 1)
	require.NoError(t, s.Start(rig.WithMax(rediscaps.Unlimited)).MustReserve(rig.Acme).Cancel(t.Context()))
	limited.MustCreate(rig.Acme, 1)
}

func TestTwoDefaultsSideBySideDoNotRecountByTurns(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(50))
	old, next := s.Start(s.WithPlans), s.Start(rig.WithMax(60), s.WithPlans)
	for range 10 {
		old.MustCreate(rig.Acme, 1)
		next.MustCreate(rig.Acme, 1)
	}
	assert.Equal(t, []int64{30, 40}, []int64{old.MustAvailable(rig.Acme), next.MustAvailable(rig.Acme)})
	assert.Equal(t, 2, s.Table.Calls())
}

func TestNumbersOutOfRangeFromCallbacksAreConfigErrors(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start(s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	for _, plan := range []int64{-1, rediscaps.MaxAmount + 1} {
		s.SetPlan("acme", plan)
		s.Advance(rig.RefreshEvery)
		err := p.Create(rig.Acme)
		require.ErrorIs(t, err, rediscaps.ErrConfig, "even with an older limit to go by")
		require.ErrorContains(t, err, "use Unlimited")
		assert.Equal(t, http.StatusInternalServerError, rediscaps.StatusCode(err))
	}

	p = s.Start(func(cfg *rediscaps.CountConfig) {
		cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) { return -1, nil }
	})
	err := p.Create(rediscaps.For("other"))
	require.ErrorIs(t, err, rediscaps.ErrConfig)
	require.ErrorContains(t, err, "Counter's result")
}

func TestMaxFuncCanAnswerWithAStatus(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(5)).Start(func(cfg *rediscaps.CountConfig) {
		cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
			return 0, rediscaps.WithStatus(rig.ErrDatabase, http.StatusNotFound)
		}
	})
	for _, down := range []bool{false, false, false, true} {
		p.SetDown(down)
		err := p.Create(rig.Acme)
		require.ErrorIs(t, err, rig.ErrDatabase)
		require.NotErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.Equal(t, http.StatusNotFound, rediscaps.StatusCode(err))
	}
}

func TestRefreshDuringAnOutageTakesEffectAfterIt(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	cut, other := s.Start(s.WithPlans), s.Start(s.WithPlans)
	other.MustCreate(rig.Acme, 1)

	s.SetPlan("acme", 1)
	cut.SetDown(true)
	require.ErrorIs(t, cut.Refresh(t.Context(), rig.Acme), rediscaps.ErrUnavailable)
	assert.EqualValues(t, 4, other.MustAvailable(rig.Acme))
	cut.SetDown(false)
	rig.Eventually(t, "the new plan holds", func() bool { return other.MustAvailable(rig.Acme) == 0 })
}

func TestEachKindGivesATenantItsPlansMax(t *testing.T) {
	t.Parallel()
	for _, limit := range rig.FiveKinds(2) {
		limit = rig.ByPlan(limit, map[string]int64{"frozen": 0, "pro": 5, "business": rediscaps.Unlimited})
		t.Run(limit.Name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start(rig.PlansOf("a", "frozen", "b", "pro", "c", "business", "d", "Pro").Use)
				for tenant, want := range map[string]int{"a": 0, "b": 5, "c": 8, "d": 2, "on no plan": 2} {
					errs := make([]error, 8)
					for i := range errs {
						var held *rediscaps.Reservation
						if held, errs[i] = p.Reserve(t.Context(), rediscaps.For(tenant).NFor(limit.Name, 1)); held != nil {
							defer func() { assert.NoError(t, held.Cancel(t.Context())) }()
						}
					}
					assert.Equal(t, want, rig.Granted(t, errs), tenant)
				}
			})
		})
	}
}

func TestPlanFuncIsCachedAndAskedOnlyForLimitsWithPlans(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.ForPro(rig.Hourly(1), 20), rig.SlidingHour(100), rig.Projects(100)}, func(t *testing.T, g *rig.Gateway) {
		book := rig.PlansOf("acme", "pro")
		p := g.Start(book.Use)
		p.MustCreate(rig.Acme, 10)
		assert.EqualValues(t, 1, book.Calls.Load())

		book.Store("acme", "")
		p.RecountAcme()
		c := p.MustRefuse(rig.Acme).Counter
		assert.Equal(t, []int64{1, 10}, []int64{c.Max, c.Used})
	})
}

func TestMaxFuncIsGivenThePlansMax(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.ForPro(rig.Projects(1), 20)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(rig.PlansOf("acme", "pro", "special", "pro").Use, g.WithPlans)
		g.SetPlan("special", 77)
		for tenant, want := range map[string]int64{"acme": 20, "special": 77, "other": 1} {
			assert.Equal(t, want, p.MustAvailable(rediscaps.For(tenant)), tenant)
		}
	})
}

func TestAnEditOfPlansHoldsAtOnceAndKeepsTheUsage(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.Projects(1), rig.Hourly(1), rig.SlidingHour(1), {Namespace: "shop", Name: "month", Max: 1, Period: rediscaps.Month}} {
		t.Run(limit.Name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.ForPro(limit, 10)}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start(rig.PlansOf("acme", "pro").Use)
				p.MustCreate(rig.Acme, 3)
				for _, step := range []struct {
					limit rediscaps.Limit
					max   int64
				}{{rig.ForPro(limit, 2), 2}, {limit, 1}, {rig.ForPro(limit, 3), 3}, {rig.ByPlan(limit, map[string]int64{"gold": 3}), 1}} {
					p.MustSetLimits(step.limit)
					c := p.MustRefuse(rig.Acme).Counter
					assert.Equal(t, []int64{step.max, 3}, []int64{c.Max, c.Used})
				}
				p.MustSetLimits(rig.ForPro(limit, 4))
				p.MustCreate(rig.Acme, 1)
				p.MustRefuse(rig.Acme)
			})
		})
	}
}

func TestTwoVersionsOfPlansSideBySideDoNotRecountByTurns(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, rig.ForPro(rig.Projects(1), 50)), rig.PlansOf("acme", "pro")
	old, next := s.Start(book.Use), s.Start(book.Use, func(cfg *rediscaps.CountConfig) { cfg.Limits = []rediscaps.Limit{rig.ForPro(rig.Projects(1), 60)} })
	for range 10 {
		old.MustCreate(rig.Acme, 1)
		next.MustCreate(rig.Acme, 1)
	}
	assert.Equal(t, []int64{30, 40}, []int64{old.MustAvailable(rig.Acme), next.MustAvailable(rig.Acme)})
	assert.EqualValues(t, 2, book.Calls.Load())
}

func TestAnUnknownPlanHasOneNotice(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.ForPro(rig.Projects(3), 5), rig.ByPlan(rig.Hourly(4), map[string]int64{"team": 9})}, func(t *testing.T, g *rig.Gateway) {
		var p *rig.Process
		p = g.Start(rig.PlansOf("a", "pro", "b", "team", "c", "por", "d", "por").Use, func(cfg *rediscaps.CountConfig) {
			observe := cfg.Observer
			cfg.Observer = func(ctx context.Context, e rediscaps.Event) {
				if e.Op == rediscaps.OpNotice { // An observer may call the limiter.
					assert.NoError(t, p.Refresh(ctx, rediscaps.For(e.Counter.Key.Tenant)))
				}
				observe(ctx, e)
			}
		})
		for tenant, want := range map[string]int64{"a": 4, "b": 3, "c": 3, "d": 3, "e": 3} {
			assert.Equal(t, want, p.MustAvailable(rediscaps.For(tenant)), tenant)
		}
		notices := p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK)
		require.Len(t, notices, 1)
		assert.ErrorContains(t, notices[0].Err, `"por"`)
	})
}

func TestPlansHoldWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.ForPro(rig.Projects(1), 3)).Start(rig.PlansOf("acme", "pro", "other", "por").Use)
	p.SetDown(true)
	p.MustCreate(rig.Acme, 3)
	assert.EqualValues(t, 3, p.MustRefuse(rig.Acme).Counter.Max)
	p.MustCreate(rediscaps.For("other"), 1)
	assert.Len(t, p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK), 1)
}

func TestPlanFuncFailsAsMaxFuncDoes(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.ForPro(rig.Hourly(1), 5)}, func(t *testing.T, g *rig.Gateway) {
		book := rig.PlansOf("acme", "pro")
		p := g.Start(book.Use)
		p.MustCreate(rig.Acme, 1)

		book.Store("new", rig.ErrDatabase)
		err := p.Create(rediscaps.For("new"))
		require.ErrorIs(t, err, rediscaps.ErrUnavailable)
		require.ErrorContains(t, err, "PlanFunc: the database is on fire")

		book.Store("acme", rediscaps.ErrNotFound)
		require.ErrorIs(t, p.Refresh(t.Context(), rig.Acme), rediscaps.ErrNotFound)
		err = p.Create(rig.Acme)
		require.ErrorIs(t, err, rediscaps.ErrNotFound)
		require.NotErrorIs(t, err, rediscaps.ErrUnavailable)
	})
}

func TestALimiterKeepsItsOwnCopyOfPlans(t *testing.T) {
	t.Parallel()
	limit := rig.ForPro(rig.Hourly(1), 5)
	p := rig.NewShop(t, limit).Start(rig.PlansOf("acme", "pro").Use, func(cfg *rediscaps.CountConfig) {
		cfg.MaxFunc = func(_ context.Context, _ rediscaps.Key, limit rediscaps.Limit) (int64, error) {
			clear(limit.Plans)
			return limit.Max, nil
		}
	})
	limit.Plans["pro"], p.Limits()[0].Plans["pro"] = 6, 7
	p.RecountAcme()
	p.RecountAcme()
	assert.EqualValues(t, 5, p.MustAvailable(rig.Acme))
}
