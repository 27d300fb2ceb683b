package store_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

// walk takes random steps on one store. Two walks from one seed take the same
// steps, for as long as their stores give the same answers.
type walk struct {
	*rig
	random   *rand.Rand
	counters []store.Counter
	open     []store.Claim
	locks    map[string]store.Lock
}

const walkLimit = 20

func newWalk(r *rig, seed uint64) *walk {
	w := &walk{rig: r, random: rand.New(rand.NewPCG(seed, 0)), locks: make(map[string]store.Lock)}
	// Three counters at a time, so that steps meet often.
	options := []func(*store.Rule){func(*store.Rule) {}, dynamic, shadow}
	for i, option := range options {
		c := r.counter(kinds[(int(seed)+i*int(1+seed/5))%len(kinds)], walkLimit, option)
		w.counters = append(w.counters, c)
		// Redis keeps an idle window's key longer, and starts its clock with the key.
		r.recount(c, walkLimit, 0)
	}
	return w
}

// view is a state without what depends on a store's own clock and serials.
func view(s *store.State) string {
	if s == nil {
		return "no state"
	}
	v := *s
	counted, due := v.LastRecount != 0, v.Due <= v.Now && v.Reserved() > 0
	v.LastRecount, v.Serial, v.Now, v.Due, v.Found, v.Server = 0, 0, 0, 0, 0, 0
	v.Age, v.ResetsIn, v.RetryIn = v.Age.Round(tick), v.ResetsIn.Round(tick), v.RetryIn.Round(tick)
	if !counted {
		v.Max, v.RetryIn, v.Peak = 0, 0, 0
	}
	if v.Period.End == 0 {
		v.Period.Start = 0
	}
	return fmt.Sprintf("counted %t, due %t, %+v", counted, due, v)
}

// step takes one, and describes it and its answer.
func (w *walk) step() string {
	c, ctx := w.counters[w.random.IntN(len(w.counters))], w.t.Context()
	switch n := w.random.IntN(100); {
	case n < 30:
		return w.reserveSome()
	case n < 55 && len(w.open) > 0:
		return w.endOne()
	case n < 60 && len(w.open) > 0:
		claim := &w.open[w.random.IntN(len(w.open))]
		if !claim.Ticket.Leased {
			return "nothing to renew"
		}
		claim.Ticket.Renewed = true
		renewal := store.Renewal{Report: store.NoCount}
		if claim.Rule.Kind.Periodic {
			renewal.Report = w.random.Int64N(12) - 1
		}
		held, err := w.Renew(ctx, claim.Counter, claim.Ticket, renewal)
		return fmt.Sprint("renew ", claim.Key, held, err)
	case n < 80:
		return w.recountStep(c)
	case n < 83 && c.Rule.Kind.Counted:
		return fmt.Sprint("release ", c.Key, w.Release(ctx, []store.Claim{{Counter: c, Amount: w.random.Int64N(4)}}))
	case n < 86:
		scope := []store.Scope{store.LastRecount, store.AllUsage}[w.random.IntN(2)]
		return fmt.Sprint("invalidate ", c.Key, scope, w.Invalidate(ctx, c.Key, scope))
	}
	d := []time.Duration{1, 1, 1, 2, 3, 5, 11, 29, 50}[w.random.IntN(9)] * tick
	w.advance(d)
	return fmt.Sprint("advance ", d)
}

func (w *walk) reserveSome() string {
	first := w.random.IntN(len(w.counters))
	counters := w.counters[first : first+1+w.random.IntN(len(w.counters)-first)]
	amount := 1 + w.random.Int64N(8)
	spend := w.random.IntN(3) == 0 && !slices.ContainsFunc(counters, func(c store.Counter) bool { return !c.Rule.Kind.Metered })
	claims, granted := w.reserve(amount, spend, counters...)
	text := fmt.Sprint("reserve ", amount, spend, granted)
	for _, claim := range claims {
		if text += "\n" + claim.Key; !granted {
			text += view(claim.State)
			continue
		}
		claim.Usage.ResetsIn = claim.Usage.ResetsIn.Round(tick)
		text += fmt.Sprintf(" %+v leased %t charged %t", claim.Usage, claim.Ticket.Leased, claim.Ticket.Charged)
		if claim.Ticket.Held() {
			w.open = append(w.open, claim)
		}
	}
	return text
}

func (w *walk) endOne() string {
	i := w.random.IntN(len(w.open))
	claim := w.open[i]
	w.open = slices.Delete(w.open, i, i+1)
	action, used := store.Commit, w.random.Int64N(claim.Amount+1)
	switch kind := claim.Rule.Kind; {
	case kind.Periodic && claim.Ticket.Charged, kind.Leased && w.random.IntN(4) == 0:
		action, used = store.Rollback, 0
	case kind.Metered:
		used = w.random.Int64N(2 * claim.Amount)
	}
	receipt := w.end(claim, action, used)
	if action == store.Rollback {
		receipt.State = nil // Nobody reads it.
	}
	return fmt.Sprint("end ", claim.Key, action, claim.Amount, used, receipt.Lost, view(receipt.State))
}

// recountStep begins a recount, or takes the next step of the one that has begun.
func (w *walk) recountStep(c store.Counter) string {
	lock, begun := w.locks[c.Key]
	limit, count := int64(walkLimit), w.random.Int64N(walkLimit)
	if c.Rule.Dynamic {
		limit = []int64{5, walkLimit, 50, store.Unlimited}[w.random.IntN(4)]
	}
	switch n := w.random.IntN(10); {
	case !begun || n == 0:
		if lock = w.begin(c); lock.Status == store.Started {
			w.locks[c.Key] = lock
		}
		return fmt.Sprint("begin ", c.Key, lock.Status, lock.Left.Round(tick))
	case n == 1 && c.Rule.Dynamic:
		return fmt.Sprint("set max ", c.Key, limit, w.SetMax(w.t.Context(), c, lock.Serial, limit))
	case n == 2:
		outcome := []store.Outcome{store.Failed, store.Rejected}[w.random.IntN(2)]
		stored, err := w.FinishRecount(w.t.Context(), c, lock.Serial, store.Findings{Outcome: outcome})
		return fmt.Sprint("finish ", c.Key, outcome, stored.OK, err)
	}
	delete(w.locks, c.Key)
	stored := w.finish(c, lock, limit, count)
	return fmt.Sprint("finish ", c.Key, limit, count, stored.OK, stored.Drift, stored.State.Settled, stored.State.Peak)
}

func TestBothStoresGiveTheSameAnswersStepByStep(t *testing.T) {
	t.Parallel()
	steps := 100 // A script call takes miniredis far longer.
	if onRealServer() {
		steps = 400
	}
	for seed := range uint64(10) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			began := time.Now().Truncate(time.Millisecond)
			memory, redis := newWalk(memoryRig(t, began), seed), newWalk(redisRig(t, began), seed)
			for i := range steps {
				step := memory.step()
				require.Equal(t, step, redis.step(), "step %d", i)
				for j, c := range memory.counters {
					require.Equal(t, view(memory.state(c)), view(redis.state(redis.counters[j])), "%s after step %d: %s", c.Key, i, step)
				}
			}
		})
	}
}
