package rediscaps_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestCommitAndCancelBothFreeASlotAtOnce(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{jobsAtOnce(3)}, func(t *testing.T, g *gateway) {
		p := g.start(withCounter(nil))
		one, two := p.mustReserve(acme), p.mustReserve(acme.N(2))
		refusal := p.mustRefuse(acme)
		assert.Equal(t, rediscaps.Counter{Key: shopKey("jobs", "acme"), Max: 3, Reserved: 3, Concurrent: true}, refusal.Counter)
		assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(refusal))
		assert.Equal(t, time.Second, refusal.RetryAfter)
		assert.Zero(t, p.mustRefuse(acme.N(4)).RetryAfter, "it can never fit")

		require.NoError(t, one.Commit(t.Context()))
		assert.EqualValues(t, 1, p.available(acme))
		require.NoError(t, two.Cancel(t.Context()))
		p.mustCreate(acme.N(3), 5)
		assert.Empty(t, p.events.of(rediscaps.OpRecount, rediscaps.OutcomeOK))
	})
}

func TestReleaseResetAndRefreshFreeNoSlot(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{jobsAtOnce(1)}, func(t *testing.T, g *gateway) {
		p := g.start(g.withPlans)
		r := p.mustReserve(acme)
		require.NoError(t, p.Release(t.Context(), acme))
		require.NoError(t, p.Reset(t.Context(), shopKey("jobs", "acme")))
		require.NoError(t, r.Report("jobs", 0))
		p.recountAcme()
		p.mustRefuse(acme)
	})
}

func TestADeadHoldersSlotIsBackAfterItsLease(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{jobsAtOnce(2)}, func(t *testing.T, g *gateway) {
		p := g.start()
		dead, alive := p.mustReserve(acme), p.mustReserve(acme)
		g.advance(gatewayLease - time.Minute)
		p.mustRefuse(acme)
		require.NoError(t, alive.Extend(t.Context()))
		g.advance(time.Minute)
		p.mustReserve(acme)
		p.mustRefuse(acme)

		require.ErrorIs(t, dead.Extend(t.Context()), rediscaps.ErrLeaseLost)
		require.NoError(t, dead.Commit(t.Context()))
		p.mustRefuse(acme) // A late end frees nobody else's slot.
	})
}

func TestLongWorkKeepsItsSlot(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{jobsAtOnce(1)}, func(t *testing.T, g *gateway) {
		p := g.start()
		require.NoError(t, p.Do(t.Context(), acme, func(ctx context.Context) error {
			for range 20 {
				g.advance(gatewayLease / 2)
				p.mustRefuse(acme)
			}
			return ctx.Err()
		}))
		p.mustCreate(acme, 1)
	})
}

func TestARenewalTakesALostSlotAgain(t *testing.T) {
	t.Parallel()
	g := newGateway(t, jobsAtOnce(3))
	p := g.start()
	r := p.mustReserve(acme.N(2))
	g.flush()
	require.NoError(t, r.Extend(t.Context()))
	assert.EqualValues(t, 1, p.available(acme))
	require.NoError(t, r.Commit(t.Context()))
	assert.EqualValues(t, 3, p.available(acme))
}

func quickRenewals(cfg *rediscaps.CountConfig) { cfg.Lease = 90 * time.Millisecond }

func TestWorkIsCancelledWhenItsLostSlotIsTaken(t *testing.T) {
	t.Parallel()
	g := newGateway(t, asFailOpen(jobsAtOnce(1))) // So a late renewal cannot be what cancels it.
	p, other := g.start(quickRenewals), g.start()
	renewal := p.holdBefore("extend")
	err := p.Do(t.Context(), acme, func(ctx context.Context) error {
		renewal.await()
		g.flush()
		other.mustReserve(acme)
		renewal.open()
		receive(t, ctx.Done())
		return context.Cause(ctx)
	})
	require.ErrorIs(t, err, rediscaps.ErrLeaseLost)
	assert.Equal(t, byLimit{"jobs": 1}, other.taken(acme))
}

func TestWorkIsCancelledWhenItsSlotCannotBeRenewed(t *testing.T) {
	t.Parallel()
	p := newGateway(t, jobsAtOnce(1)).start(quickRenewals)
	reply := siteOf(p, func(_ http.ResponseWriter, r *http.Request) {
		p.setDown(true)
		<-r.Context().Done()
		assert.Equal(t, rediscaps.ErrLeaseLost, context.Cause(r.Context()))
	}).post()
	assert.Equal(t, http.StatusServiceUnavailable, reply.status)
}

func TestFailOpenAndShadowWorkOutlastsAnOutage(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{asFailOpen(jobsAtOnce(1)), asShadow(jobsAtOnce(1))} {
		p := newGateway(t, limit).start(quickRenewals)
		require.NoError(t, p.Do(t.Context(), acme, func(ctx context.Context) error {
			p.setDown(true)
			eventually(t, "more than a lease of renewals has failed", func() bool {
				return len(p.events.of(rediscaps.OpExtend, rediscaps.OutcomeFailed))+len(p.events.of(rediscaps.OpExtend, rediscaps.OutcomeOK)) > 12
			})
			return ctx.Err()
		}))
	}
}

func TestASlotThatEndsInAnOutageIsFreeWhenRedisReturns(t *testing.T) {
	t.Parallel()
	p := newGateway(t, jobsAtOnce(1)).start()
	r := p.mustReserve(acme)
	p.setDown(true)
	require.NoError(t, r.Commit(t.Context()))
	p.setDown(false)
	p.mustCreate(acme, 1)
}
