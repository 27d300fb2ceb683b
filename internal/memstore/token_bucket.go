package memstore

import (
	"math/bits"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// tokenBucket refills evenly, as lua/token_bucket.lua does. The bound is the whole tokens that are missing.
type tokenBucket struct {
	noKind
	saved, current level // at the last change, and at this step
	lows           []low // oldest first
	epoch          int64
}

// level is a bucket at one time.
type level struct {
	at      time.Duration
	missing int64
	part    int64 // of the next token, over the window's length
	rate    int64 // tokens in a window
}

// low is a time at which the refill had lowered the bound. A refund of an earlier
// charge gives back no more than was missing then.
type low struct {
	at      time.Duration
	missing int64
}

const (
	mostLows      = 32
	longestRefill = 100 * 365 * 24 * time.Hour // A report can leave a debt that takes for ever.
)

// scale returns the quotient and remainder of (count*factor + extra) / divisor. The quotient stops at most.
func scale(count, factor, extra, divisor, most int64) (quotient, rest int64) {
	hi, lo := bits.Mul64(uint64(count), uint64(factor)) //nolint:gosec // none of the numbers is negative
	lo, carry := bits.Add64(lo, uint64(extra), 0)       //nolint:gosec // as above
	if hi += carry; hi < uint64(divisor) {              //nolint:gosec // as above
		if q, r := bits.Div64(hi, lo, uint64(divisor)); q < uint64(most) { //nolint:gosec // as above
			return int64(q), int64(r) //nolint:gosec // they are below most and divisor
		}
	}
	return most, 0
}

func (b *tokenBucket) advance(st step, c *counter, rule *store.Rule) {
	now := b.saved
	now.at, now.rate = st.now, max(now.rate, limit(rule, c.recountFor(st, rule)))
	if rule.Shadow { // It runs up no debt for requests that it would have refused.
		now.missing = min(now.missing, now.rate)
	}
	tokens := now.missing
	if now.rate != store.Unlimited {
		tokens, now.part = scale(int64(max(0, st.now-b.saved.at)), now.rate, now.part, int64(rule.Window), now.missing)
	}
	b.current = now
	b.setMissing(c, now.missing-tokens)
}

func (b *tokenBucket) setMissing(c *counter, missing int64) {
	if b.current.missing, c.bound, c.settled = missing, missing, missing; missing == 0 {
		b.current.part = 0
	}
}

func (b *tokenBucket) reset(c *counter) { *b, c.bound, c.settled = tokenBucket{}, 0, 0 }

func (b *tokenBucket) timeFor(rule *store.Rule, tokens int64) time.Duration {
	if tokens <= 0 || b.current.rate == store.Unlimited {
		return 0
	}
	window := int64(rule.Window)
	wait, rest := scale(tokens-1, window, window-b.current.part, b.current.rate, int64(longestRefill))
	return time.Duration(wait + min(rest, 1))
}

func (b *tokenBucket) resetsIn(_ step, rule *store.Rule) time.Duration {
	return b.timeFor(rule, b.current.missing)
}

func (b *tokenBucket) describe(_ step, c *counter, rule *store.Rule, amount int64, state *store.State) {
	if state.RetryIn = 0; max(amount, 1) <= state.Max {
		state.RetryIn = b.timeFor(rule, c.bound-(state.Max-max(amount, 1)))
	}
}

// noteLow adds the present bound to the lows, if the refill has lowered it.
func (b *tokenBucket) noteLow() {
	now := b.current
	if now.missing == b.saved.missing {
		return
	}
	b.lows = slices.DeleteFunc(b.lows, func(l low) bool { return l.missing >= now.missing })
	if len(b.lows) == mostLows { // Each pair becomes one, which can only make a refund smaller.
		for i := range mostLows / 2 {
			older, newer := b.lows[2*i], b.lows[2*i+1]
			b.lows[i] = low{newer.at, min(older.missing, newer.missing)}
		}
		b.lows = b.lows[:mostLows/2]
	}
	b.lows = append(b.lows, low{now.at, now.missing})
}

func (b *tokenBucket) charge(st step, c *counter, id store.Counter, amount, _ int64) store.Ticket {
	if c.bound == 0 {
		b.epoch, b.lows = st.newEpoch(), nil
	} else {
		b.noteLow()
	}
	c.spend(amount)
	last := c.recountFor(st, id.Rule)
	if b.current.rate = limit(id.Rule, last); id.Rule.Dynamic && last == nil && b.saved.rate != store.Unlimited {
		b.current.rate = b.saved.rate
	}
	if b.current.rate == 0 { // With no limit to go by, what is missing comes back in one window.
		b.current.rate = max(c.bound, 1)
	}
	b.setMissing(c, c.bound)
	b.saved = b.current
	st.keep(id, c, max(b.resetsIn(st, id.Rule), time.Second)) // A busy bucket is not made anew each time that it is full.
	return store.Ticket{Charged: true, Epoch: b.epoch, At: st.now}
}

func (b *tokenBucket) refund(_ step, c *counter, _ *store.Rule, amount int64, ticket store.Ticket) {
	b.noteLow()
	if amount = min(amount, c.bound); ticket.Epoch != b.epoch {
		amount = 0
	}
	since := len(b.lows)
	for ; since > 0 && b.lows[since-1].at > ticket.At; since-- {
		amount = min(amount, b.lows[since-1].missing)
	}
	for i := since; i < len(b.lows); i++ {
		b.lows[i].missing -= amount
	}
	b.setMissing(c, c.bound-amount)
	b.saved = b.current
}
