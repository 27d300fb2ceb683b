package rediscaps

import (
	"context"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// noCount stands for a count that was not read.
const noCount = -1

// callbacks asks the user's database, a bounded number of questions at a time.
type callbacks struct {
	counter CounterFunc
	max     MaxFunc
	timeout time.Duration

	// Shadows have slots of their own, so that a slow one starves no real limit.
	slots, shadowSlots *fairSlots
}

// facts is what the callbacks say of one counter.
type facts struct{ max, count int64 }

// ask reads t's limit, and its count if it has a limit or mustCount is set. The
// error is a verdict or an ErrUnavailable. gotMax, if not nil, is given MaxFunc's
// answer before Counter is called.
func (c *callbacks) ask(ctx context.Context, t *target, mustCount bool, gotMax func(int64)) (facts, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	slots := c.slots
	if t.rule.Shadow {
		slots = c.shadowSlots
	}
	if !slots.acquire(ctx, t.key.Tenant) {
		return facts{}, fmt.Errorf("%w: %v: its tenant's share of the %d MaxCallbacks stayed busy for %v",
			ErrUnavailable, t.key, slots.size, c.timeout)
	}
	found, err := flight.Guard(ctx, func(ctx context.Context) (facts, error) {
		defer slots.release(t.key.Tenant) // Not before: a callback that overstays still loads the database.
		return c.run(ctx, t, mustCount, gotMax)
	})
	if err != nil && !isVerdict(err) {
		err = fmt.Errorf("%w: %v: %w", ErrUnavailable, t.key, err)
	}
	return found, err
}

func (c *callbacks) run(ctx context.Context, t *target, mustCount bool, gotMax func(int64)) (found facts, err error) {
	found = facts{max: t.rule.Max, count: noCount}
	if t.rule.dynamic {
		if found.max, err = c.max(ctx, t.key, t.rule.clone()); err != nil {
			return found, fmt.Errorf("MaxFunc: %w", err)
		}
		if checkMax("", found.max) != nil {
			return found, checkMax(fmt.Sprintf("MaxFunc's result for %v", t.key), found.max)
		}
	}
	if t.rule.counted && (mustCount || found.max != Unlimited) {
		if t.rule.dynamic && gotMax != nil {
			gotMax(found.max)
		}
		if found.count, err = c.counter(ctx, t.key); err != nil {
			return found, fmt.Errorf("Counter: %w", err)
		}
		if found.count < 0 || found.count > MaxAmount {
			return found, configErrorf("Counter's result for %v is %d, and must be from 0 to %d", t.key, found.count, MaxAmount)
		}
	}
	return found, nil
}
