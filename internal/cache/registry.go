package cache

import (
	"maps"
	"sync"
	"sync/atomic"
)

// registry lets callers find the loads in their process.
//
// A load with leases is found by the holder's id in a lease. A caller who has just
// read that lease from Redis knows that no write has revoked the load.
//
// A load that takes no leases, or may first have to wait for a permit, is listed by
// its entries' keys, until a write in this process revokes it. Another process's
// write can't do that, so a caller who must see such writes joins the load only if
// its loader had not begun when the caller arrived.
type registry struct {
	begun atomic.Uint64 // loaders so far

	mu       sync.Mutex
	byHolder map[string]*load
	byKey    map[string]*load
}

func (r *registry) addLeased(l *load) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byHolder == nil {
		r.byHolder = make(map[string]*load)
	}
	r.byHolder[l.holder] = l
}

// holding returns the load that has the given lease, or nil if it is not here.
func (r *registry) holding(lease entry) *load {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byHolder[lease.holder()]
}

// share gives each miss the load that is listed for its entry, if it may join
// that. It returns the other misses, and lists mine for them.
func (r *registry) share(misses []*miss, mine *load) (rest []*miss) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byKey == nil {
		r.byKey = make(map[string]*load)
	}
	for _, m := range misses {
		if l := r.byKey[m.key]; l != nil && !m.alone {
			if number := l.number.Load(); number == 0 || number > m.after {
				m.load = l
				continue
			}
		}
		r.byKey[m.key] = mine
		mine.listed, rest = append(mine.listed, m.key), append(rest, m)
	}
	return rest
}

// remove ends a load, and wakes its callers.
func (r *registry) remove(l *load) {
	defer close(l.done) // Last, so that a caller who asks again never finds l.
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byHolder, l.holder)
	for _, key := range l.listed {
		if r.byKey[key] == l {
			delete(r.byKey, key)
		}
	}
	if len(r.byHolder)+len(r.byKey) == 0 {
		r.byHolder, r.byKey = nil, nil // A map never shrinks.
	}
}

// revoke keeps later callers from joining the loads listed for the entries.
func (r *registry) revoke(entryKeys []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, key := range entryKeys {
		delete(r.byKey, key)
	}
}

func (r *registry) revokeTenant(tenant string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.byKey, func(_ string, l *load) bool { return l.tenant == tenant })
}
