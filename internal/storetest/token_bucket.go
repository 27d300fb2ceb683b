package storetest

import (
	"math/big"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

func aBucketKeepsThePartsOfAToken(t *testing.T, r *rig) {
	c := r.counter(store.TokenBucket, 12) // a token in 2.5 ticks
	assert.Equal(t, window, r.grant(c, 12).Usage.ResetsIn)
	r.advance(3 * tick)
	r.grant(c, 1)
	assert.Equal(t, 2*tick, r.refuse(c, 1).RetryIn.Round(time.Minute))
	assert.Equal(t, 7*tick, r.refuse(c, 3).RetryIn.Round(time.Minute))
	r.advance(2*tick + time.Second)
	r.grant(c, 1)

	r.advance(window + tick)
	r.refuse(c, 13)
	r.grant(c, 12)
	assert.Equal(t, 5*tick/2, r.refuse(c, 1).RetryIn.Round(time.Minute), "a full bucket saves nothing up")
}

func aRefundNeverGivesABucketWhatTheRefillHas(t *testing.T, r *rig) {
	c := r.counter(store.TokenBucket, 30) // a token in a tick
	first, second := r.grant(c, 15), r.grant(c, 15)
	r.advance(20*tick + time.Minute)
	later := r.grant(c, 20)
	r.apply(first, store.Commit, 9)
	assert.Equal(t, [2]int64{24, 0}, r.taken(c))
	r.apply(second, store.Commit, 0)
	assert.Equal(t, [2]int64{20, 0}, r.taken(c), "only 4 more were still missing")

	r.advance(15 * tick)
	r.apply(later, store.Commit, 0)
	assert.Equal(t, [2]int64{0, 0}, r.taken(c))
	r.grant(c, 30)
	r.refuse(c, 1)
}

func aBusyBucketRefundsEachEstimate(t *testing.T, r *rig) {
	c := r.counter(store.TokenBucket, 3000) // 100 tokens in a tick
	r.grant(c, 1000)
	var open []store.Part
	for range 80 { // More lows than a store keeps.
		r.advance(tick / 50)
		open = append(open, r.grant(c, 10))
	}
	before := r.state(c).Settled
	for _, part := range open {
		r.apply(part, store.Commit, 1)
	}
	assert.InDelta(t, before-80*9, r.state(c).Settled, 1)
}

func aBucketPaysOffAReportButNotALoweredLimit(t *testing.T, r *rig) {
	c := r.counter(store.TokenBucket, 0, dynamic)
	r.recount(c, 30, 0)
	r.apply(r.grant(c, 1), store.Commit, 90)
	assert.Equal(t, 61*tick, r.refuse(c, 1).RetryIn.Round(time.Minute))

	r.recount(c, 3, 0)
	r.advance(90*tick + time.Minute)
	r.recount(c, 3, 0)
	r.grant(c, 3)
	assert.Equal(t, 10*tick, r.refuse(c, 1).RetryIn.Round(time.Minute))
}

func aShadowBucketRunsUpNoDebt(t *testing.T, r *rig) {
	c := r.counter(store.TokenBucket, 30, shadow)
	r.grant(c, 1000)
	assert.EqualValues(t, 31, r.grant(c, 1).Usage.Used)
	r.advance(10*tick + time.Minute)
	assert.EqualValues(t, 21, r.grant(c, 1).Usage.Used)
}

// aBucketAgreesWithExactArithmetic goes by the counter's own clock, which on a real
// server also moves by itself. The model counts in tokens over the window's milliseconds.
func aBucketAgreesWithExactArithmetic(t *testing.T, r *rig) {
	const decade = 3660 * 24 * time.Hour
	random := rand.New(rand.NewPCG(1, 2))
	for _, size := range []struct {
		max    int64
		window time.Duration
	}{{7, window}, {1e9 + 7, window + time.Millisecond}, {store.MaxAmount, window}, {store.MaxAmount, decade - time.Millisecond}, {99_991, decade}} {
		c := r.counter(store.TokenBucket, size.max, func(rule *store.Rule) { rule.Window, rule.Lease = size.window, 2*size.window })
		c.Tenant = big.NewInt(size.max).String() + size.window.String()
		length := size.window.Milliseconds()
		times := func(a, b int64) *big.Int { return new(big.Int).Mul(big.NewInt(a), big.NewInt(b)) }
		roundUp := func(n *big.Int, divisor int64) int64 {
			sum := new(big.Int).Add(n, big.NewInt(divisor-1))
			return sum.Div(sum, big.NewInt(divisor)).Int64()
		}
		var grants []store.Part
		missing, last := new(big.Int), int64(0)
		for range 30 {
			amount := 1 + random.Int64N(size.max)
			parts, granted := r.reserve(amount, true, c)
			now := parts[0].Ticket.At.Milliseconds()
			if !granted {
				now = parts[0].State.Now.Milliseconds()
			}
			if missing.Sub(missing, times(now-last, size.max)); missing.Sign() < 0 {
				missing.SetInt64(0)
			}
			last = now
			excess := new(big.Int).Sub(missing, times(size.max-amount, length))
			require.Equal(t, excess.Sign() <= 0, granted, "%d of %v", amount, size)
			if granted {
				missing.Add(missing, times(amount, length))
				require.Equal(t, roundUp(missing, length), parts[0].Usage.Used, size)
				grants = append(grants, parts[0])
			} else {
				require.Equal(t, roundUp(excess, size.max), (parts[0].State.RetryIn + time.Millisecond - 1).Milliseconds(), size)
			}
			r.advance(time.Duration(random.Int64N(length/3)) * time.Millisecond)
		}
		for i, first := range grants {
			admitted := new(big.Int)
			for _, p := range grants[i:] {
				admitted.Add(admitted, times(p.Amount, length))
				require.LessOrEqual(t, admitted.Cmp(times(size.max, length+(p.Ticket.At-first.Ticket.At).Milliseconds())), 0, "Max + Max*d/Window")
			}
		}
	}
}

// refundsLetNoSpanPassABucketsBound allows one token more: a refund keeps the part of the next token.
func refundsLetNoSpanPassABucketsBound(t *testing.T, r *rig) {
	const limit = 30 // a token in a tick
	c, random := r.counter(store.TokenBucket, limit), rand.New(rand.NewPCG(3, 4))
	type use struct{ at, amount int64 }
	var uses []use
	open := make(map[int]store.Part)
	for range 150 {
		if parts, granted := r.reserve(1+random.Int64N(limit), false, c); granted {
			open[len(uses)], uses = parts[0], append(uses, use{int64(r.Elapsed() / tick), parts[0].Amount})
		}
		if i := len(uses) - 1 - random.IntN(3); open[i].Amount > 0 {
			uses[i].amount = random.Int64N(1 + open[i].Amount/4)
			r.apply(open[i], store.Commit, uses[i].amount)
			delete(open, i)
		}
		if random.IntN(4) == 0 {
			r.advance(time.Duration(random.Int64N(limit)) * tick)
		}
	}
	for i, first := range uses {
		var sum int64
		for _, u := range uses[i:] {
			sum += u.amount
			require.LessOrEqual(t, sum, limit+u.at-first.at+1)
		}
	}
}
