package rig

import (
	"context"
	"fmt"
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
)

// A gateway's settings are long, so that the real time of a test does not matter.
const (
	GatewayLease   = 10 * time.Minute
	GatewayRefresh = 6 * time.Hour
	GatewayRecheck = 5 * time.Minute

	OneDay = 24 * time.Hour
)

// A gateway's clock starts at MidJanuary.
var (
	MidJanuary = UTCTime("2031-01-15 12:00")
	February   = UTCTime("2031-02-01 00:00")
)

func UTCTime(text string) time.Time {
	at, err := time.Parse("2006-01-02 15:04", text)
	if err != nil {
		panic(err)
	}
	return at
}

func SlidingHour(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "sliding", Max: limit, Window: time.Hour, Sliding: true}
}

func JobsAtOnce(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "jobs", Max: limit, Concurrent: true}
}

func TokenBudget(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "budget", Max: limit, Period: rediscaps.Month, Unit: "tokens"}
}

func InTokens(limit rediscaps.Limit) rediscaps.Limit {
	limit.Unit = "tokens"
	return limit
}

// TokenLimits are the kinds that are spent for good.
func TokenLimits(limit int64) []rediscaps.Limit {
	return []rediscaps.Limit{InTokens(Hourly(limit)), InTokens(SlidingHour(limit)), TokenBudget(limit)}
}

// TokensTaken is what Taken returns if each of TokenLimits has n.
func TokensTaken(n int64) ByLimit { return ByLimit{"hourly": n, "sliding": n, "budget": n} }

// FiveKinds has one limit of each kind.
func FiveKinds(limit int64) []rediscaps.Limit {
	return append(TokenLimits(limit), Projects(limit), JobsAtOnce(limit))
}

func AcmeTokens(n int64) rediscaps.Request { return Acme.NFor("tokens", n) }

// Gateway is a shop whose store shows the date that the test sets.
type Gateway struct {
	*Shop
	Local bool // its processes have no Redis, and share nothing

	calendar sync.Mutex
	date     time.Time
	anchor   time.Time
}

func NewGateway(t testing.TB, limits ...rediscaps.Limit) *Gateway {
	g := &Gateway{Shop: NewShop(t, limits...)}
	g.Admin.AddHook(AroundTrips(g.showDate))
	g.Table.SetClock(g.Now)
	g.SetDate(MidJanuary)
	return g
}

// EachStore runs test on Redis, and on a local limiter under synctest.
func EachStore(t *testing.T, limits []rediscaps.Limit, test func(*testing.T, *Gateway)) {
	t.Helper()
	t.Run("redis", func(t *testing.T) { test(t, NewGateway(t, limits...)) })
	t.Run("local", func(t *testing.T) { OnLocalStore(t, limits, test) })
}

func OnLocalStore(t *testing.T, limits []rediscaps.Limit, test func(*testing.T, *Gateway)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(MidJanuary))
		test(t, &Gateway{Shop: ShopOn(&Server{T: t}, limits...), Local: true})
	})
}

func (g *Gateway) Start(options ...func(*rediscaps.CountConfig)) *Process {
	g.T.Helper()
	options = slices.Insert(options, 0, func(cfg *rediscaps.CountConfig) {
		cfg.Lease, cfg.RefreshEvery, cfg.RecheckAfter = GatewayLease, GatewayRefresh, GatewayRecheck
		cfg.CallbackTimeout = time.Minute
	})
	if !g.Local {
		p := g.Shop.Start(options...)
		p.Client.AddHook(AroundTrips(g.showDate))
		return p
	}
	p := &Process{Shop: g.Shop, Events: new(Events)}
	cfg := rediscaps.CountConfig{Limits: g.Limits, Counter: g.Count, Observer: p.Events.Observe}
	for _, option := range options {
		option(&cfg)
	}
	var err error
	p.CountLimiter, err = rediscaps.NewLocalCountLimiter(cfg)
	require.NoError(g.T, err)
	return p
}

// WithTable makes the table the budgets' source of truth.
func (g *Gateway) WithTable(cfg *rediscaps.CountConfig) { cfg.SpentFunc = g.Table.Spent }

// WithAnchor gives a process the anchor of SetAnchor.
func (g *Gateway) WithAnchor(cfg *rediscaps.CountConfig) {
	cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) {
		g.calendar.Lock()
		defer g.calendar.Unlock()
		return g.anchor, nil
	}
}

func (g *Gateway) SetAnchor(anchor time.Time) {
	g.calendar.Lock()
	defer g.calendar.Unlock()
	g.anchor = anchor
}

func (g *Gateway) Now() time.Time {
	if g.Local {
		return time.Now().UTC()
	}
	g.calendar.Lock()
	defer g.calendar.Unlock()
	return g.date
}

func (g *Gateway) SetDate(date time.Time) {
	g.calendar.Lock()
	defer g.calendar.Unlock()
	if g.date = date; g.Mini != nil {
		g.Mini.SetTime(date)
	}
}

// Advance moves the date as well as the TTLs.
func (g *Gateway) Advance(d time.Duration) {
	if g.Local {
		time.Sleep(d)
		return
	}
	g.Shop.Advance(d)
	g.SetDate(g.Now().Add(d))
}

func (g *Gateway) AdvanceTo(date time.Time) { g.Advance(date.Sub(g.Now())) }

// showDate puts the date in place of TIME in the scripts that go to a real
// server, whose clock cannot be set.
func (g *Gateway) showDate(cmds []redis.Cmder, send func() error) error {
	if g.Mini != nil {
		return send()
	}
	now := g.Now()
	date := fmt.Sprintf("{ %d, %d }", now.Unix(), now.Nanosecond()/1000)
	for _, cmd := range cmds {
		if !strings.HasPrefix(cmd.Name(), "eval") {
			continue
		}
		args := cmd.Args()
		name, program := args[0], args[1]
		source := fmt.Sprint(program)
		if cmd.Name() == "evalsha" {
			source = scripts()[source].source
		}
		args[0], args[1] = "eval", strings.ReplaceAll(source, "redis.call('TIME')", date)
		defer func() { args[0], args[1] = name, program }()
	}
	return send()
}

// AroundTrips is a [redis.Hook] that wraps each round trip.
type AroundTrips func(cmds []redis.Cmder, send func() error) error

func (AroundTrips) DialHook(next redis.DialHook) redis.DialHook { return next }

func (around AroundTrips) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return around([]redis.Cmder{cmd}, func() error { return next(ctx, cmd) })
	}
}

func (around AroundTrips) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return around(cmds, func() error { return next(ctx, cmds) })
	}
}

// UseTokens runs work that reports what it used, and writes nothing to the table.
func (p *Process) UseTokens(estimate, used int64) error {
	return p.Do(context.Background(), AcmeTokens(estimate), func(ctx context.Context) error { return p.Report(ctx, "tokens", used) })
}

func (p *Process) MustUseTokens(estimate, used int64) {
	p.Shop.T.Helper()
	require.NoError(p.Shop.T, p.UseTokens(estimate, used))
}

// MustReport reports and commits.
func (p *Process) MustReport(r *rediscaps.Reservation, used int64) {
	p.Shop.T.Helper()
	require.NoError(p.Shop.T, r.Report("tokens", used))
	require.NoError(p.Shop.T, r.Commit(context.Background()))
}

func (p *Process) Budget() rediscaps.Counter {
	p.Shop.T.Helper()
	return p.CounterOf(Acme, "budget")
}

func (p *Process) RecountAcme() {
	p.Shop.T.Helper()
	require.NoError(p.Shop.T, p.Refresh(context.Background(), Acme))
}

// DeliverPending returns once Redis has had all that p has yet to tell it.
func (p *Process) DeliverPending() {
	p.Shop.T.Helper()
	Eventually(p.Shop.T, "the pending writes arrive", func() bool { return p.Drain(context.Background()) == nil })
}

// AssertNearly allows for the time that passes by itself on a real server.
func AssertNearly(t testing.TB, want, got time.Duration) {
	t.Helper()
	assert.InDelta(t, want.Seconds()-30, got.Seconds(), 30)
}
