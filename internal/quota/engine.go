// Package quota is the protocol of the limiters. It decides when to recount, what
// to do while the store is down, and how a grant ends. It knows nothing of Redis
// or HTTP, and of the kinds of limit only what [store.Kind] says.
//
// The store keeps an upper bound for each counter, and grants while a request
// fits under it. The bound can be too high, after a delete or a crash, but never
// too low. So a refusal that a recount could change waits for one, and a grant
// whose reservation the store has lost is checked by one.
//
// [Engine.Take] (take.go) makes a [Grant] (grant.go), which has a part on each
// counter, and which ends once (end.go). A part comes from the store, from a
// prefetched block (blocks.go), or while the store is down from a ledger
// (fallback.go). Writes that the store has missed wait in the outbox.
package quota

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/prefetch"
	"github.com/rediscaps/rediscaps/internal/store"
)

// The public package exports these, and documents them.
var (
	ErrUnavailable = errors.New("rediscaps: unavailable")
	ErrOverrun     = errors.New("rediscaps: the limit may have been overrun")
	ErrLeaseLost   = errors.New("rediscaps: the reservation is no longer held")
)

// Config is a limiter's settings, with their defaults filled in.
type Config struct {
	Store store.Store
	store.Settings

	LongestCall     time.Duration // of the store
	CallbackTimeout time.Duration
	Prefetch        time.Duration
	RememberIDs     time.Duration
	MaxCallbacks    int
	RequireStore    bool // there is no fallback
	Durable         bool // an ending that the store has not confirmed is an error

	// IsAnswer reports whether a callback's error is one that trying again would
	// repeat, such as "no such tenant".
	IsAnswer func(error) bool

	// Observer is told of every event if Verbose is set, and otherwise of those with an error or drift.
	Observer func(context.Context, Event)
	Verbose  bool
}

// Engine runs the protocol for one limiter. It is safe for concurrent use, and has
// no goroutine while it is idle and the store is well.
type Engine struct {
	Config
	began time.Time

	blocks    *prefetch.Pool    // nil without Prefetch
	quick     store.QuickSource // the blocks, a local store, or nil
	queues    queues
	keepalive keepalive
	recounts  recounts
	callbacks [2]fairPool // see poolFor
	ledgers   ledgers
	outbox    outbox
	budgets   budgetMemory
	notices   notices

	background atomic.Int64 // the endings that their callers have not waited for
	tagged     atomic.Bool  // some context has had an ID
	abandon    func(store.Part)
}

// New returns an engine. It does no I/O.
func New(cfg Config) *Engine {
	e := &Engine{Config: cfg, began: time.Now()}
	e.abandon, e.budgets.restore = e.outbox.retry, e.outbox.retry
	e.keepalive.tick = cfg.Lease / ticksPerLease
	e.callbacks[0].free, e.callbacks[1].free = cfg.MaxCallbacks, cfg.MaxCallbacks
	e.outbox.open(e.sendBacklog, func(ctx context.Context, c store.Counter) error { return e.apply(ctx, c, store.Expire) })
	if _, ok := cfg.Store.(store.BlockStore); ok && cfg.Prefetch > 0 {
		e.blocks = prefetch.New(supplier{e}, cfg.Prefetch)
		e.quick = e.blocks
	} else {
		e.quick, _ = cfg.Store.(store.QuickSource)
	}
	return e
}

// Prepare completes a rule whose limit and callbacks are filled in.
func (e *Engine) Prepare(r *store.Rule) {
	r.Settings, r.Observed, r.Refusing, r.Origin = e.Settings, e.Verbose || e.Prefetch > 0, new(atomic.Bool), r
	// A counter outlives its count, so that an old count is there to go on with
	// when the database fails.
	r.Keep = 10*e.RefreshEvery + 2*e.Lease + e.longestLockLife()
	r.Dynamic = r.MaxFunc != nil || r.CreditFunc != nil
	r.Static = !r.Dynamic && !r.Kind.Periodic && (!r.Kind.Counted || r.Max == store.Unlimited)
	r.Bypassed = r.Kind.Counted || r.FailOpen && r.CountFunc != nil
	if r.Kind.Periodic {
		if r.Window = r.Calendar.Longest(); r.Calendar.Lifetime && r.CountFunc != nil {
			r.Window = store.Calendar{Months: 1}.Longest() // The table can bring an idle one back.
		}
	}
	variant := func(change func(*store.Rule)) *store.Rule {
		v := *r
		change(&v)
		e.Store.Prepare(&v)
		return &v
	}
	r.AsListing = variant(func(v *store.Rule) { v.Listing, v.Bypassed, v.Added = true, false, time.Time{} })
	r.AsObserved = variant(func(v *store.Rule) { v.Observed = true })
	r.AsUnlimited = variant(func(v *store.Rule) { v.Max, v.Dynamic, v.Static, v.Bypassed = store.Unlimited, false, true, false })
	if r.FormerKeys != r.Keys {
		r.AsFormer = variant(func(v *store.Rule) { *v = *r.AsListing; v.Keys = r.FormerKeys })
	}
	e.Store.Prepare(r)
}

// Drain waits for the endings that go on in the background, gives back all blocks, and
// delivers every write that the store has missed.
func (e *Engine) Drain(ctx context.Context) (err error) {
	for poll := (flight.Poller{}); err == nil && e.background.Load() > 0; {
		err = poll.Wait(ctx)
	}
	if e.blocks != nil {
		err = cmp.Or(e.blocks.Drain(ctx), err)
	}
	return cmp.Or(e.outbox.flushAll(ctx), err)
}

// apply does one action on one counter.
func (e *Engine) apply(ctx context.Context, c store.Counter, action store.Action) error {
	return e.Store.Apply(ctx, store.Step{Parts: []store.Part{{Counter: c, Action: action}}})
}

// split returns the parts on the tenant's counters and those on global ones, which
// always come last. One step of the store cannot take both.
func split(parts []store.Part) (own, global []store.Part) {
	n := len(parts)
	for n > 0 && parts[n-1].Rule.Global {
		n--
	}
	return parts[:n:n], parts[n:]
}

// Order puts parts in the order that the engine needs.
func Order(parts []store.Part) {
	for i := 1; i < len(parts); i++ {
		for j := i; j > 0 && parts[j-1].Rule.Global && !parts[j].Rule.Global; j-- {
			parts[j-1], parts[j] = parts[j], parts[j-1]
		}
	}
}

// isOutage reports whether err, fresh from the store, says that it is down. A
// callback's error can say so too, but is an ErrUnavailable by then.
func isOutage(err error) bool {
	return errors.Is(err, store.ErrDown) && !errors.Is(err, ErrUnavailable)
}

// detach keeps ctx's values for work that must be done even if the caller leaves.
func detach(ctx context.Context) context.Context {
	if ctx.Done() == nil {
		return ctx
	}
	return context.WithoutCancel(ctx)
}
