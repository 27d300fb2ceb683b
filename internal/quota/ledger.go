package quota

import (
	"cmp"
	"context"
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
	rule      *store.Rule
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
	*store.Part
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

// read sets the part's State, and needs ledgers.mu. What has ended since the count began may
// or may not be in it, so it is added on top, as overlap is in the store.
func (w *countWaiter) read() {
	book, count := w.ledger, max(0, w.count.Count)
	s := &store.State{Max: w.count.Max, Count: count, Overlap: book.ended - w.count.endedBefore, Period: w.count.Period}
	s.Settled, s.Now, s.Due = count+s.Overlap, time.Duration(time.Now().UnixNano()), time.Duration(store.Unlimited)
	s.Bound = s.Settled + book.granted - book.ended
	if left := time.Until(book.lingerEnds); left > 0 {
		s.Lingering, s.LingersFor = book.lingering, left
	}
	if terms := w.count.Credits; terms != nil {
		s.Credit = terms.Credit
	}
	if s.Period.End != 0 {
		s.ResetsIn = max(time.Millisecond, time.Until(time.UnixMilli(s.Period.End)))
		s.RetryIn = s.ResetsIn
	}
	w.State = s
}

func (l *ledgers) read(waiters []countWaiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range waiters {
		waiters[i].read()
	}
}

// localDecision is a grant or a refusal. If awaited is set, the request fits but
// must wait for that turn, and the refusal is for one that can't.
type localDecision struct {
	refusal *store.Refusal
	recount bool // a new count could change the refusal
	awaited *turn
}

// take grants on all the counters or on none. turns has the request's, and a grant empties it.
func (l *ledgers) take(waiters []countWaiter, turns map[*ledger]*turn, lease time.Duration) (d localDecision) {
	l.mu.Lock()
	defer l.mu.Unlock()
	d.recount = true
	for _, w := range waiters {
		w.read()
		w.ledger.turns.setRoom(w.State.Max - w.State.Settled)
		if refused := w.Refusal(); refused != nil {
			d.refusal, d.recount = store.Harder(d.refusal, refused), d.recount && w.FitsWithout(w.State.Slack())
		}
	}
	for _, w := range waiters {
		if d.refusal == nil && w.Rule.Kind.Counted && w.Rule.Enforced(w.count.Max) != store.Unlimited && !turns[w.ledger].hasCome() {
			if turns[w.ledger] = w.ledger.turns.join(w.Amount, w.Rule.LingerFor()); !turns[w.ledger].hasCome() {
				d.awaited, d.refusal = turns[w.ledger], &store.Refusal{Part: *w.Part, RetryAfter: store.RetryInFlight, InFlight: true}
				d.refusal.Usage = w.State.Upper()
			}
		}
	}
	for _, w := range waiters {
		if d.refusal == nil && w.count.Max != store.Unlimited {
			w.ledger.users++
			w.ledger.granted += w.Amount
			entry := &ledgerEntry{ledgers: l, ledger: w.ledger, amount: w.Amount, turn: turns[w.ledger]}
			delete(turns, w.ledger)
			entry.lease = time.AfterFunc(cmp.Or(lease, w.Rule.Lease), func() { _ = entry.Apply(context.Background(), store.Step{Parts: []store.Part{{Action: store.Commit}}}) })
			w.read()
			w.Source, w.Ticket, w.Usage = entry, store.Ticket{Leased: true}, w.State.Upper()
		}
	}
	return d
}

// ledgerEntry is a reservation in a ledger, and the source of one part. Its fields are
// guarded by ledgers.mu.
type ledgerEntry struct {
	ledgers *ledgers
	ledger  *ledger // nil once it has ended
	amount  int64
	lease   *time.Timer
	turn    *turn // or nil
	lingers bool
}

// Apply implements [store.Source]. It leaves the commit of a budget's usage to the store.
func (en *ledgerEntry) Apply(_ context.Context, step store.Step) error {
	en.ledgers.mu.Lock()
	defer en.ledgers.mu.Unlock()
	p, book := &step.Parts[0], en.ledger
	action := p.Action
	if p.Action = store.None; action == store.Commit {
		if p.Source, p.Ticket, p.Lost = nil, (store.Ticket{}), true; p.Used > 0 && p.Rule.Kind.Metered {
			p.Action = action
		}
	}
	switch {
	case book == nil: // Its lease has run out.
		p.Lost = true
	case action == store.Commit: // The work may have run, so it counts as its amount at least.
		book.granted += max(0, p.Used-en.amount)
		book.ended += max(p.Used, en.amount)
		en.close()
	case action == store.Rollback:
		book.granted -= en.amount
		en.close()
	case action == store.Linger:
		book.lingering, book.lingerEnds, en.lingers = book.lingering+en.amount, time.Now().Add(p.Rule.LingerFor()+p.Rule.Timeout), true
	case action == store.Renew:
		en.lease.Reset(step.LeaseOf(p))
		if later := p.Extras().Later; later != nil {
			if later, ok := later.Source.(*ledgerEntry); ok && later.ledger != nil {
				en.amount += later.amount
				later.close()
			}
		}
	}
	return nil
}

func (en *ledgerEntry) close() {
	if en.lingers {
		en.ledger.lingering -= en.amount
	}
	en.turn.end()
	en.lease.Stop()
	en.ledgers.release(en.ledger)
	en.ledger = nil
}
