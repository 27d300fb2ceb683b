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

// errOvertaken says that another handle has changed the try since this one read it.
var errOvertaken = fmt.Errorf("%w: it has ended, lapsed or been resumed elsewhere", ErrLeaseLost)

// Resume makes g the grant that any process has made under the ID, and takes that over. If
// its lease has run out, it takes the amounts again. A lease of 0 keeps the one that it had.
func (e *Engine) Resume(ctx context.Context, g *Grant, req Request) error {
	h := e.newHandle(req.ID, req.Lease)
	if err := h.flush(ctx); err != nil {
		return err
	}
	err := errOvertaken
	for round := 0; errors.Is(err, errOvertaken) && round < maxPlans; round++ {
		err = h.resume(ctx, &req)
	}
	if found, ok := errors.AsType[*Duplicate](err); ok {
		if err = h.duplicate(ctx, found); errors.Is(err, errVoid) {
			return ErrUnknownID
		} else if isDuplicate(err, false) {
			return cmp.Or(h.waiveLastTry(ctx), err)
		}
	}
	if err != nil {
		return err
	}
	g.engine, g.id, g.parts, g.lease = e, h, h.parts(), h.lease
	if len(g.parts) == 0 {
		return ErrUnknownID // Its limits count something else now.
	}
	return nil
}

// waiveLastTry frees what the last try has reserved of budgets, if it is still open although an
// earlier one's commit has counted on that side. If it is a queued job, no worker will end it. It
// keeps its slots, since it may as well be running.
func (h *handle) waiveLastTry(ctx context.Context) error {
	for _, s := range h.all() {
		_, _, err := h.update(ctx, s, false, func(r *record, _ string) (store.Step, error) { return h.planWaiver(s, r) })
		if err != nil {
			return err
		}
	}
	return nil
}

func (h *handle) planWaiver(s *side, r *record) (store.Step, error) {
	t := r.last()
	if r.Committed == "" || r.Committed == t.Name || t.State != tryOpen || r.overdue(t) {
		return store.Step{}, errNoChange
	}
	var estimates, kept []recordedPart
	for i := range t.Parts {
		if p := h.partOf(&t.Parts[i]); p.Rule != nil && p.Rule.Kind.Periodic && p.Ticket.Leased {
			estimates = append(estimates, t.Parts[i])
		} else {
			kept = append(kept, t.Parts[i])
		}
	}
	if len(estimates) == 0 {
		return store.Step{}, errNoChange
	}
	t.Waived, t.Parts = true, kept
	return h.settle(s, &try{Parts: estimates}, &closing{Ending: Ending{Failed: true}}, nil), nil
}

// Find makes g a handle that can end the ID's last try, whatever has become of that. It takes and renews nothing.
func (e *Engine) Find(ctx context.Context, g *Grant, req Request) error {
	h := e.newHandle(req.ID, 0)
	h.try, h.holder, h.found = "", newVersion(), true
	last, err := h.lookUp(ctx)
	if errors.Is(err, errVoid) {
		return ErrUnknownID
	} else if err != nil {
		return err
	}
	h.try = last.Name
	for _, s := range h.all() {
		if t := s.record.find(h.try); t != nil {
			s.used = true
			h.noteBase(t)
		}
	}
	if g.engine, g.id, g.parts = e, h, h.parts(); len(g.parts) == 0 {
		return ErrUnknownID
	}
	return nil
}

// lookUp is readLastTry after the steps that the store has missed. It completes a commit that it finds.
func (h *handle) lookUp(ctx context.Context) (*try, error) {
	if err := h.flush(ctx); err != nil {
		return nil, err
	}
	last, err := h.readLastTry(ctx)
	if found, ok := errors.AsType[*Duplicate](err); ok {
		return nil, h.duplicate(ctx, found)
	}
	return last, err
}

// readLastTry reads the ID's records, and returns its last try or a Duplicate. The tenant's
// side decides, unless a later try had only Global parts.
func (h *handle) readLastTry(ctx context.Context) (*try, error) {
	// Tries reach the tenant's side first. Read last, it lacks only those with no part there.
	for _, s := range slices.Backward(h.all()) {
		if _, err := h.read(ctx, s); err != nil {
			return nil, err
		}
	}
	own, global := h.own().seen(), h.global().seen()
	last, other := own.last(), global.last()
	onlyGlobal := other.Name != "" && own.find(other.Name) == nil
	switch {
	case own.Committed != "" || global.Committed != "":
		return nil, &Duplicate{}
	case onlyGlobal && (last.Name == "" || global.find(last.Name) != nil), // It came after the tenant's last.
		onlyGlobal && last.State == tryEnded && other.State != tryEnded:
		return other, nil
	}
	return last, nil
}

// all returns the sides that may have a record.
func (h *handle) all() []*side {
	if h.global().key == "" {
		return []*side{h.own()}
	}
	return []*side{h.own(), h.global()}
}

func (h *handle) resume(ctx context.Context, req *Request) error {
	h.try, h.holder, h.base = "", newVersion(), nil
	h.own().used, h.global().used = false, false
	last, err := h.readLastTry(ctx)
	if err != nil {
		return err
	} else if last.State == tryEnded {
		return ErrUnknownID
	}
	h.try, h.lease = last.Name, cmp.Or(h.lease, time.Duration(last.Lease)*time.Millisecond)
	var wanted []recordedPart // on the global side, if the try's first step there is missing
	for _, s := range h.all() {
		r := s.seen()
		if r.find(h.try) == nil && len(wanted) == 0 {
			continue
		}
		if err := h.resumeSide(ctx, s, req, wanted); err != nil {
			if s != h.own() && h.own().used { // It holds all of its amounts or none.
				_ = h.suspend(ctx, h.own(), true) // Otherwise its lease runs out.
			}
			return err
		}
		wanted = r.Global
	}
	return nil
}

func (h *handle) resumeSide(ctx context.Context, s *side, req *Request, wanted []recordedPart) error {
	if t := s.record.find(h.try); t != nil && t.State == tryOpen && !s.record.overdue(t) {
		parts, err := h.renewSide(ctx, s, nil, true)
		if s.used = err == nil; err != nil || !slices.ContainsFunc(parts, func(p store.Part) bool { return p.Lost }) {
			return err
		}
	}
	if err := h.suspend(ctx, s, s.used); err != nil {
		return err
	}
	if t := s.record.find(h.try); t != nil {
		h.noteBase(t)
	}
	err := h.takeAgain(ctx, s, req, wanted)
	s.used = err == nil && s.record.find(h.try) != nil
	return err
}

// takeAgain takes what a lapsed try has given up, or wanted if the side does not have the try.
func (h *handle) takeAgain(ctx context.Context, s *side, req *Request, wanted []recordedPart) error {
	t := s.seen().find(h.try)
	if t != nil && t.State == tryOpen {
		return errOvertaken
	} else if t != nil {
		wanted = slices.DeleteFunc(slices.Clone(t.Parts), func(p recordedPart) bool { return p.Charged })
	}
	parts, _, _ := h.load(s, totals(wanted))
	parts = slices.DeleteFunc(parts, func(p store.Part) bool { return t != nil && !p.Rule.Kind.Leased }) // A window gave nothing up.
	switch {
	case len(parts) == 0 && t == nil:
		return nil
	case len(parts) == 0:
		_, err := h.renewSide(ctx, s, nil, true)
		return err
	}
	again := *req
	again.handle, again.purpose, again.Lease = h, toResume, h.lease
	if req.Wait == 0 {
		return h.engine.takeInStore(ctx, &again, parts, nil)
	}
	return h.engine.queues.wait(ctx, parts, req.Wait, func(w *waiter) error {
		again.waiter = w
		return h.engine.takeInStore(ctx, &again, parts, nil)
	})
}

// noteBase takes the reports that renewals have stored in the try.
func (h *handle) noteBase(t *try) {
	for _, earlier := range h.reportsIn(t.Parts) {
		h.base = append(slices.DeleteFunc(h.base, func(r report) bool { return r.Rule == earlier.Rule }), earlier)
	}
}

// parts returns one for each counter of the try, with the sum of its amounts.
func (h *handle) parts() (all []store.Part) {
	for _, s := range h.inUse() {
		if t := s.record.find(h.try); t != nil {
			parts, _, _ := h.load(s, totals(t.Parts))
			all = append(all, parts...)
		}
	}
	for i := range all {
		all[i].Ticket.Leased, all[i].Usage.Max = all[i].Rule.Kind.Leased, store.Unlimited
	}
	return all
}
