package cache

import (
	"maps"
	"sync"
)

// registry lets callers find the loads that are running in their process.
//
// A load with leases is found by the holder's id in a lease. A caller who has just
// read that lease from Redis knows that no write has revoked the load. A load
// without leases is found by its entries' keys, until a write in this process
// revokes it.
type registry struct {
	mu       sync.Mutex
	leased   map[string]*load // by holder
	unleased map[string]*load // by entry key
	begun    uint64           // unleased loads so far
}

func (r *registry) addLeased(l *load) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.leased == nil {
		r.leased = make(map[string]*load)
	}
	r.leased[l.holder] = l
}

// holding returns the load that has the given lease, or nil if it is not here.
func (r *registry) holding(lease entry) *load {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.leased[lease.holder()]
}

// lastUnleased returns the number of the last load that began without leases.
func (r *registry) lastUnleased() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.begun
}

// joinUnleased gives each miss the running load of its entry, if that has a number
// above after. The other misses get fresh, which the caller must then run.
func (r *registry) joinUnleased(misses []*miss, after uint64, fresh *load) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unleased == nil {
		r.unleased = make(map[string]*load)
	}
	r.begun++
	fresh.number = r.begun
	for _, m := range misses {
		if m.load = r.unleased[m.key]; m.load == nil || m.load.number <= after {
			m.load, r.unleased[m.key] = fresh, fresh
			fresh.items = append(fresh.items, item{id: m.id, key: m.key})
		}
	}
}

// remove ends a load, and wakes its callers.
func (r *registry) remove(l *load) {
	defer close(l.done) // Last, so that a caller who asks again never finds l.
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.leased, l.holder)
	for _, it := range l.items {
		if r.unleased[it.key] == l {
			delete(r.unleased, it.key)
		}
	}
	if len(r.leased)+len(r.unleased) == 0 {
		r.leased, r.unleased = nil, nil // A map never shrinks.
	}
}

// revoke keeps later callers from joining the unleased loads of the entries.
func (r *registry) revoke(entryKeys []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, key := range entryKeys {
		delete(r.unleased, key)
	}
}

func (r *registry) revokeTenant(tenant string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.unleased, func(_ string, l *load) bool { return l.tenant == tenant })
}
