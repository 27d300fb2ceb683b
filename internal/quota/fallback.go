package quota

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// While the store is down, a counter is a fresh count from the callbacks, plus what this
// process has in flight, which its ledger knows.

// maxLocalCounts bounds the counts that one call takes while the store is down.
const maxLocalCounts = 4

// outagePolicy is what a limit does while the store is down.
type outagePolicy int

const (
	askCallbacks outagePolicy = iota // they decide
	askForLimit                      // only an unlimited counter lets a request pass
	skipLimit
	failClosed
)

func (e *Engine) policy(r *store.Rule, mustCount bool) outagePolicy {
	needsStore := r.Kind.Metered || r.Kind.Slots
	unlimited := !r.Dynamic && r.Max == store.Unlimited
	switch {
	case r.FailOpen && r.CountFunc != nil:
		return askCallbacks
	case r.FailOpen || !binding(r) && (needsStore || e.RequireStore):
		return skipLimit
	case e.RequireStore && (mustCount || !unlimited), needsStore && !r.Dynamic && !unlimited:
		return failClosed
	case needsStore:
		return askForLimit
	}
	return askCallbacks
}

// count asks the callbacks about counters that the store cannot answer for, and marks
// those that may be skipped. The caller must close the waiters' ledgers. event is told
// to the observer if it has an Err, which is then the outage.
func (e *Engine) count(ctx context.Context, parts []store.Part, q Query, event Event) ([]countWaiter, error) {
	outage := event.Err
	for i := range parts {
		if e.policy(parts[i].Rule, q.mustCount) == failClosed {
			return nil, fmt.Errorf("%w: %v: %w", ErrUnavailable, parts[i].Counter, outage)
		}
	}
	if outage != nil {
		e.Emit(ctx, event)
	}
	defer e.emitNotices(ctx)

	var all, counted, skipped []countWaiter
	for i := range parts {
		p := &parts[i]
		if p.Skipped = e.policy(p.Rule, q.mustCount) == skipLimit; !p.Skipped {
			all = append(all, e.joinCount(ctx, p, q.mustCount))
		}
	}
	for _, w := range all {
		q.waiter.noteDelay(w.Counter)
		switch err := e.awaitCount(ctx, &w); {
		case err == nil:
			counted = append(counted, w)
		case !binding(w.Rule) && ctx.Err() == nil:
			w.Skipped, skipped = true, append(skipped, w)
		default:
			e.ledgers.close(all)
			if outage == nil || e.IsAnswer(err) || ctx.Err() != nil {
				return nil, err
			}
			return nil, fmt.Errorf("%w, and %w", err, outage)
		}
	}
	e.ledgers.close(skipped)
	return counted, nil
}

func fallbackEvent(op Op, start time.Duration, parts []store.Part, outage error) Event {
	event := RequestEvent(op, start, parts[0].Tenant, parts)
	event.Outcome, event.Err = outcomeFallback, outage
	return event
}

// joinCount asks for a count that starts after this call.
func (e *Engine) joinCount(ctx context.Context, p *store.Part, mustCount bool) countWaiter {
	book, counter := e.ledgers.open(p.Key()), p.Counter
	ctx = detach(ctx)
	run := book.counts.JoinNext(countKey{rule: p.Rule, mustCount: mustCount}, func() (c localCount) {
		c.endedBefore = e.ledgers.ended(book)
		c.Findings, c.err = e.runCallbacks(ctx, question{Counter: counter, mustCount: mustCount, now: time.Now().UnixMilli()})
		return c
	})
	return countWaiter{Part: p, ledger: book, run: run}
}

func (e *Engine) awaitCount(ctx context.Context, w *countWaiter) (err error) {
	ctx, cancel := e.patienceFor(ctx, w.Rule)
	defer cancel()
	if w.count, err = w.run.Wait(ctx); err != nil {
		return err
	}
	if w.count.err == nil && w.count.Max != store.Unlimited && e.policy(w.Rule, false) == askForLimit {
		return fmt.Errorf("%w: %v: a %s limit is counted in Redis alone", ErrUnavailable, w.Counter, w.Rule.Kind.Name)
	}
	return w.count.err
}

// errStoreIsBack ends a wait for a turn after which the store can decide again.
var errStoreIsBack = errors.New("the outage has ended")

// takeInOutage decides a request by the callbacks.
func (e *Engine) takeInOutage(ctx context.Context, req *Request, parts []store.Part, outage error) error {
	for _, p := range parts {
		if p.Rule.Kind.Counted && binding(p.Rule) && !e.outbox.hasRoomFor(p.Counter) {
			return fmt.Errorf("%w: %v: %d counters already wait to be recounted, and %w", ErrUnavailable, p.Counter, maxStaleCounters, outage)
		}
	}
	var opened []countWaiter
	turns := make(map[*ledger]*turn) // A grant takes those that it needs.
	defer func() {
		for _, t := range turns {
			t.end()
		}
		e.ledgers.close(opened)
	}()
	for refusals := 0; ; outage = nil {
		waiters, err := e.count(ctx, parts, Query{waiter: req.waiter}, fallbackEvent(OpReserve, req.Start, parts, outage))
		if err != nil {
			return err
		}
		opened = append(opened, waiters...)
		switch d := e.ledgers.take(waiters, turns, req.Lease); {
		case d.awaited != nil:
			if err := e.awaitTurn(ctx, req, d.awaited, d.refusal); err != nil {
				return err
			}
		case d.refusal == nil:
			e.noteUnseen(parts)
			return nil
		default:
			if refusals++; !d.recount || refusals == maxLocalCounts {
				return d.refusal
			}
		}
	}
}

// awaitTurn returns the refusal if the request's Wait ends first.
func (e *Engine) awaitTurn(ctx context.Context, req *Request, t *turn, refusal *store.Refusal) error {
	if err := req.waiter.bound(ctx, refusal, func(ctx context.Context) error { return flight.Await(ctx, t.begun) }); err != nil {
		return err
	}
	if e.Store.Read(ctx, store.Step{Parts: []store.Part{{Counter: refusal.Counter}}}) == nil {
		return errStoreIsBack
	}
	return nil
}

// noteUnseen follows a grant that the store has not seen. Its caps are marked stale, and
// its budgets are charged at the end, also those that were skipped.
func (e *Engine) noteUnseen(parts []store.Part) {
	for i := range parts {
		p := &parts[i]
		if p.Source == nil {
			p.Usage = store.Usage{Max: store.Unlimited}
		}
		if p.Rule.Kind.Counted && e.outbox.hasRoomFor(p.Counter) {
			e.outbox.markStale(p.Counter)
		} else if p.Rule.Kind.Periodic {
			p.Skipped, p.Lost = false, p.Source == nil
		}
	}
}

// readInOutage sets the parts' states as the callbacks see them.
func (e *Engine) readInOutage(ctx context.Context, op Op, start time.Duration, parts []store.Part, mustCount bool, outage error) error {
	waiters, err := e.count(ctx, parts, Query{mustCount: mustCount}, fallbackEvent(op, start, parts, outage))
	e.ledgers.read(waiters)
	e.ledgers.close(waiters)
	return err
}

// countAlone reads a cap with nothing added for creates in flight: each of this
// process's is checked when it commits.
func (e *Engine) countAlone(ctx context.Context, c store.Counter) (store.Usage, error) {
	w := e.joinCount(ctx, &store.Part{Counter: c}, false)
	defer e.ledgers.close([]countWaiter{w})
	err := e.awaitCount(ctx, &w)
	return store.Usage{Max: w.count.Max, Used: max(0, w.count.Count)}, err
}
