package memstore

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// never is the deadline of a reservation that this process is sure to end.
const never = time.Duration(store.Unlimited)

// reservation is an amount that is held on a counter. Its shard's lock guards it, and
// the shard uses it again under another id once it has ended.
type reservation struct {
	shard      *shard
	counter    *counter // nil once it has ended
	prev, next *reservation

	id       uint64
	amount   int64
	deadline time.Duration
	progress *progress // or nil
}

func (st step) hold(c *counter, p *store.Part, how *store.Step) {
	if c.bound == 0 && p.Rule.Kind.Slots { // This spares the first refusal a sweep.
		c.due = st.now + p.Rule.Lease
	}
	r := st.reserve(c, p.Counter, p.Amount, how.LeaseOf(p))

	// A budget needs its lease, since each renewal stores the report.
	if p.Ticket = (store.Ticket{ID: r.id, Leased: true, Kept: how.Watched && how.Record == nil && !p.Rule.Kind.Metered}); p.Ticket.Kept {
		p.Source, r.deadline = r, never
		return
	}
	if st.stored == nil {
		st.stored = make(map[uint64]*reservation)
	}
	st.stored[r.id] = r
}

func (st step) reserve(c *counter, id store.Counter, amount int64, lease time.Duration) *reservation {
	r := st.spare
	if r == nil {
		r = &reservation{shard: st.shard}
	}
	st.spare, st.lastID = r.next, st.lastID+1
	r.counter, r.id, r.amount, r.next = c, st.lastID, c.raise(amount), c.reservations
	if c.reservations = r; r.next != nil {
		r.next.prev = r
	}
	st.lease(r, id, lease)
	return r
}

func (st step) lease(r *reservation, id store.Counter, lease time.Duration) {
	if r.deadline = st.now + lease; r.counter.expires <= r.deadline {
		st.keep(id, r.counter, lease-id.Rule.Lease+id.Rule.Keep)
	}
	r.counter.due = min(r.counter.due, r.deadline)
}

// find returns nil unless the counter still has the part's reservation.
func (sh *shard) find(c *counter, p *store.Part) *reservation {
	r, ok := p.Source.(*reservation)
	if !ok {
		r = sh.stored[p.Ticket.ID]
	}
	if r == nil || r.id != p.Ticket.ID || r.counter == nil || r.counter != c {
		return nil
	}
	return r
}

// remove takes a reservation out, and returns its amount, which stays in the bound. r may be nil.
func (sh *shard) remove(r *reservation) int64 {
	if r == nil {
		return 0
	}
	if r.next != nil {
		r.next.prev = r.prev
	}
	if r.prev != nil {
		r.prev.next = r.next
	} else {
		r.counter.reservations = r.next
	}
	if r.deadline != never {
		delete(sh.stored, r.id)
	}
	r.counter, r.prev, r.progress, r.next, sh.spare = nil, nil, nil, sh.spare, r
	return r.amount
}

// Apply implements [store.Source]. It ends the reservation with no lookup and no clock,
// which its kinds don't need, and leaves any other action to the store.
func (r *reservation) Apply(_ context.Context, s store.Step) error {
	if p := &s.Parts[0]; p.Action == store.Commit || p.Action == store.Rollback {
		r.shard.mu.Lock()
		step{shard: r.shard}.endReservation(r.counter, p)
		r.shard.mu.Unlock()
		p.Action = store.None
	}
	return nil
}

// CommitQuickly implements [store.QuickReservation].
func (r *reservation) CommitQuickly(id uint64, _ int64) bool {
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	c := r.counter
	if c == nil || r.id != id {
		return false
	}
	c.settled += r.shard.remove(r)
	return true
}

func (st step) endReservation(c *counter, p *store.Part) (charge store.Ticket) {
	r := st.find(c, p)
	switch p.Lost = p.Lost || r == nil; {
	case r == nil && !p.Rule.Kind.Metered:
	case p.Action == store.Rollback:
		c.bound -= st.remove(r)
	default:
		return c.kind.commit(st, c, p, st.remove(r))
	}
	return charge
}

func (st step) renew(c *counter, p *store.Part, how *store.Step) {
	var later *reservation
	if part := p.Extras().Later; part != nil {
		later = st.find(c, part)
	}
	r := st.find(c, p)
	switch p.Lost = p.Lost || r == nil; {
	case r != nil:
		r.amount += st.remove(later)
	case later == nil || how.Record == nil:
		return
	default: // The record lists only the first from now on, so the later one takes its place.
		delete(st.stored, later.id)
		r, later.id, st.stored[p.Ticket.ID] = later, p.Ticket.ID, later
	}
	// It will cost at least its report, so others must not have that.
	if r.amount += c.raise(max(0, p.Used-r.amount)); p.Used != store.NoCount {
		r.progress = &progress{used: p.Used, at: st.wallTime(), found: p.Ticket.Found}
	}
	st.lease(r, p.Counter, how.LeaseOf(p))
}

// sweep drops the reservations whose leases have run out.
func (st step) sweep(c *counter, id store.Counter) {
	c.due = st.now + id.Rule.Lease
	for r, next := c.reservations, (*reservation)(nil); r != nil; r = next {
		if next = r.next; r.deadline > st.now {
			c.due = min(c.due, r.deadline)
		} else {
			c.kind.drop(st, c, id, r)
			st.remove(r)
		}
	}
}
