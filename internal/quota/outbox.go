package quota

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/pending"
	"github.com/rediscaps/rediscaps/internal/store"
)

// maxStaleCounters bounds the outbox. A mark must never be dropped, so past this
// the fallback admits nothing on a further counter.
const maxStaleCounters = 250_000

// endingsPerCall keeps a failed send cheap. During an outage every request on a
// counter tries one, and a FailOpen budget queues an ending for each.
const endingsPerCall = 128

var errOutboxFull = fmt.Errorf("it will not be retried, since %d counters already wait to be recounted", maxStaleCounters)

// outbox holds the writes that the store has missed, and delivers them as soon as
// it answers. A call sends a counter's writes before it uses that counter, so a
// process never acts on a count that it knows to be stale.
type outbox struct {
	cfg   *Config
	queue pending.Queue[pendingWrite]
}

// pendingWrite is what a process has yet to tell the store about one counter.
type pendingWrite struct {
	endings []*pendingEnding

	// stale says that something happened that the stored count does not know of.
	// It never expires: an old count is relied on for as long as Counter fails.
	stale bool
}

type pendingEnding struct {
	store.Ending
	target *Target // nil for a rollback

	// After a lease the reservation is gone, and so may be the record by which
	// the store would tell a replay.
	expires time.Time

	done  bool // it has been delivered, or has expired
	stale bool // as a result, its cap's count may have missed a create
}

func newOutbox(cfg *Config) *outbox {
	o := &outbox{cfg: cfg}
	o.queue.Send = o.send
	o.queue.Merge = func(older, newer pendingWrite) pendingWrite {
		return pendingWrite{endings: append(older.endings, newer.endings...), stale: older.stale || newer.stale}
	}
	o.queue.Retry = func(w pendingWrite, err error) (pendingWrite, bool) {
		for ; len(w.endings) > 0 && w.endings[0].done; w.endings = w.endings[1:] {
			w.stale = w.stale || w.endings[0].stale
		}
		return w, (w.stale || len(w.endings) > 0) && !errors.Is(err, store.ErrClosed)
	}
	return o
}

// markStale has a cap or a budget recounted before its next use.
func (o *outbox) markStale(t *Target) { o.queue.Add(t.Key, pendingWrite{stale: true}) }

// markStaleNow is markStale, and tries to tell the store before it returns.
func (o *outbox) markStaleNow(ctx context.Context, t *Target) error {
	return o.queue.Write(ctx, t.Key, pendingWrite{stale: true})
}

// hasRoomFor reports whether marking the counter keeps the outbox within its bound.
func (o *outbox) hasRoomFor(t *Target) bool {
	return o.queue.Len() < maxStaleCounters || o.queue.Any(t.Key, func(pendingWrite) bool { return true })
}

func (o *outbox) retry(t *Target, e store.Ending) {
	queued := &pendingEnding{Ending: e, target: t, expires: time.Now().Add(o.cfg.Lease)}
	o.queue.Add(e.Key, pendingWrite{endings: []*pendingEnding{queued}})
}

// abandon queues the rollback of a grant that its caller never saw.
func (o *outbox) abandon(e store.Ending) { o.retry(nil, e) }

func (o *outbox) flush(ctx context.Context, targets []Target) error {
	for i := 0; i < len(targets) && o.queue.Len() > 0; i++ {
		if err := o.queue.Flush(ctx, targets[i].Key); err != nil {
			return err
		}
	}
	return nil
}

func (o *outbox) send(ctx context.Context, key string, w pendingWrite) error {
	for some := range slices.Chunk(w.endings, endingsPerCall) {
		if err := o.sendEndings(ctx, some); err != nil {
			return err
		}
	}
	if !w.stale && !slices.ContainsFunc(w.endings, func(e *pendingEnding) bool { return e.stale }) {
		return nil
	}
	return o.cfg.Store.Invalidate(ctx, key, store.LastRecount)
}

func (o *outbox) sendEndings(ctx context.Context, queued []*pendingEnding) error {
	var (
		live    []*pendingEnding
		endings []store.Ending
		start   = time.Now()
	)
	for _, e := range queued {
		switch {
		case e.done:
		case start.After(e.expires):
			// A cap's reservation may now be dropped before its row lands.
			e.done, e.stale = true, e.target != nil && e.Rule.Kind.Counted
			o.reportExpiry(ctx, e)
		default:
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
		case receipt.State != nil:
			// The observer may call the limiter, which would wait for this send.
			o.queue.AfterSend(e.Key, func() { o.cfg.reportSettlement(ctx, start, e.target, e.Used, receipt.State) })
		case e.Rule.Kind.Counted:
			e.stale = true
		}
	}
	return err
}

// reportExpiry tells the observer of usage that did not reach the store within a lease.
func (o *outbox) reportExpiry(ctx context.Context, e *pendingEnding) {
	if e.target == nil || !e.Rule.Kind.Metered || e.Action != store.Commit {
		return
	}
	event := Event{
		Op: OpSettle, Start: e.expires.Add(-o.cfg.Lease), Target: e.target, Amount: e.Used,
		Err: fmt.Errorf("%w: %v: a usage of %d did not reach Redis within Lease, and may be lost", ErrUnavailable, e.target, e.Used),
	}
	o.queue.AfterSend(e.Key, func() { o.cfg.emit(ctx, event) })
}
