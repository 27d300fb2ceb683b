package rediscaps

import (
	"context"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// maxCensuses bounds the counts that one call takes while Redis is down.
const maxCensuses = 4

// tallyInstead asks the callbacks about counters that Redis cannot answer for.
// It passes over those that may be skipped. The caller must leave the tallies.
func (l *limiter) tallyInstead(
	ctx context.Context, start time.Time, op Op, targets []target, mustCount bool, outage error,
) ([]tally, error) {
	asked := make([]*target, 0, len(targets))
	for i := range targets {
		t := &targets[i]
		unlimited := !t.rule.dynamic && t.rule.Max == Unlimited
		needsRedis := l.cfg.RequireRedis || t.rule.Window > 0 && !t.rule.dynamic
		switch {
		case t.rule.FailOpen || t.rule.Shadow && (needsRedis || t.rule.Window > 0):
		case needsRedis && (!unlimited || mustCount && l.cfg.RequireRedis):
			return nil, fmt.Errorf("%w: %v: %w", ErrUnavailable, t.key, outage)
		default:
			asked = append(asked, t)
		}
	}
	if outage != nil {
		e := l.requestEvent(op, For(targets[0].key.Tenant), targets)
		e.Outcome, e.Err = OutcomeFallback, outage
		l.observer.emit(ctx, start, e)
	}

	all := make([]tally, len(asked))
	for i, t := range asked {
		all[i] = l.fallback.join(ctx, t, mustCount)
	}
	var good, skipped []tally
	for _, t := range all {
		err := l.awaitCensus(ctx, t)
		switch {
		case err == nil:
			good = append(good, t)
		case t.rule.Shadow && ctx.Err() == nil:
			skipped = append(skipped, t)
		default:
			l.fallback.leave(all)
			if outage == nil || isVerdict(err) || ctx.Err() != nil {
				return nil, err
			}
			return nil, fmt.Errorf("%w, and %w", err, outage)
		}
	}
	l.fallback.leave(skipped)
	return good, nil
}

func (l *limiter) awaitCensus(ctx context.Context, t tally) error {
	if t.rule.Shadow {
		var cancel context.CancelFunc
		ctx, cancel = flight.Briefly(ctx, l.cfg.Timeout)
		defer cancel()
	}
	if err := flight.Await(ctx, t.census.done); err != nil {
		return err
	}
	if t.census.err == nil && t.rule.Window > 0 && t.census.max != Unlimited {
		return fmt.Errorf("%w: %v: a window is counted in Redis alone", ErrUnavailable, t.key)
	}
	return t.census.err
}

// takeLocally decides by the callbacks.
func (l *limiter) takeLocally(ctx context.Context, start time.Time, targets []target, outage error) ([]hold, error) {
	for i := range targets {
		if t := &targets[i]; t.rule.counted && !t.rule.Shadow && !l.backlog.hasRoom(t.redisKey) {
			return nil, fmt.Errorf("%w: %w, and %w", ErrUnavailable, errBacklogFull, outage)
		}
	}
	for round := 1; ; round++ {
		tallies, err := l.tallyInstead(ctx, start, OpReserve, targets, false, outage)
		if err != nil {
			return nil, err
		}
		holds, refusal, recount := l.fallback.take(tallies, l.cfg.Lease)
		l.fallback.leave(tallies)
		if refusal == nil {
			l.markStale(targets)
			return holds, nil
		}
		if !recount || round == maxCensuses {
			return nil, refusal
		}
		outage = nil // It has been reported.
	}
}

// markStale has Redis recount, once it answers, the counters that it has missed
// a change to. A shadow admits nobody, so it adds nothing to a full backlog.
func (l *limiter) markStale(targets []target) {
	for _, t := range targets {
		if t.rule.counted && (!t.rule.Shadow || l.backlog.hasRoom(t.redisKey)) {
			l.backlog.owe(t.redisKey, debt{stale: true})
		}
	}
}
