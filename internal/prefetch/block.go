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

// draw hands out the part's amount.
func (b *block) draw(ctx context.Context, p *store.Part, now time.Duration) {
	c, ticket := b.counter, &b.part.Ticket
	b.drawn.Total += p.Amount
	p.Source, p.Usage = b, b.part.Usage
	p.Ticket = store.Ticket{Leased: ticket.Leased, Kept: true, Charged: ticket.Charged, Epoch: ticket.Epoch, At: ticket.At}
	switch {
	case ticket.Leased:
		b.drawn.Running += p.Amount
		p.Usage.Used += b.created
		p.Usage.Reserved += b.drawn.Running - b.part.Amount
	case ticket.Charged:
		p.Usage.Used -= b.left()
		p.Usage.ResetsIn = max(time.Millisecond, p.Usage.ResetsIn-(now-b.asked))
	}

	c.draws, c.lastDraw = c.draws+1, now
	if c.noteDemand(p, now); b.left() <= 0 {
		b.close()
	}
	if b.runningOut(now) {
		c.fetch(ctx, p, now)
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
		b.drawn.Running -= p.Amount
		b.drawn.Created += p.Used
		b.drawn.Failed += p.Amount - p.Used
		if b.created += p.Used; b.closed {
			if b.tellStore(); p.Used < p.Amount {
				urgent = b.returning
			}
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
