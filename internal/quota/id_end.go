package quota

import (
	"context"
	"errors"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// closing is how a try ends.
type closing struct {
	Ending
	reports []report // this handle's own
	ended   int64    // the store's time of the work's end, for a retry

	global  []recordedPart // what a commit owes the global counters
	attempt string         // whose global step a repeat completes
	lapsed  bool           // nobody has ended it, and it may still be resumed

	// A plan sets these.
	kept    []store.Part // the parts that linger
	counted bool         // it is the ID's first commit on the side
}

// end is Engine.end for a grant with an ID.
func (h *handle) end(caller context.Context, op Op, granted []store.Part, how *closing) error {
	e, start := h.engine, h.engine.Now()
	apportion(h.local, nil, &Ending{})
	for i := range h.local {
		_ = h.local[i].Source.Apply(caller, store.Step{Parts: h.local[i : i+1]}) // Only the store can fail.
	}
	var late error
	if !how.Failed && slices.ContainsFunc(granted, func(p store.Part) bool { return p.Rule.Kind.Counted && binding(p.Rule) && p.Ticket.Leased }) {
		late = errCommitLate
	}
	for _, r := range how.reports {
		s := h.sideOf(r.Rule)
		s.mu.Lock()
		if r.Rule.Kind.Metered && !s.used && !s.duplicate { // Nothing was reserved, but it is still charged.
			s.used, granted = true, append(granted, store.Part{Counter: r.Counter})
		}
		s.mu.Unlock()
	}
	if len(granted) == 0 && len(h.inUse()) == 0 {
		return nil
	}
	caps := slices.DeleteFunc(slices.Clone(granted), func(p store.Part) bool { return !p.Rule.Kind.Counted })
	first, ended := append(granted, store.Part{Counter: store.Counter{Tenant: h.Tenant}})[0], e.budgets.now()
	return e.finish(caller, late, func(ctx context.Context) error {
		var doubted []*store.Part
		outage := h.flush(ctx)
		how.global = h.owedGlobally(how)
		for _, s := range h.inUse() {
			var parts []store.Part
			if e.blocks != nil {
				defer e.blocks.ChargeReports(h.preview(s, how))()
			}
			if outage == nil {
				parts, outage = h.endSide(ctx, s, how)
			}
			if outage == nil {
				if !how.Failed && !how.counted {
					h.recountCaps(ctx, s, caps)
				}
				doubted = e.afterEnding(ctx, start, parts, doubted)
				continue
			}
			h.endLater(s, *how, ended)
			for _, p := range h.preview(s, how) {
				if needsConfirming(p) {
					doubted = e.doubt(ctx, doubted, &p)
				}
			}
		}
		if len(how.kept) > 0 {
			e.linger(ctx, how.kept, false)
		}
		return e.conclude(ctx, start, op, &first, doubted, outage)
	})
}

// recountCaps follows a commit that was not the ID's first. It is charged nothing, but
// its work may have created something all the same.
func (h *handle) recountCaps(ctx context.Context, s *side, caps []store.Part) {
	for _, p := range caps {
		if h.sideOf(p.Rule) == s {
			_ = h.engine.outbox.markStaleNow(ctx, p.Counter) // What fails stays queued.
		}
	}
}

// reportEnded tells the observer of parts that have ended with no caller waiting.
func (e *Engine) reportEnded(ctx context.Context, parts []store.Part) {
	start := e.Now()
	_ = e.conclude(ctx, start, "", nil, e.afterEnding(ctx, start, parts, nil), nil) // The observer is told of an overrun.
}

func (h *handle) endLater(s *side, how closing, ended int64) {
	e := h.engine
	how.ended, how.Lingers = ended, false // Its write has had the time of the outage to land.
	h.later(func(ctx context.Context) error {
		ctx = e.Tag(ctx, h.ID.ID)
		parts, err := h.endSide(ctx, s, &how)
		if err == nil { // The observer may call the limiter, which would wait for this step.
			e.outbox.byID.AfterSend(h.own().key, func() { e.reportEnded(ctx, parts) })
		}
		return err
	})
}

// preview returns the side's parts as they will end, if nobody else has changed its record.
func (h *handle) preview(s *side, how *closing) []store.Part {
	s.mu.Lock()
	defer s.mu.Unlock()
	step, _ := h.planEnd(s, s.record.clone(), new(*how))
	return step.Parts
}

func (h *handle) owedGlobally(how *closing) (owed []recordedPart) {
	if how.Failed || len(h.inUse()) < len(h.sides) {
		return nil
	}
	for _, p := range h.preview(h.global(), how) {
		owed = append(owed, recordPart(p.Counter, p.Used))
	}
	return totals(owed)
}

// endSide returns the parts that it has ended.
func (h *handle) endSide(ctx context.Context, s *side, how *closing) ([]store.Part, error) {
	var plan closing
	parts, ran, err := h.update(ctx, s, false, func(r *record, _ string) (store.Step, error) {
		plan = *how
		plan.counted = false
		return h.planEnd(s, r, &plan)
	})
	if how.counted = ran && plan.counted; ran {
		how.kept = plan.kept
	}
	return parts, err
}

func (h *handle) planEnd(s *side, r *record, how *closing) (store.Step, error) {
	if slices.Contains(r.Void, how.attempt) {
		return store.Step{}, errVoid
	}
	t := r.find(h.try)
	if t == nil {
		t = &try{Name: h.try, Holder: h.holder, State: tryOpen, Parts: slices.Clone(s.vanished)}
		r.addPast(t)
		r.compact(h.Rules)
	}
	if h.found {
		t.Holder = h.holder
	}
	switch {
	case how.Failed && (t.State == tryEnded || t.Holder != h.holder), !how.Failed && r.Committed != "" && t.State == tryEnded:
		return store.Step{}, errNoChange
	case how.Failed:
	case r.Committed != "": // Another try has counted, so this one only gives up what it holds.
		return h.settle(s, t, &closing{Ending: Ending{Failed: true}}, nil), nil
	default:
		r.Committed, r.Spent, how.counted = t.Name, false, true
		if s == h.own() {
			r.Global = how.global
		}
	}
	t.Parts = append(t.Parts, s.skipped...)
	reports := h.withBase(how.reports)
	for i := range reports {
		// With no report of its own, work that has run costs its amounts at least.
		if earlier := &reports[i]; reportFor(how.reports, earlier.Rule) == nil && (!how.Failed || how.Charged) {
			earlier.used = max(earlier.used, h.amountOf(t, earlier.Rule, how))
		}
	}
	return h.settle(s, t, how, reports), nil
}

// amountOf returns what a try is charged on a limit if nothing is reported.
func (h *handle) amountOf(t *try, rule *store.Rule, how *closing) (sum int64) {
	if how.Kept != nil {
		return how.Kept(rule)
	}
	for i := range t.Parts {
		if t.Parts[i].Limit == rule.Name {
			sum += t.Parts[i].Amount
		}
	}
	return sum
}

// settle ends a try's parts, and leaves in it what they were charged. It returns the step.
func (h *handle) settle(s *side, t *try, how *closing, reports []report) store.Step {
	if t.Waived {
		reports = slices.DeleteFunc(slices.Clone(reports), func(r report) bool { return r.Rule.Kind.Periodic })
	}
	for _, r := range reports {
		wanted := recordPart(r.Counter, 0)
		if r.Rule.Kind.Metered && h.sideOf(r.Rule) == s && !t.hasCounterOf(&wanted) {
			t.Parts = append(t.Parts, wanted) // Nothing was reserved, but it is still charged.
		}
	}
	parts, recorded, others := h.load(s, t.Parts)
	apportion(parts, reports, &how.Ending)

	// A handle that has not seen this end may still commit, and then needs the amounts.
	mayCommit := how.Failed && (how.lapsed || t.Holder != "")
	stamps := 0
	t.Parts, t.State, t.Ends = others, tryLapsed, 0
	if !how.lapsed {
		t.State, t.Lease = tryEnded, 0
	}
	for i := range parts {
		p, was, kind := &parts[i], recorded[i], parts[i].Rule.Kind
		switch {
		case how.lapsed && !kind.Leased, p.Ticket.Charged && how.Failed && reportFor(reports, p.Rule) == nil:
			p.Action, p.Used = store.None, p.Amount // Only a report corrects a charge.
		case how.Lingers && lingers(*p):
			how.kept, p.Action = append(how.kept, *p), store.None
		case !how.Failed && p.Ticket.Charged && p.Action == store.None && p.Rule.CreditFunc != nil && p.Rule.CountFunc != nil:
			// It is what the try had reported when it lapsed. Its row is dated now, and credits must not pay for both.
			p.Action, p.Ticket.Found = store.Redate, foundAtGrant(parts, p.Counter)
		case kind.Leased && (!p.Ticket.Held() || s.lost):
			p.Lost = p.Used > 0 // Its room has not been held all along.
		}
		if p.Action != store.None {
			if stamps++; how.ended != 0 {
				p.Extra = &store.Extra{Ended: how.ended}
			}
		}

		charged, more := was, recordPart(p.Counter, 0)
		if charged.Step = ""; !p.Ticket.Charged {
			charged = more
		} else if p.Action == store.Redate {
			charged.Stamp = stamps
		}
		if kind.Metered {
			charged.Amount = min(p.Used, charged.Amount)
			more.Amount, more.Stamp = p.Used-charged.Amount, stamps
		}
		if charged.Report = was.Report; !how.lapsed {
			charged.Report = nil
		}
		if charged.Amount > 0 || charged.Report != nil || !how.Failed && more.Amount == 0 {
			t.Parts = append(t.Parts, charged)
		}
		if more.Amount > 0 && p.Action != store.None {
			t.Parts = append(t.Parts, more)
		}
		if rest := p.Amount - charged.Amount - more.Amount; mayCommit && kind.Leased && !p.Ticket.Charged {
			t.Parts = append(t.Parts, recordPart(p.Counter, max(0, rest)))
		}
	}
	return store.Step{Parts: parts}
}

// foundAtGrant returns that of the reservation on a counter, or 0, which takes its row for counted.
func foundAtGrant(parts []store.Part, c store.Counter) int64 {
	if i := slices.IndexFunc(parts, func(p store.Part) bool { return p.Ticket.Leased && p.Is(c) }); i >= 0 {
		return parts[i].Ticket.Found
	}
	return 0
}

// giveUp settles the side's last try if its lease has run out. It is charged what it has
// reported, as of its last renewal, as if no ID had kept track of it.
func (h *handle) giveUp(ctx context.Context, s *side) error {
	return h.lapse(ctx, s, true, func(*try) bool { return false })
}

// suspend is giveUp for the handle's own try, with held even before its lease has run out.
// That work has not ended, so its report goes to the period that is running.
func (h *handle) suspend(ctx context.Context, s *side, held bool) error {
	return h.lapse(ctx, s, false, func(t *try) bool { return held && t.Holder == h.holder })
}

// lapse settles the side's last try if its lease has run out, or if it is open and abandoned.
func (h *handle) lapse(ctx context.Context, s *side, backdate bool, abandoned func(*try) bool) error {
	parts, _, err := h.update(ctx, s, false, func(r *record, _ string) (store.Step, error) {
		t := r.last()
		if !r.overdue(t) && (t.State != tryOpen || !abandoned(t)) {
			return store.Step{}, errNoChange
		}
		how := &closing{Ending: Ending{Failed: true}, lapsed: true}
		if backdate {
			how.ended = t.Renewed
		}
		return h.settle(s, t, how, h.reportsIn(t.Parts)), nil
	})
	if err != nil {
		return err
	}
	h.engine.reportEnded(ctx, parts)
	_, err = h.read(ctx, s)
	return err
}

func isDuplicate(err error, running bool) bool {
	found, ok := errors.AsType[*Duplicate](err)
	return ok && found.Running == running
}
