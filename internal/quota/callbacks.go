package quota

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/credit"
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
	credits  store.CreditLog
	locked   bool // a recount asks, and not the fallback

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
		if c.Rule.MaxFunc != nil {
			if found.Max, err = c.Rule.MaxFunc(ctx, c); err != nil {
				return found, err
			}
		}
		if !c.Rule.Kind.Periodic && (!c.Rule.Kind.Counted || found.Max == store.Unlimited && !q.mustCount) {
			return found, nil
		}
		if c.Rule.Kind.Periodic {
			err = e.countPeriod(ctx, &q, &found)
			return found, err
		}
		if q.beforeCount != nil {
			q.beforeCount(found.Max)
		}
		found.Count, err = c.Rule.CountFunc(ctx, c, store.Period{})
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

func (e *Engine) countPeriod(ctx context.Context, q *question, found *store.Findings) (err error) {
	var (
		c, rule = q.Counter, q.Rule
		anchor  time.Time
		credits []store.Credit
	)
	if rule.CreditFunc != nil {
		if credits, err = rule.CreditFunc(ctx, c, q.now); err != nil {
			return err
		}
		found.Credits = new(store.CreditTerms)
	}
	hasCredits := len(credits) > 0 || q.credits.Ledger != ""
	if q.beforeCount != nil && !hasCredits { // Otherwise the limit depends on the count.
		q.beforeCount(found.Max)
	}
	if rule.AnchorFunc != nil {
		if anchor, err = rule.AnchorFunc(ctx, c); err != nil {
			return err
		}
	}
	found.Period, found.NextEnd = rule.Calendar.Period(anchor, q.now, q.underWay)
	if found.Count = 0; rule.CountFunc != nil {
		found.Count, err = rule.CountFunc(ctx, c, found.Period)
	}
	if err != nil && found.Max == store.Unlimited && !hasCredits && !e.IsAnswer(err) {
		found.Count, err = store.NoCount, nil // No decision rests on it.
	}
	if err != nil || !hasCredits {
		return err
	}
	return e.settleCredits(ctx, q, found, anchor, credits)
}

var errRebuilt = errors.New("rediscaps: the store had no record of what a budget's credits have given, so that was " +
	"worked out from SpentFunc, under today's allowance")

func (e *Engine) settleCredits(ctx context.Context, q *question, found *store.Findings, anchor time.Time, credits []store.Credit) error {
	recount := credit.Recount{
		Now: q.now, Period: found.Period, Allowance: found.Max, Credits: credits, Count: found.Count,
		Stored: q.credits, Counted: q.underWay.End != 0,
		PeriodAt: func(at int64) store.Period {
			period, _ := q.Rule.Calendar.Period(anchor, at, store.Period{})
			return period
		},
	}
	if q.underWay.Start < found.Period.Start {
		recount.Stored.Used = 0 // It came in a period that is over.
	}
	if q.Rule.CountFunc != nil {
		recount.Spent = func(span store.Period) (int64, error) { return q.Rule.CountFunc(ctx, q.Counter, span) }
	}
	rebuilt, err := recount.Settle(found)
	if rebuilt && q.locked {
		e.Notice(q.Counter, errRebuilt)
	}
	return err
}
