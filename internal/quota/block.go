package quota

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// TakeBlock takes up to t's amount, for package prefetch to hand out within the
// time that it returns. The hold's Amount is 0 if the counter gives no block now.
func (a *Admitter) TakeBlock(ctx context.Context, from store.BlockStore, t *Target, longest time.Duration) (Hold, time.Duration, error) {
	start, claim := a.cfg.Now(), t.claim()
	if err := a.outbox.flush(ctx, []Target{*t}); err != nil {
		return Hold{}, 0, err
	}
	block, err := from.TakeBlock(ctx, &claim, longest, a.abandon)
	if err != nil {
		return Hold{}, 0, err
	}
	h := a.hold(ctx, t, &claim, time.Time{})
	if h.Amount = block.Amount; h.Amount > 0 {
		after := h.Usage.Used + h.Usage.Reserved
		a.cfg.emit(ctx, Event{
			Op: OpPrefetch, Start: start, Target: t, Usage: h.Usage, Amount: h.Amount,
			Rise: Rise{Known: true, From: after - h.Amount, To: after},
		})
	}
	return h, block.Life, nil
}

// Drawn is what has become of a block.
type Drawn struct {
	Total   int64
	Running int64 // of Total

	// What has ended on a cap since the block was last returned.
	Created, Failed int64
}

// ReturnBlock gives back what was not drawn from a block, and settles what has
// ended. For a cap it also renews the rest, and must be called again until
// nothing is running. The observer is told of an overrun.
func (s *Settler) ReturnBlock(ctx context.Context, block Hold, drawn Drawn) {
	start := s.cfg.Now()
	endings := []store.Ending{{
		Counter: block.counter(), Ticket: block.Ticket, Action: store.Return,
		Amount: block.Amount, Used: drawn.Total, Running: drawn.Running, Failed: drawn.Failed,
	}}
	receipts, err := s.cfg.Store.Settle(ctx, endings)
	if err != nil {
		s.outbox.retry(block.Target, endings[0])
	}
	if block.Used = drawn.Created; block.Ticket.Leased && drawn.Created+drawn.Failed > 0 && (err != nil || len(receipts) > 0) {
		_ = s.checkAll(ctx, start, s.doubt(ctx, nil, &block, err == nil))
	}
}
