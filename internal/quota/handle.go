package quota

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/store"
)

// A request with an ID has a record, which each of its steps replaces along with the
// counters, and only if nobody else has meanwhile. So the rules of an ID are all here in Go:
// a step is planned from the record as this process last saw it, and planned again if the
// store answers with a newer one. A new ID costs no further round trip.
//
// The tenant's counters and the global ones are two sides, each with a record of its own.

// Rules are a limiter's limits.
type Rules interface {
	// Named returns nil if there is no such limit.
	Named(name string) *store.Rule

	// Owners is the [store.NameList] of them all, and Globals whether any is Global.
	Owners() string
	Globals() bool
}

// ID is a request's, with what it takes to find its record.
type ID struct {
	Namespace, Tenant, ID string
	Rules                 Rules
}

// Duplicate is the error for an ID that is in use, or has been charged.
type Duplicate struct{ Running bool }

func (*Duplicate) Error() string { return "the ID is a duplicate" }

// The errors of Resume, Record and Refund, for the public package to word.
var (
	ErrUnknownID    = errors.New("no reservation or charge has the ID")
	ErrOpen         = errors.New("the ID's reservation is open")
	ErrOtherAmounts = errors.New("the ID was charged other amounts")
)

// handle is one call's or one grant's hold on an ID.
type handle struct {
	ID
	engine *Engine
	lease  time.Duration

	// try names the handle's try, and holder the handle, if it has taken that over.
	try, holder string
	found       bool // it takes the try over only as it ends it

	sides [2]side // the tenant's, and the global one

	// growing counts the growths that are under way. Any of them may yet be rolled back.
	growing atomic.Int32

	// base is what earlier handles have reported, and is fixed once Resume has returned.
	// local has the parts that a ledger has granted.
	base  []report
	local []store.Part
}

// side is one of an ID's two records.
type side struct {
	key, tenant string
	rules       Rules

	mu        sync.Mutex     // also across a step
	record    *record        // as it was last seen
	used      bool           // the try has parts here
	duplicate bool           // the ID is one, but only shadows apply, so the work runs and is not charged
	lost      bool           // a renewal has found a reservation missing
	undone    bool           // the try has been rolled back, so it is no loss if the record lacks it
	skipped   []recordedPart // what was granted while the store was down
	vanished  []recordedPart // the try's amounts, if the store's record no longer has it
}

// seen returns the record as it was last seen. Nothing changes that copy.
func (s *side) seen() *record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record
}

func (e *Engine) newHandle(id *ID, lease time.Duration) *handle {
	h := &handle{ID: *id, engine: e, lease: lease, try: newVersion()}
	for i := range h.sides {
		h.sides[i].record, h.sides[i].rules = &record{version: store.NoRecord}, id.Rules
	}
	h.sides[0].key, h.sides[0].tenant = keys.IDPrefix(id.Namespace, id.Tenant, false)+keys.Escape(id.ID), id.Tenant
	if id.Rules.Globals() {
		h.sides[1].key = keys.IDPrefix(id.Namespace, id.Tenant, true) + keys.Escape(id.ID)
	}
	return h
}

func newVersion() string {
	return strconv.FormatUint(rand.Uint64()>>4, 32) //nolint:gosec // it must be unique, not secret
}

func (h *handle) own() *side    { return &h.sides[0] }
func (h *handle) global() *side { return &h.sides[1] }

func (h *handle) sideOf(r *store.Rule) *side {
	if r.Global {
		return h.global()
	}
	return h.own()
}

// inUse returns the sides on which the try has parts.
func (h *handle) inUse() (sides []*side) {
	for i := range h.sides {
		s := &h.sides[i]
		s.mu.Lock()
		if s.used {
			sides = append(sides, s)
		}
		s.mu.Unlock()
	}
	return sides
}

// errNoChange from a plan ends an update with no step and no error.
var errNoChange = errors.New("the record needs no change")

// plan changes a copy of the record, and returns the step that goes with that. version is the new one.
type plan func(r *record, version string) (store.Step, error)

// maxPlans bounds the rounds of one update, each of which another process has won.
const maxPlans = 32

// update does the planned step, with take as a Take. It returns the step's parts, or
// nil if no step was needed or the answer to it was lost.
func (h *handle) update(ctx context.Context, s *side, take bool, plan plan) (parts []store.Part, ran bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for range maxPlans {
		next, version := s.record.clone(), newVersion()
		step, err := plan(next, version)
		if errors.Is(err, errNoChange) {
			return nil, false, nil
		} else if err != nil {
			return nil, false, err
		}
		step.Record = h.guard(s, next, version)
		if ran = true; take {
			ran, err = h.engine.Store.Take(ctx, step)
		} else {
			err = h.engine.Store.Apply(ctx, step)
		}
		if err != nil {
			return step.Parts, false, err
		}
		if step.Record.Found == nil {
			if ran {
				s.record = next.written(version, step.Parts, take)
			}
			return step.Parts, ran, nil
		}
		if err := s.see(step.Record.Found, h.try); err != nil || s.record.version == version { // It was delivered twice.
			return nil, err == nil, err
		}
	}
	return nil, false, errors.New("other calls keep changing the ID's record")
}

func (h *handle) guard(s *side, next *record, version string) *store.Record {
	body, _ := json.Marshal(next) // It has only numbers and valid text.
	names := h.Rules.Owners()
	if limits := next.limits(); len(limits) > 0 {
		names = store.NameList(limits)
	}
	return &store.Record{
		Key: s.key, Tenant: s.tenant, Owners: h.Rules.Owners(), Names: names,
		Expect: s.record.version, Version: version, Body: string(body), Keep: next.longestLease() + h.engine.RememberIDs,
	}
}

// written completes a record whose step has run. If only the store knows some of it, the
// next step is planned from the store's copy.
func (r *record) written(version string, parts []store.Part, take bool) *record {
	r.version, r.age = version, 0
	for _, t := range r.Tries {
		for i := range t.Parts {
			switch p := &t.Parts[i]; {
			case p.Stamp == 0:
			case take && (!parts[p.Stamp-1].Ticket.Charged || !parts[p.Stamp-1].Rule.Kind.Periodic): // A budget's charge has a Reset too.
				p.setTicket(parts[p.Stamp-1].Ticket)
			default:
				r.version = store.OnlyRead
			}
		}
	}
	return r
}

// see takes the store's record. If that has been lost or compacted, the handle's own try goes on from memory.
func (s *side) see(stored *store.StoredRecord, own string) error {
	r, err := readRecord(stored)
	if err != nil {
		return err
	}
	switch t := s.record.find(own); {
	case own == "" || t == nil || r.find(own) != nil || s.undone:
	case r.compacted():
		r.restore(t, s.rules)
	case t.State == tryOpen:
		if s.vanished = totals(t.Parts); r.version == store.NoRecord {
			r.Tries, r.Global = append(r.Tries, t), s.record.Global
		}
	}
	s.record = r
	return nil
}

// read gets a side's record, and returns it.
func (h *handle) read(ctx context.Context, s *side) (*record, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	guard := &store.Record{Key: s.key, Tenant: s.tenant, Owners: h.Rules.Owners(), Expect: store.OnlyRead}
	if err := h.engine.Store.Apply(ctx, store.Step{Record: guard}); err != nil {
		return nil, err
	}
	err := s.see(guard.Found, h.try)
	return s.record, err
}

// knows reports whether the handle's limits have one with the rule's counters.
func (h *handle) knows(r *store.Rule) bool {
	known := h.Rules.Named(r.Name)
	return known != nil && known.Keys == r.Keys && known.Global == r.Global
}

// partOf returns a recorded part as the engine needs it. It has no Rule if the limit is
// gone, or counts something else now.
func (h *handle) partOf(p *recordedPart) store.Part {
	rule := h.Rules.Named(p.Limit)
	if rule == nil || rule.Keys.Meaning() != p.Meaning {
		return store.Part{}
	}
	return store.Part{Counter: store.Counter{Rule: rule, Tenant: h.sideOf(rule).tenant, Values: p.Values}, Amount: p.Amount, Ticket: p.ticket()}
}

// load returns the parts that this limiter knows, each beside its recorded form, and then the others.
func (h *handle) load(s *side, all []recordedPart) (parts []store.Part, known, others []recordedPart) {
	for i := range all {
		if p := h.partOf(&all[i]); p.Rule != nil && h.sideOf(p.Rule) == s {
			parts, known = append(parts, p), append(known, all[i])
		} else {
			others = append(others, all[i])
		}
	}
	return parts, known, others
}

// reportsIn returns those that renewals have stored.
func (h *handle) reportsIn(parts []recordedPart) (reports []report) {
	for i := range parts {
		if p := h.partOf(&parts[i]); p.Rule != nil && parts[i].Report != nil {
			reports = append(reports, report{p.Counter, *parts[i].Report})
		}
	}
	return reports
}

// withBase adds what earlier handles have reported to this one's reports.
func (h *handle) withBase(reports []report) []report {
	reports = slices.Clone(reports)
	for _, earlier := range h.base {
		if own := reportFor(reports, earlier.Rule); own != nil {
			own.used = min(own.used+earlier.used, store.MaxAmount)
		} else {
			reports = append(reports, earlier)
		}
	}
	return reports
}

// later has a step on the ID retried until the store has it.
func (h *handle) later(step idStep) {
	h.engine.outbox.byID.Add(h.own().key, []idStep{step})
}

// flush sends the steps on the ID that the store has missed.
func (h *handle) flush(ctx context.Context) error {
	return h.engine.outbox.byID.Flush(ctx, h.own().key)
}

type idKey struct{ engine *Engine }

// Tag makes id the ID of the events that come with the context.
func (e *Engine) Tag(ctx context.Context, id string) context.Context {
	if !e.tagged.Load() {
		e.tagged.Store(true)
	}
	return context.WithValue(ctx, idKey{e}, id)
}

// IDOf returns the ID of an event's context, or "".
func (e *Engine) IDOf(ctx context.Context) (id string) {
	if e.tagged.Load() {
		id, _ = ctx.Value(idKey{e}).(string)
	}
	return id
}
