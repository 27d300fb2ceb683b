package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

var errCommitLate = fmt.Errorf("%w: %w: %w", ErrOverrun, ErrUnavailable, context.DeadlineExceeded)

// end applies the parts' actions, each at its source, and reports op to the observer.
// With mayDefer, a commit that frees no room need not be waited for.
func (e *Engine) end(ctx context.Context, op Op, parts []store.Part, mayDefer bool) error {
	var held, unsettled bool
	for i := range parts {
		p := &parts[i]
		if held = held || p.Action != store.None || p.Ticket.Held(); p.Source != nil {
			_ = p.Source.Apply(ctx, store.Step{Parts: parts[i : i+1]}) // Only the store can fail.
		}
		unsettled = unsettled || isUnsettled(p)
	}
	if !unsettled {
		if e.noteFreed(parts); held {
			e.reportEnd(ctx, InMemory, op, &parts[0], nil)
		}
		return nil
	}
	start := e.Now()
	switch {
	case mayDefer && e.blocks != nil && e.settleLater(ctx, start, op, parts):
		return nil
	case !e.mayOutlast(ctx):
		return e.settle(ctx, start, op, parts, nil) // This spares the usual case a goroutine.
	}

	var confirmed atomic.Bool
	own := slices.Clone(parts) // The caller may use its memory again.
	confirmed.Store(!slices.ContainsFunc(parts, needsConfirming))
	err := e.finish(ctx, errCommitLate, func(ctx context.Context) error { return e.settle(ctx, start, op, own, &confirmed) })
	if errors.Is(err, errCommitLate) && confirmed.Load() {
		return nil
	}
	return err
}

// isUnsettled reports whether the store must be told of the part, or a cap checked for it.
func isUnsettled(p *store.Part) bool { return p.Action != store.None || p.Lost && p.Rule.Kind.Counted }

// needsConfirming reports whether something was created that could pass a cap.
func needsConfirming(p store.Part) bool {
	return p.Rule.Kind.Counted && binding(p.Rule) && p.Used > 0 && (p.Ticket.Leased || p.Lost)
}

// finish is [flight.Finish] for work that Drain waits for.
func (e *Engine) finish(ctx context.Context, late error, work func(context.Context) error) error {
	if late == nil && e.Durable {
		late = unwritten(fmt.Errorf("%w in time: %w", store.ErrUnwritten, context.DeadlineExceeded))
	}
	e.background.Add(1)
	return flight.Finish(ctx, late, func(ctx context.Context) error {
		defer e.background.Add(-1)
		return work(ctx)
	})
}

// mayOutlast reports whether a call of the store can take longer than the caller has.
func (e *Engine) mayOutlast(ctx context.Context) bool {
	if e.LongestCall == 0 {
		return false
	}
	deadline, ok := ctx.Deadline()
	return ok && time.Until(deadline) < e.LongestCall
}

// settle tells the store, and checks the counters on which it may not have held room for
// the work. It sets confirmed, if that is not nil, as soon as no cap is in doubt.
func (e *Engine) settle(caller context.Context, start time.Duration, op Op, parts []store.Part, confirmed *atomic.Bool) error {
	ctx := detach(caller)
	doubted, outage := e.tellStore(ctx, start, parts, confirmed)
	if len(doubted) == 0 {
		e.reportEnd(ctx, start, op, &parts[0], outage)
		return unwritten(outage)
	}
	// A check can wait for the database, so any deadline of the caller's counts.
	first := parts[0]
	return e.finish(caller, errCommitLate, func(ctx context.Context) error { return e.conclude(ctx, start, op, &first, doubted, outage) })
}

// conclude checks the doubted parts, and tells the observer of an overrun or else of the end.
func (e *Engine) conclude(ctx context.Context, start time.Duration, op Op, first *store.Part, doubted []*store.Part, outage error) (overrun error) {
	for _, p := range doubted {
		overrun = cmp.Or(overrun, e.check(ctx, start, p))
	}
	if overrun == nil {
		e.reportEnd(ctx, start, op, first, outage)
	}
	return cmp.Or(overrun, unwritten(outage))
}

// unwritten returns the caller's error for an ending that has failed and will be retried. Only
// a journal's failure is one, since its users are promised that what has returned is durable.
func unwritten(failure error) error {
	if !errors.Is(failure, store.ErrUnwritten) {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, failure)
}

// tellStore returns the parts to check, and the store's error if any.
func (e *Engine) tellStore(ctx context.Context, start time.Duration, parts []store.Part, confirmed *atomic.Bool) (doubted []*store.Part, outage error) {
	if e.blocks != nil {
		defer e.blocks.ChargeReports(parts)()
	}
	own, global := split(parts)
	if doubted, outage = e.tellStoreOf(ctx, start, own, nil); len(global) > 0 {
		if confirmed != nil && len(doubted) == 0 && !slices.ContainsFunc(global, needsConfirming) {
			confirmed.Store(true)
		}
		var err error
		doubted, err = e.tellStoreOf(ctx, start, global, doubted)
		outage = cmp.Or(outage, err)
	}
	return doubted, outage
}

// tellStoreOf is tellStore for parts that fit in one step. It appends to doubted.
func (e *Engine) tellStoreOf(ctx context.Context, start time.Duration, parts []store.Part, doubted []*store.Part) (_ []*store.Part, queued error) {
	var ended int64 // if a budget is concerned
	for i := range parts {
		p := &parts[i]
		if p.Rule.Kind.Periodic {
			ended = e.budgets.now()
		}
		if p.Action != store.None && !p.Ticket.Held() && e.outbox.hasEndings(p.Counter) {
			queued = cmp.Or(queued, e.outbox.addUsage(ctx, *p, e.budgets.now()))
			p.Action = store.None
		}
		p.State = nil
	}
	err := e.send(ctx, store.Step{Parts: parts})
	for i := range parts {
		if p := &parts[i]; p.Action != store.None {
			p.Extra = &store.Extra{Ended: ended}         // Only a retry needs it: the store knows its own time better.
			if e.outbox.retry(*p); needsConfirming(*p) { // For the others, the outbox finds out.
				doubted = e.doubt(ctx, doubted, p)
			}
		}
	}
	return e.afterEnding(ctx, start, parts, doubted), cmp.Or(err, queued)
}

// afterEnding tells the observer what the store has charged, and appends the parts to check to doubted.
func (e *Engine) afterEnding(ctx context.Context, start time.Duration, parts []store.Part, doubted []*store.Part) []*store.Part {
	e.noteFreed(parts)
	for i := range parts {
		switch p := &parts[i]; {
		case p.Action != store.None:
		case p.State != nil:
			e.reportSettlement(ctx, start, p, p.Used)
			if behind := e.budgets.see(p, p.Used); p.Lost && p.Used > 0 && binding(p.Rule) && (behind || inDoubt(p.State)) {
				doubted = append(doubted, new(*p))
			}
		case p.Lost && p.Rule.Kind.Counted:
			doubted = e.doubt(ctx, doubted, p)
		}
	}
	return doubted
}

// send has the store apply the parts' actions, if they have any.
func (e *Engine) send(ctx context.Context, step store.Step) error {
	for i := range step.Parts {
		if step.Parts[i].Action != store.None {
			return e.Store.Apply(ctx, step)
		}
	}
	return nil
}

// noteFreed tells those who wait for room, or remember a refusal, of what the parts have not used.
func (e *Engine) noteFreed(parts []store.Part) {
	for i := range parts {
		if p := &parts[i]; p.Used < p.Amount {
			if e.blocks != nil && !p.Rule.Kind.Slots {
				e.blocks.Freed(p.Counter)
			}
			e.queues.wake(p.Counter)
		}
	}
}

// rollBack gives back what was taken for work that will never run. No part is a draw.
func (e *Engine) rollBack(ctx context.Context, req *Request, parts []store.Part) {
	own, global := split(parts)
	if h := req.handle; h != nil && (!req.Spend || len(own) == 0 || len(global) == 0 || !h.void(ctx)) {
		for _, s := range h.all() {
			if slices.ContainsFunc(parts, func(p store.Part) bool { return h.sideOf(p.Rule) == s }) {
				h.undo(ctx, req, s, true)
			}
		}
	}
	var sent []store.Part
	for i := range parts {
		p := &parts[i]
		if p.Action, p.Used = store.Rollback, 0; p.Source != nil {
			_ = p.Source.Apply(ctx, store.Step{Parts: parts[i : i+1]})
		} else if req.handle == nil && (p.Ticket.Leased || p.Taken() > 0) {
			e.outbox.retry(*p)
			sent = append(sent, *p)
		}
		p.Clear()
	}
	_ = e.outbox.flush(ctx, sent) // What fails stays queued.
}
