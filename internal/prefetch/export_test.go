package prefetch

import (
	"slices"
	"sync/atomic"
	"time"
)

// Control lets a test move a Pool's clock, and see what it holds.
type Control struct {
	pool    *Pool
	skipped atomic.Int64
}

// Control must be called before l is used.
func (l *Pool) Control() *Control {
	c, now := &Control{pool: l}, l.Now
	l.Now = func() time.Duration { return now() + time.Duration(c.skipped.Load()) }
	return c
}

// Skip moves the clock and fires no timer, as when a frozen process wakes.
func (c *Control) Skip(d time.Duration) { c.skipped.Add(int64(d)) }

func (c *Control) eachShard(f func(*shard)) {
	for i := range c.pool.shards {
		s := &c.pool.shards[i]
		s.mu.Lock()
		f(s)
		s.mu.Unlock()
	}
}

// FireTimers does what the timers that Skip has passed would have done.
func (c *Control) FireTimers() {
	now := c.pool.Now()
	c.eachShard(func(s *shard) {
		for _, counter := range s.counters {
			for _, b := range slices.Clone(counter.open) {
				if now >= b.ends {
					b.close()
				}
			}
		}
		s.dropIdle(now)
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
		for _, counter := range s.counters {
			for _, b := range counter.open {
				amount += b.part.Amount
			}
		}
	})
	return amount
}

// Remains returns how many counters and shards with a timer there are.
func (c *Control) Remains() (n int) {
	c.eachShard(func(s *shard) {
		if s.counters != nil {
			n += 1 + len(s.counters)
		}
	})
	return n
}
