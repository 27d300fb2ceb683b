package memstore

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Apply implements [store.Store].
func (s *Store) Apply(_ context.Context, step store.Step) error {
	st := s.begin(step.Tenant())
	defer st.mu.Unlock()
	if !st.passes(step.Record) {
		return nil
	}
	var stamps []store.Stamp
	for i := range step.Parts {
		if p := &step.Parts[i]; p.Action != store.None {
			c := st.load(p.Counter)
			if charge := st.apply(c, p, &step); step.Record != nil {
				stamps = append(stamps, stampOf(c, charge))
			}
			p.Action = store.None
		}
	}
	if step.Record != nil {
		st.saveRecord(step.Record, stamps)
	}
	return nil
}

// apply returns the ticket of what it has charged, if anything.
func (st step) apply(c *counter, p *store.Part, how *store.Step) (charge store.Ticket) {
	switch p.State = nil; p.Action {
	case store.Commit, store.Rollback:
		if charge = st.end(c, p); p.Rule.Kind.Periodic && c.expires != 0 {
			p.State = c.state(st, p.Rule, 0)
		}
	case store.Refund:
		if b, ok := c.kind.(*budget); ok {
			b.takeBack(st, c, p)
		} else {
			c.kind.refund(st, c, p.Rule, p.Amount, p.Ticket)
		}
	case store.Redate:
		if b, ok := c.kind.(*budget); ok {
			charge = b.redate(st, c, p)
		}
	case store.Renew:
		st.renew(c, p, how)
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
	return charge
}

func (st step) end(c *counter, p *store.Part) (charge store.Ticket) {
	if p.Ticket.Leased {
		return st.endReservation(c, p)
	}
	if more := p.Used - p.Taken(); more > 0 && p.Rule.Kind.Leased {
		charge = c.kind.commit(st, c, &store.Part{Counter: p.Counter, Used: more, Extra: p.Extra}, 0)
	} else if more > 0 {
		charge = c.kind.charge(st, c, p.Counter, more, p.Ticket.Found)
	} else {
		c.kind.refund(st, c, p.Rule, -more, p.Ticket)
	}
	if p.Action == store.Rollback && c.bound == 0 && p.Rule.Static { // Refusals must fill no memory.
		delete(st.counters, p.Key())
	}
	return charge
}
