package quota

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Request is how a request asks for its parts.
type Request struct {
	Tenant string
	Start  time.Duration // for the observer
	Wait   time.Duration // for room

	// Spend charges for good. Every part's kind must be metered.
	Spend bool

	// Draw lets the request be granted from blocks, or refused from memory. Its grant must
	// be kept alive until it ends.
	Draw bool

	// Observe asks for every part's Usage. Without it, a cap's may be unknown.
	Observe bool

	// Force and At are for a Spend, and Lease for any other request, as in a [store.Step].
	Force bool
	At    int64
	Lease time.Duration

	ID *ID // or nil

	waiter *waiter // if it has a Wait

	// These are for a request with an ID.
	handle  *handle
	purpose purpose
	global  []recordedPart
	taken   map[*side]lastTake
	attempt string // whose global step a repeat completes
}

// Take gets the amounts of all the parts or of none, and makes g their grant. A
// refusal is a [*store.Refusal]. For a Spend, which leaves nothing to end, g is nil.
func (e *Engine) Take(ctx context.Context, g *Grant, parts []store.Part, req Request) (err error) {
	if req.ID != nil {
		return e.takeWithID(ctx, g, parts, &req)
	}
	if parts, err = e.take(ctx, &req, parts); err != nil {
		return err
	}
	if g != nil {
		g.engine, g.parts, g.mayDraw, g.lease = e, parts, req.Draw, req.Lease
		return nil
	}
	if req.Force {
		return nil
	}
	// This has work to do only for a draw, or for a budget while the store is down.
	apportion(parts, nil, &Ending{})
	return e.end(ctx, "", parts, true)
}

// take returns the parts that were not skipped, and tells the observer of them.
func (e *Engine) take(ctx context.Context, req *Request, parts []store.Part) (_ []store.Part, err error) {
	if req.Wait == 0 {
		err = e.admit(ctx, req, parts)
	} else {
		err = e.queues.wait(ctx, parts, req.Wait, func(w *waiter) error {
			req.waiter = w
			return e.admit(ctx, req, parts)
		})
	}
	if err != nil {
		return nil, err
	}
	if parts = dropSkipped(parts); e.Verbose {
		e.reportGrant(ctx, req, parts)
	}
	return parts, nil
}

func dropSkipped(parts []store.Part) []store.Part {
	for i := range parts { // DeleteFunc alone would copy each part.
		if parts[i].Skipped {
			return slices.DeleteFunc(parts, func(p store.Part) bool { return p.Skipped })
		}
	}
	return parts
}

// admit is one try. If only blocks or interrupted creates are in the way, it waits for them.
func (e *Engine) admit(ctx context.Context, req *Request, parts []store.Part) error {
	if e.blocks != nil {
		return e.admitWithBlocks(ctx, req, parts)
	}
	err := e.ask(ctx, req, parts)
	if err != nil {
		return e.outwaitBlocks(ctx, req, parts, err)
	}
	return nil
}

// ask takes the tenant's own counters, and then the global ones.
func (e *Engine) ask(ctx context.Context, req *Request, parts []store.Part) error {
	own, global := split(parts)
	if len(own) == 0 || len(global) == 0 {
		return e.decide(ctx, req, parts, nil)
	}

	// While a Global limit refuses, don't make keys for requests that can't pass it.
	// A duplicate is told so whatever the room, and so only a step can answer it.
	if req.handle == nil && !req.Force && slices.ContainsFunc(global, func(p store.Part) bool { return p.Rule.Refusing.Load() }) {
		if refusal := e.peekGlobal(ctx, req, global, forPeek); refusal != nil {
			return store.Harder(e.peek(ctx, req, own, forPeek), refusal)
		}
	}
	err := e.decide(ctx, req, own, global)
	if refusal := store.AsRefusal(err); refusal != nil && refusal.RetryAfter > 0 && !refusal.Rule.Global {
		// Don't ask the client to wait for what a global limit would refuse then.
		return store.Harder(refusal, e.peek(ctx, req, global, forPeek))
	}
	if err != nil {
		return err
	}

	granted := time.Now()
	err = e.decide(ctx, req, global, nil)
	if refusal := store.AsRefusal(err); refusal != nil {
		refusal.Rule.Refusing.Store(true)
	}
	// A slow global recount may have used up the first step's lease.
	if err == nil && time.Since(granted) > e.Lease/3 {
		if err = e.retake(ctx, req, own); err == nil {
			err = e.retake(ctx, req, global) // That may have been slow too.
		}
	}
	if err != nil {
		e.rollBack(ctx, req, parts)
	}
	return err
}

// peekGlobal returns the global counters' refusal, if it is one to report.
func (e *Engine) peekGlobal(ctx context.Context, req *Request, global []store.Part, q Query) *store.Refusal {
	refusal := e.peek(ctx, req, global, q)
	if refusal != nil && refusal.BlockedFor > 0 {
		refusal = nil // A read does not pause new blocks, so the caller must try to reserve.
	}
	for i := range global {
		global[i].Rule.Refusing.Store(refusal != nil && refusal.Rule == global[i].Rule)
	}
	return refusal
}

// retake renews parts, or if that fails gives them back and takes them anew.
func (e *Engine) retake(ctx context.Context, req *Request, parts []store.Part) error {
	var err error
	if h := req.handle; h == nil {
		_, err = e.renew(ctx, parts, nil, nil, req.Lease)
	} else if !req.Spend {
		_, err = h.renewSide(ctx, h.sideOf(parts[0].Rule), nil, false)
	}
	if err == nil {
		return nil
	}
	e.rollBack(ctx, req, parts)
	return e.decide(ctx, req, parts, nil)
}

// decide has the store take parts that fit in one step, or the callbacks while it is
// down. global are the parts that the request must get next. After an error the parts hold nothing.
func (e *Engine) decide(ctx context.Context, req *Request, parts, global []store.Part) error {
	if len(parts) == 0 {
		return nil
	}
	err := e.takeInStore(ctx, req, parts, global)
	if err == nil {
		return nil
	}
	for i := range parts {
		parts[i].Clear()
	}
	if !isOutage(err) || req.Force {
		return skipShadows(ctx, parts, err)
	}
	if req.handle != nil {
		if err := req.handle.checkOutage(req, parts, err); !errors.Is(err, errNoChange) {
			return err
		}
	}
	if err = e.takeInOutage(ctx, req, parts, err); errors.Is(err, errStoreIsBack) {
		return e.decide(ctx, req, parts, global)
	} else if err == nil && req.handle != nil {
		req.handle.noteSkipped(parts)
	}
	return err
}

// takeInStore tries until the store grants, or refuses by numbers that no recount would change.
func (e *Engine) takeInStore(ctx context.Context, req *Request, parts, global []store.Part) error {
	var attempts []attempt
	for range maxRounds {
		if err := e.outbox.flush(ctx, parts); err != nil {
			return err
		}
		granted, err := e.tryTake(ctx, req, parts, attempts)
		switch {
		case err != nil:
			return err
		case e.budgets.seeAll(parts): // The store has decided without usage that it has lost.
			if granted {
				e.rollBack(ctx, req, parts)
			}
			continue
		case granted:
			for i := 0; attempts == nil && i < len(parts); i++ { // Otherwise it has just waited for any recount.
				e.recountAhead(ctx, &parts[i])
			}
			return nil
		}
		attempts = see(attempts, parts, req.Force)
		if err := e.recountOrRefuse(ctx, req, attempts, global); err != nil {
			return err
		}
	}
	return tooManyRounds(parts, attempts)
}

// tryTake is one call of the store. attempts are nil for the first.
func (e *Engine) tryTake(ctx context.Context, req *Request, parts []store.Part, attempts []attempt) (granted bool, err error) {
	var sent time.Time
	for i := range parts {
		p := &parts[i]
		if p.Extra = nil; p.Rule.Kind.Slots {
			sent = time.Now()
		}
		if (req.Observe || req.waiter != nil) && !p.Rule.Observed { // A waiter's queue learns the room from the usage.
			p.Rule = p.Rule.AsObserved
		}
		if attempts != nil {
			if p.Extra = attempts[i].retry(); attempts[i].waived {
				p.Rule = p.Rule.Origin.AsUnlimited
			}
		}
	}
	step := store.Step{Parts: parts, Spend: req.Spend, Force: req.Force, At: req.At, Lease: req.Lease, Watched: req.Draw, Abandon: e.abandon}
	if req.handle == nil {
		granted, err = e.Store.Take(ctx, step)
	} else {
		granted, err = req.handle.take(ctx, req, step)
	}
	for i := range parts {
		p := &parts[i]
		if attempts != nil && p.Ticket.Leased { // The counts that the call has waited for may have its row.
			p.Ticket.Found = attempts[i].found
		}
		if p.Rule, p.Extra = p.Rule.Origin, nil; !p.Ticket.Held() {
			p.Usage = store.Usage{Max: store.Unlimited}
		} else if p.Rule.Kind.Slots && !p.Ticket.Kept && binding(p.Rule) && p.Usage.Max != store.Unlimited {
			p.Extra = &store.Extra{Renewed: sent}
		}
	}
	return granted, err
}

// recountOrRefuse follows a try that was not granted. It returns nil if the call
// should try again. It asks the database only what can change the decision.
func (e *Engine) recountOrRefuse(ctx context.Context, req *Request, attempts []attempt, global []store.Part) error {
	refusal := firmRefusal(attempts)
	if refusal != nil && refusal.RetryAfter == 0 {
		return refusal // No recount of the others could change that.
	}
	q := ForRoom
	if slices.ContainsFunc(attempts, func(a attempt) bool { return a.full() }) {
		q = forPeek
	} else if len(global) > 0 && !req.Force && slices.ContainsFunc(attempts, func(a attempt) bool { return a.uncounted() && a.recounts == 0 }) {
		if refusal := e.peekGlobal(ctx, req, global, ForRoom); refusal != nil {
			return refusal
		}
	}
	q.waiter = req.waiter
	again, err := e.recountAsNeeded(ctx, attempts, q)
	if err == nil && !again && refusal != nil {
		return refusal
	}
	return err
}
