package link

import (
	"context"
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
	link    *Link
	node    *redis.Client // nil if the link's client is not sharded
	breaker breaker

	// detour is a promoted replica that the cluster client has not heard of.
	detour atomic.Pointer[redis.Client]

	lastReply atomic.Pointer[time.Time]

	mu       sync.Mutex
	refusing struct{ since, last time.Time }
	queue    []*batch
	queued   int    // calls
	someKey  string // a key that the server holds, for probes
	senders  int
	inFlight int // batches
	stuck    int // senders written off by an outage
	outages  int
	lastSend time.Time
	lastSize int
}

func newLane(l *Link, node *redis.Client) *lane {
	ln := &lane{link: l, node: node}
	ln.breaker = breaker{timeout: l.timeout, probe: ln.probe, onTrip: ln.writeOff}
	return ln
}

func (ln *lane) client() redis.UniversalClient {
	if detour := ln.detour.Load(); detour != nil {
		return detour
	}
	return ln.link.client
}

// enqueue adds c to the batch that is filling, and returns that.
func (ln *lane) enqueue(c *call, essential bool) (*batch, error) {
	if err := ln.breaker.check(); err != nil {
		return nil, err
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.queued >= MaxQueue && !essential {
		return nil, ErrBusy
	}
	b := ln.filling(c.command, essential)
	b.calls = append(b.calls, c)
	b.waiting.Add(1)
	ln.queued++
	ln.someKey = c.key

	wanted := ln.senders < eagerSenders || ln.senders < maxSenders && ln.stalled()
	if wanted && ln.stuck < maxStuck {
		ln.senders++
		ln.lastSend = time.Now()
		go ln.drain(ln.outages, ln.lastSize > 1 || ln.senders > 1)
	}
	return b, nil
}

// stalled reports whether the queue needs another sender. One that has just been
// answered is about to take a batch, so a fresh reply buys some more time.
func (ln *lane) stalled() bool {
	patience := slowReply
	if replied := ln.lastReply.Load(); replied != nil && time.Since(*replied) < slowReply {
		patience = verySlowReply
	}
	return time.Since(ln.lastSend) > patience
}

// filling returns the batch that the next call of cmd joins. Commands do not mix,
// since each script call has a fixed cost that a larger batch spreads further.
func (ln *lane) filling(cmd command, essential bool) *batch {
	limit := usualBatch
	if len(ln.queue) == 1 && ln.inFlight == 0 {
		limit = ampleBatch
	} else if ln.inFlight >= maxSenders {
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
	b, at := ln.newBatch(), len(ln.queue)
	b.essential = essential
	for essential && ln.inFlight >= maxSenders && at > 0 && !ln.queue[at-1].essential {
		at--
	}
	ln.queue = slices.Insert(ln.queue, at, b)
	return b
}

// drain sends batches until the queue is empty. Callers who were just answered
// are about to call again: letting them run first is what fills a batch, and it
// needs no timer.
func (ln *lane) drain(outages int, crowded bool) {
	for {
		if crowded {
			runtime.Gosched()
		}
		b := ln.take(outages)
		if b == nil {
			return
		}
		crowded = len(b.calls) > 1
		ln.send(b)
		crowded = ln.landed() && crowded
		b.waiting.Wait()
	}
}

// landed notes the end of a round trip, and reports whether the next batch is
// worth waiting for.
func (ln *lane) landed() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.inFlight--
	return len(ln.queue) == 0 || len(ln.queue[0].calls) < ampleBatch/2
}

// take returns the next batch. If there is none, the sender has retired.
func (ln *lane) take(outages int) *batch {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if outages != ln.outages {
		ln.stuck--
		return nil
	}
	if len(ln.queue) == 0 {
		ln.senders--
		return nil
	}
	b := ln.queue[0]
	ln.queue = slices.Delete(ln.queue, 0, 1)
	ln.queued -= len(b.calls)
	ln.inFlight++
	ln.lastSize, ln.lastSend = len(b.calls), time.Now()
	return b
}

// writeOff fails the calls that were never sent, and stops counting on the
// senders, which may sit on dead connections long after the server is back.
func (ln *lane) writeOff(cause error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	for _, b := range ln.queue {
		if b.watchdog.Stop() {
			b.end(cause)
		}
	}
	ln.queue, ln.queued = nil, 0
	ln.stuck += ln.senders
	ln.senders = 0
	ln.outages++
}

// failed learns what it can from a command's error.
func (ln *lane) failed(err error) {
	ln.detour.Store(nil)
	switch {
	case unanswered(err) && !errors.Is(err, redis.ErrClosed):
		ln.breaker.trip(err)
	case takesNoWrites(err):
		ln.link.router.reload()
		if ln.keepsRefusing() {
			ln.breaker.trip(err)
		}
	}
}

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

// probe tries whether the lane has a server to talk to again.
func (ln *lane) probe(ctx context.Context) error {
	ln.mu.Lock()
	key := ln.someKey
	ln.mu.Unlock()
	if ln.node == nil {
		return tryWrite(ctx, ln.link.client, key)
	}
	if heir := ln.link.router.heir(ctx, key, ln.node); heir != nil {
		ln.detour.Store(heir)
		return nil
	}
	return tryWrite(ctx, ln.node, key)
}

// tryWrite removes a key beside key that never exists. A ping would not do: a
// replica or a paused primary answers that too.
func tryWrite(ctx context.Context, server redis.Cmdable, key string) error {
	return server.Unlink(ctx, key+":probe").Err()
}
