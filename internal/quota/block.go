package quota

import (
	"cmp"
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// TakeBlock takes up to t's amount, for package prefetch to hand out within the
// time that it returns. The hold's Amount is 0 if the counter gives no block now,
// or the store fails: the requests that then ask it find out why.
func (a *Admitter) TakeBlock(ctx context.Context, from store.BlockStore, t *Target, longest time.Duration) (Hold, time.Duration) {
	// Missed writes come first, and are left to others to send: a send can run the
	// observer, which may call the limiter and so wait for this block.
	if a.outbox.has(t) {
		return Hold{}, 0
	}
	claim := t.claim()
	block, err := from.TakeBlock(ctx, &claim, longest, a.abandon)
	if err != nil {
		return Hold{}, 0
	}
	h := a.hold(ctx, t, &claim, time.Time{})
	h.Amount = block.Amount
	return h, block.Life
}

// ByCallbacks reports whether the hold was granted while the store was down, and
// so with no regard to blocks.
func (h *Hold) ByCallbacks() bool { return h.local != nil }

// ReportBlock tells the observer what TakeBlock has taken, if anything.
func (cfg *Config) ReportBlock(ctx context.Context, start time.Time, block *Hold) {
	if after := block.Usage.Used + block.Usage.Reserved; block.Amount > 0 {
		cfg.emit(ctx, Event{
			Op: OpPrefetch, Start: start, Target: block.Target, Usage: block.Usage, Amount: block.Amount,
			Rise: Rise{Known: true, From: after - block.Amount, To: after},
		})
	}
}

// maxBlockWaits is how many rounds of blocks a request outwaits on one counter. New
// ones are paused for it, but a slow recount can outlast the pause.
const maxBlockWaits = 4

// blockWait is a request's wait for the blocks on one counter.
type blockWait struct {
	rounds  int
	due     time.Duration // on the counter's clock
	overdue time.Time     // on ours too, since a test's may stand still
}

// goesOn reports whether the blocks behind a refusal are still worth waiting for.
func (w *blockWait) goesOn(r *Refusal) bool {
	if due := r.now + r.BlockedFor; due > w.due && w.rounds < maxBlockWaits {
		*w = blockWait{rounds: w.rounds + 1, due: due, overdue: time.Now().Add(r.BlockedFor)}
	}
	return time.Now().Before(w.overdue)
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
// nothing is running. It returns false if the store had lost the block or did
// not answer, and then CheckBlock must follow.
func (s *Settler) ReturnBlock(ctx context.Context, block *Hold, drawn Drawn) (seen bool) {
	endings := []store.Ending{{
		Counter: block.counter(), Ticket: block.Ticket, Action: store.Return,
		Amount: block.Amount, Used: drawn.Total, Running: drawn.Running, Failed: drawn.Failed,
	}}
	receipts, err := s.cfg.Store.Settle(ctx, endings)
	if err != nil {
		s.outbox.retry(block.Target, endings[0])
	}
	return err == nil && len(receipts) == 0
}

// CheckBlock deals with the creates from a block whose end the store did not see.
// The observer is told of an overrun.
func (s *Settler) CheckBlock(ctx context.Context, block *Hold, unseen Drawn) {
	if unseen.Created+unseen.Failed == 0 {
		return
	}
	start, target := s.cfg.Now(), *block.Target
	target.Amount = unseen.Created
	ended := Hold{Target: &target, Ticket: block.Ticket, Used: unseen.Created}
	_ = s.checkAll(ctx, start, s.doubt(ctx, nil, &ended, true))
}

// EndInBackground is End for holds of which none is a budget's, and for a caller
// that has gone on. It returns once the store has answered, with the rest of the
// work, which can run the callbacks and the observer.
func (s *Settler) EndInBackground(ctx context.Context, op Op, holds []Hold) (report func()) {
	start := s.cfg.Now()
	own, global := splitGlobal(holds, (*Hold).global)
	doubted, outage := s.settle(ctx, start, own)
	more, err := s.settle(ctx, start, global)
	return func() {
		if s.checkAll(ctx, start, append(doubted, more...)) == nil {
			s.reportEnd(ctx, start, op, holds, cmp.Or(outage, err))
		}
	}
}
