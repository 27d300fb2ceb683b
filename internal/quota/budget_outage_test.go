package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

// hangUp runs work whose caller leaves once it has begun.
func hangUp(p *rig.Process, req rediscaps.Request, work func(context.Context) error) error {
	ctx, leave := context.WithCancel(context.Background())
	defer leave()
	return p.Do(ctx, req, func(ctx context.Context) error {
		leave()
		return work(ctx)
	})
}

func TestCallersWhoHangUpSpendTheBudget(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 3, func(t *testing.T, g *rig.Gateway) {
		p, reached := g.Start(), 0
		for range 20 {
			require.Error(t, hangUp(p, rig.AcmeTokens(1), func(ctx context.Context) error {
				reached++
				return ctx.Err()
			}))
		}
		assert.Equal(t, 3, reached)
		p.AssertBudget(3, 0)
	})
}

func TestWorkThatFailsAfterItsCallerLeftPaysItsReportOrElseItsEstimate(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		p, estimate, used := g.Start(), rig.AcmeTokens(100), int64(0)
		costs := func(amount int64) {
			t.Helper()
			used += amount
			p.DeliverPending()
			p.AssertBudget(used, 0)
		}
		require.ErrorIs(t, hangUp(p, estimate, func(context.Context) error { return rig.ErrDatabase }), rig.ErrDatabase)
		costs(100)
		assert.Panics(t, func() { _ = hangUp(p, estimate, func(context.Context) error { panic(rig.ErrDatabase) }) })
		costs(100)
		for _, report := range []int64{0, 7, 150} {
			require.ErrorIs(t, hangUp(p, estimate, func(ctx context.Context) error {
				assert.NoError(t, p.Report(ctx, "tokens", report))
				return ctx.Err()
			}), context.Canceled)
			costs(report)
		}
		if g.Local { // Its clock lets the deadline fall inside the work.
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			require.Error(t, p.Do(ctx, estimate, func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }))
			costs(100)
		}

		// The work's own timeout is no hang-up, and Cancel says for itself that nothing was used.
		require.Error(t, p.Do(t.Context(), estimate, func(context.Context) error { return context.DeadlineExceeded }))
		require.NoError(t, p.MustReserve(estimate).Cancel(endedContext()))
		costs(0)
	})
}

func endedContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// mustRenewWith reports, and renews the lease.
func mustRenewWith(p *rig.Process, r *rediscaps.Reservation, used int64) {
	p.Shop.T.Helper()
	require.NoError(p.Shop.T, r.Report("tokens", used))
	require.NoError(p.Shop.T, r.Extend(context.Background()))
}

func TestWorkThatNeverEndsPaysWhatItHadReportedAtItsLastRenewal(t *testing.T) {
	t.Parallel()
	for name, reports := range map[string][]int64{"below the estimate": {100, 300}, "above it": {700}, "corrected": {700, 300}} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
				p, last := g.Start(), reports[len(reports)-1]
				r := p.MustReserve(rig.AcmeTokens(500))
				for _, report := range reports {
					mustRenewWith(p, r, report)
				}
				g.Advance(rig.GatewayLease)
				p.MustRefuse(rig.AcmeTokens(1001 - last))
				p.AssertBudget(last, 0)
				p.MustSpend(1000 - last)
			})
		})
	}
}

func TestDoStoresTheReportOfAStreamWhoseProcessIsKilled(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	const lease = 3 * time.Second
	p := g.Start(rig.LeaseOf(lease))
	require.NoError(t, p.Do(t.Context(), rig.AcmeTokens(500), func(ctx context.Context) error {
		require.NoError(t, p.Report(ctx, "tokens", 300))
		renewals := func() int { return len(p.Events.Of(rediscaps.OpExtend, rediscaps.OutcomeOK)) }
		before := renewals() + 1 // One may be on its way without the report.
		rig.Eventually(t, "the lease is renewed", func() bool { return renewals() > before })
		p.SetDown(true)
		g.Advance(rig.GatewayLease)
		g.Start().AssertBudget(300, 0)
		return nil
	}))
}

func TestAStoredReportIsChargedOnlyOnce(t *testing.T) {
	t.Parallel()
	rig.EachBudget(t, 1000, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithTable)
		ends, stalls, dies := p.MustReserve(rig.AcmeTokens(300)), p.MustReserve(rig.AcmeTokens(300)), p.MustReserve(rig.AcmeTokens(300))
		mustRenewWith(p, ends, 10)
		mustRenewWith(p, dies, 200)
		require.NoError(t, stalls.Report("tokens", 100))
		require.NoError(t, stalls.GrowFor(t.Context(), "tokens", 50)) // This renews too.
		p.MustReport(ends, 20)
		g.Table.Insert(rig.AcmeTokens(20 + 200))
		g.Advance(rig.GatewayLease)
		p.AssertBudget(320, 0)
		p.MustReport(stalls, 130)
		p.AssertBudget(350, 0)
	})
}

func TestAStoredReportBelongsToThePeriodOfItsRenewal(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000)}, func(t *testing.T, g *rig.Gateway) {
		g.AdvanceTo(rig.February.Add(-time.Minute))
		p := g.Start()
		before, after := p.MustReserve(rig.AcmeTokens(500)), p.MustReserve(rig.AcmeTokens(500))
		mustRenewWith(p, before, 300)
		g.Advance(2 * time.Minute)
		mustRenewWith(p, after, 40)
		g.Advance(rig.GatewayLease)
		p.AssertBudget(40, 0)
	})
}

// shortLease is a lease that an outage can outlast in real time, which is what a process goes by.
const shortLease = 60 * time.Millisecond

// outlastLease keeps p's outage going, and requires Drain to say that something is unsent.
func outlastLease(p *rig.Process) {
	p.Shop.T.Helper()
	for range 3 {
		time.Sleep(shortLease)
		require.ErrorIs(p.Shop.T, p.Drain(context.Background()), rediscaps.ErrUnavailable)
	}
}

func TestUsageOutlastsAnOutageThatIsLongerThanTheLease(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"a tenant's": rig.TokenBudget(1000), "Global": rig.AsGlobal(rig.TokenBudget(1000))} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, rig.AsFailOpen(limit), rig.AsFailOpen(rig.InTokens(rig.Hourly(1000))))
			p := g.Start(rig.LeaseOf(shortLease))
			committed, cancelled := p.MustReserve(rig.AcmeTokens(50)), p.MustReserve(rig.AcmeTokens(1))
			p.SetDown(true)
			p.MustReport(committed, 100)
			require.NoError(t, cancelled.Report("tokens", 20))
			require.NoError(t, cancelled.Cancel(t.Context()))
			p.MustUseTokens(1, 3)
			p.MustSpend(400)
			outlastLease(p)
			g.Advance(time.Minute)

			p.SetDown(false)
			p.DeliverPending()
			assert.Equal(t, rig.ByLimit{"budget": 523, "hourly": 123}, g.Start().Taken(rig.Acme))
		})
	}
}

func TestUsageInAnOutageIsSummedForEachCounter(t *testing.T) {
	t.Parallel()
	const tenants, calls = 3, 500
	g := rig.NewGateway(t, rig.AsFailOpen(rig.TokenBudget(1e6)))
	p := g.Start()
	p.MustSpend(1)
	p.SetDown(true)
	for i := range tenants * calls {
		require.NoError(t, p.Spend(t.Context(), rediscaps.For(fmt.Sprint(i%tenants)).NFor("tokens", 2)))
	}
	var written atomic.Int64
	p.Client.AddHook(rig.AroundTrips(func(cmds []redis.Cmder, send func() error) error {
		for _, cmd := range cmds {
			if strings.HasPrefix(cmd.Name(), "eval") {
				written.Add(int64(strings.Count(fmt.Sprint(cmd.Args()[2:]...), "budget:")))
			}
		}
		return send()
	}))
	p.SetDown(false)
	p.DeliverPending()
	assert.Positive(t, written.Load())
	assert.Less(t, written.Load(), int64(calls/10), "keys sent")
	for tenant := range tenants {
		assert.Equal(t, rig.ByLimit{"budget": 2 * calls}, g.Start().Taken(rediscaps.For(fmt.Sprint(tenant))))
	}
}

func TestDrainFailsUntilABlockIsGivenBack(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.Hourly(10000))
	p := g.Start(rig.LeaseOf(shortLease), func(cfg *rediscaps.CountConfig) { cfg.Prefetch = shortLease / 3 })
	var cut atomic.Bool
	p.Once("give_back", func(func() error) error {
		p.SetDown(true)
		cut.Store(true)
		return rig.ErrSwitchedOff
	})
	var spent int64
	for blocks, deadline := 0, time.Now().Add(rig.Patience); !cut.Load(); {
		require.True(t, time.Now().Before(deadline), "no block was taken")
		if p.Spend(t.Context(), rig.Acme) == nil {
			spent++
		}
		if taken := len(p.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)); taken > blocks {
			blocks = taken
			time.Sleep(shortLease) // The block ends, and what is left of it goes back.
		}
	}
	outlastLease(p)
	p.SetDown(false)
	p.DeliverPending()
	assert.Equal(t, rig.ByLimit{"hourly": spent}, g.Start().Taken(rig.Acme))
}

func TestDrainFailsForGoodOnceAClosedClientHasLeftUsageUnsent(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	p := g.Start()
	r := p.MustReserve(rig.AcmeTokens(1))
	require.NoError(t, p.Client.Close())
	p.MustReport(r, 900)
	for range 3 {
		require.ErrorIs(t, p.Drain(t.Context()), rediscaps.ErrUnavailable)
	}
}

func TestUsageThatIsSentLateBelongsToThePeriodInWhichItsWorkEnded(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"a tenant's": rig.TokenBudget(1000), "Global": rig.AsGlobal(rig.TokenBudget(1000))} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, rig.AsFailOpen(limit))
			g.AdvanceTo(rig.February.Add(-3 * time.Second))
			p := g.Start()
			ended, goesOn := p.MustReserve(rig.AcmeTokens(10)), p.MustReserve(rig.AcmeTokens(10))
			p.SetDown(true)
			p.MustReport(ended, 900)
			p.MustSpend(30)
			g.Advance(4 * time.Second)
			p.SetDown(false)
			p.DeliverPending()
			p.AssertBudget(0, 10)

			p.SetDown(true)
			p.MustReport(goesOn, 5)
			p.MustSpend(2)
			p.SetDown(false)
			p.DeliverPending()
			p.AssertBudget(7, 0)
		})
	}
}

// restart loses what the server has not saved, and returns once the processes reach it again.
func restart(s *rig.Shop, processes ...*rig.Process) {
	s.T.Helper()
	require.NoError(s.T, s.Proc.Restart())
	for _, p := range processes {
		rig.Eventually(s.T, "the client connects again", func() bool { return p.Client.Ping(context.Background()).Err() == nil })
	}
}

func shopThatRestarts(t *testing.T, limits ...rediscaps.Limit) *rig.Shop {
	s := rig.ShopOn(rig.OwnServer(t), limits...)
	rig.MonthWithTimeLeft()
	return s
}

func TestABudgetWithNoTableSurvivesARestartThatLosesWrites(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{"a tenant's": rig.TokenBudget(1000), "Global": rig.AsGlobal(rig.TokenBudget(1000))} {
		t.Run(name, func(t *testing.T) {
			s := shopThatRestarts(t, limit, rig.InTokens(rig.Hourly(1e6)))
			p := s.Start()
			p.MustSpend(300)
			restart(s, p)
			assert.EqualValues(t, 300, p.MustRefuse(rig.AcmeTokens(701)).Counter.Used)

			require.NoError(t, s.Proc.Do("SAVE").Err())
			p.MustUseTokens(1, 600)
			restart(s, p)
			p.AssertBudget(900, 0)

			running := p.MustReserve(rig.AcmeTokens(10))
			restart(s, p)
			p.MustReport(running, 50)
			p.DeliverPending()
			s.Start().AssertBudget(950, 0)
		})
	}
}

func TestUsageFromAnOutageGoesOnTopOfWhatARestartHasLost(t *testing.T) {
	t.Parallel()
	for name, saved := range map[string]int64{"no snapshot": 0, "an old snapshot": 300, "a recent one": 880} {
		t.Run(name, func(t *testing.T) {
			s := shopThatRestarts(t, rig.AsFailOpen(rig.TokenBudget(2000)))
			p := s.Start()
			if saved > 0 {
				p.MustSpend(saved)
				require.NoError(t, s.Proc.Do("SAVE").Err())
			}
			p.MustSpend(900 - saved)
			running := p.MustReserve(rig.AcmeTokens(10))
			p.SetDown(true)
			p.MustReport(running, 50)
			p.MustSpend(500)
			restart(s)
			p.SetDown(false)
			p.DeliverPending()
			p.AssertBudget(1450, 0)
		})
	}
}

func TestAfterARestartABudgetHasTheMostThatAnyProcessSaw(t *testing.T) {
	t.Parallel()
	s := shopThatRestarts(t, rig.TokenBudget(1000))
	early, late, idle := s.Start(), s.Start(), rediscaps.For("idle").NFor("tokens", 700)
	early.MustSpend(300)
	late.MustSpend(600)
	early.MustCreate(idle, 1)
	restart(s, early, late)
	early.AssertBudget(300, 0)
	late.AssertBudget(900, 0)
	early.AssertBudget(900, 0)
	early.DeliverPending()
	assert.Equal(t, rig.ByLimit{"budget": 700}, s.Start().Taken(idle), "a tenant that its process has not heard from since")
}

func TestAFlushAPurgeAndAResetStillStartABudgetAfresh(t *testing.T) {
	t.Parallel()
	for name, erase := range map[string]func(*rig.Shop){
		"flush": (*rig.Shop).Flush,
		"Reset": func(s *rig.Shop) { s.Start().ResetBudget() },
		"purge": func(s *rig.Shop) { require.NoError(s.T, rediscaps.PurgeTenant(s.T.Context(), s.Admin, "shop", "acme")) },
	} {
		t.Run(name, func(t *testing.T) {
			s := shopThatRestarts(t, rig.TokenBudget(1000))
			p := s.Start()
			p.MustSpend(900)
			erase(s)
			p.MustSpend(200)
			p.AssertBudget(200, 0)
			restart(s, p)
			p.AssertBudget(200, 0)
		})
	}
}
