package prefetch

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Remember keeps a refusal, so that a flood of requests costs the store nothing.
// One that rests on work in flight can pass at any moment, and is not kept.
func (l *Pool) Remember(refusal *store.Refusal, asked time.Duration) {
	if refusal.InFlight || refusal.BlockedFor > 0 || refusal.Rule.Kind.Slots {
		return
	}
	s := l.lock(refusal.Counter)
	defer s.mu.Unlock()
	c := s.counter(refusal.Counter)
	// Keep one that answers more requests, and drop one that is outdated already.
	if c.changed >= asked || asked < c.refusalEnds && c.refusalAnswers(&refusal.Part) {
		return
	}
	c.refusal, c.refusedAt, c.refusalEnds = refusal, asked, asked+l.life
	if refusal.RetryAfter > 0 {
		c.refusalEnds = min(c.refusalEnds, asked+refusal.RetryAfter)
	}
}

// refusalAnswers reports whether the counter's refusal holds for p too.
func (c *counter) refusalAnswers(p *store.Part) bool {
	if p.Need() != c.refusal.Need() && p.Need() <= c.refusal.Usage.Max && moreWaitsLonger(c.refusal) {
		return false // Its RetryAfter would be too short.
	}
	return p.Rule == c.refusal.Rule && p.Need() >= c.refusal.Need()
}

// moreWaitsLonger reports whether a larger amount may have to wait longer than the one refused. On a sliding
// limit, a wait of a whole window is for the newest bucket, and only a block can count in a later one.
func moreWaitsLonger(r *store.Refusal) bool {
	return r.Rule.Kind.Refills || r.Rule.Kind.Buckets && (r.RetryAfter < r.Rule.Window || r.State == nil || r.State.Blocked > 0)
}

// rememberedRefusal returns the counter's refusal as it applies to p now.
func (c *counter) rememberedRefusal(p *store.Part, now time.Duration) *store.Refusal {
	refusal, age := *c.refusal, now-c.refusedAt
	refusal.Amount, refusal.Usage.ResetsIn, refusal.RetryAfter = p.Amount, max(0, refusal.Usage.ResetsIn-age), max(0, refusal.RetryAfter-age)
	if p.Need() > refusal.Usage.Max {
		refusal.RetryAfter = 0
	}
	return &refusal
}

// Freed forgets the counter's refusal, after this process has made room on it.
func (l *Pool) Freed(c store.Counter) {
	s := l.lock(c)
	defer s.mu.Unlock()
	s.counter(c).noteChange() // This also outdates a refusal that is on its way.
}
