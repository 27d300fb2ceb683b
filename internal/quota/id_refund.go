package quota

import (
	"context"
	"errors"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Refund gives back all that an ID was charged, to the windows and periods that are still running.
func (e *Engine) Refund(ctx context.Context, id ID) (refunded []store.Part, _ error) {
	h := e.newHandle(&id, 0)
	committed, err := h.checkRefund(ctx)
	if errors.Is(err, errVoid) {
		return e.Refund(ctx, id)
	} else if err != nil {
		return nil, err
	}
	for _, s := range h.all() {
		parts, err := h.refundSide(ctx, s, committed)
		if err != nil {
			return refunded, err
		}
		for i := range parts {
			if p := &parts[i]; p.State != nil {
				e.budgets.replace(p.Counter, p.State)
			}
		}
		e.noteFreed(parts)
		refunded = append(refunded, parts...)
	}
	return refunded, h.recountCredits(ctx)
}

// checkRefund reports whether the ID has been committed, and completes that commit.
func (h *handle) checkRefund(ctx context.Context) (committed bool, _ error) {
	last, err := h.lookUp(ctx)
	switch {
	case isDuplicate(err, false):
		return true, nil
	case isDuplicate(err, true):
		return false, ErrOpen
	case err == nil && last.Name == "":
		return false, ErrUnknownID
	}
	return false, err
}

func (h *handle) refundSide(ctx context.Context, s *side, committed bool) ([]store.Part, error) {
	r, err := h.read(ctx, s)
	if err == nil && committed && r.overdue(r.last()) { // What that try has cost goes back too.
		err = h.giveUp(ctx, s)
	}
	if err != nil {
		return nil, err
	}
	parts, _, err := h.update(ctx, s, false, func(r *record, _ string) (store.Step, error) {
		if !committed && r.Committed == "" && r.last().State != tryEnded {
			return store.Step{}, ErrOpen
		}
		return h.planRefund(r)
	})
	return parts, err
}

func (h *handle) planRefund(r *record) (step store.Step, _ error) {
	for _, t := range r.Tries {
		for i := range t.Parts {
			recorded := &t.Parts[i]
			// An open try beside the one that has counted corrects its own charges when it ends.
			if p := h.partOf(recorded); p.Rule != nil && p.Ticket.Charged && p.Amount > 0 && t.State != tryOpen {
				p.Action, p.Extra = store.Refund, &store.Extra{Reset: recorded.Reset}
				step.Parts = append(step.Parts, p)
				recorded.setTicket(store.Ticket{})
			}
		}
	}
	if len(step.Parts) == 0 {
		return step, errNoChange
	}
	return step, nil
}

// recountCredits runs the recounts that a refund has made due on budgets with credits. What only a count
// can take off would otherwise stay drawn from a credit, if the tenant is idle until the period ends.
func (h *handle) recountCredits(ctx context.Context) error {
	for _, s := range h.all() {
		var recorded []recordedPart // also those that an earlier call has refunded, whose recount may have failed
		for _, t := range s.seen().Tries {
			recorded = append(recorded, t.Parts...)
		}
		parts, _, _ := h.load(s, totals(recorded))
		parts = slices.DeleteFunc(parts, func(p store.Part) bool { return p.Rule.CreditFunc == nil })
		if _, err := h.engine.look(ctx, parts, Query{need: needDue}); err != nil {
			return err
		}
	}
	return nil
}
