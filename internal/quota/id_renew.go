package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// renew is Engine.renew for a grant with an ID. It keeps the slots among granted up to date.
func (h *handle) renew(ctx context.Context, granted []store.Part, reports []report) (err error) {
	h.local, _ = h.engine.renew(ctx, h.local, nil, nil, h.lease)
	if err := h.flush(ctx); err != nil {
		return err
	}
	for _, s := range h.inUse() {
		sent := time.Now()
		parts, failure := h.renewSide(ctx, s, reports, false)
		lost := errors.Is(failure, ErrLeaseLost)
		if failure == nil {
			lost, failure = h.mendLost(ctx, s, parts)
		}
		for i := range granted {
			if p := &granted[i]; h.sideOf(p.Rule) == s && !p.Extras().Renewed.IsZero() {
				if p.Lost = lost; failure == nil {
					p.Extra = &store.Extra{Renewed: sent}
				}
			}
		}
		err = cmp.Or(err, failure)
	}
	return err
}

// mendLost follows a renewal. If that has lost a concurrent limit's slots, it takes the
// side's amounts again. slotsLost says that there was no room for them.
func (h *handle) mendLost(ctx context.Context, s *side, renewed []store.Part) (slotsLost bool, err error) {
	for _, p := range renewed {
		if p.Lost && binding(p.Rule) {
			err = cmp.Or(err, fmt.Errorf("%w: %v", ErrLeaseLost, p.Counter))
			slotsLost = slotsLost || p.Rule.Kind.Slots
		}
	}
	if !slotsLost {
		return false, err
	}
	again := h.suspend(ctx, s, true)
	if again == nil {
		again = h.takeAgain(ctx, s, new(Request), nil)
	}
	if store.AsRefusal(again) != nil {
		return true, err
	}
	return false, again
}

// renewSide restarts the try's lease, stores the reports and folds what has grown. With
// takeOver it first makes this handle the holder.
func (h *handle) renewSide(ctx context.Context, s *side, reports []report, takeOver bool) ([]store.Part, error) {
	parts, _, err := h.update(ctx, s, false, func(r *record, _ string) (step store.Step, _ error) {
		t := r.find(h.try)
		switch {
		case t == nil && !takeOver: // It was granted while the store was down.
			return step, errNoChange
		case takeOver && (t == nil || t.State == tryEnded || r.Committed != ""):
			return step, errOvertaken
		case takeOver:
			t.Holder = h.holder
			h.noteBase(t)
		case t.State != tryOpen || t.Holder != h.holder:
			return step, errOvertaken
		}
		h.renewed(t)
		return store.Step{Parts: h.planRenewal(s, t, h.withBase(reports)), Lease: h.lease}, nil
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lost = s.lost || slices.ContainsFunc(parts, func(p store.Part) bool { return p.Lost })
	return parts, err
}

func (h *handle) planRenewal(s *side, t *try, reports []report) (parts []store.Part) {
	all, recorded, others := h.load(s, t.Parts)
	t.Parts = nil
	mayFold := h.growing.Load() == 0 // A rollback must still find its growth's parts.
	for i := range all {
		p := &all[i]
		if into := slices.IndexFunc(parts, func(earlier store.Part) bool {
			return mayFold && canFold(&earlier, p) && (earlier.Extra == nil || !p.Ticket.Leased)
		}); into >= 0 {
			if t.Parts[into].Amount += p.Amount; p.Ticket.Leased {
				parts[into].Extra = &store.Extra{Later: p}
			}
			continue
		}
		recorded[i].Report = nil
		parts, t.Parts = append(parts, *p), append(t.Parts, recorded[i])
	}
	for _, r := range reports {
		first := slices.IndexFunc(parts, func(p store.Part) bool { return p.Rule.Name == r.Rule.Name })
		if first < 0 && h.sideOf(r.Rule) == s {
			first, parts, t.Parts = len(parts), append(parts, store.Part{Counter: r.Counter}), append(t.Parts, recordPart(r.Counter, 0))
		}
		if first >= 0 {
			t.Parts[first].Report = new(r.used)
		}
	}
	for i := range parts {
		askRenewal(parts, i, reports)
	}
	t.Parts = append(t.Parts, others...)
	return parts
}
