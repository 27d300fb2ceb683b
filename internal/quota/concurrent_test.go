package quota_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestCommitAndCancelBothFreeASlotAtOnce(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.JobsAtOnce(3)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(rig.WithCounter(nil))
		one, two := p.MustReserve(rig.Acme), p.MustReserve(rig.Acme.N(2))
		refusal := p.MustRefuse(rig.Acme)
		assert.Equal(t, rediscaps.Counter{Key: rig.ShopKey("jobs", "acme"), Max: 3, Reserved: 3, Concurrent: true}, refusal.Counter)
		assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
		assert.Equal(t, time.Second, refusal.RetryAfter)
		assert.Zero(t, p.MustRefuse(rig.Acme.N(4)).RetryAfter, "it can never fit")

		require.NoError(t, one.Commit(t.Context()))
		assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
		require.NoError(t, two.Cancel(t.Context()))
		p.MustCreate(rig.Acme.N(3), 5)
		assert.Empty(t, p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeOK))
	})
}

func TestReleaseResetAndRefreshFreeNoSlot(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.JobsAtOnce(1)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start(g.WithPlans)
		r := p.MustReserve(rig.Acme)
		require.NoError(t, p.Release(t.Context(), rig.Acme))
		require.NoError(t, p.Reset(t.Context(), rig.ShopKey("jobs", "acme")))
		require.NoError(t, r.Report("jobs", 0))
		p.RecountAcme()
		p.MustRefuse(rig.Acme)
	})
}

func TestADeadHoldersSlotIsBackAfterItsLease(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.JobsAtOnce(2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		dead, alive := p.MustReserve(rig.Acme), p.MustReserve(rig.Acme)
		g.Advance(rig.GatewayLease - time.Minute)
		p.MustRefuse(rig.Acme)
		require.NoError(t, alive.Extend(t.Context()))
		g.Advance(time.Minute)
		p.MustReserve(rig.Acme)
		p.MustRefuse(rig.Acme)

		require.ErrorIs(t, dead.Extend(t.Context()), rediscaps.ErrLeaseLost)
		require.NoError(t, dead.Commit(t.Context()))
		p.MustRefuse(rig.Acme) // A late end frees nobody else's slot.
	})
}

func TestLongWorkKeepsItsSlot(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.JobsAtOnce(1)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, p.Do(t.Context(), rig.Acme, func(ctx context.Context) error {
			for range 20 {
				g.Advance(rig.GatewayLease / 2)
				p.MustRefuse(rig.Acme)
			}
			return ctx.Err()
		}))
		p.MustCreate(rig.Acme, 1)
	})
}

func TestARenewalTakesALostSlotAgain(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.JobsAtOnce(3))
	p := g.Start()
	r := p.MustReserve(rig.Acme.N(2))
	g.Flush()
	require.NoError(t, r.Extend(t.Context()))
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	require.NoError(t, r.Commit(t.Context()))
	assert.EqualValues(t, 3, p.MustAvailable(rig.Acme))
}

func TestWorkIsCancelledWhenItsLostSlotIsTaken(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.AsFailOpen(rig.JobsAtOnce(1))) // So a late renewal cannot be what cancels it.
	p, other := g.Start(quickRenewals), g.Start()
	renewal := p.HoldBefore("extend")
	err := p.Do(t.Context(), rig.Acme, func(ctx context.Context) error {
		renewal.Await()
		g.Flush()
		other.MustReserve(rig.Acme)
		renewal.Open()
		rig.Receive(t, ctx.Done())
		return context.Cause(ctx)
	})
	require.ErrorIs(t, err, rediscaps.ErrLeaseLost)
	assert.Equal(t, rig.ByLimit{"jobs": 1}, other.Taken(rig.Acme))
}

func TestFailOpenAndShadowWorkOutlastsAnOutage(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.AsFailOpen(rig.JobsAtOnce(1)), rig.AsShadow(rig.JobsAtOnce(1))} {
		p := rig.NewGateway(t, limit).Start(quickRenewals)
		require.NoError(t, p.Do(t.Context(), rig.Acme, func(ctx context.Context) error {
			p.SetDown(true)
			rig.Eventually(t, "more than a lease of renewals has failed", func() bool {
				return len(p.Events.Of(rediscaps.OpExtend, rediscaps.OutcomeFailed))+len(p.Events.Of(rediscaps.OpExtend, rediscaps.OutcomeOK)) > 12
			})
			return ctx.Err()
		}))
	}
}

func TestASlotThatEndsInAnOutageIsFreeWhenRedisReturns(t *testing.T) {
	t.Parallel()
	p := rig.NewGateway(t, rig.JobsAtOnce(1)).Start()
	r := p.MustReserve(rig.Acme)
	p.SetDown(true)
	require.NoError(t, r.Commit(t.Context()))
	p.SetDown(false)
	p.MustCreate(rig.Acme, 1)
}

func TestWorkIsCancelledWhenItsSlotCannotBeRenewed(t *testing.T) {
	t.Parallel()
	p := rig.NewGateway(t, rig.JobsAtOnce(1)).Start(quickRenewals)
	reply := rig.SiteOf(p, func(_ http.ResponseWriter, r *http.Request) {
		p.SetDown(true)
		<-r.Context().Done()
		assert.Equal(t, rediscaps.ErrLeaseLost, context.Cause(r.Context()))
	}).Post()
	assert.Equal(t, http.StatusServiceUnavailable, reply.Status)
}

func quickRenewals(cfg *rediscaps.CountConfig) { cfg.Lease = 90 * time.Millisecond }
