package rediscaps

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

// work is a reservation that the limiter renews and ends, as for Do. It is also
// the context that the work runs in, by which Report finds it.
type work struct {
	context.Context //nolint:containedctx // it is the work's context

	caller      context.Context //nolint:containedctx // the work's end may be far from its start
	reservation Reservation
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
	return w, l.open(ctx, &w.reservation, req, true)
}

// start renews the reservation until end, and returns the work's context. slotsLost,
// if set, is for work that outlives that context.
func (w *work) start(ctx context.Context, slotsLost func()) context.Context {
	w.caller, w.Context = ctx, w.reservation.grant.KeepAlive(ctx, slotsLost)
	return w
}

// end commits if failure is nil, and otherwise cancels. The observer is told how that went.
func (w *work) end(failure error) {
	var how quota.Ending
	if failure != nil {
		hungUp := hasEnded(w.caller) || errors.Is(failure, errHungUp)
		how = quota.Ending{Failed: true, Charged: hungUp, Lingers: hungUp || isInterruption(failure)}
	}
	_ = w.reservation.grant.End(w.caller, how)
}

var (
	// errPanicked stands for the result of work that did not return.
	errPanicked = errors.New("the work panicked")

	// errHungUp is the failure of work whose client has left, which its context may not show yet.
	errHungUp = fmt.Errorf("the client has hung up: %w", context.Canceled)
)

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
