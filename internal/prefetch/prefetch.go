// Package prefetch decides in memory, and still never admits too many: a process
// takes a block of a busy counter from the store first, and hands it out later.
//
// A [Pool] keeps the blocks. They are fetched in the background, sized by the demand
// seen, and given back when they end, less what was drawn. Package quota draws from
// the pool, asks the store for the rest, and tells the pool what the store has said.
//
// The store counts a whole block as taken, so whatever happens to this process,
// nobody else can use the same room. The price is that numbers and changes of
// limit are late by up to a block's life, and that a request near the limit may
// have to wait for other processes' blocks.
package prefetch

import (
	"context"
	"hash/maphash"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Supplier is the pool's way to the store.
type Supplier interface {
	// TakeBlock returns a block of up to the wanted amount, which is 0 if there is none now,
	// and how long it may be drawn from. report tells the observer, and is called later.
	TakeBlock(ctx context.Context, wanted store.Part, longest time.Duration) (block store.Part, life time.Duration, report func())

	// ReturnBlock gives back what was not drawn from a block, and settles what has ended. For
	// a cap it also renews the rest, and must be called again until nothing is running. It
	// returns false if the store had lost the block or did not answer.
	ReturnBlock(ctx context.Context, block store.Part, drawn Drawn) (seen bool)

	// CheckBlock deals with the creates from a block whose end the store did not see.
	CheckBlock(ctx context.Context, block store.Part, unseen Drawn)
}

// Drawn is what has become of a block.
type Drawn struct {
	Total   int64
	Running int64 // of Total

	// What has ended on a cap since the block was last returned.
	Created, Failed int64
}

// Pool is safe for concurrent use. It keeps nothing of a counter that has been idle
// for a few times the life of a block.
type Pool struct {
	supplier Supplier
	life     time.Duration // the longest that a block lasts

	// Now is the time on the monotonic clock.
	Now  func() time.Duration
	seed maphash.Seed

	// A tenant's counters share a shard. The last is for the global counters, and
	// is always locked second.
	shards [tenantShards + 1]shard
}

// New returns a pool whose blocks last for at most life.
func New(supplier Supplier, life time.Duration) *Pool {
	began := time.Now()
	l := &Pool{supplier: supplier, life: life, seed: maphash.MakeSeed(), Now: func() time.Duration { return time.Since(began) }}
	for i := range l.shards {
		l.shards[i].pool = l
	}
	return l
}

// Draw takes the amounts of all the parts from blocks, or else of none, and then returns
// copies of those that lack a block. With remembered, the error may be a remembered refusal.
func (l *Pool) Draw(ctx context.Context, parts []store.Part, remembered bool) (lacking []store.Part, _ error) {
	if len(parts) == 0 {
		return nil, nil
	}
	first := l.lock(parts[0].Counter)
	defer first.mu.Unlock()
	last := first
	if end := parts[len(parts)-1].Counter; end.Rule.Global != parts[0].Rule.Global {
		last = l.lock(end)
		defer last.mu.Unlock()
	}

	var few [4]*block
	blocks, now := few[:0], l.Now() // after the locks, which may have taken long
	for i := range parts {
		p, s := &parts[i], first
		if p.Rule.Global {
			s = last
		}
		c := s.find(p.Counter)
		if c != nil && remembered && now < c.refusalEnds && c.refusalAnswers(p) {
			return nil, c.rememberedRefusal(p, now)
		}
		if b := c.blockFor(p.Rule, p.Need(), now); b != nil {
			blocks = append(blocks, b)
		} else {
			lacking = append(lacking, *p)
		}
	}
	for i := 0; len(lacking) == 0 && i < len(parts); i++ {
		p, b := &parts[i], blocks[i]
		whole := &b.part.Ticket
		p.Source, p.Ticket = b, store.Ticket{Leased: whole.Leased, Kept: true, Charged: whole.Charged, Epoch: whole.Epoch, At: whole.At}
		p.Usage = b.draw(ctx, p.Amount, p.Need(), now)
	}
	return lacking, nil
}

// TakeQuickly implements [store.QuickSource].
func (l *Pool) TakeQuickly(ctx context.Context, id store.Counter, amount int64) (q store.Quick, _ store.Usage) {
	s := l.lock(id)
	defer s.mu.Unlock()
	c, now := s.find(id), l.Now()
	if c == nil || now < c.refusalEnds {
		return q, store.Usage{}
	}
	b := c.blockFor(id.Rule, amount, now)
	if b == nil || !b.part.Ticket.Leased {
		return q, store.Usage{}
	}
	return store.Quick{Source: b}, b.draw(ctx, amount, amount, now)
}

// IsDrawn reports whether the part came from a block.
func IsDrawn(p *store.Part) bool {
	_, drawn := p.Source.(*block)
	return drawn
}

// NoteGrant takes parts that the store has granted. With fetch, it asks for a block on
// each counter that has had to ask the store again.
func (l *Pool) NoteGrant(ctx context.Context, parts []store.Part, fetch bool) {
	for i := range parts {
		p := &parts[i]
		if inStore := p.Source == nil && p.Ticket.Held() || p.Rule.Kind.Counted && p.Usage.Max == store.Unlimited; p.Skipped || !p.Rule.Kind.Blocks || !inStore {
			continue
		}
		s := l.lock(p.Counter)
		if c := s.find(p.Counter); c != nil && canOverspend(p.Rule) { // It leaves less for reports.
			c.charge(p.Amount)
			c.told, c.room = c.told+p.Amount, min(c.room, p.Usage.Available())
		}
		if fetch {
			c, now := s.counter(p.Counter), l.Now()
			if c.noteDemand(p.Need(), now) > 0 && (p.Rule.Shadow || p.Usage.Available()/leastRoom >= p.Need()) {
				c.fetch(ctx, p.Counter, p.Need(), now)
			}
		}
		s.mu.Unlock()
	}
}

// Await fetches a block for each part and waits for them, if they all had a large
// enough one lately. That costs the store no more than to ask for the request's
// amounts would, and serves the requests that follow too.
func (l *Pool) Await(ctx context.Context, parts []store.Part) bool {
	var few [4]*task
	tasks := few[:0]
	for i := range parts {
		p, s := &parts[i], l.lock(parts[i].Counter)
		c, now := s.find(p.Counter), l.Now()
		dependable := c != nil && c.lastAmount >= max(p.Need(), 1) && now >= c.paused
		if dependable {
			if c.fetch(ctx, p.Counter, p.Need(), now); c.fetching != nil {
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
