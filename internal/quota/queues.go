package quota

import (
	"container/list"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

const (
	// longestSleep bounds the pause of a request that waits for time to pass. Room
	// can come sooner, from a report, a Reset or a new plan.
	longestSleep = time.Second

	// longestHoldUp is how long a waiter keeps its turn while it waits for another counter.
	longestHoldUp = 50 * time.Millisecond

	// maxCalled bounds the waiters of one queue that ask the store at once.
	maxCalled = 1024
)

// queues lets requests wait for room. Each counter that has refused has a queue.
// While the counter is full, only the first waiter asks the store. When a grant shows
// that there is room, all those at the front that fit ask together. The zero value
// is ready to use.
type queues struct {
	size  atomic.Int32 // of byKey
	mu    sync.Mutex   // also for the queues and their waiters
	byKey map[string]*queue
}

type queue struct {
	key     string
	waiters list.List // of *waiter

	refusal   *store.Refusal // the latest
	refusedAt time.Time

	room    int64 // that the counter is thought to have
	granted int64 // the sum for all the waiters that have left

	// misses counts the turns in a row that have told nothing of the room. That many
	// waiters may ask at once, so that errors and refusals also empty a queue quickly.
	misses int
}

// waiter is a request with a Wait.
type waiter struct {
	queues   *queues
	parts    []store.Part
	keys     []string // of the parts
	deadline time.Time
	turn     chan struct{} // tells it to ask

	queue   *queue // or nil
	place   *list.Element
	need    int64          // of the queue's counter
	refusal *store.Refusal // its own latest, or else the one that it expects

	called        bool     // it has been given a turn
	grantedBefore int64    // the queue's granted at that time
	refusals      int      // so far
	slow          []string // the keys of the counters that hold up its ask
}

// wait calls try until it returns anything but a refusal, or waiting cannot help within d.
// try asks for the given parts, and holds nothing after a refusal.
func (qs *queues) wait(ctx context.Context, parts []store.Part, d time.Duration, try func(*waiter) error) (err error) {
	deadline := time.Now().Add(d)
	w := &waiter{queues: qs, parts: parts, deadline: deadline, turn: make(chan struct{}, 1)}
	for i := range parts {
		w.keys = append(w.keys, parts[i].Key())
	}
	w.joinExisting()
	defer func() { w.leave(err) }()
	var poll flight.Poller
	for pause := time.Until(deadline); ; {
		if w.queue != nil && !w.await(ctx, pause) {
			return interrupted(ctx, w.refusal)
		}
		err = try(w)
		refusal := store.AsRefusal(err)
		if w.queue != nil && refusal == nil && err != nil && ctx.Err() != nil {
			return interrupted(ctx, w.refusal)
		}
		if pause = time.Until(deadline); refusal == nil || refusal.Cause != nil || !mayPassWithin(refusal, pause) {
			return err
		}
		if w.queue != nil && w.queue.key != refusal.Key() {
			w.leave(refusal)
		}
		switch first := w.refused(refusal); {
		case first && refusal.InFlight:
			pause = min(pause, poll.Pause())
		case first:
			pause = min(pause, refusal.RetryAfter, longestSleep)
		}
	}
}

func mayPassWithin(r *store.Refusal, d time.Duration) bool {
	return d > 0 && r.RetryAfter > 0 && (r.InFlight || r.RetryAfter <= d)
}

// await waits for a turn, or at most for the pause. It returns false if ctx ends first.
func (w *waiter) await(ctx context.Context, pause time.Duration) bool {
	timer := time.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-w.turn:
	case <-timer.C:
	case <-ctx.Done():
		return false
	}
	return true
}

// interrupted is the error for a wait that its context has ended. A deadline is no
// failure of the limiter's, so it is reported with the refusal.
func interrupted(ctx context.Context, last *store.Refusal) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	refusal := *last
	refusal.Cause = ctx.Err()
	return &refusal
}

// existFor reports whether any of the parts' counters has a queue.
func (qs *queues) existFor(parts []store.Part) bool {
	if qs.size.Load() == 0 {
		return false
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return slices.ContainsFunc(parts, func(p store.Part) bool { return qs.byKey[p.Key()] != nil })
}

// joinExisting joins the queue of one of the targets, unless the request should ask
// at once since it is bound to be refused.
func (w *waiter) joinExisting() {
	qs := w.queues
	if qs.size.Load() == 0 {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	for i, key := range w.keys {
		p, q := &w.parts[i], qs.byKey[key]
		if q == nil {
			continue
		}
		expected := *q.refusal
		expected.Counter, expected.Amount = p.Counter, p.Amount
		tooLate := q.room == 0 && p.Amount >= q.refusal.Amount && !mayPassWithin(&expected, w.deadline.Sub(q.refusedAt))
		if p.Need() <= expected.Usage.Max && !tooLate {
			w.queue, w.place, w.need, w.refusal = q, q.waiters.PushBack(w), p.Need(), &expected
			q.callNext()
		}
		return
	}
}

// refused keeps or puts w in the queue of the counter that refused. It reports whether
// w is the first, and so must ask again by itself.
func (w *waiter) refused(refusal *store.Refusal) (first bool) {
	qs, key := w.queues, refusal.Key()
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q := qs.byKey[key]
	if q == nil {
		if qs.byKey == nil {
			qs.byKey = make(map[string]*queue)
		}
		q = &queue{key: key}
		qs.byKey[key] = q
		qs.size.Add(1)
	}
	if w.queue == nil {
		w.queue, w.place, w.need = q, q.waiters.PushBack(w), refusal.Need()
	}
	q.refusal, q.refusedAt, q.room, q.misses = refusal, time.Now(), 0, 0
	w.refusal, w.refusals, w.slow, w.grantedBefore = refusal, w.refusals+1, nil, q.granted
	if w.called = q.first() == w; !w.called {
		select {
		case <-w.turn: // It was given when w stood first.
		default:
		}
	}
	q.callNext()
	return w.called
}

// leave takes w out of its queue, if it has one. err is its last answer.
func (w *waiter) leave(err error) {
	qs, q := w.queues, w.queue
	if q == nil {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if i := slices.Index(w.keys, q.key); err == nil && !w.parts[i].Skipped {
		// Answers come in any order, so this one may not know of the grants since w was called.
		room := w.parts[i].Usage.Available()
		q.room = min(room, max(0, q.room-w.need, room-(q.granted-w.grantedBefore)))
		q.granted, q.misses = q.granted+w.need, 0
	} else if w.called {
		q.misses++
		if refusal := store.AsRefusal(err); refusal != nil && refusal.Key() == q.key {
			q.room = 0
		}
	}
	q.waiters.Remove(w.place)
	w.queue, w.called = nil, false
	if q.callNext(); q.waiters.Len() == 0 {
		delete(qs.byKey, q.key)
		if qs.size.Add(-1) == 0 {
			qs.byKey = nil // A map never shrinks.
		}
	}
}

// inLine yields the waiters in order of arrival. It passes over one that a counter holds
// up, and those behind it that need the same counter.
func (q *queue) inLine(yield func(*waiter) bool) {
	var slow []string
	isSlow := func(key string) bool { return slices.Contains(slow, key) }
	for place := q.waiters.Front(); place != nil; place = place.Next() {
		w := place.Value.(*waiter) //nolint:forcetypeassert // the list has nothing else
		if slow = append(slow, w.slow...); !slices.ContainsFunc(w.keys, isSlow) && !yield(w) {
			return
		}
	}
}

// first returns nil if all the waiters are held up.
func (q *queue) first() *waiter {
	for w := range q.inLine {
		return w
	}
	return nil
}

// callNext gives a turn to the first waiter, and to those behind it that there is room for.
func (q *queue) callNext() {
	room, n := q.room, 0
	for w := range q.inLine {
		if room, n = max(-1, room-w.need), n+1; n > maxCalled || room < 0 && n > max(1, q.misses) {
			return
		}
		if !w.called {
			w.called, w.grantedBefore = true, q.granted
			w.wake()
		}
	}
}

func (w *waiter) wake() {
	select {
	case w.turn <- struct{}{}:
	default:
	}
}

// bound runs a wait for the room that a refusal lacks. If the request's Wait ends first,
// it returns the refusal. w is nil if the request has no Wait.
func (w *waiter) bound(ctx context.Context, last *store.Refusal, wait func(context.Context) error) error {
	if w == nil {
		return wait(ctx)
	}
	w.noteDelay(last.Counter)
	patience, cancel := context.WithDeadline(ctx, w.deadline)
	defer cancel()
	if wait(patience) != nil {
		return interrupted(ctx, last)
	}
	return nil
}

// noteDelay says that the request is about to wait for a counter's callbacks, blocks or turns.
// If that lasts, the waiters behind it that don't need that counter go first. w may be nil.
func (w *waiter) noteDelay(c store.Counter) {
	if w == nil {
		return
	}
	w.queues.mu.Lock()
	q, refusals, key := w.queue, w.refusals, c.Key()
	w.queues.mu.Unlock()
	if q == nil || q.key == key {
		return
	}
	time.AfterFunc(longestHoldUp, func() {
		w.queues.mu.Lock()
		defer w.queues.mu.Unlock()
		if w.queue == q && w.refusals == refusals && !slices.Contains(w.slow, key) {
			if w.slow = append(w.slow, key); w.called {
				q.misses++
			}
			q.callNext()
		}
	})
}

// wake has the first request that waits for the counter ask again now.
func (qs *queues) wake(c store.Counter) {
	if qs.size.Load() == 0 {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byKey[c.Key()]; q != nil {
		if w := q.first(); w != nil {
			w.wake()
		}
	}
}
