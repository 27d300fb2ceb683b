package quota_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestALapsedEstimateIsChargedAndItsOverrunIsTold(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 100, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		fits, passes, fails := p.MustReserve(rig.AcmeTokens(10)), p.MustReserve(rig.AcmeTokens(60)), p.MustReserve(rig.AcmeTokens(1))
		g.Advance(rig.GatewayLease)
		p.MustSpend(90)
		require.NoError(t, fits.Commit(t.Context()))
		assert.Empty(t, p.Overruns())

		require.ErrorIs(t, passes.Commit(t.Context()), rediscaps.ErrOverrun)
		p.AssertBudget(160, 0)
		require.Len(t, p.Overruns(), 1)
		assert.Equal(t, "budget", p.Overruns()[0].Counter.Key.Limit)

		require.NoError(t, fails.Report("tokens", 5))
		require.NoError(t, fails.Cancel(t.Context()))
		p.AssertBudget(165, 0)
		assert.Len(t, p.Overruns(), 2)
	})
}

func TestALapsedEstimateOverrunsIfItsRoomIsOnlyReserved(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		lapsed := p.MustReserve(rig.AcmeTokens(60))
		g.Advance(rig.GatewayLease)
		next := p.MustReserve(rig.AcmeTokens(100))
		g.Table.Insert(rig.AcmeTokens(60))
		require.ErrorIs(t, lapsed.Commit(t.Context()), rediscaps.ErrOverrun)
		require.NoError(t, next.Cancel(t.Context()))
		p.AssertBudget(60, 0)
	})
}

func TestDoTellsTheObserverOfABudgetsOverrun(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*rig.Gateway, *rig.Process){
		"the lease lapses":    func(g *rig.Gateway, _ *rig.Process) { g.Advance(rig.GatewayLease) },
		"the counter is lost": func(g *rig.Gateway, _ *rig.Process) { g.Flush() },
		"the commit is late":  func(g *rig.Gateway, p *rig.Process) { p.SetDown(true); g.Advance(rig.GatewayLease) },
	} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, rig.TokenBudget(100))
			p := g.Start()
			require.NoError(t, p.Do(t.Context(), rig.AcmeTokens(60), func(context.Context) error {
				lose(g, p)
				g.Start().MustSpend(100)
				return nil
			}))
			p.SetDown(false)
			p.DeliverPending()
			p.AssertBudget(160, 0)
			rig.Eventually(t, "the observer is told once", func() bool { return len(p.Overruns()) == 1 })
		})
	}
}

func TestARowThatIsWrittenBeforeItsSpendCountsOnce(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		g.AdvanceTo(rig.February.Add(-time.Hour))
		p := g.Start(g.WithTable)
		g.Table.Insert(rig.AcmeTokens(400))
		p.MustSpend(400)
		p.AssertBudget(400, 0)

		g.AdvanceTo(rig.February) // This time nothing reads the counter before the next call.
		g.Table.Insert(rig.AcmeTokens(400))
		p.MustSpend(400)
		p.MustSpend(600)
		assert.EqualValues(t, 1000, p.MustRefuse(rig.AcmeTokens(1)).Counter.Used)
	})
}

func TestAnIdleTenantsRowCountsOnceWithinAPeriod(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		for range 2 {
			g.Table.Insert(rig.AcmeTokens(300))
			p.MustSpend(300)
			g.Advance(rig.GatewayRefresh)
		}
		p.AssertBudget(600, 0)
		g.Table.Insert(rig.AcmeTokens(100))
		g.Advance(rig.GatewayRefresh)
		p.MustSpend(100)
		assert.EqualValues(t, 300, p.MustAvailable(rig.Acme))
	})
}

func TestCallsInFlightAtAFlushOrAResetCountOnce(t *testing.T) {
	t.Parallel()
	test := func(t *testing.T, g *rig.Gateway, lose func(*rig.Process)) {
		p := g.Start(g.WithTable)
		p.MustCreate(rig.AcmeTokens(100), 1)
		first, second, third := p.MustReserve(rig.AcmeTokens(10)), p.MustReserve(rig.AcmeTokens(100)), p.MustReserve(rig.AcmeTokens(200))
		g.Table.Insert(rig.AcmeTokens(3 * 100))
		lose(p)
		p.MustReport(first, 100)
		p.RecountAcme()
		p.MustReport(second, 100)
		p.MustReport(third, 100)
		p.MustCreate(rig.AcmeTokens(600), 1)
		p.AssertBudget(1000, 0)
		assert.Empty(t, p.Overruns())
	}
	t.Run("flush", func(t *testing.T) {
		g := rig.NewGateway(t, rig.TokenBudget(1000))
		test(t, g, func(*rig.Process) { g.Flush() })
	})
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) { test(t, g, (*rig.Process).ResetBudget) })
}

// startWithHiddenUsage returns a process whose second count has found 900 that only the table knows of.
func startWithHiddenUsage(g *rig.Gateway) *rig.Process {
	p := g.Start(g.WithTable)
	p.AssertBudget(0, 0)
	g.Table.Insert(rig.AcmeTokens(900))
	p.RecountAcme()
	return p
}

func TestLaterCallsNeverLowerWhatACountHasFound(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		p := startWithHiddenUsage(g)
		open := p.MustReserve(rig.AcmeTokens(100))
		for range 2 {
			p.RecountAcme()
		}
		p.AssertBudget(900, 100)
		require.NoError(t, open.Cancel(t.Context()))

		var errs []error
		for range 3 { // The table is late, and gets none of these.
			errs = append(errs, p.UseTokens(25, 25), p.Spend(t.Context(), rig.AcmeTokens(25)))
			p.RecountAcme()
		}
		assert.Equal(t, 4, rig.Granted(t, errs))
		p.AssertBudget(1000, 0)
	})
}

func TestACallThatWasUnderWayAtACountIsForgivenOnlyOnce(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		r := p.MustReserve(rig.AcmeTokens(50))
		g.Table.Insert(rig.AcmeTokens(900)) // It may or may not have that call's row.
		p.RecountAcme()
		p.MustReport(r, 50)
		p.AssertBudget(900, 0)
		for used := int64(950); used <= 1000; used += 50 {
			r := p.MustReserve(rig.AcmeTokens(50))
			p.RecountAcme()
			p.MustReport(r, 50)
			p.RecountAcme()
			p.AssertBudget(used, 0)
		}
		p.MustRefuse(rig.AcmeTokens(1))
	})
}

func TestOnlyAResetLowersABudgetToATableThatHasShrunk(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		plan := rig.NewSizePlan(0)
		p := g.Start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
				return plan.Most.Load(), nil
			}
		})
		for _, spent := range []int64{0, 900, 200} {
			plan.Most.Store(spent)
			p.RecountAcme()
		}
		p.AssertBudget(900, 0)
		p.ResetBudget()
		p.AssertBudget(200, 0)
	})
}

func TestABudgetKeepsItsUsageWhenItsConditionsAreEdited(t *testing.T) {
	t.Parallel()
	large := func(n int64) rediscaps.Request { return rig.AcmeTokens(n).With("model", "large") }
	for name, limit := range map[string]rediscaps.Limit{
		"a tenant's": rig.TokenBudget(1000), "Global": rig.AsGlobal(rig.TokenBudget(1000)), "split": rig.SplitBy(rig.TokenBudget(1000), "model"),
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.OnlyIf(limit, rediscaps.OneOf("model", "large"))}, func(t *testing.T, g *rig.Gateway) {
				p := g.Start(g.WithTable) // The table is late throughout.
				require.NoError(t, p.Spend(t.Context(), large(500)))
				for i, edited := range []rediscaps.Limit{
					rig.OnlyIf(limit, rediscaps.OneOf("model", "large", "huge")),
					rig.OnlyIf(limit, rediscaps.Has("model")),
					limit,
					rig.OnlyIf(limit, rediscaps.OneOf("model", "large")),
				} {
					across := p.MustReserve(large(100))
					p.MustSetLimits(edited)
					want := rig.ByLimit{"budget": 600 + 100*int64(i)}
					assert.Equal(t, want, p.Taken(large(0)))
					require.NoError(t, across.Commit(t.Context()))
					p.RecountAcme()
					assert.Equal(t, want, p.Taken(large(0)))
				}
				p.MustRefuse(large(101))
				assert.Len(t, rig.ListedUse(t, p.List(t.Context())), 1)
			})
		})
	}
}

func TestAPeriodsFirstDecisionReadsTheLimitAgain(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]func(p *rig.Process, running *rediscaps.Reservation){
		"a request": func(*rig.Process, *rediscaps.Reservation) {},
		"a report":  func(p *rig.Process, running *rediscaps.Reservation) { p.MustReport(running, 0) },
		"a renewal": func(p *rig.Process, running *rediscaps.Reservation) { _ = running.Extend(p.Shop.T.Context()) },
		"a listing": func(p *rig.Process, _ *rediscaps.Reservation) { rig.AskAdmin(p, "GET", "/nearest") },
		"a question": func(p *rig.Process, _ *rediscaps.Reservation) {
			assert.EqualValues(p.Shop.T, 100, p.MustAvailable(rig.Acme))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				g.AdvanceTo(rig.February.Add(-time.Second))
				p := g.Start(g.WithPlans)
				p.MustSpend(500)
				running := p.MustReserve(rig.AcmeTokens(0))
				g.SetPlan("acme", 100)
				g.Advance(time.Second)
				first(p, running)
				assert.EqualValues(t, 100, p.MustRefuse(rig.AcmeTokens(1000)).Counter.Max)
				p.MustSpend(100)
			})
		})
	}
}

func TestAnAnchorThatMovesBackALittleAddsNoPeriod(t *testing.T) {
	t.Parallel()
	const tenth = 31 * rig.OneDay / 10
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithAnchor, g.WithTable)
		p.MustCreate(rig.AcmeTokens(100), 1)
		for _, step := range []struct{ anchor, end time.Time }{
			{rig.February.Add(-time.Second), rig.February.Add(-time.Second)},
			{rig.February.Add(-tenth), rig.February.Add(-tenth)},
			{rig.February.Add(-tenth - time.Second), rig.February.Add(-tenth-time.Second).AddDate(0, 1, 0)},
			{rig.February.Add(-time.Second), rig.February.Add(-time.Second)},
		} {
			g.SetAnchor(step.anchor)
			p.RecountAcme()
			c := p.MustRefuse(rig.AcmeTokens(1)).Counter
			assert.Equal(t, [2]time.Time{rig.UTCTime("2031-01-01 00:00"), step.end}, [2]time.Time{c.PeriodStart, c.PeriodEnd})
		}
		g.AdvanceTo(rig.February.Add(-time.Second))
		p.MustCreate(rig.AcmeTokens(100), 1)
		g.AdvanceTo(rig.February.Add(rig.OneDay))
		p.MustRefuse(rig.AcmeTokens(1))
	})
}

func TestAnchorsThatTakeTurnsDoNotPushThePeriodsEndOn(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]time.Time{"a second apart": rig.February.Add(-time.Second), "days apart": rig.February.Add(9 * rig.OneDay)} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
				g.SetAnchor(rig.February)
				p := g.Start(g.WithAnchor)
				p.MustSpend(100)
				for turn := range 12 {
					anchor := []time.Time{other, rig.February}[turn%2]
					if g.SetAnchor(anchor); !g.Local {
						p = g.Start(g.WithAnchor)
					}
					g.Advance(rig.GatewayRefresh)
					assert.Equal(t, anchor, p.MustRefuse(rig.AcmeTokens(1)).Counter.PeriodEnd)
				}
				g.AdvanceTo(rig.February)
				p.MustSpend(100)
			})
		})
	}
}

func TestCountersAreStillListedUnderANewDefaultMax(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, rig.FiveKinds(9), func(t *testing.T, g *rig.Gateway) {
		g.SetPlan("acme", 50)
		p := g.Start(g.WithPlans)
		for _, req := range []rediscaps.Request{rig.AcmeTokens(2), rediscaps.For("other").NFor("tokens", 3)} {
			p.MustCreate(req, 1)
			p.MustReserve(req)
		}
		all, own := rig.ListedUse(t, p.List(t.Context())), rig.ListedUse(t, p.ListTenant(t.Context(), "acme"))
		require.Len(t, all, 10)
		for _, limit := range []int64{20, 30} {
			p.MustSetLimits(rig.FiveKinds(limit)...)
			assert.Equal(t, all, rig.ListedUse(t, p.List(t.Context())))
			assert.Equal(t, own, rig.ListedUse(t, p.ListTenant(t.Context(), "acme")))
			nearest, _ := rig.AdminPage(t, p, "/nearest")
			assert.Len(t, nearest, 10)
			counters, _ := rig.AdminPage(t, p, "/counters?tenant=acme")
			assert.Len(t, counters, 5)
			for c, err := range p.ListTenant(t.Context(), "acme") {
				require.NoError(t, err)
				assert.EqualValues(t, 50, c.Max, c.Key.Limit)
			}
		}
	})
}
