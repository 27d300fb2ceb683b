package quota

import (
	"cmp"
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
	restore func(store.Part) // queues it for the store
	skew    atomic.Int64     // the store's time less ours, in milliseconds

	mu            sync.Mutex
	recent, older map[string]*sighting
	servers       map[int64]bool
}

// sighting is a budget's usage at one time.
type sighting struct {
	counter          store.Counter
	period           store.Period
	used, at, server int64
}

// now returns the store's time in Unix milliseconds, also while it is down.
func (m *budgetMemory) now() int64 { return time.Now().UnixMilli() + m.skew.Load() }

// see takes any State from the store, and what the step that gave it has charged. It
// reports whether that lacks usage which this process has seen, and then queues the restore.
func (m *budgetMemory) see(p *store.Part, charged int64) (behind bool) {
	s := p.State
	if s.Period.End != 0 {
		m.skew.Store(s.Time() - time.Now().UnixMilli())
	}
	if s.Server == 0 || p.Rule.CountFunc != nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.servers[s.Server] {
		m.meet(s.Server)
	}
	key := p.Key()
	last := cmp.Or(m.recent[key], m.older[key])
	moved := last != nil && last.server != s.Server
	if moved && last.period == s.Period {
		// The charge went on top of an older snapshot, and a restore only raises that.
		last.used = min(last.used+charged, store.MaxAmount)
	}
	switch {
	case moved && last.used > s.Settled && last.period.End > m.now():
		m.restore(last.restoration())
		return true
	// Replies can overtake each other. A later one is lower after a flush or a Reset.
	case last == nil || moved || s.Period.End == 0 || s.Time() > last.at || s.Time() == last.at && s.Settled > last.used:
		m.remember(key, p.Counter, s)
	}
	return false
}

// seeAll is see for the budgets of one call that has charged nothing for good yet.
func (m *budgetMemory) seeAll(parts []store.Part) (behind bool) {
	for i := range parts {
		if p := &parts[i]; p.State != nil && p.Rule.Kind.Periodic {
			behind = m.see(p, 0) || behind
		}
	}
	return behind
}

// replace takes a state that stands whatever was seen before, as after a restore.
func (m *budgetMemory) replace(c store.Counter, s *store.State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.remember(c.Key(), c, s)
}

func (m *budgetMemory) remember(key string, c store.Counter, s *store.State) {
	delete(m.older, key)
	if s.Period.End == 0 || s.Settled == 0 {
		delete(m.recent, key)
		return
	}
	if m.recent == nil || len(m.recent) >= maxRemembered && m.recent[key] == nil {
		m.recent, m.older = make(map[string]*sighting), m.recent
	}
	m.recent[key] = &sighting{counter: c, period: s.Period, used: s.Settled, at: s.Time(), server: s.Server}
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
	for _, generation := range []map[string]*sighting{m.recent, m.older} {
		for _, last := range generation {
			m.restore(last.restoration())
		}
	}
}

func (s *sighting) restoration() store.Part {
	return store.Part{Counter: s.counter, Action: store.Restore, Used: s.used, Extra: &store.Extra{Ended: s.at, Period: s.period, Server: s.server}}
}
