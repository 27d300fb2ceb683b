// Package memstore is the [store.Store] in this process. It does in Go what the
// scripts in lua/ do, less what only a network needs: no step runs twice, and no
// write is lost.
//
// Counters are spread over shards by their tenant, so one lock covers a whole
// request, and different tenants seldom share it. A shard that has counters keeps
// a timer, which drops those that have expired. There is no goroutine to stop.
//
// [Durable] (durable.go) wraps a store to keep it in a journal, whose format is in format.go.
package memstore

import (
	"context"
	"hash/maphash"
	"iter"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

const (
	shardCount = 256

	// cleanEvery is how long an expired counter may keep its memory.
	cleanEvery = time.Minute
)

// Store implements [store.Store].
type Store struct {
	shards  *[shardCount]shard
	began   time.Time
	elapsed func() time.Duration
	wall    func() time.Time
	seed    maphash.Seed
	serial  atomic.Int64 // of the last recount to begin

	// expiring, if set, is called under a shard's lock before it drops what has expired.
	expiring atomic.Pointer[func(sh *shard, now time.Duration)]
}

// shard is padded to two cache lines. A grant touches only its first four fields, and so one line.
type shard struct {
	mu       sync.Mutex
	counters map[string]*counter
	lastID   uint64
	spare    *reservation // a list

	stored   map[uint64]*reservation // those that are no part's Source, by id
	records  records
	cleaning bool // it has a timer
	largest  int  // the most that the map has held
	_        [56]byte
}

// New returns an empty store on the process's clock.
func New() *Store {
	began := time.Now()
	return NewWithClock(time.Now, func() time.Duration { return time.Since(began) })
}

// NewWithClock returns an empty store whose periods go by wall, and whose leases
// and windows go by elapsed.
func NewWithClock(wall func() time.Time, elapsed func() time.Duration) *Store {
	return &Store{shards: new([shardCount]shard), began: wall(), elapsed: elapsed, wall: wall, seed: maphash.MakeSeed()}
}

// step is one atomic step: a locked shard, and the time.
type step struct {
	*shard
	store *Store
	now   time.Duration
}

// begin locks the tenant's shard. The caller must unlock it.
func (s *Store) begin(tenant string) step {
	sh := &s.shards[maphash.String(s.seed, tenant)%shardCount]
	sh.mu.Lock()
	return step{shard: sh, store: s, now: s.elapsed()}
}

// load returns the counter as it is now. One that does not exist is empty, and
// is stored only if the caller keeps it.
func (st step) load(id store.Counter) *counter {
	c := st.counters[string(id.AppendKey(make([]byte, 0, store.KeySize)))]
	if c == nil || !c.exists(st.now) {
		c = &counter{count: store.NoCount, kind: newKind[id.Rule.Kind]()}
	}
	c.kind.advance(st, c, id.Rule)
	return c
}

// keep makes the counter exist, and live for at least the given time.
func (st step) keep(id store.Counter, c *counter, lifetime time.Duration) {
	if c.expires == 0 {
		if st.counters == nil {
			st.counters = make(map[string]*counter)
			st.startCleaning()
		}
		key := id.Key()
		for old := st.counters[key]; old != nil && old.reservations != nil; { // It has expired.
			st.remove(old.reservations)
		}
		st.counters[key] = c
		st.largest = max(st.largest, len(st.counters))
	}
	c.expires = max(c.expires, st.now+lifetime)
}

// wallTime is in Unix milliseconds.
func (st step) wallTime() int64 { return st.store.wall().UnixMilli() }

func (st step) startCleaning() {
	if !st.cleaning {
		st.cleaning = true
		st.store.cleanLater(st.shard)
	}
}

func (s *Store) cleanLater(sh *shard) {
	time.AfterFunc(cleanEvery, func() {
		sh.mu.Lock()
		defer sh.mu.Unlock()
		now := s.elapsed()
		if expiring := s.expiring.Load(); expiring != nil {
			(*expiring)(sh, now)
		}
		maps.DeleteFunc(sh.counters, func(_ string, c *counter) bool {
			if c.exists(now) {
				return false
			}
			for c.reservations != nil {
				sh.remove(c.reservations)
			}
			return true
		})
		if sh.spare = nil; len(sh.stored) == 0 {
			sh.stored = nil
		}
		if len(sh.counters) == 0 {
			sh.counters, sh.largest = nil, 0
		} else if len(sh.counters) < sh.largest/2 { // A map never shrinks.
			sh.counters, sh.largest = maps.Collect(maps.All(sh.counters)), len(sh.counters)
		}
		sh.records.clean(now)
		if sh.cleaning = sh.counters != nil || sh.records.byKey != nil; sh.cleaning {
			s.cleanLater(sh)
		}
	})
}

// Prepare implements [store.Store].
func (s *Store) Prepare(*store.Rule) {}

// Scan implements [store.Store], with a page for each shard.
func (s *Store) Scan(ctx context.Context, prefix, infix string) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		for i := range s.shards {
			if err := ctx.Err(); err != nil {
				yield(nil, err)
				return
			}
			if page := s.shards[i].keys(prefix, infix, s.elapsed()); len(page) > 0 && !yield(page, nil) {
				return
			}
		}
	}
}

func (sh *shard) keys(prefix, infix string, now time.Duration) (keys []string) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	for key, c := range sh.counters {
		if rest, ok := strings.CutPrefix(key, prefix); ok && strings.Contains(rest, infix) && c.exists(now) {
			keys = append(keys, key)
		}
	}
	return keys
}
