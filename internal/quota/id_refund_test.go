package quota_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// sumTable is a usage table. Each read runs the hooks that are set, before it and after it.
type sumTable struct {
	atomic.Int64
	before, after atomic.Pointer[func()]
}

func (s *sumTable) use(cfg *rediscaps.CountConfig) {
	run := func(hook *func()) {
		if hook != nil {
			(*hook)()
		}
	}
	cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) {
		run(s.before.Load())
		defer run(s.after.Load())
		return s.Load(), nil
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
	for _, when := range []string{"charged", "just reset", "found after a Reset"} {
		t.Run(when, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				var table sumTable
				p := g.Start(table.use)
				require.NoError(t, p.Spend(t.Context(), jobOf(100)))
				if table.Add(100); when == "found after a Reset" {
					p.ResetBudget()
					p.AssertBudget(100, 0)
				}
				table.after.Store(new(func() {
					table.after.Store(nil)
					table.Add(-100)
					assert.NoError(t, p.Refund(t.Context(), job))
				}))
				if when == "just reset" {
					p.ResetBudget()
				}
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
		table.after.Store(&refundOne)
		for range 3 {
			p.MustSpend(1)
			table.Add(1)
		}
		table.after.Store(nil)
		p.AssertBudget(500+10*(charges-refunded.Load())+3, 0)
	})
}

func TestRefundsCauseNoRecountsWithoutASpentFunc(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		var (
			p        *rig.Process
			recounts atomic.Int64
		)
		p = g.Start(func(cfg *rediscaps.CountConfig) {
			cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
				if recounts.Add(1) == 2 {
					assert.NoError(t, p.Refund(t.Context(), job))
				}
				return 1000, nil
			}
		})
		require.NoError(t, p.Spend(t.Context(), jobOf(100)))
		p.RecountAcme()
		p.AssertBudget(0, 0)
		assert.EqualValues(t, 2, recounts.Load())
	})
}

func TestARefundGivesBackARetryThatLapsedAfterTheFirstCommit(t *testing.T) {
	eachLayout(t, func(t *testing.T, g *rig.Gateway, p *rig.Process) {
		overtakenRetry(t, g, p)
		g.Advance(rig.GatewayLease + time.Minute)
		p.RecountAcme()

		require.NoError(t, p.Refund(t.Context(), job))
		assert.Equal(t, rig.TokensTaken(0), p.Taken(rig.Acme))
	})
}

func TestACommitAndARefundDuringOneCountLeaveNothingCountedTwice(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		var table sumTable
		p := g.Start(table.use)
		p.MustSpend(200)
		require.NoError(t, p.Spend(t.Context(), jobOf(50)))
		running := p.MustReserve(rig.AcmeTokens(50))
		table.Store(300)
		p.RecountAcme()

		table.before.Store(new(func() {
			table.before.Store(nil)
			assert.NoError(t, running.Commit(t.Context()))
			table.Add(-50)
			assert.NoError(t, p.Refund(t.Context(), job))
		}))
		p.RecountAcme()
		p.AssertBudget(250, 0)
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

// playRefunds has jobs write their rows and commit, in either order, and then be refunded.
func playRefunds(t *testing.T, g *rig.Gateway, random *rand.Rand) {
	var (
		table sumTable
		jobs  [][]func() // the steps that each has left
	)
	p := g.Start(table.use)
	p.RecountAcme()
	goOn := func() {
		for n := random.IntN(4); n > 0 && len(jobs) > 0; n-- {
			i := random.IntN(len(jobs))
			jobs[i][0]()
			if jobs[i] = jobs[i][1:]; len(jobs[i]) == 0 {
				jobs = slices.Delete(jobs, i, i+1)
			}
		}
	}
	for step := range 20 {
		switch amount := 1 + random.Int64N(100); random.IntN(9) {
		case 0, 1, 2:
			req := rig.AcmeTokens(amount).ID(fmt.Sprint(step))
			held := p.MustReserve(req)
			steps := []func(){func() { table.Add(amount) }, func() { assert.NoError(t, held.Commit(t.Context())) }}
			if random.IntN(2) == 0 {
				slices.Reverse(steps)
			}
			jobs = append(jobs, append(steps, func() {
				table.Add(-amount)
				assert.NoError(t, p.Refund(t.Context(), req))
			}))
		case 3, 4:
			goOn()
		case 5:
			table.Add(amount) // Only a count can know of it.
		default:
			table.before.Store(&goOn)
			table.after.Store(&goOn)
			p.RecountAcme()
			table.before.Store(nil)
			table.after.Store(nil)
		}
	}
	for _, steps := range jobs {
		for _, step := range steps[:len(steps)-1] { // These are not refunded.
			step()
		}
	}
	p.RecountAcme()
	p.AssertBudget(table.Load(), 0)
}
