package quota

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// duplicate completes the global step of an ID that has been committed, if that is
// missing, and returns the error for a repeat.
func (h *handle) duplicate(ctx context.Context, found *Duplicate) error {
	own := h.own().seen()
	if found.Running || own.Committed == "" || len(own.Global) == 0 || h.global().key == "" {
		return found
	}
	global, err := h.read(ctx, h.global())
	if err != nil {
		return err
	}
	if global.Committed == "" {
		// The first call may be between its steps, and still be refused.
		if own.Spent && !slices.Contains(global.Void, own.Attempt) && own.age < h.engine.Lease {
			return &Duplicate{Running: true}
		}
		h.try = own.Committed
		if err := h.chargeGlobally(ctx, own); errors.Is(err, errVoid) {
			return cmp.Or(h.undoVoid(ctx, own.Attempt), err)
		} else if err != nil {
			return err
		}
	}
	return cmp.Or[error](h.markComplete(ctx, own), found)
}

// markComplete takes the global step off the tenant's record. A refund may keep that record
// for longer than the global one, which must not then look like a missing step.
func (h *handle) markComplete(ctx context.Context, own *record) error {
	_, _, err := h.update(ctx, h.own(), false, func(r *record, _ string) (store.Step, error) {
		if len(r.Global) == 0 || r.Committed != own.Committed {
			return store.Step{}, errNoChange
		}
		r.Global, r.Spent, r.At = nil, false, 0
		return store.Step{}, nil
	})
	return err
}

// chargeGlobally does the global step that the tenant's record describes.
func (h *handle) chargeGlobally(ctx context.Context, own *record) error {
	e := h.engine
	parts, _, _ := h.load(h.global(), own.Global)
	if own.At != 0 && len(parts) > 0 { // Only a Take passes over the windows that began later.
		for i := range parts {
			parts[i].Clear()
		}
		return e.takeInStore(ctx, &Request{Spend: true, Force: true, At: own.At, handle: h, attempt: own.Attempt}, parts, nil)
	}
	var reports []report
	for _, p := range parts {
		reports = append(reports, report{p.Counter, p.Amount})
	}
	ended, err := h.endSide(ctx, h.global(), &closing{reports: reports, attempt: own.Attempt})
	if err == nil {
		e.reportEnded(ctx, ended)
	}
	return err
}
