// Package prefetch decides in memory, and still never admits too many: a process
// takes a block of a busy counter from the store first, and hands it out later.
//
// It is a layer over package quota, with the same Admit, Renew and End. A request
// draws from a block on each of its counters that has one, and asks the store for
// the rest. Blocks are fetched in the background, sized by the demand seen, and
// given back when they end, less what was drawn.
//
// The store counts a whole block as taken, so whatever happens to this process,
// nobody else can use the same room. The price is that numbers and changes of
// limit are late by up to a block's life, and that a request near the limit may
// have to wait for other processes' blocks.
package prefetch

import (
	"context"
	"hash/maphash"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Limiter is the [Layer] that prefetches. It is safe for concurrent use. It keeps
// nothing of a counter that has been idle for a few times the life of a block.
type Limiter struct {
	quota *quota.Limiter
	store store.BlockStore
	life  time.Duration // the longest that a block lasts

	now  func() time.Duration // on the monotonic clock
	seed maphash.Seed

	// A tenant's counters share a shard. The last is for the global counters, and
	// is always locked second.
	shards [tenantShards + 1]shard
}

func newLimiter(limiter *quota.Limiter, from store.BlockStore, life time.Duration) *Limiter {
	began := time.Now()
	l := &Limiter{quota: limiter, store: from, life: life, seed: maphash.MakeSeed()}
	l.now = func() time.Duration { return time.Since(began) }
	for i := range l.shards {
		l.shards[i].limiter, l.shards[i].lastBlock = l, uint64(i)
	}
	return l
}

// Admit is [quota.Admitter.Admit], from memory as far as the request allows.
func (l *Limiter) Admit(ctx context.Context, req quota.Request, holds []quota.Hold) ([]quota.Hold, error) {
	if !req.Draw || len(req.Targets) == 0 || ctx.Err() != nil {
		return l.ask(ctx, req, holds)
	}
	drawn, lacking, err := l.draw(ctx, req, holds)
	if len(lacking) > 0 && l.awaitBlocks(ctx, lacking) {
		drawn, lacking, err = l.draw(ctx, req, holds)
	}
	if err != nil || len(lacking) == 0 {
		return drawn, err
	}

	// Ask first and draw second, since a draw can't be undone once its block has ended.
	rest := req
	rest.Remembered = false
	rest.Targets = slices.DeleteFunc(slices.Clone(req.Targets), func(t quota.Target) bool {
		return slices.ContainsFunc(lacking, func(asked quota.Target) bool { return asked.Rule == t.Rule })
	})
	first := req
	first.Targets = lacking
	asked, err := l.ask(ctx, first, holds)
	if err != nil || len(rest.Targets) == 0 {
		return asked, err
	}
	all, lacking, err := l.draw(ctx, rest, asked)
	if len(lacking) > 0 { // A block has ended meanwhile.
		all, err = l.ask(ctx, rest, asked)
	}
	if err != nil {
		l.quota.RollBack(ctx, asked[len(holds):])
		return nil, err
	}
	// Events go by the order of the holds, which must not depend on what had a block.
	position := func(h *quota.Hold) int {
		i := slices.IndexFunc(req.Targets, func(t quota.Target) bool { return t.Rule == h.Rule })
		if h.Rule.Global {
			i += len(req.Targets)
		}
		return i
	}
	slices.SortFunc(all[len(holds):], func(a, b quota.Hold) int { return position(&a) - position(&b) })
	return all, nil
}

// draw takes the amounts of all the targets from blocks, or else of none, and then
// returns those that lack a block. The error is a remembered refusal.
func (l *Limiter) draw(ctx context.Context, req quota.Request, holds []quota.Hold) (_ []quota.Hold, lacking []quota.Target, _ error) {
	var own, global *shard
	for i := range req.Targets {
		if t := &req.Targets[i]; t.Rule.Global {
			global = l.shardOf(t)
		} else if own == nil {
			own = l.shardOf(t)
		}
	}
	if own != nil {
		own.mu.Lock()
		defer own.mu.Unlock()
	}
	if global != nil {
		global.mu.Lock()
		defer global.mu.Unlock()
	}

	var few [4]*block
	blocks, now := few[:0], l.now() // after the locks, which may have taken long
	for i := range req.Targets {
		t, s := &req.Targets[i], own
		if t.Rule.Global {
			s = global
		}
		c := s.counters[t.Key]
		if c != nil && req.Remembered && now < c.refusalEnds {
			if refusal := c.rememberedRefusal(t, now); refusal != nil {
				return nil, nil, refusal
			}
		}
		if b := c.blockFor(t, now); b != nil {
			blocks = append(blocks, b)
		} else {
			lacking = append(lacking, *t)
		}
	}
	if len(lacking) > 0 {
		return nil, lacking, nil
	}
	for i, b := range blocks {
		holds = append(holds, quota.Hold{})
		b.draw(ctx, &req.Targets[i], now, &holds[len(holds)-1])
	}
	return holds, nil, nil
}

// ask gets the request's amounts from the store.
func (l *Limiter) ask(ctx context.Context, req quota.Request, holds []quota.Hold) ([]quota.Hold, error) {
	asked := l.now()
	granted, err := l.quota.AdmitNow(ctx, req, holds)
	// What this process holds or has yet to settle may be all that is in the way.
	for range req.Targets {
		refusal := quota.AsRefusal(err)
		if refusal == nil || refusal.RetryAfter == 0 || !l.giveBack(ctx, refusal, asked) {
			break
		}
		asked = l.now()
		granted, err = l.quota.AdmitNow(ctx, req, holds)
	}
	if refusal := quota.AsRefusal(err); refusal != nil && refusal.BlockedFor > 0 {
		granted, err = l.quota.Admit(ctx, req, holds)
	}
	if err == nil && l.drainBypassed(granted[len(holds):], asked) {
		l.quota.RollBack(ctx, granted[len(holds):])
		granted, err = l.quota.Admit(ctx, req, holds)
	}

	if refusal := quota.AsRefusal(err); refusal != nil && req.Remembered {
		l.remember(refusal, asked)
	}
	if err == nil {
		l.chargeGrants(granted[len(holds):])
	}
	for i := len(holds); err == nil && req.Draw && i < len(granted); i++ {
		l.noteGrant(ctx, &granted[i])
	}
	return granted, err
}

// Renew is [quota.Admitter.Renew] for drawn holds too.
func (l *Limiter) Renew(ctx context.Context, holds, later []quota.Hold) ([]quota.Hold, error) {
	for i := range holds {
		if h := &holds[i]; h.Block != 0 && h.Leased() {
			l.shardOfBlock(h.Block).renewDraw(h)
		}
	}
	return l.quota.Renew(ctx, holds, later)
}

// End is [quota.Settler.End] for holds from a request that was allowed to draw.
// It waits for the store only if the work gives something back, or reports more.
func (l *Limiter) End(ctx context.Context, op quota.Op, holds []quota.Hold) error {
	var start time.Time
	if op != "" {
		start = l.quota.Now()
	}
	var (
		urgent  []*task
		charges []charge
	)
	drawn := 0
	for i := range holds {
		if h := &holds[i]; h.Block != 0 {
			settled, t, excess := l.shardOfBlock(h.Block).endDraw(h)
			if settled {
				drawn++
			}
			if t != nil {
				urgent = append(urgent, t)
			}
			if excess.amount > 0 {
				charges = append(charges, excess)
			}
		}
	}
	if len(charges) > 0 {
		awaitCharges(ctx, urgent, charges)
	} else {
		_ = awaitStore(ctx, urgent) // They go on without the caller.
	}
	if drawn < len(holds) {
		return l.endRest(ctx, op, holds)
	}
	if op != "" && drawn > 0 {
		l.quota.ReportEnd(ctx, start, op, &holds[0], nil)
	}
	return nil
}

// endRest ends the holds that were not settled with a block.
func (l *Limiter) endRest(ctx context.Context, op quota.Op, holds []quota.Hold) error {
	rest := slices.Clone(holds)
	var leased, waits bool
	for i := range rest {
		h := &rest[i]
		if h.Block != 0 { // It stays for the observer, as a charge with nothing to correct.
			h.Block, h.Ticket, h.Used = 0, store.Ticket{Charged: true}, h.Amount
		}
		leased, waits = leased || h.Leased(), waits || !h.Rule.Kind.Blocks || h.Used != h.Amount
	}
	if waits || !leased {
		return l.EndNow(ctx, op, rest)
	}

	t := newTask()
	var counters []*counter
	for i := range rest {
		if h := &rest[i]; h.Leased() {
			s := l.shardOf(h.Target)
			s.mu.Lock()
			c := s.counter(h.Target)
			c.tasks, counters = append(c.tasks, t), append(counters, c)
			s.mu.Unlock()
		}
	}
	detached := context.WithoutCancel(ctx)
	go t.run(func() (report func()) { return l.quota.EndInBackground(detached, op, rest) }, counters...)
	return nil
}

// EndNow is [quota.Settler.End] for holds that were not drawn.
func (l *Limiter) EndNow(ctx context.Context, op quota.Op, holds []quota.Hold) error {
	defer markTold(l.chargeReports(holds))
	err := l.quota.End(ctx, op, holds)
	for i := range holds {
		if h := &holds[i]; h.Used < h.Amount && !h.Rule.Kind.Slots {
			l.Freed(h.Target)
		}
	}
	return err
}
