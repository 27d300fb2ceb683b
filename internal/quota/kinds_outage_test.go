package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestUsageLimitsFailClosedUnlessTheyFailOpen(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.SlidingHour(1), rig.JobsAtOnce(1), rig.TokenBudget(1)} {
		g := rig.NewGateway(t, limit)
		p, req := g.Start(), rig.Acme.NFor(limit.Name, 1)
		p.SetDown(true)
		require.ErrorIs(t, p.Create(req), rediscaps.ErrUnavailable, limit.Name)
		require.ErrorIs(t, p.Create(req.Wait(time.Hour)), rediscaps.ErrUnavailable)
		for _, lenient := range []rediscaps.Limit{rig.AsFailOpen(limit), rig.AsShadow(limit)} {
			p.MustSetLimits(lenient)
			p.MustCreate(req, 3)
			assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(rig.Acme))
		}
	}
}

func TestSpentFuncDecidesInAnOutageOnlyForFailOpen(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenBudget(100))
	g.SetDate(time.Now()) // Without Redis the process's clock decides.
	g.SetAnchor(time.Now().Add(-rig.OneDay))
	p := g.Start(g.WithTable, g.WithAnchor)
	p.SetDown(true)
	require.ErrorIs(t, p.Create(rig.AcmeTokens(1)), rediscaps.ErrUnavailable)

	p.MustSetLimits(rig.AsFailOpen(rig.TokenBudget(100)))
	p.MustCreate(rig.AcmeTokens(60), 1)
	running := p.MustReserve(rig.AcmeTokens(30))
	refusal := p.MustRefuse(rig.AcmeTokens(11))
	assert.Equal(t, [2]int64{60, 30}, [2]int64{refusal.Counter.Used, refusal.Counter.Reserved})
	assert.Equal(t, http.StatusPaymentRequired, rediscaps.StatusCode(refusal))
	g.Table.Insert(rig.AcmeTokens(5))
	p.MustReport(running, 5)

	p.SetDown(false)
	p.DeliverPending()
	g.SetDate(time.Now())
	p.RecountAcme()
	p.RecountAcme()
	assert.Equal(t, rig.ByLimit{"budget": 65}, p.Taken(rig.Acme))
}

func TestWhatIsUsedInAnOutageIsChargedWhenRedisReturns(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.AsFailOpen(rig.InTokens(rig.Hourly(100))), rig.AsFailOpen(rig.InTokens(rig.SlidingHour(100))), rig.AsFailOpen(rig.TokenBudget(100)))
	p := g.Start()
	lower, higher := p.MustReserve(rig.AcmeTokens(50)), p.MustReserve(rig.AcmeTokens(1))
	p.SetDown(true)
	p.MustReport(lower, 1)
	p.MustReport(higher, 2)
	p.MustUseTokens(9, 4)
	require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(8)))
	p.SetDown(false)
	assert.Equal(t, rig.ByLimit{"hourly": 7, "sliding": 7, "budget": 15}, p.Taken(rig.Acme), "a skipped window is charged only reports")
}

func TestEveryCallCountsOnceWhenEverySeventhReplyIsLost(t *testing.T) {
	t.Parallel()
	for name, afterLoss := range map[string]func(send func() error) error{
		"the client sends it again":  func(send func() error) error { return send() },
		"the limiter sends it again": func(func() error) error { return io.ErrUnexpectedEOF },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := rig.NewGateway(t, append(rig.TokenLimits(1e6), rig.JobsAtOnce(1000))...)
			p := g.Start()
			var trips atomic.Int64
			p.Client.AddHook(rig.AroundTrips(func(cmds []redis.Cmder, send func() error) error {
				if err := send(); err != nil || cmds[0].Name() != "eval" && cmds[0].Name() != "evalsha" || trips.Add(1)%7 != 0 {
					return err
				}
				err := afterLoss(send)
				for i := 0; err != nil && i < len(cmds); i++ {
					cmds[i].SetErr(err)
				}
				return err
			}))
			rig.Together(8, func(caller int) error {
				for range 25 {
					assert.Eventually(t, func() bool { return p.UseTokens(int64(caller/2*5), 7) == nil }, rig.Patience, time.Millisecond)
				}
				return nil
			})
			p.DeliverPending()
			assert.Equal(t, rig.ByLimit{"hourly": 1400, "sliding": 1400, "budget": 1400, "jobs": 0}, g.Start().Taken(rig.Acme))
		})
	}
}

func TestAStepThatIsDeliveredAgainAfterTheEndChangesNothing(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, append(rig.TokenLimits(1000), rig.JobsAtOnce(9))...)
	p := g.Start()
	var (
		sent []func()
		used int64
	)
	for _, report := range []int64{10, 3, 25} {
		p.MustUseTokens(10, report)
		used += report
		sent = append(sent, p.Last("reserve"), p.Last("apply"))
		for _, again := range sent {
			again()
		}
		assert.Equal(t, rig.ByLimit{"hourly": used, "sliding": used, "budget": used, "jobs": 0}, p.Taken(rig.Acme))
	}
	require.NoError(t, p.Spend(t.Context(), rig.AcmeTokens(2).NFor("jobs", 0)))
	p.Last("reserve")()
	assert.Equal(t, rig.ByLimit{"hourly": 40, "sliding": 40, "budget": 40, "jobs": 0}, p.Taken(rig.Acme))
}

func TestAChargeThatArrivesAfterItsCallFailedIsNotCounted(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.TokenLimits(100)...)
	p := g.Start()
	p.MustUseTokens(1, 1)
	for range 10 { // The limiter tries again a few times.
		p.Once("reserve", func(func() error) error { return io.ErrUnexpectedEOF })
	}
	require.ErrorIs(t, p.Spend(t.Context(), rig.AcmeTokens(50)), rediscaps.ErrUnavailable)
	p.Disarm()
	late := p.Last("reserve")
	p.DeliverPending()
	late()
	assert.Equal(t, rig.TokensTaken(1), g.Start().Taken(rig.Acme))
}

func TestEveryKindKeepsItsUsageAcrossASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := rig.StartSentinel(t)
	rig.MonthWithTimeLeft()
	var err error
	p := &rig.Process{Shop: rig.ShopOn(&rig.Server{T: t}, rig.FiveKinds(9)...)}
	p.CountLimiter, err = rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: p.Shop.Limits, Counter: p.Shop.Count, Lease: rig.GatewayLease, Timeout: rig.Patience,
	})
	require.NoError(t, err)
	p.MustCreate(rig.AcmeTokens(2), 1)
	r := p.MustReserve(rig.AcmeTokens(1))

	require.NoError(t, d.Primary.Do("SET", "last", 1).Err())
	rig.Eventually(t, "the replica has it all", func() bool { return d.Replica.Do("GET", "last").Err() == nil })
	d.Primary.Stop()
	rig.Eventually(t, "the replica takes over", func() bool { return client.Set(context.Background(), "last", 2, 0).Err() == nil })
	p.Shop.Table.Insert(rig.AcmeTokens(4))
	p.MustReport(r, 4)
	assert.Equal(t, rig.ByLimit{"hourly": 6, "sliding": 6, "budget": 6, "projects": 2, "jobs": 0}, p.Taken(rig.Acme))
}
