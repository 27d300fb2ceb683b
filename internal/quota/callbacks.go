package quota

import (
	"context"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// question is what one run of the callbacks is for.
type question struct {
	store.Counter
	mustCount bool // count a cap even if it is unlimited

	// These place a budget's period.
	now      int64
	underWay store.Period

	// beforeCount, if set, is given MaxFunc's result, which holds even if the
	// count then fails or hangs.
	beforeCount func(limit int64)
}

// runCallbacks asks the user's database, a bounded number of questions at a time.
// The error is a callback's answer or an ErrUnavailable.
func (e *Engine) runCallbacks(ctx context.Context, q question) (store.Findings, error) {
	c := q.Counter
	ctx, cancel := context.WithTimeout(ctx, e.CallbackTimeout)
	defer cancel()
	pool := e.poolFor(c.Rule)
	if pool.acquire(ctx, c.Tenant) != nil {
		return store.Findings{Outcome: store.Failed}, fmt.Errorf("%w: %v: its share of the %d of MaxCallbacks stayed busy for %v",
			ErrUnavailable, c, e.MaxCallbacks, e.CallbackTimeout)
	}

	found, err := flight.Guard(ctx, func(ctx context.Context) (found store.Findings, err error) {
		defer pool.release(c.Tenant) // Not before: a callback that overstays still loads the database.
		found = store.Findings{Outcome: store.Complete, Max: c.Rule.Max, Count: store.NoCount}
		if c.Rule.Dynamic {
			if found.Max, err = c.Rule.MaxFunc(ctx, c); err != nil {
				return found, err
			}
		}
		if !c.Rule.Kind.Periodic && (!c.Rule.Kind.Counted || found.Max == store.Unlimited && !q.mustCount) {
			return found, nil
		}
		if q.beforeCount != nil {
			q.beforeCount(found.Max)
		}
		if c.Rule.Kind.Periodic {
			err = e.countPeriod(ctx, c, &found, q.now, q.underWay)
		} else {
			found.Count, err = c.Rule.CountFunc(ctx, c, store.Period{})
		}
		return found, err
	})
	switch {
	case err == nil:
		return found, nil
	case e.IsAnswer(err):
		return store.Findings{Outcome: store.Rejected}, err
	}
	return store.Findings{Outcome: store.Failed}, fmt.Errorf("%w: %v: %w", ErrUnavailable, c, err)
}

func (e *Engine) countPeriod(ctx context.Context, c store.Counter, found *store.Findings, now int64, underWay store.Period) (err error) {
	var anchor time.Time
	if c.Rule.AnchorFunc != nil {
		if anchor, err = c.Rule.AnchorFunc(ctx, c); err != nil {
			return err
		}
	}
	found.Period, found.NextEnd = c.Rule.Calendar.Period(anchor, now, underWay)
	if found.Count = 0; c.Rule.CountFunc == nil {
		return nil
	}
	found.Count, err = c.Rule.CountFunc(ctx, c, found.Period)
	if err != nil && found.Max == store.Unlimited && !e.IsAnswer(err) {
		found.Count, err = store.NoCount, nil // No decision rests on it.
	}
	return err
}
