package quota

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// maxRemembered bounds each of a budgetMemory's two generations.
const maxRemembered = 50_000

// budgetMemory is what this process has seen of budgets: the store's time, and the
// usage of those that have no SpentFunc. If a server may have lost writes, that
// usage is restored.
type budgetMemory struct {
	outbox *outbox
	skew   atomic.Int64 // the store's time less ours, in milliseconds

	mu            sync.Mutex
	recent, older map[string]sighting
	servers       map[int64]bool
}

// sighting is a budget's usage at one time.
type sighting struct {
	target           *Target
	period           store.Period
	used, at, server int64
}

// now returns the store's time in Unix milliseconds, also while it is down.
func (m *budgetMemory) now() int64 { return time.Now().UnixMilli() + m.skew.Load() }

// see takes any state from the store, and what the step that gave it has charged. It
// reports whether the state lacks usage which this process has seen, and then the
// restore is in the outbox.
func (m *budgetMemory) see(t *Target, s *store.State, charged int64) (behind bool) {
	if s == nil || !t.Rule.Kind.Periodic {
		return false
	}
	if s.Period.End != 0 {
		m.skew.Store(s.Time() - time.Now().UnixMilli())
	}
	if s.Server == 0 || t.Rule.CountFunc != nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.servers[s.Server] {
		m.meet(s.Server)
	}
	last, known := m.recent[t.Key]
	if !known {
		last, known = m.older[t.Key]
	}
	if known && last.server != s.Server && last.period == s.Period && charged > 0 {
		// The charge went on top of an older snapshot, and a restore only raises that.
		last.used = min(last.used+charged, store.MaxAmount)
		m.recent[t.Key] = last
	}
	switch {
	case known && last.server != s.Server && last.used > s.Settled && last.period.End > m.now():
		m.restore(last)
		return true
	// Replies can overtake each other. A later one is lower after a flush or a Reset.
	case !known || last.server != s.Server || s.Period.End == 0 || s.Time() > last.at || s.Time() == last.at && s.Settled > last.used:
		m.remember(t, s)
	}
	return false
}

// seeAll is see for the claims of one call.
func (m *budgetMemory) seeAll(targets []Target, claims []store.Claim) (behind bool) {
	for i := range claims {
		behind = m.see(&targets[i], claims[i].State, 0) || behind
	}
	return behind
}

// restored takes the state that followed a restore.
func (m *budgetMemory) restored(t *Target, s *store.State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.remember(t, s)
}

func (m *budgetMemory) forget(t *Target) { m.restored(t, new(store.State)) }

func (m *budgetMemory) remember(t *Target, s *store.State) {
	delete(m.older, t.Key)
	if s.Period.End == 0 || s.Settled == 0 {
		delete(m.recent, t.Key)
		return
	}
	seen, known := m.recent[t.Key]
	if !known || seen.target.Rule != t.Rule {
		if m.recent == nil || len(m.recent) >= maxRemembered {
			m.recent, m.older = make(map[string]sighting), m.recent
		}
		seen.target = new(*t) // t may be part of a larger allocation.
	}
	m.recent[t.Key] = sighting{target: seen.target, period: s.Period, used: s.Settled, at: s.Time(), server: s.Server}
}

// meet restores all budgets, since the new server may stand in for any of theirs, and
// this process may never hear from those tenants again. The store passes over those
// that are still where they were.
func (m *budgetMemory) meet(server int64) {
	const mostServers = 1000
	if m.servers == nil || len(m.servers) >= mostServers {
		m.servers = make(map[int64]bool)
	}
	m.servers[server] = true
	for _, generation := range []map[string]sighting{m.recent, m.older} {
		for _, last := range generation {
			m.restore(last)
		}
	}
}

func (m *budgetMemory) restore(last sighting) {
	m.outbox.retry(last.target, store.Ending{
		Counter: last.target.counter(), Action: store.Restore, Used: last.used, Ended: last.at, Period: last.period, Server: last.server,
	})
}
