package memstore

import (
	"context"
	"maps"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// recount is one that has finished.
type recount struct {
	serial    int64
	began     time.Duration
	startedAt time.Time // began, on the clock of Rule.Added
	base, max int64     // the Limit.Max that MaxFunc was given, and its result
	due       bool      // for another, however young it is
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
	startedAt               time.Time
	settled, freed, overlap int64
}

// BeginRecount implements [store.Store].
func (s *Store) BeginRecount(_ context.Context, id store.Counter, a store.LockAttempt) (store.Lock, error) {
	st := s.begin(id.Key)
	defer st.mu.Unlock()
	c, rule := st.load(id), id.Rule
	state := c.state(st, rule, 0)
	answer := store.Lock{Serial: c.serial, Now: st.wallTime(), Period: state.Period}
	if b, ok := c.kind.(*budget); ok {
		answer.Period.End = b.firstEnd
	}
	inFlight := c.bound > c.settled || len(c.reservations) > 0 // An estimate may be 0.
	old := state.LastRecount == 0 || state.Age >= rule.RecheckAfter
	switch {
	case state.LastRecount != 0 && state.LastRecount != a.Seen && (c.count != store.NoCount || !a.MustCount):
		answer.Status = store.NotNeeded
	case c.lock != nil && c.lock.deadline > st.now && c.serial != a.Overrule:
		answer.Status, answer.Left = store.Busy, c.lock.deadline-st.now
	case inFlight && (c.due <= st.now || old) && !a.Swept:
		answer.Status = store.SweepFirst
	default:
		if !inFlight {
			c.due = st.now + rule.Lease
		}
		c.serial = s.serial.Add(1)
		c.lock = &lock{began: st.now, deadline: st.now + a.Lifetime, startedAt: time.Now(), settled: c.settled, freed: c.freed, overlap: c.overlap}
		st.keep(id.Key, c, rule.Keep)
		answer.Status, answer.Serial = store.Started, c.serial
	}
	return answer, nil
}

// ProlongRecount implements [store.Store].
func (s *Store) ProlongRecount(_ context.Context, id store.Counter, serial int64, lifetime time.Duration) error {
	st := s.begin(id.Key)
	defer st.mu.Unlock()
	if c := st.find(id.Key); c != nil && c.lock != nil && c.serial == serial {
		c.lock.deadline = c.lock.began + lifetime
	}
	return nil
}

// SetMax implements [store.Store].
func (s *Store) SetMax(_ context.Context, id store.Counter, serial, limit int64) error {
	st := s.begin(id.Key)
	defer st.mu.Unlock()
	c := st.load(id)
	switch last := c.recountFor(id.Rule); {
	case last == nil || last.max == limit || c.lock == nil || c.serial != serial:
	case last.max == store.Unlimited && id.Rule.Kind.Counted:
		c.last = nil
	default:
		last.max = limit
	}
	return nil
}

// FinishRecount implements [store.Store].
func (s *Store) FinishRecount(_ context.Context, id store.Counter, serial int64, found store.Findings) (stored store.Stored, _ error) {
	st := s.begin(id.Key)
	defer st.mu.Unlock()
	c := st.load(id)
	if began := c.lock; began != nil && c.serial == serial {
		c.lock, stored.OK = nil, true
		switch found.Outcome {
		case store.Complete:
			if stored.Drift, stored.OK = c.kind.recount(st, c, id, began, found); stored.OK {
				c.last = &recount{serial: serial, began: began.began, startedAt: began.startedAt, base: id.Rule.Max, max: found.Max}
			}
		case store.Rejected:
			c.last = nil
		case store.Failed:
		}
	}
	stored.State = *c.state(st, id.Rule, 0)
	return stored, nil
}

// Sweep implements [store.Store]. It always looks at all.
func (s *Store) Sweep(_ context.Context, id store.Counter, _ bool) error {
	st := s.begin(id.Key)
	defer st.mu.Unlock()
	c := st.load(id)
	c.due = st.now + id.Rule.Lease
	maps.DeleteFunc(c.reservations, func(number uint64, r reservation) bool {
		if r.deadline > st.now {
			c.due = min(c.due, r.deadline)
			return false
		}
		c.kind.drop(st, c, id, number, r)
		return true
	})
	return nil
}

// Invalidate implements [store.Store].
func (s *Store) Invalidate(_ context.Context, key string, scope store.Scope) error {
	st := s.begin(key)
	defer st.mu.Unlock()
	c := st.find(key)
	if c == nil || scope == store.OtherRecount { // One process has one Limit.Max.
		return nil
	}
	c.last, c.lock = nil, nil
	if scope == store.AllUsage {
		c.kind.reset(c)
	}
	return nil
}
