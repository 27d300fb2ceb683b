package quota

import (
	"context"
	"errors"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// A charge on both sides is two steps, and its rollback can come late, after a repeat has been told
// that the ID is charged. So the global record decides: a charge stands once that has it, and
// the tenant's step is rolled back only once that record says that it never will.

// errVoid says that the charge which a repeat found is void, and has been rolled back.
var errVoid = errors.New("the ID's earlier charge was rolled back")

// voidsKept is for repeats that read the tenant's record some attempts ago.
const voidsKept = 8

// void rolls back a charge whose global step has failed, unless that has run after all. What the
// store misses is retried in the background. It returns false if the tenant's step is not known to have run.
func (h *handle) void(ctx context.Context) bool {
	own := h.own()
	own.mu.Lock()
	name, attempt := own.record.Committed, own.record.Attempt
	own.mu.Unlock()
	if name != h.try || attempt == "" {
		return false
	}
	h.later(func(ctx context.Context) error {
		stands := false
		_, _, err := h.update(ctx, h.global(), false, func(r *record, _ string) (step store.Step, _ error) {
			if stands = r.Committed == name; stands || slices.Contains(r.Void, attempt) {
				return step, errNoChange
			}
			r.Void = append(slices.Clone(r.Void[max(0, len(r.Void)+1-voidsKept):]), attempt)
			return step, nil
		})
		if err != nil || stands {
			return err
		}
		return h.undoVoid(ctx, attempt)
	})
	_ = h.flush(ctx) // What fails stays queued.
	return true
}

// undoVoid rolls back the tenant's step of a void attempt, unless another process has.
func (h *handle) undoVoid(ctx context.Context, attempt string) error {
	_, _, err := h.update(ctx, h.own(), false, func(r *record, _ string) (store.Step, error) {
		t := r.find(r.Committed)
		if t == nil || r.Attempt != attempt {
			return store.Step{}, errNoChange
		}
		return h.planUndo(r, t, "", true), nil
	})
	return err
}
