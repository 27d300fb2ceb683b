package rediscaps

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/rediscaps/rediscaps/internal/quota"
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
	mayDraw bool

	// renewing guards holds, also across a round trip. mu guards the rest, and is
	// locked second.
	renewing sync.Mutex
	holds    []quota.Hold

	mu       sync.Mutex
	req      Request // with what Grow has added
	reports  []report
	reported bool
	ended    bool

	stopRenewal context.CancelFunc // of the last Extend

	// A limiter with one limit needs no further allocation.
	oneTarget [1]quota.Target
	oneHold   [1]quota.Hold
}

// Commit says that the create has landed. It takes one round trip, or none if
// only windows apply and nothing was reported.
//
// It returns nil or [ErrOverrun], which means that the tenant may be over a cap:
// Redis no longer held the reservation, because the lease ran out, the counter
// was lost or Redis is down, and a recount could not confirm that there was room.
// A caller who needs a hard cap deletes the entity then, and calls Release.
//
// The error matches [ErrUnavailable] too if no recount was possible, or if ctx's
// deadline passed, by at least 50 ms from the call, before a cap was confirmed.
// To wait for the answer in any case, pass a context with no deadline.
func (r *Reservation) Commit(ctx context.Context) error {
	return r.end(ctx, ending{succeeded: true}, func() (Request, error) { return r.req, nil })
}

// CommitN is Commit when only n of the reserved amount were created or spent. The
// rest comes free, except in a window: for that, use [Reservation.Report].
//
// An n out of range is an [ErrInvalid]. If one of several caps and budgets has its
// own amount from NFor, any n but 0 is ambiguous and an [ErrConfig]: use
// [Reservation.CommitFor]. After either error the reservation is still open.
func (r *Reservation) CommitN(ctx context.Context, n int64) error {
	return r.end(ctx, ending{succeeded: true}, func() (Request, error) {
		if err := r.checkUnreported("CommitN"); err != nil || n == 0 {
			return Request{}, err
		}
		name, err := r.soleAmount("CommitN", "CommitFor", func(t quota.Target) bool {
			return t.Rule.Kind.Leased && !t.Rule.Kind.Slots
		})
		if err != nil {
			return Request{}, err
		}
		return Request{amount: n}, checkKept(n, r.req.AmountFor(name))
	})
}

// CommitFor is CommitN with an amount for each limit, by Name or Unit. Limits that
// it leaves out are committed whole.
func (r *Reservation) CommitFor(ctx context.Context, amounts map[string]int64) error {
	return r.end(ctx, ending{succeeded: true}, func() (kept Request, err error) {
		kept, err = r.req, r.checkUnreported("CommitFor")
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

// eachCalled calls f for each limit with the given Name or Unit.
func (r *Reservation) eachCalled(name string, f func(limit string, reserved int64)) {
	if !r.rules.has(name) {
		f(name, r.req.AmountFor(name))
	}
	for _, rule := range r.rules.rules {
		if rule.isCalled(name) {
			reserved, _ := r.req.amountOf(&rule.quota)
			f(rule.Name, reserved)
		}
	}
}

// Cancel says that the work has failed, so its amounts come free, except in a
// window and except for what was reported. If Redis is down it is told later, and
// Cancel returns nil.
//
// If ctx has ended, the create's write may still land, so a cap's amount comes free
// only after a tenth of the Lease.
func (r *Reservation) Cancel(ctx context.Context) error {
	r.cancel(ctx, ending{lingers: hasEnded(ctx)})
	return nil
}

// ending is how a reservation's work has ended.
type ending struct {
	succeeded bool
	charged   bool // it has failed, but budgets are charged as if it had not
	lingers   bool // it has failed, but its write may still land
}

// cancel leaves an overrun to the observer.
func (r *Reservation) cancel(ctx context.Context, how ending) {
	_ = r.end(ctx, how, func() (Request, error) {
		if how.charged {
			return r.req, nil
		}
		return Request{}, nil
	})
}

// end closes the reservation. committed returns the amounts that were created.
func (r *Reservation) end(ctx context.Context, how ending, committed func() (Request, error)) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	holds, err := r.close(how.succeeded, committed)
	if len(holds) == 0 {
		return err
	}
	if how.succeeded {
		return r.settle(ctx, OpCommit, holds)
	}
	var kept []quota.Hold
	core, start, first := r.limiter.core, r.limiter.core.quota.Now(), holds[0]
	if how.lingers {
		kept = slices.DeleteFunc(slices.Clone(holds), func(h quota.Hold) bool { return !h.Lingers() })
		holds = slices.DeleteFunc(slices.Clone(holds), func(h quota.Hold) bool { return h.Lingers() })
	}
	if len(kept) == 0 {
		return r.settle(ctx, OpCancel, holds)
	}
	core.quota.Linger(ctx, kept, func(ctx context.Context) { _ = r.settle(ctx, "", kept) })
	core.quota.ReportEnd(ctx, start, quota.Op(OpCancel), &first, nil)
	return r.settle(ctx, "", holds)
}

func (r *Reservation) settle(ctx context.Context, op Op, holds []quota.Hold) (err error) {
	if layer := r.limiter.core.prefetch; r.mayDraw {
		err = layer.End(ctx, quota.Op(op), holds)
	} else {
		err = layer.EndNow(ctx, quota.Op(op), holds)
	}
	for i := range holds {
		if h := &holds[i]; h.Used < h.Amount {
			r.limiter.running.queues.Wake(h.Key)
		}
	}
	return err
}

// close returns the holds to end, with what each has used, the first time that it succeeds.
func (r *Reservation) close(succeeded bool, committed func() (Request, error)) ([]quota.Hold, error) {
	r.mu.Lock()
	if r.ended {
		r.mu.Unlock()
		return nil, nil
	}
	kept, err := committed()
	r.ended = err == nil
	stopRenewal := r.stopRenewal
	r.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if stopRenewal != nil {
		stopRenewal() // If Redis is silent, it would keep the caller past its deadline.
	}

	r.renewing.Lock()
	defer r.renewing.Unlock()
	for _, report := range r.reports {
		if report.Rule.Kind.Metered && !slices.ContainsFunc(r.holds, func(h quota.Hold) bool { return h.Key == report.Key }) {
			report.Amount = 0 // Nothing was reserved.
			r.holds = append(r.holds, quota.EmptyHold(new(report)))
		}
	}
	quota.Apportion(r.holds, succeeded, func(h *quota.Hold) (amount int64, reported bool) {
		if report := r.reportFor(h.Rule.Name); report != nil {
			return report.Amount, true
		}
		amount, _ = kept.amountOf(h.Rule)
		return amount, false
	})
	return r.holds, nil
}

// noteProgress gives each budget's first hold the report so far. It needs both locks.
func (r *Reservation) noteProgress() {
	for _, report := range r.reports {
		if i := slices.IndexFunc(r.holds, func(h quota.Hold) bool { return h.Key == report.Key && h.Ticket.Leased }); i >= 0 && report.Rule.Kind.Periodic {
			r.holds[i].Progress = new(report.Amount)
		}
	}
}

func (r *Reservation) hasEnded() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ended
}

func (r *Reservation) checkUnreported(method string) error {
	if r.reported {
		return configErrorf("%s was called after Report: end the reservation with Commit or Cancel", method)
	}
	return nil
}

func checkKept(n, reserved int64) error {
	if n < 0 || n > reserved {
		return invalidErrorf("cannot commit %d of a reservation for %d", n, reserved)
	}
	return nil
}

// soleAmount checks that the limits concerned have one amount. It returns the name
// by which NFor gave it, or "" if it is the request's N.
func (r *Reservation) soleAmount(method, instead string, concerns func(quota.Target) bool) (name string, err error) {
	if r.req.amounts.empty() {
		return "", nil
	}
	targets, err := r.limiter.core.rules.Load().targets(&r.req, known, nil, func(*rule, error) {})
	if err != nil {
		return "", err
	}
	targets = slices.DeleteFunc(targets, func(t quota.Target) bool { return !concerns(t) })
	// Adding a shadow must not turn a call that worked into an error.
	if quota.FirstEnforced(targets) != nil {
		targets = quota.DropShadows(targets)
	}
	for i, t := range targets {
		_, givenAs := r.req.amountOf(t.Rule)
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
	return r.grow(ctx, n, func() (string, error) {
		return r.soleAmount("Grow", "GrowFor", func(quota.Target) bool { return true })
	})
}

// GrowFor is Grow for the limits with the given Name or Unit.
func (r *Reservation) GrowFor(ctx context.Context, limit string, n int64) error {
	return r.grow(ctx, n, func() (string, error) { return limit, checkName("GrowFor's limit", limit) })
}

// grow reserves n more on the limits that which names, or on all if that is "".
func (r *Reservation) grow(ctx context.Context, n int64, which func() (string, error)) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	r.mu.Lock()
	name, err := which()
	_, tooMuch := r.grownBy(name, n)
	more := Request{tenant: r.req.tenant, attrs: r.req.attrs, wait: r.req.wait}
	r.mu.Unlock()
	if err := cmp.Or(tooMuch, err); err != nil {
		return err
	}
	if name == "" {
		more = more.N(n)
	} else {
		more = more.NFor(name, n)
	}

	// Not under the locks, which a renewal needs while this waits for a recount.
	core := r.limiter.core
	holds, err := r.limiter.admit(ctx, core.rules.Load(), &more, grown, quota.Request{}, nil)
	if err != nil {
		return err
	}

	r.renewing.Lock()
	r.mu.Lock()
	req, err := r.grownBy(name, n)
	if err == nil {
		r.req = req
		r.noteProgress()
	}
	r.mu.Unlock()
	if err == nil {
		r.holds, _ = core.prefetch.Renew(ctx, r.holds, holds) // If a lease is lost, the hold stays apart and Commit finds out.
	}
	r.renewing.Unlock()
	if err != nil {
		core.quota.RollBack(ctx, holds)
	}
	return err
}

// grownBy returns the request with n more under the given name. It needs mu.
func (r *Reservation) grownBy(name string, n int64) (req Request, err error) {
	if r.ended {
		return req, configErrorf("Grow was called after Commit or Cancel")
	}
	if req, err = r.req, checkAmount(n); name == "" {
		return req.N(req.amount + n), cmp.Or(err, checkAmount(req.amount+n))
	}
	if shared, ok := req.amounts.get(name); ok && r.rules.named(name) == nil {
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

// Extend renews the lease, in one round trip for each limit that is no window.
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
	core, start := r.limiter.core, r.limiter.core.quota.Now()
	renewal, stop := context.WithCancel(ctx)
	defer stop()
	r.renewing.Lock()
	r.mu.Lock()
	r.stopRenewal = stop
	r.noteProgress()
	r.mu.Unlock()
	if r.hasEnded() || len(r.holds) == 0 {
		r.renewing.Unlock()
		return nil
	}
	holds, err := core.prefetch.Renew(renewal, r.holds, nil)
	first := holds[0].Target
	r.holds = holds
	r.renewing.Unlock()

	if errors.Is(err, context.Canceled) && r.hasEnded() {
		return nil
	}
	if !quota.IsLost(err) {
		err = unavailable(ctx, err)
	}
	core.observe(ctx, quota.Event{Op: quota.Op(OpExtend), Start: start, Target: first, Amount: first.Amount, Err: err})
	return err
}
