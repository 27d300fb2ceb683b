// Package storetest checks that a [store.Store] does what package quota relies on.
package storetest

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/keys"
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

var kinds = []*store.Kind{store.Cap, store.Window, store.Sliding, store.Concurrent, store.Budget, store.TokenBucket}

// Clock is the time that a store under test goes by.
type Clock struct {
	Began time.Time

	// FixedDate says that the time of day stands still, as it must for a real server. No period ends then.
	FixedDate bool

	// Moved, if set, is called when time has passed.
	Moved func(d time.Duration)

	elapsed atomic.Int64
}

// Elapsed is the time since Began.
func (c *Clock) Elapsed() time.Duration { return time.Duration(c.elapsed.Load()) }

// Wall is the time of day.
func (c *Clock) Wall() time.Time {
	if c.FixedDate {
		return c.Began
	}
	return c.Began.Add(c.Elapsed())
}

// Open returns an empty store that goes by the clock, whose FixedDate and Moved it may set.
type Open func(t *testing.T, clock *Clock) store.Store

// rig is a store with its clock.
type rig struct {
	store.Store
	*Clock
	t *testing.T
}

func newRig(t *testing.T, open Open, clock *Clock) *rig {
	return &rig{Store: open(t, clock), Clock: clock, t: t}
}

func (r *rig) advance(d time.Duration) {
	if r.elapsed.Add(int64(d)); r.Moved != nil {
		r.Moved(d)
	}
}

// counter returns a counter of the tenant acme, with no recount yet.
func (r *rig) counter(kind *store.Kind, limit int64, options ...func(*store.Rule)) store.Counter {
	rule := &store.Rule{
		Kind: kind, Max: limit, Observed: true, Window: window, Keep: 10_000 * tick,
		Settings: store.Settings{Lease: lease, RefreshEvery: refresh, RecheckAfter: 2 * tick, Timeout: tick},
		Describe: store.Counter.Key,
	}
	if kind.Periodic {
		rule.Window = period
	}
	for _, option := range options {
		option(rule)
	}
	rule.Static = !rule.Dynamic && !kind.Counted && !kind.Periodic
	rule.Keys = keys.NewSpace("shop", keys.Count, kind.Name, fmt.Sprintf(":%t:%t", rule.Dynamic, rule.Shadow))
	r.Prepare(rule)
	return store.Counter{Rule: rule, Tenant: "acme"}
}

func dynamic(rule *store.Rule) { rule.Dynamic = true }
func shadow(rule *store.Rule)  { rule.Shadow = true }

// ready is counter, after a recount that finds nothing used.
func (r *rig) ready(kind *store.Kind, limit int64) store.Counter {
	c := r.counter(kind, limit)
	r.recount(c, limit, 0)
	return c
}

var owners atomic.Uint64

func (r *rig) begin(c store.Counter) store.Lock {
	lock, err := r.Lock(r.t.Context(), c, store.LockAttempt{Owner: owners.Add(1), Seen: r.state(c).LastRecount, Lifetime: 2 * tick})
	require.NoError(r.t, err)
	return lock
}

// findings are for the period that the lock is in.
func (r *rig) findings(c store.Counter, lock store.Lock, limit, count int64) store.Findings {
	found := store.Findings{Outcome: store.Complete, Max: limit, Count: store.NoCount}
	if c.Rule.Kind.Counted || c.Rule.Kind.Periodic {
		found.Count = count
	}
	if c.Rule.Kind.Periodic {
		anchor := r.Began.Add(-tick)
		start := anchor.Add(time.UnixMilli(lock.Now + 1).Sub(anchor).Truncate(period))
		found.Period = store.Period{Start: start.UnixMilli(), End: start.Add(period).UnixMilli()}
		found.NextEnd = start.Add(2 * period).UnixMilli()
	}
	return found
}

func (r *rig) store(c store.Counter, lock store.Lock, found store.Findings) store.Stored {
	stored, err := r.Finish(r.t.Context(), c, lock.Serial, found)
	require.NoError(r.t, err)
	return stored
}

func (r *rig) finish(c store.Counter, lock store.Lock, limit, count int64) store.Stored {
	return r.store(c, lock, r.findings(c, lock, limit, count))
}

func (r *rig) recount(c store.Counter, limit, count int64) {
	require.True(r.t, r.finish(c, r.begin(c), limit, count).OK)
}

func (r *rig) state(c store.Counter) *store.State {
	parts := []store.Part{{Counter: c}}
	require.NoError(r.t, r.Read(r.t.Context(), store.Step{Parts: parts}))
	return parts[0].State
}

// taken is what a counter has used, and what it has reserved.
func (r *rig) taken(c store.Counter) [2]int64 {
	s := r.state(c)
	return [2]int64{s.Settled, s.Reserved()}
}

func (r *rig) reserve(amount int64, spend bool, counters ...store.Counter) ([]store.Part, bool) {
	parts := make([]store.Part, len(counters))
	for i, c := range counters {
		parts[i] = store.Part{Counter: c, Amount: amount}
	}
	granted, err := r.Take(r.t.Context(), store.Step{Parts: parts, Spend: spend})
	require.NoError(r.t, err)
	return parts, granted
}

func (r *rig) grant(c store.Counter, amount int64) store.Part {
	r.t.Helper()
	parts, granted := r.reserve(amount, false, c)
	require.True(r.t, granted, "%d of %v", amount, c)
	return parts[0]
}

func (r *rig) refuse(c store.Counter, amount int64) *store.State {
	r.t.Helper()
	parts, granted := r.reserve(amount, false, c)
	require.False(r.t, granted, "%d of %v", amount, c)
	return parts[0].State
}

// apply returns the part as the step has left it.
func (r *rig) apply(p store.Part, action store.Action, used int64) store.Part {
	p.Action, p.Used = action, used
	parts := []store.Part{p}
	require.NoError(r.t, r.Apply(r.t.Context(), store.Step{Parts: parts}))
	require.Equal(r.t, store.None, parts[0].Action)
	return parts[0]
}

// change applies an action that concerns no grant.
func (r *rig) change(c store.Counter, action store.Action, amount int64) {
	r.apply(store.Part{Counter: c, Amount: amount}, action, 0)
}
