package prefetch

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/quota"
)

// Drain gives back every block, and waits until the store knows of all that has ended.
func (l *Limiter) Drain(ctx context.Context) error {
	var work []chan struct{}
	for i := range l.shards {
		s := &l.shards[i]
		s.mu.Lock()
		for _, c := range s.counters {
			work = append(work, c.drain()...)
		}
		s.mu.Unlock()
	}
	if err := awaitAll(ctx, work); err != nil {
		return err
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
	_ = awaitAll(ctx, l.forget(targets)) // If ctx has ended, change says so.
	defer l.forget(targets)
	return change()
}

// forget drains the counters and forgets their refusals. It returns the work under way.
func (l *Limiter) forget(targets []quota.Target) (work []chan struct{}) {
	for i := range targets {
		s := l.shardOf(&targets[i])
		s.mu.Lock()
		c := s.counter(&targets[i])
		c.noteChange()
		work = append(work, c.drain()...)
		s.mu.Unlock()
	}
	return work
}

// giveBack drains a counter that has refused. It reports whether the store has
// heard anything from this process since the request was sent.
func (l *Limiter) giveBack(ctx context.Context, t *quota.Target, asked time.Duration) bool {
	s := l.shardOf(t)
	s.mu.Lock()
	c := s.counters[t.Key]
	if c == nil {
		s.mu.Unlock()
		return false
	}
	work, changed := c.drain(), c.changed >= asked
	s.mu.Unlock()
	return awaitAll(ctx, work) == nil && (changed || len(work) > 0)
}

func awaitAll(ctx context.Context, work []chan struct{}) error {
	for _, done := range work {
		if err := flight.Await(ctx, done); err != nil {
			return err
		}
	}
	return nil
}
