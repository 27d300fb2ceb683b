package rediscaps

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// SizeConfig configures a [SizeLimiter]. Its fields mean what those of
// [CountConfig] do, and have the same defaults.
type SizeConfig struct {
	// Limits are the definitions, with Max in bytes. A Window or FailOpen makes
	// no sense for a size, and is an [ErrConfig].
	Limits []Limit

	// MaxFunc, if set, gives each tenant its own limit.
	MaxFunc MaxFunc

	RefreshEvery    time.Duration // A lowered limit holds after this; 1 min.
	RecheckAfter    time.Duration // A raised limit holds after this; 5 s.
	Timeout         time.Duration // The longest wait for Redis; 500 ms.
	CallbackTimeout time.Duration // The deadline for MaxFunc; 10 s.
	MaxCallbacks    int           // The most calls of MaxFunc at once; 32.

	// ErrorHandler answers the requests that Middleware turns away. The default
	// is [WriteError].
	ErrorHandler func(http.ResponseWriter, *http.Request, error)

	// Observer, if set, is told of every [Event].
	Observer func(context.Context, Event)
}

// SizeLimiter caps how large one entity may be. For a tenant's total bytes, use
// a [CountLimiter] with [Request.N] and a Counter that sums. The amounts of a
// Request mean nothing here.
//
// Use [SizeLimiter.Check] for a size that is known, [SizeLimiter.Reader] for a
// stream and [SizeLimiter.Middleware] for request bodies. Each takes one round
// trip to read MaxFunc's cached result, and none if there is no MaxFunc. While
// Redis is down it asks MaxFunc, and if that fails too it fails closed, with
// [ErrUnavailable].
//
// A SizeLimiter is safe for concurrent use. It borrows its client, needs no
// Close, and keeps no goroutine while it is idle and Redis is well.
type SizeLimiter struct{ core *limiter }

// NewSizeLimiter checks cfg and returns a limiter, as [NewCountLimiter] does.
func NewSizeLimiter(client redis.UniversalClient, cfg SizeConfig) (*SizeLimiter, error) {
	core, err := newLimiter(client, StoreSize, kindSize, CountConfig{
		Limits: cfg.Limits, MaxFunc: cfg.MaxFunc, RefreshEvery: cfg.RefreshEvery, RecheckAfter: cfg.RecheckAfter,
		Timeout: cfg.Timeout, CallbackTimeout: cfg.CallbackTimeout, MaxCallbacks: cfg.MaxCallbacks,
		ErrorHandler: cfg.ErrorHandler, Observer: cfg.Observer,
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
	start := l.core.observer.start()
	if size < 0 {
		return l.core.fail(ctx, start, OpCheck, req, nil, invalidErrorf("the size %d is negative", size))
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
func (l *SizeLimiter) limits(ctx context.Context, op Op, req Request, size int64) ([]reading, error) {
	core, start := l.core, l.core.observer.start()
	targets, err := core.targets(ctx, op, req, enforced)
	if err != nil {
		return nil, core.fail(ctx, start, op, req, nil, err)
	}
	if op == OpRead {
		targets = slices.DeleteFunc(targets, func(t target) bool { return t.rule.Shadow })
	}
	for i := range targets {
		targets[i].amount = size
	}
	if core.cfg.MaxFunc == nil {
		readings := make([]reading, len(targets))
		for i := range targets {
			readings[i] = reading{target: &targets[i], Counter: Counter{Key: targets[i].key, Max: targets[i].rule.Max}}
		}
		return readings, nil
	}
	readings, err := core.readOrAsk(ctx, op, targets, query{need: needRoom})
	if err != nil {
		return nil, core.fail(ctx, start, op, req, targets, err)
	}
	return readings, nil
}

// strictest returns the least limit that is no shadow, or nil.
func strictest(readings []reading) (least *reading) {
	for i := range readings {
		if r := &readings[i]; !r.target.rule.Shadow && (least == nil || r.Max < least.Max) {
			least = r
		}
	}
	return least
}

func largestSize(readings []reading) int64 {
	if least := strictest(readings); least != nil {
		return least.Max
	}
	return Unlimited
}

// judge gives the verdict on a size, and tells the observer.
func (l *SizeLimiter) judge(ctx context.Context, start time.Time, readings []reading, size int64) error {
	report := func(r *reading, outcome Outcome, err error) {
		l.core.observer.emit(ctx, start, Event{
			Op: OpCheck, Outcome: outcome, Counter: r.Counter, Shadow: r.target.rule.Shadow, Amount: size, Err: err,
		})
	}
	if least := strictest(readings); least != nil && size > least.Max {
		err := &SizeError{Key: least.Key, Max: least.Max, Size: size}
		report(least, OutcomeRefused, err)
		return err
	}
	for i := range readings {
		if r := &readings[i]; size > r.Max {
			report(r, OutcomeShadowRefused, nil)
		} else {
			report(r, OutcomeGranted, nil)
		}
	}
	return nil
}
