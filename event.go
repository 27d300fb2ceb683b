package rediscaps

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

// Event is one thing that a store did, as told to its Observer.
//
// An observer is called synchronously and outside locks, possibly from several
// goroutines at once, so it should be quick. If it panics, the panic is logged
// with its stack to [slog.Default], and the operation goes on.
//
// Besides what callers see, it gets what they don't: recounts, fallbacks,
// overruns, shadow refusals and discarded cache fills. Later versions may add
// operations and outcomes.
//
// A store with no Observer logs the warnings and errors of [SlogObserver] to
// [slog.Default]: the first of each kind at once, and then at most one line a
// minute for that kind, with their count. An Observer takes the place of that log.
type Event struct {
	Store   Store
	Op      Op
	Outcome Outcome

	// Counter is the counter concerned. Its numbers are set for grants, refusals,
	// overruns, recounts, settlements and blocks. An event about a whole request, such as a commit or
	// a failure, names the request's first counter. For a cache only the Key is
	// set, with the store's name as its Limit.
	Counter Counter

	// Shadow is true if the counter's limit is a shadow.
	Shadow bool

	// Amount is the amount asked for or settled, the size checked, or a number of entries.
	Amount int64

	// Drift is what a recount found beyond what Redis expected: positive for
	// creates that went around the limiter or writes that Redis lost, negative
	// for deletes without a Release.
	Drift int64

	// Duration is how long the operation took. For a size check on a stream it
	// includes reading the stream.
	// It can be 0 for a grant, commit or cancel that did not leave the process.
	Duration time.Duration

	// Err is the refusal or failure, or for a fallback what was wrong with Redis,
	// or for a notice which protection is off.
	Err error

	// ID is the request's, if it has one.
	ID string

	rise quota.Rise
}

// Crossed reports whether this is the event that took its counter to the given
// fraction of its limit: Crossed(0.8) is true for the 80th grant of 100. It is true
// again only if usage falls below that mark, by a delete, a failed create or a
// new window, and climbs back. It is true for shadows too: see Event.Shadow.
// Usage that passes the mark by a recount or a report gives no such event.
//
// A budget goes by real usage and not by estimates. Its mark is crossed by an
// OpSettle or an OpRecount, once in each period, also on a jump over the mark. A
// lost reply can skip that. A loss of data, a Reset or a new Max can repeat it.
//
// With Prefetch, a mark can also be crossed by an OpPrefetch. That can be early by
// the blocks held, and can repeat.
func (e Event) Crossed(fraction float64) bool {
	c, rise := e.Counter, e.rise
	if !rise.Known && e.Outcome == OutcomeGranted {
		rise.From, rise.To = c.Used+c.Reserved-e.Amount, c.Used+c.Reserved
	}
	if e.Store != StoreCount || c.Max == Unlimited || c.Max == 0 {
		return false
	}
	share := func(n int64) float64 { return float64(n) / float64(c.Max) }
	return share(rise.From) < fraction && fraction <= share(rise.To)
}

// Store is the kind of store that an [Event] is from.
type Store string

// The stores.
const (
	StoreCount Store = "count" // a CountLimiter
	StoreSize  Store = "size"  // a SizeLimiter
	StoreHash  Store = "hash"  // a HashStore
)

// Op is the operation that an [Event] is about.
type Op string

// The operations of the limiters.
const (
	OpReserve Op = "reserve" // Reserve, Do, Middleware, Spend and Grow: a grant is one event for each limit charged
	OpCommit  Op = "commit"
	OpCancel  Op = "cancel"
	OpExtend  Op = "extend"
	OpRelease Op = "release"
	OpRead    Op = "read" // Available, Counters and Max, when they fall back or fail
	OpRefresh Op = "refresh"
	OpRecount Op = "recount" // the callbacks were run, to store their results in Redis
	OpCheck   Op = "check"   // a size was checked

	OpSettle   Op = "settle" // a budget was charged what was really used, or a report did not reach Redis
	OpResume   Op = "resume"
	OpRecord   Op = "record"   // one event for each limit charged
	OpRefund   Op = "refund"   // one event for each charge given back
	OpPrefetch Op = "prefetch" // a block was taken, for Prefetch
)

// The operations of a [HashStore].
const (
	OpGet    Op = "get"  // Get, GetMany and the first look of GetOrLoad
	OpLoad   Op = "load" // a loader was run
	OpFill   Op = "fill" // a loader's result was to be stored
	OpSet    Op = "set"
	OpDelete Op = "delete"
	OpClear  Op = "clear"
)

// OpNotice says that a protection is off in this deployment, such as the
// detection of restarts where scripts can't read INFO, or that a [PlanFunc] has
// returned an unknown plan. Its Outcome is OutcomeOK and its Err says what is
// off. It is neither a failure nor a fallback.
const OpNotice Op = "notice"

// Outcome is how the operation of an [Event] ended.
type Outcome string

// The outcomes. After a fallback, a reserve or a check has a further event with
// its decision.
const (
	OutcomeOK            Outcome = "ok"
	OutcomeFailed        Outcome = "failed" // see Err
	OutcomeGranted       Outcome = "granted"
	OutcomeRefused       Outcome = "refused"
	OutcomeDuplicate     Outcome = "duplicate"      // see ErrDuplicate; also for a Record that was not needed
	OutcomeShadowRefused Outcome = "shadow_refused" // granted, but the limit would have refused
	OutcomeFallback      Outcome = "fallback"       // Redis is down, and the operation goes on without it
	OutcomeOverrun       Outcome = "overrun"        // see ErrOverrun
	OutcomeHit           Outcome = "hit"
	OutcomeMiss          Outcome = "miss"
	OutcomeDiscarded     Outcome = "discarded" // a recount's or a loader's result was not stored
)

// observer sends one store's events.
type observer struct {
	store  Store
	notify func(context.Context, Event) // or nil
	log    defaultLog                   // if notify is nil
}

func (o *observer) emit(ctx context.Context, e *Event) {
	if o.complete(ctx, e) {
		callObserver(ctx, o.notify, e)
	}
}

// complete fills in the store, and the outcome if Err decides it. It reports whether there
// is an Observer to notify, and otherwise logs the event.
func (o *observer) complete(ctx context.Context, e *Event) bool {
	if o.notify == nil && (e.Outcome == OutcomeRefused || e.Outcome == OutcomeDuplicate || e.Err == nil && e.Drift == 0) {
		return false
	}
	if e.Store = o.store; e.Outcome == "" {
		e.Outcome = OutcomeOK
		if e.Err != nil && e.Op != OpNotice {
			e.Outcome = OutcomeFailed
		}
	}
	if o.notify == nil {
		o.log.add(ctx, e)
	}
	return o.notify != nil
}

func callObserver(ctx context.Context, observe func(context.Context, Event), e *Event) {
	defer containPanic(ctx, e.Op)
	observe(ctx, *e)
}

// containPanic is deferred around an observer. On a goroutine of ours a panic would end the
// process, and on the caller's it would lose a grant that nobody could then cancel.
func containPanic(ctx context.Context, op Op) {
	if cause := recover(); cause != nil {
		logObserverPanic(ctx, op, cause, debug.Stack())
	}
}

func logObserverPanic(ctx context.Context, op Op, cause any, stack []byte) {
	const message = "rediscaps: an observer panicked"
	defer func() {
		if recover() != nil { // The default logger may be what panicked in the observer.
			fmt.Fprintf(os.Stderr, "%s: %v\n%s", message, cause, stack)
		}
	}()
	slog.ErrorContext(ctx, message, "op", string(op), "panic", fmt.Sprint(cause), "stack", string(stack))
}
