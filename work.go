package rediscaps

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

// work is a reservation that the limiter renews and ends, as for Do. It is also
// the context that the work runs in, by which Report finds it.
//
// That context may be kept for any time, so it is small. The reservation is used again
// by a later call, unless the work has asked for it.
type work struct {
	context.Context //nolint:containedctx // it is the work's context

	limiter     *CountLimiter
	reservation *Reservation
	access      atomic.Int32
}

// The values of work.access, which changes at most once.
const (
	unshared = iota
	shared
	recycled
)

var spareReservations = sync.Pool{New: func() any { return new(Reservation) }}

func (r *Reservation) recycle() {
	*r = Reservation{}
	spareReservations.Put(r)
}

type workKey struct{ limiter *CountLimiter }

func (w *work) Value(key any) any {
	if key == (workKey{w.limiter}) {
		return w
	}
	return w.Context.Value(key)
}

// reservationOf returns the reservation of the work that ctx is inside, for the given method.
func (l *CountLimiter) reservationOf(ctx context.Context, method string) (*Reservation, error) {
	w, ok := ctx.Value(workKey{l}).(*work)
	if !ok {
		return nil, configErrorf("%s needs the context that this limiter's Do, Middleware or interceptor gave to the work", method)
	}
	if w.access.CompareAndSwap(unshared, shared); w.access.Load() == recycled {
		return nil, errAfterEnd(method)
	}
	return w.reservation, nil
}

func errAfterEnd(method string) error {
	return configErrorf("%s was called after the work had ended", method)
}

// String keeps a log line from printing the reservation.
func (w *work) String() string { return workContextName }

const workContextName = "rediscaps work context"

func (l *CountLimiter) begin(ctx context.Context, req *Request) (*work, error) {
	r := spareReservations.Get().(*Reservation) //nolint:forcetypeassert // the pool makes nothing else
	if err := l.open(ctx, r, req, true); err != nil {
		r.recycle()
		return nil, err
	}
	return &work{limiter: l, reservation: r}, nil
}

// start renews the reservation until end, and returns the work's context. slotsLost,
// if set, is for work that outlives that context.
func (w *work) start(ctx context.Context, slotsLost func()) context.Context {
	w.Context = w.reservation.grant.KeepAlive(ctx, slotsLost)
	return w
}

// end commits if failure is nil, and otherwise cancels. The observer is told how that went.
func (w *work) end(caller context.Context, failure error) {
	var how quota.Ending
	if failure != nil {
		hungUp := hasEnded(caller) || errors.Is(failure, errHungUp)
		how = quota.Ending{Failed: true, Charged: hungUp, Lingers: hungUp || isInterruption(failure)}
	}
	grant := &w.reservation.grant
	if _ = grant.End(caller, how); grant.Reusable() && w.access.CompareAndSwap(unshared, recycled) {
		w.reservation.recycle()
	}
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
