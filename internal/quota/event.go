package quota

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/prefetch"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Op has the values of the public type of that name.
type Op string

// Outcome has the values of the public type of that name.
type Outcome string

// The operations that this package reports.
const (
	OpReserve  Op = "reserve"
	OpCommit   Op = "commit"
	OpCancel   Op = "cancel"
	OpRecord   Op = "record"
	OpExtend   Op = "extend"
	OpSettle   Op = "settle"
	OpPrefetch Op = "prefetch"
	OpRelease  Op = "release"
	OpRecount  Op = "recount"
	OpNotice   Op = "notice"
)

const (
	outcomeGranted       Outcome = "granted"
	outcomeShadowRefused Outcome = "shadow_refused"
	outcomeFallback      Outcome = "fallback"
	outcomeOverrun       Outcome = "overrun"
	outcomeDiscarded     Outcome = "discarded"
)

// Event is what the public package makes its own event from.
type Event struct {
	Op      Op
	Outcome Outcome       // "" if it follows from Err
	Start   time.Duration // from Engine.Now, or InMemory

	// Counter has no Rule if the event is about no single counter.
	Counter store.Counter

	Usage  store.Usage
	Period store.Period
	Credit int64
	Amount int64
	Drift  int64
	Rise   Rise
	Err    error
}

// InMemory is the Start of a step that took less time than reading the clock would.
const InMemory time.Duration = -1

// Rise is how an event has changed a counter's usage, where its amount does not tell.
type Rise struct {
	Known    bool
	From, To int64
}

// Now returns the time for an event's Start. It reads no clock unless every event is wanted.
func (e *Engine) Now() time.Duration {
	if !e.Verbose {
		return 0
	}
	return time.Since(e.began)
}

// Emit tells the observer of an event, if that is wanted.
func (e *Engine) Emit(ctx context.Context, event Event) {
	if e.Verbose || event.Err != nil || event.Drift != 0 {
		e.Observer(ctx, event)
	}
}

// RequestEvent is an event for a whole request, which names its first enforced counter.
func RequestEvent(op Op, start time.Duration, tenant string, parts []store.Part) Event {
	event := Event{Op: op, Start: start, Counter: store.Counter{Tenant: tenant}}
	if p := FirstEnforced(parts); p != nil {
		event.Counter, event.Amount = p.Counter, p.Amount
	}
	return event
}

func (e *Engine) reportGrant(ctx context.Context, req *Request, parts []store.Part) {
	op := OpReserve
	if req.Force {
		op = OpRecord
	}
	if len(parts) == 0 {
		e.Emit(ctx, Event{Op: op, Outcome: outcomeGranted, Start: req.Start, Counter: store.Counter{Tenant: req.Tenant}})
	}
	for i := range parts {
		p := &parts[i]
		if req.Force && !p.Ticket.Charged { // It was passed over.
			continue
		}
		e.Observer(ctx, Event{
			Op: op, Outcome: grantOutcome(p), Start: req.Start, Counter: p.Counter, Usage: p.Usage, Period: p.Period(), Credit: p.Credit(), Amount: p.Amount,
			Rise: Rise{Known: p.Rule.Kind.Periodic || prefetch.IsDrawn(p)},
		})
		if p.Rule.Kind.Periodic && p.Ticket.Charged && p.State != nil {
			e.reportSettlement(ctx, req.Start, p, p.Amount)
		}
	}
}

// reportEnd tells of a grant's end, unless op is empty.
func (e *Engine) reportEnd(ctx context.Context, start time.Duration, op Op, first *store.Part, outage error) {
	if op == "" || !e.Verbose && outage == nil {
		return
	}
	event := Event{Op: op, Start: start, Counter: first.Counter, Amount: first.Amount, Err: outage}
	if failure := unwritten(outage); failure != nil {
		event.Err = failure
	} else if outage != nil {
		event.Outcome = outcomeFallback
	}
	e.Observer(ctx, event)
}

// reportSettlement tells that a budget was charged, and is now in the part's State.
func (e *Engine) reportSettlement(ctx context.Context, start time.Duration, p *store.Part, used int64) {
	s := p.State
	event := Event{Op: OpSettle, Start: start, Counter: p.Counter, Usage: s.Likely(p.Rule.Kind), Period: s.Period, Credit: s.Credit, Amount: used, Rise: Rise{Known: true}}
	if s.LastRecount != 0 { // Otherwise the limit is not known, and the next recount has the rise.
		event.Rise.From, event.Rise.To = s.Peak, event.Usage.Used
	}
	e.Emit(ctx, event)
}
