package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// errOverdue from a plan says that the record's last try must be given up first.
var errOverdue = errors.New("the last try's lease has run out")

// take is Store.Take for a request with an ID.
func (h *handle) take(ctx context.Context, req *Request, step store.Step) (granted bool, err error) {
	s, parts := h.sideOf(step.Parts[0].Rule), step.Parts
	if err := h.flush(ctx); err != nil {
		return false, err
	}
	s.mu.Lock()
	s.begun = req.purpose != toBegin && s.record.find(h.try) != nil
	s.mu.Unlock()
	var answered []store.Part
	for err = errOverdue; errors.Is(err, errOverdue); {
		answered, granted, err = h.update(ctx, s, true, func(r *record, version string) (store.Step, error) {
			return step, h.planTake(r, version, req, parts)
		})
		if errors.Is(err, errOverdue) {
			err = cmp.Or(h.giveUp(ctx, s, false), err)
		}
	}
	switch {
	case errors.Is(err, store.ErrUnwritten): // It has not run.
	case err != nil && answered != nil && !req.Spend && req.purpose != toResume: // It may have run. A charge then stands.
		h.undo(ctx, s, false)
	case err == nil && answered == nil: // It has run before, and its answer was lost.
		granted = true
		h.adopt(s, parts)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, s.duplicate = errors.AsType[*Duplicate](err)
	if s.used = s.used || granted; !granted && (err == nil || answered == nil) {
		s.taken = ""
	}
	return granted, err
}

// purpose is what a Take is for.
type purpose uint8

const (
	toBegin purpose = iota
	toGrow
	toResume
)

func (h *handle) planTake(r *record, version string, req *Request, parts []store.Part) error {
	t, last, step := r.find(h.try), r.last(), version
	switch {
	case req.purpose == toBegin && t != nil:
		return errNoChange
	case req.purpose == toGrow && t != nil && (t.State != tryOpen || t.Holder != h.holder):
		return fmt.Errorf("%w: it has ended, lapsed or been resumed elsewhere", ErrLeaseLost)
	case r.Committed != "":
		return cmp.Or(h.checkAmounts(req, r.find(r.Committed), parts), error(&Duplicate{}))
	case r.overdue(last) && last != t:
		return errOverdue
	case last.State == tryOpen && last != t:
		return &Duplicate{Running: true}
	case t == nil:
		t, step = &try{Name: h.try, Holder: h.holder}, ""
		r.Tries = append(r.Tries, t)
		r.compact(h.Rules)
	case req.purpose == toResume && t.State == tryEnded:
		return ErrUnknownID
	}
	if req.purpose == toResume {
		t.Holder, t.Parts = h.holder, slices.DeleteFunc(t.Parts, func(p recordedPart) bool {
			wanted := h.partOf(&p)
			return !wanted.Ticket.Held() && slices.ContainsFunc(parts, func(again store.Part) bool { return again.Counter == wanted.Counter })
		})
	}
	for i := range parts {
		p := recordPart(store.Counter{Rule: parts[i].Rule.Origin, Values: parts[i].Values}, parts[i].Amount)
		if p.Step, p.Stamp = step, i+1; req.purpose == toResume && !slices.ContainsFunc(t.Parts, func(other recordedPart) bool { return other.sameCounter(&p) }) {
			if earlier := reportFor(h.base, parts[i].Rule); earlier != nil {
				p.Report = new(earlier.used)
			}
		}
		t.Parts = append(t.Parts, p)
	}
	if req.purpose == toBegin && !parts[0].Rule.Global {
		r.Global, r.Spent = req.global, req.Spend && !req.Force && len(req.global) > 0
		if req.Spend && len(req.global) > 0 {
			r.Attempt = version
		}
	}
	if req.Spend {
		r.Committed = t.Name
	} else {
		h.renewed(t)
	}
	return nil
}

// renewed has the try's lease start with the step that writes the record.
func (h *handle) renewed(t *try) {
	t.State, t.Lease, t.Ends, t.Renewed = tryOpen, cmp.Or(h.lease, h.engine.Lease).Milliseconds(), 0, 0
}

// checkAmounts returns ErrOtherAmounts if usage is recorded again, and differs.
func (h *handle) checkAmounts(req *Request, committed *try, parts []store.Part) error {
	if !req.Force || committed == nil {
		return nil
	}
	for _, charged := range totals(committed.Parts) {
		for i := range parts {
			if p := &parts[i]; p.Rule.Name == charged.Limit && binding(p.Rule) && (p.Amount != charged.Amount || p.Values != charged.Values) {
				return fmt.Errorf("%w: %d on the limit %q", ErrOtherAmounts, charged.Amount, charged.Limit)
			}
		}
	}
	return nil
}

// adopt gives parts the tickets that the record has for them.
func (h *handle) adopt(s *side, parts []store.Part) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range parts {
		parts[i].State, parts[i].Usage = nil, store.Usage{Max: store.Unlimited}
		if t := s.record.find(h.try); t != nil {
			for _, p := range t.Parts {
				if p.Limit == parts[i].Rule.Name {
					parts[i].Ticket = p.ticket()
				}
			}
		}
	}
}

// undo rolls back the side's last Take, if that has run, and keeps it from running later.
// Unless now is set, or if that fails, it does so in the background.
func (h *handle) undo(ctx context.Context, s *side, now bool) {
	s.mu.Lock()
	taken, name, holder := s.taken, h.try, h.holder
	whole := !s.begun // It was the try's first step here.
	s.taken = ""
	s.mu.Unlock()
	if taken == "" {
		return
	}
	h.later(func(ctx context.Context) error {
		_, _, err := h.update(ctx, s, false, func(r *record, _ string) (step store.Step, _ error) {
			t := r.find(name)
			if t == nil || t.Holder != holder {
				return step, nil // The new version is all that is needed.
			}
			return h.planUndo(r, t, taken, whole), nil
		})
		return err
	})
	if now {
		_ = h.flush(ctx) // What fails stays queued.
	}
}

// planUndo rolls back what the step taken has added to a try, or the whole try.
func (h *handle) planUndo(r *record, t *try, taken string, whole bool) (step store.Step) {
	t.Parts = slices.DeleteFunc(t.Parts, func(recorded recordedPart) bool {
		if !whole && recorded.Step != taken {
			return false
		}
		if p := h.partOf(&recorded); p.Rule != nil && (p.Ticket.Leased || p.Taken() > 0) {
			p.Action = store.Rollback
			step.Parts = append(step.Parts, p)
		}
		return true
	})
	if whole {
		r.Tries, r.Global, r.Spent = slices.DeleteFunc(r.Tries, func(other *try) bool { return other == t }), nil, false
		if r.Committed == t.Name {
			r.Committed, r.Attempt = "", ""
		}
	}
	return step
}

// noteSkipped keeps what was granted while the store was down, for the grant's end.
func (h *handle) noteSkipped(parts []store.Part) {
	s := h.sideOf(parts[0].Rule)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used = true
	for _, p := range parts {
		if !p.Skipped {
			s.skipped = totals(append(s.skipped, recordPart(p.Counter, p.Amount)))
		}
	}
}

// maxMissedIDs bounds the requests with an ID whose ends wait for the store.
const maxMissedIDs = 100_000

// checkOutage returns an error unless a request with an ID may go on without the store.
func (h *handle) checkOutage(req *Request, parts []store.Part, outage error) error {
	for _, p := range parts {
		if binding(p.Rule) && !p.Rule.FailOpen {
			return fmt.Errorf("%w: %v: a request with an ID needs Redis: %w", ErrUnavailable, p.Counter, outage)
		}
	}
	if h.engine.outbox.byID.Len() >= maxMissedIDs && req.purpose == toBegin {
		return skipShadows(context.Background(), parts,
			fmt.Errorf("%w: %d requests with an ID already wait to be charged: %w", ErrUnavailable, maxMissedIDs, outage))
	}
	return errNoChange
}

// duplicate completes the global step of an ID that has been committed, if that is
// missing, and returns the error for a repeat.
func (h *handle) duplicate(ctx context.Context, found *Duplicate) error {
	own := h.own().record
	if found.Running || own.Committed == "" || len(own.Global) == 0 || h.global().key == "" {
		return found
	}
	global, err := h.read(ctx, h.global())
	if err != nil || global.Committed != "" {
		return cmp.Or[error](err, found)
	}
	if own.Spent && !slices.Contains(global.Void, own.Attempt) && own.age < h.engine.Lease { // The first call may be between its steps, and still be refused.
		return &Duplicate{Running: true}
	}
	h.try = own.Committed
	parts, _, _ := h.load(h.global(), own.Global)
	var reports []report
	for _, p := range parts {
		reports = append(reports, report{p.Counter, p.Amount})
	}
	ended, err := h.endSide(ctx, h.global(), &closing{reports: reports, attempt: own.Attempt})
	if errors.Is(err, errVoid) {
		return cmp.Or(h.undoVoid(ctx, own.Attempt), err)
	} else if err != nil {
		return err
	}
	_ = h.engine.conclude(ctx, h.engine.Now(), "", nil, h.engine.afterEnding(ctx, h.engine.Now(), ended, nil), nil) // The observer is told.
	return found
}

// takeWithID is Take for a request with an ID, which draws from no block.
func (e *Engine) takeWithID(ctx context.Context, g *Grant, parts []store.Part, req *Request) (err error) {
	h := e.newHandle(req.ID, req.Lease)
	req.handle, req.Draw = h, false
	_, global := split(parts)
	for _, p := range global {
		req.global = append(req.global, recordPart(p.Counter, p.Amount))
	}
	granted, err := e.take(ctx, req, parts)
	if found, ok := errors.AsType[*Duplicate](err); ok {
		if err = h.duplicate(ctx, found); errors.Is(err, errVoid) {
			req.global = nil
			return e.takeWithID(ctx, g, parts, req)
		}
	}
	if parts = granted; err != nil {
		return err
	}
	if h.local = inLedgers(parts); g != nil {
		g.engine, g.id, g.parts, g.lease = e, h, parts, req.Lease
		return nil
	}
	if slices.ContainsFunc(parts, func(p store.Part) bool { return p.Lost || p.Source != nil }) { // The store was down.
		return h.end(ctx, "", parts, new(closing))
	}
	return nil
}

func inLedgers(parts []store.Part) (local []store.Part) {
	for _, p := range parts {
		if p.Source != nil {
			local = append(local, p)
		}
	}
	return local
}
