package quota

import (
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// ledgers are this process's work in flight, by counter, while the store is down.
type ledgers struct {
	mu    sync.Mutex
	byKey map[string]*ledger
}

// ledger lives while it has users: callers who wait for a count, and grants that
// have not ended.
type ledger struct {
	key            string
	users          int
	granted, ended int64 // running totals

	// A count that is already running may miss a create that another process has
	// just finished, so callers share the next one.
	counts flight.Group[countKey, localCount]
}

type countKey struct {
	rule      *Rule
	mustCount bool
}

// localCount is the result of one run of the callbacks.
type localCount struct {
	store.Findings
	endedBefore int64 // the ledger's, when the run began
	err         error
}

// countWaiter is a caller's share in a local count.
type countWaiter struct {
	*Target
	ledger *ledger
	run    *flight.Run[localCount]
	count  localCount // once it has waited
}

// open returns a counter's ledger. The caller must close it.
func (l *ledgers) open(key string) *ledger {
	l.mu.Lock()
	defer l.mu.Unlock()
	book := l.byKey[key]
	if book == nil {
		if l.byKey == nil {
			l.byKey = make(map[string]*ledger)
		}
		book = &ledger{key: key}
		l.byKey[key] = book
	}
	book.users++
	return book
}

func (l *ledgers) close(waiters []countWaiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range waiters {
		l.release(waiters[i].ledger)
	}
}

func (l *ledgers) release(book *ledger) {
	if book.users--; book.users == 0 {
		if delete(l.byKey, book.key); len(l.byKey) == 0 {
			l.byKey = nil // A map never shrinks.
		}
	}
}

func (l *ledgers) ended(book *ledger) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return book.ended
}

// reading must be called with ledgers.mu held. What has ended since the count began may or may not be
// in it, so it is added on top, as overlap is in the store.
func (w *countWaiter) reading() Reading {
	overlap := w.ledger.ended - w.count.endedBefore
	r := Reading{Target: w.Target, Period: w.count.Period, slack: overlap, Usage: store.Usage{
		Max: w.count.Max, Used: max(0, w.count.Count) + overlap, Reserved: w.ledger.granted - w.ledger.ended,
	}}
	if r.Period.End != 0 {
		r.ResetsIn = max(time.Millisecond, time.Until(time.UnixMilli(r.Period.End)))
		r.retryIn = r.ResetsIn
	}
	return r
}

func (l *ledgers) readings(waiters []countWaiter) []Reading {
	l.mu.Lock()
	defer l.mu.Unlock()
	readings := make([]Reading, len(waiters))
	for i := range waiters {
		readings[i] = waiters[i].reading()
	}
	return readings
}

// take grants on all the counters or on none. If it refuses, recount says
// whether a new count could change that.
func (l *ledgers) take(waiters []countWaiter, lease time.Duration) (holds []Hold, refusal *Refusal, recount bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	recount = true
	for i := range waiters {
		r := waiters[i].reading()
		if refused := r.refusal(); refused != nil {
			refusal, recount = harder(refusal, refused), recount && r.fitsWithout(r.slack)
		}
	}
	if refusal != nil {
		return nil, refusal, recount
	}
	for i := range waiters {
		w := &waiters[i]
		h := EmptyHold(w.Target)
		if w.count.Max != store.Unlimited {
			w.ledger.users++
			w.ledger.granted += w.Amount
			r := w.reading()
			local := &localHold{ledgers: l, ledger: w.ledger, amount: w.Amount}
			local.lease = time.AfterFunc(lease, func() { local.end(0) })
			h.Usage, h.Period, h.local = r.Usage, r.Period, local
		}
		holds = append(holds, h)
	}
	return holds, nil, false
}

// localHold is a reservation in a ledger. Its fields are guarded by ledgers.mu.
type localHold struct {
	ledgers *ledgers
	ledger  *ledger // nil once it has ended
	amount  int64
	lease   *time.Timer
}

// end is for work that may have run. It counts as its amount, or more if it used more.
func (h *localHold) end(used int64) {
	h.close(func(book *ledger) {
		book.granted += max(0, used-h.amount)
		book.ended += max(used, h.amount)
	})
}

// rollBack is for work that has not run.
func (h *localHold) rollBack() { h.close(func(book *ledger) { book.granted -= h.amount }) }

func (h *localHold) close(enter func(*ledger)) {
	h.ledgers.mu.Lock()
	defer h.ledgers.mu.Unlock()
	if h.ledger != nil {
		enter(h.ledger)
		h.lease.Stop()
		h.ledgers.release(h.ledger)
		h.ledger = nil
	}
}

// renew restarts the lease and folds later, which may be nil, into the hold. It
// reports whether the hold was still there.
func (h *localHold) renew(lease time.Duration, later *localHold) bool {
	h.ledgers.mu.Lock()
	defer h.ledgers.mu.Unlock()
	if h.ledger == nil {
		return false
	}
	h.lease.Reset(lease)
	if later != nil && later.ledger != nil {
		h.amount += later.amount
		later.lease.Stop()
		h.ledgers.release(later.ledger)
		later.ledger = nil
	}
	return true
}
