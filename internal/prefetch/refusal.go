package prefetch

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

// remember keeps a refusal, so that a flood of requests costs the store nothing.
// One that rests on work in flight can pass at any moment, and is not kept.
func (l *Limiter) remember(refusal *quota.Refusal, asked time.Duration) {
	if refusal.InFlight || refusal.BlockedFor > 0 || refusal.Target.Rule.Kind.Slots {
		return
	}
	s := l.shardOf(refusal.Target)
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.counter(refusal.Target)
	// Keep one that answers more requests, and drop one that is outdated already.
	if c.changed >= asked || asked < c.refusalEnds && c.refusalAnswers(refusal.Target) {
		return
	}
	c.refusal, c.refusedAt, c.refusalEnds = refusal, asked, asked+l.life
	if refusal.RetryAfter > 0 {
		c.refusalEnds = min(c.refusalEnds, asked+refusal.RetryAfter)
	}
}

// refusalAnswers reports whether the counter's refusal holds for t too.
func (c *counter) refusalAnswers(t *quota.Target) bool {
	return t.Rule == c.refusal.Target.Rule && t.Need() >= c.refusal.Target.Need()
}

// rememberedRefusal returns the counter's refusal as it applies to t now, or nil.
func (c *counter) rememberedRefusal(t *quota.Target, now time.Duration) *quota.Refusal {
	if !c.refusalAnswers(t) {
		return nil
	}
	refusal, age := *c.refusal, now-c.refusedAt
	refusal.Target, refusal.ResetsIn, refusal.RetryAfter = t, max(0, refusal.ResetsIn-age), max(0, refusal.RetryAfter-age)
	if t.Need() > refusal.Max {
		refusal.RetryAfter = 0
	}
	return &refusal
}

// Freed forgets the counter's refusal, after this process has made room on it.
func (l *Limiter) Freed(t *quota.Target) {
	s := l.shardOf(t)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counter(t).noteChange() // This also outdates a refusal that is on its way.
}
