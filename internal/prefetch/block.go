package prefetch

import (
	"context"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// block is an amount that the store has given this process to hand out. Its
// methods need the shard's lock.
type block struct {
	number  uint64
	counter *counter
	ctx     context.Context //nolint:containedctx // its return carries the values of the request that fetched it
	hold    quota.Hold      // the whole block, as the store sees it

	asked, renewAt, ends time.Duration
	timer                *time.Timer
	closed               bool

	drawn     quota.Drawn
	created   int64 // all of a cap's draws that have committed
	draws     int   // that have not ended
	returning *task // that is telling the store, if any
	outdated  bool  // it has more to tell
}

func (b *block) left() int64 { return b.hold.Amount - b.drawn.Total }

func (b *block) runningOut(now time.Duration) bool {
	return now >= b.renewAt || b.left() <= b.hold.Amount/2
}

// draw hands out t's amount, as the hold h.
func (b *block) draw(ctx context.Context, t *quota.Target, now time.Duration, h *quota.Hold) {
	b.draws++
	b.drawn.Total += t.Amount
	h.Target, h.Amount, h.Block, h.Usage = t, t.Amount, b.number, b.hold.Usage
	switch {
	case b.hold.Ticket.Leased:
		b.drawn.Running += t.Amount
		h.Usage.Used += b.created
		h.Usage.Reserved += b.drawn.Running - b.hold.Amount
	case b.hold.Ticket.Charged:
		h.Usage.Used -= b.left()
		h.Usage.ResetsIn = max(time.Millisecond, h.Usage.ResetsIn-(now-b.asked))
	}

	c := b.counter
	c.lastDraw = now
	c.noteDemand(t, now)
	if b.left() <= 0 {
		b.close()
	}
	if b.runningOut(now) {
		c.fetch(ctx, t, now)
	}
}

// endDraw settles a drawn hold with its block, and takes the lock to do so. If it
// is too late for that, it makes the hold an ordinary one and returns false.
//
// It returns a task if the store's numbers mislead others until that is done, and
// then the caller should wait: a create has failed and no listed block stands for its
// amount any more, or a report is more than the block had. excess is how much more.
func (s *shard) endDraw(h *quota.Hold) (settled bool, urgent *task, excess charge) {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.blocks[h.Block]
	b.draws--
	settled = true
	switch ticket := &b.hold.Ticket; {
	case ticket.Leased:
		b.drawn.Running -= h.Amount
		b.drawn.Created += h.Used
		b.drawn.Failed += h.Amount - h.Used
		if b.created += h.Used; b.closed {
			if b.tellStore(); h.Used < h.Amount {
				urgent = b.returning
			}
		}
	case !ticket.Charged || h.Used == h.Amount:
	case b.closed || s.limiter.now() >= b.ends: // The block's window may be over.
		h.Block, h.Ticket = 0, store.Ticket{Charged: true, Epoch: ticket.Epoch, At: ticket.At}
		settled = false
	default:
		if b.drawn.Total = min(b.drawn.Total+h.Used-h.Amount, store.MaxAmount); b.left() <= 0 {
			b.close()
		}
		if b.left() < 0 && !h.Rule.Shadow {
			urgent, excess = b.returning, b.counter.charge(-b.left())
		}
	}
	b.forgetIfDone()
	return settled, urgent, excess
}

// renewDraw keeps a slow create's part of a closed block reserved. An open block
// has most of its lease left. It takes the lock.
func (s *shard) renewDraw(h *quota.Hold) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.blocks[h.Block]; b.closed && b.hold.Ticket.Leased {
		b.tellStore()
	}
}

// close ends the drawing, and gives back the rest.
func (b *block) close() {
	if b.closed {
		return
	}
	b.closed = true
	b.timer.Stop()
	b.counter.open = slices.DeleteFunc(b.counter.open, func(other *block) bool { return other == b })
	b.tellStore()
	b.forgetIfDone()
}

func (b *block) forgetIfDone() {
	if c := b.counter; b.closed && b.draws == 0 && c.shard.blocks[b.number] == b {
		delete(c.shard.blocks, b.number)
		c.liveBlocks--
	}
}

// tellStore sends the block's numbers in the background, one call at a time.
func (b *block) tellStore() {
	if b.outdated = true; b.returning != nil {
		return
	}
	s := b.counter.shard
	b.returning = b.counter.inBackground(func() (report func()) {
		var unseen quota.Drawn // by a store that has lost the block, or did not answer
		s.mu.Lock()
		for b.outdated {
			drawn := b.drawn
			b.outdated, b.drawn.Created, b.drawn.Failed = false, 0, 0
			s.mu.Unlock()
			if !s.limiter.quota.ReturnBlock(b.ctx, &b.hold, drawn) {
				unseen.Created, unseen.Failed = unseen.Created+drawn.Created, unseen.Failed+drawn.Failed
			}
			s.mu.Lock()
		}
		b.returning = nil
		s.mu.Unlock()
		return func() { s.limiter.quota.CheckBlock(b.ctx, &b.hold, unseen) }
	})
}
