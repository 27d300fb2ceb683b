package rediscaps

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// SizeConfig configures a [SizeLimiter]. Its fields mean what those of
// [CountConfig] do, and have the same defaults.
type SizeConfig struct {
	// Limits are the definitions, with Max in bytes. A Window, Concurrent, a
	// Period or a Unit makes no sense for a size, and is an [ErrConfig].
	Limits []Limit

	// MaxFunc, if set, gives each tenant its own limit.
	MaxFunc MaxFunc

	RefreshEvery    time.Duration // A lowered limit holds after this; 1 min.
	RecheckAfter    time.Duration // A raised limit holds after this; 5 s.
	Timeout         time.Duration // The longest wait for Redis; 500 ms.
	CallbackTimeout time.Duration // The deadline for PlanFunc and MaxFunc; 10 s.
	MaxCallbacks    int           // The most calls of them at once; 32.

	// ErrorHandler answers the requests that Middleware turns away. The default
	// is [WriteError].
	ErrorHandler func(http.ResponseWriter, *http.Request, error)

	// Observer, if set, is told of every [Event]. Without one, warnings and errors
	// go to [log/slog.Default], a few lines a minute.
	Observer func(context.Context, Event)

	// PlanFunc names each tenant's plan. It is required if any limit has Plans.
	PlanFunc PlanFunc
}

// SizeLimiter caps how large one entity may be. For a tenant's total bytes, use
// a [CountLimiter] with [Request.N] and a Counter that sums. The amounts of a
// Request mean nothing here.
//
// Use [SizeLimiter.Check] for a size that is known, [SizeLimiter.Reader] for a
// stream and [SizeLimiter.Middleware] for request bodies. Each takes one round
// trip to read the cached result of PlanFunc and MaxFunc, and none if it needs
// neither. While Redis is down it asks them, and if that fails too it fails closed,
// with [ErrUnavailable].
//
// A SizeLimiter is safe for concurrent use. It borrows its client, needs no
// Close, and keeps no goroutine while it is idle and Redis is well.
type SizeLimiter struct{ core *limiter }

// NewSizeLimiter checks cfg and returns a limiter, as [NewCountLimiter] does.
func NewSizeLimiter(client redis.UniversalClient, cfg SizeConfig) (*SizeLimiter, error) {
	if err := checkLimiterClient(client); err != nil {
		return nil, err
	}
	return newSizeLimiter(client, cfg)
}

// NewLocalSizeLimiter is [NewSizeLimiter] with no Redis: it keeps MaxFunc's results
// in memory. See [NewLocalCountLimiter].
func NewLocalSizeLimiter(cfg SizeConfig) (*SizeLimiter, error) { return newSizeLimiter(nil, cfg) }

func newSizeLimiter(client redis.UniversalClient, cfg SizeConfig) (*SizeLimiter, error) {
	core, err := newLimiter(client, StoreSize, CountConfig{
		Limits: cfg.Limits, MaxFunc: cfg.MaxFunc, RefreshEvery: cfg.RefreshEvery, RecheckAfter: cfg.RecheckAfter,
		Timeout: cfg.Timeout, CallbackTimeout: cfg.CallbackTimeout, MaxCallbacks: cfg.MaxCallbacks,
		ErrorHandler: cfg.ErrorHandler, Observer: cfg.Observer, PlanFunc: cfg.PlanFunc,
	})
	if err != nil {
		return nil, err
	}
	return &SizeLimiter{core: core}, nil
}

// Max returns the largest size allowed: the least over the limits that apply to
// req, or [Unlimited] if none does. It reads a limit again after RecheckAfter,
// since its caller may refuse by it.
func (l *SizeLimiter) Max(ctx context.Context, req Request) (int64, error) {
	readings, err := l.limits(ctx, OpRead, req, Unlimited)
	if err != nil {
		return 0, err
	}
	return largestSize(readings), nil
}

// Check returns nil if size is allowed, and a [*SizeError] if it is too large.
// A negative size, such as an unknown Content-Length, is an [ErrInvalid].
func (l *SizeLimiter) Check(ctx context.Context, req Request, size int64) error {
	start := l.core.engine.Now()
	if size < 0 {
		return l.core.finish(ctx, start, OpCheck, req.tenant, nil, invalidErrorf("the size %d is negative", size))
	}
	readings, err := l.limits(ctx, OpCheck, req, size)
	if err != nil {
		return err
	}
	return l.judge(ctx, start, readings, size)
}

// Refresh reads the limits that apply to req again, for all processes, as
// [CountLimiter.Refresh] does.
func (l *SizeLimiter) Refresh(ctx context.Context, req Request) error {
	return l.core.refresh(ctx, req)
}

// Limits returns a copy of the current definitions.
func (l *SizeLimiter) Limits() []Limit { return l.core.rules.Load().limits() }

// SetLimits replaces the definitions, as [CountLimiter.SetLimits] does.
func (l *SizeLimiter) SetLimits(limits []Limit) error { return l.core.setLimits(limits) }

// limits reads the limits that apply to req, and rechecks any that size passes.
func (l *SizeLimiter) limits(ctx context.Context, op Op, req Request, size int64) ([]store.Part, error) {
	core, start := l.core, l.core.engine.Now()
	parts, err := core.match(ctx, core.rules.Load(), op, &req, enforced, nil)
	if err != nil {
		return nil, core.finish(ctx, start, op, req.tenant, nil, err)
	}
	if op == OpRead {
		parts = quota.DropShadows(parts)
	}
	for i := range parts {
		parts[i].Amount, parts[i].Usage.Max = size, parts[i].Rule.Max
	}
	if !slices.ContainsFunc(parts, func(p store.Part) bool { return p.Rule.Dynamic }) {
		slices.SortFunc(parts, func(a, b store.Part) int { return a.Rule.Position - b.Rule.Position })
		return parts, nil
	}
	readings, err := core.engine.Read(ctx, quota.Op(op), parts, quota.ForRoom)
	if err != nil {
		return nil, core.finish(ctx, start, op, req.tenant, parts, err)
	}
	return readings, nil
}

// strictest returns the least limit that is no shadow, or nil.
func strictest(readings []store.Part) (least *store.Part) {
	for i := range readings {
		if r := &readings[i]; !r.Rule.Shadow && (least == nil || r.Usage.Max < least.Usage.Max) {
			least = r
		}
	}
	return least
}

func largestSize(readings []store.Part) int64 {
	if least := strictest(readings); least != nil {
		return least.Usage.Max
	}
	return Unlimited
}

// judge decides on a size, and tells the observer.
func (l *SizeLimiter) judge(ctx context.Context, start time.Duration, readings []store.Part, size int64) error {
	report := func(r *store.Part, outcome Outcome, err error) {
		l.core.observe(ctx, quota.Event{
			Op: quota.Op(OpCheck), Outcome: quota.Outcome(outcome), Start: start, Counter: r.Counter, Usage: store.Usage{Max: r.Usage.Max}, Amount: size, Err: err,
		})
	}
	if least := strictest(readings); least != nil && size > least.Usage.Max {
		err := &SizeError{Key: keyOf(least.Counter), Max: least.Usage.Max, Size: size}
		report(least, OutcomeRefused, err)
		return err
	}
	for i := range readings {
		if r := &readings[i]; size > r.Usage.Max {
			report(r, OutcomeShadowRefused, nil)
		} else {
			report(r, OutcomeGranted, nil)
		}
	}
	return nil
}
