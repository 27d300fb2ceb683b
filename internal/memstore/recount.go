package memstore

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// recount is one that has finished.
type recount struct {
	serial int64
	began  time.Duration
	due    bool  // for another, however young it is
	max    int64 // MaxFunc's result for the base
	base   store.Base
}

func (r *recount) age(st step, rule *store.Rule) time.Duration {
	if r.due {
		return max(st.now-r.began, rule.RefreshEvery)
	}
	return st.now - r.began
}

// lock is a recount that is running, with what the counter held when it began.
type lock struct {
	began, deadline         time.Duration
	settled, freed, overlap int64
}

// Lock implements [store.Store].
func (s *Store) Lock(_ context.Context, id store.Counter, a store.LockAttempt) (store.Lock, error) {
	st := s.begin(id.Tenant)
	defer st.mu.Unlock()
	c, rule := st.load(id), id.Rule
	state := c.state(st, rule, 0)
	answer := store.Lock{Serial: c.serial, Now: st.wallTime()}
	switch {
	case state.LastRecount != 0 && state.LastRecount != a.Seen && (c.count != store.NoCount || !a.MustCount):
		answer.Status = store.NotNeeded
	case c.lock != nil && c.lock.deadline > st.now && c.serial != a.Overrule:
		answer.Status, answer.Left = store.Busy, c.lock.deadline-st.now
	default:
		st.sweep(c, id)
		c.serial = s.serial.Add(1)
		c.lock = &lock{began: st.now, deadline: st.now + a.Lifetime, settled: c.settled, freed: c.freed, overlap: c.overlap}
		st.keep(id, c, rule.Keep)
		answer.Status, answer.Serial = store.Started, c.serial
		if b, ok := c.kind.(*budget); ok {
			answer.Period, answer.Credits = store.Period{Start: b.period.Start, End: b.firstEnd}, b.credits.readLog()
			answer.Credits.Used = c.likely()
		}
	}
	return answer, nil
}

// Finish implements [store.Store].
func (s *Store) Finish(_ context.Context, id store.Counter, serial int64, found store.Findings) (stored store.Stored, _ error) {
	st := s.begin(id.Tenant)
	defer st.mu.Unlock()
	c := st.load(id)
	if stored.OK = c.lock != nil && c.serial == serial; stored.OK {
		switch began := c.lock; found.Outcome {
		case store.Slow:
			began.deadline = began.began + found.Lifetime
		case store.MaxKnown:
			c.setMax(c.recountFor(st, id.Rule), id.Rule, found.Max)
		case store.Complete:
			c.lock = nil
			if stored.Drift, stored.OK = c.kind.recount(st, c, id, began, found); stored.OK {
				c.last = recount{serial: serial, began: began.began, base: id.Rule.Base(), max: found.Max}
			}
		case store.Rejected:
			c.lock, c.last = nil, recount{}
		case store.Failed:
			c.lock = nil
		}
	}
	stored.State = *c.state(st, id.Rule, 0)
	return stored, nil
}

func (c *counter) setMax(last *recount, rule *store.Rule, limit int64) {
	switch {
	case last == nil || last.max == limit:
	case last.max == store.Unlimited && rule.Kind.Counted:
		c.last = recount{}
	default:
		last.max = limit
	}
}
