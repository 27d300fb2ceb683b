package memstore

import (
	"cmp"
	"maps"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// budget limits what is spent in a calendar period. lua/budget.lua explains its fields.
type budget struct {
	period            store.Period
	firstEnd, nextEnd int64

	missed, found int64
	rises         rises
	resets        int64 // counts them
	refunds       refunds

	peakMax, peak int64
	peakBefore    int64 // before the step under way

	credits *credits // nil unless it has any

	// charged has the reports that were charged when their leases ran out, as in lua/progress.lua.
	charged map[uint64]progress
}

// refunds are the amounts that counts may take off what is missed.
type refunds struct {
	owed    int64 // as the rows leave the table
	given   int64 // given back at once, and owed again if the next count finds the rows
	doubted int64 // charged before a Reset, and perhaps found since

	recountsDue int64 // 2 if a refund came during one
}

// counted follows a count that has taken returned off the usage, and added rise.
func (r *refunds) counted(returned, rise int64) {
	if r.doubted = min(r.doubted, r.owed+r.doubted-returned); r.recountsDue == 0 {
		r.doubted = 0
	}
	r.owed = min(max(0, r.owed-returned)+min(rise, r.given), store.MaxAmount)
	r.given = 0
}

// progress is what running work has reported so far.
type progress struct{ used, at, found int64 }

// forgetUsage keeps the reservations, since work is charged to the period in which it ends.
func (b *budget) forgetUsage(c *counter) {
	c.spend(-c.settled)
	b.missed, c.overlap, b.refunds, b.peak, b.peakBefore = 0, 0, refunds{}, 0, 0
}

func (b *budget) reset(c *counter) {
	b.forgetUsage(c)
	*b = budget{credits: b.credits, resets: b.resets + 1, found: b.found, charged: b.charged}
}

func (b *budget) setPeriod(period store.Period, nextEnd int64) {
	if period.Start != b.period.Start || b.period.End == 0 {
		b.firstEnd = period.End
		oldest := period.Start
		if b.credits != nil {
			oldest = min(oldest, b.period.Start)
		}
		maps.DeleteFunc(b.charged, func(_ uint64, p progress) bool { return p.at < oldest })
	}
	b.period, b.nextEnd = period, nextEnd
}

func (b *budget) setOverlap(c *counter, overlap int64) {
	c.overlap = max(0, min(overlap, b.missed, c.settled-b.missed))
}

func (b *budget) advance(st step, c *counter, _ *store.Rule) {
	b.peakBefore = b.peak
	c.last.due = c.last.due || b.refunds.recountsDue > 0 || b.credits.hasLoggedRefund()
	now := st.wallTime()
	if b.credits != nil && b.credits.until <= now {
		b.credits.startLog(c)
		c.last = recount{}
	}
	if b.period.End == 0 || now < b.period.End {
		return
	}
	b.forgetUsage(c)
	if now >= b.nextEnd {
		b.setPeriod(store.Period{}, 0)
		c.last = recount{}
		return
	}
	b.setPeriod(store.Period{Start: b.period.End, End: b.nextEnd}, 0)
	c.last.due = true // The limit was last read in another period.
}

func (b *budget) resetsIn(st step, _ *store.Rule) time.Duration {
	return time.Duration(max(0, b.period.End-st.wallTime())) * time.Millisecond
}

func (b *budget) describe(_ step, _ *counter, _ *store.Rule, _ int64, state *store.State) {
	state.Period, state.Peak, state.Found = b.period, b.peakBefore, b.found
	if b.credits != nil && state.LastRecount != 0 {
		state.Credit, state.Logged = b.credits.credit, b.credits.log.Started
	}
}

func (b *budget) keep(st step, c *counter, id store.Counter) {
	left := id.Rule.Window
	if b.period.End != 0 {
		left = b.resetsIn(st, id.Rule)
	}
	if id.Rule.Calendar.Lifetime {
		left = min(left, id.Rule.Window)
	}
	if c.expires <= st.now+left+id.Rule.Lease {
		st.keep(id, c, left+id.Rule.Keep)
	}
}

func (b *budget) raisePeak(c *counter, limit int64) {
	if limit != b.peakMax {
		b.peakMax, b.peak, b.peakBefore = limit, 0, 0
	}
	b.peak = max(b.peak, c.likely())
}

func (b *budget) charge(st step, c *counter, id store.Counter, amount, found int64) store.Ticket {
	return b.chargeWork(st, c, id, progress{used: amount, at: st.wallTime(), found: found})
}

func (b *budget) chargePast(st step, c *counter, id store.Counter, amount int64, age time.Duration) store.Ticket {
	work := progress{used: amount, at: st.wallTime() - max(0, age.Milliseconds()), found: -store.MaxAmount}
	if age >= 0 { // Otherwise any count may have found its row.
		work.found = b.rises.foundAt(work.at)
	}
	return b.chargeWork(st, c, id, work)
}

func (b *budget) chargeWork(st step, c *counter, id store.Counter, work progress) store.Ticket {
	if b.credits.isBackdated(work.at) { // Other terms held then.
		b.credits.startLog(c)
	}
	if b.period.End != 0 && work.at < b.period.Start {
		if b.credits != nil {
			b.credits.logChange(work.at, work.used)
			b.holdBack(c, max(0, min(work.used, b.credits.credit)))
		}
		return store.Ticket{} // It belongs to a period that is over.
	}
	before := c.likely()
	if c.spend(work.used); work.found != store.Now {
		b.setOverlap(c, c.overlap+min(work.used, max(0, b.found-work.found)))
	}
	b.credits.logChange(work.at, c.likely()-before)
	if last := c.recountFor(st, id.Rule); b.period.End == 0 {
		b.period.Start = max(b.period.Start, work.at)
	} else if last != nil { // Otherwise the limit is not known, and the recount raises the peak.
		b.raisePeak(c, limit(id.Rule, last))
	}
	b.keep(st, c, id)
	return store.Ticket{Charged: true, Epoch: b.period.Start, At: st.now}
}

// takeBack is a refund for work that was done.
func (b *budget) takeBack(st step, c *counter, p *store.Part) {
	charged := p.Extras().Reset == b.resets // After a Reset, only a count can have found it again.
	counting := c.lock != nil               // It may have read the row.
	if !charged && counting && b.period.End == 0 {
		b.period.Start = st.wallTime()
	}
	epoch := p.Ticket.Epoch
	inPeriod := b.period.End == 0 && b.period.Start >= epoch || b.period.Start <= epoch && epoch < b.period.End
	if !inPeriod || !charged && !counting && b.missed == 0 {
		return
	}
	b.credits.startLog(c)
	r := &b.refunds
	if charged {
		given := b.lower(c, p.Amount, st.wallTime())
		r.given, r.owed = min(r.given+given, store.MaxAmount), min(r.owed+p.Amount-given, store.MaxAmount)
		b.holdBack(c, given)
	} else {
		r.doubted = min(r.doubted+p.Amount, store.MaxAmount)
	}
	if counting {
		r.recountsDue = 2
	} else if b.missed > 0 { // A count may have found its row.
		r.recountsDue = 1
	}
}

// holdBack keeps room reserved until a recount has entered a change in the ledger. Only that can
// tell which credit a refund restores, or what an earlier period's usage takes.
func (b *budget) holdBack(c *counter, amount int64) {
	if b.credits != nil {
		c.freed += c.raise(amount)
	}
}

func (b *budget) refund(st step, c *counter, _ *store.Rule, amount int64, ticket store.Ticket) {
	if ticket.Epoch == b.period.Start {
		b.lower(c, amount, st.wallTime())
	}
}

// lower returns by how much the likely usage has fallen.
func (b *budget) lower(c *counter, amount, now int64) int64 {
	before := c.likely()
	amount = min(amount, c.settled-b.missed)
	c.spend(-amount)
	b.setOverlap(c, c.overlap)
	b.credits.logChange(now, c.likely()-before)
	b.peak = max(b.peak-amount, min(b.peak, c.settled)) // Nobody was told of a mark that this charge crossed.
	return before - c.likely()
}

func (b *budget) commit(st step, c *counter, p *store.Part, held int64) store.Ticket {
	c.bound -= held
	swept, ended := b.charged[p.Ticket.ID], cmp.Or(p.Extras().Ended, st.wallTime())
	delete(b.charged, p.Ticket.ID)
	if swept.used > 0 && swept.at < b.period.Start && b.period.Start <= ended { // This period pays in full.
		b.credits.logTakeBack(c, swept.at, swept.used)
		swept.used = 0
	}
	if rest := p.Used - swept.used; rest < 0 && (b.period.End == 0 || b.period.Start <= ended) {
		b.lower(c, -rest, st.wallTime())
	} else if c.expires != 0 || rest > 0 {
		return b.chargeWork(st, c, p.Counter, progress{used: rest, at: ended, found: p.Ticket.Found})
	}
	return store.Ticket{Charged: true, Epoch: b.period.Start, At: st.now}
}

// redate moves a charge into the period in which its work has ended.
func (b *budget) redate(st step, c *counter, p *store.Part) store.Ticket {
	ended := cmp.Or(p.Extras().Ended, st.wallTime())
	if p.Ticket.Epoch >= b.period.Start || ended < b.period.Start {
		return store.Ticket{}
	}
	b.credits.logTakeBack(c, b.period.Start-1, p.Amount)
	return b.chargeWork(st, c, p.Counter, progress{used: p.Amount, at: ended, found: p.Ticket.Found})
}

// Its work may be in the usage table, so it stays reserved until a recount.
func (b *budget) drop(st step, c *counter, id store.Counter, r *reservation) {
	if c.freed += r.amount; r.progress == nil {
		return
	}
	if b.chargeWork(st, c, id, *r.progress); r.progress.at >= b.period.Start || b.credits != nil {
		if b.charged == nil {
			b.charged = make(map[uint64]progress)
		}
		b.charged[r.id] = *r.progress
	}
}

func (b *budget) recount(st step, c *counter, id store.Counter, began *lock, found store.Findings) (drift int64, ok bool) {
	first, start := b.period.End == 0, b.period.Start
	if found.Period.End <= st.wallTime() || !first && start != found.Period.Start && start != found.From {
		return 0, false // The period that was counted is over.
	}
	if start < found.Period.Start {
		b.forgetUsage(c)
	}
	b.setPeriod(found.Period, found.NextEnd)
	c.bound -= began.freed
	c.freed -= began.freed

	metRefund := b.refunds.recountsDue > 1
	if b.refunds.recountsDue = 0; metRefund && found.Count > 0 { // It may have read the refund's row.
		b.refunds.recountsDue = 1
	}
	var returned int64
	if found.Count != store.NoCount {
		// A usage table may be written late, so a count takes off only the overlap that
		// had ended before it. What was charged while it ran goes on top.
		before := min(began.settled, c.settled)
		during, forgiven := c.settled-before, min(began.overlap, c.overlap, before)
		rise := max(0, found.Count-(before-forgiven))
		returned = max(0, min(b.refunds.owed+b.refunds.doubted, min(b.missed, before-found.Count)-forgiven))
		if metRefund { // That hides as much of what was charged meanwhile.
			during = max(during, c.overlap-forgiven)
		}
		if rise > 0 {
			b.rises = b.rises.add(st.wallTime(), b.found)
		}
		c.spend(rise - forgiven - returned)
		b.missed, b.found = min(b.missed+rise-forgiven-returned, c.settled), b.found+rise
		b.refunds.counted(returned, rise)
		if b.setOverlap(c, min(during, c.overlap-forgiven+rise)); !first {
			drift = max(0, rise-forgiven)
		}
	}
	b.storeCredits(st, c, id, found.Credits, returned)
	b.holdBack(c, returned)
	b.raisePeak(c, found.Max)
	b.keep(st, c, id)
	return drift, true
}
