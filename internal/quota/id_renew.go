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

// Resume makes g the grant that any process has made under the ID, and takes that over. If
// its lease has run out, it takes the amounts again. A lease of 0 keeps the one that it had.
func (e *Engine) Resume(ctx context.Context, g *Grant, req Request) error {
	h := e.newHandle(req.ID, req.Lease)
	if err := h.flush(ctx); err != nil {
		return err
	}
	err := errOverdue
	for round := 0; errors.Is(err, errOverdue) && round < maxPlans; round++ {
		err = h.resume(ctx, &req)
	}
	if found, ok := errors.AsType[*Duplicate](err); ok {
		if err = h.duplicate(ctx, found); errors.Is(err, errVoid) {
			return ErrUnknownID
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

// Find makes g a handle that can end the ID's last try, whatever has become of that. It takes and writes nothing.
func (e *Engine) Find(ctx context.Context, g *Grant, req Request) error {
	h := e.newHandle(req.ID, 0)
	if err := h.flush(ctx); err != nil {
		return err
	}
	h.try, h.holder, h.found = "", newVersion(), true
	for _, s := range h.all() {
		r, err := h.read(ctx, s)
		if err != nil {
			return err
		} else if h.try == "" && r.Committed != "" {
			return h.duplicate(ctx, new(Duplicate))
		}
		h.try = cmp.Or(h.try, r.last().Name)
		if t := r.find(h.try); t != nil {
			s.used = true
			h.noteBase(t)
		}
	}
	if g.engine, g.id, g.parts = e, h, h.parts(); len(g.parts) == 0 {
		return ErrUnknownID
	}
	return nil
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
	var wanted []recordedPart // on the global side, if the try's first step there is missing
	for _, s := range h.all() {
		if s.used = false; h.try != "" && len(wanted) == 0 {
			break
		}
		r, err := h.read(ctx, s)
		if err != nil {
			return err
		}
		switch last := r.last(); {
		case r.Committed != "" && h.try == "":
			return &Duplicate{}
		case r.Committed != "":
			continue
		case h.try == "" && len(r.Tries) > 0 && last.State == tryEnded:
			return ErrUnknownID
		case h.try == "" && len(r.Tries) > 0:
			h.try, wanted = last.Name, r.Global
			h.lease = cmp.Or(h.lease, time.Duration(last.Lease)*time.Millisecond)
		case h.try == "":
			continue
		}
		if err := h.resumeSide(ctx, s, req, wanted); err != nil {
			if s != h.own() && h.own().used { // It holds all of its amounts or none.
				_ = h.giveUp(ctx, h.own(), true) // Otherwise its lease runs out.
			}
			return err
		}
	}
	if h.try == "" {
		return ErrUnknownID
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
	if err := h.giveUp(ctx, s, s.used); err != nil {
		return err
	}
	s.used = false
	if t := s.record.find(h.try); t != nil && t.State == tryOpen {
		return errOverdue // Another handle has come first.
	} else if t != nil {
		wanted = slices.DeleteFunc(slices.Clone(t.Parts), func(p recordedPart) bool { return p.Charged })
		h.noteBase(t)
	}
	parts, _, _ := h.load(s, totals(wanted))
	if parts = slices.DeleteFunc(parts, func(p store.Part) bool { return !p.Rule.Kind.Leased && s.record.find(h.try) != nil }); len(parts) == 0 {
		_, err := h.renewSide(ctx, s, nil, true)
		s.used = err == nil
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
		for i := 0; failure == nil && i < len(parts); i++ {
			if p := &parts[i]; p.Lost && binding(p.Rule) {
				failure, lost = fmt.Errorf("%w: %v", ErrLeaseLost, p.Counter), p.Rule.Kind.Slots
			}
		}
		if lost && parts != nil { // A concurrent limit's slots are taken again, if there is room.
			base := h.base
			if again := h.resumeSide(ctx, s, new(Request), nil); store.AsRefusal(again) == nil {
				failure, lost = again, false
			}
			h.base, s.used = base, true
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

// renewSide restarts the try's lease, stores the reports and folds what has grown. With
// takeOver it first makes this handle the holder.
func (h *handle) renewSide(ctx context.Context, s *side, reports []report, takeOver bool) ([]store.Part, error) {
	parts, _, err := h.update(ctx, s, false, func(r *record, _ string) (step store.Step, _ error) {
		t := r.find(h.try)
		switch {
		case t == nil && !takeOver: // It was granted while the store was down.
			return step, errNoChange
		case takeOver && (t == nil || t.State == tryEnded || r.Committed != ""):
			return step, errOverdue
		case takeOver:
			t.Holder = h.holder
			h.noteBase(t)
		case t.State != tryOpen || t.Holder != h.holder:
			return step, fmt.Errorf("%w: it has ended, lapsed or been resumed elsewhere", ErrLeaseLost)
		}
		h.renewed(t)
		return store.Step{Parts: h.planRenewal(s, t, h.withBase(reports)), Lease: h.lease}, nil
	})
	return parts, err
}

func (h *handle) planRenewal(s *side, t *try, reports []report) (parts []store.Part) {
	all, recorded, others := h.load(s, t.Parts)
	t.Parts = nil
	for i := range all {
		p := &all[i]
		if into := slices.IndexFunc(parts, func(earlier store.Part) bool {
			return canFold(&earlier, p) && (earlier.Extra == nil || !p.Ticket.Leased)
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
