package credit_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// spend charges the limiter, and then writes the row.
func (d *tenant) spend(g *rig.Gateway, p *rig.Process, amount int64) {
	g.T.Helper()
	p.MustSpend(amount)
	d.write(g.Now(), amount)
	g.Advance(time.Minute)
}

func TestAResetAfterADowngradeEatsNoCredit(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		p := g.Start(d.withCredits, d.withTable)
		d.spend(g, p, 80)
		d.change(func() { d.allowance = 10 })
		p.RecountAcme()
		d.spend(g, p, 20)
		p.ResetBudget()
		assert.EqualValues(t, 30, p.MustAvailable(rig.Acme))

		d.change(func() { d.rows = d.rows[:1] })
		p.ResetBudget()
		assert.EqualValues(t, 50, p.MustAvailable(rig.Acme))
	})
}

func TestAResetOntoANewBillingDateKeepsWhatCreditsGave(t *testing.T) {
	for name, tc := range map[string]struct {
		anchor    string
		table     bool
		available int64
	}{
		"a later start":              {"2031-02-10 00:00", true, 100 + 35},
		"an earlier start":           {"2031-01-12 00:00", true, 35},
		"a later start, no table":    {"2031-02-10 00:00", false, 100 + 40},
		"an earlier start, no table": {"2031-01-12 00:00", false, 100 + 40},
	} {
		t.Run(name, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				p := g.Start(d.withCredits, g.WithAnchor, func(cfg *rediscaps.CountConfig) {
					if tc.table {
						d.withTable(cfg)
					}
				})
				d.spend(g, p, 110)
				g.AdvanceTo(rig.February)
				d.spend(g, p, 105)
				g.AdvanceTo(rig.UTCTime("2031-02-11 00:00"))
				g.SetAnchor(rig.UTCTime(tc.anchor))
				p.ResetBudget()
				assert.Equal(t, tc.available, p.MustAvailable(rig.Acme))

				d.spend(g, p, tc.available-7)
				for _, date := range []string{"2031-02-11 12:00", "2031-03-02 00:00", "2031-03-03 00:00", "2031-03-20 00:00"} {
					g.AdvanceTo(rig.UTCTime(date))
					p.RecountAcme()
					c := p.Budget()
					assert.Equal(t, 7+max(0, 100-c.Used), c.Available(), date)
				}
			})
		})
	}
}

func TestTwoProcessesAgreeOnTheBalanceThroughRefundsExpiryAndAFlush(t *testing.T) {
	t.Parallel()
	limit := rig.TokenBudget(100)
	limit.Plans = map[string]int64{"pro": 1000}
	g, d, plan := rig.NewGateway(t, limit), new(tenant), "pro"
	g.SetAnchor(rig.UTCTime("2030-06-10 00:00"))
	billing := func(cfg *rediscaps.CountConfig) {
		d.withCredits(cfg)
		cfg.MaxFunc = nil
		cfg.PlanFunc = func(context.Context, string) (name string, _ error) {
			d.change(func() { name = plan })
			return name, nil
		}
	}
	api, shop := g.Start(billing, d.withTable, g.WithAnchor), g.Start(billing, d.withTable, g.WithAnchor)
	expect := func(available int64, when string) {
		t.Helper()
		assert.Equal(t, [2]int64{available, available}, [2]int64{api.MustAvailable(rig.Acme), shop.MustAvailable(rig.Acme)}, when)
	}
	d.spend(g, api, 1000)
	d.change(func() {
		d.credits = []rediscaps.Credit{
			{ID: "year", Amount: 500, Starts: g.Now(), Expires: g.Now().AddDate(1, 0, 0)},
			{ID: "week", Amount: 200, Starts: g.Now(), Expires: g.Now().AddDate(0, 0, 7)},
		}
	})
	shop.RecountAcme()
	expect(700, "after a purchase")
	d.spend(g, api, 150)
	g.Advance(8 * rig.OneDay)
	expect(500, "after an expiry")

	require.NoError(t, api.Spend(t.Context(), rig.AcmeTokens(60).ID("order")))
	d.change(func() { d.rows = append(d.rows, row{id: "order", at: g.Now(), amount: 60}) })
	require.NoError(t, shop.Refund(t.Context(), rig.Acme.ID("order")))
	shop.RecountAcme()
	d.change(func() { d.rows = slices.DeleteFunc(d.rows, func(r row) bool { return r.id == "order" }) })
	shop.RecountAcme()
	expect(500, "after a refund whose row left the table late")

	d.spend(g, shop, 120)
	g.Flush()
	expect(380, "after a flush")
	g.AdvanceTo(rig.UTCTime("2031-02-10 00:00"))
	d.spend(g, api, 900)
	g.Flush()
	expect(100+380, "after a flush in the next period")
	d.change(func() { plan = "" })
	shop.RecountAcme()
	expect(380, "after a downgrade")
}

func TestAFailOpenBudgetSpendsItsCreditsOnceInAnOutage(t *testing.T) {
	t.Parallel()
	rig.MonthWithTimeLeft()
	g := rig.NewGateway(t, rig.AsFailOpen(rig.TokenBudget(0)))
	g.SetDate(time.Now().Add(-3 * time.Minute)) // In an outage the process goes by its own clock.
	d := &tenant{allowance: 100, credits: []rediscaps.Credit{{ID: "top-up", Amount: 50, Starts: g.Now()}}}
	p := g.Start(d.withCredits, d.withTable)
	d.spend(g, p, 110)
	p.SetDown(true)
	d.spend(g, p, 30)
	p.MustRefuse(rig.AcmeTokens(11))
	p.SetDown(false)
	p.DeliverPending()
	p.RecountAcme()
	assertBalance(t, p, 150, 50, 140)
}
