package rediscaps

import (
	"context"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// CountLimiter enforces what a plan allows a tenant to have, to run and to spend,
// however many processes race. [Limit] lists the kinds of limit.
//
// Wrap the work in [CountLimiter.Do], or its handler in [CountLimiter.Middleware],
// and call [CountLimiter.Release] after a delete. [CountLimiter.Reserve] is for
// work that doesn't fit in one function, and [CountLimiter.Spend] for a charge
// with no work to wrap.
//
// A grant or a refusal takes one round trip, and concurrent calls share theirs.
// The end of the work takes another, unless only windows apply and nothing was
// reported. Global limits take as many again. With Prefetch, a busy cap or
// window takes none.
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
	if err := checkLimiterClient(client); err != nil {
		return nil, err
	}
	if cfg.Journal != nil {
		return nil, configErrorf("Journal is for NewLocalCountLimiter, and this limiter keeps its state in Redis")
	}
	return newCountLimiter(client, cfg)
}

// NewLocalCountLimiter is [NewCountLimiter] with no Redis, for a service that is
// one process, a first try, or a test. It works under testing/synctest.
//
// Its counters are in memory, and two limiters share nothing. After a restart the
// callbacks re-seed caps and budgets, and windows start again. Prefetch and
// RequireRedis have no effect.
//
// With a [Journal] the state outlasts a restart. The first limiter on it loads it, and
// if that fails the error is an [ErrUnavailable] that gives the cause.
func NewLocalCountLimiter(cfg CountConfig) (*CountLimiter, error) { return newCountLimiter(nil, cfg) }

func newCountLimiter(client redis.UniversalClient, cfg CountConfig) (*CountLimiter, error) {
	core, err := newLimiter(client, StoreCount, cfg)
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
//
// If create fails after ctx has ended, a budget is still charged the report, or else the
// estimate. After that, a context error or a timeout, a cap keeps its slot for a tenth of
// the Lease, since the write may still land.
//
// Give create's context to [CountLimiter.Report]. That context is cancelled, with
// the cause [ErrLeaseLost], if a concurrent limit's slot cannot be kept.
func (l *CountLimiter) Do(ctx context.Context, req Request, create func(context.Context) error) (err error) {
	if create == nil {
		return configErrorf("Do's create function is nil")
	}
	if quick, counter := l.beginQuickly(ctx, &req); quick != nil {
		return quick.run(counter, create)
	}
	w, err := l.begin(ctx, &req)
	if err != nil {
		return err
	}
	err = errPanicked
	defer func() { w.end(ctx, err) }()
	return create(w.start(ctx, nil))
}

// Reserve takes req's amount from all the limits that apply, or from none. The
// create's whole database transaction goes between Reserve and the
// reservation's Commit, within the Lease.
//
// A refusal is a [*LimitError]. If neither Redis nor Counter can decide, the
// error is an [ErrUnavailable]. For a request with an ID it may be a [*DuplicateError].
func (l *CountLimiter) Reserve(ctx context.Context, req Request) (*Reservation, error) {
	r := new(Reservation)
	if err := l.open(ctx, r, &req, false); err != nil {
		return nil, err
	}
	return r, nil
}

// Spend charges req for good, in one round trip, or two with a Global limit. Its
// errors are those of [CountLimiter.Reserve].
//
// It is an [ErrConfig] if a cap or a concurrent limit applies, since those need
// Do. Shadows of those kinds are passed over.
func (l *CountLimiter) Spend(ctx context.Context, req Request) error {
	_, err := l.spend(ctx, &req)
	return err
}

// SpendCounters is [CountLimiter.Spend], and also returns the counters that it charged, as
// the charge left them and in the order of the limits. That takes no further round trip.
//
// It leaves out the counters whose numbers are not known, such as that of a
// FailOpen limit while Redis is down.
func (l *CountLimiter) SpendCounters(ctx context.Context, req Request) ([]Counter, error) {
	parts, err := l.spend(ctx, &req)
	if err != nil {
		return nil, err
	}
	return grantedCounters(parts), nil
}

func (l *CountLimiter) spend(ctx context.Context, req *Request) ([]store.Part, error) {
	return l.core.take(ctx, nil, l.core.rules.Load(), req, spent, quota.Request{Spend: true, Draw: true})
}

// open makes r the reservation of req. If the limiter will end it, it may come from prefetched blocks.
func (l *CountLimiter) open(ctx context.Context, r *Reservation, req *Request, watched bool) error {
	r.limiter, r.rules, r.req = l, l.core.rules.Load(), *req
	_, err := l.core.take(ctx, &r.grant, r.rules, req, charged, quota.Request{Draw: watched, Observe: !watched})
	return err
}

// take charges req to all the limits that apply or to none, and tells the observer.
func (l *limiter) take(ctx context.Context, g *quota.Grant, rules *ruleSet, req *Request, which selection, how quota.Request) (parts []store.Part, err error) {
	op := OpReserve
	if how.Force {
		op = OpRecord
	}
	if how.Tenant, how.Start, how.Wait = req.tenant, l.engine.Now(), req.wait; req.extra != nil {
		ctx, err = l.readExtras(ctx, rules, req, &how)
	}
	if g != nil {
		parts = g.Space(min(len(rules.rules), 4))
	}
	if err == nil {
		parts, err = l.match(ctx, rules, op, req, which, parts)
	}
	if err == nil {
		err = l.engine.Take(ctx, g, parts, how)
	}
	if err != nil {
		return nil, l.finish(ctx, how.Start, op, req.tenant, parts, err)
	}
	return parts, nil
}

// Release says that req's amount was deleted. Call it after the delete has
// landed, with the attributes that the caps need. It takes one round trip, and does
// its work even when ctx is cancelled. If Redis is down it is told later, and
// Release returns nil. On a limiter with no Counter, and so no cap, it is an [ErrConfig].
//
// A Release is only a reason to recount. So one that is repeated or mistaken
// admits nobody, and one that is forgotten is made up for after RecheckAfter.
func (l *CountLimiter) Release(ctx context.Context, req Request) error {
	core, start := l.core, l.core.engine.Now()
	parts, err := core.match(ctx, core.rules.Load(), OpRelease, &req, released, nil)
	if core.cfg.Counter == nil {
		err = configErrorf("Release is for caps, and this limiter has no Counter: other limits free their room by themselves")
	}
	if err != nil {
		return core.finish(ctx, start, OpRelease, req.tenant, nil, err)
	}
	if len(parts) == 0 {
		return nil
	}
	return core.engine.Release(ctx, start, req.tenant, parts)
}

// Available returns how much more would be granted now: the least over the
// limits that apply to req, whose amounts are ignored. It is [Unlimited] if none
// does. Use it for display; only Reserve holds a slot.
//
// Once traffic has stopped it is exact, which can cost a recount. A delete
// without a Release shows after RefreshEvery, or after RecheckAfter when the
// counter reads full.
func (l *CountLimiter) Available(ctx context.Context, req Request) (int64, error) {
	parts, err := l.core.read(ctx, req, enforced, quota.ForAvailable)
	if err != nil {
		return 0, err
	}
	least := Unlimited
	for i := range parts {
		least = min(least, parts[i].Usage.Available())
	}
	return least, nil
}

// Counters returns the counters that apply to req, in the order of the limits,
// as exact as [CountLimiter.Available] is. It passes over limits whose
// attributes req lacks, and shadow and FailOpen limits that cannot be read.
// For an unlimited cap it calls Counter each time.
func (l *CountLimiter) Counters(ctx context.Context, req Request) ([]Counter, error) {
	parts, err := l.core.read(ctx, req, known, quota.ForUsage)
	if err != nil {
		return nil, err
	}
	counters := make([]Counter, len(parts))
	for i := range parts {
		counters[i] = counterOf(&parts[i])
	}
	return counters, nil
}

// Refresh reads the limits and counts that apply to req again, for all
// processes. Call it after a change of plan, or a write that went around the
// limiter. It passes over limits whose attributes req lacks: for a limit on each
// user, use [CountLimiter.RefreshTenant].
//
// If ctx ends first, the work goes on. If it fails, the old numbers are dropped
// all the same; while Redis is down, this process retries that in the background.
func (l *CountLimiter) Refresh(ctx context.Context, req Request) error {
	return l.core.refresh(ctx, req)
}

// Drain gives back the blocks that Prefetch holds, and sends Redis all that this
// limiter has yet to tell it. Call it before the process exits, once its requests
// have ended. The limiter stays usable. An error says that something is still unsent.
func (l *CountLimiter) Drain(ctx context.Context) error {
	return unavailable(ctx, l.core.engine.Drain(ctx))
}

// Limits returns a copy of the current definitions.
func (l *CountLimiter) Limits() []Limit { return l.core.rules.Load().limits() }

// SetLimits replaces this limiter's definitions, atomically and while it serves.
// Other processes keep theirs. An invalid set is an [ErrConfig], and changes
// nothing. [Limit] says which changes keep the counters.
func (l *CountLimiter) SetLimits(limits []Limit) error { return l.core.setLimits(limits) }
