package quota_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

const pastTheLease = rig.GatewayLease + time.Minute

// onSecond has act handle the second round trip with the given step. With both
// sides, that is the global one.
func onSecond(p *rig.Process, step string, act func(send func() error) error) {
	p.Once(step, func(send func() error) error { return send() })
	p.Once(step, act)
}

// bothSides has a tenant's budget, and a Global window that is named hourly.
func bothSides(own, global int64) []rediscaps.Limit {
	return []rediscaps.Limit{rig.TokenBudget(own), rig.AsGlobal(rig.InTokens(rig.Hourly(global)))}
}

func TestTwoWorkersThatResumeALapsedJobTakeItsAmountsOnce(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	slow, fast := g.Start(), g.Start()
	fast.MustReserve(jobOf(300))
	g.Advance(pastTheLease)

	gate := slow.HoldBefore("reserve")
	var last *rediscaps.Reservation
	resumed := rig.Background(t, func() (err error) {
		last, err = slow.Resume(t.Context(), job)
		return err
	})
	gate.Await()
	mustResume(t, fast)
	gate.Open()
	require.NoError(t, resumed())
	fast.AssertBudget(0, 300)
	require.NoError(t, last.Commit(t.Context()))
	fast.AssertBudget(300, 0)
}

func TestALapsedJobKeepsItsLeaseAndItsGlobalAmountsThroughRefusals(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(1000), rig.AsGlobal(rig.JobsAtOnce(1))}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustReserve(jobOf(100).Lease(time.Hour))
		g.Advance(61 * time.Minute)
		other := p.MustReserve(rediscaps.For("other").NFor("tokens", 1))
		_, err := p.Reserve(t.Context(), jobOf(100))
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		_, err = p.Resume(t.Context(), job)
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)

		require.NoError(t, other.Cancel(t.Context()))
		mustResume(t, p)
		g.Advance(50 * time.Minute)
		_, err = p.Reserve(t.Context(), jobOf(100))
		assertDuplicate(t, err, true)
		assert.Equal(t, rig.ByLimit{"budget": 100, "jobs": 1}, p.Taken(rig.Acme))
	})
}

func TestALapsedCreateMayHaveLanded(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Projects(2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustReserve(job)
		g.Table.Insert(rig.Acme)
		g.Advance(pastTheLease)
		require.NoError(t, mustResume(t, p).Cancel(t.Context()))
		p.MustCreate(rig.Acme, 1)
		p.MustRefuse(rig.Acme)
	})
}

func TestACapCountsWhatALaterCommitHasCreated(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Projects(2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		for _, r := range []*rediscaps.Reservation{p.MustReserve(job), mustResume(t, p)} {
			g.Table.Insert(rig.Acme)
			require.NoError(t, r.Commit(t.Context()))
		}
		p.MustRefuse(rig.Acme)
	})
}

func TestARepeatCompletesARecordAtItsOwnTime(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, bothSides(1000, 1000)...)
	dies, p := g.Start(), g.Start()
	p.MustSpend(1)
	onSecond(dies, "reserve", func(func() error) error {
		dies.SetDown(true)
		return rig.ErrSwitchedOff
	})
	usage := jobOf(300).At(g.Now().Add(-2 * time.Hour))
	require.ErrorIs(t, dies.Record(t.Context(), usage), rediscaps.ErrUnavailable)
	require.NoError(t, p.Record(t.Context(), usage))
	assert.Equal(t, rig.ByLimit{"budget": 301, "hourly": 1}, p.Taken(rig.Acme))
}

func TestARefundedIDIsNotChargedAgainOnceItsGlobalRecordHasGone(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, bothSides(1000, 1000), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, p.Record(t.Context(), jobOf(300).At(g.Now().Add(-2*time.Hour))))
		g.Advance(20 * time.Hour)
		require.NoError(t, p.Refund(t.Context(), job))
		g.Advance(5 * time.Hour)
		assertDuplicate(t, p.Spend(t.Context(), jobOf(300)), false)
		assert.Equal(t, rig.ByLimit{"budget": 0, "hourly": 0}, p.Taken(rig.Acme))
	})
}

func TestARefusedGrowthLeavesNothingThoughARenewalCameBetweenItsSteps(t *testing.T) {
	t.Parallel()
	for name, between := range map[string]func(*rediscaps.Reservation) error{
		"a renewal":      func(r *rediscaps.Reservation) error { return r.Extend(t.Context()) },
		"another growth": func(r *rediscaps.Reservation) error { return r.GrowFor(t.Context(), "budget", 0) },
	} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, rig.TokenBudget(1000), rig.AsGlobal(rig.InTokens(rig.CapNamed("all", 200))))
			p := g.Start()
			r := p.MustReserve(jobOf(100))
			g.Advance(rig.GatewayRecheck + time.Second)
			recount := g.HoldCount()
			grown := rig.Background(t, func() error { return r.GrowFor(t.Context(), "tokens", 500) })
			recount.Await()
			require.NoError(t, between(r))
			recount.Open()
			require.ErrorIs(t, grown(), rediscaps.ErrLimitExceeded)
			require.NoError(t, r.Commit(t.Context()))
			p.AssertBudget(100, 0)
		})
	}
}

func TestAJobWhoseSlotIsLostTakesItAgainAndPaysItsReportOnce(t *testing.T) {
	t.Parallel()
	for name, limits := range map[string][]rediscaps.Limit{
		"budget first": {rig.TokenBudget(1000), rig.JobsAtOnce(1)},
		"slot first":   {rig.JobsAtOnce(1), rig.TokenBudget(1000)},
	} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, limits...)
			p := g.Start()
			first := p.MustReserve(jobOf(100))
			require.NoError(t, first.Report("tokens", 30))
			require.NoError(t, first.Extend(t.Context()))
			second := mustResume(t, p)
			require.NoError(t, second.Report("tokens", 20))

			g.Flush()
			using := rig.Background(t, func() error { return second.Use(t.Context(), "tokens", 0) })
			require.NoError(t, second.Extend(t.Context()))
			require.NoError(t, using())
			assert.Equal(t, "jobs", p.RefusedBy(rig.AcmeTokens(1)))
			require.NoError(t, second.Commit(t.Context()))
			p.AssertBudget(50, 0)
		})
	}
}

func TestACommitCountsThoughItsTryHasLeftTheRecord(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	p := g.Start()
	first := p.MustReserve(jobOf(100))
	g.Flush()
	second := p.MustReserve(jobOf(100))
	require.NoError(t, first.Commit(t.Context()))
	require.NoError(t, second.Commit(t.Context()))
	p.AssertBudget(100, 0)
}

func TestACancelFromAnOutageLeavesALaterTryOpen(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.AsFailOpen(rig.TokenBudget(1000)))
	cutOff, p := g.Start(), g.Start()
	cutOff.SetDown(true)
	require.NoError(t, cutOff.MustReserve(jobOf(100)).Cancel(t.Context()))
	p.MustReserve(jobOf(100))
	cutOff.SetDown(false)
	cutOff.DeliverPending()
	assertDuplicate(t, p.Spend(t.Context(), jobOf(100)), true)
}

func TestAJobDoesNotGrowOnLimitsThatWereAddedSinceItBegan(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(1000))
	p := g.Start()
	r := p.MustReserve(jobOf(100))
	p.MustSetLimits(rig.TokenBudget(200), rig.InTokens(rig.JobsAtOnce(500)), rig.AsGlobal(rig.InTokens(rig.Hourly(1000))))
	require.NoError(t, r.GrowFor(t.Context(), "tokens", 50))
	require.ErrorIs(t, r.GrowFor(t.Context(), "tokens", 51), rediscaps.ErrLimitExceeded)
	require.NoError(t, r.Commit(t.Context()))
	assert.NotContains(t, g.Keys(), "")
	assert.Equal(t, rig.ByLimit{"budget": 150, "jobs": 0, "hourly": 0}, p.Taken(rig.Acme))
}

func TestAReportWithAnIDEndsTheBlocksThatItLeavesNoRoomFor(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.Hourly(8000))
	p := g.Start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = time.Minute })
	rig.Eventually(t, "a block arrives", func() bool {
		require.NoError(t, p.Spend(t.Context(), rig.Acme))
		return len(p.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0
	})
	require.NoError(t, p.Do(t.Context(), job, func(ctx context.Context) error { return p.Report(ctx, "hourly", 9000) }))
	require.ErrorIs(t, p.Spend(t.Context(), rig.Acme), rediscaps.ErrLimitExceeded)
}
