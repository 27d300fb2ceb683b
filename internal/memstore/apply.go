package memstore

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Apply implements [store.Store].
func (s *Store) Apply(_ context.Context, step store.Step) error {
	st := s.begin(step.Parts[0].Tenant)
	defer st.mu.Unlock()
	for i := range step.Parts {
		if p := &step.Parts[i]; p.Action != store.None {
			st.apply(st.load(p.Counter), p)
			p.Action = store.None
		}
	}
	return nil
}

func (st step) apply(c *counter, p *store.Part) {
	switch p.State = nil; p.Action {
	case store.Commit, store.Rollback:
		if st.end(c, p); p.Rule.Kind.Periodic && c.expires != 0 {
			p.State = c.state(st, p.Rule, 0)
		}
	case store.Renew:
		st.renew(c, p)
	case store.Linger:
		c.linger(st, p, p.Amount)
	case store.EndLinger:
		c.linger(st, p, -p.Amount)
	case store.Release:
		c.freed = min(c.freed+p.Amount, store.MaxAmount)
	case store.Sweep:
		st.sweep(c, p.Counter)
	case store.Expire:
		c.last, c.lock = recount{}, nil
	case store.Reset:
		c.last, c.lock = recount{}, nil
		c.kind.reset(c)
	case store.None, store.Revoke, store.Return, store.Restore, store.ExpireOthers: // These need a network, or other processes.
	}
}

func (st step) end(c *counter, p *store.Part) {
	if p.Ticket.Leased {
		st.endReservation(c, p)
		return
	}
	if more := p.Used - p.Taken(); more > 0 {
		c.kind.charge(st, c, p.Counter, more, p.Ticket.Found)
	} else {
		c.kind.refund(c, p.Rule, -more, p.Ticket)
	}
	if p.Action == store.Rollback && c.bound == 0 && p.Rule.Static { // Refusals must fill no memory.
		delete(st.counters, p.Key())
	}
}
