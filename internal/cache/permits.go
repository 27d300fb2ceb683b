package cache

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// permits bounds the loaders that one store runs at once. A nil *permits has no bound.
//
// A load takes its permit before its leases. So one that waits costs Redis nothing,
// holds up no other process, and is dropped if its caller leaves.
//
// If a store's loaders call the store again, directly or through other stores,
// every permit could be held by a loader that waits for a load that needs a permit.
// So in such a store, a load that a loader waits for runs even without one.
type permits struct {
	taken     chan struct{}
	recursive signal // the store's loaders have been seen to lead back to it
}

func newPermits(n int) *permits {
	if n == 0 {
		return nil
	}
	return &permits{taken: make(chan struct{}, n), recursive: newSignal()}
}

// tryAcquire reports whether l may run now.
func (p *permits) tryAcquire(l *load) bool {
	if p == nil {
		return true
	}
	select {
	case p.taken <- struct{}{}:
		l.hasPermit = true
	default:
	}
	return l.hasPermit
}

// acquire waits until l may run.
func (p *permits) acquire(ctx context.Context, l *load, deadline time.Time) error {
	if p.tryAcquire(l) {
		return nil
	}
	timer := time.NewTimer(time.Until(deadline))
	defer timer.Stop()
	for _, next := range []signal{l.nested, p.recursive} { // Once both have fired, l needs no permit.
		select {
		case <-next.fired:
		case p.taken <- struct{}{}:
			l.hasPermit = true
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-timer.C:
			return fmt.Errorf("the load waited longer than CallbackTimeout for its turn, since MaxLoads is %d", cap(p.taken))
		}
	}
	return nil
}

func (p *permits) release(l *load) {
	if l.hasPermit {
		<-p.taken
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
		if c.permits != nil && slices.Contains(c.reachable(), c) {
			c.permits.recursive.fire()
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
