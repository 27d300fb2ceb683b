package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/pending"
	"github.com/rediscaps/rediscaps/internal/store"
)

// maxStaleCounters bounds the stale marks. A mark must never be dropped, so past this
// the fallback admits nothing on a further counter.
const maxStaleCounters = 250_000

// endingsPerCall keeps a failed send cheap.
const endingsPerCall = 128

var errOutboxFull = fmt.Errorf("it will not be retried, since %d counters already wait to be recounted", maxStaleCounters)

// outbox holds the writes that the store has missed, and delivers them as soon as
// it answers. A call sends a counter's writes before it uses that counter, so a
// process never acts on a count that it knows to be stale.
type outbox struct {
	cfg     *Config
	budgets *budgetMemory

	endings pending.Queue[backlog]

	// stale has the counters whose stored count has missed something. A mark never
	// expires: an old count is relied on for as long as Counter fails.
	stale pending.Queue[struct{}]

	// check tells the observer if a budget in the given state is over its limit.
	check func(ctx context.Context, start time.Time, t *Target, s *store.State)

	// dropped is why writes were given up, if any were.
	dropped atomic.Pointer[error]
}

// backlog is one counter's endings, oldest first.
type backlog []*pendingEnding

type pendingEnding struct {
	store.Ending
	target *Target // nil for a rollback
	queued time.Time

	// sumsUntil is set on usage that holds no ticket and has not been sent. What ends
	// before that time, on the store's clock, is added to it.
	sumsUntil int64

	done bool
}

func newOutbox(cfg *Config) *outbox {
	o := &outbox{cfg: cfg}
	o.budgets = &budgetMemory{outbox: o}
	o.endings.Send, o.endings.Merge = o.send, mergeBacklogs
	o.endings.Retry = func(b backlog, err error) (backlog, bool) {
		b = slices.DeleteFunc(b, func(e *pendingEnding) bool { return e.done })
		return b, len(b) > 0 && o.mayRetry(err)
	}
	o.stale.Send = func(ctx context.Context, key string, _ struct{}) error {
		return cfg.Store.Invalidate(ctx, key, store.LastRecount)
	}
	o.stale.Merge = func(mark, _ struct{}) struct{} { return mark }
	o.stale.Retry = func(mark struct{}, err error) (struct{}, bool) { return mark, o.mayRetry(err) }
	return o
}

func (o *outbox) mayRetry(err error) bool {
	if errors.Is(err, store.ErrClosed) {
		o.dropped.Store(new(fmt.Errorf("some writes were never sent: %w", err)))
		return false
	}
	return true
}

// mergeBacklogs sums what it can, so that memory follows the counters and not the requests.
func mergeBacklogs(older, newer backlog) backlog {
	for _, e := range newer {
		if len(older) > 0 {
			last := older[len(older)-1]
			if e.sumsUntil != 0 && e.Ended < last.sumsUntil {
				last.Used, last.Ended, last.queued = min(last.Used+e.Used, store.MaxAmount), e.Ended, e.queued
				continue
			}
			if e.Action == store.Restore && last.Action == store.Restore && e.Ended == last.Ended && e.Used <= last.Used {
				continue
			}
		}
		older = append(slices.DeleteFunc(older, func(old *pendingEnding) bool { return e.sumsUntil != 0 && old.isMoot() }), e)
	}
	return older
}

// isMoot reports whether the ending is better left unsent.
func (e *pendingEnding) isMoot() bool {
	switch age := time.Since(e.queued); {
	case e.Ticket.Leased || e.Action != store.Commit && e.Action != store.Rollback:
		return false
	case e.Used < e.Amount: // The record that would tell a repeated refund may be gone.
		return age > e.Rule.Lease && e.Sent != nil && e.Sent.Load() != nil
	default: // No window that is still running has that usage.
		return age > e.Rule.Window
	}
}

// markStale has a cap or a budget recounted before its next use.
func (o *outbox) markStale(t *Target) { o.stale.Add(t.Key, struct{}{}) }

// markStaleNow is markStale, and tries to tell the store before it returns.
func (o *outbox) markStaleNow(ctx context.Context, t *Target) error {
	return o.stale.Write(ctx, t.Key, struct{}{})
}

// hasRoomFor reports whether marking the counter keeps the outbox within its bound.
func (o *outbox) hasRoomFor(t *Target) bool {
	return o.stale.Len() < maxStaleCounters || o.stale.Has(t.Key)
}

func (o *outbox) has(t *Target) bool { return o.endings.Has(t.Key) || o.stale.Has(t.Key) }

// retry queues an ending that may have run.
func (o *outbox) retry(t *Target, e store.Ending) {
	o.endings.Add(e.Key, backlog{{Ending: e, target: t, queued: time.Now()}})
}

// addUsage queues usage that has no ticket, and tries to send the counter's backlog.
func (o *outbox) addUsage(ctx context.Context, h *Hold, e store.Ending) error {
	e.Ended = o.budgets.now()
	sum := &pendingEnding{Ending: e, target: h.Target, queued: time.Now()}
	switch rule := h.Rule; {
	case !rule.Kind.Periodic:
		sum.sumsUntil = e.Ended + rule.Window.Milliseconds()/30 + 1
	case h.Period.End > e.Ended:
		sum.sumsUntil = h.Period.End
	case rule.AnchorFunc == nil:
		period, _ := rule.Calendar.Period(time.Time{}, e.Ended, store.Period{})
		sum.sumsUntil = period.End
	default: // Its period could end at any time.
		sum.sumsUntil = time.UnixMilli(e.Ended).Truncate(time.Minute).Add(time.Minute).UnixMilli()
	}
	return o.endings.Write(ctx, e.Key, backlog{sum})
}

// abandon queues the rollback of a grant that its caller never saw.
func (o *outbox) abandon(e store.Ending) { o.retry(nil, e) }

func (o *outbox) flush(ctx context.Context, targets []Target) error {
	for i := 0; i < len(targets) && o.endings.Len()+o.stale.Len() > 0; i++ {
		if err := o.endings.Flush(ctx, targets[i].Key); err != nil {
			return err
		}
		if err := o.stale.Flush(ctx, targets[i].Key); err != nil {
			return err
		}
	}
	return nil
}

// flushAll returns nil only if the store has had every write.
func (o *outbox) flushAll(ctx context.Context) error {
	err := o.endings.FlushAll(ctx)
	if err == nil {
		err = o.stale.FlushAll(ctx)
	}
	if dropped := o.dropped.Load(); dropped != nil {
		return cmp.Or(err, *dropped)
	}
	return err
}

// send goes on to a sum only once all before it has arrived. A sum that has been
// sent can't grow, so otherwise each failed try would leave one more.
func (o *outbox) send(ctx context.Context, _ string, rest backlog) error {
	for len(rest) > 0 {
		n := 1
		for n < min(len(rest), endingsPerCall) && rest[n].sumsUntil == 0 {
			n++
		}
		if err := o.sendEndings(ctx, rest[:n]); err != nil {
			return err
		}
		rest = rest[n:]
	}
	return nil
}

func (o *outbox) sendEndings(ctx context.Context, queued backlog) error {
	var (
		live    backlog
		endings []store.Ending
		start   = time.Now()
	)
	for _, e := range queued {
		if e.sumsUntil, e.done = 0, e.isMoot(); !e.done {
			live, endings = append(live, e), append(endings, e.Ending)
		}
	}
	if len(endings) == 0 {
		return nil
	}
	receipts, err := o.cfg.Store.Settle(ctx, endings)
	for i, e := range live {
		e.Ending, e.done = endings[i], err == nil // It now knows how it was sent.
	}
	for _, receipt := range receipts {
		switch e := live[receipt.Index]; {
		case e.target == nil:
		case e.Action == store.Restore:
			o.budgets.restored(e.target, receipt.State)
		case receipt.State != nil:
			o.budgets.see(e.target, receipt.State, e.Used)
			// The observer may call the limiter, which would wait for this send.
			o.endings.AfterSend(e.Key, func() { o.reportLateUsage(ctx, start, e, receipt) })
		case e.Rule.Kind.Counted:
			o.markStale(e.target)
		}
	}
	return err
}

// reportLateUsage tells the observer of usage that has arrived, and whether it passed
// the budget while the store held nothing for it.
func (o *outbox) reportLateUsage(ctx context.Context, start time.Time, e *pendingEnding, receipt store.Receipt) {
	s := receipt.State
	o.cfg.reportSettlement(ctx, start, e.target, e.Used, s)
	if unreserved := receipt.Lost || !e.Ticket.Leased; unreserved && e.Used > 0 && !e.Rule.Shadow {
		o.check(ctx, start, e.target, s)
	}
}
