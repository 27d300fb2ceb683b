package memstore

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// counter has what all kinds share. Its numbers mean what those of store.State do.
// What a grant writes comes first, and then what it reads, so that it touches few cache lines.
type counter struct {
	bound, settled int64
	reservations   *reservation // the first of a list
	due            time.Duration

	kind    kind
	expires time.Duration // 0 if it is not stored
	last    recount       // its serial is 0 if there is none to rely on

	freed, overlap, doubled, count int64

	lingering *lingering // or nil
	serial    int64
	lock      *lock
}

// kind is what differs between the kinds of limit, with the state that only one
// of them has. lua/kinds.lua describes the same functions.
type kind interface {
	// advance lets time pass.
	advance(st step, c *counter, rule *store.Rule)

	// describe completes a state, for a caller who wants the given amount.
	describe(st step, c *counter, rule *store.Rule, amount int64, state *store.State)

	// resetsIn is the Usage's.
	resetsIn(st step, rule *store.Rule) time.Duration

	// charge spends for good, and refund undoes that if the charge still counts.
	charge(st step, c *counter, id store.Counter, amount, found int64) store.Ticket
	refund(st step, c *counter, rule *store.Rule, amount int64, ticket store.Ticket)

	// commit follows the removal of a reservation. held is its amount, which is
	// still in the bound, or 0 if it was lost. It returns the ticket of any charge.
	commit(st step, c *counter, p *store.Part, held int64) store.Ticket

	// drop notes a reservation whose lease has run out.
	drop(st step, c *counter, id store.Counter, r *reservation)

	// recount stores a count. It returns false to discard the recount.
	recount(st step, c *counter, id store.Counter, began *lock, found store.Findings) (drift int64, ok bool)

	// reset forgets what has been spent.
	reset(c *counter)
}

var newKind = map[*store.Kind]func() kind{
	store.Cap:         func() kind { return capKind{} },
	store.Size:        func() kind { return capKind{} },
	store.Window:      func() kind { return new(window) },
	store.Sliding:     func() kind { return new(sliding) },
	store.TokenBucket: func() kind { return new(tokenBucket) },
	store.Concurrent:  func() kind { return concurrent{} },
	store.Budget:      func() kind { return new(budget) },
}

// exists reports whether a stored counter still does. Work that is running keeps it.
func (c *counter) exists(now time.Duration) bool {
	for r := c.reservations; c.expires <= now && r != nil; r = r.next {
		if r.deadline == never {
			return true
		}
	}
	return c.expires > now
}

// noKind does nothing. A kind embeds it, and defines what applies to it.
type noKind struct{}

func (noKind) advance(step, *counter, *store.Rule)                             {}
func (noKind) describe(step, *counter, *store.Rule, int64, *store.State)       {}
func (noKind) resetsIn(step, *store.Rule) time.Duration                        { return 0 }
func (noKind) charge(step, *counter, store.Counter, int64, int64) store.Ticket { return store.Ticket{} }
func (noKind) refund(step, *counter, *store.Rule, int64, store.Ticket)         {}
func (noKind) commit(step, *counter, *store.Part, int64) store.Ticket          { return store.Ticket{} }
func (noKind) drop(step, *counter, store.Counter, *reservation)                {}
func (noKind) reset(*counter)                                                  {}

func (noKind) recount(step, *counter, store.Counter, *lock, store.Findings) (int64, bool) {
	return 0, true
}

// raise adds to the bound, and returns how much: a report, or a limit that never
// refuses, could pass the largest number.
func (c *counter) raise(amount int64) int64 {
	added := min(amount, store.MaxAmount-c.bound)
	c.bound += added
	return added
}

// likely is the usage without what may be counted twice.
func (c *counter) likely() int64 { return c.settled - c.overlap }

// spend raises the bound for good. A negative amount lowers it.
func (c *counter) spend(amount int64) { c.settled += c.raise(max(amount, -c.settled)) }

// recountFor returns the last recount if it suits the rule, or nil.
func (c *counter) recountFor(st step, rule *store.Rule) *recount {
	last := &c.last
	if last.serial == 0 || rule.Dynamic && last.base != rule.Base() && !rule.Listing ||
		!rule.Added.IsZero() && last.began < rule.Added.Sub(st.store.began) {
		return nil
	}
	return last
}

// limit returns the limit in force, given the result of recountFor.
func limit(rule *store.Rule, last *recount) int64 {
	switch {
	case !rule.Dynamic:
		return rule.Max
	case last == nil:
		return 0
	}
	return last.max
}

func (c *counter) state(st step, rule *store.Rule, amount int64) *store.State {
	last := c.recountFor(st, rule)
	state := &store.State{
		Serial: c.serial, Now: st.now, Due: c.due, Max: limit(rule, last), Bound: c.bound, Settled: c.settled,
		Freed: c.freed, Overlap: c.overlap, Doubled: c.doubled, Count: c.count, ResetsIn: c.kind.resetsIn(st, rule),
	}
	if state.RetryIn = state.ResetsIn; last != nil {
		state.LastRecount, state.Age = last.serial, last.age(st, rule)
	}
	if l := c.lingering; l != nil && l.amount > 0 && l.ends > st.now {
		state.Lingering, state.LingersFor = l.amount, l.ends-st.now
	}
	c.kind.describe(st, c, rule, amount, state)
	return state
}
