package prefetch

import (
	"hash/maphash"
	"maps"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

const (
	tenantShards = 255

	// A block's number leaves this remainder: the index of its shard.
	blockNumberStep = tenantShards + 1
)

// shard guards its counters and their blocks with one lock.
type shard struct {
	limiter *Limiter

	mu        sync.Mutex
	counters  map[string]*counter // nil while it has no timer
	largest   int                 // the most that the map has held
	blocks    map[uint64]*block   // those that are open or have draws running
	lastBlock uint64
	_         [16]byte // Shards must not share a cache line.
}

func (l *Limiter) shardOf(t *quota.Target) *shard {
	if t.Rule.Global {
		return &l.shards[tenantShards]
	}
	return &l.shards[maphash.String(l.seed, t.Tenant)%tenantShards]
}

func (l *Limiter) shardOfBlock(number uint64) *shard { return &l.shards[number%blockNumberStep] }

// counter returns t's counter, which it adds if need be. It needs the lock.
func (s *shard) counter(t *quota.Target) *counter {
	c := s.counters[t.Key]
	if c == nil {
		if s.counters == nil {
			s.counters, s.blocks = make(map[string]*counter), make(map[uint64]*block)
			s.cleanLater()
		}
		c = &counter{shard: s, spanBegan: s.limiter.now(), changed: -1, drained: -1}
		s.counters[t.Key] = c
		s.largest = max(s.largest, len(s.counters))
	}
	return c
}

// cleanLater drops the counters that have become idle, until there are none.
func (s *shard) cleanLater() {
	time.AfterFunc(max(s.limiter.life, 10*time.Millisecond), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		now := s.limiter.now()
		maps.DeleteFunc(s.counters, func(_ string, c *counter) bool { return c.idle(now) })
		if len(s.counters) == 0 {
			s.counters, s.blocks, s.largest = nil, nil, 0
			return
		}
		if len(s.counters) < s.largest/4 { // A map never shrinks.
			s.counters, s.blocks = maps.Collect(maps.All(s.counters)), maps.Collect(maps.All(s.blocks))
			s.largest = len(s.counters)
		}
		s.cleanLater()
	})
}
