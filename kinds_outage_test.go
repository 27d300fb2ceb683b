package rediscaps_test

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestUsageLimitsFailClosedUnlessTheyFailOpen(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{slidingHour(1), jobsAtOnce(1), tokenBudget(1)} {
		g := newGateway(t, limit)
		p, req := g.start(), acme.NFor(limit.Name, 1)
		p.setDown(true)
		require.ErrorIs(t, p.create(req), rediscaps.ErrUnavailable, limit.Name)
		require.ErrorIs(t, p.create(req.Wait(time.Hour)), rediscaps.ErrUnavailable)
		for _, lenient := range []rediscaps.Limit{asFailOpen(limit), asShadow(limit)} {
			p.mustSetLimits(lenient)
			p.mustCreate(req, 3)
			assert.Equal(t, rediscaps.Unlimited, p.available(acme))
		}
	}
}

func TestSpentFuncDecidesInAnOutageOnlyForFailOpen(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenBudget(100))
	g.setDate(time.Now()) // Without Redis the process's clock decides.
	g.setAnchor(time.Now().Add(-oneDay))
	p := g.start(g.withTable, g.withAnchor)
	p.setDown(true)
	require.ErrorIs(t, p.create(acmeTokens(1)), rediscaps.ErrUnavailable)

	p.mustSetLimits(asFailOpen(tokenBudget(100)))
	p.mustCreate(acmeTokens(60), 1)
	running := p.mustReserve(acmeTokens(30))
	refusal := p.mustRefuse(acmeTokens(11))
	assert.Equal(t, [2]int64{60, 30}, [2]int64{refusal.Counter.Used, refusal.Counter.Reserved})
	assert.Equal(t, http.StatusPaymentRequired, rediscaps.StatusCode(refusal))
	g.table.Insert(acmeTokens(5))
	p.mustReport(running, 5)

	p.setDown(false)
	p.deliverPending()
	g.setDate(time.Now())
	p.recountAcme()
	p.recountAcme()
	assert.Equal(t, byLimit{"budget": 65}, p.taken(acme))
}

func TestWhatIsUsedInAnOutageIsChargedWhenRedisReturns(t *testing.T) {
	t.Parallel()
	g := newGateway(t, asFailOpen(inTokens(hourly(100))), asFailOpen(inTokens(slidingHour(100))), asFailOpen(tokenBudget(100)))
	p := g.start()
	lower, higher := p.mustReserve(acmeTokens(50)), p.mustReserve(acmeTokens(1))
	p.setDown(true)
	p.mustReport(lower, 1)
	p.mustReport(higher, 2)
	p.mustUseTokens(9, 4)
	require.NoError(t, p.Spend(t.Context(), acmeTokens(8)))
	p.setDown(false)
	assert.Equal(t, byLimit{"hourly": 7, "sliding": 7, "budget": 15}, p.taken(acme), "a skipped window is charged only reports")
}

func TestEveryCallCountsOnceWhenEverySeventhReplyIsLost(t *testing.T) {
	t.Parallel()
	for name, afterLoss := range map[string]func(send func() error) error{
		"the client sends it again":  func(send func() error) error { return send() },
		"the limiter sends it again": func(func() error) error { return io.ErrUnexpectedEOF },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := newGateway(t, append(tokenLimits(1e6), jobsAtOnce(1000))...)
			p := g.start()
			var trips atomic.Int64
			p.client.AddHook(aroundTrips(func(cmds []redis.Cmder, send func() error) error {
				if err := send(); err != nil || cmds[0].Name() != "eval" && cmds[0].Name() != "evalsha" || trips.Add(1)%7 != 0 {
					return err
				}
				err := afterLoss(send)
				for i := 0; err != nil && i < len(cmds); i++ {
					cmds[i].SetErr(err)
				}
				return err
			}))
			together(8, func(caller int) error {
				for range 25 {
					assert.Eventually(t, func() bool { return p.useTokens(int64(caller/2*5), 7) == nil }, patience, time.Millisecond)
				}
				return nil
			})
			p.deliverPending()
			assert.Equal(t, byLimit{"hourly": 1400, "sliding": 1400, "budget": 1400, "jobs": 0}, g.start().taken(acme))
		})
	}
}

func TestAStepThatIsDeliveredAgainAfterTheEndChangesNothing(t *testing.T) {
	t.Parallel()
	g := newGateway(t, append(tokenLimits(1000), jobsAtOnce(9))...)
	p := g.start()
	var (
		sent []func()
		used int64
	)
	for _, report := range []int64{10, 3, 25} {
		p.mustUseTokens(10, report)
		used += report
		sent = append(sent, p.last("reserve"), p.last("apply"))
		for _, again := range sent {
			again()
		}
		assert.Equal(t, byLimit{"hourly": used, "sliding": used, "budget": used, "jobs": 0}, p.taken(acme))
	}
	require.NoError(t, p.Spend(t.Context(), acmeTokens(2).NFor("jobs", 0)))
	p.last("reserve")()
	assert.Equal(t, byLimit{"hourly": 40, "sliding": 40, "budget": 40, "jobs": 0}, p.taken(acme))
}

func TestAChargeThatArrivesAfterItsCallFailedIsNotCounted(t *testing.T) {
	t.Parallel()
	g := newGateway(t, tokenLimits(100)...)
	p := g.start()
	p.mustUseTokens(1, 1)
	for range 10 { // The limiter tries again a few times.
		p.once("reserve", func(func() error) error { return io.ErrUnexpectedEOF })
	}
	require.ErrorIs(t, p.Spend(t.Context(), acmeTokens(50)), rediscaps.ErrUnavailable)
	p.disarm()
	late := p.last("reserve")
	p.deliverPending()
	late()
	assert.Equal(t, tokensTaken(1), g.start().taken(acme))
}

func TestEveryKindKeepsItsUsageAcrossASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := startSentinel(t)
	var err error
	p := &process{shop: shopOn(&server{t: t}, fiveKinds(9)...)}
	p.CountLimiter, err = rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: p.shop.limits, Counter: p.shop.count, Lease: gatewayLease, Timeout: patience,
	})
	require.NoError(t, err)
	p.mustCreate(acmeTokens(2), 1)
	r := p.mustReserve(acmeTokens(1))

	require.NoError(t, d.Primary.Do("SET", "last", 1).Err())
	eventually(t, "the replica has it all", func() bool { return d.Replica.Do("GET", "last").Err() == nil })
	d.Primary.Stop()
	eventually(t, "the replica takes over", func() bool { return client.Set(context.Background(), "last", 2, 0).Err() == nil })
	p.shop.table.Insert(acmeTokens(4))
	p.mustReport(r, 4)
	assert.Equal(t, byLimit{"hourly": 6, "sliding": 6, "budget": 6, "projects": 2, "jobs": 0}, p.taken(acme))
}
