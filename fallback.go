package rediscaps

import (
	"context"
	"sync"
	"time"
)

// fallback stands in for Redis while it is down. A counter is then a fresh count
// from the callbacks, plus what this process has in flight.
type fallback struct {
	callbacks *callbacks

	mu      sync.Mutex
	ledgers map[string]*ledger // by key in Redis
}

// ledger is one counter's creates in this process. It lives while it has users:
// callers who wait for a count, and grants that have not ended.
type ledger struct {
	redisKey       string
	users          int
	granted, ended int64 // running totals

	// A count that is already running may miss a create that another process
	// has just finished, so callers share the next one.
	running bool
	waiting []*census
}

// census is one run of the callbacks. Its results are set when done is closed.
type census struct {
	run       func() (facts, error)
	rule      *rule
	mustCount bool

	done        chan struct{}
	endedBefore int64
	facts
	err error
}

// tally is a caller's share in a census.
type tally struct {
	*target
	ledger *ledger
	census *census
}

// join asks for a census that starts after this call. The caller must leave.
func (f *fallback) join(ctx context.Context, t *target, mustCount bool) tally {
	f.mu.Lock()
	defer f.mu.Unlock()
	book := f.ledgers[t.redisKey]
	if book == nil {
		if f.ledgers == nil {
			f.ledgers = make(map[string]*ledger)
		}
		book = &ledger{redisKey: t.redisKey}
		f.ledgers[t.redisKey] = book
	}
	book.users++
	for _, next := range book.waiting {
		if next.rule == t.rule && next.mustCount == mustCount {
			return tally{target: t, ledger: book, census: next}
		}
	}

	ctx = context.WithoutCancel(ctx)
	next := &census{rule: t.rule, mustCount: mustCount, done: make(chan struct{})}
	next.run = func() (facts, error) { return f.callbacks.ask(ctx, t, mustCount, nil) }
	book.waiting = append(book.waiting, next)
	if !book.running {
		book.running = true
		book.users++
		go f.count(book)
	}
	return tally{target: t, ledger: book, census: next}
}

// count runs the ledger's censuses, one at a time.
func (f *fallback) count(book *ledger) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for len(book.waiting) > 0 {
		c := book.waiting[0]
		book.waiting = book.waiting[1:]
		c.endedBefore = book.ended
		f.mu.Unlock()
		c.facts, c.err = c.run()
		close(c.done)
		f.mu.Lock()
	}
	book.running = false
	f.release(book)
}

func (f *fallback) leave(tallies []tally) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, t := range tallies {
		f.release(t.ledger)
	}
}

func (f *fallback) release(book *ledger) {
	if book.users--; book.users == 0 {
		if delete(f.ledgers, book.redisKey); len(f.ledgers) == 0 {
			f.ledgers = nil // A map never shrinks.
		}
	}
}

// reading needs the lock. What has ended since the census began may or may not
// be in its count, so it is added on top, as overlap is in Redis.
func (t *tally) reading() reading {
	overlap := t.ledger.ended - t.census.endedBefore
	return reading{target: t.target, slack: overlap, Counter: Counter{
		Key: t.key, Max: t.census.max, Window: t.rule.Window,
		Used: max(0, t.census.count) + overlap, Reserved: t.ledger.granted - t.ledger.ended,
	}}
}

func (f *fallback) readings(tallies []tally) []reading {
	f.mu.Lock()
	defer f.mu.Unlock()
	readings := make([]reading, len(tallies))
	for i := range tallies {
		readings[i] = tallies[i].reading()
	}
	return readings
}

// take grants on all the counters or on none. If it refuses, recount says
// whether a new census could change that.
func (f *fallback) take(tallies []tally, lease time.Duration) (holds []hold, refusal *LimitError, recount bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	recount = true
	for i := range tallies {
		r := tallies[i].reading()
		if refused := r.refusal(); refused != nil {
			refusal, recount = harder(refusal, refused), recount && r.mightFit(r.target.amount)
		}
	}
	if refusal != nil {
		return nil, refusal, recount
	}
	for i := range tallies {
		t := &tallies[i]
		h := hold{target: t.target, amount: t.amount}
		if t.census.max != Unlimited {
			t.ledger.users++
			t.ledger.granted += t.amount
			h.state = new(t.reading().Counter)
			h.local = &localHold{fallback: f, ledger: t.ledger, amount: t.amount}
			h.local.lease = time.AfterFunc(lease, h.local.end)
		}
		holds = append(holds, h)
	}
	return holds, nil, false
}

// localHold is a reservation in a ledger. Its fields are guarded by fallback.mu.
type localHold struct {
	fallback *fallback
	ledger   *ledger // nil once it has ended
	amount   int64
	lease    *time.Timer
}

// end is for a create that may have run, and abort for one that has not.
func (h *localHold) end()   { h.close(func(book *ledger) { book.ended += h.amount }) }
func (h *localHold) abort() { h.close(func(book *ledger) { book.granted -= h.amount }) }

func (h *localHold) close(enter func(*ledger)) {
	h.fallback.mu.Lock()
	defer h.fallback.mu.Unlock()
	if h.ledger != nil {
		enter(h.ledger)
		h.lease.Stop()
		h.fallback.release(h.ledger)
		h.ledger = nil
	}
}

// extend renews the lease and folds later, which may be nil, into the hold. It
// reports whether the hold was still there.
func (h *localHold) extend(lease time.Duration, later *localHold) bool {
	h.fallback.mu.Lock()
	defer h.fallback.mu.Unlock()
	if h.ledger == nil {
		return false
	}
	h.lease.Reset(lease)
	if later != nil && later.ledger != nil {
		h.amount += later.amount
		later.lease.Stop()
		h.fallback.release(later.ledger)
		later.ledger = nil
	}
	return true
}
