package credit_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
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

func (d *tenant) addTrial(g *rig.Gateway) {
	d.credits = append(d.credits, rediscaps.Credit{ID: "trial", Amount: 40, Starts: g.Now(), Expires: g.Now().Add(time.Hour)})
}

// stall returns a job whose last renewal has stored a report.
func stall(p *rig.Process, req rediscaps.Request, report int64) *rediscaps.Reservation {
	t := p.Shop.T
	job := p.MustReserve(req)
	require.NoError(t, job.Report("tokens", report))
	require.NoError(t, job.Extend(t.Context()))
	return job
}

func TestRecordedUsageEatsNoCreditThatWasBoughtAfterIt(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
		d.credits[0].Starts = g.Now().Add(5 * time.Minute)
		d.spend(g, p, 100)
		happened := g.Now()
		g.Advance(time.Hour)
		p.RecountAcme()
		d.write(happened, 30)
		require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(30).At(happened)))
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
			d.write(happened, 30)
			require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(30).At(happened)))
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

func TestADeadJobsReportIsPaidByTheCreditsOfItsTime(t *testing.T) {
	for name, tc := range map[string]struct {
		trial, recountsFirst bool
		left                 int64
	}{
		"the month ends":                 {left: 20},
		"the month ends, then its lease": {recountsFirst: true, left: 20},
		"a trial ends":                   {trial: true, left: 50},
		"a trial ends, then its lease":   {trial: true, recountsFirst: true, left: 50},
	} {
		t.Run(name, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				if d.allowance = 0; tc.trial {
					d.addTrial(g)
				} else {
					g.AdvanceTo(rig.February.Add(-time.Hour))
				}
				p := g.Start(d.withCredits)
				stall(p, rig.AcmeTokens(40).Lease(3*time.Hour), 30)
				if g.Advance(2 * time.Hour); tc.recountsFirst {
					p.RecountAcme()
				}
				g.Advance(2 * time.Hour)
				assert.Equal(t, tc.left, p.MustAvailable(rig.Acme))
			})
		})
	}
}

func TestAJobThatStallsUntilTheNextMonthDrawsItsReportOnce(t *testing.T) {
	for _, swept := range []string{"never", "in January", "in February"} {
		for _, ends := range []string{"resumed", "late", "late, with no ID"} {
			t.Run(fmt.Sprintf("swept %s, %s", swept, ends), func(t *testing.T) {
				withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, d *tenant, p *rig.Process) {
					d.allowance, d.credits[0].Amount = 0, 1000
					g.AdvanceTo(rig.February.Add(-time.Hour))
					req := rig.AcmeTokens(100)
					if ends != "late, with no ID" {
						req = req.ID("job")
					}
					job, rest := stall(p, req, 50), int64(80)
					if g.Advance(30 * time.Minute); swept == "in January" {
						p.RecountAcme()
					}
					if g.Advance(time.Hour); swept != "never" {
						p.RecountAcme()
					}
					if ends == "resumed" {
						var err error
						job, err = p.Resume(t.Context(), req)
						require.NoError(t, err)
						rest = 30
					}
					p.MustReport(job, rest)
					d.write(g.Now(), 80)
					p.RecountAcme()
					assertBalance(t, p, 1000, 1000, 80)
				})
			})
		}
	}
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

func TestAJobThatIsResumedBeforeTheMonthEndsDrawsItsReportOnce(t *testing.T) {
	for _, rows := range []string{"no table", "one row", "a row for each try"} {
		for _, recounts := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, a recount before its end %v", rows, recounts), func(t *testing.T) {
				eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
					d.allowance, d.credits[0].Amount = 0, 1000
					p := g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
						if rows != "no table" {
							d.withTable(cfg)
						}
					})
					g.AdvanceTo(rig.February.Add(-time.Hour))
					req, unwritten := rig.AcmeTokens(100).ID("job"), int64(80)
					if stall(p, req, 50); rows == "a row for each try" {
						d.write(g.Now(), 50)
						unwritten -= 50
					}
					g.Advance(30 * time.Minute)
					job, err := p.Resume(t.Context(), req.Lease(2*time.Hour))
					require.NoError(t, err)
					if g.Advance(time.Hour); recounts {
						p.RecountAcme()
					}
					p.MustReport(job, 30)
					d.write(g.Now(), unwritten)
					p.RecountAcme()
					assert.EqualValues(t, 1000-80, p.MustAvailable(rig.Acme))
				})
			})
		}
	}
}
