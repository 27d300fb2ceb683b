package rediscaps

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// DuplicateError says that a request's ID is in use, or has been charged. The work has not run.
type DuplicateError struct {
	ID string

	// Running says that the first request has not ended, and may still fail. Otherwise it has been charged.
	Running bool
}

// Error names the ID.
func (e *DuplicateError) Error() string {
	return fmt.Sprintf("%v: %q %s", ErrDuplicate, clip(e.ID), e.state())
}

func (e *DuplicateError) state() string {
	if e.Running {
		return "is still running"
	}
	return "has already been charged"
}

// Is matches [ErrDuplicate].
func (e *DuplicateError) Is(target error) bool { return target == ErrDuplicate }

// Resume returns the reservation that any process made with req's tenant and ID, and takes it
// over. It needs no attributes, and renews the lease: req's own, or else the one that it had.
// If that has run out, it takes the amounts again, and a refusal is a [*LimitError].
//
// It is a [*DuplicateError] if the ID has been committed; a retry that is still open then
// gives up its estimates on budgets, and pays them nothing. It is an [ErrNotFound] if the ID is
// unknown or was cancelled: then Reserve again.
//
// An older handle's Cancel now does nothing, and its Extend and Grow give [ErrLeaseLost].
// The first Commit by any handle counts. The new handle's reports start at 0, and add to what
// renewals have stored.
func (l *CountLimiter) Resume(ctx context.Context, req Request) (*Reservation, error) {
	return l.reopen(ctx, req, "Resume", l.core.engine.Resume)
}

// Find returns the last reservation that any process made with req's tenant and ID, for work
// that has already ended: Report, and then Commit or Cancel. Unlike Resume it takes and renews
// nothing, so no limit refuses it. A Commit after the lease, or after a Cancel, is late as any other.
//
// It is a [*DuplicateError] if the ID has been committed, and an [ErrNotFound] if it is unknown,
// or was cancelled by the handle that made it and cost nothing.
func (l *CountLimiter) Find(ctx context.Context, req Request) (*Reservation, error) {
	return l.reopen(ctx, req, "Find", l.core.engine.Find)
}

func (l *CountLimiter) reopen(ctx context.Context, req Request, method string, open func(context.Context, *quota.Grant, quota.Request) error) (*Reservation, error) {
	core := l.core
	r := &Reservation{limiter: l, rules: core.rules.Load()}
	how := quota.Request{Tenant: req.tenant, Start: core.engine.Now(), Wait: req.wait}
	ctx, err := core.readID(ctx, r.rules, &req, &how, method)
	if err == nil {
		err = open(ctx, &r.grant, how)
	}
	if err := core.finish(ctx, how.Start, OpResume, req.tenant, r.grant.Parts(), err); err != nil {
		return nil, err
	}
	r.req = resumedRequest(req, r.grant.Parts())
	return r, nil
}

// resumedRequest returns req with the counters and the amounts of a grant.
func resumedRequest(req Request, parts []store.Part) Request {
	req = req.change(func(extra *requestExtra) {
		for _, p := range parts {
			extra.resumed = append(extra.resumed, p.Counter)
		}
	})
	req.amounts = nil
	if plain := quota.FirstEnforced(parts); plain != nil && plain.Rule.Unit == "" {
		req.amount = plain.Amount
	}
	for _, p := range parts {
		if _, given := req.amounts.get(p.Rule.Unit); p.Rule.Unit != "" && !given {
			req = req.NFor(p.Rule.Unit, p.Amount)
		} else if amount, _ := req.amountOf(p.Rule); amount != p.Amount {
			req = req.NFor(p.Rule.Name, p.Amount)
		}
	}
	return req
}

// Record charges usage that has already happened to the windows and budgets that apply, in
// one round trip, or two with a Global limit. No limit refuses it. It passes over caps and
// concurrent limits, and over a window or period that began after [Request.At]. Credits pay
// for it as they would have at that time, also in the period before.
//
// It returns nil only once Redis has the charge, so retry after an [ErrUnavailable]. With an
// ID a repeat is nil and charges nothing, or an [ErrInvalid] if its amounts differ. A row
// that is in SpentFunc's table before or after its Record counts once.
func (l *CountLimiter) Record(ctx context.Context, req Request) error {
	req.wait = 0
	_, err := l.core.take(ctx, nil, l.core.rules.Load(), &req, recorded, quota.Request{Spend: true, Force: true})
	if duplicate, ok := errors.AsType[*DuplicateError](err); ok && !duplicate.Running {
		return nil
	}
	return err
}

// Refund gives back all that req's ID was charged, in any of its tries, to the windows and
// periods that are still running. It needs no attributes, and a repeat gives nothing more. The
// ID stays used. With a SpentFunc, delete the usage row first: a count that still finds it
// may take it for other usage, which stays charged until the period ends.
//
// On a budget with credits it also waits for a recount, so no callback of that budget may call it.
// After an [ErrUnavailable], call it again.
//
// It gives nothing to a cap, which needs Release. After a Reset, it gives back only what a count
// has found again. It is an [ErrNotFound] if the ID is unknown, and an [ErrInvalid] while its
// reservation is open: cancel that.
func (l *CountLimiter) Refund(ctx context.Context, req Request) error {
	core := l.core
	how := quota.Request{Start: core.engine.Now()}
	ctx, err := core.readID(ctx, core.rules.Load(), &req, &how, "Refund")
	var refunded []store.Part
	if err == nil {
		refunded, err = core.engine.Refund(ctx, *how.ID)
	}
	for _, p := range refunded {
		core.engine.Emit(ctx, quota.Event{Op: quota.Op(OpRefund), Start: how.Start, Counter: p.Counter, Amount: p.Amount})
	}
	if err != nil {
		return core.finish(ctx, how.Start, OpRefund, req.tenant, nil, err)
	}
	return nil
}

// readID is readExtras for a method that needs an ID.
func (l *limiter) readID(ctx context.Context, rules *ruleSet, req *Request, how *quota.Request, method string) (context.Context, error) {
	if req.extras().id == nil {
		return ctx, invalidErrorf("%s needs a request with an ID", method)
	}
	if err := checkID("tenant", req.tenant); err != nil {
		return ctx, err
	}
	withoutTime := req.change(func(extra *requestExtra) { extra.at = nil })
	return l.readExtras(ctx, rules, &withoutTime, how)
}

// readExtras checks a request's ID, lease and time, and puts them in how. It returns the context for its events.
func (l *limiter) readExtras(ctx context.Context, rules *ruleSet, req *Request, how *quota.Request) (context.Context, error) {
	if id := req.extra.id; id != nil {
		if err := checkID("ID", *id); err != nil {
			return ctx, err
		}
		ctx, how.ID = l.engine.Tag(ctx, *id), &quota.ID{Namespace: string(rules.namespace), Tenant: req.tenant, ID: *id, Rules: rules}
	}
	switch lease := req.extra.lease; {
	case lease == nil:
	case *lease < time.Millisecond || *lease > maxLease:
		return ctx, invalidErrorf("the lease is %v, and must be from 1ms to 30 days", *lease)
	case !how.Draw && !how.Spend:
		how.Lease = *lease
	}
	switch at := req.extra.at; {
	case at == nil:
	case !how.Force:
		return ctx, configErrorf("At is for Record, and this call charges now")
	case at.Year() <= 1970 || at.Year() > 9999:
		return ctx, invalidErrorf("the time of the usage is in the year %d, and must be from 1971 until now", at.Year())
	default:
		how.At = at.UnixMilli()
	}
	return ctx, nil
}

// idError words the errors of package quota about an ID.
func idError(id string, err error) error {
	if duplicate, ok := err.(*quota.Duplicate); ok { //nolint:errorlint // it is never wrapped
		return &DuplicateError{ID: id, Running: duplicate.Running}
	}
	switch {
	case errors.Is(err, quota.ErrUnknownID):
		return fmt.Errorf("%w: the ID %q is unknown, or its last try was cancelled", ErrNotFound, clip(id))
	case errors.Is(err, quota.ErrOpen):
		return invalidErrorf("the ID %q has an open reservation: cancel that", id)
	case errors.Is(err, quota.ErrOtherAmounts):
		return invalidErrorf("the amounts for %q differ: %s", id, err.Error())
	case errors.Is(err, store.ErrAhead):
		return invalidErrorf("the time of the usage is more than a minute ahead")
	}
	return err
}
