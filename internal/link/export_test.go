package link

import "time"

// Queued returns how many calls wait for a server that is not sharded.
func (l *Link) Queued() int {
	ln := l.router.only
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.queued
}

// Hold keeps an idle link's calls in the queue, so that they leave in one batch.
func (l *Link) Hold() (release func()) {
	ln := l.router.only
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.senders += maxSenders
	return func() {
		ln.mu.Lock()
		defer ln.mu.Unlock()
		ln.senders -= maxSenders - 1
		go ln.drain(false)
	}
}

// AssumeSingleServer spares a stub the check, which it could not pass.
func (l *Link) AssumeSingleServer() {
	l.single.proved.Store(true)
	l.single.check.putOff(never)
}

// SetBacklog makes each pass through the scheduler take d, as in a busy process.
// If overloaded is set, each pass also leaves many goroutines waiting.
func (l *Link) SetBacklog(d time.Duration, overloaded bool) {
	l.yield = func() bool {
		time.Sleep(d)
		return !overloaded
	}
}

// KeepsUp reports whether few goroutines are waiting to run.
var KeepsUp = yield

// SetLaneLife sets how long a shard's lane is kept unused.
func (l *Link) SetLaneLife(d time.Duration) { l.router.laneLife = d }

// Shards returns how many shards have a lane, and how many of those a detour.
func (l *Link) Shards() (lanes, detours int) {
	for _, found := range l.router.lanes.Range {
		lanes++
		if ln, ok := found.(*lane); ok && ln.detour.Load() != nil {
			detours++
		}
	}
	return lanes, detours
}

// SlotOf returns key's Cluster slot.
var SlotOf = slotOf

// EvictionPolicy returns the policy in a reply to INFO, if that may evict keys.
var EvictionPolicy = evictionPolicy
