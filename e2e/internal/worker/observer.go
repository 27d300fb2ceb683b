package worker

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// notes is what the observer learns about one call, which finds it in the call's context.
type notes struct {
	fallback       atomic.Bool // on the tenant's own limits, or in the cache
	globalFallback atomic.Bool
	overrun        atomic.Bool
	renewalFailed  atomic.Bool
	renewed        atomic.Pointer[time.Time] // when the last renewal began that Redis answered
	unsettled      atomic.Bool
	counted        atomic.Int64 // by a budget, before this call
}

type notesKey struct{}

func withNotes(ctx context.Context) (context.Context, *notes) {
	n := new(notes)
	return context.WithValue(ctx, notesKey{}, n), n
}

// renewedSince reports whether Redis has answered a renewal of ctx's call that began after t.
func renewedSince(ctx context.Context, t time.Time) bool {
	n, ok := ctx.Value(notesKey{}).(*notes)
	return ok && n.renewed.Load() != nil && n.renewed.Load().After(t)
}

func (w *worker) observe(ctx context.Context, e rediscaps.Event) {
	if e.Op == rediscaps.OpRecount && e.Outcome == rediscaps.OutcomeFailed {
		now := time.Now()
		w.report(Report{CallbackFailure: &history.CallbackFailure{
			Span:        history.Span{From: now.Add(-e.Duration), To: now},
			CounterOnly: errors.Is(e.Err, errCounterFailed) || w.orders.Load().Counter == CounterHangs,
		}})
	}
	w.notice(e)
	fellBack := e.Outcome == rediscaps.OutcomeFallback && (e.Op == rediscaps.OpReserve || e.Op == rediscaps.OpGet)
	switch n, ok := ctx.Value(notesKey{}).(*notes); {
	case !ok:
	case e.Outcome == rediscaps.OutcomeOverrun:
		n.overrun.Store(true)
		n.unsettled.Store(true) // No other event says how the Commit went.
	case (e.Op == rediscaps.OpCommit || e.Op == rediscaps.OpCancel) && e.Err != nil:
		n.unsettled.Store(true)
	case e.Outcome == rediscaps.OutcomeGranted && !e.Counter.PeriodEnd.IsZero():
		n.counted.Store(e.Counter.Used + e.Counter.Reserved - e.Amount)
	case e.Op == rediscaps.OpExtend && e.Err != nil:
		n.renewalFailed.Store(true)
	case e.Op == rediscaps.OpExtend:
		n.renewed.Store(new(time.Now().Add(-e.Duration)))
	case fellBack && e.Counter.Key.Tenant == "":
		n.globalFallback.Store(true)
	case fellBack:
		n.fallback.Store(true)
	}
}

// notice reports the events that belong to a counter rather than to one call.
func (w *worker) notice(e rediscaps.Event) {
	tenant := func() history.Tenant {
		counter, err := parseCounter(e.Counter.Key, false)
		if err != nil {
			panic(err)
		}
		return counter.Tenant
	}
	now := time.Now()
	report := func(what history.NoticeKind) {
		w.report(Report{Notice: &history.Notice{What: what, Worker: w.ID, Limit: e.Counter.Key.Limit, Tenant: tenant(), At: now}})
	}
	if e.Op == rediscaps.OpRecount && w.Setup.Has(func(l rediscaps.Limit) bool { return history.IsBudget(l) && l.Name == e.Counter.Key.Limit }) {
		w.report(Report{Recount: &history.Recount{Span: history.Span{From: now.Add(-e.Duration), To: now}, Tenant: tenant()}})
	}
	if e.Crossed(history.Mark) {
		report(history.CrossedMark)
	}
	if e.Outcome == rediscaps.OutcomeOverrun {
		report(history.Overran)
	}
	if e.Op == rediscaps.OpPrefetch {
		report(history.TookBlock)
	}
}
