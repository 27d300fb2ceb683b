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

// lastTake is a request's last Take on one side, if that may have run.
type lastTake struct {
	version string
	first   bool // the try had no parts there before
}

// take is Store.Take for a request with an ID.
func (h *handle) take(ctx context.Context, req *Request, step store.Step) (granted bool, err error) {
	s, parts := h.sideOf(step.Parts[0].Rule), step.Parts
	if err := h.flush(ctx); err != nil {
		return false, err
	}
	taken := lastTake{first: req.purpose == toBegin || s.seen().find(h.try) == nil}
	var sent []store.Part
	for err = errOverdue; errors.Is(err, errOverdue); {
		sent, granted, err = h.update(ctx, s, true, func(r *record, version string) (store.Step, error) {
			taken.version = version
			return step, h.planTake(r, version, req, parts)
		})
		if errors.Is(err, errOverdue) {
			err = cmp.Or(h.giveUp(ctx, s), err)
		} else if isDuplicate(err, true) && s != h.own() && req.purpose != toGrow {
			err = h.giveUpOrphan(ctx, s, req.purpose, err)
		}
	}
	if err == nil && sent == nil { // It has run before, and its answer was lost.
		granted = true
		h.adopt(s, parts)
	}
	unanswered := err != nil && sent != nil && !errors.Is(err, store.ErrUnwritten) // It may have run.
	if granted || unanswered {
		if req.taken == nil {
			req.taken = make(map[*side]lastTake)
		}
		req.taken[s] = taken
	}
	if unanswered && !req.Spend && req.purpose != toResume { // A charge stands, and a job can be resumed again.
		h.undo(ctx, req, s, false)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_, s.duplicate = errors.AsType[*Duplicate](err)
	s.used, s.undone = s.used || granted, s.undone && !granted
	return granted, err
}

// giveUpOrphan settles the Global side's open try if the tenant's side has moved on to ours: its
// process died between the two steps of its end. It returns errOverdue if so, else duplicate.
func (h *handle) giveUpOrphan(ctx context.Context, global *side, why purpose, duplicate error) error {
	orphan := global.seen().last().Name
	own, err := h.read(ctx, h.own()) // Afresh: ours may be the try that was left behind.
	if err != nil {
		return err
	}
	// A try that the tenant's side has never had, as when only Global limits applied, may well be running.
	// Only a Resume takes over from that.
	abandoned := why == toResume
	if t := own.find(orphan); t != nil {
		abandoned = t.State != tryOpen
	}
	if !abandoned || own.last().Name != h.try {
		return duplicate
	}
	return cmp.Or(h.lapse(ctx, global, true, func(t *try) bool { return t.Name == orphan }), errOverdue)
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
	case slices.Contains(r.Void, req.attempt):
		return errVoid
	case req.purpose == toBegin && t != nil:
		return errNoChange
	case req.purpose == toGrow && t != nil && (t.State != tryOpen || t.Holder != h.holder):
		return errOvertaken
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
	case req.purpose == toResume && t.State == tryOpen && t.Holder != h.holder:
		return errOvertaken
	}
	if req.purpose == toResume {
		t.Holder, t.Parts = h.holder, slices.DeleteFunc(t.Parts, func(p recordedPart) bool {
			wanted := h.partOf(&p)
			return !wanted.Ticket.Held() && slices.ContainsFunc(parts, func(again store.Part) bool { return again.Counter == wanted.Counter })
		})
	}
	for i := range parts {
		p := recordPart(store.Counter{Rule: parts[i].Rule.Origin, Values: parts[i].Values}, parts[i].Amount)
		p.Step, p.Stamp = step, i+1
		if earlier := reportFor(h.base, parts[i].Rule); earlier != nil && req.purpose == toResume && !t.hasCounterOf(&p) {
			p.Report = new(earlier.used)
		}
		t.Parts = append(t.Parts, p)
	}
	if req.purpose == toBegin && !parts[0].Rule.Global {
		r.Global, r.At, r.Spent = req.global, 0, req.Spend && !req.Force && len(req.global) > 0
		if req.Spend && len(req.global) > 0 {
			r.Attempt, r.At = version, req.At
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

// undo rolls back the request's last Take on the side, if that has run, and keeps it from running later.
// Unless now is set, or if that fails, it does so in the background.
func (h *handle) undo(ctx context.Context, req *Request, s *side, now bool) {
	taken, ok := req.taken[s]
	if !ok {
		return
	}
	delete(req.taken, s)
	name, holder := h.try, h.holder
	h.later(func(ctx context.Context) error {
		_, _, err := h.update(ctx, s, false, func(r *record, _ string) (step store.Step, _ error) {
			t := r.find(name)
			if t == nil || t.Holder != holder {
				return step, nil // The new version is all that is needed.
			}
			s.undone = taken.first
			return h.planUndo(r, t, taken.version, taken.first), nil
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
			r.Committed, r.Attempt, r.At = "", "", 0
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

// takeWithID is Take for a request with an ID, which draws from no block.
func (e *Engine) takeWithID(ctx context.Context, g *Grant, parts []store.Part, req *Request) (err error) {
	h := e.newHandle(req.ID, req.Lease)
	req.handle, req.Draw = h, false
	_, global := split(parts)
	for _, p := range global {
		req.global = append(req.global, recordPart(p.Counter, p.Amount))
	}
	granted, err := h.takeOrWait(ctx, req, parts)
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

// takeOrWait is Engine.take. A request joins a queue before it has asked the store, so one that
// looks like a duplicate asks first: it would wait for room that it does not need, and might be refused.
func (h *handle) takeOrWait(ctx context.Context, req *Request, parts []store.Part) ([]store.Part, error) {
	if wait := req.Wait; wait > 0 && h.engine.queues.existFor(parts) && h.looksTaken(ctx) {
		req.Wait = 0
		granted, err := h.engine.take(ctx, req, parts)
		if req.Wait = wait; store.AsRefusal(err) == nil {
			return granted, err
		}
	}
	return h.engine.take(ctx, req, parts)
}

// looksTaken reports whether a record has the ID as charged or running. It leaves a failure for the take to meet.
func (h *handle) looksTaken(ctx context.Context) bool {
	if h.flush(ctx) != nil {
		return false
	}
	for _, s := range h.all() {
		r, err := h.read(ctx, s)
		if err != nil {
			return false
		} else if last := r.last(); r.Committed != "" || last.State == tryOpen && !r.overdue(last) {
			return true
		}
	}
	return false
}

func inLedgers(parts []store.Part) (local []store.Part) {
	for _, p := range parts {
		if p.Source != nil {
			local = append(local, p)
		}
	}
	return local
}
