package store_test

import (
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/memstore"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/internal/redisstore"
	"github.com/rediscaps/rediscaps/internal/store"
)

// The tests move time in whole ticks, which are so long that the real time that
// passes on a real server does not matter. A sliding limit's bucket is one tick.
const (
	tick    = time.Hour
	lease   = 4 * tick
	window  = 30 * tick
	refresh = 12 * tick
	period  = 48 * tick
)

var (
	kinds   = []*store.Kind{store.Cap, store.Window, store.Sliding, store.Concurrent, store.Budget}
	scripts = redisstore.LoadScripts(os.DirFS("../.."))
)

func onRealServer() bool { return os.Getenv(redisproc.EnvBinary) != "" }

// rig is a store with a clock. A real server's time of day cannot be moved, so with
// one, no rig's is, and no period ends.
type rig struct {
	store.Store
	t       *testing.T
	began   time.Time
	elapsed atomic.Int64
	moved   func(d time.Duration)
}

func (r *rig) wall() time.Time {
	if onRealServer() {
		return r.began
	}
	return r.began.Add(time.Duration(r.elapsed.Load()))
}

func (r *rig) advance(d time.Duration) {
	r.elapsed.Add(int64(d))
	r.moved(d)
}

func memoryRig(t *testing.T, began time.Time) *rig {
	r := &rig{t: t, began: began, moved: func(time.Duration) {}}
	r.Store = memstore.NewWithClock(r.wall, func() time.Duration { return time.Duration(r.elapsed.Load()) })
	return r
}

func redisRig(t *testing.T, began time.Time) *rig {
	r := &rig{t: t, began: began}
	var client *redis.Client
	if onRealServer() {
		server := redistest.New(t)
		client, r.moved = server.Client, server.Advance
	} else {
		mini := miniredis.RunT(t)
		mini.SetTime(began)
		client = redis.NewClient(&redis.Options{Addr: mini.Addr()})
		t.Cleanup(func() { _ = client.Close() })
		r.moved = func(d time.Duration) {
			mini.FastForward(d)
			mini.SetTime(r.wall())
		}
	}
	r.Store = redisstore.New(client, scripts, time.Minute)
	return r
}

// eachStore runs a test on every implementation.
func eachStore(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Parallel()
	for name, newRig := range map[string]func(*testing.T, time.Time) *rig{"memory": memoryRig, "redis": redisRig} {
		t.Run(name, func(t *testing.T) { test(t, newRig(t, time.Now())) })
	}
}

// counter returns a counter of the tenant acme, with no recount yet.
func (r *rig) counter(kind *store.Kind, limit int64, options ...func(*store.Rule)) store.Counter {
	rule := &store.Rule{
		Kind: kind, Max: limit, Observed: true, Window: window,
		Lease: lease, RefreshEvery: refresh, RecheckAfter: 2 * tick, Timeout: tick, Keep: 10_000 * tick,
	}
	if kind == store.Budget {
		rule.Window = period
	}
	for _, option := range options {
		option(rule)
	}
	rule.Static = !rule.Dynamic && !kind.Counted && !kind.Periodic
	r.Prepare(rule)
	return store.Counter{Rule: rule, Key: fmt.Sprintf("rc1:{shop:acme}:c:%s:%t:%t", kind.Name, rule.Dynamic, rule.Shadow)}
}

func dynamic(rule *store.Rule) { rule.Dynamic = true }
func shadow(rule *store.Rule)  { rule.Shadow = true }

// ready is counter, after a recount that finds nothing used.
func (r *rig) ready(kind *store.Kind, limit int64) store.Counter {
	c := r.counter(kind, limit)
	r.recount(c, limit, 0)
	return c
}

// begin takes the lock, sweeping if it is told to.
func (r *rig) begin(c store.Counter) store.Lock {
	attempt := store.LockAttempt{Owner: owners.Add(1), Seen: r.state(c).LastRecount, Lifetime: 2 * tick}
	lock, err := r.BeginRecount(r.t.Context(), c, attempt)
	if attempt.Swept = true; lock.Status == store.SweepFirst {
		require.NoError(r.t, r.Sweep(r.t.Context(), c, true))
		lock, err = r.BeginRecount(r.t.Context(), c, attempt)
	}
	require.NoError(r.t, err)
	return lock
}

var owners atomic.Uint64

// findings are for the period that the lock is in.
func (r *rig) findings(c store.Counter, lock store.Lock, limit, count int64) store.Findings {
	found := store.Findings{Outcome: store.Complete, Max: limit, Count: store.NoCount}
	if c.Rule.Kind.Counted || c.Rule.Kind.Periodic {
		found.Count = count
	}
	if c.Rule.Kind.Periodic {
		anchor := r.began.Add(-tick)
		start := anchor.Add(time.UnixMilli(lock.Now + 1).Sub(anchor).Truncate(period))
		found.Period = store.Period{Start: start.UnixMilli(), End: start.Add(period).UnixMilli()}
		found.NextEnd = start.Add(2 * period).UnixMilli()
	}
	return found
}

func (r *rig) finish(c store.Counter, lock store.Lock, limit, count int64) store.Stored {
	stored, err := r.FinishRecount(r.t.Context(), c, lock.Serial, r.findings(c, lock, limit, count))
	require.NoError(r.t, err)
	return stored
}

func (r *rig) recount(c store.Counter, limit, count int64) {
	require.True(r.t, r.finish(c, r.begin(c), limit, count).OK)
}

func (r *rig) state(c store.Counter) *store.State {
	claims := []store.Claim{{Counter: c}}
	require.NoError(r.t, r.Read(r.t.Context(), claims))
	return claims[0].State
}

// taken is what a counter has used, and what it has reserved.
func (r *rig) taken(c store.Counter) [2]int64 {
	s := r.state(c)
	return [2]int64{s.Settled, s.Reserved()}
}

func (r *rig) reserve(amount int64, spend bool, counters ...store.Counter) ([]store.Claim, bool) {
	claims := make([]store.Claim, len(counters))
	for i, c := range counters {
		claims[i] = store.Claim{Counter: c, Amount: amount, FreshAfter: store.MaxAmount, Found: store.Now}
	}
	granted, err := r.Reserve(r.t.Context(), claims, store.ReserveOptions{Spend: spend})
	require.NoError(r.t, err)
	return claims, granted
}

func (r *rig) grant(c store.Counter, amount int64) store.Claim {
	r.t.Helper()
	claims, granted := r.reserve(amount, false, c)
	require.True(r.t, granted, "%d of %s", amount, c.Key)
	return claims[0]
}

func (r *rig) refuse(c store.Counter, amount int64) *store.State {
	r.t.Helper()
	claims, granted := r.reserve(amount, false, c)
	require.False(r.t, granted, "%d of %s", amount, c.Key)
	return claims[0].State
}

func (r *rig) end(claim store.Claim, action store.Action, used int64) (receipt store.Receipt) {
	receipts, err := r.Settle(r.t.Context(), []store.Ending{
		{Counter: claim.Counter, Ticket: claim.Ticket, Action: action, Amount: claim.Amount, Used: used},
	})
	require.NoError(r.t, err)
	if len(receipts) > 0 {
		receipt = receipts[0]
	}
	return receipt
}
