package quota

import (
	"context"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// callbacks asks the user's database, a bounded number of questions at a time.
type callbacks struct {
	cfg *Config

	// Shadows have a pool of their own, so that a slow one starves no real limit.
	enforced, shadows fairPool
}

func newCallbacks(cfg *Config) *callbacks {
	c := &callbacks{cfg: cfg}
	c.enforced.free, c.shadows.free = cfg.MaxCallbacks, cfg.MaxCallbacks
	return c
}

// question is what one run of the callbacks is for.
type question struct {
	*Target
	mustCount bool // count a cap even if it is unlimited

	// These place a budget's period.
	now      int64
	underWay store.Period

	// beforeCount, if set, is given MaxFunc's result, which holds even if the
	// count then fails or hangs.
	beforeCount func(limit int64)
}

// ask runs the callbacks. The error is a callback's answer or an ErrUnavailable.
func (c *callbacks) ask(ctx context.Context, q question) (store.Findings, error) {
	t := q.Target
	ctx, cancel := context.WithTimeout(ctx, c.cfg.CallbackTimeout)
	defer cancel()
	pool := &c.enforced
	if t.Rule.Shadow {
		pool = &c.shadows
	}
	if pool.acquire(ctx, t.Tenant) != nil {
		return store.Findings{Outcome: store.Failed}, fmt.Errorf("%w: %v: its share of the %d of MaxCallbacks stayed busy for %v",
			ErrUnavailable, t, c.cfg.MaxCallbacks, c.cfg.CallbackTimeout)
	}

	found, err := flight.Guard(ctx, func(ctx context.Context) (found store.Findings, err error) {
		defer pool.release(t.Tenant) // Not before: a callback that overstays still loads the database.
		found = store.Findings{Outcome: store.Complete, Max: t.Rule.Max, Count: store.NoCount}
		if t.Rule.Dynamic {
			if found.Max, err = t.Rule.MaxFunc(ctx, t); err != nil {
				return found, err
			}
		}
		if !t.Rule.Kind.Periodic && (!t.Rule.Kind.Counted || found.Max == store.Unlimited && !q.mustCount) {
			return found, nil
		}
		if q.beforeCount != nil {
			q.beforeCount(found.Max)
		}
		if t.Rule.Kind.Periodic {
			err = c.countPeriod(ctx, t, &found, q.now, q.underWay)
		} else {
			found.Count, err = t.Rule.CountFunc(ctx, t, store.Period{})
		}
		return found, err
	})
	switch {
	case err == nil:
		return found, nil
	case c.cfg.IsAnswer(err):
		return store.Findings{Outcome: store.Rejected}, err
	}
	return store.Findings{Outcome: store.Failed}, fmt.Errorf("%w: %v: %w", ErrUnavailable, t, err)
}

func (c *callbacks) countPeriod(ctx context.Context, t *Target, found *store.Findings, now int64, underWay store.Period) (err error) {
	var anchor time.Time
	if t.Rule.AnchorFunc != nil {
		if anchor, err = t.Rule.AnchorFunc(ctx, t); err != nil {
			return err
		}
	}
	found.Period, found.NextEnd = t.Rule.Calendar.Period(anchor, now, underWay)
	if found.Count = 0; t.Rule.CountFunc == nil {
		return nil
	}
	found.Count, err = t.Rule.CountFunc(ctx, t, found.Period)
	if err != nil && found.Max == store.Unlimited && !c.cfg.IsAnswer(err) {
		found.Count, err = store.NoCount, nil // No decision rests on it.
	}
	return err
}
