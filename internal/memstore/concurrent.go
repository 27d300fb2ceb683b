package memstore

import "github.com/rediscaps/rediscaps/internal/store"

// concurrent caps what is running, as lua/concurrent.lua does.
type concurrent struct{ noKind }

func (concurrent) commit(_ step, c *counter, _ *store.Part, held int64) store.Ticket {
	c.bound -= held
	return store.Ticket{}
}

func (concurrent) drop(_ step, c *counter, _ store.Counter, r *reservation) {
	c.bound -= r.amount
}
