package rediscaps_test

import (
	"context"
	"errors"
	"math"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	_ "time/tzdata" // The zones must not depend on the machine.

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func assertPeriod(t *testing.T, p *process, start, end string) {
	t.Helper()
	c := p.budget()
	assert.Equal(t, [2]time.Time{utcTime(start), utcTime(end)}, [2]time.Time{c.PeriodStart, c.PeriodEnd})
}

func TestASpentBudgetIsA402UntilItsPeriodEnds(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start(withCounter(nil))
		p.mustUseTokens(900, 100)
		p.mustUseTokens(10, 2000)
		refusal := p.mustRefuse(acmeTokens(0))
		assert.Equal(t, http.StatusPaymentRequired, rediscaps.StatusCode(refusal))
		assert.Contains(t, rediscaps.Explain(refusal), "2031-02-01T00:00:00Z")
		assert.Equal(t, february.Sub(midJanuary), refusal.RetryAfter)
		assert.Equal(t, rediscaps.Counter{
			Key: shopKey("budget", "acme"), Max: 1000, Used: 2100,
			ResetsIn: refusal.RetryAfter, PeriodStart: utcTime("2031-01-01 00:00"), PeriodEnd: february,
		}, refusal.Counter)

		g.advanceTo(february.Add(-time.Millisecond))
		assert.Equal(t, time.Millisecond, p.mustRefuse(acmeTokens(0)).RetryAfter)
		g.advance(time.Millisecond)
		p.mustUseTokens(1000, 1)
		assertPeriod(t, p, "2031-02-01 00:00", "2031-03-01 00:00")
	})
}

func TestPeriodsFollowTheAnchorsCalendar(t *testing.T) {
	t.Parallel()
	berlin, err := time.LoadLocation("Europe/Berlin")
	require.NoError(t, err)
	midnight := time.Date(2020, time.June, 1, 0, 0, 0, 0, berlin)
	for name, c := range map[string]struct {
		period     rediscaps.Period
		anchor     time.Time
		boundaries []string
	}{
		"UTC days":      {rediscaps.Day, time.Time{}, []string{"2031-01-16 00:00", "2031-01-17 00:00", "2031-01-18 00:00"}},
		"from Monday":   {rediscaps.Week, time.Time{}, []string{"2031-01-20 00:00", "2031-01-27 00:00"}},
		"UTC years":     {rediscaps.Year, time.Time{}, []string{"2032-01-01 00:00", "2033-01-01 00:00"}},
		"the 31st":      {rediscaps.Month, utcTime("2030-08-31 09:30"), []string{"2031-01-31 09:30", "2031-02-28 09:30", "2031-03-31 09:30"}},
		"29 February":   {rediscaps.Year, utcTime("2028-02-29 00:00"), []string{"2031-02-28 00:00", "2032-02-29 00:00"}},
		"in the future": {rediscaps.Month, utcTime("2040-05-20 08:00"), []string{"2031-01-20 08:00", "2031-02-20 08:00"}},
		"23 hours":      {rediscaps.Day, midnight, []string{"2031-03-29 23:00", "2031-03-30 22:00"}},
		"25 hours":      {rediscaps.Day, midnight, []string{"2031-10-25 22:00", "2031-10-26 23:00"}},
	} {
		t.Run(name, func(t *testing.T) {
			limit := tokenBudget(10)
			limit.Period = c.period
			eachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
				g.setAnchor(c.anchor)
				p := g.start(g.withAnchor, g.withTable)
				for i, start := range c.boundaries[:len(c.boundaries)-1] {
					g.advanceTo(utcTime(start))
					p.mustCreate(acmeTokens(10), 1)
					g.advanceTo(utcTime(c.boundaries[i+1]).Add(-time.Millisecond))
					p.mustRefuse(acmeTokens(1))
					assertPeriod(t, p, start, c.boundaries[i+1])
				}
			})
		})
	}
}

func TestWorkIsChargedToThePeriodInWhichItEnds(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		g.advanceTo(february.Add(-time.Minute))
		p := g.start(g.withTable)
		p.mustCreate(acmeTokens(30), 1)
		r := p.mustReserve(acmeTokens(60))
		g.advance(2 * time.Minute)
		g.table.SetError(errDatabase) // A boundary needs no recount.
		assert.Equal(t, time.Second, p.mustRefuse(acmeTokens(41)).RetryAfter, "the estimate carries over")
		p.mustUseTokens(40, 1)
		p.mustReport(r, 70)
		c := p.budget()
		assert.Equal(t, [2]int64{71, 0}, [2]int64{c.Used, c.Reserved})
	})
}

func TestABudgetThatWasIdleForPeriodsStartsAtZero(t *testing.T) {
	t.Parallel()
	daily := tokenBudget(10)
	daily.Period = rediscaps.Day
	eachStore(t, []rediscaps.Limit{daily}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustUseTokens(9, 9)
		r := p.mustReserve(acmeTokens(1))
		g.advance(2 * oneDay) // The key is still there, but knows no period.
		p.mustReport(r, 2)
		assert.Equal(t, byLimit{"budget": 2}, p.taken(acme))
		assertPeriod(t, p, "2031-01-17 00:00", "2031-01-18 00:00")
	})
}

func TestACountWhosePeriodHasEndedIsDiscarded(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		g.advanceTo(february.Add(-time.Millisecond))
		g.table.Insert(acmeTokens(100))
		crossBoundary := sync.OnceFunc(func() { g.advanceTo(february) })
		p := g.start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(ctx context.Context, key rediscaps.Key, start, end time.Time) (int64, error) {
				defer crossBoundary()
				return g.table.Spent(ctx, key, start, end)
			}
		})
		p.mustUseTokens(100, 1)
		assert.Equal(t, byLimit{"budget": 1}, p.taken(acme))
		eventually(t, "the observer is told", func() bool { return len(p.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded)) == 1 })
	})
}

func TestANewAnchorKeepsTheUsageAndNeverShortensThePeriod(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withAnchor, g.withTable)
		p.mustCreate(acmeTokens(100), 1)
		g.setAnchor(midJanuary.Add(time.Hour))
		p.recountAcme()
		assertPeriod(t, p, "2031-01-01 00:00", "2031-02-15 13:00")
		g.advanceTo(utcTime("2031-02-15 12:59"))
		p.mustRefuse(acmeTokens(1))
		g.advance(time.Minute)
		p.mustCreate(acmeTokens(100), 1)
		assertPeriod(t, p, "2031-02-15 13:00", "2031-03-15 13:00")
	})
}

func TestUsageThatIsRecordedBeforeItsReportCountsOnce(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		r := p.mustReserve(acmeTokens(10))
		g.table.Insert(acmeTokens(300))
		p.recountAcme()
		assert.Equal(t, byLimit{"budget": 310}, p.taken(acme), "the row may be another call's")
		p.mustReport(r, 300)
		assert.Equal(t, byLimit{"budget": 300}, p.taken(acme))
	})
}

func TestATableThatIsWrittenLateNeverLowersABudget(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		p.mustUseTokens(900, 300)
		p.mustUseTokens(700, 100)
		assert.Equal(t, 1, g.table.Calls(), "settling lower needs no recount")
		for _, step := range []struct{ recorded, want int64 }{{0, 400}, {400, 400}, {50, 450}} {
			g.table.Insert(acmeTokens(step.recorded))
			p.recountAcme()
			assert.Equal(t, byLimit{"budget": step.want}, p.taken(acme))
		}
	})
}

func TestAfterALossABudgetGoesOnFromWhatWasRecorded(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenBudget(1000))
	p := g.start(g.withTable)
	p.mustCreate(acmeTokens(500), 1)
	g.advanceTo(february.Add(10 * oneDay))
	p.mustCreate(acmeTokens(700), 1)
	g.flush()
	assert.EqualValues(t, 700, p.mustRefuse(acmeTokens(301)).Counter.Used)
	g.flush()
	assert.Equal(t, byLimit{"budget": 0}, g.start().taken(acme), "without SpentFunc")
}

func TestAReportThatComesBeforeTheFirstCountIsNotDoubledForTheMonth(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenBudget(1000))
	p := g.start(g.withTable)
	p.mustCreate(acmeTokens(500), 1)
	r := p.mustReserve(acmeTokens(10))
	g.flush()
	g.table.Insert(acmeTokens(200))
	p.mustReport(r, 200)
	assert.GreaterOrEqual(t, p.budget().Used, int64(700))
	p.recountAcme()
	assert.EqualValues(t, 700, p.budget().Used)
}

func TestResetStartsABudgetFromItsTableAndKeepsItsReservations(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		p.mustUseTokens(1, 900)
		r := p.mustReserve(acmeTokens(10))
		g.table.Insert(acmeTokens(200))
		require.NoError(t, p.Reset(t.Context(), shopKey("budget", "acme")))
		assert.Equal(t, byLimit{"budget": 210}, p.taken(acme))
		g.table.Insert(acmeTokens(5))
		p.mustReport(r, 5)
		assert.Equal(t, byLimit{"budget": 205}, p.taken(acme))
	})
}

func TestADeadProcesssEstimateComesBackAndItsRecordedUsageStays(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		stalled := p.mustReserve(acmeTokens(900))
		g.table.Insert(acmeTokens(50))
		g.advance(gatewayLease - time.Minute)
		p.mustRefuse(acmeTokens(101))
		g.advance(time.Minute)
		p.mustUseTokens(950, 0)
		assert.Equal(t, byLimit{"budget": 50}, p.taken(acme))

		p.mustReport(stalled, 80) // A report needs no reservation.
		p.recountAcme()
		assert.Equal(t, byLimit{"budget": 80}, p.taken(acme))
	})
}

func TestAbandonedEstimatesOfZeroAreSweptToo(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start()
		abandoned := p.mustReserve(acmeTokens(0))
		g.advance(gatewayLease)
		p.recountAcme()
		require.ErrorIs(t, abandoned.Extend(t.Context()), rediscaps.ErrLeaseLost)
	})
}

func TestABadCallbackFailsTheCallAndLosesNoUsage(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		spent               int64
		anchor              time.Time
		spentErr, anchorErr error
		want                error
	}{
		"SpentFunc: the database":  {spentErr: errDatabase, want: rediscaps.ErrUnavailable},
		"AnchorFunc: the database": {anchorErr: errDatabase, want: rediscaps.ErrUnavailable},
		"AnchorFunc: rediscaps":    {anchorErr: rediscaps.ErrNotFound, want: rediscaps.ErrNotFound},
		"SpentFunc's result":       {spent: -1, want: rediscaps.ErrConfig},
		"9223372036854775807":      {spent: math.MaxInt64, want: rediscaps.ErrConfig},
		"AnchorFunc's result":      {anchor: time.Unix(midJanuary.UnixMilli(), 0), want: rediscaps.ErrConfig},
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
				var bad atomic.Bool
				p := g.start(func(cfg *rediscaps.CountConfig) {
					cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
						if bad.Load() {
							return c.spent, c.spentErr
						}
						return 0, nil
					}
					cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) {
						if bad.Load() {
							return c.anchor, c.anchorErr
						}
						return time.Time{}, nil
					}
				})
				p.mustUseTokens(1, 100)
				r := p.mustReserve(acmeTokens(1))
				bad.Store(true)
				require.ErrorIs(t, p.Refresh(t.Context(), acme), c.want)
				err := p.useTokens(1, 1)
				require.ErrorIs(t, err, c.want)
				assert.ErrorContains(t, err, name)
				p.mustReport(r, 20)

				bad.Store(false)
				p.recountAcme()
				assert.Equal(t, byLimit{"budget": 120}, p.taken(acme))
			})
		})
	}
}

// budgetCrossings returns the usage at each event that crossed the mark.
func budgetCrossings(p *process, fraction float64) (used []int64) {
	p.events.mu.Lock()
	defer p.events.mu.Unlock()
	for _, e := range p.events.all {
		if e.Crossed(fraction) {
			used = append(used, e.Counter.Used)
		}
	}
	return used
}

func TestABudgetsMarkIsCrossedOnceAPeriodByRealUsage(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{hourly(99), tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		p := g.start()
		for used := int64(0); used < 900; used += 90 {
			p.mustUseTokens(1000-used, 90)
			p.recountAcme()
		}
		assert.Equal(t, []int64{810}, budgetCrossings(p, 0.8))
		g.advanceTo(february)
		p.mustUseTokens(1, 5000)
		assert.Equal(t, []int64{810, 5000}, budgetCrossings(p, 0.8))
	})
}

func TestARecountCrossesAMarkAndAFallDoesNotRepeatIt(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		var spent atomic.Int64
		p := g.start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return spent.Load(), nil }
		})
		for _, n := range []int64{0, 850, 100, 900, 0} {
			spent.Store(n)
			p.recountAcme()
		}
		p.mustUseTokens(1, 820)
		assert.Equal(t, []int64{850}, budgetCrossings(p, 0.8))
	})
}

func TestOneOfManyRacingChargesCrossesABudgetsMark(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		p := g.start()
		require.NoError(t, errors.Join(together(100, func(i int) error {
			if i%4 == 0 {
				return p.useTokens(0, 1)
			}
			return p.Spend(t.Context(), acmeTokens(1))
		})...))
		for mark := int64(1); mark <= 100; mark++ {
			assert.Equal(t, []int64{mark}, budgetCrossings(p, float64(mark)/100))
		}
	})
}

func TestEachBudgetHasItsOwnEventForASettlement(t *testing.T) {
	t.Parallel()
	daily := tokenBudget(10)
	daily.Name, daily.Period = "daily", rediscaps.Day
	eachStore(t, []rediscaps.Limit{hourly(9), tokenBudget(100), daily}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustUseTokens(10, 8)
		crossed := make(map[string]bool)
		for _, e := range p.events.of(rediscaps.OpSettle, rediscaps.OutcomeOK) {
			assert.Equal(t, [2]int64{8, 8}, [2]int64{e.Amount, e.Counter.Used})
			crossed[e.Counter.Key.Limit] = e.Crossed(0.8)
		}
		assert.Equal(t, map[string]bool{"budget": false, "daily": true}, crossed)
	})
}

func TestAnchorFuncRunsWithMaxFuncAndNotOnEveryRequest(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(100)}, func(t *testing.T, g *gateway) {
		var anchors atomic.Int64
		plan := newSizePlan(100)
		p := g.start(func(cfg *rediscaps.CountConfig) {
			cfg.MaxFunc = plan.maxOf
			cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) {
				anchors.Add(1)
				return time.Time{}, nil
			}
		})
		p.mustCreate(acmeTokens(1), 10)
		p.recountAcme()
		assert.Equal(t, [2]int64{2, 2}, [2]int64{plan.calls.Load(), anchors.Load()})
	})
}
