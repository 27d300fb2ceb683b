package rediscaps_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// hangUp runs work whose caller leaves once it has begun.
func (p *process) hangUp(req rediscaps.Request, work func(context.Context) error) error {
	ctx, leave := context.WithCancel(context.Background())
	defer leave()
	return p.Do(ctx, req, func(ctx context.Context) error {
		leave()
		return work(ctx)
	})
}

func TestCallersWhoHangUpSpendTheBudget(t *testing.T) {
	t.Parallel()
	eachBudget(t, 3, func(t *testing.T, g *gateway) {
		p, reached := g.start(), 0
		for range 20 {
			require.Error(t, p.hangUp(acmeTokens(1), func(ctx context.Context) error {
				reached++
				return ctx.Err()
			}))
		}
		assert.Equal(t, 3, reached)
		p.assertBudget(3, 0)
	})
}

func TestWorkThatFailsAfterItsCallerLeftPaysItsReportOrElseItsEstimate(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		p, estimate, used := g.start(), acmeTokens(100), int64(0)
		costs := func(amount int64) {
			t.Helper()
			used += amount
			p.deliverPending()
			p.assertBudget(used, 0)
		}
		require.ErrorIs(t, p.hangUp(estimate, func(context.Context) error { return errDatabase }), errDatabase)
		costs(100)
		assert.Panics(t, func() { _ = p.hangUp(estimate, func(context.Context) error { panic(errDatabase) }) })
		costs(100)
		for _, report := range []int64{0, 7, 150} {
			require.ErrorIs(t, p.hangUp(estimate, func(ctx context.Context) error {
				assert.NoError(t, p.Report(ctx, "tokens", report))
				return ctx.Err()
			}), context.Canceled)
			costs(report)
		}
		if g.local { // Its clock lets the deadline fall inside the work.
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			require.Error(t, p.Do(ctx, estimate, func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }))
			costs(100)
		}

		// The work's own timeout is no hang-up, and Cancel says for itself that nothing was used.
		require.Error(t, p.Do(t.Context(), estimate, func(context.Context) error { return context.DeadlineExceeded }))
		require.NoError(t, p.mustReserve(estimate).Cancel(endedContext()))
		costs(0)
	})
}

func endedContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// mustRenewWith reports, and renews the lease.
func (p *process) mustRenewWith(r *rediscaps.Reservation, used int64) {
	p.shop.t.Helper()
	require.NoError(p.shop.t, r.Report("tokens", used))
	require.NoError(p.shop.t, r.Extend(context.Background()))
}

func TestWorkThatNeverEndsPaysWhatItHadReportedAtItsLastRenewal(t *testing.T) {
	t.Parallel()
	for name, reports := range map[string][]int64{"below the estimate": {100, 300}, "above it": {700}, "corrected": {700, 300}} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
				p, last := g.start(), reports[len(reports)-1]
				r := p.mustReserve(acmeTokens(500))
				for _, report := range reports {
					p.mustRenewWith(r, report)
				}
				g.advance(gatewayLease)
				p.mustRefuse(acmeTokens(1001 - last))
				p.assertBudget(last, 0)
				p.mustSpend(1000 - last)
			})
		})
	}
}

func TestDoStoresTheReportOfAStreamWhoseProcessIsKilled(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenBudget(1000))
	const lease = 900 * time.Millisecond
	p := g.start(leaseOf(lease))
	require.NoError(t, p.Do(t.Context(), acmeTokens(500), func(ctx context.Context) error {
		require.NoError(t, p.Report(ctx, "tokens", 300))
		eventually(t, "the lease is renewed", func() bool { return len(p.events.of(rediscaps.OpExtend, rediscaps.OutcomeOK)) > 0 })
		p.setDown(true)
		g.advance(gatewayLease)
		g.start().assertBudget(300, 0)
		return nil
	}))
}

func TestAStoredReportIsChargedOnlyOnce(t *testing.T) {
	t.Parallel()
	eachBudget(t, 1000, func(t *testing.T, g *gateway) {
		p := g.start(g.withTable)
		ends, stalls, dies := p.mustReserve(acmeTokens(300)), p.mustReserve(acmeTokens(300)), p.mustReserve(acmeTokens(300))
		p.mustRenewWith(ends, 10)
		p.mustRenewWith(dies, 200)
		require.NoError(t, stalls.Report("tokens", 100))
		require.NoError(t, stalls.GrowFor(t.Context(), "tokens", 50)) // This renews too.
		p.mustReport(ends, 20)
		g.table.Insert(acmeTokens(20 + 200))
		g.advance(gatewayLease)
		p.assertBudget(320, 0)
		p.mustReport(stalls, 130)
		p.assertBudget(350, 0)
	})
}

func TestAStoredReportBelongsToThePeriodOfItsRenewal(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{tokenBudget(1000)}, func(t *testing.T, g *gateway) {
		g.advanceTo(february.Add(-time.Minute))
		p := g.start()
		before, after := p.mustReserve(acmeTokens(500)), p.mustReserve(acmeTokens(500))
		p.mustRenewWith(before, 300)
		g.advance(2 * time.Minute)
		p.mustRenewWith(after, 40)
		g.advance(gatewayLease)
		p.assertBudget(40, 0)
	})
}

// shortLease is a lease that an outage can outlast in real time, which is what a process goes by.
const shortLease = 60 * time.Millisecond

// outlastLease keeps p's outage going, and requires Drain to say that something is unsent.
func (p *process) outlastLease() {
	p.shop.t.Helper()
	for range 3 {
		time.Sleep(shortLease)
		require.ErrorIs(p.shop.t, p.Drain(context.Background()), rediscaps.ErrUnavailable)
	}
}

func TestUsageOutlastsAnOutageThatIsLongerThanTheLease(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"a tenant's": tokenBudget(1000), "Global": asGlobal(tokenBudget(1000))} {
		t.Run(name, func(t *testing.T) {
			g := newGateway(t, asFailOpen(limit), asFailOpen(inTokens(hourly(1000))))
			p := g.start(leaseOf(shortLease))
			committed, cancelled := p.mustReserve(acmeTokens(50)), p.mustReserve(acmeTokens(1))
			p.setDown(true)
			p.mustReport(committed, 100)
			require.NoError(t, cancelled.Report("tokens", 20))
			require.NoError(t, cancelled.Cancel(t.Context()))
			p.mustUseTokens(1, 3)
			p.mustSpend(400)
			p.outlastLease()
			g.advance(time.Minute)

			p.setDown(false)
			p.deliverPending()
			assert.Equal(t, byLimit{"budget": 523, "hourly": 123}, g.start().taken(acme))
		})
	}
}

func TestUsageInAnOutageIsSummedForEachCounter(t *testing.T) {
	t.Parallel()
	const tenants, calls = 3, 500
	g := newGateway(t, asFailOpen(tokenBudget(1e6)))
	p := g.start()
	p.mustSpend(1)
	p.setDown(true)
	for i := range tenants * calls {
		require.NoError(t, p.Spend(t.Context(), rediscaps.For(fmt.Sprint(i%tenants)).NFor("tokens", 2)))
	}
	var written atomic.Int64
	p.client.AddHook(aroundTrips(func(cmds []redis.Cmder, send func() error) error {
		for _, cmd := range cmds {
			if strings.HasPrefix(cmd.Name(), "eval") {
				written.Add(int64(strings.Count(fmt.Sprint(cmd.Args()[2:]...), "budget:")))
			}
		}
		return send()
	}))
	p.setDown(false)
	p.deliverPending()
	assert.Positive(t, written.Load())
	assert.Less(t, written.Load(), int64(calls/10), "keys sent")
	for tenant := range tenants {
		assert.Equal(t, byLimit{"budget": 2 * calls}, g.start().taken(rediscaps.For(fmt.Sprint(tenant))))
	}
}

func TestDrainFailsUntilABlockIsGivenBack(t *testing.T) {
	t.Parallel()
	g := newGateway(t, hourly(10000))
	p := g.start(leaseOf(shortLease), func(cfg *rediscaps.CountConfig) { cfg.Prefetch = shortLease / 3 })
	cut := func() bool { return len(p.events.of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 }
	p.once("give_back", func(func() error) error {
		p.setDown(true)
		return errSwitchedOff
	})
	var spent int64
	for deadline := time.Now().Add(patience); !cut(); {
		require.True(t, time.Now().Before(deadline), "no block was taken")
		if p.Spend(t.Context(), acme) == nil {
			spent++
		}
	}
	p.outlastLease()
	p.setDown(false)
	p.deliverPending()
	assert.Equal(t, byLimit{"hourly": spent}, g.start().taken(acme))
}

func TestDrainFailsForGoodOnceAClosedClientHasLeftUsageUnsent(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenBudget(1000))
	p := g.start()
	r := p.mustReserve(acmeTokens(1))
	require.NoError(t, p.client.Close())
	p.mustReport(r, 900)
	for range 3 {
		require.ErrorIs(t, p.Drain(t.Context()), rediscaps.ErrUnavailable)
	}
}

func TestUsageThatIsSentLateBelongsToThePeriodInWhichItsWorkEnded(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"a tenant's": tokenBudget(1000), "Global": asGlobal(tokenBudget(1000))} {
		t.Run(name, func(t *testing.T) {
			g := newGateway(t, asFailOpen(limit))
			g.advanceTo(february.Add(-3 * time.Second))
			p := g.start()
			ended, goesOn := p.mustReserve(acmeTokens(10)), p.mustReserve(acmeTokens(10))
			p.setDown(true)
			p.mustReport(ended, 900)
			p.mustSpend(30)
			g.advance(4 * time.Second)
			p.setDown(false)
			p.deliverPending()
			p.assertBudget(0, 10)

			p.setDown(true)
			p.mustReport(goesOn, 5)
			p.mustSpend(2)
			p.setDown(false)
			p.deliverPending()
			p.assertBudget(7, 0)
		})
	}
}

// restart loses what the server has not saved, and returns once the processes reach it again.
func (s *shop) restart(processes ...*process) {
	s.t.Helper()
	require.NoError(s.t, s.proc.Restart())
	for _, p := range processes {
		eventually(s.t, "the client connects again", func() bool { return p.client.Ping(context.Background()).Err() == nil })
	}
}

func shopThatRestarts(t *testing.T, limits ...rediscaps.Limit) *shop {
	s := shopOn(ownServer(t), limits...)
	monthWithTimeLeft()
	return s
}

func TestABudgetWithNoTableSurvivesARestartThatLosesWrites(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"a tenant's": tokenBudget(1000), "Global": asGlobal(tokenBudget(1000))} {
		t.Run(name, func(t *testing.T) {
			s := shopThatRestarts(t, limit, inTokens(hourly(1e6)))
			p := s.start()
			p.mustSpend(300)
			s.restart(p)
			assert.EqualValues(t, 300, p.mustRefuse(acmeTokens(701)).Counter.Used)

			require.NoError(t, s.proc.Do("SAVE").Err())
			p.mustUseTokens(1, 600)
			s.restart(p)
			p.assertBudget(900, 0)

			running := p.mustReserve(acmeTokens(10))
			s.restart(p)
			p.mustReport(running, 50)
			p.deliverPending()
			s.start().assertBudget(950, 0)
		})
	}
}

func TestUsageFromAnOutageGoesOnTopOfWhatARestartHasLost(t *testing.T) {
	t.Parallel()
	for name, saved := range map[string]int64{"no snapshot": 0, "an old snapshot": 300, "a recent one": 880} {
		t.Run(name, func(t *testing.T) {
			s := shopThatRestarts(t, asFailOpen(tokenBudget(2000)))
			p := s.start()
			if saved > 0 {
				p.mustSpend(saved)
				require.NoError(t, s.proc.Do("SAVE").Err())
			}
			p.mustSpend(900 - saved)
			running := p.mustReserve(acmeTokens(10))
			p.setDown(true)
			p.mustReport(running, 50)
			p.mustSpend(500)
			s.restart()
			p.setDown(false)
			p.deliverPending()
			p.assertBudget(1450, 0)
		})
	}
}

func TestAfterARestartABudgetHasTheMostThatAnyProcessSaw(t *testing.T) {
	t.Parallel()
	s := shopThatRestarts(t, tokenBudget(1000))
	early, late, idle := s.start(), s.start(), rediscaps.For("idle").NFor("tokens", 700)
	early.mustSpend(300)
	late.mustSpend(600)
	early.mustCreate(idle, 1)
	s.restart(early, late)
	early.assertBudget(300, 0)
	late.assertBudget(900, 0)
	early.assertBudget(900, 0)
	early.deliverPending()
	assert.Equal(t, byLimit{"budget": 700}, s.start().taken(idle), "a tenant that its process has not heard from since")
}

func TestAFlushAPurgeAndAResetStillStartABudgetAfresh(t *testing.T) {
	t.Parallel()
	for name, erase := range map[string]func(*shop){
		"flush": (*shop).flush,
		"Reset": func(s *shop) { s.start().resetBudget() },
		"purge": func(s *shop) { require.NoError(s.t, rediscaps.PurgeTenant(s.t.Context(), s.admin, "shop", "acme")) },
	} {
		t.Run(name, func(t *testing.T) {
			s := shopThatRestarts(t, tokenBudget(1000))
			p := s.start()
			p.mustSpend(900)
			erase(s)
			p.mustSpend(200)
			p.assertBudget(200, 0)
			s.restart(p)
			p.assertBudget(200, 0)
		})
	}
}
