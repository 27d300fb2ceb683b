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
	turns          turns

	lingering  int64 // of what has not ended
	lingerEnds time.Time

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
	if left := time.Until(w.ledger.lingerEnds); left > 0 {
		r.blocked, r.blockedFor, r.now = w.ledger.lingering, left, time.Duration(time.Now().UnixNano())
	}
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

// localDecision is a grant or a refusal. If awaited is set, the request fits but
// must wait for that turn, and the refusal is for one that can't.
type localDecision struct {
	holds   []Hold
	refusal *Refusal
	recount bool // a new count could change the refusal
	awaited *turn
}

// take grants on all the counters or on none. turns has the request's, and a grant empties it.
func (l *ledgers) take(waiters []countWaiter, turns map[*ledger]*turn) (d localDecision) {
	l.mu.Lock()
	defer l.mu.Unlock()
	d.recount = true
	for i := range waiters {
		r := waiters[i].reading()
		waiters[i].ledger.turns.setRoom(r.Max - r.Used)
		if refused := r.refusal(); refused != nil {
			d.refusal, d.recount = harder(d.refusal, refused), d.recount && r.fitsWithout(r.slack)
		}
	}
	for i := 0; i < len(waiters) && d.refusal == nil; i++ {
		w := &waiters[i]
		if w.Rule.Kind.Counted && !w.Rule.Shadow && w.count.Max != store.Unlimited && !turns[w.ledger].hasCome() {
			if turns[w.ledger] = w.ledger.turns.join(w.Amount, w.Rule.LingerFor()); !turns[w.ledger].hasCome() {
				d.awaited, d.refusal = turns[w.ledger], &Refusal{Reading: w.reading(), RetryAfter: retryInFlight, InFlight: true}
			}
		}
	}
	if d.refusal != nil {
		return d
	}
	for i := range waiters {
		w := &waiters[i]
		h := EmptyHold(w.Target)
		if h.Period = w.count.Period; w.count.Max != store.Unlimited {
			w.ledger.users++
			w.ledger.granted += w.Amount
			local := &localHold{ledgers: l, ledger: w.ledger, amount: w.Amount, turn: turns[w.ledger]}
			delete(turns, w.ledger)
			local.lease = time.AfterFunc(w.Rule.Lease, func() { local.end(0) })
			h.Usage, h.local = w.reading().Usage, local
		}
		d.holds = append(d.holds, h)
	}
	return d
}

// localHold is a reservation in a ledger. Its fields are guarded by ledgers.mu.
type localHold struct {
	ledgers *ledgers
	ledger  *ledger // nil once it has ended
	amount  int64
	lease   *time.Timer
	turn    *turn // or nil
	lingers bool
}

// linger has the requests that lack only this hold wait, for at most d. h may be nil.
func (h *localHold) linger(d time.Duration) {
	if h == nil {
		return
	}
	h.ledgers.mu.Lock()
	defer h.ledgers.mu.Unlock()
	if book := h.ledger; book != nil {
		book.lingering, book.lingerEnds, h.lingers = book.lingering+h.amount, time.Now().Add(d), true
	}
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
		if enter(h.ledger); h.lingers {
			h.ledger.lingering -= h.amount
		}
		h.turn.end()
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
		later.turn.end()
		later.lease.Stop()
		h.ledgers.release(later.ledger)
		later.ledger = nil
	}
	return true
}
