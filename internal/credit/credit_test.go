package credit_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// eachTenant runs a test on a monthly allowance of 100, with a top-up of 50 that never expires.
func eachTenant(t *testing.T, test func(*testing.T, *rig.Gateway, *tenant)) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(0)}, func(t *testing.T, g *rig.Gateway) {
		test(t, g, &tenant{allowance: 100, credits: []rediscaps.Credit{{ID: "top-up", Amount: 50, Starts: g.Now()}}})
	})
}

func assertBalance(t *testing.T, p *rig.Process, limit, credit, used int64) {
	t.Helper()
	c := p.Budget()
	assert.Equal(t, [3]int64{limit, credit, used}, [3]int64{c.Max, c.Credit, c.Used}, "max, credit and used")
}

func TestWhatACreditHasLeftOutlastsIdleYears(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		p := g.Start(d.withCredits)
		p.MustSpend(130)
		assertBalance(t, p, 150, 50, 130)
		assert.EqualValues(t, 50, p.MustRefuse(rig.AcmeTokens(21)).Counter.Credit)
		p.MustSpend(5)
		g.Advance(3 * 365 * rig.OneDay)
		assertBalance(t, p, 115, 15, 0)
	})
}

func TestUsageIsNeverMoved(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		p := g.Start(d.withCredits)
		change := func(f func()) {
			d.change(f)
			p.RecountAcme()
		}
		p.MustSpend(80)
		change(func() { d.allowance = 10 })
		assertBalance(t, p, 130, 50, 80)

		p.MustSpend(30)
		withdrawn := d.credits[0]
		change(func() { d.credits = []rediscaps.Credit{{ID: "other", Amount: 7, Starts: g.Now()}} })
		assertBalance(t, p, 117, 37, 110)

		require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(1000)))
		change(func() { d.credits = append(d.credits, withdrawn) })
		assert.EqualValues(t, 20, p.MustAvailable(rig.Acme))
	})
}

func TestAResetKeepsWhatCreditsGaveInEarlierPeriods(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		p := g.Start(d.withCredits)
		p.MustSpend(110)
		g.AdvanceTo(rig.February)
		p.ResetBudget()
		assertBalance(t, p, 140, 40, 0)
		p.MustSpend(135)
		p.RecountAcme()
		p.ResetBudget()
		assertBalance(t, p, 140, 40, 0)
	})
}

func TestAnExpiredCreditAdmitsNobodyWhileTheDatabaseIsDown(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.credits[0].Expires = g.Now().Add(time.Minute)
		down := false
		p := g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
				if down {
					return 0, rig.ErrDatabase
				}
				return 0, nil
			}
		})
		p.MustSpend(100)
		down = true
		g.Advance(time.Minute)
		require.ErrorIs(t, p.Spend(t.Context(), rig.AcmeTokens(1)), rediscaps.ErrUnavailable)
	})
}

func TestCreditsCostNoRoundTripBetweenRecounts(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(0))
	d := &tenant{allowance: 100, credits: []rediscaps.Credit{{ID: "top-up", Amount: 50, Starts: g.Now()}}}
	p := g.Start(d.withCredits)
	p.MustSpend(90)
	assert.Equal(t, [][]string{{"reserve"}}, p.During(func() { p.MustSpend(40) }))

	d.change(func() { d.credits = nil })
	require.NoError(t, p.Spend(t.Context(), rediscaps.For("other").NFor("tokens", 1)))
	ledgers := 0
	for _, fields := range g.Hashes() {
		if fields["credits"] != "" {
			ledgers++
		}
	}
	assert.Equal(t, 1, ledgers)
}

func TestALostLedgerIsRebuiltInFewQueriesAndTheObserverIsTold(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		bought := g.Now().AddDate(-20, 0, 0)
		d.credits[0].Starts = bought
		d.rows = []row{{at: bought.Add(-time.Hour), amount: 500}, {at: bought.AddDate(7, 0, 0), amount: 112}}
		p := g.Start(d.withCredits, d.withTable)
		assertBalance(t, p, 138, 38, 0)
		assert.Less(t, d.queries, 60, "of 240 months")
		rig.Eventually(t, "the notice", func() bool { return len(p.Events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK)) == 1 })
	})
}

func TestABadCreditIsNamed(t *testing.T) {
	t.Parallel()
	now := time.Now()
	many := make([]rediscaps.Credit, 1001)
	for i := range many {
		many[i] = rediscaps.Credit{ID: fmt.Sprint(i), Starts: now}
	}
	for want, credits := range map[string][]rediscaps.Credit{
		"needs an ID":       {{Starts: now}},
		"the ID of another": {{ID: "a", Starts: now}, {ID: "a", Starts: now}},
		"Amount -1":         {{ID: "a", Amount: -1, Starts: now}},
		"needs a Starts":    {{ID: "a"}},
		"needs an Expires":  {{ID: "a", Starts: now, Expires: now.Add(-time.Hour)}},
		"1001 unexpired":    many,
	} {
		cfg := rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.TokenBudget(1)}}
		(&tenant{credits: credits}).withCredits(&cfg)
		limiter, err := rediscaps.NewLocalCountLimiter(cfg)
		require.NoError(t, err)
		err = limiter.Spend(t.Context(), rig.AcmeTokens(1))
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, want)
	}
}

func TestALifetimeBudgetNeverStartsAgain(t *testing.T) {
	t.Parallel()
	trial := rig.TokenBudget(100)
	trial.Period = rediscaps.Lifetime
	rig.EachStore(t, []rediscaps.Limit{trial}, func(t *testing.T, g *rig.Gateway) {
		d := &tenant{allowance: 100}
		p := g.Start(d.withCredits)
		p.MustSpend(100)
		g.Advance(5 * 365 * rig.OneDay)
		refusal := p.MustRefuse(rig.AcmeTokens(1))
		assert.Equal(t, rediscaps.LimitError{Counter: rediscaps.Counter{Key: refusal.Counter.Key, Max: 100, Used: 100}, Requested: 1}, *refusal)
		assert.Equal(t, 402, rediscaps.StatusCode(refusal))

		d.change(func() { d.credits = []rediscaps.Credit{{ID: "prepaid", Amount: 9, Starts: g.Now()}} })
		p.RecountAcme()
		assertBalance(t, p, 109, 9, 100)

		var years [2]int
		counted := g.Start(func(cfg *rediscaps.CountConfig) {
			cfg.SpentFunc = func(_ context.Context, _ rediscaps.Key, start, end time.Time) (int64, error) {
				years = [2]int{start.Year(), end.Year()}
				return 40, nil
			}
		})
		assert.EqualValues(t, 60, counted.MustAvailable(rediscaps.For("other")))
		assert.Equal(t, [2]int{1970, 9999}, years)
	})
}

func TestACreditWhoseEndIsPutOffHasOnlyWhatItHadLeft(t *testing.T) {
	for name, tc := range map[string]struct{ table, idle, withdrawn, lost bool }{
		"in use":             {},
		"idle":               {idle: true},
		"idle, with a table": {idle: true, table: true},
		"not returned":       {withdrawn: true},
		"after a loss":       {table: true, lost: true},
	} {
		t.Run(name, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				d.credits[0].Expires = rig.February
				topUp := d.credits[0]
				p := g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
					if tc.table {
						d.withTable(cfg)
					}
				})
				d.spend(g, p, 130)
				for month := range 4 {
					if g.Advance(30 * rig.OneDay); tc.withdrawn {
						d.change(func() { d.credits = nil })
					}
					if tc.lost && month == 2 && !g.Local {
						g.Flush()
					}
					if !tc.idle {
						assertBalance(t, p, 100, 0, 0)
					}
				}
				topUp.Expires = g.Now().AddDate(1, 0, 0)
				d.change(func() { d.credits = []rediscaps.Credit{topUp} })
				p.RecountAcme()
				assertBalance(t, p, 120, 20, 0)
			})
		})
	}
}

func TestTheLedgerIsBoundedAndWhatItForgetsGivesNothingAgain(t *testing.T) {
	t.Parallel()
	g, d := rig.NewGateway(t, rig.TokenBudget(0)), new(tenant)
	p := g.Start(d.withCredits)
	for batch := range 3 {
		d.change(func() {
			for i := range 600 {
				d.credits = append(d.credits, rediscaps.Credit{ID: fmt.Sprint(batch, "-", i), Amount: 2, Starts: g.Now(), Expires: g.Now().Add(time.Hour)})
			}
		})
		p.RecountAcme()
		p.MustSpend(1199)
		g.Advance(40 * rig.OneDay)
	}
	d.change(func() {
		for i := range d.credits {
			if id := d.credits[i].ID; id == "0-0" || id == "2-99" { // The last in its batch to be drawn from has 1 left.
				d.credits[i].Expires = time.Time{}
			}
		}
		d.credits = append(d.credits, rediscaps.Credit{ID: "new", Amount: 10, Starts: g.Now().Add(-rig.OneDay)})
	})
	p.RecountAcme()
	assertBalance(t, p, 11, 11, 0)
	for _, fields := range g.Hashes() {
		books, accounts, _ := strings.Cut(fields["credits"], `"credits":`)
		assert.LessOrEqual(t, strings.Count(accounts, `"id"`), 1003)
		assert.LessOrEqual(t, strings.Count(books, `"id"`), 600, "the last period's draws")
	}
}
