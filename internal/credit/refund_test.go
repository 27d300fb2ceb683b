package credit_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
	"github.com/rediscaps/rediscaps/internal/store"
)

// refundWithoutRecount refunds while the plans cannot be read, so that only the store's log has it.
func (d *tenant) refundWithoutRecount(t *testing.T, p *rig.Process, id string) {
	t.Helper()
	d.change(func() { d.failure = errors.New("the plans' table is down") })
	defer d.change(func() { d.failure = nil })
	require.ErrorIs(t, p.Refund(t.Context(), rig.Acme.ID(id)), rediscaps.ErrUnavailable)
}

func TestARefundRestoresTheLastCreditWheneverRecountsRan(t *testing.T) {
	for _, recounts := range []bool{false, true} {
		for _, readsInTime := range []bool{false, true} {
			t.Run(fmt.Sprint("a recount before ", recounts, ", and after ", readsInTime), func(t *testing.T) {
				eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
					p := g.Start(d.withCredits)
					p.MustSpend(100)
					require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(50).ID("on the top-up")))
					d.change(func() { d.allowance = 1000 })
					p.RecountAcme()
					if p.MustSpend(200); recounts {
						p.RecountAcme()
					}
					if d.refundWithoutRecount(t, p, "on the top-up"); readsInTime {
						assertBalance(t, p, 1050, 50, 300)
					}
					g.Advance(35 * rig.OneDay)
					assertBalance(t, p, 1050, 50, 0)
				})
			})
		}
	}
}

func TestARefundAfterAResetGivesBackWhatACountFoundAgain(t *testing.T) {
	for _, how := range []string{"read in time", "idle until next month", "at the second call"} {
		t.Run(how, func(t *testing.T) {
			eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
				p := g.Start(d.withCredits, d.withTable)
				for _, r := range []row{{id: "kept", amount: 90}, {id: "refunded", amount: 30}} {
					require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(r.amount).ID(r.id)))
					r.at = g.Now()
					d.change(func() { d.rows = append(d.rows, r) })
				}
				p.ResetBudget()
				assertBalance(t, p, 150, 50, 120)

				d.change(func() { d.rows = d.rows[:1] })
				if how == "at the second call" {
					d.refundWithoutRecount(t, p, "refunded")
				}
				if require.NoError(t, p.Refund(t.Context(), rig.Acme.ID("refunded"))); how == "read in time" {
					assertBalance(t, p, 150, 50, 90)
				}
				g.Advance(35 * rig.OneDay)
				assertBalance(t, p, 150, 50, 0)
			})
		})
	}
}

func TestMoreRefundsThanTheLogHoldsStayInTheirMonth(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		const refunds = store.MaxLate + 10
		d.allowance, d.credits[0].Amount = 0, 200
		p := g.Start(d.withCredits)
		g.AdvanceTo(rig.February.Add(-time.Hour))
		for i := range refunds {
			require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(1).ID(fmt.Sprint(i))))
		}
		job := p.MustReserve(rig.AcmeTokens(5).Lease(6 * time.Hour))
		for i := range refunds {
			d.refundWithoutRecount(t, p, fmt.Sprint(i))
		}
		g.Advance(2 * time.Hour)
		require.NoError(t, job.Commit(t.Context()))
		assertBalance(t, p, 200, 200, 5)
	})
}

func TestARefundOfAJobThatACountSawMovesNoOtherUsageToACredit(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.allowance = 0
		d.credits = append(d.credits, rediscaps.Credit{ID: "trial", Amount: 40, Starts: g.Now(), Expires: g.Now().Add(time.Hour)})
		p := g.Start(d.withCredits, d.withTable)
		write := func(amount int64) { d.change(func() { d.rows = append(d.rows, row{at: g.Now(), amount: amount}) }) }
		p.MustSpend(40)
		write(40)
		g.Advance(2 * time.Hour)
		job := p.MustReserve(rig.AcmeTokens(45).ID("job"))
		write(45)
		p.RecountAcme()
		require.NoError(t, job.Commit(t.Context()))

		d.change(func() { d.rows = d.rows[:1] })
		require.NoError(t, p.Refund(t.Context(), rig.Acme.ID("job")))
		assertBalance(t, p, 90, 90, 40)
	})
}

func TestARefundRestoresATopUpThatWasBoughtAfterAnOverrun(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.credits[0].Starts = g.Now().Add(time.Hour)
		p := g.Start(d.withCredits)
		require.NoError(t, p.Record(t.Context(), rig.AcmeTokens(130)))
		g.Advance(2 * time.Hour)
		require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(20).ID("on the top-up")))

		require.NoError(t, p.Refund(t.Context(), rig.Acme.ID("on the top-up")))
		assert.EqualValues(t, 50, p.MustAvailable(rig.Acme))
	})
}
