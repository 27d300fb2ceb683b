package prefetch

import (
	"context"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Drain gives back every block, and waits until the store knows of all that has ended.
func (l *Pool) Drain(ctx context.Context) error {
	var tasks []*task
	for i := range l.shards {
		s := &l.shards[i]
		s.mu.Lock()
		for _, c := range s.counters {
			c.drain()
			tasks = append(tasks, c.tasks...)
		}
		s.mu.Unlock()
	}
	for _, t := range tasks {
		if err := flight.Await(ctx, t.done); err != nil {
			return err
		}
	}
	return nil
}

// Forget drains the parts' counters and forgets their refusals. It returns a function that
// waits until the store has heard of that, or ctx ends.
func (l *Pool) Forget(parts []store.Part) (wait func(ctx context.Context)) {
	var tasks []*task
	for i := range parts {
		s := l.lock(parts[i].Counter)
		c := s.counter(parts[i].Counter)
		c.noteChange()
		c.drain()
		tasks = append(tasks, c.tasks...)
		s.mu.Unlock()
	}
	return func(ctx context.Context) { _ = awaitStore(ctx, tasks) }
}

// GiveBack drains a counter that has refused, if that may help. It reports whether
// the store has heard anything from this process since the request was sent.
func (l *Pool) GiveBack(ctx context.Context, refusal *store.Refusal, asked time.Duration) bool {
	s := l.lock(refusal.Counter)
	c := s.find(refusal.Counter)
	if c == nil {
		s.mu.Unlock()
		return false
	}
	if refusal.BlockedFor > 0 || refusal.InFlight {
		c.drain()
	}
	tasks, changed := slices.Clone(c.tasks), c.changed >= asked
	s.mu.Unlock()
	return awaitStore(ctx, tasks) == nil && (changed || len(tasks) > 0)
}

// DrainBypassed drains each counter on which another source has granted a part, as in an
// outage, or its blocks would hand out the same room again. It reports whether something
// was drawn after the request was sent, which that source may have missed.
func (l *Pool) DrainBypassed(parts []store.Part, asked time.Duration) (missed bool) {
	for i := range parts {
		if p := &parts[i]; p.Source != nil && !p.Rule.Shadow {
			s := l.lock(p.Counter)
			if c := s.find(p.Counter); c != nil {
				missed = missed || c.lastDraw > asked
				c.drain()
			}
			s.mu.Unlock()
		}
	}
	return missed
}
