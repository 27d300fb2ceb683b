package quota

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/prefetch"
	"github.com/rediscaps/rediscaps/internal/store"
)

// admitWithBlocks draws from a block on each counter that has one, and asks the store for the rest.
func (e *Engine) admitWithBlocks(ctx context.Context, req *Request, parts []store.Part) error {
	if !req.Draw || len(parts) == 0 || ctx.Err() != nil {
		return e.askBesideBlocks(ctx, req, parts)
	}
	lacking, err := e.blocks.Draw(ctx, parts, req.Wait == 0)
	if len(lacking) > 0 && e.blocks.Await(ctx, lacking) {
		lacking, err = e.blocks.Draw(ctx, parts, req.Wait == 0)
	}
	if err != nil || len(lacking) == 0 {
		return err
	}

	// Ask first and draw second, since a draw can't be undone once its block has ended.
	if err := e.askBesideBlocks(ctx, req, lacking); err != nil {
		return err
	}
	rest := slices.DeleteFunc(slices.Clone(parts), func(p store.Part) bool { return indexOf(lacking, p.Rule) >= 0 })
	if ended, _ := e.blocks.Draw(ctx, rest, false); len(ended) > 0 {
		if err := e.askBesideBlocks(ctx, req, rest); err != nil {
			e.rollBack(ctx, req, lacking)
			return err
		}
	}
	for _, p := range slices.Concat(lacking, rest) {
		parts[indexOf(parts, p.Rule)] = p
	}
	return nil
}

func indexOf(parts []store.Part, rule *store.Rule) int {
	return slices.IndexFunc(parts, func(p store.Part) bool { return p.Rule == rule })
}

// askBesideBlocks gets the parts from the store, and tells the pool how that went.
func (e *Engine) askBesideBlocks(ctx context.Context, req *Request, parts []store.Part) error {
	asked, err := e.blocks.Now(), e.ask(ctx, req, parts)
	// What this process holds or has yet to settle may be all that is in the way.
	for range parts {
		refusal := store.AsRefusal(err)
		if refusal == nil || refusal.RetryAfter == 0 || !e.blocks.GiveBack(ctx, refusal, asked) {
			break
		}
		asked, err = e.blocks.Now(), e.ask(ctx, req, parts)
	}
	if err = e.outwaitBlocks(ctx, req, parts, err); err == nil && e.blocks.DrainBypassed(parts, asked) {
		e.rollBack(ctx, req, parts)
		err = e.outwaitBlocks(ctx, req, parts, e.ask(ctx, req, parts))
	}
	if err == nil {
		e.blocks.NoteGrant(ctx, parts, req.Draw)
	} else if refusal := store.AsRefusal(err); refusal != nil && req.Draw && req.Wait == 0 {
		e.blocks.Remember(refusal, asked)
	}
	return err
}

// outwaitBlocks takes the result of an ask. It asks again for as long as only blocks or
// interrupted creates are in the way.
func (e *Engine) outwaitBlocks(ctx context.Context, req *Request, parts []store.Part, err error) error {
	var poll flight.Poller
	waits := make(map[*store.Rule]blockWait)
	for refusal := store.AsRefusal(err); refusal != nil && refusal.BlockedFor > 0; refusal = store.AsRefusal(err) {
		wait := waits[refusal.Rule]
		if !wait.goesOn(refusal) {
			break
		}
		waits[refusal.Rule] = wait
		if err := req.waiter.bound(ctx, refusal, poll.Wait); err != nil {
			return err
		}
		if err = e.ask(ctx, req, parts); req.waiter != nil && ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return interrupted(ctx, refusal)
		}
	}
	return err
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
func (w *blockWait) goesOn(r *store.Refusal) bool {
	if due := r.State.Now + r.BlockedFor; due > w.due && w.rounds < maxBlockWaits {
		*w = blockWait{rounds: w.rounds + 1, due: due, overdue: time.Now().Add(r.BlockedFor)}
	}
	return time.Now().Before(w.overdue)
}

// settleLater has the store told in the background, if all that it lacks is caps' whole
// commits. It reports whether that was so.
func (e *Engine) settleLater(ctx context.Context, start time.Duration, op Op, parts []store.Part) bool {
	var counters []store.Counter
	for i := range parts {
		if p := &parts[i]; isUnsettled(p) {
			if !p.Rule.Kind.Blocks || !p.Rule.Kind.Leased || p.Used != p.Amount {
				return false
			}
			counters = append(counters, p.Counter)
		}
	}
	ctx, own := context.WithoutCancel(ctx), slices.Clone(parts) // The caller may use its memory again.
	e.blocks.InBackground(counters, func() (report func()) {
		doubted, outage := e.tellStore(ctx, start, own, nil)
		return func() { _ = e.conclude(ctx, start, op, &own[0], doubted, outage) }
	})
	return true
}

// supplier is the engine as a [prefetch.Supplier].
type supplier struct{ *Engine }

func (s supplier) TakeBlock(ctx context.Context, wanted store.Part, longest time.Duration) (_ store.Part, life time.Duration, report func()) {
	// Missed writes come first, and are left to others to send: a send can run the
	// observer, which may call the limiter and so wait for this block.
	if s.outbox.hasEndings(wanted.Counter) || s.outbox.stale.Has(wanted.Key()) {
		return store.Part{}, 0, func() {}
	}
	start, step := s.Now(), store.Step{Parts: []store.Part{wanted}, Abandon: s.abandon}
	life, err := s.Store.(store.BlockStore).TakeBlock(ctx, step, longest) //nolint:forcetypeassert // New has checked
	block := step.Parts[0]
	if err != nil || block.Amount == 0 { // The requests that then ask the store find out why.
		return store.Part{}, 0, func() {}
	}
	if s.recountAhead(ctx, &block); !block.Ticket.Held() {
		block.Usage = store.Usage{Max: store.Unlimited}
	}
	after := block.Usage.Used + block.Usage.Reserved
	return block, life, func() {
		s.Emit(ctx, Event{
			Op: OpPrefetch, Start: start, Counter: block.Counter, Usage: block.Usage, Amount: block.Amount,
			Rise: Rise{Known: true, From: after - block.Amount, To: after},
		})
	}
}

func (s supplier) ReturnBlock(ctx context.Context, block store.Part, drawn prefetch.Drawn) (seen bool) {
	block.Action, block.Used, block.Extra = store.Return, drawn.Total, &store.Extra{Running: drawn.Running, Failed: drawn.Failed}
	parts := []store.Part{block}
	if s.send(ctx, store.Step{Parts: parts}) != nil {
		s.outbox.retry(parts[0])
		return false
	}
	return !parts[0].Lost
}

func (s supplier) CheckBlock(ctx context.Context, block store.Part, unseen prefetch.Drawn) {
	block.Amount, block.Used = unseen.Created, unseen.Created
	if start := s.Now(); unseen.Created+unseen.Failed > 0 && len(s.doubt(ctx, nil, &block)) > 0 {
		_ = s.check(ctx, start, &block)
	}
}
