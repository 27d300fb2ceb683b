package rediscaps

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Reservation is a granted request whose work has not ended. A create's whole
// database transaction goes between Reserve and Commit: Commit says that the
// write has landed, and Cancel that it never will.
//
// The first of Commit and Cancel wins, and later calls do nothing and return
// nil, so a deferred Cancel is always right. Both do their work even when ctx is
// cancelled. A reservation that gets neither is dropped after its Lease.
//
// A Reservation is safe for concurrent use. The zero Reservation does nothing,
// for fakes.
type Reservation struct {
	limiter *CountLimiter
	rules   *ruleSet // when it was granted

	mu       sync.Mutex
	req      Request // with what Grow has added
	reported bool

	using sync.Mutex // for all of a Use, and locked first
	room  int64      // that the last growth has left, plus 1, or 0 if that is not known

	grant quota.Grant
}

// Counters returns the reservation's counters as its grant left them, in the order
// of the limits and without a round trip. After Commit or Cancel there are none.
//
// It leaves out those whose numbers are not known, such as that of an unlimited
// cap, or of a FailOpen limit while Redis is down.
func (r *Reservation) Counters() (counters []Counter) {
	if r != nil && r.limiter != nil {
		r.grant.View(func(parts []store.Part) { counters = grantedCounters(parts) })
	}
	return counters
}

// Commit says that the create has landed. It takes one round trip, or none if
// only windows apply and nothing was reported.
//
// It returns nil or [ErrOverrun], which means that the tenant may be over a cap or a budget:
// Redis no longer held the reservation, because the lease ran out, the counter
// was lost or Redis is down, and a recount could not confirm that there was room.
// A budget is charged all the same. A caller who needs a hard cap deletes the entity then,
// and calls Release.
//
// The error matches [ErrUnavailable] too if no recount was possible, or if ctx's
// deadline passed, by at least 50 ms from the call, before a cap was confirmed.
// To wait for the answer in any case, pass a context with no deadline.
//
// With a [Journal], it is an ErrUnavailable if the commit is not durable yet.
func (r *Reservation) Commit(ctx context.Context) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	return r.grant.End(ctx, quota.Ending{})
}

// CommitN is Commit when only n of the reserved amount were created or spent. The
// rest comes free, except in a window: for that, use [Reservation.Report].
//
// An n out of range is an [ErrInvalid]. If one of several caps and budgets has its
// own amount from NFor, any n but 0 is ambiguous and an [ErrConfig]: use
// [Reservation.CommitFor]. After either error the reservation is still open.
func (r *Reservation) CommitN(ctx context.Context, n int64) error {
	return r.commitPart(ctx, "CommitN", func() (Request, error) {
		if n == 0 {
			return Request{}, nil
		}
		name, err := r.soleAmount("CommitN", "CommitFor", func(kind *store.Kind) bool { return kind.Leased && !kind.Slots })
		if err != nil {
			return Request{}, err
		}
		return Request{amount: n}, checkKept(n, r.req.AmountFor(name))
	})
}

// CommitFor is CommitN with an amount for each limit, by Name or Unit. Limits that
// it leaves out are committed whole.
func (r *Reservation) CommitFor(ctx context.Context, amounts map[string]int64) error {
	return r.commitPart(ctx, "CommitFor", func() (kept Request, err error) {
		kept = r.req
		for _, name := range slices.Sorted(maps.Keys(amounts)) {
			if !r.rules.has(name) && !r.limiter.core.rules.Load().has(name) {
				return kept, configErrorf("CommitFor names %q, which is not one of the limiter's limits", name)
			}
			r.eachCalled(name, func(limit string, reserved int64) {
				if _, byName := amounts[limit]; limit == name || !byName {
					kept, err = kept.NFor(limit, amounts[name]), cmp.Or(err, checkKept(amounts[name], reserved))
				}
			})
		}
		return kept, err
	})
}

// commitPart commits the amounts that kept returns, unless that fails.
func (r *Reservation) commitPart(ctx context.Context, method string, kept func() (Request, error)) error {
	if r == nil || r.limiter == nil || r.grant.Ended() {
		return nil
	}
	r.mu.Lock()
	amounts, err := kept()
	if r.reported {
		err = configErrorf("%s was called after Report: end the reservation with Commit or Cancel", method)
	}
	r.mu.Unlock()
	if err != nil {
		return err
	}
	return r.grant.End(ctx, quota.Ending{Kept: func(rule *store.Rule) int64 {
		amount, _ := amounts.amountOf(rule)
		return amount
	}})
}

// eachCalled calls f for each limit with the given Name or Unit.
func (r *Reservation) eachCalled(name string, f func(limit string, reserved int64)) {
	if !r.rules.has(name) {
		f(name, r.req.AmountFor(name))
	}
	for _, rule := range r.rules.rules {
		if isCalled(rule, name) {
			reserved, _ := r.req.amountOf(rule)
			f(rule.Name, reserved)
		}
	}
}

// Cancel says that the work has failed, so its amounts come free, except in a
// window and except for what was reported. If Redis is down it is told later, and
// Cancel returns nil. Its only error is an [ErrUnavailable] from a [Journal].
//
// If ctx has ended, the create's write may still land, so a cap's amount comes free
// only after a tenth of the Lease.
func (r *Reservation) Cancel(ctx context.Context) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	if err := r.grant.End(ctx, quota.Ending{Failed: true, Lingers: hasEnded(ctx)}); errors.Is(err, store.ErrUnwritten) {
		return err
	}
	return nil // The observer is told of an overrun.
}

func checkKept(n, reserved int64) error {
	if n < 0 || n > reserved {
		return invalidErrorf("cannot commit %d of a reservation for %d", n, reserved)
	}
	return nil
}

// soleAmount checks that the limits concerned have one amount. It returns the name
// by which NFor gave it, or "" if it is the request's N.
func (r *Reservation) soleAmount(method, instead string, concerns func(*store.Kind) bool) (name string, err error) {
	if r.req.amounts == nil {
		return "", nil
	}
	parts, err := r.limiter.core.rules.Load().parts(&r.req, known, nil, func(*store.Rule, error) {})
	if err != nil {
		return "", err
	}
	parts = slices.DeleteFunc(parts, func(p store.Part) bool { return !concerns(p.Rule.Kind) })
	// Adding a shadow must not turn a call that worked into an error.
	if quota.FirstEnforced(parts) != nil {
		parts = quota.DropShadows(parts)
	}
	for i, p := range parts {
		_, givenAs := r.req.amountOf(p.Rule)
		if i > 0 && givenAs != name {
			return "", configErrorf("%s is ambiguous, since limit %q has its own amount from NFor: use %s",
				method, cmp.Or(name, givenAs), instead)
		}
		name = givenAs
	}
	return name, nil
}

// Grow reserves n more, and renews the lease. It takes two round trips, so grow
// in large steps. After an error, such as a refusal, the reservation is as it was.
//
// If one of several limits has its own amount from NFor, Grow is ambiguous
// and an [ErrConfig]: use [Reservation.GrowFor]. So is Grow after the end.
func (r *Reservation) Grow(ctx context.Context, n int64) error {
	return r.grow(ctx, n, false, func() (string, error) {
		return r.soleAmount("Grow", "GrowFor", func(*store.Kind) bool { return true })
	})
}

// GrowFor is Grow for the limits with the given Name or Unit.
func (r *Reservation) GrowFor(ctx context.Context, limit string, n int64) error {
	return r.grow(ctx, n, false, func() (string, error) { return limit, checkName("GrowFor's limit", limit) })
}

// grow reserves n more on the limits that which names, or on all if that is "". If it
// is only hoped for, it does not wait, and the observer is not told of a refusal.
func (r *Reservation) grow(ctx context.Context, n int64, hoped bool, which func() (string, error)) error {
	if r == nil || r.limiter == nil {
		return nil
	} else if r.grant.Ended() {
		return errGrowAfterEnd
	}
	r.mu.Lock()
	name, err := which()
	_, tooMuch := r.grownBy(name, n)
	more := Request{tenant: r.req.tenant, attrs: r.req.attrs, wait: r.req.wait, extra: r.req.extra}
	r.mu.Unlock()
	if err := cmp.Or(tooMuch, err); err != nil {
		return err
	}
	if name == "" {
		more = more.N(n)
	} else {
		more = more.NFor(name, n)
	}

	core := r.limiter.core
	how := quota.Request{Tenant: more.tenant, Start: core.engine.Now(), Wait: more.wait}
	if id := more.extras().id; id != nil {
		ctx = core.engine.Tag(ctx, *id)
	}
	if hoped {
		how.Wait = 0
	}
	parts, err := core.match(ctx, core.rules.Load(), OpReserve, &more, grown, nil)
	if err == nil {
		err = r.grant.Grow(ctx, parts, how)
	}
	switch {
	case errors.Is(err, quota.ErrEnded):
		return errGrowAfterEnd
	case hoped && store.AsRefusal(err) != nil:
		return err
	case err != nil:
		return core.finish(ctx, how.Start, OpReserve, more.tenant, parts, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noteRoom(parts)
	r.req, _ = r.grownBy(name, n)
	return nil
}

var errGrowAfterEnd = configErrorf("Grow was called after Commit or Cancel")

// grownBy returns the request with n more under the given name. It needs mu.
func (r *Reservation) grownBy(name string, n int64) (req Request, err error) {
	if req, err = r.req, checkAmount(n); name == "" {
		return req.N(req.amount + n), cmp.Or(err, checkAmount(req.amount+n))
	}
	if shared, ok := req.amounts.get(name); ok && r.rules.Named(name) == nil {
		// It is a Unit, and stays the one name of the limits that take their amount from it.
		req, err = req.NFor(name, shared+n), cmp.Or(err, checkAmount(shared+n))
	}
	r.eachCalled(name, func(limit string, reserved int64) {
		_, own := r.req.amounts.get(limit)
		if _, shared := r.req.amounts.get(name); own || !shared {
			req, err = req.NFor(limit, reserved+n), cmp.Or(err, checkAmount(reserved+n))
		}
	})
	return req, err
}

// Extend renews the lease, in one round trip, or two with a Global limit.
// [CountLimiter.Do] does that by itself. A concurrent limit's slot that Redis has
// lost is taken again, if there is room.
//
// It returns [ErrLeaseLost] if the reservation was already dropped, and
// [ErrUnavailable] if Redis is down. A create may go on after either, and
// Commit then tells whether there was room.
func (r *Reservation) Extend(ctx context.Context) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	return r.grant.Renew(ctx)
}
