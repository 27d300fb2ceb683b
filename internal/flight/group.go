// Package flight runs work on behalf of several callers.
//
// Asking the user's database is the expensive step of every store, so callers
// who want the same answer share one run. A [Group] offers two ways to share.
// Join takes the run that is under way, for a caller who can use an answer that
// was begun before it arrived. JoinNext takes the run after that, for a caller
// who must see everything that happened before its own call.
//
// A shared run belongs to no caller. It has its own goroutine, a caller who
// leaves does not stop it, and [Guard] keeps a user's function that hangs or
// panics from taking the waiting callers with it.
package flight

import (
	"context"
	"maps"
	"sync"
)

// Run is one execution of shared work.
type Run[V any] struct {
	work   func() V
	done   chan struct{}
	result V
}

// Wait returns the run's result, or ctx's error if that ends first.
func (r *Run[V]) Wait(ctx context.Context) (result V, err error) {
	if err := Await(ctx, r.done); err != nil {
		return result, err
	}
	return r.result, nil
}

// Group runs at most one piece of work at a time for each key. The zero Group
// is ready to use, and holds no memory while nothing runs.
type Group[K comparable, V any] struct {
	mu    sync.Mutex
	lines map[K]*line[V]
}

// line is a key's current run, and the one that starts when that ends.
type line[V any] struct{ current, next *Run[V] }

// Join returns key's current run, and starts work as that if there is none.
func (g *Group[K, V]) Join(key K, work func() V) *Run[V] {
	g.mu.Lock()
	defer g.mu.Unlock()
	if l := g.lines[key]; l != nil {
		return l.current
	}
	return g.start(key, work)
}

// JoinNext returns a run for key that starts after this call. It is work, unless
// an earlier caller has already queued a run.
func (g *Group[K, V]) JoinNext(key K, work func() V) *Run[V] {
	g.mu.Lock()
	defer g.mu.Unlock()
	l := g.lines[key]
	if l == nil {
		return g.start(key, work)
	}
	if l.next == nil {
		l.next = &Run[V]{work: work, done: make(chan struct{})}
	}
	return l.next
}

// Current returns key's current run, or nil.
func (g *Group[K, V]) Current(key K) *Run[V] {
	g.mu.Lock()
	defer g.mu.Unlock()
	if l := g.lines[key]; l != nil {
		return l.current
	}
	return nil
}

// Forget keeps later callers from joining key's runs. Those runs go on, for the
// callers that they have.
func (g *Group[K, V]) Forget(key K) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.lines, key)
}

// ForgetFunc is Forget for every key that matches.
func (g *Group[K, V]) ForgetFunc(matches func(K) bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	maps.DeleteFunc(g.lines, func(key K, _ *line[V]) bool { return matches(key) })
}

func (g *Group[K, V]) start(key K, work func() V) *Run[V] {
	first := &Run[V]{work: work, done: make(chan struct{})}
	l := &line[V]{current: first}
	if g.lines == nil {
		g.lines = make(map[K]*line[V])
	}
	g.lines[key] = l
	go func() {
		for run := first; run != nil; {
			run.result = run.work()
			// First leave the group, so that a caller who has the result
			// and asks again never gets the same run.
			next := g.advance(key, l)
			close(run.done)
			run = next
		}
	}()
	return first
}

// advance ends the line's current run, and returns the next one or nil.
func (g *Group[K, V]) advance(key K, l *line[V]) *Run[V] {
	g.mu.Lock()
	defer g.mu.Unlock()
	l.current, l.next = l.next, nil
	if l.current == nil && g.lines[key] == l {
		delete(g.lines, key)
	}
	if len(g.lines) == 0 {
		g.lines = nil // A map never shrinks.
	}
	return l.current
}
