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
	endings pending.Queue[backlog]

	// stale has the counters whose stored count has missed something. A mark never
	// expires: an old count is relied on for as long as Counter fails.
	stale pending.Queue[store.Counter]

	// byID has the steps of requests with an ID, in order. Each is safe to repeat.
	byID pending.Queue[[]idStep]

	// dropped is why writes were given up, if any were.
	dropped atomic.Pointer[error]
}

type idStep func(context.Context) error

// backlog is one counter's endings, oldest first.
type backlog []*pendingEnding

// pendingEnding has been delivered once its Action is None.
type pendingEnding struct {
	store.Part
	queued time.Time

	// sumsUntil is set on usage that holds no ticket and has not been sent. What ends
	// before that time, on the store's clock, is added to it.
	sumsUntil int64
}

// open takes the functions that send the two kinds of write.
func (o *outbox) open(send func(context.Context, backlog) error, expire func(context.Context, store.Counter) error) {
	o.endings.Send = func(ctx context.Context, _ string, b backlog) error { return send(ctx, b) }
	o.endings.Merge = mergeBacklogs
	o.endings.Retry = func(b backlog, err error) (backlog, bool) {
		b = slices.DeleteFunc(b, func(e *pendingEnding) bool { return e.Action == store.None })
		return b, len(b) > 0 && o.mayRetry(err)
	}
	o.byID.Send = func(ctx context.Context, _ string, steps []idStep) (err error) {
		for i := 0; i < len(steps) && err == nil; i++ {
			if err = steps[i](ctx); err == nil {
				steps[i] = nil
			}
		}
		return err
	}
	o.byID.Merge = func(older, newer []idStep) []idStep { return append(older, newer...) }
	o.byID.Retry = func(steps []idStep, err error) ([]idStep, bool) {
		return slices.DeleteFunc(steps, func(step idStep) bool { return step == nil }), o.mayRetry(err)
	}
	o.stale.Send = func(ctx context.Context, _ string, c store.Counter) error { return expire(ctx, c) }
	o.stale.Merge = func(c, _ store.Counter) store.Counter { return c }
	o.stale.Retry = func(c store.Counter, err error) (store.Counter, bool) { return c, o.mayRetry(err) }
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
			last, ended := older[len(older)-1], e.Extras().Ended
			if e.sumsUntil != 0 && ended < last.sumsUntil {
				last.Used, last.Extra, last.queued = min(last.Used+e.Used, store.MaxAmount), e.Extra, e.queued
				continue
			}
			if e.Action == store.Restore && last.Action == store.Restore && ended == last.Extra.Ended && e.Used <= last.Used {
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
	case e.Used < e.Taken(): // The record that would tell a repeated refund may be gone.
		return age > e.Rule.Lease && e.Sent != nil && e.Sent.Load() != nil
	default: // No window that is still running has that usage.
		return age > e.Rule.Window
	}
}

// markStale has a cap or a budget recounted before its next use.
func (o *outbox) markStale(c store.Counter) { o.stale.Add(c.Key(), c) }

// markStaleNow is markStale, and tries to tell the store before it returns.
func (o *outbox) markStaleNow(ctx context.Context, c store.Counter) error {
	return o.stale.Write(ctx, c.Key(), c)
}

// hasRoomFor reports whether marking the counter keeps the outbox within its bound.
func (o *outbox) hasRoomFor(c store.Counter) bool {
	return o.stale.Len() < maxStaleCounters || o.stale.Has(c.Key())
}

func (o *outbox) hasEndings(c store.Counter) bool {
	return o.endings.Len() > 0 && o.endings.Has(c.Key())
}

// retry queues a part whose action may have run.
func (o *outbox) retry(p store.Part) {
	o.endings.Add(p.Key(), backlog{{Part: p, queued: time.Now()}})
}

// addUsage queues usage that has no ticket, and tries to send the counter's backlog.
func (o *outbox) addUsage(ctx context.Context, p store.Part, ended int64) error {
	p.Extra = &store.Extra{Ended: ended}
	sum := &pendingEnding{Part: p, queued: time.Now()}
	switch rule := p.Rule; {
	case !rule.Kind.Periodic:
		sum.sumsUntil = ended + rule.Window.Milliseconds()/30 + 1
	case p.Period().End > ended:
		sum.sumsUntil = p.Period().End
	case rule.AnchorFunc == nil:
		period, _ := rule.Calendar.Period(time.Time{}, ended, store.Period{})
		sum.sumsUntil = period.End
	default: // Its period could end at any time.
		sum.sumsUntil = time.UnixMilli(ended).Truncate(time.Minute).Add(time.Minute).UnixMilli()
	}
	return o.endings.Write(ctx, p.Key(), backlog{sum})
}

// flush sends the writes for the parts' counters.
func (o *outbox) flush(ctx context.Context, parts []store.Part) error {
	for i := 0; i < len(parts) && o.endings.Len()+o.stale.Len() > 0; i++ {
		key := parts[i].Key()
		if err := o.endings.Flush(ctx, key); err != nil {
			return err
		}
		if err := o.stale.Flush(ctx, key); err != nil {
			return err
		}
	}
	return nil
}

// flushAll returns nil only if the store has had every write.
func (o *outbox) flushAll(ctx context.Context) error {
	err := o.endings.FlushAll(ctx)
	if err == nil {
		err = o.byID.FlushAll(ctx)
	}
	if err == nil {
		err = o.stale.FlushAll(ctx)
	}
	if dropped := o.dropped.Load(); dropped != nil {
		return cmp.Or(err, *dropped)
	}
	return err
}

// sendBacklog goes on to a sum only once all before it has arrived. A sum that has been
// sent can't grow, so otherwise each failed try would leave one more.
func (e *Engine) sendBacklog(ctx context.Context, rest backlog) error {
	for len(rest) > 0 {
		n := 1
		for n < min(len(rest), endingsPerCall) && rest[n].sumsUntil == 0 {
			n++
		}
		if err := e.sendEndings(ctx, rest[:n]); err != nil {
			return err
		}
		rest = rest[n:]
	}
	return nil
}

func (e *Engine) sendEndings(ctx context.Context, queued backlog) error {
	parts, start := make([]store.Part, len(queued)), e.Now()
	for i, ending := range queued {
		if ending.sumsUntil, ending.State = 0, nil; ending.isMoot() {
			ending.Action = store.None
		}
		parts[i] = ending.Part
	}
	err := e.send(ctx, store.Step{Parts: parts})
	for i, ending := range queued {
		p, action := &parts[i], ending.Action
		switch ending.Part = *p; { // It now knows how it was sent.
		case p.Action != store.None:
		case action == store.Restore && p.State != nil:
			e.budgets.replace(p.Counter, p.State)
		case action == store.Commit && p.State != nil:
			e.budgets.see(p, p.Used)
			// The observer may call the limiter, which would wait for this send.
			e.outbox.endings.AfterSend(p.Key(), func() { e.reportLateUsage(ctx, start, p) })
		case p.Lost && p.Rule.Kind.Counted && (action == store.Commit || p.Used > 0):
			e.outbox.markStale(p.Counter)
		}
	}
	return err
}

// reportLateUsage tells the observer of usage that has arrived, and whether it passed
// the budget while the store held nothing for it.
func (e *Engine) reportLateUsage(ctx context.Context, start time.Duration, p *store.Part) {
	ctx = e.Tag(ctx, "") // It is the context of whichever call sent the usage.
	e.reportSettlement(ctx, start, p, p.Used)
	if unreserved := p.Lost || !p.Ticket.Leased; unreserved && p.Used > 0 && binding(p.Rule) && inDoubt(p.State) {
		_ = e.check(detach(ctx), start, p)
	}
}
