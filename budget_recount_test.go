package rediscaps_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestALapsedEstimateIsChargedAndItsOverrunIsTold(t *testing.T) {
	t.Parallel()
	eachBudget(t, 100, func(t *testing.T, g *gateway) {
		p := g.start()
		fits, passes, fails := p.mustReserve(acmeTokens(10)), p.mustReserve(acmeTokens(60)), p.mustReserve(acmeTokens(1))
		g.advance(gatewayLease)
		p.mustSpend(90)
		require.NoError(t, fits.Commit(t.Context()))
		assert.Empty(t, p.overruns())

		require.ErrorIs(t, passes.Commit(t.Context()), rediscaps.ErrOverrun)
		p.assertBudget(160, 0)
		require.Len(t, p.overruns(), 1)
		assert.Equal(t, "budget", p.overruns()[0].Counter.Key.Limit)

		require.NoError(t, fails.Report("tokens", 5))
		require.NoError(t, fails.Cancel(t.Context()))
		p.assertBudget(165, 0)
		assert.Len(t, p.overruns(), 2)
	})
}

func TestALapsedEstimateOverrunsIfItsRoomIsOnlyReserved(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		lapsed := p.mustReserve(acmeTokens(60))
		g.advance(gatewayLease)
		next := p.mustReserve(acmeTokens(100))
		g.table.Insert(acmeTokens(60))
		require.ErrorIs(t, lapsed.Commit(t.Context()), rediscaps.ErrOverrun)
		require.NoError(t, next.Cancel(t.Context()))
		p.assertBudget(60, 0)
	})
}

func TestDoTellsTheObserverOfABudgetsOverrun(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*gateway, *process){
		"the lease lapses":    func(g *gateway, _ *process) { g.advance(gatewayLease) },
		"the counter is lost": func(g *gateway, _ *process) { g.flush() },
		"the commit is late":  func(g *gateway, p *process) { p.setDown(true); g.advance(gatewayLease) },
	} {
		t.Run(name, func(t *testing.T) {
			g := newGateway(t, tokenBudget(100))
			p := g.start()
			require.NoError(t, p.Do(t.Context(), acmeTokens(60), func(context.Context) error {
				lose(g, p)
				g.start().mustSpend(100)
				return nil
			}))
			p.setDown(false)
			p.deliverPending()
			p.assertBudget(160, 0)
			eventually(t, "the observer is told once", func() bool { return len(p.overruns()) == 1 })
		})
	}
}

func TestARowThatIsWrittenBeforeItsSpendCountsOnce(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		g.advanceTo(february.Add(-time.Hour))
		p := g.start(g.withTable)
		g.table.Insert(acmeTokens(400))
		p.mustSpend(400)
		p.assertBudget(400, 0)

		g.advanceTo(february) // This time nothing reads the counter before the next call.
		g.table.Insert(acmeTokens(400))
		p.mustSpend(400)
		p.mustSpend(600)
		assert.EqualValues(t, 1000, p.mustRefuse(acmeTokens(1)).Counter.Used)
	})
}

func TestAnIdleTenantsRowCountsOnceWithinAPeriod(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		for range 2 {
			g.table.Insert(acmeTokens(300))
			p.mustSpend(300)
			g.advance(gatewayRefresh)
		}
		p.assertBudget(600, 0)
		g.table.Insert(acmeTokens(100))
		g.advance(gatewayRefresh)
		p.mustSpend(100)
		assert.EqualValues(t, 300, p.available(acme))
	})
}

func TestCallsInFlightAtAFlushOrAResetCountOnce(t *testing.T) {
	t.Parallel()
	test := func(t *testing.T, g *gateway, lose func(*process)) {
		p := g.start(g.withTable)
		p.mustCreate(acmeTokens(100), 1)
		first, second, third := p.mustReserve(acmeTokens(10)), p.mustReserve(acmeTokens(100)), p.mustReserve(acmeTokens(200))
		g.table.Insert(acmeTokens(3 * 100))
		lose(p)
		p.mustReport(first, 100)
		p.recountAcme()
		p.mustReport(second, 100)
		p.mustReport(third, 100)
		p.mustCreate(acmeTokens(600), 1)
		p.assertBudget(1000, 0)
		assert.Empty(t, p.overruns())
	}
	t.Run("flush", func(t *testing.T) {
		g := newGateway(t, tokenBudget(1000))
		test(t, g, func(*process) { g.flush() })
	})
	eachBudget(t, 1000, func(t *testing.T, g *gateway) { test(t, g, (*process).resetBudget) })
}

// startWithHiddenUsage returns a process whose second count has found 900 that only the table knows of.
func (g *gateway) startWithHiddenUsage() *process {
	p := g.start(g.withTable)
	p.assertBudget(0, 0)
	g.table.Insert(acmeTokens(900))
	p.recountAcme()
	return p
}

func TestLaterCallsNeverLowerWhatACountHasFound(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		p := g.startWithHiddenUsage()
		open := p.mustReserve(acmeTokens(100))
		for range 2 {
			p.recountAcme()
		}
		p.assertBudget(900, 100)
		require.NoError(t, open.Cancel(t.Context()))

		var errs []error
		for range 3 { // The table is late, and gets none of these.
			errs = append(errs, p.useTokens(25, 25), p.Spend(t.Context(), acmeTokens(25)))
			p.recountAcme()
		}
		assert.Equal(t, 4, granted(t, errs))
		p.assertBudget(1000, 0)
	})
}

func TestACallThatWasUnderWayAtACountIsForgivenOnlyOnce(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		r := p.mustReserve(acmeTokens(50))
		g.table.Insert(acmeTokens(900)) // It may or may not have that call's row.
		p.recountAcme()
		p.mustReport(r, 50)
		p.assertBudget(900, 0)
		for used := int64(950); used <= 1000; used += 50 {
			r := p.mustReserve(acmeTokens(50))
			p.recountAcme()
			p.mustReport(r, 50)
			p.recountAcme()
			p.assertBudget(used, 0)
		}
		p.mustRefuse(acmeTokens(1))
	})
}

func TestOnlyAResetLowersABudgetToATableThatHasShrunk(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		plan := newSizePlan(0)
		p := g.start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
				return plan.most.Load(), nil
			}
		})
		for _, spent := range []int64{0, 900, 200} {
			plan.most.Store(spent)
			p.recountAcme()
		}
		p.assertBudget(900, 0)
		p.resetBudget()
		p.assertBudget(200, 0)
	})
}

func TestABudgetKeepsItsUsageWhenItsConditionsAreEdited(t *testing.T) {
	t.Parallel()
	large := func(n int64) rediscaps.Request { return acmeTokens(n).With("model", "large") }
	for name, limit := range map[string]rediscaps.Limit{
		"a tenant's": tokenBudget(1000), "Global": asGlobal(tokenBudget(1000)), "split": splitBy(tokenBudget(1000), "model"),
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, []rediscaps.Limit{onlyIf(limit, rediscaps.OneOf("model", "large"))}, func(t *testing.T, g *gateway) {
				p := g.start(g.withTable) // The table is late throughout.
				require.NoError(t, p.Spend(t.Context(), large(500)))
				for i, edited := range []rediscaps.Limit{
					onlyIf(limit, rediscaps.OneOf("model", "large", "huge")),
					onlyIf(limit, rediscaps.Has("model")),
					limit,
					onlyIf(limit, rediscaps.OneOf("model", "large")),
				} {
					across := p.mustReserve(large(100))
					p.mustSetLimits(edited)
					want := byLimit{"budget": 600 + 100*int64(i)}
					assert.Equal(t, want, p.taken(large(0)))
					require.NoError(t, across.Commit(t.Context()))
					p.recountAcme()
					assert.Equal(t, want, p.taken(large(0)))
				}
				p.mustRefuse(large(101))
				assert.Len(t, listedUse(t, p.List(t.Context())), 1)
			})
		})
	}
}

func TestABudgetThat720d211StoredKeepsItsUsageWhenItsConditionsAreEdited(t *testing.T) {
	t.Parallel()
	ctx, r := t.Context(), openSample(t, readSampleFile(t))
	ai := r.limiters["ai"]
	used := func() (used []int64) {
		counters, err := ai.Counters(ctx, sampleCall)
		require.NoError(t, err)
		for _, c := range counters {
			used = append(used, c.Used)
		}
		return used
	}
	require.NoError(t, ai.Spend(ctx, sampleCall.N(5)))

	stored, edited := ai.Limits(), ai.Limits()
	for i := range edited { // The first had no conditions.
		edited[i] = onlyIf(edited[i], rediscaps.OneOf("model", "large", "huge", "vast"))
	}
	require.NoError(t, ai.SetLimits(edited))
	assert.Equal(t, []int64{165, 65}, used())
	require.ErrorIs(t, ai.Spend(ctx, sampleCall.N(401)), rediscaps.ErrLimitExceeded, "35 are still reserved")
	require.NoError(t, ai.Spend(ctx, sampleCall.N(400)))

	// What was stored under the first conditions does not come back with them.
	require.NoError(t, ai.Reset(ctx, rediscaps.Key{Namespace: "ai", Limit: "large models", Tenant: "acme"}.With("user", "ann")))
	require.NoError(t, ai.SetLimits(stored))
	require.NoError(t, ai.Refresh(ctx, sampleCall))
	assert.Equal(t, []int64{565, 0}, used())
}

func TestAPeriodsFirstDecisionReadsTheLimitAgain(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]func(p *process, running *rediscaps.Reservation){
		"a request":  func(*process, *rediscaps.Reservation) {},
		"a report":   func(p *process, running *rediscaps.Reservation) { p.mustReport(running, 0) },
		"a renewal":  func(p *process, running *rediscaps.Reservation) { _ = running.Extend(p.shop.t.Context()) },
		"a listing":  func(p *process, _ *rediscaps.Reservation) { askAdmin(p, "GET", "/nearest") },
		"a question": func(p *process, _ *rediscaps.Reservation) { assert.EqualValues(p.shop.t, 100, p.available(acme)) },
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
				g.advanceTo(february.Add(-time.Second))
				p := g.start(g.withPlans)
				p.mustSpend(500)
				running := p.mustReserve(acmeTokens(0))
				g.setPlan("acme", 100)
				g.advance(time.Second)
				first(p, running)
				assert.EqualValues(t, 100, p.mustRefuse(acmeTokens(1000)).Counter.Max)
				p.mustSpend(100)
			})
		})
	}
}

func TestAnAnchorThatMovesBackALittleAddsNoPeriod(t *testing.T) {
	t.Parallel()
	const tenth = 31 * oneDay / 10
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withAnchor, g.withTable)
		p.mustCreate(acmeTokens(100), 1)
		for _, step := range []struct{ anchor, end time.Time }{
			{february.Add(-time.Second), february.Add(-time.Second)},
			{february.Add(-tenth), february.Add(-tenth)},
			{february.Add(-tenth - time.Second), february.Add(-tenth-time.Second).AddDate(0, 1, 0)},
			{february.Add(-time.Second), february.Add(-time.Second)},
		} {
			g.setAnchor(step.anchor)
			p.recountAcme()
			c := p.mustRefuse(acmeTokens(1)).Counter
			assert.Equal(t, [2]time.Time{utcTime("2031-01-01 00:00"), step.end}, [2]time.Time{c.PeriodStart, c.PeriodEnd})
		}
		g.advanceTo(february.Add(-time.Second))
		p.mustCreate(acmeTokens(100), 1)
		g.advanceTo(february.Add(oneDay))
		p.mustRefuse(acmeTokens(1))
	})
}

func TestAnchorsThatTakeTurnsDoNotPushThePeriodsEndOn(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]time.Time{"a second apart": february.Add(-time.Second), "days apart": february.Add(9 * oneDay)} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
				g.setAnchor(february)
				p := g.start(g.withAnchor)
				p.mustSpend(100)
				for turn := range 12 {
					anchor := []time.Time{other, february}[turn%2]
					if g.setAnchor(anchor); !g.local {
						p = g.start(g.withAnchor)
					}
					g.advance(gatewayRefresh)
					assert.Equal(t, anchor, p.mustRefuse(acmeTokens(1)).Counter.PeriodEnd)
				}
				g.advanceTo(february)
				p.mustSpend(100)
			})
		})
	}
}

func TestCountersAreStillListedUnderANewDefaultMax(t *testing.T) {
	t.Parallel()
	eachStore(t, fiveKinds(9), func(t *testing.T, g *gateway) {
		g.setPlan("acme", 50)
		p := g.start(g.withPlans)
		for _, req := range []rediscaps.Request{acmeTokens(2), rediscaps.For("other").NFor("tokens", 3)} {
			p.mustCreate(req, 1)
			p.mustReserve(req)
		}
		all, own := listedUse(t, p.List(t.Context())), listedUse(t, p.ListTenant(t.Context(), "acme"))
		require.Len(t, all, 10)
		for _, limit := range []int64{20, 30} {
			p.mustSetLimits(fiveKinds(limit)...)
			assert.Equal(t, all, listedUse(t, p.List(t.Context())))
			assert.Equal(t, own, listedUse(t, p.ListTenant(t.Context(), "acme")))
			nearest, _ := adminPage(t, p, "/nearest")
			assert.Len(t, nearest, 10)
			counters, _ := adminPage(t, p, "/counters?tenant=acme")
			assert.Len(t, counters, 5)
			for c := range p.ListTenant(t.Context(), "acme") {
				assert.EqualValues(t, 50, c.Max, c.Key.Limit)
			}
		}
	})
}
