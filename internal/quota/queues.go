package quota

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// longestSleep bounds the pause of a request that waits for time to pass. Room
// can come sooner, from a report, a Reset or a new plan.
const longestSleep = time.Second

// Queues lets requests wait for room. Each counter that has refused has a queue,
// in which only the first request asks the store. The zero Queues is ready to use.
type Queues struct {
	size  atomic.Int32 // of byKey
	mu    sync.Mutex
	byKey map[string]*queue
}

type queue struct {
	key     string
	waiters list.List     // of *waiter
	wake    chan struct{} // tells the first that room may have come

	refusal   *Refusal // the latest
	refusedAt time.Time
}

type waiter struct {
	queue   *queue
	place   *list.Element
	first   chan struct{} // closed when it is the first in its queue
	refusal *Refusal      // its own latest, or else the one that it expects
}

// Wait calls try until it returns anything but a refusal, or waiting cannot help
// within d. try asks for the given targets, and holds nothing after a refusal.
func (qs *Queues) Wait(ctx context.Context, targets []Target, d time.Duration, try func() error) error {
	deadline := time.Now().Add(d)
	w := qs.joinExisting(targets, deadline)
	defer func() { qs.leave(w) }()
	var poll flight.Poller
	for asked := false; ; asked = true {
		if w != nil {
			if err := w.await(ctx, deadline, asked, &poll); err != nil {
				return err
			}
		}
		err := try()
		refusal := AsRefusal(err)
		if w != nil && refusal == nil && err != nil && ctx.Err() != nil {
			return w.interrupted(ctx)
		}
		if refusal == nil || !refusal.mayPassWithin(time.Until(deadline)) {
			return err
		}
		if w != nil && w.queue.key != refusal.Target.Key {
			qs.leave(w)
			w = nil
		}
		w = qs.refused(w, refusal)
	}
}

func (r *Refusal) mayPassWithin(d time.Duration) bool {
	return d > 0 && r.RetryAfter > 0 && (r.InFlight || r.RetryAfter <= d)
}

// await returns nil when it is time to ask: at the waiter's turn, or at its deadline.
func (w *waiter) await(ctx context.Context, deadline time.Time, asked bool, poll *flight.Poller) error {
	pause, ready := time.Until(deadline), w.first
	select {
	case <-w.first:
		switch ready = w.queue.wake; {
		case !asked:
			return nil
		case w.refusal.InFlight:
			pause = min(pause, poll.Pause())
		default:
			pause = min(pause, w.refusal.RetryAfter, longestSleep)
		}
	default:
	}
	timer := time.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-ready:
	case <-timer.C:
	case <-ctx.Done():
		return w.interrupted(ctx)
	}
	return nil
}

// interrupted is the error for a wait that its context has ended. A deadline is no
// failure of the limiter's, so it is reported with the refusal.
func (w *waiter) interrupted(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	refusal := *w.refusal
	refusal.Cause = ctx.Err()
	return &refusal
}

// joinExisting joins the queue of one of the targets. It returns nil if there is
// none, or if the request should ask at once since it is bound to be refused.
func (qs *Queues) joinExisting(targets []Target, deadline time.Time) *waiter {
	if qs.size.Load() == 0 {
		return nil
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	for i := range targets {
		t := &targets[i]
		q := qs.byKey[t.Key]
		if q == nil {
			continue
		}
		expected := *q.refusal
		expected.Target = t
		tooLate := t.Amount >= q.refusal.Target.Amount && !expected.mayPassWithin(deadline.Sub(q.refusedAt))
		if t.Need() > expected.Max || tooLate {
			return nil
		}
		return q.add(&expected)
	}
	return nil
}

func (q *queue) add(refusal *Refusal) *waiter {
	w := &waiter{queue: q, first: make(chan struct{}), refusal: refusal}
	if w.place = q.waiters.PushBack(w); q.waiters.Len() == 1 {
		close(w.first)
	}
	return w
}

// refused notes a refusal, and returns w, or if that is nil a new place in the
// queue of the counter that refused.
func (qs *Queues) refused(w *waiter, refusal *Refusal) *waiter {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	key := refusal.Target.Key
	q := qs.byKey[key]
	if q == nil {
		if qs.byKey == nil {
			qs.byKey = make(map[string]*queue)
		}
		q = &queue{key: key, wake: make(chan struct{}, 1)}
		qs.byKey[key] = q
		qs.size.Add(1)
	}
	q.refusal, q.refusedAt = refusal, time.Now()
	if w == nil {
		return q.add(refusal)
	}
	w.refusal = refusal
	return w
}

func (qs *Queues) leave(w *waiter) {
	if w == nil {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q := w.queue
	wasFirst := q.waiters.Front() == w.place
	q.waiters.Remove(w.place)
	if next := q.waiters.Front(); next == nil {
		delete(qs.byKey, q.key)
		if qs.size.Add(-1) == 0 {
			qs.byKey = nil // A map never shrinks.
		}
	} else if wasFirst {
		close(next.Value.(*waiter).first) //nolint:forcetypeassert // the list has nothing else
	}
}

// Wake has the first request that waits for the counter ask again now.
func (qs *Queues) Wake(key string) {
	if qs.size.Load() == 0 {
		return
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byKey[key]; q != nil {
		select {
		case q.wake <- struct{}{}:
		default:
		}
	}
}
