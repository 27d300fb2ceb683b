package prefetch

import (
	"hash/maphash"
	"maps"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

const tenantShards = 255

// shard guards its counters and their blocks with one lock.
type shard struct {
	pool *Pool

	mu       sync.Mutex
	counters map[string]*counter // nil while it has no timer
	largest  int                 // the most that the map has held

	// last is the result for lastID. It spares a busy counter the building of its key.
	last   *counter
	lastID store.Counter

	_ [48]byte // Shards must not share a cache line.
}

// lock locks the counter's shard. The caller must unlock it.
func (l *Pool) lock(c store.Counter) *shard {
	s := &l.shards[tenantShards]
	if !c.Rule.Global {
		s = &l.shards[maphash.String(l.seed, c.Tenant)%tenantShards]
	}
	s.mu.Lock()
	return s
}

// find returns nil if the shard knows nothing of the counter. It needs the lock.
func (s *shard) find(c store.Counter) *counter {
	if s.last != nil && c == s.lastID {
		return s.last
	}
	found := s.counters[string(c.AppendKey(make([]byte, 0, store.KeySize)))]
	if found != nil {
		s.last, s.lastID = found, c
	}
	return found
}

// counter is find, but adds the counter if need be.
func (s *shard) counter(id store.Counter) *counter {
	c := s.find(id)
	if c == nil {
		if s.counters == nil {
			s.counters = make(map[string]*counter)
			s.cleanLater()
		}
		c = &counter{shard: s, spanBegan: s.pool.Now(), changed: -1, drained: -1}
		s.counters[id.Key()] = c
		s.largest = max(s.largest, len(s.counters))
	}
	return c
}

func (s *shard) dropIdle(now time.Duration) {
	s.last, s.lastID = nil, store.Counter{}
	maps.DeleteFunc(s.counters, func(_ string, c *counter) bool { return c.idle(now) })
}

// cleanLater drops the counters that have become idle, until there are none.
func (s *shard) cleanLater() {
	time.AfterFunc(max(s.pool.life, 10*time.Millisecond), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.dropIdle(s.pool.Now()); len(s.counters) == 0 {
			s.counters, s.largest = nil, 0
			return
		}
		if len(s.counters) < s.largest/4 { // A map never shrinks.
			s.counters, s.largest = maps.Collect(maps.All(s.counters)), len(s.counters)
		}
		s.cleanLater()
	})
}
