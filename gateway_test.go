package rediscaps_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/script"
)

// This file has the rig for limits on usage: a shop with a calendar.

// A gateway's settings are long, so that the real time of a test does not matter.
const (
	gatewayLease   = 10 * time.Minute
	gatewayRefresh = 6 * time.Hour
	gatewayRecheck = 5 * time.Minute

	oneDay = 24 * time.Hour
)

// A gateway's clock starts at midJanuary.
var (
	midJanuary = utcTime("2031-01-15 12:00")
	february   = utcTime("2031-02-01 00:00")
)

func utcTime(text string) time.Time {
	at, err := time.Parse("2006-01-02 15:04", text)
	if err != nil {
		panic(err)
	}
	return at
}

func slidingHour(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "sliding", Max: limit, Window: time.Hour, Sliding: true}
}

func jobsAtOnce(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "jobs", Max: limit, Concurrent: true}
}

func tokenBudget(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "budget", Max: limit, Period: rediscaps.Month, Unit: "tokens"}
}

func inTokens(limit rediscaps.Limit) rediscaps.Limit {
	limit.Unit = "tokens"
	return limit
}

// tokenLimits are the kinds that are spent for good.
func tokenLimits(limit int64) []rediscaps.Limit {
	return []rediscaps.Limit{inTokens(hourly(limit)), inTokens(slidingHour(limit)), tokenBudget(limit)}
}

// tokensTaken is what taken returns if each of tokenLimits has n.
func tokensTaken(n int64) byLimit { return byLimit{"hourly": n, "sliding": n, "budget": n} }

// fiveKinds has one limit of each kind.
func fiveKinds(limit int64) []rediscaps.Limit {
	return append(tokenLimits(limit), projects(limit), jobsAtOnce(limit))
}

func acmeTokens(n int64) rediscaps.Request { return acme.NFor("tokens", n) }

// gateway is a shop whose store shows the date that the test sets.
type gateway struct {
	*shop
	local bool // its processes have no Redis, and share nothing

	calendar sync.Mutex
	date     time.Time
	anchor   time.Time
}

func newGateway(t testing.TB, limits ...rediscaps.Limit) *gateway {
	g := &gateway{shop: newShop(t, limits...)}
	g.admin.AddHook(aroundTrips(g.showDate))
	g.table.SetClock(g.now)
	g.setDate(midJanuary)
	return g
}

// eachStore runs test on Redis, and on a local limiter under synctest.
func eachStore(t *testing.T, limits []rediscaps.Limit, test func(*testing.T, *gateway)) {
	t.Helper()
	t.Run("redis", func(t *testing.T) { test(t, newGateway(t, limits...)) })
	t.Run("local", func(t *testing.T) { onLocalStore(t, limits, test) })
}

func onLocalStore(t *testing.T, limits []rediscaps.Limit, test func(*testing.T, *gateway)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(midJanuary))
		test(t, &gateway{shop: shopOn(&server{t: t}, limits...), local: true})
	})
}

func (g *gateway) start(options ...func(*rediscaps.CountConfig)) *process {
	g.t.Helper()
	options = slices.Insert(options, 0, func(cfg *rediscaps.CountConfig) {
		cfg.Lease, cfg.RefreshEvery, cfg.RecheckAfter = gatewayLease, gatewayRefresh, gatewayRecheck
		cfg.CallbackTimeout = time.Minute
	})
	if !g.local {
		p := g.shop.start(options...)
		p.client.AddHook(aroundTrips(g.showDate))
		return p
	}
	p := &process{shop: g.shop, events: new(events)}
	cfg := rediscaps.CountConfig{Limits: g.limits, Counter: g.count, Observer: p.events.observe}
	for _, option := range options {
		option(&cfg)
	}
	var err error
	p.CountLimiter, err = rediscaps.NewLocalCountLimiter(cfg)
	require.NoError(g.t, err)
	return p
}

// withTable makes the table the budgets' source of truth.
func (g *gateway) withTable(cfg *rediscaps.CountConfig) { cfg.SpentFunc = g.table.Spent }

// withAnchor gives a process the anchor of setAnchor.
func (g *gateway) withAnchor(cfg *rediscaps.CountConfig) {
	cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) {
		g.calendar.Lock()
		defer g.calendar.Unlock()
		return g.anchor, nil
	}
}

func (g *gateway) setAnchor(anchor time.Time) {
	g.calendar.Lock()
	defer g.calendar.Unlock()
	g.anchor = anchor
}

func (g *gateway) now() time.Time {
	if g.local {
		return time.Now().UTC()
	}
	g.calendar.Lock()
	defer g.calendar.Unlock()
	return g.date
}

func (g *gateway) setDate(date time.Time) {
	g.calendar.Lock()
	defer g.calendar.Unlock()
	if g.date = date; g.mini != nil {
		g.mini.SetTime(date)
	}
}

// advance moves the date as well as the TTLs.
func (g *gateway) advance(d time.Duration) {
	if g.local {
		time.Sleep(d)
		return
	}
	g.shop.advance(d)
	g.setDate(g.now().Add(d))
}

func (g *gateway) advanceTo(date time.Time) { g.advance(date.Sub(g.now())) }

var scriptsBySHA = sync.OnceValue(func() map[string]string {
	sources := make(map[string]string)
	for sha, name := range rediscaps.ScriptNames {
		sources[sha] = script.Source(os.DirFS("."), name)
	}
	return sources
})

// showDate puts the date in place of TIME in the scripts that go to a real
// server, whose clock cannot be set.
func (g *gateway) showDate(cmds []redis.Cmder, send func() error) error {
	if g.mini != nil {
		return send()
	}
	now := g.now()
	date := fmt.Sprintf("{ %d, %d }", now.Unix(), now.Nanosecond()/1000)
	for _, cmd := range cmds {
		if !strings.HasPrefix(cmd.Name(), "eval") {
			continue
		}
		args := cmd.Args()
		name, program := args[0], args[1]
		source := fmt.Sprint(program)
		if cmd.Name() == "evalsha" {
			source = scriptsBySHA()[source]
		}
		args[0], args[1] = "eval", strings.ReplaceAll(source, "redis.call('TIME')", date)
		defer func() { args[0], args[1] = name, program }()
	}
	return send()
}

// aroundTrips is a [redis.Hook] that wraps each round trip.
type aroundTrips func(cmds []redis.Cmder, send func() error) error

func (aroundTrips) DialHook(next redis.DialHook) redis.DialHook { return next }

func (around aroundTrips) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return around([]redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (around aroundTrips) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return around(cmds, func() error { return next(ctx, cmds) })
	}
}

// useTokens runs work that reports what it used, and writes nothing to the table.
func (p *process) useTokens(estimate, used int64) error {
	return p.Do(context.Background(), acmeTokens(estimate), func(ctx context.Context) error { return p.Report(ctx, "tokens", used) })
}

func (p *process) mustUseTokens(estimate, used int64) {
	p.shop.t.Helper()
	require.NoError(p.shop.t, p.useTokens(estimate, used))
}

// mustReport reports and commits.
func (p *process) mustReport(r *rediscaps.Reservation, used int64) {
	p.shop.t.Helper()
	require.NoError(p.shop.t, r.Report("tokens", used))
	require.NoError(p.shop.t, r.Commit(context.Background()))
}

func (p *process) budget() rediscaps.Counter {
	p.shop.t.Helper()
	return p.counter(acme, "budget")
}

func (p *process) recountAcme() {
	p.shop.t.Helper()
	require.NoError(p.shop.t, p.Refresh(context.Background(), acme))
}

// deliverPending returns once Redis has had all that p has yet to tell it.
func (p *process) deliverPending() {
	p.shop.t.Helper()
	eventually(p.shop.t, "the pending writes arrive", func() bool { return p.Drain(context.Background()) == nil })
}

// assertNearly allows for the time that passes by itself on a real server.
func assertNearly(t testing.TB, want, got time.Duration) {
	t.Helper()
	assert.InDelta(t, want.Seconds()-30, got.Seconds(), 30)
}
