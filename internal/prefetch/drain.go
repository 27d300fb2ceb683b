package prefetch

import (
	"context"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/quota"
)

// Drain gives back every block, and waits until the store knows of all that has ended.
func (l *Limiter) Drain(ctx context.Context) error {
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
	return l.quota.Flush(ctx)
}

// Refresh is [quota.Reader.Refresh]. It also ends the blocks that rest on the old numbers.
func (l *Limiter) Refresh(ctx context.Context, targets []quota.Target) error {
	return l.around(ctx, targets, func() error { return l.quota.Refresh(ctx, targets) })
}

// Expire is [quota.Reader.Expire], likewise.
func (l *Limiter) Expire(ctx context.Context, targets []quota.Target) error {
	return l.around(ctx, targets, func() error { return l.quota.Expire(ctx, targets) })
}

// Reset is [quota.Reader.Reset], likewise.
func (l *Limiter) Reset(ctx context.Context, t *quota.Target) error {
	return l.around(ctx, []quota.Target{*t}, func() error { return l.quota.Reset(ctx, t) })
}

// around forgets the counters before a change, so that a recount sees what was
// drawn, and after it, since blocks may have been fetched meanwhile.
func (l *Limiter) around(ctx context.Context, targets []quota.Target, change func() error) error {
	_ = awaitStore(ctx, l.forget(targets)) // If ctx has ended, change says so.
	defer l.forget(targets)
	return change()
}

// forget drains the counters and forgets their refusals. It returns the tasks under way.
func (l *Limiter) forget(targets []quota.Target) (tasks []*task) {
	for i := range targets {
		s := l.shardOf(&targets[i])
		s.mu.Lock()
		c := s.counter(&targets[i])
		c.noteChange()
		c.drain()
		tasks = append(tasks, c.tasks...)
		s.mu.Unlock()
	}
	return tasks
}

// giveBack drains a counter that has refused, if that may help. It reports whether
// the store has heard anything from this process since the request was sent.
func (l *Limiter) giveBack(ctx context.Context, refusal *quota.Refusal, asked time.Duration) bool {
	s := l.shardOf(refusal.Target)
	s.mu.Lock()
	c := s.counters[refusal.Target.Key]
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

// drainBypassed drains each cap on which Counter has granted a hold in an outage, or
// its blocks would hand out the same room again. It reports whether something was
// drawn after the request was sent, which the count may have missed.
func (l *Limiter) drainBypassed(holds []quota.Hold, asked time.Duration) (missed bool) {
	for i := range holds {
		if h := &holds[i]; h.ByCallbacks() && !h.Rule.Shadow {
			s := l.shardOf(h.Target)
			s.mu.Lock()
			if c := s.counters[h.Key]; c != nil {
				missed = missed || c.lastDraw > asked
				c.drain()
			}
			s.mu.Unlock()
		}
	}
	return missed
}
