package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/rediscaps/rediscaps"
)

const (
	// smallMax is the limit that a flood of refusals runs into.
	smallMax = 3

	prefetch = time.Second

	// Blocks grow with the demand seen, so the first ones must have ended before the timing.
	prefetchWarmUp = 2 * prefetch
)

var (
	capLimit     = rediscaps.Limit{Namespace: "shop", Name: "projects", Max: roomy}
	windowLimit  = rediscaps.Limit{Namespace: "shop", Name: "calls", Max: roomy, Window: time.Hour}
	slidingLimit = rediscaps.Limit{Namespace: "shop", Name: "calls", Max: roomy, Window: time.Hour, Sliding: true}
	bucketLimit  = rediscaps.Limit{Namespace: "shop", Name: "calls", Max: roomy, Window: time.Hour, Refill: true}
	budgetLimit  = rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: rediscaps.MaxAmount, Period: rediscaps.Month, Unit: "tokens"}
	smallWindow  = rediscaps.Limit{Namespace: "shop", Name: "calls", Max: smallMax, Window: time.Hour}
)

// ours is a contender made of a CountLimiter with one limit.
type ours struct {
	limit rediscaps.Limit
	build limiterBuilder                                                          // onRedis if nil
	call  func(*rediscaps.CountLimiter, context.Context, rediscaps.Request) error // doNothing if nil
}

type limiterBuilder func(*env, rediscaps.CountConfig) (*rediscaps.CountLimiter, error)

func onRedis(e *env, cfg rediscaps.CountConfig) (*rediscaps.CountLimiter, error) {
	return rediscaps.NewCountLimiter(e.goRedis(), cfg)
}

func inProcess(_ *env, cfg rediscaps.CountConfig) (*rediscaps.CountLimiter, error) {
	return rediscaps.NewLocalCountLimiter(cfg)
}

func prefetching(e *env, cfg rediscaps.CountConfig) (*rediscaps.CountLimiter, error) {
	cfg.Prefetch = prefetch
	limits, err := onRedis(e, cfg)
	if err != nil {
		return nil, err
	}
	// Otherwise the blocks would be given back during the next contender's run.
	e.closers = append(e.closers, func() {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		if err := limits.Drain(ctx); err != nil {
			log.Println("after the run:", err)
		}
	})
	return limits, nil
}

func (o ours) open(_ context.Context, e *env) (operation, error) {
	if o.build == nil {
		o.build = onRedis
	}
	if o.call == nil {
		o.call = doNothing
	}
	limits, err := o.build(e, e.complete(rediscaps.CountConfig{}, o.limit))
	return func(ctx context.Context, tenant int) error {
		return o.call(limits, ctx, rediscaps.For(e.tenants[tenant]))
	}, err
}

// doNothing is a whole Do: a reservation, an empty create and a commit.
func doNothing(limits *rediscaps.CountLimiter, ctx context.Context, req rediscaps.Request) error { //nolint:revive // the shape of a method expression
	return limits.Do(ctx, req, createNothing)
}

// doAndReport is what a gateway runs: it reserves an estimate, and pays for less.
func doAndReport(limits *rediscaps.CountLimiter, ctx context.Context, req rediscaps.Request) error { //nolint:revive // as doNothing
	return limits.Do(ctx, req.NFor(budgetLimit.Unit, 4000), func(ctx context.Context) error {
		return limits.Report(ctx, budgetLimit.Unit, 1500)
	})
}

func createNothing(context.Context) error { return nil }

// complete gives cfg the limit, the Observer, and callbacks that are true of work that writes nothing.
func (e *env) complete(cfg rediscaps.CountConfig, limit rediscaps.Limit) rediscaps.CountConfig {
	cfg.Limits = []rediscaps.Limit{limit}
	cfg.Observer = e.events.observer()
	cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) {
		e.sourceReads.Add(1)
		return 0, nil
	}
	if limit.Period != "" {
		// Its calls do not void a run: a budget may recount for the calls that were under way at its first count.
		cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return 0, nil }
	}
	return cfg
}

// countLimiter returns a limiter on Redis with one cap.
func (e *env) countLimiter(cfg rediscaps.CountConfig, room int64) (*rediscaps.CountLimiter, error) {
	limit := capLimit
	limit.Max = room
	return onRedis(e, e.complete(cfg, limit))
}

// eventCounter is the Observer of our contenders. Like a metric, it is one count that all callers share.
type eventCounter struct {
	_       cpu.CacheLinePad // Counting must not slow the reads of its neighbours in memory.
	count   atomic.Int64
	_       cpu.CacheLinePad
	inUse   bool
	trouble atomic.Pointer[error]
}

// observer returns nil for a nil eventCounter.
func (c *eventCounter) observer() func(context.Context, rediscaps.Event) {
	if c == nil {
		return nil
	}
	c.inUse = true
	return func(_ context.Context, event rediscaps.Event) {
		c.count.Add(1)
		if event.Outcome == rediscaps.OutcomeFallback || event.Outcome == rediscaps.OutcomeFailed {
			err := fmt.Errorf("the Observer was told of %s, %s: %w", event.Op, event.Outcome, event.Err)
			c.trouble.CompareAndSwap(nil, &err)
		}
	}
}

// check voids a run with a failure that its callers did not see, or with no events.
func (c *eventCounter) check() error {
	if c == nil || !c.inUse {
		return nil
	}
	if err := c.trouble.Load(); err != nil {
		return *err
	}
	if c.count.Load() == 0 {
		return errors.New("the Observer was never called")
	}
	return nil
}
