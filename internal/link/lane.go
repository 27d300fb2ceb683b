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

	// A batch is closed to further calls at one of these sizes.
	smallBatch = 32 // when it is the only one, so that a crowd keeps two senders busy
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
	recovery recovery

	evictionCheck schedule

	// detour is a promoted replica that the cluster client has not heard of.
	detour atomic.Pointer[redis.Client]

	mu       sync.Mutex
	refusing struct{ since, last time.Time }
	queue    []*batch
	queued   int    // calls
	lastKey  string // a key that the server holds, for probes
	senders  int
	inFlight []*batch
	stuck    int // senders that were written off with their batch, and have not returned
	lastSend time.Time
	lastSize int
}

func newLane(l *Link, node *redis.Client) *lane {
	ln := &lane{link: l, node: node}
	ln.recovery.changed = &l.outageChanged
	ln.watchdog = watchdog{link: l, probe: ln.probe}
	if options := ln.options(); options != nil {
		ln.watchdog.probeDirectly = ln.probeDirectly
		ln.watchdog.seesHandshake = options.Addr != failoverAddr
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
	return ln.add(c, ln.filling(c.command, essential)), nil
}

// enqueueAlone gives c a batch of its own, whose wait counts from opened.
func (ln *lane) enqueueAlone(c *call, opened time.Time) (*batch, error) {
	if err := ln.breaker.check(); err != nil {
		return nil, err
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	b := ln.newBatch(c.command, opened, 1)
	b.closed = true
	ln.queue = append(ln.queue, b)
	return ln.add(c, b), nil
}

// add puts c in b, which is in the queue, and returns b. ln.mu must be held.
func (ln *lane) add(c *call, b *batch) *batch {
	c.lane, b.calls = ln, append(b.calls, c)
	b.waiting.Add(1)
	ln.queued++
	ln.lastKey = c.key
	ln.addSender()
	return b
}

// addSender starts a sender if the queue needs one. ln.mu must be held.
func (ln *lane) addSender() {
	wanted := ln.senders < eagerSenders || ln.senders < maxSenders && ln.stalled()
	if wanted && len(ln.queue) > 0 && ln.stuck < maxStuck {
		ln.senders++
		ln.lastSend = time.Now()
		go ln.drain(ln.lastSize > 1 || ln.senders > 1)
	}
}

// stalled reports whether the queue needs another sender. One that has just been
// answered is about to take a batch, so a fresh reply buys some more time.
func (ln *lane) stalled() bool {
	waited := time.Since(ln.lastSend)
	if waited <= slowReply || waited > verySlowReply {
		return waited > verySlowReply
	}
	replied := ln.watchdog.lastReply.Load()
	return replied == nil || time.Since(*replied) >= slowReply
}

// filling returns the batch that the next call of cmd joins. Commands do not mix,
// since each script call has a fixed cost that a larger batch spreads further.
func (ln *lane) filling(cmd command, essential bool) *batch {
	limit := usualBatch
	if len(ln.queue) == 1 && len(ln.inFlight) == 0 {
		limit = smallBatch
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
	// An essential batch goes before the others, so that it does not wait behind a flood.
	b, at := ln.newBatch(cmd, time.Now(), ln.lastSize), len(ln.queue)
	b.essential = essential
	for essential && len(ln.inFlight) >= maxSenders && at > 0 && !ln.queue[at-1].essential {
		at--
	}
	ln.queue = slices.Insert(ln.queue, at, b)
	return b
}

// drain is a sender: it sends batches until the queue is empty. Callers who were
// just answered are about to call again, so under load it yields to them first.
// That fills the next batch, and needs no timer.
func (ln *lane) drain(underLoad bool) {
	for {
		if underLoad {
			runtime.Gosched()
		}
		b := ln.take()
		if b == nil {
			return
		}
		ln.send(b)
		writtenOff, nextIsSmall := ln.finishSending(b)
		if writtenOff {
			return
		}
		underLoad = len(b.calls) > 1 && nextIsSmall
		b.waiting.Wait()
	}
}

// finishSending notes that b's sender is free. It reports whether the lane has
// written that sender off, and whether the next batch has room for many more calls.
func (ln *lane) finishSending(b *batch) (writtenOff, nextIsSmall bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	i := slices.Index(ln.inFlight, b)
	if i < 0 {
		ln.stuck--
		ln.addSender()
		return true, false
	}
	ln.inFlight = slices.Delete(ln.inFlight, i, i+1)
	return false, len(ln.queue) == 0 || len(ln.queue[0].calls) < smallBatch/2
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
	b.sent = ln.lastSend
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
	ln.addSender()
}

// abandon ends b with an error, and writes off its sender: the lane stops counting
// it, so that another can start. It may sit on a dead connection long after the
// server is back. ln.mu must be held.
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
		ln.recovery.begin()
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
