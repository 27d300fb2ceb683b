package rediscaps_test

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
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

// tenantPlans is a table of tenants' plans.
type tenantPlans struct {
	sync.Map
	calls atomic.Int64
}

func plansOf(tenantsAndPlans ...string) *tenantPlans {
	book := new(tenantPlans)
	for pair := range slices.Chunk(tenantsAndPlans, 2) {
		book.Store(pair[0], pair[1])
	}
	return book
}

func (b *tenantPlans) planFunc(_ context.Context, tenant string) (string, error) {
	b.calls.Add(1)
	found, _ := b.Load(tenant)
	plan, _ := found.(string)
	err, _ := found.(error)
	return plan, err
}

func (b *tenantPlans) use(cfg *rediscaps.CountConfig) { cfg.PlanFunc = b.planFunc }

func byPlan(limit rediscaps.Limit, plans map[string]int64) rediscaps.Limit {
	limit.Plans = plans
	return limit
}

func forPro(limit rediscaps.Limit, most int64) rediscaps.Limit {
	return byPlan(limit, map[string]int64{"pro": most})
}

func TestEachKindGivesATenantItsPlansMax(t *testing.T) {
	t.Parallel()
	for _, limit := range rig.FiveKinds(2) {
		limit = byPlan(limit, map[string]int64{"frozen": 0, "pro": 5, "business": rediscaps.Unlimited})
		t.Run(limit.Name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start(plansOf("a", "frozen", "b", "pro", "c", "business", "d", "Pro").use)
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
	rig.EachStore(t, []rediscaps.Limit{forPro(rig.Hourly(1), 20), rig.SlidingHour(100), rig.Projects(100)}, func(t *testing.T, g *rig.Gateway) {
		book := plansOf("acme", "pro")
		p := g.Start(book.use)
		p.MustCreate(rig.Acme, 10)
		assert.EqualValues(t, 1, book.calls.Load())

		book.Store("acme", "")
		p.RecountAcme()
		c := p.MustRefuse(rig.Acme).Counter
		assert.Equal(t, []int64{1, 10}, []int64{c.Max, c.Used})
	})
}

func TestMaxFuncIsGivenThePlansMax(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{forPro(rig.Projects(1), 20)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(plansOf("acme", "pro", "special", "pro").use, g.WithPlans)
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
			rig.EachStore(t, []rediscaps.Limit{forPro(limit, 10)}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start(plansOf("acme", "pro").use)
				p.MustCreate(rig.Acme, 3)
				for _, step := range []struct {
					limit rediscaps.Limit
					max   int64
				}{{forPro(limit, 2), 2}, {limit, 1}, {forPro(limit, 3), 3}, {byPlan(limit, map[string]int64{"gold": 3}), 1}} {
					p.MustSetLimits(step.limit)
					c := p.MustRefuse(rig.Acme).Counter
					assert.Equal(t, []int64{step.max, 3}, []int64{c.Max, c.Used})
				}
				p.MustSetLimits(forPro(limit, 4))
				p.MustCreate(rig.Acme, 1)
				p.MustRefuse(rig.Acme)
			})
		})
	}
}

func TestTwoVersionsOfPlansSideBySideDoNotRecountByTurns(t *testing.T) {
	t.Parallel()
	s, book := rig.NewShop(t, forPro(rig.Projects(1), 50)), plansOf("acme", "pro")
	old, next := s.Start(book.use), s.Start(book.use, func(cfg *rediscaps.CountConfig) { cfg.Limits = []rediscaps.Limit{forPro(rig.Projects(1), 60)} })
	for range 10 {
		old.MustCreate(rig.Acme, 1)
		next.MustCreate(rig.Acme, 1)
	}
	assert.Equal(t, []int64{30, 40}, []int64{old.MustAvailable(rig.Acme), next.MustAvailable(rig.Acme)})
	assert.EqualValues(t, 2, book.calls.Load())
}

func TestAnUnknownPlanHasOneNotice(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{forPro(rig.Projects(3), 5), byPlan(rig.Hourly(4), map[string]int64{"team": 9})}, func(t *testing.T, g *rig.Gateway) {
		var p *rig.Process
		p = g.Start(plansOf("a", "pro", "b", "team", "c", "por", "d", "por").use, func(cfg *rediscaps.CountConfig) {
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
	p := rig.NewShop(t, forPro(rig.Projects(1), 3)).Start(plansOf("acme", "pro", "other", "por").use)
	p.SetDown(true)
	p.MustCreate(rig.Acme, 3)
	assert.EqualValues(t, 3, p.MustRefuse(rig.Acme).Counter.Max)
	p.MustCreate(rediscaps.For("other"), 1)
	assert.Len(t, p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK), 1)
}

func TestPlanFuncFailsAsMaxFuncDoes(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{forPro(rig.Hourly(1), 5)}, func(t *testing.T, g *rig.Gateway) {
		book := plansOf("acme", "pro")
		p := g.Start(book.use)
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

func TestSizeLimitsHavePlans(t *testing.T) {
	t.Parallel()
	cfg := rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{forPro(uploadLimit(10), 500), rig.CapNamed("ceiling", 100)}, PlanFunc: plansOf("acme", "pro").planFunc, Timeout: rig.Patience,
	}
	local, err := rediscaps.NewLocalSizeLimiter(cfg)
	require.NoError(t, err)
	shared, err := rediscaps.NewSizeLimiter(rig.NewServer(t).Connect().Client, cfg)
	require.NoError(t, err)
	for _, sizes := range []*rediscaps.SizeLimiter{local, shared} {
		require.NoError(t, sizes.Check(t.Context(), rig.Acme, 100))
		require.ErrorContains(t, sizes.Check(t.Context(), rig.Acme, 101), "the most is 100")
		require.ErrorContains(t, sizes.Check(t.Context(), rediscaps.For("other"), 11), "the most is 10")
		require.NoError(t, sizes.SetLimits([]rediscaps.Limit{forPro(uploadLimit(10), 50)}))
		require.ErrorContains(t, sizes.Check(t.Context(), rig.Acme, 51), "the most is 50")
	}
}

func TestPlansThatCannotWorkAreConfigErrors(t *testing.T) {
	t.Parallel()
	for want, limit := range map[string]rediscaps.Limit{
		"both Global and Plans": rig.AsGlobal(forPro(rig.Hourly(1), 5)),
		`Plans["pro"] is -1`:    forPro(rig.Hourly(1), -1),
		"a plan with no name":   byPlan(rig.Hourly(1), map[string]int64{"": 5}),
		"not valid UTF-8":       byPlan(rig.Hourly(1), map[string]int64{"\xff": 5}),
	} {
		_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{limit}, PlanFunc: plansOf().planFunc})
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, want)
	}

	counts, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.Hourly(1)}})
	require.NoError(t, err)
	_, sizeErr := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{forPro(uploadLimit(1), 5)}})
	for _, err := range []error{sizeErr, counts.SetLimits([]rediscaps.Limit{forPro(rig.Hourly(1), 5)})} {
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, "PlanFunc is nil")
	}
}

func TestALimiterKeepsItsOwnCopyOfPlans(t *testing.T) {
	t.Parallel()
	limit := forPro(rig.Hourly(1), 5)
	p := rig.NewShop(t, limit).Start(plansOf("acme", "pro").use, func(cfg *rediscaps.CountConfig) {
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

func TestPlansRoundTripThroughJSON(t *testing.T) {
	t.Parallel()
	limits, err := rediscaps.ParseLimits([]byte("[" + limitWith(`"max": 1, "plans": {"pro": "2kB", "Pro": 0, "max": "unlimited"}`) + "]"))
	require.NoError(t, err)
	assert.Equal(t, byPlan(rig.Projects(1), map[string]int64{"pro": 2000, "Pro": 0, "max": rediscaps.Unlimited}), limits[0])
	written, err := json.Marshal(limits[0])
	require.NoError(t, err)
	assert.JSONEq(t, limitWith(`"max": 1, "plans": {"pro": 2000, "Pro": 0, "max": "unlimited"}`), string(written))

	for plans, want := range map[string]string{
		`{"pro": 1, "pro": 2}`: `"pro" is given twice`,
		`{"pro": null}`:        `"pro": null is neither a whole number`,
		`{"pro": 10.000}`:      "may separate thousands",
		`{"pro": -1}`:          "neither a whole number",
		`{"pro ": 1}`:          "begins or ends with a space",
		`["pro"]`:              `expected an object such as {"pro": 100}`,
	} {
		_, err := rediscaps.ParseLimits([]byte("[" + limitWith(`"max": 1, "plans": `+plans) + "]"))
		require.ErrorIs(t, err, rediscaps.ErrConfig, plans)
		require.ErrorContains(t, err, want)
	}
}
