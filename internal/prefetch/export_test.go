package prefetch

import (
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Control lets a test move a Limiter's clock, and see what it holds.
type Control struct {
	limiter *Limiter
	skipped atomic.Int64
}

// Control has l take its blocks from the given store. Call it before l is used.
func (l *Limiter) Control(from store.BlockStore) *Control {
	c, now := &Control{limiter: l}, l.now
	l.store, l.now = from, func() time.Duration { return now() + time.Duration(c.skipped.Load()) }
	return c
}

// Skip moves the clock and fires no timer, as when a frozen process wakes.
func (c *Control) Skip(d time.Duration) { c.skipped.Add(int64(d)) }

func (c *Control) eachShard(f func(*shard)) {
	for i := range c.limiter.shards {
		s := &c.limiter.shards[i]
		s.mu.Lock()
		f(s)
		s.mu.Unlock()
	}
}

// FireTimers does what the timers that Skip has passed would have done.
func (c *Control) FireTimers() {
	now := c.limiter.now()
	c.eachShard(func(s *shard) {
		for _, b := range s.blocks {
			if now >= b.ends {
				b.close()
			}
		}
		for key, counter := range s.counters {
			if counter.idle(now) {
				delete(s.counters, key)
			}
		}
	})
}

// AwaitTasks waits for the background work that has begun.
func (c *Control) AwaitTasks() {
	var tasks []*task
	c.eachShard(func(s *shard) {
		for _, counter := range s.counters {
			tasks = append(tasks, counter.tasks...)
		}
	})
	for _, t := range tasks {
		<-t.done
	}
}

// Held returns the whole amount of the open blocks.
func (c *Control) Held() (amount int64) {
	c.eachShard(func(s *shard) {
		for _, b := range s.blocks {
			if !b.closed {
				amount += b.hold.Amount
			}
		}
	})
	return amount
}

// Remains returns how many counters, blocks and shards with a timer there are.
func (c *Control) Remains() (n int) {
	c.eachShard(func(s *shard) {
		if s.counters != nil {
			n += 1 + len(s.counters) + len(s.blocks)
		}
	})
	return n
}
