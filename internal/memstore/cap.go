package memstore

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// capKind limits what exists, as lua/cap.lua does.
type capKind struct{ noKind }

// grantUnlimited holds nothing, but a limit may return, so the bound still covers
// the create. As overlap it is recounted before it causes a refusal.
func (c *counter) grantUnlimited(amount int64) {
	if c.expires != 0 {
		added := c.raise(amount)
		c.settled += added
		c.overlap += added
	}
}

// What was not created stays in the bound: the caller may be mistaken, and a
// recount will find out.
func (capKind) commit(_ step, c *counter, p *store.Part, held int64) store.Ticket {
	c.settled += held
	c.freed += max(0, held-p.Used)
	return store.Ticket{}
}

func (capKind) drop(_ step, c *counter, _ store.Counter, r *reservation) {
	c.settled += r.amount
	c.freed += r.amount
}

func (capKind) recount(_ step, c *counter, _ store.Counter, began *lock, found store.Findings) (drift int64, ok bool) {
	previous := c.count
	if c.count = found.Count; c.count == store.NoCount {
		return 0, true
	}
	// Whatever was in flight at any moment since the recount began may or may not
	// be in the count, so all of it is added on top.
	reserved := c.bound - c.settled
	c.overlap = max(0, c.bound-began.settled)
	c.bound = min(c.overlap+c.count, store.MaxAmount)
	c.settled = c.bound - reserved
	c.freed = max(0, c.freed-began.freed)
	if previous == store.NoCount {
		c.doubled = 0
		return 0, true
	}

	// The previous count tells how much of the overlap really was counted twice.
	// What neither that nor a recent delete explains is drift.
	surplus := c.count - (began.settled - began.freed - c.doubled)
	c.doubled = max(0, min(surplus, c.overlap))
	if surplus < 0 {
		return min(0, surplus+c.freed), true
	}
	return surplus - c.doubled, true
}

// lingering is what interrupted creates keep, and until when at the latest.
type lingering struct {
	amount int64
	ends   time.Duration
}

// linger notes that interrupted creates keep more, or with a negative amount less.
func (c *counter) linger(st step, p *store.Part, amount int64) {
	if c.lingering == nil || c.lingering.ends <= st.now {
		c.lingering = new(lingering)
	}
	if c.lingering.amount = max(0, c.lingering.amount+amount); amount < 0 {
		return
	}
	ends := st.now + p.Rule.LingerFor()
	c.lingering.ends = ends + p.Rule.Timeout
	if r := st.find(c, p); r != nil {
		r.deadline, c.due = ends, min(c.due, ends)
	}
}
