package credit_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// stall returns a job whose last renewal has stored a report.
func stall(p *rig.Process, req rediscaps.Request, report int64) *rediscaps.Reservation {
	t := p.Shop.T
	job := p.MustReserve(req)
	require.NoError(t, job.Report("tokens", report))
	require.NoError(t, job.Extend(t.Context()))
	return job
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

func TestAJobThatIsResumedBeforeTheMonthEndsDrawsItsReportOnce(t *testing.T) {
	for _, order := range []string{"row, commit", "row, count, commit", "count, commit, read, row"} {
		t.Run(order, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				d.allowance, d.credits[0].Amount = 0, 1000
				p, req := g.Start(d.withCredits, d.withTable), rig.AcmeTokens(100).ID("job")
				g.AdvanceTo(rig.February.Add(-time.Hour))
				stall(p, req, 50)
				g.Advance(30 * time.Minute)
				job, err := p.Resume(t.Context(), req.Lease(2*time.Hour))
				require.NoError(t, err)
				g.Advance(time.Hour)
				for step := range strings.SplitSeq(order+", read, count, read", ", ") {
					map[string]func(){
						"row":    func() { d.write(g.Now(), 80) },
						"commit": func() { p.MustReport(job, 30) },
						"count":  p.RecountAcme,
						"read":   func() { assertBalance(t, p, 1000, 1000, 80) },
					}[step]()
				}

				d.change(func() { d.rows = nil })
				require.NoError(t, p.Refund(t.Context(), req))
				assertBalance(t, p, 1000, 1000, 0)
			})
		})
	}
}

func TestAJobThatIsResumedWithinItsMonthIsRefundedWhole(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, _ *tenant, p *rig.Process) {
		req := rig.AcmeTokens(100).ID("job")
		stall(p, req, 50)
		g.Advance(30 * time.Minute)
		job, err := p.Resume(t.Context(), req)
		require.NoError(t, err)
		p.MustReport(job, 70)
		assertBalance(t, p, 150, 50, 120)
		require.NoError(t, p.Refund(t.Context(), req))
		assertBalance(t, p, 150, 50, 0)
	})
}

func TestANewTryInTheNextMonthLeavesADeadJobsReportWhereItWas(t *testing.T) {
	withAndWithoutTable(t, func(t *testing.T, g *rig.Gateway, _ *tenant, p *rig.Process) {
		g.AdvanceTo(rig.February.Add(-time.Hour))
		req := rig.AcmeTokens(100).ID("job")
		stall(p, req, 130)
		g.Advance(30 * time.Minute)
		p.RecountAcme()
		g.Advance(time.Hour)
		p.RecountAcme()
		require.NoError(t, p.MustReserve(req).Cancel(t.Context()))
		assert.EqualValues(t, 100+20, p.MustAvailable(rig.Acme))
	})
}

func TestADeadJobsReportIsDrawnThoughItsLeaseSpansPeriods(t *testing.T) {
	t.Parallel()
	daily := rig.TokenBudget(0)
	daily.Period = rediscaps.Day
	rig.EachStore(t, []rediscaps.Limit{daily}, func(t *testing.T, g *rig.Gateway) {
		d := &tenant{credits: []rediscaps.Credit{{ID: "prepaid", Amount: 1000, Starts: g.Now()}}}
		p := g.Start(d.withCredits)
		stall(p, rig.AcmeTokens(100).Lease(3*rig.OneDay), 50)
		for range 4 {
			g.Advance(rig.OneDay)
			p.RecountAcme()
		}
		assert.EqualValues(t, 950, p.MustAvailable(rig.Acme))
	})
}
