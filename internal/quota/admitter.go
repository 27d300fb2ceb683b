package quota

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Request asks for the amounts of its targets, all or none.
type Request struct {
	Targets []Target
	Start   time.Time // for the observer

	// Deadline, if set, ends every wait for room.
	Deadline time.Time

	// Spend charges for good. Every target's kind must be metered.
	Spend bool

	// Draw lets package prefetch grant the request from memory, and Remembered
	// lets it refuse from memory.
	Draw, Remembered bool
}

// patience returns a context for a wait for room.
func (r *Request) patience(ctx context.Context) (context.Context, context.CancelFunc) {
	if r.Deadline.IsZero() {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, r.Deadline)
}

// gaveUp is the error for a wait for room whose patience has ended.
func (r *Request) gaveUp(ctx context.Context, last *Refusal) error {
	if ctx.Err() != nil && r.Deadline.IsZero() {
		return ctx.Err()
	}
	return interrupted(ctx, last)
}

// Admitter takes requests' amounts, and renews them.
type Admitter struct {
	cfg       *Config
	settler   *Settler
	reader    *Reader
	recounter *recounter
	fallback  *fallback
	outbox    *outbox
	abandon   func(store.Ending)
}

// Admit charges the request to all its counters or to none, and appends a hold
// for each to holds. A refusal is a [*Refusal]. If only prefetched blocks or
// interrupted creates are in the way, it waits for them.
func (a *Admitter) Admit(ctx context.Context, req Request, holds []Hold) ([]Hold, error) {
	var (
		poll  flight.Poller
		waits = map[string]blockWait{}
		last  *Refusal
	)
	for {
		granted, err := a.AdmitNow(ctx, req, holds)
		refusal := AsRefusal(err)
		if last != nil && refusal == nil && err != nil && ctx.Err() != nil && !req.Deadline.IsZero() {
			return nil, interrupted(ctx, last)
		}
		if last = refusal; refusal == nil || refusal.BlockedFor == 0 {
			return granted, err
		}
		wait := waits[refusal.Target.Key]
		if !wait.goesOn(refusal) {
			return nil, refusal
		}
		waits[refusal.Target.Key] = wait
		refusal.Target.noteDelay()
		patience, cancel := req.patience(ctx)
		err = poll.Wait(patience)
		if cancel(); err != nil {
			return nil, req.gaveUp(ctx, refusal)
		}
	}
}

// AdmitNow is Admit without the wait for blocks. It takes the tenant's own
// counters, and then the global ones.
func (a *Admitter) AdmitNow(ctx context.Context, req Request, holds []Hold) ([]Hold, error) {
	own, global := splitGlobal(req.Targets, (*Target).global)
	if len(own) == 0 || len(global) == 0 {
		return a.take(ctx, req, req.Targets, nil, holds)
	}

	// While a Global limit refuses, don't make keys for requests that can't pass it.
	if slices.ContainsFunc(global, func(t Target) bool { return t.Rule.refusing.Load() }) {
		if refusal := a.peekGlobal(ctx, global, forPeek); refusal != nil {
			return nil, harder(a.reader.peek(ctx, own, forPeek), refusal)
		}
	}
	first, err := a.take(ctx, req, own, global, nil)
	if refusal := AsRefusal(err); refusal != nil && refusal.RetryAfter > 0 && !refusal.Target.global() {
		// Don't ask the client to wait for what a global limit would refuse then.
		return nil, harder(refusal, a.reader.peek(ctx, global, forPeek))
	}
	if err != nil {
		return nil, err
	}

	granted := time.Now()
	second, err := a.take(ctx, req, global, nil, nil)
	if refusal := AsRefusal(err); refusal != nil {
		refusal.Target.Rule.refusing.Store(true)
	}
	// A slow global recount may have used up the first step's lease.
	if err == nil && time.Since(granted) > a.cfg.Lease/3 {
		if first, err = a.retake(ctx, req, own, first); err == nil {
			second, err = a.retake(ctx, req, global, second) // That may have been slow too.
		}
	}
	if err != nil {
		a.settler.RollBack(ctx, append(first, second...))
		return nil, err
	}
	return append(append(holds, first...), second...), nil
}

// peekGlobal returns the global counters' refusal, if it is one to report.
func (a *Admitter) peekGlobal(ctx context.Context, global []Target, q Query) *Refusal {
	refusal := a.reader.peek(ctx, global, q)
	if refusal != nil && refusal.BlockedFor > 0 {
		refusal = nil // A read does not pause new blocks, so the caller must try to reserve.
	}
	for i := range global {
		global[i].Rule.refusing.Store(refusal != nil && refusal.Target == &global[i])
	}
	return refusal
}

// retake renews holds, or if that fails gives them back and takes them anew.
func (a *Admitter) retake(ctx context.Context, req Request, targets []Target, holds []Hold) ([]Hold, error) {
	holds, err := a.Renew(ctx, holds, nil)
	if err == nil {
		return holds, nil
	}
	a.settler.RollBack(ctx, holds)
	return a.take(ctx, req, targets, nil, nil)
}

// take reserves on counters that share a hash tag. global are those that the
// request must pass next.
func (a *Admitter) take(ctx context.Context, req Request, targets, global []Target, holds []Hold) ([]Hold, error) {
	if len(targets) == 0 {
		return holds, nil
	}
	granted, err := a.takeInStore(ctx, req.Spend, targets, global, holds)
	switch {
	case err == nil:
		return granted, nil
	case isOutage(err):
		if granted, err = a.fallback.take(ctx, &req, targets, err); errors.Is(err, errStoreIsBack) {
			return a.take(ctx, req, targets, global, holds)
		}
		return append(holds, granted...), err
	case FirstEnforced(targets) == nil && AsRefusal(err) == nil && (!errors.Is(err, context.Canceled) || ctx.Err() == nil):
		return holds, nil // A shadow fails no request.
	}
	return nil, err
}

func (a *Admitter) takeInStore(ctx context.Context, spend bool, targets, global []Target, holds []Hold) ([]Hold, error) {
	if err := a.outbox.flush(ctx, targets); err != nil {
		return nil, err
	}
	claims, slots := make([]store.Claim, len(targets)), false
	for i := range targets {
		claims[i], slots = targets[i].claim(), slots || targets[i].Rule.Kind.Slots
		if t := &targets[i]; t.waiter != nil && !t.Rule.Observed && t.Rule.Kind.Counted {
			claims[i].Rule = t.Rule.observed()
		}
	}

	var attempts []attempt
	for range maxRounds {
		var sent time.Time
		if slots {
			sent = time.Now()
		}
		granted, err := a.cfg.Store.Reserve(ctx, claims, store.ReserveOptions{Spend: spend, Abandon: a.abandon})
		if err != nil {
			return nil, err
		}
		behind, all := a.outbox.budgets.seeAll(targets, claims), holds
		for i := 0; granted && i < len(targets); i++ {
			all = append(all, a.hold(ctx, &targets[i], &claims[i], sent))
		}
		if behind { // The store has decided without usage that it has lost.
			a.settler.RollBack(ctx, all[len(holds):])
			if err := a.outbox.flush(ctx, targets); err != nil {
				return nil, err
			}
			continue
		}
		if granted {
			return all, nil
		}

		if attempts == nil {
			attempts = newAttempts(targets)
		}
		for i := range attempts {
			attempts[i].see(claims[i].State)
		}
		if err := a.recountOrRefuse(ctx, attempts, global); err != nil {
			return nil, err
		}
		for i := range attempts {
			if claims[i].FreshAfter, claims[i].Found = attempts[i].freshAfter(), attempts[i].found; attempts[i].waived {
				claims[i].Rule = attempts[i].Rule.waived
			}
		}
	}
	return nil, tooManyRounds(targets, attempts)
}

// recountOrRefuse follows a try that was not granted. It returns nil if the call
// should try again. It asks the database only what can change the decision.
func (a *Admitter) recountOrRefuse(ctx context.Context, attempts []attempt, global []Target) error {
	refusal := firmRefusal(attempts)
	if refusal != nil && refusal.RetryAfter == 0 {
		return refusal // No recount of the others could change that.
	}
	q := ForRoom
	if slices.ContainsFunc(attempts, func(a attempt) bool { return a.full() }) {
		q = forPeek
	} else if len(global) > 0 && slices.ContainsFunc(attempts, func(a attempt) bool { return a.uncounted() && a.recounts == 0 }) {
		if refusal := a.peekGlobal(ctx, global, ForRoom); refusal != nil {
			return refusal
		}
	}
	again, err := a.recounter.recountAsNeeded(ctx, attempts, q)
	if err == nil && !again && refusal != nil {
		return refusal
	}
	return err
}

func (a *Admitter) hold(ctx context.Context, t *Target, c *store.Claim, sent time.Time) Hold {
	h := Hold{Target: t, Ticket: c.Ticket, Amount: t.Amount, Usage: c.Usage}
	if !c.Ticket.Held() || !c.Rule.Observed && c.Rule.Kind.Counted {
		h.Usage = store.Usage{Max: store.Unlimited}
	}
	if t.Rule.Kind.Slots && !t.Rule.Shadow && h.Usage.Max != store.Unlimited {
		h.slot = &slotLease{renewed: sent}
	}
	if s := c.State; s != nil {
		if h.Period = s.Period; c.Ticket.Charged && t.Rule.Kind.Periodic {
			h.spent = s
		}
		if c.FreshAfter == store.MaxAmount { // Otherwise this call has already waited for any recount.
			a.recounter.recountAhead(ctx, t, s)
		}
	}
	return h
}
