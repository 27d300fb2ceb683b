package memstore

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/rediscaps/rediscaps/internal/keys"
)

// Journal is the public package's, which documents it.
type Journal interface {
	Load(prefix string, each func(key string, value []byte) error) error
	Write(changes map[string][]byte) error
}

// opened has the store of each journal, for as long as a limiter or a timer refers to it. Two stores on one
// journal would each take the other's keys for their own, and delete them when their stale copies expire.
var opened = struct {
	sync.Mutex
	stores map[Journal]weak.Pointer[Durable]
}{stores: make(map[Journal]weak.Pointer[Durable])}

// Open returns the journal's one store, which it loads the first time. The journal must be comparable.
func Open(journal Journal) (*Durable, error) {
	opened.Lock()
	defer opened.Unlock()
	if d := opened.stores[journal].Value(); d != nil {
		return d, nil
	}
	began := time.Now()
	d, err := Load(journal, time.Now, func() time.Duration { return time.Since(began) })
	if err != nil {
		return nil, err
	}
	d.memory.forgetRecounts()
	opened.stores[journal] = weak.Make(d)
	runtime.AddCleanup(d, func(journal Journal) {
		opened.Lock()
		defer opened.Unlock()
		if opened.stores[journal].Value() == nil {
			delete(opened.stores, journal)
		}
	}, journal)
	return d, nil
}

// Load returns a store that goes on exactly where the journal ends, with the time that has passed since.
// The clocks are as for [NewWithClock]. It writes nothing unless it can read everything.
func Load(journal Journal, wall func() time.Time, elapsed func() time.Duration) (*Durable, error) {
	h, err := loadHeader(journal)
	if err != nil {
		return nil, err
	}
	now := h.now
	if h.version != 0 { // If the time of day was set back, no time has passed.
		now += max(0, wall().Sub(time.Unix(0, h.wallNano)))
	}
	ahead := now - elapsed()
	d := &Durable{journal: journal, lastID: h.lastID, memory: NewWithClock(wall, func() time.Duration { return elapsed() + ahead })}
	d.memory.began = wall().Add(-d.memory.elapsed())
	d.memory.serial.Store(h.serial)

	var expired []string
	err = journal.Load(keys.Prefix, func(key string, value []byte) error {
		live, err := d.restore(key, value)
		if h.version == 0 || value == nil {
			err = errDamaged
		}
		if err != nil {
			return fmt.Errorf("key %.100q: %w", key, err)
		} else if !live {
			expired = append(expired, key)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	d.memory.expiring.Store(new(d.noteExpiring))
	d.forget(expired)
	return d, nil
}

// loadHeader returns the zero header for a new journal.
func loadHeader(journal Journal) (h header, err error) {
	err = journal.Load(headerKey, func(key string, value []byte) error {
		if key != headerKey {
			return nil
		}
		return decode(value, func(c *coder) { c.header(&h) })
	})
	return h, err
}

// forgetRecounts drops the locks of a process that has gone, and the counts of caps, whose
// tables may have changed while it was down.
func (s *Store) forgetRecounts() {
	for i := range s.shards {
		sh := &s.shards[i]
		sh.mu.Lock()
		for _, c := range sh.counters {
			if c.lock = nil; c.kind == (capKind{}) {
				c.last = recount{}
			}
		}
		sh.mu.Unlock()
	}
}

// noteExpiring is the store's expiring. Its goroutine gets the shard only once that is clean.
func (d *Durable) noteExpiring(sh *shard, now time.Duration) {
	var expired []string
	for key, c := range sh.counters {
		if !c.exists(now) {
			expired = append(expired, key)
		}
	}
	for minute, due := range sh.records.due {
		if minute <= now {
			expired = append(expired, due...)
		}
	}
	go d.forget(expired)
}

// forget has the journal drop what memory has. If that fails, the next call tries again.
func (d *Durable) forget(expired []string) {
	const keysPerWrite = 2000 // Requests share these writes.
	d.mu.Lock()
	defer d.mu.Unlock()
	expired, d.expired = append(expired, d.expired...), nil
	slices.Sort(expired) // Neighbours share a page on disk.
	for len(expired) > 0 {
		b := d.open
		if b == nil || len(b.stale) < keysPerWrite {
			b = d.openBatch()
			n := min(len(expired), keysPerWrite-len(b.stale))
			b.stale, expired = append(b.stale, expired[:n]...), expired[n:]
		}
		d.mu.Unlock()
		err := b.wait()
		if d.mu.Lock(); err != nil {
			d.expired = append(d.expired, expired...)
			return
		}
	}
}
