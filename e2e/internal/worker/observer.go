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
	unsettled      atomic.Bool
	counted        atomic.Int64 // by a budget, before this call
}

type notesKey struct{}

func withNotes(ctx context.Context) (context.Context, *notes) {
	n := new(notes)
	return context.WithValue(ctx, notesKey{}, n), n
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
	case fellBack && e.Counter.Key.Tenant == "":
		n.globalFallback.Store(true)
	case fellBack:
		n.fallback.Store(true)
	}
}

// notice reports the events that belong to a counter rather than to one call.
func (w *worker) notice(e rediscaps.Event) {
	report := func(what history.NoticeKind) {
		counter, err := parseCounter(e.Counter.Key, false)
		if err != nil {
			panic(err)
		}
		w.report(Report{Notice: &history.Notice{What: what, Limit: e.Counter.Key.Limit, Tenant: counter.Tenant, At: time.Now()}})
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
