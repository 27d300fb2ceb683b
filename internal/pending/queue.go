// Package pending keeps the writes that could not be sent, and sends them once
// the store answers again.
//
// Some writes must not be lost to an outage: that a counter's count is stale, or
// that a cache entry was deleted. A [Queue] holds one merged write for each key.
// It retries in the background, even if the process is idle by then, and a
// caller who is about to use a key can send that key's write first.
package pending

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

const (
	pause = 100 * time.Millisecond // after a pass in which nothing got through

	// A pass sends this many keys at once, which lets the link batch them.
	keysPerPass = 64
)

// Queue is safe for concurrent use. It has a goroutine only while it has writes.
// Set its functions before the first use.
type Queue[W any] struct {
	// Send delivers a write. It may be given the same write again.
	Send func(ctx context.Context, key string, write W) error

	// Merge joins two writes for one key. It may reuse either.
	Merge func(older, newer W) W

	// Retry returns what is left to send of a write that failed, if anything.
	Retry func(write W, err error) (W, bool)

	size     atomic.Int64
	mu       sync.Mutex
	entries  map[string]*entry[W]
	retrying bool
}

type entry[W any] struct {
	waiting, sending *W
	delivery         *delivery // of sending
}

// delivery is one call of Send.
type delivery struct {
	done    chan struct{}
	failure error // unless the sender's own context ended it
	after   []func()
}

// Len returns the number of keys that have a write.
func (q *Queue[W]) Len() int { return int(q.size.Load()) }

// Add queues a write, to be sent in the background.
func (q *Queue[W]) Add(key string, write W) {
	q.add(key, write)
	q.wake()
}

// Write sends a write now. If that fails, it stays queued.
func (q *Queue[W]) Write(ctx context.Context, key string, write W) error {
	q.add(key, write)
	defer q.wake()
	return q.Flush(ctx, key)
}

// Has reports whether key has an undelivered write.
func (q *Queue[W]) Has(key string) bool { return q.Any(key, func(W) bool { return true }) }

// Any reports whether key has an undelivered write that matches. matches runs
// under the queue's lock, and perhaps while Send reads the same write.
func (q *Queue[W]) Any(key string, matches func(W) bool) bool {
	if q.Len() == 0 {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	e := q.entries[key]
	return e != nil && (e.waiting != nil && matches(*e.waiting) || e.sending != nil && matches(*e.sending))
}

// AfterSend runs f once the Send under way for key has returned, and must be called
// from that Send. Unlike Send, f may use the key.
func (q *Queue[W]) AfterSend(key string, f func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	d := q.entries[key].delivery
	d.after = append(d.after, f)
}

// Flush sends key's write, if it has one.
func (q *Queue[W]) Flush(ctx context.Context, key string) error {
	if q.Len() == 0 {
		return nil
	}
	e, err := q.claim(ctx, key)
	if e == nil {
		return err
	}
	d := e.delivery
	if err = q.Send(ctx, key, *e.sending); ctx.Err() == nil {
		d.failure = err
	}
	q.release(key, e, err)
	for _, f := range d.after {
		f()
	}
	return err
}

// release ends a delivery, and keeps what is left of a write that failed.
func (q *Queue[W]) release(key string, e *entry[W], err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil {
		if rest, ok := q.Retry(*e.sending, err); ok {
			if e.waiting != nil {
				rest = q.Merge(rest, *e.waiting)
			}
			e.waiting = &rest
		}
	}
	e.sending = nil
	close(e.delivery.done)
	if e.waiting == nil {
		delete(q.entries, key)
		q.size.Add(-1)
	}
}

// FlushAll sends every write that is queued now, and stops at the first failure.
func (q *Queue[W]) FlushAll(ctx context.Context) error {
	for _, key := range q.someKeys(math.MaxInt) {
		if err := q.Flush(ctx, key); err != nil {
			return err
		}
	}
	return nil
}

// claim waits for any Send of key to end, and then takes what is left to send.
// It returns nil if nothing is.
//
// The failure of a Send that began after the call is the call's too. If each caller
// tried in turn, the last would wait for as many timeouts as there are callers.
func (q *Queue[W]) claim(ctx context.Context, key string) (*entry[W], error) {
	for first := true; ; first = false {
		q.mu.Lock()
		e := q.entries[key]
		if e == nil || e.sending == nil {
			if e != nil {
				e.sending, e.waiting, e.delivery = e.waiting, nil, &delivery{done: make(chan struct{})}
			}
			q.mu.Unlock()
			return e, nil
		}
		d := e.delivery
		q.mu.Unlock()
		if err := flight.Await(ctx, d.done); err != nil {
			return nil, err
		}
		if !first && d.failure != nil {
			return nil, d.failure
		}
	}
}

func (q *Queue[W]) add(key string, write W) {
	q.mu.Lock()
	defer q.mu.Unlock()
	e := q.entries[key]
	if e == nil {
		if q.entries == nil {
			q.entries = make(map[string]*entry[W])
		}
		e = new(entry[W])
		q.entries[key] = e
		q.size.Add(1)
	}
	if e.waiting != nil {
		write = q.Merge(*e.waiting, write)
	}
	e.waiting = &write
}

func (q *Queue[W]) wake() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.entries) > 0 && !q.retrying {
		q.retrying = true
		go q.retry()
	}
}

// retry makes passes until the queue is empty. A map's order is random, so keys
// on a dead shard don't keep the others waiting for long.
func (q *Queue[W]) retry() {
	for !q.retire() {
		var (
			senders   sync.WaitGroup
			delivered atomic.Bool
		)
		for _, key := range q.someKeys(keysPerPass) {
			senders.Go(func() {
				if q.Flush(context.Background(), key) == nil {
					delivered.Store(true)
				}
			})
		}
		senders.Wait()
		if !delivered.Load() && q.Len() > 0 {
			time.Sleep(pause)
		}
	}
}

// retire reports whether the queue is empty, in which case the goroutine must end.
func (q *Queue[W]) retire() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.entries) == 0 {
		q.retrying, q.entries = false, nil // A map never shrinks.
	}
	return !q.retrying
}

func (q *Queue[W]) someKeys(most int) (keys []string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for key := range q.entries {
		if len(keys) == most {
			break
		}
		keys = append(keys, key)
	}
	return keys
}
