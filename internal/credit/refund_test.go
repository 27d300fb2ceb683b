package credit_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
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
		const refunds = store.MaxChanges + 10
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
		d.addTrial(g)
		p := g.Start(d.withCredits, d.withTable)
		p.MustSpend(40)
		d.write(g.Now(), 40)
		g.Advance(2 * time.Hour)
		job := p.MustReserve(rig.AcmeTokens(45).ID("job"))
		d.write(g.Now(), 45)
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

// refundDuringCounts starts a process that has spent 10 under each of n IDs. Once start is called, each of
// its counts meets the refund of one, by a caller of its own. left says how many are still to come.
func (d *tenant) refundDuringCounts(g *rig.Gateway, n int64) (p *rig.Process, start func(), left *atomic.Int64) {
	t, left := g.T, new(atomic.Int64)
	var refunds sync.WaitGroup
	used := func() (sum int64) { // A listing waits for no recount.
		for c, err := range p.ListTenant(context.Background(), "acme") {
			assert.NoError(t, err)
			sum += c.Used
		}
		return sum
	}
	p = g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
		credits := cfg.CreditFunc
		cfg.CreditFunc = func(ctx context.Context, key rediscaps.Key) ([]rediscaps.Credit, error) {
			if left.Load() > 0 {
				before, id := used(), fmt.Sprint(left.Add(-1))
				refunds.Go(func() { assert.NoError(t, p.Refund(context.Background(), rig.Acme.ID(id))) })
				rig.Eventually(t, "the refund reaches the store", func() bool { return used() < before })
			}
			return credits(ctx, key)
		}
	})
	t.Cleanup(refunds.Wait) // before the process's client is closed
	for i := range n {
		require.NoError(t, p.Spend(context.Background(), rig.AcmeTokens(10).ID(fmt.Sprint(i))))
	}
	return p, func() { left.Store(n) }, left
}

func TestARefundDuringEachRecountFailsNoRequest(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.allowance, d.credits[0].Amount = 0, 1000
		p, start, left := d.refundDuringCounts(g, 40)
		start()
		p.RecountAcme()
		p.MustSpend(1)
		rig.Eventually(t, "the last refund", func() bool { return p.MustAvailable(rig.Acme) == 999 })
		assert.Zero(t, left.Load())
	})
}

func TestARefundDuringARecountGivesNoRoomForACreditThatHasExpired(t *testing.T) {
	eachTenant(t, func(t *testing.T, g *rig.Gateway, d *tenant) {
		d.allowance, d.credits[0].Amount, d.credits[0].Expires = 0, 400, g.Now().Add(time.Hour)
		p, start, left := d.refundDuringCounts(g, 40)
		g.Advance(2 * time.Hour)
		p.RecountAcme()
		start()
		p.RecountAcme()
		for left.Load() > 0 {
			p.MustRefuse(rig.AcmeTokens(1))
		}
		assert.Zero(t, p.MustAvailable(rig.Acme))
	})
}
