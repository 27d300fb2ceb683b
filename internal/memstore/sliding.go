package memstore

import (
	"cmp"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// sliding caps what any span of one window admits, as lua/sliding.lua does.
type sliding struct {
	noKind
	buckets []bucket // oldest first, and none empty
	epoch   int64    // 0 until the first charge, and after a reset
}

type bucket struct {
	leaves time.Duration // a window after its end
	amount int64
}

// leavesAt returns when a charge made at the given time stops counting.
func leavesAt(rule *store.Rule, at time.Duration) time.Duration {
	return rule.BucketEnd(at) + rule.Window
}

func (s *sliding) advance(st step, c *counter, _ *store.Rule) {
	for len(s.buckets) > 0 && s.buckets[0].leaves <= st.now {
		c.spend(-s.buckets[0].amount)
		s.buckets = s.buckets[1:]
	}
}

func (s *sliding) reset(c *counter) { *s, c.bound, c.settled = sliding{}, 0, 0 }

func (s *sliding) resetsIn(st step, _ *store.Rule) time.Duration {
	if len(s.buckets) == 0 {
		return 0
	}
	return s.buckets[0].leaves - st.now
}

func (s *sliding) describe(st step, c *counter, _ *store.Rule, amount int64, state *store.State) {
	if state.Max == store.Unlimited {
		return
	}
	state.RetryIn = 0
	excess := c.bound + max(amount, 1) - state.Max
	for i := 0; excess > 0 && i < len(s.buckets); i++ {
		if excess -= s.buckets[i].amount; excess <= 0 {
			state.RetryIn = s.buckets[i].leaves - st.now
		}
	}
}

func (s *sliding) charge(st step, c *counter, id store.Counter, amount, _ int64) store.Ticket {
	if s.epoch == 0 {
		s.epoch = st.newEpoch()
	}
	leaves, added := leavesAt(id.Rule, st.now), c.raise(amount)
	c.settled += added
	if i, found := slices.BinarySearchFunc(s.buckets, leaves, func(b bucket, leaves time.Duration) int { return cmp.Compare(b.leaves, leaves) }); found {
		s.buckets[i].amount += added
	} else if added > 0 {
		s.buckets = slices.Insert(s.buckets, i, bucket{leaves: leaves, amount: added})
	}
	st.keep(id, c, leaves-st.now)
	return store.Ticket{Charged: true, Epoch: s.epoch, At: st.now}
}

func (s *sliding) chargePast(st step, c *counter, id store.Counter, amount int64, age time.Duration) store.Ticket {
	then := st
	if then.now -= max(0, age); leavesAt(id.Rule, then.now) <= st.now {
		return store.Ticket{}
	}
	return s.charge(then, c, id, amount, store.Now)
}

func (s *sliding) refund(_ step, c *counter, rule *store.Rule, amount int64, ticket store.Ticket) {
	i := slices.IndexFunc(s.buckets, func(b bucket) bool { return b.leaves == leavesAt(rule, ticket.At) })
	if i < 0 || ticket.Epoch != s.epoch {
		return
	}
	amount = min(amount, s.buckets[i].amount)
	c.spend(-amount)
	if s.buckets[i].amount -= amount; s.buckets[i].amount == 0 {
		s.buckets = slices.Delete(s.buckets, i, i+1)
	}
}
