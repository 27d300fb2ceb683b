package quota_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// This file has what the limits cost: round trips, queries and Redis's memory.

func TestTheRoundTripsOfEachKind(t *testing.T) {
	t.Parallel()
	windows := rig.TokenLimits(1000)[:2]
	spend := func(p *rig.Process) error { return p.Spend(t.Context(), rig.AcmeTokens(5)) }
	report := func(used int64) func(*rig.Process) error {
		return func(p *rig.Process) error { return p.UseTokens(5, used) }
	}
	for name, c := range map[string]struct {
		limits []rediscaps.Limit
		call   func(*rig.Process) error
		trips  int
	}{
		"Spend":                    {rig.TokenLimits(1000), spend, 1},
		"Spend with a Global":      {append(rig.TokenLimits(1000)[:2], rig.AsGlobal(rig.TokenBudget(1000))), spend, 2},
		"windows":                  {windows, func(p *rig.Process) error { return p.Create(rig.AcmeTokens(5)) }, 1},
		"windows, a good estimate": {windows, report(5), 1},
		"windows, a correction":    {windows, report(3), 2},
		"a budget and windows":     {rig.TokenLimits(1000), report(3), 2},
		"a concurrent limit":       {[]rediscaps.Limit{rig.JobsAtOnce(1)}, func(p *rig.Process) error { return p.Create(rig.Acme) }, 2},
	} {
		p := rig.NewGateway(t, c.limits...).Start()
		require.NoError(t, c.call(p))
		assert.Len(t, p.During(func() { require.NoError(t, c.call(p)) }), c.trips, name)
	}
}

func TestEveryKindTakesConstantMemoryAndHasATTL(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.FiveKinds(1e9)...)
	for round := range 120 {
		p := g.Start() // Each process is a new sender, as after a restart.
		p.MustUseTokens(100, int64(round))
		require.NoError(t, p.Client.Close())
		g.Advance(slidingBucket)
	}
	counters := g.Hashes()
	require.Len(t, counters, 5)
	for key, fields := range counters {
		senders, size := 0, 0
		for field, value := range fields {
			if size += len(field) + len(value); strings.HasPrefix(field, "s:") {
				senders++
			}
		}
		assert.LessOrEqual(t, senders, int(2*rig.GatewayLease/slidingBucket)+1, key)
		assert.Less(t, size, 1500, key)
		assert.Positive(t, g.Admin.PTTL(t.Context(), key).Val(), key)
	}
	assert.Zero(t, rig.ReservationsIn(g.Shop))
	g.Advance(60 * rig.OneDay)
	assert.Empty(t, g.Keys())
}

func TestAReportToALostCounterMakesAKeyWithATTL(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.FiveKinds(100)...)
	p := g.Start()
	lower, higher := p.MustReserve(rig.AcmeTokens(5).N(0)), p.MustReserve(rig.AcmeTokens(5).N(0))
	g.Flush()
	p.MustReport(lower, 0)
	assert.Empty(t, g.Keys())
	p.MustReport(higher, 8)
	assert.Len(t, g.Keys(), 3)
	g.Advance(60 * rig.OneDay)
	assert.Empty(t, g.Keys())
}

func TestACounterInUseIsRecountedBeforeAnyCallerMustWait(t *testing.T) {
	t.Parallel()
	for _, limit := range rig.FiveKinds(1000) {
		rig.EachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
			var queries atomic.Int64
			slow, req := rig.NewGate(t), rig.Acme.NFor(limit.Name, 1)
			p := g.Start(func(cfg *rediscaps.CountConfig) {
				cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
					if queries.Add(1) == 2 {
						slow.Pass()
					}
					return 1000, nil
				}
			})
			p.MustCreate(req, 1)
			g.Advance(rig.GatewayRefresh / 2)
			p.MustCreate(req, 1)
			g.Advance(rig.GatewayRefresh/2 - 10*time.Minute)
			assert.EqualValues(t, 1, queries.Load())

			p.MustCreate(req, 1)
			slow.Await()
			p.MustCreate(req, 3)
			slow.Open()
			rig.Eventually(t, "it is stored", func() bool { return len(p.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeOK)) == 2 })
			g.Advance(20 * time.Minute)
			p.MustCreate(req, 1)
			g.Advance(5 * rig.GatewayRefresh)
			assert.EqualValues(t, 2, queries.Load(), "an idle counter causes no query")
		})
	}
}

func TestRefreshPassesOverFiftyThousandOpenReservations(t *testing.T) {
	t.Parallel()
	if rig.RedisBinary() == "" || testing.Short() {
		t.Skip("it is slow, and miniredis is too slow for it")
	}
	for _, limit := range []rediscaps.Limit{rig.Projects(1e6), rig.JobsAtOnce(1e6), rig.TokenBudget(1e6)} {
		g := rig.NewGateway(t, limit)
		p := g.Start(g.WithPlans)
		p.MustReserve(rig.Acme.NFor(limit.Name, 1))

		// Real ones would take seconds to make, so copy the first.
		const copyReservation = `local found = redis.call('HSCAN', KEYS[1], 0, 'MATCH', 'r:*')[2]
			for i = 2, 50000 do redis.call('HSET', KEYS[1], found[1] .. i, found[2]) end
			return redis.call('HSET', KEYS[1], 'bound', '50000')`
		require.NoError(t, g.Admin.Eval(t.Context(), copyReservation, g.Keys()).Err())
		g.Advance(rig.GatewayRecheck)

		calls := slices.Concat(p.During(p.RecountAcme)...)
		t.Logf("%s: %v", limit.Name, calls)
		assert.LessOrEqual(t, len(calls), 8, limit.Name)
		assert.Equal(t, rig.ByLimit{limit.Name: 50_000}, p.Taken(rig.Acme))
		g.Advance(rig.GatewayLease)
		assert.Equal(t, rig.ByLimit{limit.Name: 0}, p.Taken(rig.Acme), "a read sweeps them all")
	}
}

func TestASlowBackgroundRecountLetsNoCountBeUsedPastRefreshEvery(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, []rediscaps.Limit{rig.Projects(10)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustCreate(rig.Acme, 1)
		g.Advance(rig.GatewayRefresh - 30*time.Second)
		g.Table.Insert(rig.Acme.N(9)) // It goes around the limiter.
		slow := g.HoldCount()
		p.MustCreate(rig.Acme, 1)
		slow.Await()
		g.Advance(30 * time.Second)

		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, p.Do(ctx, rig.Acme, g.Table.Create(rig.Acme)), context.DeadlineExceeded)
		slow.Open()
		p.MustRefuse(rig.Acme)
	})
}
