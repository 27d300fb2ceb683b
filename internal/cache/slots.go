package cache

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// slots bounds the loaders that one store runs at once. A nil *slots has no bound.
//
// A load takes its slot before its leases. So one that waits costs Redis nothing,
// holds up no other process, and is dropped if its caller leaves.
//
// If a store's loaders call the store again, directly or through other stores,
// every slot could be held by a loader that waits for a load that needs a slot.
// So in such a store, a load that a loader waits for runs even without one.
type slots struct {
	taken     chan struct{}
	recursive signal // the store's loaders have been seen to lead back to it
}

func newSlots(n int) *slots {
	if n == 0 {
		return nil
	}
	return &slots{taken: make(chan struct{}, n), recursive: newSignal()}
}

// tryAcquire reports whether l may run now.
func (s *slots) tryAcquire(l *load) bool {
	if s == nil {
		return true
	}
	select {
	case s.taken <- struct{}{}:
		l.hasSlot = true
	default:
	}
	return l.hasSlot
}

// acquire waits until l may run.
func (s *slots) acquire(ctx context.Context, l *load, deadline time.Time) error {
	if s.tryAcquire(l) {
		return nil
	}
	timer := time.NewTimer(time.Until(deadline))
	defer timer.Stop()
	for _, next := range []signal{l.nested, s.recursive} { // Once both have fired, l needs no slot.
		select {
		case <-next.fired:
		case s.taken <- struct{}{}:
			l.hasSlot = true
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-timer.C:
			return fmt.Errorf("the load waited longer than CallbackTimeout for its turn, since MaxLoads is %d", cap(s.taken))
		}
	}
	return nil
}

func (s *slots) release(l *load) {
	if l.hasSlot {
		<-s.taken
	}
}

// neededBy records that the loader of outer waits for l.
func (l *load) neededBy(outer *load) {
	l.nested.fire()
	loadWaitsMu.Lock()
	defer loadWaitsMu.Unlock()
	if slices.Contains(outer.cache.asks, l.cache) {
		return
	}
	outer.cache.asks = append(outer.cache.asks, l.cache)
	for _, c := range outer.cache.reachable() {
		if c.slots != nil && slices.Contains(c.reachable(), c) {
			c.slots.recursive.fire()
		}
	}
}

// reachable returns the stores that c's loaders have waited for, directly or not.
func (c *Cache) reachable() []*Cache {
	found := slices.Clone(c.asks)
	for i := 0; i < len(found); i++ {
		for _, next := range found[i].asks {
			if !slices.Contains(found, next) {
				found = append(found, next)
			}
		}
	}
	return found
}

// signal is a channel that any number of goroutines may close.
type signal struct {
	fired chan struct{}
	fire  func()
}

func newSignal() signal {
	fired := make(chan struct{})
	return signal{fired: fired, fire: sync.OnceFunc(func() { close(fired) })}
}
