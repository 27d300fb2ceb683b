package prefetch

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/quota"
)

// canOverspend reports whether a report can use up room that the counter's blocks stand for.
func canOverspend(t *quota.Target) bool {
	return t.Rule.Kind.Blocks && t.Rule.Kind.Metered && !t.Rule.Shadow
}

// charge is an amount that no block covers, on its way to the store.
type charge struct {
	counter *counter
	amount  int64
}

// charge takes an amount from the room. Once that is used up it ends the blocks, so
// that this process admits no more from them.
func (c *counter) charge(amount int64) charge {
	c.charged += amount
	if c.room = max(-1, c.room-amount); c.room < 0 && len(c.open) > 0 {
		c.drain()
	}
	return charge{c, amount}
}

// markTold says that the store has answered the charges. It takes the locks.
func markTold(charges []charge) {
	for _, sent := range charges {
		sent.counter.shard.mu.Lock()
		sent.counter.told += sent.amount
		sent.counter.shard.mu.Unlock()
	}
}

// awaitCharges waits for the tasks that carry the charges, also if ctx is cancelled:
// until then the store would admit the next request.
func awaitCharges(ctx context.Context, tasks []*task, charges []charge) {
	_ = flight.Finish(ctx, nil, func(ctx context.Context) error {
		defer markTold(charges)
		return awaitStore(ctx, tasks)
	})
}

// chargeReports charges what was reported beyond the holds' amounts.
func (l *Limiter) chargeReports(holds []quota.Hold) (charges []charge) {
	for i := range holds {
		if h := &holds[i]; h.Used > h.Amount && canOverspend(h.Target) {
			s := l.shardOf(h.Target)
			s.mu.Lock()
			charges = append(charges, s.counter(h.Target).charge(h.Used-h.Amount))
			s.mu.Unlock()
		}
	}
	return charges
}

// chargeGrants charges what the store has granted, which leaves less for reports.
func (l *Limiter) chargeGrants(holds []quota.Hold) {
	for i := range holds {
		if h := &holds[i]; canOverspend(h.Target) {
			s := l.shardOf(h.Target)
			s.mu.Lock()
			if c := s.counters[h.Key]; c != nil {
				c.charge(h.Amount)
				c.told, c.room = c.told+h.Amount, min(c.room, h.Usage.Available())
			}
			s.mu.Unlock()
		}
	}
}
