package prefetch

import (
	"context"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// block is an amount that the store has given this process to hand out. Its
// methods need the shard's lock, unless they say otherwise.
type block struct {
	counter *counter
	ctx     context.Context //nolint:containedctx // its return carries the values of the request that fetched it
	part    store.Part      // the whole block, as the store sees it

	asked, renewAt, ends time.Duration
	timer                *time.Timer
	closed               bool

	drawn     Drawn
	created   int64 // all of a cap's draws that have committed
	returning *task // that is telling the store, if any
	outdated  bool  // it has more to tell
}

func (b *block) left() int64 { return b.part.Amount - b.drawn.Total }

func (b *block) runningOut(now time.Duration) bool {
	return now >= b.renewAt || b.left() <= b.part.Amount/2
}

// draw hands out an amount, and returns the counter's usage with it. need is a part's Need.
func (b *block) draw(ctx context.Context, amount, need int64, now time.Duration) store.Usage {
	c, usage := b.counter, b.part.Usage
	b.drawn.Total += amount
	switch {
	case b.part.Ticket.Leased:
		b.drawn.Running += amount
		usage.Used += b.created
		usage.Reserved += b.drawn.Running - b.part.Amount
	case b.part.Ticket.Charged:
		usage.Used -= b.left()
		usage.ResetsIn = max(time.Millisecond, usage.ResetsIn-(now-b.asked))
	}

	c.draws, c.lastDraw = c.draws+1, now
	if c.noteDemand(need, now); b.left() <= 0 {
		b.close()
	}
	if b.runningOut(now) {
		c.fetch(ctx, b.part.Counter, need, now)
	}
	return usage
}

// CommitQuickly implements [store.QuickReservation], and takes the lock.
func (b *block) CommitQuickly(_ uint64, amount int64) bool {
	s := b.counter.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	b.counter.draws--
	b.endCreate(amount, amount)
	return true
}

// endCreate ends a draw on a cap.
func (b *block) endCreate(amount, created int64) {
	b.drawn.Running -= amount
	b.drawn.Created += created
	b.drawn.Failed += amount - created
	if b.created += created; b.closed {
		b.tellStore()
	}
}

// Apply implements [store.Source] for one draw, and takes the lock. It waits for the store
// only if the store's numbers mislead others until then: a create has failed and no listed
// block stands for its amount any more, or a report is more than the block had.
func (b *block) Apply(ctx context.Context, step store.Step) error {
	p, s := &step.Parts[0], b.counter.shard
	if p.Action == store.Linger { // Only the store can have others wait.
		p.Source, p.Ticket = nil, store.Ticket{}
		return nil
	}
	s.mu.Lock()
	urgent, excess := b.endDraw(p)
	s.mu.Unlock()
	if excess.amount > 0 {
		awaitCharge(ctx, urgent, excess)
	} else if urgent != nil {
		_ = flight.Await(ctx, urgent.told) // It goes on without the caller.
	}
	return nil
}

// endDraw commits a draw. If it is too late for that, it leaves the commit to the store.
func (b *block) endDraw(p *store.Part) (urgent *task, excess charge) {
	b.counter.draws--
	switch p.Source = nil; {
	case p.Ticket.Leased:
		if b.endCreate(p.Amount, p.Used); b.closed && p.Used < p.Amount {
			urgent = b.returning
		}
	case !p.Ticket.Charged || p.Used == p.Amount:
	case b.closed || b.counter.shard.pool.Now() >= b.ends: // The block's window may be over.
		return nil, charge{}
	default:
		if b.drawn.Total = min(b.drawn.Total+p.Used-p.Amount, store.MaxAmount); b.left() <= 0 {
			b.close()
		}
		if b.left() < 0 && canOverspend(p.Rule) {
			urgent, excess = b.returning, b.counter.charge(-b.left())
		}
	}
	p.Action, p.Ticket = store.None, store.Ticket{}
	return urgent, excess
}

// close ends the drawing, and gives back the rest.
func (b *block) close() {
	if b.closed {
		return
	}
	b.closed = true
	b.counter.open = slices.DeleteFunc(b.counter.open, func(other *block) bool { return other == b })
	b.tellStore()
}

// tick closes the block at its end, and after that renews what is still running. It takes the lock.
func (b *block) tick() {
	s := b.counter.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	if !b.closed {
		b.close()
	} else if b.drawn.Running > 0 {
		b.tellStore()
	}
}

// tellStore sends the block's numbers in the background, one call at a time.
func (b *block) tellStore() {
	if b.timer.Stop(); b.drawn.Running > 0 {
		b.timer.Reset(b.part.Rule.Lease / 3)
	}
	if b.outdated = true; b.returning != nil {
		return
	}
	s := b.counter.shard
	b.returning = b.counter.inBackground(func() (report func()) {
		var unseen Drawn // by a store that has lost the block, or did not answer
		s.mu.Lock()
		for b.outdated {
			drawn := b.drawn
			b.outdated, b.drawn.Created, b.drawn.Failed = false, 0, 0
			s.mu.Unlock()
			if !s.pool.supplier.ReturnBlock(b.ctx, b.part, drawn) {
				unseen.Created, unseen.Failed = unseen.Created+drawn.Created, unseen.Failed+drawn.Failed
			}
			s.mu.Lock()
		}
		b.returning = nil
		s.mu.Unlock()
		return func() { s.pool.supplier.CheckBlock(b.ctx, b.part, unseen) }
	})
}
