package rediscaps

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/quota"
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
type CountLimiter struct {
	core    *limiter
	running *runningWork
}

// runningWork is what a CountLimiter keeps of the calls that are under way.
type runningWork struct {
	queues    quota.Queues
	keepalive quota.Keepalive
}

// NewCountLimiter checks cfg and returns a limiter. It does no I/O. The error
// is an [ErrConfig] that names the bad field.
//
// The client may be a Client, a failover client or a ClusterClient. A Ring is
// refused, since it moves keys without their data.
func NewCountLimiter(client redis.UniversalClient, cfg CountConfig) (*CountLimiter, error) {
	if err := checkLimiterClient(client); err != nil {
		return nil, err
	}
	return newCountLimiter(client, cfg)
}

// NewLocalCountLimiter is [NewCountLimiter] with no Redis, for a service that is
// one process, a first try, or a test. It works under testing/synctest.
//
// Its counters are in memory, and two limiters share nothing. After a restart the
// callbacks re-seed caps and budgets, and windows start again. Prefetch and
// RequireRedis have no effect.
func NewLocalCountLimiter(cfg CountConfig) (*CountLimiter, error) { return newCountLimiter(nil, cfg) }

func newCountLimiter(client redis.UniversalClient, cfg CountConfig) (*CountLimiter, error) {
	core, err := newLimiter(client, StoreCount, cfg)
	if err != nil {
		return nil, err
	}
	return &CountLimiter{core: core, running: &runningWork{keepalive: quota.Keepalive{Lease: core.cfg.Lease}}}, nil
}

// Do runs create if req fits its limits. The whole database transaction goes
// inside create: when it returns, its write has either landed or never will.
//
// Do commits if create returns nil, and cancels if it fails or panics. It renews
// the lease for as long as create runs. Once create has run, Do returns its
// result unchanged, so that nobody retries a create that succeeded; an overrun
// goes to the observer. Otherwise the error is as for [CountLimiter.Reserve].
//
// Give create's context to [CountLimiter.Report]. That context is cancelled, with
// the cause [ErrLeaseLost], if a concurrent limit's slot cannot be kept.
func (l *CountLimiter) Do(ctx context.Context, req Request, create func(context.Context) error) error {
	if create == nil {
		return configErrorf("Do's create function is nil")
	}
	w, err := l.begin(ctx, &req)
	if err != nil {
		return err
	}
	return w.run(ctx, create)
}

// Reserve takes req's amount from all the limits that apply, or from none. The
// create's whole database transaction goes between Reserve and the
// reservation's Commit, within the Lease.
//
// A refusal is a [*LimitError]. If neither Redis nor Counter can decide, the
// error is an [ErrUnavailable].
func (l *CountLimiter) Reserve(ctx context.Context, req Request) (*Reservation, error) {
	r := new(Reservation)
	if err := l.open(ctx, r, &req, charged, quota.Request{}); err != nil {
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
	r := new(Reservation)
	if err := l.open(ctx, r, &req, spent, quota.Request{Spend: true, Draw: true}); err != nil {
		return err
	}
	// This has work to do only for a draw, or for a budget while Redis is down.
	quota.Apportion(r.holds, true, func(h *quota.Hold) (int64, bool) { return h.Amount, false })
	return l.core.prefetch.End(ctx, "", r.holds)
}

// open makes r the reservation of req.
func (l *CountLimiter) open(ctx context.Context, r *Reservation, req *Request, which selection, how quota.Request) (err error) {
	r.limiter, r.rules, r.req, r.mayDraw = l, l.core.rules.Load(), *req, how.Draw
	how.Targets, r.holds = r.oneTarget[:0], r.oneHold[:0]
	if n := min(len(r.rules.rules), 8); n > 1 {
		how.Targets, r.holds = make([]quota.Target, 0, n), make([]quota.Hold, 0, n)
	}
	r.holds, err = l.admit(ctx, r.rules, &r.req, which, how, r.holds)
	return err
}

// admit charges req to all the limits that apply or to none, and tells the observer.
// It appends to how.Targets and to holds.
func (l *CountLimiter) admit(
	ctx context.Context, rules *ruleSet, req *Request, which selection, how quota.Request, holds []quota.Hold,
) (_ []quota.Hold, err error) {
	core := l.core
	how.Start, how.Remembered = core.quota.Now(), how.Draw && req.wait == 0
	if how.Targets, err = core.targets(ctx, rules, OpReserve, req, which, how.Targets); err != nil {
		return nil, core.finish(ctx, how.Start, OpReserve, req.tenant, nil, err)
	}
	if req.wait == 0 {
		holds, err = core.prefetch.Admit(ctx, how, holds)
	} else {
		how.Deadline = time.Now().Add(req.wait)
		holds, err = l.running.queues.Wait(ctx, how.Targets, how.Deadline, func() ([]quota.Hold, error) {
			return core.prefetch.Admit(ctx, how, holds)
		})
	}
	if err == nil {
		core.quota.ReportGrant(ctx, how.Start, req.tenant, holds)
		return holds, nil
	}

	refusal := quota.AsRefusal(err)
	if refusal == nil {
		return nil, core.finish(ctx, how.Start, OpReserve, req.tenant, how.Targets, err)
	}
	refused := &LimitError{
		Counter: counterOf(refusal.Target, refusal.Usage, refusal.Period), Requested: refusal.Target.Amount, RetryAfter: refusal.RetryAfter,
	}
	if err = refused; refusal.Cause != nil {
		err = fmt.Errorf("%w, and the wait was cut short: %w", refused, refusal.Cause)
	}
	core.observer.emit(ctx, how.Start, &Event{Op: OpReserve, Outcome: OutcomeRefused, Counter: refused.Counter, Amount: refused.Requested, Err: err})
	return nil, err
}

// Release says that req's amount was deleted. Call it after the delete has
// landed, with the attributes that the caps need. It takes one round trip, and does
// its work even when ctx is cancelled. If Redis is down it is told later, and
// Release returns nil.
//
// A Release is only a reason to recount. So one that is repeated or mistaken
// admits nobody, and one that is forgotten is made up for after RecheckAfter.
func (l *CountLimiter) Release(ctx context.Context, req Request) error {
	core, start := l.core, l.core.quota.Now()
	targets, err := core.targets(ctx, core.rules.Load(), OpRelease, &req, released, nil)
	if core.cfg.Counter == nil {
		err = configErrorf("Release is for caps, and this limiter has no Counter: other limits free their room by themselves")
	}
	if err != nil {
		return core.finish(ctx, start, OpRelease, req.tenant, nil, err)
	}
	if len(targets) == 0 {
		return nil
	}
	err = core.quota.Release(ctx, start, req.tenant, targets)
	for i := range targets {
		core.prefetch.Freed(&targets[i])
		l.running.queues.Wake(targets[i].Key)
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
	readings, err := l.read(ctx, req, enforced, quota.ForAvailable)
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
// For an unlimited cap it calls Counter each time.
func (l *CountLimiter) Counters(ctx context.Context, req Request) ([]Counter, error) {
	readings, err := l.read(ctx, req, known, quota.ForUsage)
	if err != nil {
		return nil, err
	}
	counters := make([]Counter, len(readings))
	for i, r := range readings {
		counters[i] = counterOf(r.Target, r.Usage, r.Period)
	}
	return counters, nil
}

// read returns req's counters, with the shadows only if all that are known are wanted.
func (l *CountLimiter) read(ctx context.Context, req Request, which selection, q quota.Query) (readings []quota.Reading, err error) {
	core, start := l.core, l.core.quota.Now()
	targets, err := core.targets(ctx, core.rules.Load(), OpRead, &req, which, nil)
	if err == nil {
		if which != known {
			targets = quota.DropShadows(targets)
		}
		readings, err = core.quota.Read(ctx, quota.Op(OpRead), targets, q)
	}
	if err != nil {
		return nil, core.finish(ctx, start, OpRead, req.tenant, targets, err)
	}
	return readings, nil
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
	late := l.core.quota.AwaitEndings(ctx)
	return unavailable(ctx, cmp.Or(l.core.prefetch.Drain(ctx), late))
}

// Limits returns a copy of the current definitions.
func (l *CountLimiter) Limits() []Limit { return l.core.rules.Load().limits() }

// SetLimits replaces this limiter's definitions, atomically and while it serves.
// Other processes keep theirs. An invalid set is an [ErrConfig], and changes
// nothing. [Limit] says which changes keep the counters.
func (l *CountLimiter) SetLimits(limits []Limit) error { return l.core.setLimits(limits) }
