package link

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// MaxQueue is how many calls may wait for one server.
	MaxQueue = 1 << 15

	// A batch that would travel alone is closed once it is ample, so that a
	// crowd splits in two and does not leave one side idle.
	ampleBatch = 32
	usualBatch = 128
	maxBatch   = 1024 // when every sender is waiting

	// Refusals that go on this long are an outage: go-redis retries each one
	// with pauses, which every caller would otherwise sit through.
	lastingRefusal = time.Second

	// Two senders keep both sides busy: Redis runs one batch while Go prepares
	// the next. More would only make the batches smaller, unless replies are
	// slow to come, which is when the others start.
	eagerSenders  = 2
	maxSenders    = 8
	slowReply     = 500 * time.Microsecond
	verySlowReply = 2 * time.Millisecond

	// maxStuck bounds the senders that a dead server has kept, when the client
	// has no read timeout to free them.
	maxStuck = 64
)

// lane is the queue for one server, so that a slow shard delays no other.
type lane struct {
	link     *Link
	node     *redis.Client // nil if the link's client is not sharded, or hides its nodes
	watchdog watchdog
	breaker  breaker

	// detour is a promoted replica that the cluster client has not heard of.
	detour atomic.Pointer[redis.Client]

	mu       sync.Mutex
	refusing struct{ since, last time.Time }
	queue    []*batch
	queued   int    // calls
	someKey  string // a key that the server holds, for probes
	senders  int
	inFlight []*batch
	stuck    int // senders whose batch was given up, and who no longer count
	lastSend time.Time
	lastSize int
}

func newLane(l *Link, node *redis.Client) *lane {
	ln := &lane{link: l, node: node}
	ln.watchdog = watchdog{link: l, probe: ln.probe}
	if node != nil || l.options != nil {
		ln.watchdog.probeDirectly = ln.probeDirectly
	}
	ln.breaker = breaker{timeout: l.timeout, recovered: ln.recovered, onTrip: ln.abandonAll}
	return ln
}

// enqueue adds c to the batch that is filling, and returns that.
func (ln *lane) enqueue(c *call, essential bool) (*batch, error) {
	if err := ln.breaker.check(); err != nil {
		return nil, err
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.queued >= MaxQueue && !essential {
		return nil, errQueueFull
	}
	b := ln.filling(c.command, essential)
	b.calls = append(b.calls, c)
	b.waiting.Add(1)
	ln.queued++
	ln.someKey = c.key
	ln.addSender()
	return b, nil
}

// addSender starts a sender if the queue needs one. ln.mu must be held.
func (ln *lane) addSender() {
	wanted := ln.senders < eagerSenders || ln.senders < maxSenders && ln.stalled()
	if wanted && ln.stuck < maxStuck {
		ln.senders++
		ln.lastSend = time.Now()
		go ln.drain(ln.lastSize > 1 || ln.senders > 1)
	}
}

// stalled reports whether the queue needs another sender. One that has just been
// answered is about to take a batch, so a fresh reply buys some more time.
func (ln *lane) stalled() bool {
	wait := slowReply
	if replied := ln.watchdog.lastReply.Load(); replied != nil && time.Since(*replied) < slowReply {
		wait = verySlowReply
	}
	return time.Since(ln.lastSend) > wait
}

// filling returns the batch that the next call of cmd joins. Commands do not mix,
// since each script call has a fixed cost that a larger batch spreads further.
func (ln *lane) filling(cmd command, essential bool) *batch {
	limit := usualBatch
	if len(ln.queue) == 1 && len(ln.inFlight) == 0 {
		limit = ampleBatch
	} else if len(ln.inFlight) >= maxSenders {
		limit = maxBatch
	}
	for _, b := range ln.queue {
		if !b.closed && b.calls[0].command == cmd {
			if b.closed = len(b.calls) >= limit; !b.closed {
				return b
			}
		}
	}
	// Work that has begun does not wait behind a flood of new work.
	b, at := ln.newBatch(cmd), len(ln.queue)
	b.essential = essential
	for essential && len(ln.inFlight) >= maxSenders && at > 0 && !ln.queue[at-1].essential {
		at--
	}
	ln.queue = slices.Insert(ln.queue, at, b)
	return b
}

// drain sends batches until the queue is empty. Callers who were just answered
// are about to call again: letting them run first is what fills a batch, and it
// needs no timer.
func (ln *lane) drain(crowded bool) {
	for {
		if crowded {
			runtime.Gosched()
		}
		b := ln.take()
		if b == nil {
			return
		}
		crowded = len(b.calls) > 1
		ln.send(b)
		counted, thin := ln.sent(b)
		if !counted {
			return
		}
		crowded = crowded && thin
		b.waiting.Wait()
	}
}

// sent notes that b's sender is free. It reports whether that sender still
// counts, and whether the next batch is so thin that it is worth waiting for.
func (ln *lane) sent(b *batch) (counted, thin bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	i := slices.Index(ln.inFlight, b)
	if i < 0 {
		ln.stuck--
		if len(ln.queue) > 0 {
			ln.addSender()
		}
		return false, false
	}
	ln.inFlight = slices.Delete(ln.inFlight, i, i+1)
	return true, len(ln.queue) == 0 || len(ln.queue[0].calls) < ampleBatch/2
}

// take returns the next batch. If there is none, the sender has retired.
func (ln *lane) take() *batch {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if len(ln.queue) == 0 {
		ln.senders--
		return nil
	}
	b := ln.queue[0]
	ln.queue = slices.Delete(ln.queue, 0, 1)
	ln.queued -= len(b.calls)
	ln.inFlight = append(ln.inFlight, b)
	ln.lastSize, ln.lastSend = len(b.calls), time.Now()
	return b
}

// giveUp ends a batch that the watchdog will not wait for.
func (ln *lane) giveUp(b *batch, cause error) {
	if errors.Is(cause, ErrDown) {
		ln.trip(b, cause) // First, so that these callers' next calls don't wait.
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if i := slices.Index(ln.queue, b); i >= 0 {
		ln.queue = slices.Delete(ln.queue, i, i+1)
		ln.queued -= len(b.calls)
	}
	ln.abandon(b, cause)
	if len(ln.queue) > 0 {
		ln.addSender()
	}
}

// abandon ends b with an error, and stops counting on its sender, which may sit
// on a dead connection long after the server is back. ln.mu must be held.
func (ln *lane) abandon(b *batch, cause error) {
	b.timer.Stop()
	if !b.end(cause) {
		return
	}
	if i := slices.Index(ln.inFlight, b); i >= 0 {
		ln.inFlight = slices.Delete(ln.inFlight, i, i+1)
		ln.senders--
		ln.stuck++
	}
}

// abandonAll fails every call, at the start of an outage.
func (ln *lane) abandonAll(cause error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	for _, b := range slices.Concat(ln.queue, ln.inFlight) {
		ln.abandon(b, cause)
	}
	ln.queue, ln.queued = nil, 0
}

// trip starts an outage on the evidence of b. A batch that has been given up
// is no evidence: its error can arrive after the server is back.
func (ln *lane) trip(b *batch, cause error) {
	if !b.ended.Load() {
		ln.breaker.trip(cause)
	}
}

// keepsRefusing notes a refusal, and reports whether they have gone on for long.
func (ln *lane) keepsRefusing() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	now := time.Now()
	if now.Sub(ln.refusing.last) > lastingRefusal {
		ln.refusing.since = now
	}
	ln.refusing.last = now
	return now.Sub(ln.refusing.since) > lastingRefusal
}

// idle reports whether the lane has had nothing to do for d.
func (ln *lane) idle(d time.Duration) bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.senders == 0 && time.Since(ln.lastSend) >= d && ln.breaker.outage.Load() == nil
}
