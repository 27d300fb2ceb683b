package quota

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// maxLocalCounts bounds the counts that one call takes while the store is down.
const maxLocalCounts = 4

// fallback stands in for the store while it is down. A counter is then a fresh
// count from the callbacks, plus what this process has in flight.
type fallback struct {
	cfg       *Config
	callbacks *callbacks
	outbox    *outbox
	ledgers   ledgers
}

// outagePolicy is what a limit does while the store is down.
type outagePolicy int

const (
	askCallbacks outagePolicy = iota // they decide
	askForLimit                      // only an unlimited counter lets a request pass
	skipLimit
	failClosed
)

func (f *fallback) policy(r *Rule, mustCount bool) outagePolicy {
	needsStore := r.Kind.Metered || r.Kind.Slots
	unlimited := !r.Dynamic && r.Max == store.Unlimited
	switch {
	case r.FailOpen && r.CountFunc != nil:
		return askCallbacks
	case r.FailOpen || r.Shadow && (needsStore || f.cfg.RequireStore):
		return skipLimit
	case f.cfg.RequireStore && (mustCount || !unlimited), needsStore && !r.Dynamic && !unlimited:
		return failClosed
	case needsStore:
		return askForLimit
	}
	return askCallbacks
}

// count asks the callbacks about counters that the store cannot answer for. It
// leaves out those that may be skipped. The caller must close the waiters' ledgers.
// outage is nil if the observer has been told of it.
func (f *fallback) count(ctx context.Context, op Op, start time.Time, targets []Target, mustCount bool, outage error) ([]countWaiter, error) {
	for i := range targets {
		if f.policy(targets[i].Rule, mustCount) == failClosed {
			return nil, fmt.Errorf("%w: %v: %w", ErrUnavailable, &targets[i], outage)
		}
	}
	if outage != nil {
		e := RequestEvent(op, start, targets[0].Tenant, targets)
		e.Outcome, e.Err = outcomeFallback, outage
		f.cfg.emit(ctx, e)
	}

	var all, counted, skipped []countWaiter
	for i := range targets {
		if t := &targets[i]; f.policy(t.Rule, mustCount) != skipLimit {
			all = append(all, f.join(ctx, t, mustCount))
		}
	}
	for _, w := range all {
		switch err := f.await(ctx, &w); {
		case err == nil:
			counted = append(counted, w)
		case w.Rule.Shadow && ctx.Err() == nil:
			skipped = append(skipped, w)
		default:
			f.ledgers.close(all)
			if outage == nil || f.cfg.IsAnswer(err) || ctx.Err() != nil {
				return nil, err
			}
			return nil, fmt.Errorf("%w, and %w", err, outage)
		}
	}
	f.ledgers.close(skipped)
	return counted, nil
}

// join asks for a count that starts after this call.
func (f *fallback) join(ctx context.Context, t *Target, mustCount bool) countWaiter {
	book := f.ledgers.open(t.Key)
	ctx = detach(ctx)
	run := book.counts.JoinNext(countKey{rule: t.Rule, mustCount: mustCount}, func() (c localCount) {
		c.endedBefore = f.ledgers.ended(book)
		c.Findings, c.err = f.callbacks.ask(ctx, question{Target: t, mustCount: mustCount, now: time.Now().UnixMilli()})
		return c
	})
	return countWaiter{Target: t, ledger: book, run: run}
}

func (f *fallback) await(ctx context.Context, w *countWaiter) (err error) {
	if w.Rule.Shadow {
		var cancel context.CancelFunc
		ctx, cancel = flight.Briefly(ctx, f.cfg.Timeout)
		defer cancel()
	}
	w.noteDelay()
	if w.count, err = w.run.Wait(ctx); err != nil {
		return err
	}
	if w.count.err == nil && w.count.Max != store.Unlimited && f.policy(w.Rule, false) == askForLimit {
		return fmt.Errorf("%w: %v: a %s limit is counted in Redis alone", ErrUnavailable, w.Target, w.Rule.Kind.Name)
	}
	return w.count.err
}

// errStoreIsBack ends a wait for a turn after which the store can decide again.
var errStoreIsBack = errors.New("the outage has ended")

// take decides a request by the callbacks.
func (f *fallback) take(ctx context.Context, req *Request, targets []Target, outage error) ([]Hold, error) {
	for i := range targets {
		if t := &targets[i]; t.Rule.Kind.Counted && !t.Rule.Shadow && !f.outbox.hasRoomFor(t) {
			return nil, fmt.Errorf("%w: %v: %d counters already wait to be recounted, and %w", ErrUnavailable, t, maxStaleCounters, outage)
		}
	}
	var opened []countWaiter
	turns := make(map[*ledger]*turn) // A grant takes those that it needs.
	defer func() {
		for _, t := range turns {
			t.end()
		}
		f.ledgers.close(opened)
	}()
	for refusals := 0; ; outage = nil {
		waiters, err := f.count(ctx, OpReserve, req.Start, targets, false, outage)
		if err != nil {
			return nil, err
		}
		opened = append(opened, waiters...)
		switch d := f.ledgers.take(waiters, turns); {
		case d.awaited != nil:
			if err := f.awaitTurn(ctx, req, d.awaited, d.refusal); err != nil {
				return nil, err
			}
		case d.refusal == nil:
			return f.noteGrant(targets, d.holds), nil
		default:
			if refusals++; !d.recount || refusals == maxLocalCounts {
				return nil, d.refusal
			}
		}
	}
}

// awaitTurn returns the refusal if the request's Wait ends first.
func (f *fallback) awaitTurn(ctx context.Context, req *Request, t *turn, refusal *Refusal) error {
	refusal.Target.noteDelay()
	patience, cancel := req.patience(ctx)
	defer cancel()
	if flight.Await(patience, t.begun) != nil {
		return req.gaveUp(ctx, refusal)
	}
	if f.cfg.Store.Read(ctx, []store.Claim{refusal.Target.claim()}) == nil {
		return errStoreIsBack
	}
	return nil
}

// noteGrant queues a stale mark for each cap, since the store has not seen the grant.
func (f *fallback) noteGrant(targets []Target, holds []Hold) []Hold {
	for i := range targets {
		switch t := &targets[i]; {
		case t.Rule.Kind.Counted && f.outbox.hasRoomFor(t):
			f.outbox.markStale(t)
		case t.Rule.Kind.Periodic && !slices.ContainsFunc(holds, func(h Hold) bool { return h.Target == t }):
			holds = append(holds, EmptyHold(t)) // A budget that was skipped is still charged at the end.
		}
	}
	for i := range holds {
		holds[i].unseen = true
	}
	return holds
}

// read returns the counters as the callbacks see them.
func (f *fallback) read(ctx context.Context, op Op, start time.Time, targets []Target, mustCount bool, outage error) ([]Reading, error) {
	waiters, err := f.count(ctx, op, start, targets, mustCount, outage)
	if err != nil {
		return nil, err
	}
	defer f.ledgers.close(waiters)
	return f.ledgers.readings(waiters), nil
}

// countAlone reads a cap with nothing added for creates in flight: each of this
// process's is checked when it commits.
func (f *fallback) countAlone(ctx context.Context, t *Target) (Reading, error) {
	w := f.join(ctx, t, false)
	defer f.ledgers.close([]countWaiter{w})
	err := f.await(ctx, &w)
	return Reading{Target: t, Usage: store.Usage{Max: w.count.Max, Used: max(0, w.count.Count)}}, err
}
