package memstore

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// budget limits what is spent in a calendar period. lua/budget.lua explains its fields.
type budget struct {
	period  store.Period
	nextEnd int64

	counted bool
	missed  int64

	peakMax, peak int64
	peakBefore    int64 // before the step under way
}

// forgetUsage keeps the reservations, since work is charged to the period in which it ends.
func (b *budget) forgetUsage(c *counter) {
	c.spend(-c.settled)
	b.missed, b.peak, b.peakBefore = 0, 0, 0
}

func (b *budget) reset(c *counter) {
	b.forgetUsage(c)
	*b = budget{}
}

func (b *budget) advance(st step, c *counter, _ *store.Rule) {
	b.peakBefore = b.peak
	now := st.wallTime()
	if b.period.End == 0 || now < b.period.End {
		return
	}
	b.forgetUsage(c)
	if now < b.nextEnd {
		b.period = store.Period{Start: b.period.End, End: b.nextEnd}
	} else {
		b.period, c.last = store.Period{}, nil
	}
	b.nextEnd = 0
}

func (b *budget) resetsIn(st step, _ *store.Rule) time.Duration {
	return time.Duration(max(0, b.period.End-st.wallTime())) * time.Millisecond
}

func (b *budget) describe(_ step, _ *counter, _ *store.Rule, _ int64, state *store.State) {
	state.Period, state.Peak = b.period, b.peakBefore
}

func (b *budget) keep(st step, c *counter, id store.Counter) {
	left := id.Rule.Window
	if b.period.End != 0 {
		left = b.resetsIn(st, id.Rule)
	}
	if c.expires <= st.now+left+id.Rule.Lease {
		st.keep(id.Key, c, left+id.Rule.Keep)
	}
}

func (b *budget) raisePeak(c *counter, limit int64) {
	if limit != b.peakMax {
		b.peakMax, b.peak, b.peakBefore = limit, 0, 0
	}
	b.peak = max(b.peak, c.settled)
}

func (b *budget) charge(st step, c *counter, id store.Counter, amount int64) store.Ticket {
	c.spend(amount)
	if last := c.recountFor(id.Rule); b.period.End == 0 {
		b.period.Start = st.wallTime()
	} else if last != nil { // Otherwise the limit is not known, and the recount raises the peak.
		b.raisePeak(c, limit(id.Rule, last))
	}
	b.keep(st, c, id)
	return store.Ticket{Charged: true, Epoch: b.period.Start, At: st.now}
}

func (b *budget) refund(c *counter, _ *store.Rule, amount int64, ticket store.Ticket) {
	if ticket.Epoch == b.period.Start {
		amount = min(amount, c.settled-b.missed)
		c.spend(-amount)
		b.peak = max(b.peak-amount, min(b.peak, c.settled)) // Nobody was told of a mark that this charge crossed.
	}
}

func (b *budget) commit(st step, c *counter, e *store.Ending, held int64) {
	c.bound -= held
	if c.expires != 0 || e.Used > 0 {
		b.charge(st, c, e.Counter, e.Used)
	}
}

// Their work may be in the usage table, so they stay reserved until a recount.
func (*budget) drop(c *counter, amount int64) { c.freed += amount }

func (b *budget) recount(st step, c *counter, id store.Counter, began *lock, found store.Findings) (drift int64, ok bool) {
	if found.Period.End <= st.wallTime() || b.period.End != 0 && b.period.Start != found.Period.Start {
		return 0, false // The period that was counted is over.
	}
	if b.period.End == 0 && b.period.Start < found.Period.Start {
		b.forgetUsage(c)
	}
	b.period, b.nextEnd = found.Period, found.NextEnd
	c.bound -= began.freed
	c.freed -= began.freed

	switch {
	case found.Count == store.NoCount:
	case !b.counted:
		// The count may include what has been reported since the reset. The next recount decides.
		b.counted, b.missed = true, min(c.settled, found.Count)
		c.spend(found.Count)
	default:
		// A usage table is written late, or before the report, so it never lowers what was reported.
		missed := max(0, found.Count-(c.bound-b.missed))
		drift, b.missed = missed-b.missed, missed
		c.spend(drift)
	}
	b.raisePeak(c, found.Max)
	b.keep(st, c, id)
	return drift, true
}
