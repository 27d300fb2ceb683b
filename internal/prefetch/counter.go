package prefetch

import (
	"context"
	"time"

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
	draws      int      // that have not ended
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

	refusal                *store.Refusal
	refusedAt, refusalEnds time.Duration
}

// idle reports whether the counter can be forgotten. A change is kept for as long
// as a refusal from before it could be remembered.
func (c *counter) idle(now time.Duration) bool {
	life := c.shard.pool.life
	return len(c.open) == 0 && c.draws == 0 && len(c.tasks) == 0 && c.told == c.charged &&
		now >= c.refusalEnds && now-c.spanBegan >= 2*life && now-c.changed >= life
}

// noteDemand returns the demand before this amount.
func (c *counter) noteDemand(need int64, now time.Duration) int64 {
	if age, life := now-c.spanBegan, c.shard.pool.life; age >= life {
		if c.lastDemand = c.demand; age >= 2*life {
			c.lastDemand = 0
		}
		c.demand, c.spanBegan = 0, now
	}
	before := max(c.demand, c.lastDemand)
	c.demand = min(c.demand+need, store.MaxAmount)
	return before
}

// blockFor returns a block that has the room needed, or nil. c may be nil.
func (c *counter) blockFor(rule *store.Rule, need int64, now time.Duration) *block {
	for c != nil && len(c.open) > 0 {
		b := c.open[0]
		// A block was given under its rule's limit, so new limits end it.
		usable := now < b.ends && b.part.Rule == rule
		if usable && need <= b.left() {
			return b
		}
		if usable && (len(c.open) == 1 || need > c.open[1].left()) {
			break // Smaller requests can still use it.
		}
		b.close()
	}
	return nil
}

// fetch asks for the next block in the background, unless one is there or on its way.
func (c *counter) fetch(ctx context.Context, id store.Counter, need int64, now time.Duration) {
	if c.fetching != nil || len(c.open) > 1 || now < c.paused {
		return
	}
	if len(c.open) == 1 && !c.open[0].runningOut(now) && need <= c.open[0].left() {
		return
	}
	wanted := store.Part{Counter: id}
	if wanted.Amount = headroom * max(c.demand, c.lastDemand); c.lastAmount > 0 {
		wanted.Amount = max(wanted.Amount, leastRequests*need)
	}
	wanted.Amount = min(wanted.Amount, store.MaxAmount)
	l, told := c.shard.pool, c.told
	ctx = context.WithoutCancel(ctx)
	c.fetching = c.inBackground(func() (report func()) {
		part, life, report := l.supplier.TakeBlock(ctx, wanted, l.life)
		if !c.receive(ctx, wanted.Rule, part, now, life, told) && part.Amount > 0 {
			l.supplier.ReturnBlock(ctx, part, Drawn{})
		}
		return report
	})
}

// receive opens a block, if it is still of use. asked and told are from when it was
// asked for. It takes the lock.
func (c *counter) receive(ctx context.Context, rule *store.Rule, part store.Part, asked, life time.Duration, told int64) bool {
	s := c.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.pool.Now()
	c.fetching = nil
	if part.Amount > 0 && canOverspend(rule) {
		// The store may have given the block before it heard of the latest charges.
		if c.room = part.Usage.Available() - (c.charged - told); c.room < 0 {
			c.drain()
		}
	}
	if part.Amount == 0 || asked <= c.drained || now >= asked+life {
		c.lastAmount, c.paused = 0, max(c.paused, now+s.pool.longestLife(rule)/10)
		return false
	}
	c.lastAmount = part.Amount
	b := &block{counter: c, ctx: ctx, part: part, asked: asked, ends: asked + life}
	// The next block should be here before this one ends.
	b.renewAt = b.ends - min(life/2, max(life/5, 2*(now-asked)))
	b.timer = time.AfterFunc(b.ends-now, b.tick)
	c.open = append(c.open, b)
	return true
}

// longestLife is the longest that a block lasts under the rule.
func (l *Pool) longestLife(rule *store.Rule) time.Duration {
	if rule.Kind.Buckets {
		return min(l.life, rule.BucketEnd(0))
	}
	return l.life
}

// noteChange forgets a refusal that may no longer hold.
func (c *counter) noteChange() {
	c.changed, c.refusal, c.refusalEnds = c.shard.pool.Now(), nil, 0
}

// drain ends the counter's blocks, also one that is on its way.
func (c *counter) drain() {
	c.drained = c.shard.pool.Now()
	for len(c.open) > 0 {
		c.open[0].close()
	}
}
