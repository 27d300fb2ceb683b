package prefetch

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

const (
	// A block is asked for this many times the demand seen in a block's life, so
	// blocks grow with it, and in steady use end by time.
	headroom = 3

	// After the first, a block is asked for at least this many requests, since light
	// demand is uneven.
	leastRequests = 16

	// A block is worth asking for only if this many requests would fit. The store
	// gives an eighth of the room, and a block should serve more than one.
	leastRoom = 16
)

// counter is what this process knows of one. Its methods need the shard's lock.
type counter struct {
	shard *shard

	// demand is the amount granted since spanBegan, and lastDemand that in the
	// span before. A span is a block's life.
	demand, lastDemand int64
	spanBegan          time.Duration

	open       []*block // oldest first
	liveBlocks int      // the open ones, and those with draws running
	fetching   *task    // that is getting the next one, if any
	lastAmount int64    // of the last one, or 0 unless it came in time to be of use
	lastDraw   time.Duration
	paused     time.Duration // no block is asked for before this
	drained    time.Duration // a block asked for before this goes straight back

	// room is what a window had left besides its blocks when the last one came, less
	// what this process has charged since. charged sums those charges, and told sums
	// the ones that the store has answered.
	room, charged, told int64

	tasks   []*task
	changed time.Duration // when this process last settled or freed something

	refusal                *quota.Refusal
	refusedAt, refusalEnds time.Duration
}

// idle reports whether the counter can be forgotten. A change is kept for as long
// as a refusal from before it could be remembered.
func (c *counter) idle(now time.Duration) bool {
	life := c.shard.limiter.life
	return c.liveBlocks == 0 && len(c.tasks) == 0 && c.told == c.charged &&
		now >= c.refusalEnds && now-c.spanBegan >= 2*life && now-c.changed >= life
}

// noteDemand returns the demand before this amount.
func (c *counter) noteDemand(t *quota.Target, now time.Duration) int64 {
	if age, life := now-c.spanBegan, c.shard.limiter.life; age >= life {
		if c.lastDemand = c.demand; age >= 2*life {
			c.lastDemand = 0
		}
		c.demand, c.spanBegan = 0, now
	}
	before := max(c.demand, c.lastDemand)
	c.demand = min(c.demand+t.Need(), store.MaxAmount)
	return before
}

// blockFor returns a block that can serve t, or nil. c may be nil.
func (c *counter) blockFor(t *quota.Target, now time.Duration) *block {
	for c != nil && len(c.open) > 0 {
		b := c.open[0]
		// A block was given under its rule's limit, so new limits end it.
		usable := now < b.ends && b.hold.Rule == t.Rule
		if usable && t.Need() <= b.left() {
			return b
		}
		if usable && (len(c.open) == 1 || t.Need() > c.open[1].left()) {
			break // Smaller requests can still use it.
		}
		b.close()
	}
	return nil
}

// noteGrant asks for a block if a counter has had to ask the store again.
func (l *Limiter) noteGrant(ctx context.Context, h *quota.Hold) {
	inStore := h.Ticket.Held() || h.Rule.Kind.Counted && h.Usage.Max == store.Unlimited
	if !h.Rule.Kind.Blocks || !inStore {
		return
	}
	s := l.shardOf(h.Target)
	s.mu.Lock()
	defer s.mu.Unlock()
	c, now := s.counter(h.Target), l.now()
	if c.noteDemand(h.Target, now) > 0 && (h.Rule.Shadow || h.Usage.Available()/leastRoom >= h.Need()) {
		c.fetch(ctx, h.Target, now)
	}
}

// awaitBlocks fetches a block for each target and waits for them, if they all had
// a large enough one lately. That costs the store no more than to ask for the
// request's amounts would, and serves the requests that follow too.
func (l *Limiter) awaitBlocks(ctx context.Context, targets []quota.Target) bool {
	var few [4]*task
	tasks := few[:0]
	for i := range targets {
		t, s := &targets[i], l.shardOf(&targets[i])
		s.mu.Lock()
		c, now := s.counters[t.Key], l.now()
		dependable := c != nil && c.lastAmount >= max(t.Need(), 1) && now >= c.paused
		if dependable {
			if c.fetch(ctx, t, now); c.fetching != nil {
				tasks = append(tasks, c.fetching)
			}
		}
		s.mu.Unlock()
		if !dependable {
			return false
		}
	}
	return awaitStore(ctx, tasks) == nil
}

// fetch asks for the next block in the background, unless one is there or on its way.
func (c *counter) fetch(ctx context.Context, t *quota.Target, now time.Duration) {
	if c.fetching != nil || len(c.open) > 1 || now < c.paused {
		return
	}
	if len(c.open) == 1 && !c.open[0].runningOut(now) && t.Need() <= c.open[0].left() {
		return
	}
	wanted := *t
	if wanted.Amount = headroom * max(c.demand, c.lastDemand); c.lastAmount > 0 {
		wanted.Amount = max(wanted.Amount, leastRequests*t.Need())
	}
	wanted.Amount = min(wanted.Amount, store.MaxAmount)
	l, told := c.shard.limiter, c.told
	ctx = context.WithoutCancel(ctx)
	c.fetching = c.inBackground(func() (report func()) {
		start := l.quota.Now()
		hold, life := l.quota.TakeBlock(ctx, l.store, &wanted, l.life)
		if !c.receive(ctx, &wanted, hold, now, life, told) && hold.Amount > 0 {
			l.quota.ReturnBlock(ctx, &hold, quota.Drawn{})
		}
		return func() { l.quota.ReportBlock(ctx, start, &hold) }
	})
}

// receive opens a block, if it is still of use. asked and told are from when it was
// asked for. It takes the lock.
func (c *counter) receive(ctx context.Context, t *quota.Target, hold quota.Hold, asked, life time.Duration, told int64) bool {
	s := c.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.limiter.now()
	c.fetching = nil
	if hold.Amount > 0 && canOverspend(t) {
		// The store may have given the block before it heard of the latest charges.
		if c.room = hold.Usage.Available() - (c.charged - told); c.room < 0 {
			c.drain()
		}
	}
	if hold.Amount == 0 || asked <= c.drained || now >= asked+life {
		c.lastAmount, c.paused = 0, max(c.paused, now+s.limiter.longestLife(t.Rule)/10)
		return false
	}
	c.lastAmount = hold.Amount
	s.lastBlock += blockNumberStep
	b := &block{number: s.lastBlock, counter: c, ctx: ctx, hold: hold, asked: asked, ends: asked + life}
	// The next block should be here before this one ends.
	b.renewAt = b.ends - min(life/2, max(life/5, 2*(now-asked)))
	b.timer = time.AfterFunc(b.ends-now, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		b.close()
	})
	s.blocks[b.number], c.open = b, append(c.open, b)
	c.liveBlocks++
	return true
}

// longestLife is the longest that a block lasts under the rule.
func (l *Limiter) longestLife(rule *quota.Rule) time.Duration {
	if rule.Kind.Buckets {
		return min(l.life, rule.BucketEnd(0))
	}
	return l.life
}

// noteChange forgets a refusal that may no longer hold.
func (c *counter) noteChange() {
	c.changed, c.refusal, c.refusalEnds = c.shard.limiter.now(), nil, 0
}

// drain ends the counter's blocks, also one that is on its way.
func (c *counter) drain() {
	c.drained = c.shard.limiter.now()
	for len(c.open) > 0 {
		c.open[0].close()
	}
}
