package rediscaps_test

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
)

// This file has what the limits cost: round trips, queries and Redis's memory.

func TestTheRoundTripsOfEachKind(t *testing.T) {
	t.Parallel()
	windows := tokenLimits(1000)[:2]
	spend := func(p *process) error { return p.Spend(t.Context(), acmeTokens(5)) }
	report := func(used int64) func(*process) error { return func(p *process) error { return p.useTokens(5, used) } }
	for name, c := range map[string]struct {
		limits []rediscaps.Limit
		call   func(*process) error
		trips  int
	}{
		"Spend":                    {tokenLimits(1000), spend, 1},
		"Spend with a Global":      {append(tokenLimits(1000)[:2], asGlobal(tokenBudget(1000))), spend, 2},
		"windows":                  {windows, func(p *process) error { return p.create(acmeTokens(5)) }, 1},
		"windows, a good estimate": {windows, report(5), 1},
		"windows, a correction":    {windows, report(3), 2},
		"a budget and windows":     {tokenLimits(1000), report(3), 2},
		"a concurrent limit":       {[]rediscaps.Limit{jobsAtOnce(1)}, func(p *process) error { return p.create(acme) }, 2},
	} {
		p := newGateway(t, c.limits...).start()
		require.NoError(t, c.call(p))
		assert.Len(t, p.during(func() { require.NoError(t, c.call(p)) }), c.trips, name)
	}
}

func TestEveryKindTakesConstantMemoryAndHasATTL(t *testing.T) {
	t.Parallel()
	g := newGateway(t, fiveKinds(1e9)...)
	for round := range 120 {
		p := g.start() // Each process is a new sender, as after a restart.
		p.mustUseTokens(100, int64(round))
		require.NoError(t, p.client.Close())
		g.advance(slidingBucket)
	}
	counters := g.hashes()
	require.Len(t, counters, 5)
	for key, fields := range counters {
		senders, size := 0, 0
		for field, value := range fields {
			if size += len(field) + len(value); strings.HasPrefix(field, "s:") {
				senders++
			}
		}
		assert.LessOrEqual(t, senders, int(2*gatewayLease/slidingBucket)+1, key)
		assert.Less(t, size, 1500, key)
		assert.Positive(t, g.admin.PTTL(t.Context(), key).Val(), key)
	}
	assert.Zero(t, reservationsIn(g.shop))
	g.advance(60 * oneDay)
	assert.Empty(t, g.keys())
}

func TestAReportToALostCounterMakesAKeyWithATTL(t *testing.T) {
	t.Parallel()
	g := newGateway(t, fiveKinds(100)...)
	p := g.start()
	lower, higher := p.mustReserve(acmeTokens(5).N(0)), p.mustReserve(acmeTokens(5).N(0))
	g.flush()
	p.mustReport(lower, 0)
	assert.Empty(t, g.keys())
	p.mustReport(higher, 8)
	assert.Len(t, g.keys(), 3)
	g.advance(60 * oneDay)
	assert.Empty(t, g.keys())
}

func TestACounterInUseIsRecountedBeforeAnyCallerMustWait(t *testing.T) {
	t.Parallel()
	for _, limit := range fiveKinds(1000) {
		eachStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
			var queries atomic.Int64
			slow, req := newGate(t), acme.NFor(limit.Name, 1)
			p := g.start(func(cfg *rediscaps.CountConfig) {
				cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) {
					if queries.Add(1) == 2 {
						slow.pass()
					}
					return 1000, nil
				}
			})
			p.mustCreate(req, 1)
			g.advance(gatewayRefresh / 2)
			p.mustCreate(req, 1)
			g.advance(gatewayRefresh/2 - 10*time.Minute)
			assert.EqualValues(t, 1, queries.Load())

			p.mustCreate(req, 1)
			slow.await()
			p.mustCreate(req, 3)
			slow.open()
			eventually(t, "it is stored", func() bool { return len(p.events.of(rediscaps.OpRecount, rediscaps.OutcomeOK)) == 2 })
			g.advance(20 * time.Minute)
			p.mustCreate(req, 1)
			g.advance(5 * gatewayRefresh)
			assert.EqualValues(t, 2, queries.Load(), "an idle counter causes no query")
		})
	}
}

func TestRefreshPassesOverFiftyThousandOpenReservations(t *testing.T) {
	t.Parallel()
	if redisBinary() == "" {
		t.Skip("miniredis is too slow for it")
	}
	for _, limit := range []rediscaps.Limit{projects(1e6), jobsAtOnce(1e6), tokenBudget(1e6)} {
		g := newGateway(t, limit)
		p := g.start(g.withPlans)
		p.mustReserve(acme.NFor(limit.Name, 1))

		// Real ones would take seconds to make, so copy the first.
		const copyReservation = `local found = redis.call('HSCAN', KEYS[1], 0, 'MATCH', 'r:*')[2]
			for i = 2, 50000 do redis.call('HSET', KEYS[1], found[1] .. i, found[2]) end
			return redis.call('HSET', KEYS[1], 'bound', '50000')`
		require.NoError(t, g.admin.Eval(t.Context(), copyReservation, g.keys()).Err())
		g.advance(gatewayRecheck)

		calls := slices.Concat(p.during(p.recountAcme)...)
		t.Logf("%s: %v", limit.Name, calls)
		assert.LessOrEqual(t, len(calls), 8, limit.Name)
		assert.Equal(t, byLimit{limit.Name: 50_000}, p.taken(acme))
		g.advance(gatewayLease)
		assert.Equal(t, byLimit{limit.Name: 0}, p.taken(acme), "a read sweeps them all")
	}
}

func TestASlowBackgroundRecountLetsNoCountBeUsedPastRefreshEvery(t *testing.T) {
	t.Parallel()
	eachStore(t, []rediscaps.Limit{projects(10)}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustCreate(acme, 1)
		g.advance(gatewayRefresh - 30*time.Second)
		g.table.Insert(acme.N(9)) // It goes around the limiter.
		slow := g.holdCount()
		p.mustCreate(acme, 1)
		slow.await()
		g.advance(30 * time.Second)

		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, p.Do(ctx, acme, g.table.Create(acme)), context.DeadlineExceeded)
		slow.open()
		p.mustRefuse(acme)
	})
}
