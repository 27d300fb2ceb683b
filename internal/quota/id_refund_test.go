package quota_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// sumTable is a usage table that runs during, if it is set, after each read.
type sumTable struct {
	atomic.Int64
	during atomic.Pointer[func()]
}

func (s *sumTable) use(cfg *rediscaps.CountConfig) {
	cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
		sum := s.Load()
		if during := s.during.Load(); during != nil {
			(*during)()
		}
		return sum, nil
	}
}

func TestARefundNeverPaysForAnotherChargeWhoseRowIsLate(t *testing.T) {
	t.Parallel()
	for name, reset := range map[string]bool{"given at once": false, "gone before a Reset": true} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100)}, func(t *testing.T, g *rig.Gateway) {
				var table sumTable
				p := g.Start(table.use)
				table.Store(50)
				p.AssertBudget(50, 0)
				require.NoError(t, p.Spend(t.Context(), jobOf(50)))
				if reset {
					p.ResetBudget()
					p.AssertBudget(50, 0)
				}
				require.NoError(t, p.Refund(t.Context(), job))
				p.AssertBudget(50, 0)

				p.MustSpend(50)
				p.RecountAcme()
				p.AssertBudget(100, 0)
			})
		})
	}
}

func TestARefundHoldsThoughACountHasJustReadItsRow(t *testing.T) {
	t.Parallel()
	for name, reset := range map[string]bool{"charged": false, "found after a Reset": true} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				var table sumTable
				p := g.Start(table.use)
				require.NoError(t, p.Spend(t.Context(), jobOf(100)))
				if table.Add(100); reset {
					p.ResetBudget()
					p.AssertBudget(100, 0)
				}
				table.during.Store(new(func() {
					table.during.Store(nil)
					table.Add(-100)
					assert.NoError(t, p.Refund(t.Context(), job))
				}))
				p.RecountAcme()
				p.AssertBudget(0, 0)
			})
		})
	}
}

func TestARefundDuringEachCountFailsNoRequest(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		const charges = 40
		var table sumTable
		p := g.Start(table.use)
		table.Store(500) // Only a count knows of it.
		for i := range charges {
			require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(10).ID(fmt.Sprint(i))))
			table.Add(10)
		}
		var refunded atomic.Int64
		refundOne := func() {
			table.Add(-10)
			assert.NoError(t, p.Refund(t.Context(), rig.Acme.ID(fmt.Sprint(refunded.Add(1)-1))))
		}
		refundOne()
		table.during.Store(&refundOne)
		for range 3 {
			p.MustSpend(1)
			table.Add(1)
		}
		table.during.Store(nil)
		p.AssertBudget(500+10*(charges-refunded.Load())+3, 0)
	})
}

func TestRefundsAmidCountsAndLateRowsEndAtTheTablesSum(t *testing.T) {
	t.Parallel()
	for seed := range rig.Seeds(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(100_000)}, func(t *testing.T, g *rig.Gateway) {
				playRefunds(t, g, rand.New(rand.NewPCG(seed, 0)))
			})
		})
	}
}

func playRefunds(t *testing.T, g *rig.Gateway, random *rand.Rand) {
	type charge struct {
		req    rediscaps.Request
		amount int64
	}
	var (
		table        sumTable
		late, landed []charge
		charged      int64
	)
	p := g.Start(table.use)
	landOne := func() {
		if len(late) > 0 {
			table.Add(late[0].amount)
			late, landed = late[1:], append(landed, late[0])
		}
	}
	refundOne := func() {
		if len(landed) > 0 {
			table.Add(-landed[0].amount)
			assert.NoError(t, p.Refund(t.Context(), landed[0].req))
			charged, landed = charged-landed[0].amount, landed[1:]
		}
	}
	for step := range 40 {
		switch amount := 1 + random.Int64N(100); random.IntN(7) {
		case 0, 1:
			req := rig.AcmeTokens(amount).ID(fmt.Sprint(step))
			require.NoError(t, p.Spend(t.Context(), req))
			charged, late = charged+amount, append(late, charge{req, amount})
		case 2, 3:
			landOne()
		case 4:
			refundOne()
		case 5:
			table.Add(amount) // Only a count can know of it.
		default:
			table.during.Store(&refundOne)
			p.RecountAcme()
			table.during.Store(nil)
			require.GreaterOrEqual(t, p.Budget().Used, charged, "step %d", step)
		}
	}
	for len(late) > 0 {
		landOne()
	}
	p.RecountAcme()
	p.AssertBudget(table.Load(), 0)
}
