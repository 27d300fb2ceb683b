package prefetch

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// canOverspend reports whether a report can use up room that the counter's blocks stand for.
func canOverspend(r *store.Rule) bool {
	return r.Kind.Blocks && r.Kind.Metered && !r.Shadow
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

// awaitCharge waits for the task that carries a charge, also if ctx is cancelled:
// until then the store would admit the next request.
func awaitCharge(ctx context.Context, carrier *task, sent charge) {
	_ = flight.Finish(ctx, nil, func(ctx context.Context) error {
		defer markTold([]charge{sent})
		return flight.Await(ctx, carrier.told)
	})
}

// ChargeReports takes parts that are about to be committed in the store, and charges what
// they have used beyond their amounts. Call told once the store has answered.
func (l *Pool) ChargeReports(parts []store.Part) (told func()) {
	var charges []charge
	for i := range parts {
		if p := &parts[i]; p.Action != store.None && p.Used > p.Amount && canOverspend(p.Rule) {
			s := l.lock(p.Counter)
			charges = append(charges, s.counter(p.Counter).charge(p.Used-p.Amount))
			s.mu.Unlock()
		}
	}
	return func() { markTold(charges) }
}
