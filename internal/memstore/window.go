package memstore

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// window limits what is admitted in a fixed time from first use, as lua/window.lua does.
type window struct {
	noKind
	resets time.Duration // 0 if no window is open
	epoch  int64
}

func (w *window) advance(st step, c *counter, _ *store.Rule) {
	if w.resets <= st.now {
		w.reset(c)
	}
}

func (w *window) reset(c *counter) { w.resets, c.bound, c.settled = 0, 0, 0 }

func (w *window) resetsIn(st step, _ *store.Rule) time.Duration { return max(0, w.resets-st.now) }

func (w *window) charge(st step, c *counter, id store.Counter, amount, _ int64) store.Ticket {
	if w.resets == 0 {
		w.resets, w.epoch = st.now+id.Rule.Window, st.newEpoch()
		st.keep(id, c, id.Rule.Window)
	}
	c.spend(amount)
	return store.Ticket{Charged: true, Epoch: w.epoch, At: st.now}
}

// If no window is open, the usage opens one at its own time.
func (w *window) chargePast(st step, c *counter, id store.Counter, amount int64, age time.Duration) store.Ticket {
	then := st
	then.now -= max(0, age)
	if resets := then.now + id.Rule.Window; resets <= st.now || w.resets > resets+2*time.Millisecond { // The age is rounded.
		return store.Ticket{}
	}
	return w.charge(then, c, id, amount, store.Now)
}

func (w *window) refund(_ step, c *counter, _ *store.Rule, amount int64, ticket store.Ticket) {
	if ticket.Epoch != w.epoch {
		return
	}
	if c.spend(-amount); c.bound == 0 { // It has had no use after all.
		w.resets = 0
	}
}

// newEpoch returns a number that no earlier window of the shard has had.
func (st step) newEpoch() int64 {
	st.lastID++
	return int64(st.lastID) //nolint:gosec // it counts up from 0
}
