package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

func assertPeriod(t *testing.T, p *rig.Process, start, end string) {
	t.Helper()
	c := p.Budget()
	assert.Equal(t, [2]time.Time{rig.UTCTime(start), rig.UTCTime(end)}, [2]time.Time{c.PeriodStart, c.PeriodEnd})
}

func TestASpentBudgetIsA402UntilItsPeriodEnds(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(rig.WithCounter(nil))
		p.MustUseTokens(900, 100)
		p.MustUseTokens(10, 2000)
		refusal := p.MustRefuse(rig.AcmeTokens(0))
		assert.Equal(t, http.StatusPaymentRequired, rediscaps.StatusCode(refusal))
		assert.Contains(t, rediscaps.Explain(refusal), "2031-02-01T00:00:00Z")
		assert.Equal(t, rig.February.Sub(rig.MidJanuary), refusal.RetryAfter)
		assert.Equal(t, rediscaps.Counter{
			Key: rig.ShopKey("budget", "acme"), Max: 1000, Used: 2100,
			ResetsIn: refusal.RetryAfter, PeriodStart: rig.UTCTime("2031-01-01 00:00"), PeriodEnd: rig.February,
		}, refusal.Counter)

		g.AdvanceTo(rig.February.Add(-time.Millisecond))
		assert.Equal(t, time.Millisecond, p.MustRefuse(rig.AcmeTokens(0)).RetryAfter)
		g.Advance(time.Millisecond)
		p.MustUseTokens(1000, 1)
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
		"the 31st":      {rediscaps.Month, rig.UTCTime("2030-08-31 09:30"), []string{"2031-01-31 09:30", "2031-02-28 09:30", "2031-03-31 09:30"}},
		"29 February":   {rediscaps.Year, rig.UTCTime("2028-02-29 00:00"), []string{"2031-02-28 00:00", "2032-02-29 00:00"}},
		"in the future": {rediscaps.Month, rig.UTCTime("2040-05-20 08:00"), []string{"2031-01-20 08:00", "2031-02-20 08:00"}},
		"23 hours":      {rediscaps.Day, midnight, []string{"2031-03-29 23:00", "2031-03-30 22:00"}},
		"25 hours":      {rediscaps.Day, midnight, []string{"2031-10-25 22:00", "2031-10-26 23:00"}},
	} {
		t.Run(name, func(t *testing.T) {
			limit := rig.TokenBudget(10)
			limit.Period = c.period
			rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
				g.SetAnchor(c.anchor)
				p := g.Start(g.WithAnchor, g.WithTable)
				for i, start := range c.boundaries[:len(c.boundaries)-1] {
					g.AdvanceTo(rig.UTCTime(start))
					p.MustCreate(rig.AcmeTokens(10), 1)
					g.AdvanceTo(rig.UTCTime(c.boundaries[i+1]).Add(-time.Millisecond))
					p.MustRefuse(rig.AcmeTokens(1))
					assertPeriod(t, p, start, c.boundaries[i+1])
				}
			})
		})
	}
}

func TestWorkIsChargedToThePeriodInWhichItEnds(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		g.AdvanceTo(rig.February.Add(-time.Minute))
		p := g.Start(g.WithTable)
		p.MustCreate(rig.AcmeTokens(30), 1)
		r := p.MustReserve(rig.AcmeTokens(60))
		g.Advance(2 * time.Minute)
		g.Table.SetError(rig.ErrDatabase) // A boundary needs no recount.
		assert.Equal(t, time.Second, p.MustRefuse(rig.AcmeTokens(41)).RetryAfter, "the estimate carries over")
		p.MustUseTokens(40, 1)
		p.MustReport(r, 70)
		c := p.Budget()
		assert.Equal(t, [2]int64{71, 0}, [2]int64{c.Used, c.Reserved})
	})
}

func TestABudgetThatWasIdleForPeriodsStartsAtZero(t *testing.T) {
	t.Parallel()
	daily := rig.TokenBudget(10)
	daily.Period = rediscaps.Day
	rig.EachStore(t, []rediscaps.Limit{daily}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustUseTokens(9, 9)
		r := p.MustReserve(rig.AcmeTokens(1))
		g.Advance(2 * rig.OneDay) // The key is still there, but knows no period.
		p.MustReport(r, 2)
		assert.Equal(t, rig.ByLimit{"budget": 2}, p.Taken(rig.Acme))
		assertPeriod(t, p, "2031-01-17 00:00", "2031-01-18 00:00")
	})
}

func TestACountWhosePeriodHasEndedIsDiscarded(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		g.AdvanceTo(rig.February.Add(-time.Millisecond))
		g.Table.Insert(rig.AcmeTokens(100))
		crossBoundary := sync.OnceFunc(func() { g.AdvanceTo(rig.February) })
		p := g.Start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(ctx context.Context, key rediscaps.Key, start, end time.Time) (int64, error) {
				defer crossBoundary()
				return g.Table.Spent(ctx, key, start, end)
			}
		})
		p.MustUseTokens(100, 1)
		assert.Equal(t, rig.ByLimit{"budget": 1}, p.Taken(rig.Acme))
		rig.Eventually(t, "the observer is told", func() bool { return len(p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded)) == 1 })
	})
}

func TestANewAnchorKeepsTheUsageAndNeverShortensThePeriod(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithAnchor, g.WithTable)
		p.MustCreate(rig.AcmeTokens(100), 1)
		g.SetAnchor(rig.MidJanuary.Add(time.Hour))
		p.RecountAcme()
		assertPeriod(t, p, "2031-01-01 00:00", "2031-02-15 13:00")
		g.AdvanceTo(rig.UTCTime("2031-02-15 12:59"))
		p.MustRefuse(rig.AcmeTokens(1))
		g.Advance(time.Minute)
		p.MustCreate(rig.AcmeTokens(100), 1)
		assertPeriod(t, p, "2031-02-15 13:00", "2031-03-15 13:00")
	})
}

func TestUsageThatIsRecordedBeforeItsReportCountsOnce(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		r := p.MustReserve(rig.AcmeTokens(10))
		g.Table.Insert(rig.AcmeTokens(300))
		p.RecountAcme()
		assert.Equal(t, rig.ByLimit{"budget": 310}, p.Taken(rig.Acme), "the row may be another call's")
		p.MustReport(r, 300)
		assert.Equal(t, rig.ByLimit{"budget": 300}, p.Taken(rig.Acme))
	})
}

func TestATableThatIsWrittenLateNeverLowersABudget(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		p.MustUseTokens(900, 300)
		p.MustUseTokens(700, 100)
		assert.Equal(t, 1, g.Table.Calls(), "settling lower needs no recount")
		for _, step := range []struct{ recorded, want int64 }{{0, 400}, {400, 400}, {50, 450}} {
			g.Table.Insert(rig.AcmeTokens(step.recorded))
			p.RecountAcme()
			assert.Equal(t, rig.ByLimit{"budget": step.want}, p.Taken(rig.Acme))
		}
	})
}

func TestAfterALossABudgetGoesOnFromWhatWasRecorded(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	p := g.Start(g.WithTable)
	p.MustCreate(rig.AcmeTokens(500), 1)
	g.AdvanceTo(rig.February.Add(10 * rig.OneDay))
	p.MustCreate(rig.AcmeTokens(700), 1)
	g.Flush()
	assert.EqualValues(t, 700, p.MustRefuse(rig.AcmeTokens(301)).Counter.Used)
	g.Flush()
	assert.Equal(t, rig.ByLimit{"budget": 0}, g.Start().Taken(rig.Acme), "without SpentFunc")
}

func TestAReportThatComesBeforeTheFirstCountIsNotDoubledForTheMonth(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	p := g.Start(g.WithTable)
	p.MustCreate(rig.AcmeTokens(500), 1)
	r := p.MustReserve(rig.AcmeTokens(10))
	g.Flush()
	g.Table.Insert(rig.AcmeTokens(200))
	p.MustReport(r, 200)
	assert.GreaterOrEqual(t, p.Budget().Used, int64(700))
	p.RecountAcme()
	assert.EqualValues(t, 700, p.Budget().Used)
}

func TestResetStartsABudgetFromItsTableAndKeepsItsReservations(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		p.MustUseTokens(1, 900)
		r := p.MustReserve(rig.AcmeTokens(10))
		g.Table.Insert(rig.AcmeTokens(200))
		require.NoError(t, p.Reset(t.Context(), rig.ShopKey("budget", "acme")))
		assert.Equal(t, rig.ByLimit{"budget": 210}, p.Taken(rig.Acme))
		g.Table.Insert(rig.AcmeTokens(5))
		p.MustReport(r, 5)
		assert.Equal(t, rig.ByLimit{"budget": 205}, p.Taken(rig.Acme))
	})
}

func TestADeadProcesssEstimateComesBackAndItsRecordedUsageStays(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		stalled := p.MustReserve(rig.AcmeTokens(900))
		g.Table.Insert(rig.AcmeTokens(50))
		g.Advance(rig.GatewayLease - time.Minute)
		p.MustRefuse(rig.AcmeTokens(101))
		g.Advance(time.Minute)
		p.MustUseTokens(950, 0)
		assert.Equal(t, rig.ByLimit{"budget": 50}, p.Taken(rig.Acme))

		p.MustReport(stalled, 80) // A report needs no reservation.
		p.RecountAcme()
		assert.Equal(t, rig.ByLimit{"budget": 80}, p.Taken(rig.Acme))
	})
}

func TestAbandonedEstimatesOfZeroAreSweptToo(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		abandoned := p.MustReserve(rig.AcmeTokens(0))
		g.Advance(rig.GatewayLease)
		p.RecountAcme()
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
		"SpentFunc: the database":  {spentErr: rig.ErrDatabase, want: rediscaps.ErrUnavailable},
		"AnchorFunc: the database": {anchorErr: rig.ErrDatabase, want: rediscaps.ErrUnavailable},
		"AnchorFunc: rediscaps":    {anchorErr: rediscaps.ErrNotFound, want: rediscaps.ErrNotFound},
		"SpentFunc's result":       {spent: -1, want: rediscaps.ErrConfig},
		"9223372036854775807":      {spent: math.MaxInt64, want: rediscaps.ErrConfig},
		"AnchorFunc's result":      {anchor: time.Unix(rig.MidJanuary.UnixMilli(), 0), want: rediscaps.ErrConfig},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				var bad atomic.Bool
				p := g.Start(func(cfg *rediscaps.CountConfig) {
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
				p.MustUseTokens(1, 100)
				r := p.MustReserve(rig.AcmeTokens(1))
				bad.Store(true)
				require.ErrorIs(t, p.Refresh(t.Context(), rig.Acme), c.want)
				err := p.UseTokens(1, 1)
				require.ErrorIs(t, err, c.want)
				assert.ErrorContains(t, err, name)
				p.MustReport(r, 20)

				bad.Store(false)
				p.RecountAcme()
				assert.Equal(t, rig.ByLimit{"budget": 120}, p.Taken(rig.Acme))
			})
		})
	}
}

// budgetCrossings returns the usage at each event that crossed the mark.
func budgetCrossings(p *rig.Process, fraction float64) (used []int64) {
	p.Events.Mu.Lock()
	defer p.Events.Mu.Unlock()
	for _, e := range p.Events.All {
		if e.Crossed(fraction) {
			used = append(used, e.Counter.Used)
		}
	}
	return used
}

func TestABudgetsMarkIsCrossedOnceAPeriodByRealUsage(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(99), rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for used := int64(0); used < 900; used += 90 {
			p.MustUseTokens(1000-used, 90)
			p.RecountAcme()
		}
		assert.Equal(t, []int64{810}, budgetCrossings(p, 0.8))
		g.AdvanceTo(rig.February)
		p.MustUseTokens(1, 5000)
		assert.Equal(t, []int64{810, 5000}, budgetCrossings(p, 0.8))
	})
}

func TestARecountCrossesAMarkAndAFallDoesNotRepeatIt(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		var spent atomic.Int64
		p := g.Start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return spent.Load(), nil }
		})
		for _, n := range []int64{0, 850, 100, 900, 0} {
			spent.Store(n)
			p.RecountAcme()
		}
		p.MustUseTokens(1, 820)
		assert.Equal(t, []int64{850}, budgetCrossings(p, 0.8))
	})
}

func TestOneOfManyRacingChargesCrossesABudgetsMark(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, errors.Join(rig.Together(100, func(i int) error {
			if i%4 == 0 {
				return p.UseTokens(0, 1)
			}
			return p.Spend(t.Context(), rig.AcmeTokens(1))
		})...))
		for mark := int64(1); mark <= 100; mark++ {
			assert.Equal(t, []int64{mark}, budgetCrossings(p, float64(mark)/100))
		}
	})
}

func TestEachBudgetHasItsOwnEventForASettlement(t *testing.T) {
	t.Parallel()
	daily := rig.TokenBudget(10)
	daily.Name, daily.Period = "daily", rediscaps.Day
	rig.EachStore(t, []rediscaps.Limit{rig.Hourly(9), rig.TokenBudget(100), daily}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustUseTokens(10, 8)
		crossed := make(map[string]bool)
		for _, e := range p.Events.Of(rediscaps.OpSettle, rediscaps.OutcomeOK) {
			assert.Equal(t, [2]int64{8, 8}, [2]int64{e.Amount, e.Counter.Used})
			crossed[e.Counter.Key.Limit] = e.Crossed(0.8)
		}
		assert.Equal(t, map[string]bool{"budget": false, "daily": true}, crossed)
	})
}

func TestAnchorFuncRunsWithMaxFuncAndNotOnEveryRequest(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
		var anchors atomic.Int64
		plan := rig.NewSizePlan(100)
		p := g.Start(func(cfg *rediscaps.CountConfig) {
			cfg.MaxFunc = plan.MaxOf
			cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) {
				anchors.Add(1)
				return time.Time{}, nil
			}
		})
		p.MustCreate(rig.AcmeTokens(1), 10)
		p.RecountAcme()
		assert.Equal(t, [2]int64{2, 2}, [2]int64{plan.Calls.Load(), anchors.Load()})
	})
}
