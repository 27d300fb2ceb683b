package credit_test

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
	"github.com/rediscaps/rediscaps/internal/store"
)

// withAndWithoutTable is eachTenant with a process, once with a SpentFunc and once without.
func withAndWithoutTable(t *testing.T, test func(*testing.T, *rig.Gateway, *tenant, *rig.Process)) {
	for _, table := range []bool{false, true} {
		t.Run(fmt.Sprint("table ", table), func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				test(t, g, d, g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
					if table {
						d.withTable(cfg)
					}
				}))
			})
		})
	}
}

func (d *tenant) write(at time.Time, amount int64) {
	d.change(func() { d.rows = append(d.rows, row{at: at, amount: amount}) })
}

// record writes the row, and then tells the limiter.
func (d *tenant) record(p *rig.Process, at time.Time, amount int64) {
	d.write(at, amount)
	require.NoError(p.Shop.T, p.Record(p.Shop.T.Context(), rig.AcmeTokens(amount).At(at)))
}

func (d *tenant) addTrial(g *rig.Gateway) {
	d.credits = append(d.credits, rediscaps.Credit{ID: "trial", Amount: 40, Starts: g.Now(), Expires: g.Now().Add(time.Hour)})
}

func TestRecordedUsageEatsNoCreditThatWasBoughtAfterIt(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.credits[0].Starts = g.Now().Add(5 * time.Minute)
		d.spend(g, p, 100)
		happened := g.Now()
		g.Advance(time.Hour)
		p.RecountAcme()
		d.record(p, happened, 30)
		assert.EqualValues(t, 50, p.MustAvailable(rig.Acme))
	})
}

func TestRecordedUsageIsPaidByTheCreditsOfItsTime(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.allowance = 0
		d.addTrial(g)
		happened := g.Now().Add(59 * time.Minute)
		g.Advance(2 * time.Hour)
		p.RecountAcme()
		for _, left := range []int64{50, 30} {
			d.record(p, happened, 30)
			assert.Equal(t, left, p.MustAvailable(rig.Acme))
		}
	})
}

func TestUsageThatIsRecordedDuringARecountKeepsItsTime(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.allowance = 0
		d.addTrial(g)
		happened, p := g.Now(), g.Start(d.withCredits)
		g.Advance(2 * time.Hour)
		p.RecountAcme()
		d.change(func() {
			d.duringRecount = func() { assert.NoError(t, p.Record(t.Context(), rig.AcmeTokens(30).At(happened))) }
		})
		p.RecountAcme()
		assertBalance(t, p, 80, 80, 30)
	})
}

func TestUsageThatAnOutageHoldsUpUntilTheNextMonthIsDrawnOnce(t *testing.T) {
	t.Parallel()
	for _, table := range []bool{false, true} {
		g := rig.NewGateway(t, rig.TokenBudget(0))
		d := &tenant{allowance: 100, credits: []rediscaps.Credit{{ID: "top-up", Amount: 50, Starts: g.Now()}}}
		start := func() *rig.Process {
			return g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
				if table {
					d.withTable(cfg)
				}
			})
		}
		cutOff, other := start(), start()
		g.AdvanceTo(rig.February.Add(-time.Minute))
		job := cutOff.MustReserve(rig.AcmeTokens(130))
		cutOff.SetDown(true)
		d.write(g.Now(), 130)
		cutOff.MustReport(job, 130)
		g.Advance(2 * time.Minute)
		other.RecountAcme()
		cutOff.SetDown(false)
		cutOff.DeliverPending()
		assertBalance(t, other, 120, 20, 0)
	}
}

func TestARowThatOnlyACountFindsIsPaidByTheCreditsOfItsTime(t *testing.T) {
	for name, tc := range map[string]struct {
		rowAt time.Duration // The trial lasts for the first hour, and the purchase comes in the third.
		left  int64
	}{
		"in the trial":         {30 * time.Minute, 50},
		"before the purchase":  {90 * time.Minute, 50},
		"after the purchase":   {150 * time.Minute, 20},
		"just at the purchase": {2 * time.Hour, 20},
	} {
		t.Run(name, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				d.allowance, d.credits[0].Starts = 0, g.Now().Add(2*time.Hour)
				d.addTrial(g)
				happened, p := g.Now().Add(tc.rowAt), g.Start(d.withCredits, d.withTable)
				p.RecountAcme()
				g.Advance(3 * time.Hour)
				p.RecountAcme()
				d.write(happened, 30)
				p.RecountAcme()
				assert.Equal(t, tc.left, p.MustAvailable(rig.Acme))

				require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(30).At(happened)))
				p.RecountAcme()
				assert.Equal(t, tc.left, p.MustAvailable(rig.Acme), "after its Record")

				d.change(func() { d.credits[1].Expires = time.Time{} })
				p.RecountAcme()
				trial := int64(40)
				if tc.rowAt < time.Hour {
					trial -= 30
				}
				assert.Equal(t, tc.left+trial, p.MustAvailable(rig.Acme), "with the trial's rest")
			})
		})
	}
}

func TestLateUsagePushesLaterUsageOffWhatItTakes(t *testing.T) {
	for name, takes := range map[string]func(*rig.Gateway, *tenant){
		"the allowance": func(_ *rig.Gateway, d *tenant) { d.allowance = 40 },
		"a trial":       func(g *rig.Gateway, d *tenant) { d.allowance = 0; d.addTrial(g) },
	} {
		t.Run(name, func(t *testing.T) {
			withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
				happened := g.Now()
				d.credits[0].Starts = happened.Add(time.Minute)
				takes(g, d)
				p.RecountAcme()
				g.Advance(2 * time.Minute)
				d.spend(g, p, 40)
				d.record(p, happened, 45)
				assert.EqualValues(t, 10, p.MustAvailable(rig.Acme), "the top-up pays for the 40, and nothing for the last 5")
			})
		})
	}
}

func TestLateUsageFromBeforeADowngradeEatsNoCredit(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		happened := g.Now()
		p.RecountAcme()
		g.Advance(time.Hour)
		d.change(func() { d.allowance = 10 })
		p.RecountAcme()
		d.record(p, happened, 80)
		assert.EqualValues(t, 50, p.MustAvailable(rig.Acme))
	})
}

func TestLateUsageMakesNoCreditPayForOneThatWasWithdrawn(t *testing.T) {
	for name, withdraw := range map[string]func(*tenant){
		"not returned":  func(d *tenant) { d.credits = d.credits[:1] },
		"made smaller":  func(d *tenant) { d.credits[1].Amount = 5 },
		"ended earlier": func(d *tenant) { d.credits[1].Expires = d.credits[1].Starts },
	} {
		t.Run(name, func(t *testing.T) {
			withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
				happened := g.Now()
				g.Advance(time.Minute)
				d.allowance = 0
				d.addTrial(g)
				d.spend(g, p, 30)
				d.change(func() { withdraw(d) })
				p.RecountAcme()
				d.record(p, happened, 10)
				assert.EqualValues(t, 40, p.MustAvailable(rig.Acme))
			})
		})
	}
}

func TestUsageThatIsRecordedAfterItsMonthIsPaidByThatMonthsCredits(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.spend(g, p, 90)
		g.AdvanceTo(rig.February)
		p.RecountAcme()
		d.record(p, rig.February.Add(-time.Second), 30)
		p.MustRefuse(rig.AcmeTokens(131))
		assertBalance(t, p, 130, 30, 0)
	})
}

func TestALateRecordDrawsOnceThoughItsReplyIsLostOrItComesTwice(t *testing.T) {
	t.Parallel()
	for _, lateBy := range []time.Duration{time.Hour, 20 * rig.OneDay} {
		g := rig.NewGateway(t, rig.TokenBudget(0))
		happened := g.Now()
		d := &tenant{credits: []rediscaps.Credit{
			{ID: "early", Amount: 50, Starts: happened, Expires: happened.AddDate(1, 0, 0)},
			{ID: "later", Amount: 50, Starts: happened.Add(time.Minute), Expires: happened.AddDate(0, 6, 0)},
		}}
		p, req := g.Start(d.withCredits), rig.AcmeTokens(30).At(happened)
		p.RecountAcme()
		g.Advance(lateBy)
		p.MustSpend(50)
		p.Once("reserve", func(send func() error) error {
			_ = send()
			p.SetDown(true)
			return io.ErrUnexpectedEOF
		})
		require.ErrorIs(t, p.Record(t.Context(), req), rediscaps.ErrUnavailable)
		p.SetDown(false)
		p.DeliverPending()
		assert.EqualValues(t, 50, p.MustAvailable(rig.Acme), lateBy)

		require.NoError(t, p.Record(t.Context(), req))
		p.Last("reserve")()
		assert.EqualValues(t, 20, p.MustAvailable(rig.Acme), lateBy)
		d.change(func() { d.credits = d.credits[:1] })
		p.RecountAcme()
		assert.EqualValues(t, 20, p.MustAvailable(rig.Acme), "it is the early credit's, %v", lateBy)
	}
}

func TestABacklogFromBeforeAPurchaseRunsNoRecountUntilOneMatters(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		happened := g.Now()
		d.allowance, d.credits[0].Amount, d.credits[0].Starts = 0, 2000, happened.Add(time.Hour)
		p := g.Start(d.withCredits, d.withTable)
		g.Advance(time.Hour)
		p.RecountAcme()
		d.change(func() { d.queries = 0 })
		for i := range 2 * store.MaxChanges {
			require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(1).At(g.Now().Add(-time.Duration(i+1)*time.Second))))
			p.MustSpend(10)
		}
		d.change(func() { assert.Zero(t, d.queries) })
		p.MustSpend(2000 - 2*store.MaxChanges*10)
		p.MustRefuse(rig.AcmeTokens(1))
	})
}

func TestATrialThatEndedUnusedStillPaysForLateUsage(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.allowance, d.credits = 0, nil
		d.addTrial(g)
		happened := g.Now()
		p.RecountAcme()
		g.Advance(2 * time.Hour)
		d.change(func() { d.allowance = 100 })
		p.RecountAcme()
		d.record(p, happened, 30)
		assert.EqualValues(t, 100, p.MustAvailable(rig.Acme))
	})
}

func TestLateUsageOfAQuietMonthIsPaidByItsCredits(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.spend(g, p, 10)
		april := rig.February.AddDate(0, 2, 0)
		g.AdvanceTo(april)
		d.record(p, april.Add(-time.Hour), 10)
		d.record(p, april.Add(-time.Hour), 120)
		assert.EqualValues(t, 100+20, p.MustAvailable(rig.Acme))
	})
}

func TestARowOfTheLastMonthMayComeLate(t *testing.T) {
	for name, tc := range map[string]struct {
		after    time.Duration
		recorded bool
	}{
		"just after its end":    {after: time.Minute},
		"just after its Record": {after: rig.OneDay, recorded: true},
	} {
		t.Run(name, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				p, happened := g.Start(d.withCredits, d.withTable), rig.February.Add(-time.Second)
				d.spend(g, p, 100)
				g.AdvanceTo(rig.February.Add(tc.after))
				p.RecountAcme()
				if p.RecountAcme(); tc.recorded {
					require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(30).At(happened)))
					p.RecountAcme()
				}
				d.write(happened, 30)
				g.Advance(rig.OneDay)
				assert.EqualValues(t, 100+20, p.MustAvailable(rig.Acme))

				d.change(func() { d.queries = 0 })
				p.RecountAcme()
				d.change(func() { assert.Equal(t, 1, d.queries, "the last month is closed") })
			})
		})
	}
}

func TestLateUsageMakesNoCreditPayForAnOldOverrun(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		happened := g.Now()
		d.credits[0].Starts = happened.Add(time.Minute)
		g.Advance(time.Hour)
		d.record(p, g.Now(), 190)
		p.RecountAcme()
		d.change(func() { d.credits[0].Amount += 50 })
		p.RecountAcme()
		d.record(p, happened, 1)
		assert.EqualValues(t, 49, p.MustAvailable(rig.Acme), "it pushes 1 off the allowance")
	})
}

func TestALongBacklogIsExactAtAnEarlierBoundary(t *testing.T) {
	const half = 2 * store.MaxChanges
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		bought := g.Now().Add(time.Hour)
		d.allowance, d.credits[0].Amount, d.credits[0].Starts = 0, 1000, bought
		g.Advance(2 * time.Hour)
		d.addTrial(g)
		p.RecountAcme()
		for i := range 2 * half {
			d.record(p, bought.Add(time.Duration(i-half)*time.Second), 1)
		}
		assert.EqualValues(t, 1000-half+40, p.MustAvailable(rig.Acme))
	})
}

func TestLateUsageFailsNoRequestWhileTheDatabaseIsDown(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		p, happened := g.Start(d.withCredits), g.Now()
		d.credits[0].Starts = happened.Add(time.Minute)
		g.Advance(time.Hour)
		p.MustSpend(100)
		d.change(func() { d.failure = rig.ErrDatabase })
		d.record(p, happened, 1)
		assert.EqualValues(t, 49, p.MustAvailable(rig.Acme))
		p.MustRefuse(rig.AcmeTokens(50))
	})
}

func TestALateRowThatIsRecordedDuringItsCountRefillsNoCredit(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.allowance = 0
		d.addTrial(g)
		happened, p := g.Now(), g.Start(d.withCredits, d.withTable)
		p.RecountAcme()
		g.Advance(2 * time.Hour)
		d.spend(g, p, 30)
		d.write(happened, 20)
		d.change(func() {
			d.duringRecount = func() { assert.NoError(t, p.Record(t.Context(), rig.AcmeTokens(20).At(happened))) }
		})
		p.RecountAcme()
		assert.EqualValues(t, 20, p.MustAvailable(rig.Acme))
	})
}

func TestTheLastMonthsLateUsagePushesThisMonthsOffItsCredit(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.allowance = 0
		d.credits = append(d.credits, rediscaps.Credit{ID: "february's", Amount: 50, Starts: rig.February})
		p.RecountAcme()
		g.AdvanceTo(rig.February)
		d.spend(g, p, 50)
		p.RecountAcme()
		d.record(p, rig.February.Add(-time.Second), 30)
		assertBalance(t, p, 70, 70, 50)
	})
}

func TestACreditThatIsMadeLargerPaysForNoOverrunOfTheLastMonth(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		p := g.Start(d.withCredits, d.withTable)
		d.spend(g, p, 150)
		p.RecountAcme()
		d.write(g.Now(), 40)
		g.AdvanceTo(rig.February.Add(rig.OneDay))
		p.RecountAcme()
		d.change(func() { d.credits[0].Amount += 50 })
		p.RecountAcme()
		assert.EqualValues(t, 150, p.MustAvailable(rig.Acme))
	})
}

func TestTheLastMonthsLateUsageMovesNoneOfThisMonthsThatKeepsItsPayer(t *testing.T) {
	for name, february := range map[string]func(*rig.Gateway, *tenant, *rig.Process){
		"a downgrade and a Reset": func(g *rig.Gateway, d *tenant, p *rig.Process) {
			d.spend(g, p, 80)
			d.change(func() { d.allowance = 10 })
			p.RecountAcme()
			p.ResetBudget()
		},
		"a backdated credit that has ended": func(g *rig.Gateway, d *tenant, p *rig.Process) {
			d.spend(g, p, 140)
			p.RecountAcme()
			d.change(func() {
				d.credits = append(d.credits, rediscaps.Credit{ID: "gift", Amount: 40, Starts: rig.February, Expires: g.Now()})
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				p := g.Start(d.withCredits, d.withTable)
				p.RecountAcme()
				g.AdvanceTo(rig.February)
				february(g, d, p)
				p.RecountAcme()
				before := p.MustAvailable(rig.Acme)
				d.record(p, rig.February.Add(-time.Second), 1)
				assert.Equal(t, before, p.MustAvailable(rig.Acme))
			})
		})
	}
}
