package storetest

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
	open     []store.Part
	locks    map[string]store.Lock
}

const walkLimit = 20

func newWalk(r *rig, seed uint64) *walk {
	w := &walk{rig: r, random: rand.New(rand.NewPCG(seed, 0)), locks: make(map[string]store.Lock)}
	// Three counters at a time, so that steps meet often.
	options := []func(*store.Rule){func(*store.Rule) {}, dynamic, shadow}
	for i, option := range options {
		c := r.counter(kinds[(int(seed)+i*(1+int(seed)/len(kinds)))%len(kinds)], walkLimit, option)
		w.counters = append(w.counters, c)
		// Redis keeps an idle window's key longer, and starts its clock with the key.
		r.recount(c, walkLimit, 0)
	}
	return w
}

// inTicks rounds half a tick down, as it is on a real server a moment later.
func inTicks(d time.Duration) time.Duration { return (d - time.Second).Round(tick) }

// view is a state without what depends on a store's own clock and serials.
func view(s *store.State) string {
	if s == nil {
		return "no state"
	}
	v := *s
	counted, due := v.LastRecount != 0, v.Due <= v.Now && v.Reserved() > 0
	v.LastRecount, v.Serial, v.Now, v.Due, v.Found, v.Server = 0, 0, 0, 0, 0, 0
	v.Age, v.ResetsIn, v.RetryIn = v.Age.Round(tick), inTicks(v.ResetsIn), inTicks(v.RetryIn)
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
	c := w.counters[w.random.IntN(len(w.counters))]
	switch n := w.random.IntN(100); {
	case n < 30:
		return w.reserveSome()
	case n < 55 && len(w.open) > 0:
		return w.endOne()
	case n < 60 && len(w.open) > 0:
		part := &w.open[w.random.IntN(len(w.open))]
		if !part.Ticket.Leased {
			return "nothing to renew"
		}
		part.Ticket.Renewed = true
		report := store.NoCount
		if part.Rule.Kind.Periodic {
			report = w.random.Int64N(12) - 1
		}
		return fmt.Sprint("renew ", part.Counter, w.apply(*part, store.Renew, report).Lost)
	case n < 80:
		return w.recountStep(c)
	case n < 83 && c.Rule.Kind.Counted:
		w.change(c, store.Release, w.random.Int64N(4))
		return fmt.Sprint("release ", c)
	case n < 86:
		action := []store.Action{store.Expire, store.Reset}[w.random.IntN(2)]
		w.change(c, action, 0)
		return fmt.Sprint("forget ", c, action)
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
	parts, granted := w.reserve(amount, spend, counters...)
	text := fmt.Sprint("reserve ", amount, spend, granted)
	for _, part := range parts {
		if text += "\n" + part.Key(); !granted {
			text += view(part.State)
			continue
		}
		part.Usage.ResetsIn = inTicks(part.Usage.ResetsIn)
		text += fmt.Sprintf(" %+v leased %t charged %t", part.Usage, part.Ticket.Leased, part.Ticket.Charged)
		if part.Ticket.Held() {
			w.open = append(w.open, part)
		}
	}
	return text
}

func (w *walk) endOne() string {
	i := w.random.IntN(len(w.open))
	part := w.open[i]
	w.open = slices.Delete(w.open, i, i+1)
	action, used := store.Commit, w.random.Int64N(part.Amount+1)
	switch kind := part.Rule.Kind; {
	case kind.Periodic && part.Ticket.Charged, kind.Leased && w.random.IntN(4) == 0:
		action, used = store.Rollback, 0
	case kind.Metered:
		used = w.random.Int64N(2 * part.Amount)
	}
	ended := w.apply(part, action, used)
	if action == store.Rollback {
		ended.State = nil // Nobody reads it.
	}
	return fmt.Sprint("end ", part.Key(), action, part.Amount, used, ended.Lost, view(ended.State))
}

// recountStep begins a recount, or takes the next step of the one that has begun.
func (w *walk) recountStep(c store.Counter) string {
	lock, begun := w.locks[c.Key()]
	limit, count := int64(walkLimit), w.random.Int64N(walkLimit)
	if c.Rule.Dynamic {
		limit = []int64{5, walkLimit, 50, store.Unlimited}[w.random.IntN(4)]
	}
	switch n := w.random.IntN(10); {
	case !begun || n == 0:
		if lock = w.begin(c); lock.Status == store.Started {
			w.locks[c.Key()] = lock
		}
		return fmt.Sprint("begin ", c.Key(), lock.Status, lock.Left.Round(tick))
	case n == 1 && c.Rule.Dynamic:
		return fmt.Sprint("set max ", c.Key(), limit, w.store(c, lock, store.Findings{Outcome: store.MaxKnown, Max: limit}).OK)
	case n == 2:
		outcome := []store.Outcome{store.Failed, store.Rejected}[w.random.IntN(2)]
		return fmt.Sprint("finish ", c.Key(), outcome, w.store(c, lock, store.Findings{Outcome: outcome}).OK)
	}
	delete(w.locks, c.Key())
	stored := w.finish(c, lock, limit, count)
	return fmt.Sprint("finish ", c.Key(), limit, count, stored.OK, stored.Drift, stored.State.Settled, stored.State.Peak)
}

// Compare has two stores take the same random steps, and checks that they give the same answers.
func Compare(t *testing.T, want, got Open, steps int) {
	for seed := range uint64(2 * len(kinds)) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			began := time.Now().Truncate(time.Millisecond)
			b := newWalk(newRig(t, got, &Clock{Began: began}), seed)
			a := newWalk(newRig(t, want, &Clock{Began: began, FixedDate: b.FixedDate}), seed)
			for i := range steps {
				step := a.step()
				require.Equal(t, step, b.step(), "step %d", i)
				for j, c := range a.counters {
					require.Equal(t, view(a.state(c)), view(b.state(b.counters[j])), "%v after step %d: %s", c, i, step)
				}
			}
		})
	}
}
