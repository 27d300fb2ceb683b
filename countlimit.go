package rediscaps

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// CountConfig configures a [CountLimiter]. A zero setting has its default.
type CountConfig struct {
	// Limits are the definitions, at least one, all in one Namespace.
	Limits []Limit

	// Counter reads what exists from the source of truth. It is required unless
	// every limit has a Window.
	Counter CounterFunc

	// MaxFunc, if set, gives each counter its own limit.
	MaxFunc MaxFunc

	// Lease is how long a reservation is held without a renewal, and so how long
	// a crashed process keeps its slots. The default is 30 s.
	Lease time.Duration

	// RefreshEvery is the age at which a count and limit are read again before
	// they are used. A lowered limit holds after this. The default is 1 min.
	RefreshEvery time.Duration

	// RecheckAfter is the age at which they are read again before a refusal.
	// A raised limit holds after this. The default is 5 s.
	RecheckAfter time.Duration

	// Timeout is the longest wait for Redis before it counts as down. The
	// default is 500 ms.
	Timeout time.Duration

	// CallbackTimeout is the deadline for one run of MaxFunc and Counter,
	// including any wait under MaxCallbacks. The default is 10 s.
	CallbackTimeout time.Duration

	// MaxCallbacks is how many counters may be in their callbacks at once, so
	// that a flush or an outage does not stampede the database. Shadow limits
	// get as many again. Tenants share them: one may start a callback if it has
	// none running or fewer than half of the free slots, and those that wait take
	// turns. The default is 32.
	MaxCallbacks int

	// RequireRedis refuses with [ErrUnavailable] while Redis is down. Without it
	// Counter decides, and processes that race may together pass the limit.
	RequireRedis bool

	// ErrorHandler answers the requests that Middleware turns away. The default
	// is [WriteError].
	ErrorHandler func(http.ResponseWriter, *http.Request, error)

	// Observer, if set, is told of every [Event].
	Observer func(context.Context, Event)
}

// CountLimiter caps how many entities a tenant may have, however many processes
// race to create them.
//
// Wrap each create in [CountLimiter.Do], or each create handler in
// [CountLimiter.Middleware], and call [CountLimiter.Release] after a delete.
// [CountLimiter.Reserve] is for creates that don't fit in one function. A grant
// and its commit take a round trip each, a refusal takes one, and concurrent
// calls share theirs. Global limits take as many again.
//
// A CountLimiter is safe for concurrent use. It borrows its client, needs no
// Close, and keeps no goroutine while it is idle and Redis is well.
type CountLimiter struct{ core *limiter }

// NewCountLimiter checks cfg and returns a limiter. It does no I/O. The error
// is an [ErrConfig] that names the bad field.
//
// The client may be a Client, a failover client or a ClusterClient. A Ring is
// refused, since it moves keys without their data.
func NewCountLimiter(client redis.UniversalClient, cfg CountConfig) (*CountLimiter, error) {
	core, err := newLimiter(client, StoreCount, kindCount, cfg)
	if err != nil {
		return nil, err
	}
	return &CountLimiter{core: core}, nil
}

// Do runs create if req fits its limits. The whole database transaction goes
// inside create: when it returns, its write has either landed or never will.
//
// Do commits if create returns nil, and cancels if it fails or panics. It renews
// the lease for as long as create runs. Once create has run, Do returns its
// result unchanged, so that nobody retries a create that succeeded; an overrun
// goes to the observer. Otherwise the error is as for [CountLimiter.Reserve].
func (l *CountLimiter) Do(ctx context.Context, req Request, create func(context.Context) error) error {
	if create == nil {
		return configErrorf("Do's create function is nil")
	}
	r, err := l.Reserve(ctx, req)
	if err != nil {
		return err
	}
	r.run(ctx, func() bool {
		err = create(ctx)
		return err == nil
	})
	return err
}

// Reserve takes req's amount from all the limits that apply, or from none. The
// create's whole database transaction goes between Reserve and the
// reservation's Commit, within the Lease.
//
// A refusal is a [*LimitError]. If neither Redis nor Counter can decide, the
// error is an [ErrUnavailable].
func (l *CountLimiter) Reserve(ctx context.Context, req Request) (*Reservation, error) {
	holds, err := l.core.admit(ctx, req)
	if err != nil {
		return nil, err
	}
	return &Reservation{limiter: l.core, req: req, holds: holds}, nil
}

// Release says that req's amount was deleted. Call it after the delete has
// landed, with the attributes that the caps need. It takes one round trip, and does
// its work even when ctx is cancelled. If Redis is down it is told later, and
// Release returns nil.
//
// A Release is only a reason to recount. So one that is repeated or mistaken
// admits nobody, and one that is forgotten is made up for after RecheckAfter.
func (l *CountLimiter) Release(ctx context.Context, req Request) error {
	core, start := l.core, l.core.observer.start()
	targets, err := core.targets(ctx, OpRelease, req, released)
	if err != nil {
		return core.fail(ctx, start, OpRelease, req, nil, err)
	}
	if len(targets) == 0 {
		return nil
	}
	return flight.Finish(ctx, nil, func(ctx context.Context) error {
		own, global := bySlot(targets, (*target).global)
		err := cmp.Or(core.release(ctx, own), core.release(ctx, global))
		if err != nil && !isOutage(err) {
			return core.fail(ctx, start, OpRelease, req, targets, err)
		}
		e := core.requestEvent(OpRelease, req, targets)
		if e.Err = err; err != nil {
			e.Outcome = OutcomeFallback
		}
		core.observer.emit(ctx, start, e)
		return nil
	})
}

func (l *limiter) release(ctx context.Context, targets []target) error {
	if len(targets) == 0 {
		return nil
	}
	call := &scriptCall{script: releaseScript}
	for _, t := range targets {
		call.keys, call.args = append(call.keys, t.redisKey), append(call.args, t.amount)
	}
	_, err := call.numbers(ctx, l.link, 0)
	if isOutage(err) {
		// A lost Release admits nobody, so it adds nothing to a full backlog.
		l.markStale(slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return !l.backlog.hasRoom(t.redisKey) }))
	}
	return err
}

// Available returns how much more would be granted now: the least over the
// limits that apply to req, whose amounts are ignored. It is [Unlimited] if none
// does. Use it for display; only Reserve holds a slot.
//
// Once traffic has stopped it is exact, which can cost a recount. A delete
// without a Release shows after RefreshEvery, or after RecheckAfter when the
// counter reads full.
func (l *CountLimiter) Available(ctx context.Context, req Request) (int64, error) {
	readings, err := l.core.look(ctx, req, enforced, query{need: needExact}, func(r *rule) bool { return !r.Shadow })
	if err != nil {
		return 0, err
	}
	least := Unlimited
	for _, r := range readings {
		least = min(least, r.Available())
	}
	return least, nil
}

// Counters returns the counters that apply to req, in the order of the limits,
// as exact as [CountLimiter.Available] is. It passes over limits whose
// attributes req lacks, and shadow and FailOpen limits that cannot be read.
// For an unlimited counter it calls Counter each time.
func (l *CountLimiter) Counters(ctx context.Context, req Request) ([]Counter, error) {
	readings, err := l.core.look(ctx, req, known, query{need: needUsage, mustCount: true}, func(*rule) bool { return true })
	if err != nil {
		return nil, err
	}
	counters := make([]Counter, len(readings))
	for i, r := range readings {
		counters[i] = r.Counter
	}
	return counters, nil
}

// Refresh reads the limits and counts that apply to req again, for all
// processes. Call it after a change of plan, or a write that went around the
// limiter. It passes over limits whose attributes req lacks, so a limit for each
// user needs a call for each user, or RefreshEvery.
//
// It waits for a recount that began after the call, and creates are decided
// meanwhile. If ctx ends first, the work goes on. If the recount fails, the old
// numbers are dropped; if Redis is down, this process retries that in the
// background.
func (l *CountLimiter) Refresh(ctx context.Context, req Request) error {
	return l.core.refresh(ctx, req)
}

// Limits returns a copy of the current definitions.
func (l *CountLimiter) Limits() []Limit { return l.core.rules.Load().limits() }

// SetLimits replaces this limiter's definitions, atomically and while it serves.
// Other processes keep theirs. An invalid set is an [ErrConfig], and changes
// nothing. [Limit] says which changes keep the counters.
func (l *CountLimiter) SetLimits(limits []Limit) error { return l.core.setLimits(limits) }
