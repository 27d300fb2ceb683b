package rediscaps

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
)

// Reservation is a granted request whose create has not ended. The create's
// whole database transaction goes between Reserve and Commit: Commit says that
// the write has landed, and Cancel that it never will.
//
// The first of Commit and Cancel wins, and later calls do nothing and return
// nil, so a deferred Cancel is always right. Both do their work even when ctx is
// cancelled. A reservation that gets neither is dropped after its Lease,
// or with its window.
//
// A Reservation is safe for concurrent use. The zero Reservation does nothing,
// for fakes.
type Reservation struct {
	limiter *limiter

	mu    sync.Mutex
	req   Request // with what Grow has added
	holds []hold
	ended bool
}

// Commit says that the create has landed. It takes one round trip.
//
// It returns nil or [ErrOverrun], which means that the tenant may be over its
// limit: Redis could not vouch for the reservation, because the lease ran out,
// the counter was lost or Redis is down, and a recount could not confirm that
// there was room. A caller who needs a hard cap deletes the entity then, and
// calls Release.
//
// The error matches [ErrUnavailable] too if no recount was possible, or if ctx's
// deadline passed before an enforced cap was confirmed. A deadline that is near or
// has passed still allows 50 ms. To wait for the answer in any case, pass a
// context with no deadline.
func (r *Reservation) Commit(ctx context.Context) error {
	return r.end(ctx, OpCommit, func() (Request, error) { return r.req, nil })
}

// CommitN is Commit when only n of the reserved amount were created. The rest
// comes free, except in a window.
//
// An n out of range is an [ErrInvalid]. If one of several caps has its own
// amount from NFor, any n but 0 is ambiguous and an [ErrConfig]: use
// [Reservation.CommitFor]. After either error the reservation is still open.
func (r *Reservation) CommitN(ctx context.Context, n int64) error {
	return r.end(ctx, OpCommit, func() (Request, error) {
		if n == 0 {
			return Request{}, nil
		}
		limit, err := r.soleAmount("CommitN", "CommitFor", false)
		if err != nil {
			return Request{}, err
		}
		return Request{amount: n}, r.checkKept(limit, n)
	})
}

// CommitFor is CommitN with an amount for each limit, by name. Limits that it
// leaves out are committed whole.
func (r *Reservation) CommitFor(ctx context.Context, amounts map[string]int64) error {
	return r.end(ctx, OpCommit, func() (Request, error) {
		kept := r.req
		for _, limit := range slices.Sorted(maps.Keys(amounts)) {
			if _, asked := r.req.amounts.get(limit); !asked && r.limiter.rules.Load().named(limit) == nil {
				return Request{}, configErrorf("CommitFor names %q, which is not one of the limiter's limits", limit)
			}
			if err := r.checkKept(limit, amounts[limit]); err != nil {
				return Request{}, err
			}
			kept = kept.NFor(limit, amounts[limit])
		}
		return kept, nil
	})
}

// Cancel says that the create has failed, so its slots come free, except in a
// window. If Redis is down it is told later, and Cancel returns nil. If Redis has
// lost the reservation, the next request recounts, in case the create did land.
func (r *Reservation) Cancel(ctx context.Context) error {
	return r.end(ctx, OpCancel, func() (Request, error) { return Request{}, nil })
}

// end closes the reservation. kept returns the amounts that were created.
func (r *Reservation) end(ctx context.Context, op Op, kept func() (Request, error)) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	r.mu.Lock()
	if r.ended {
		r.mu.Unlock()
		return nil
	}
	created, err := kept()
	holds := r.holds
	r.ended = err == nil
	r.mu.Unlock()
	if err != nil {
		return err
	}
	return r.limiter.end(ctx, op, holds, created)
}

func (r *Reservation) checkKept(limit string, n int64) error {
	if reserved := r.req.AmountFor(limit); n < 0 || n > reserved {
		return invalidErrorf("cannot commit %d of a reservation for %d", n, reserved)
	}
	return nil
}

// soleAmount checks that the reservation has one amount. It returns the limit
// that has it through NFor, or "" if it is the request's N.
func (r *Reservation) soleAmount(method, instead string, windowsToo bool) (limit string, err error) {
	if r.req.amounts.empty() {
		return "", nil
	}
	targets, err := r.limiter.rules.Load().targets(r.req, known, func(*rule, error) {})
	if err != nil {
		return "", err
	}
	if !windowsToo {
		targets = slices.DeleteFunc(targets, func(t target) bool { return t.rule.Window > 0 })
	}
	// Adding a shadow must not turn a call that worked into an error.
	if anyEnforced(targets) {
		targets = slices.DeleteFunc(targets, func(t target) bool { return t.rule.Shadow })
	}
	for _, t := range targets {
		if _, own := r.req.amounts.get(t.rule.Name); !own {
			continue
		}
		if len(targets) > 1 {
			return "", configErrorf("%s is ambiguous, since limit %q has its own amount from NFor: use %s",
				method, t.rule.Name, instead)
		}
		limit = t.rule.Name
	}
	return limit, nil
}

// Grow reserves n more, and renews the lease. It takes two round trips, so grow
// in large steps. After an error, such as a refusal, the reservation is as it was.
//
// If one of several limits has its own amount from NFor, Grow is ambiguous
// and an [ErrConfig]: use [Reservation.GrowFor]. So is Grow after the end.
func (r *Reservation) Grow(ctx context.Context, n int64) error {
	return r.grow(ctx, n, func() (string, error) { return r.soleAmount("Grow", "GrowFor", true) })
}

// GrowFor is Grow for one limit, by name.
func (r *Reservation) GrowFor(ctx context.Context, limit string, n int64) error {
	return r.grow(ctx, n, func() (string, error) { return limit, checkName("GrowFor's limit", limit) })
}

// grow reserves n more on the limit that which returns, or on all if that is "".
func (r *Reservation) grow(ctx context.Context, n int64, which func() (string, error)) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	errEnded := func() error { return configErrorf("Grow was called after Commit or Cancel") }
	plus := func(req Request, limit string) (Request, error) {
		total := req.AmountFor(limit) + n
		if limit == "" {
			return req.N(total), cmp.Or(checkAmount(n), checkAmount(total))
		}
		return req.NFor(limit, total), cmp.Or(checkAmount(n), checkAmount(total))
	}

	r.mu.Lock()
	limit, err := which()
	req, ended := r.req, r.ended
	r.mu.Unlock()
	if ended {
		return errEnded()
	}
	if _, tooMuch := plus(req, limit); err != nil || tooMuch != nil {
		return cmp.Or(err, tooMuch)
	}
	more, _ := plus(Request{tenant: req.tenant, attrs: req.attrs}, limit)

	// Not under the lock, which a renewal needs while this waits for a recount.
	holds, err := r.limiter.admit(ctx, more)
	if err != nil {
		return err
	}

	r.mu.Lock()
	grown, err := plus(r.req, limit)
	if r.ended {
		err = errEnded()
	}
	if err == nil {
		r.req = grown
		// If a lease is lost, the hold stays apart and Commit finds out.
		r.holds, _ = r.limiter.renew(ctx, r.holds, holds)
	}
	r.mu.Unlock()
	if err != nil {
		r.limiter.abort(ctx, holds)
	}
	return err
}

// Extend renews the lease, in one round trip for each limit. [CountLimiter.Do]
// does that by itself.
//
// It returns [ErrLeaseLost] if the reservation was already dropped, and
// [ErrUnavailable] if Redis is down. The create may go on after either, and
// Commit then tells whether there was room.
func (r *Reservation) Extend(ctx context.Context) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	l, start := r.limiter, r.limiter.observer.start()
	r.mu.Lock()
	if r.ended || len(r.holds) == 0 {
		r.mu.Unlock()
		return nil
	}
	holds, err := l.renew(ctx, r.holds, nil)
	r.holds = holds
	r.mu.Unlock()

	e := holds[0].event(OpExtend)
	e.Err = err
	l.observer.emit(ctx, start, e)
	return err
}
