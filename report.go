package rediscaps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

// Report says what was really used of the limits with the given Unit or Name, by
// the Do, Middleware or interceptor of this limiter that ctx is inside. It does no
// I/O, and the last report stands, so a stream can report its total as it goes.
//
// When the work ends, the report replaces the amount that was reserved:
//
//   - A window or a budget is charged it, whether the work succeeded or failed.
//     Less than the estimate frees the rest. More is charged even past the limit.
//   - A cap commits it, if the work succeeded. More than was reserved is an
//     [ErrInvalid], and the cap then commits what was reserved.
//
// It is an [ErrConfig] outside such work, or for a name that the limiter lacks.
// For a limit that does not apply to the request it does nothing.
func (l *CountLimiter) Report(ctx context.Context, unit string, used int64) error {
	w, ok := ctx.Value(workKey{l}).(*work)
	if !ok {
		return configErrorf("Report needs the context that this limiter's Do, Middleware or interceptor gave to the work")
	}
	return w.reservation.Report(unit, used)
}

// Report is [CountLimiter.Report] for the work of this reservation. End it with
// Commit or Cancel: after a report, CommitN and CommitFor are an [ErrConfig].
func (r *Reservation) Report(unit string, used int64) (err error) {
	if r == nil || r.limiter == nil {
		return nil
	}
	if !r.rules.has(unit) && !r.limiter.core.rules.Load().has(unit) {
		return configErrorf("Report names %q, which is not the Unit or Name of one of the limiter's limits", unit)
	}
	if err := checkAmount(used); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ended {
		return configErrorf("Report was called after the work had ended")
	}
	r.reported = true
	for _, rule := range r.rules.rules {
		if !rule.isCalled(unit) {
			continue
		}
		// One limit's error must not cost the others their report.
		if failure := r.report(rule, used); !rule.Shadow {
			err = cmp.Or(err, failure)
		}
	}
	return err
}

// report is the last that was reported for one limit, as its target's Amount.
type report = quota.Target

func (r *Reservation) reportFor(limit string) *report {
	if i := slices.IndexFunc(r.reports, func(t report) bool { return t.Rule.Name == limit }); i >= 0 {
		return &r.reports[i]
	}
	return nil
}

func (r *Reservation) report(rule *rule, used int64) error {
	last := r.reportFor(rule.Name)
	if last == nil {
		t, applies, err := rule.match(&r.req, false)
		if !applies {
			return err
		}
		r.reports = append(r.reports, t)
		last = &r.reports[len(r.reports)-1]
	}
	last.Amount = used
	if reserved, _ := r.req.amountOf(&rule.quota); rule.quota.Kind.Counted && used > reserved {
		return invalidErrorf("cannot report %d of a reservation for %d on the cap %q", used, reserved, rule.Name)
	}
	return nil
}

// work is a reservation that the limiter renews and ends, as for Do. It is also
// the context that the work runs in, by which Report finds it.
type work struct {
	context.Context //nolint:containedctx // it is the work's context

	caller      context.Context //nolint:containedctx // the work's end may be far from its start
	reservation Reservation
	keepalive   quota.Work
	slotsEnd    *time.Timer // calls cancel; both are nil without a concurrent limit
	cancel      context.CancelCauseFunc
	slotsLost   func() // or nil; it is for work that outlives its context
}

type workKey struct{ limiter *CountLimiter }

func (w *work) Value(key any) any {
	if key == (workKey{w.reservation.limiter}) {
		return w
	}
	return w.Context.Value(key)
}

// String keeps a log line from printing the reservation.
func (w *work) String() string { return "rediscaps work context" }

func (l *CountLimiter) begin(ctx context.Context, req *Request) (*work, error) {
	w := new(work)
	return w, l.open(ctx, &w.reservation, req, charged, quota.Request{Draw: true})
}

// errPanicked stands for the result of work that did not return.
var errPanicked = errors.New("the work panicked")

// run keeps the reservation alive while do runs, and then ends it.
func (w *work) run(ctx context.Context, do func(context.Context) error) (err error) {
	err = errPanicked
	defer func() { w.end(err) }()
	return do(w.start(ctx))
}

// start renews the reservation until end, and returns the work's context.
func (w *work) start(ctx context.Context) context.Context {
	r := &w.reservation
	w.caller, w.Context = ctx, ctx
	var leased, slots bool
	for i := range r.holds {
		leased, slots = leased || r.holds[i].Leased(), slots || r.holds[i].Rule.Kind.Slots
	}
	if slots {
		w.Context, w.cancel = context.WithCancelCause(ctx)
		w.slotsEnd = time.AfterFunc(longestDuration, func() {
			if w.cancel(ErrLeaseLost); w.slotsLost != nil {
				w.slotsLost()
			}
		})
		w.watchSlots()
	}
	if leased {
		r.limiter.running.keepalive.Start(&w.keepalive, (*renewal)(w))
	}
	return w
}

// end commits if failure is nil, and otherwise cancels. The observer is told how that went.
func (w *work) end(failure error) {
	w.keepalive.Stop()
	if r := &w.reservation; failure == nil {
		_ = r.Commit(w.caller)
	} else {
		hungUp := hasEnded(w.caller) || errors.Is(failure, errHungUp)
		r.cancel(w.caller, ending{charged: hungUp, lingers: hungUp || isInterruption(failure)})
	}
	if w.slotsEnd != nil {
		w.slotsEnd.Stop()
		w.cancel(nil)
	}
}

// errHungUp is the failure of work whose client has left, which its context may not show yet.
var errHungUp = fmt.Errorf("the client has hung up: %w", context.Canceled)

// hasEnded is also true of a context whose deadline has passed before its timer has run.
func hasEnded(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}

// isInterruption reports whether work gave up waiting, so that its write may still land.
func isInterruption(err error) bool {
	var slow interface{ Timeout() bool }
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, ErrLeaseLost) ||
		errors.As(err, &slow) && slow.Timeout()
}

// watchSlots sets the time at which the work is cancelled for want of its slots.
func (w *work) watchSlots() {
	r := &w.reservation
	r.renewing.Lock()
	defer r.renewing.Unlock()
	if r.hasEnded() {
		return
	}
	if end, ok := quota.SlotsEnd(r.holds); ok {
		w.slotsEnd.Reset(time.Until(end))
	} else {
		w.slotsEnd.Stop()
	}
}

// renewal keeps its method off the work's context.
type renewal work

func (r *renewal) Renew() (done bool) {
	w := (*work)(r)
	err := w.reservation.Extend(context.WithoutCancel(w.Context)) // The observer is told, and Commit finds out.
	if w.slotsEnd != nil {
		w.watchSlots()
	}
	return !errors.Is(err, ErrUnavailable)
}
