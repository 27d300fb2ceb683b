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
			if err = h.duplicate(ctx, new(Duplicate)); errors.Is(err, errVoid) {
				return ErrUnknownID
			}
			return err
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
		s.used = false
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
		case r.find(h.try) == nil && len(wanted) == 0:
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
	again := h.giveUp(ctx, s, true)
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
