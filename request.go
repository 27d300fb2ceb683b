package rediscaps

import (
	"hash/maphash"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
)

// Request says who asks, for how much, and with which attributes. It is an
// immutable value: each method returns a changed copy, so a Request can be
// shared between goroutines and extended by each.
//
// Start from [For]. A mistake such as a negative amount is reported by the
// method that is given the Request.
type Request struct {
	tenant  string
	amount  int64
	amounts pairs[int64]  // by limit
	attrs   pairs[string] // by attribute
	wait    time.Duration
}

// For returns a request by tenant for one entity.
func For(tenant string) Request { return Request{tenant: tenant, amount: 1} }

// N sets the amount for every limit that has none from [Request.NFor].
// An amount of 0 is always granted, without I/O, which suits the upsert or the
// replay that turns out to create nothing. A limit with a Unit always takes its
// amount from NFor.
func (r Request) N(amount int64) Request {
	r.amount = amount
	return r
}

// NFor sets the amount for the limits with the given Name or Unit, so that one
// request can be "1 file and 5 MB". A Name goes before a Unit. One that the limiter
// does not have is an [ErrConfig].
//
// On a window or a budget that has a Unit, an amount of 0 is still checked, and is
// refused when nothing is left, since a report may follow.
func (r Request) NFor(limit string, amount int64) Request {
	r.amounts = r.amounts.with(limit, amount)
	return r
}

// With sets an attribute, for the limits' conditions and variables. The empty
// string is a value like any other. Attributes that no limit names are ignored.
func (r Request) With(attr, value string) Request {
	r.attrs = r.attrs.with(attr, value)
	return r
}

// Wait lets the request wait up to d for room, while it holds nothing. It is
// refused at once if waiting cannot help in that time, and otherwise after d.
//
// Requests that wait for one counter go in order within a process, and in no order
// across processes. While the counter is full only the first asks Redis, and then
// all that fit ask together. One that another counter holds up, as by a slow
// Counter, is passed by those that don't need that counter. If the context's deadline
// comes first, the error matches both the refusal and [context.DeadlineExceeded].
func (r Request) Wait(d time.Duration) Request {
	r.wait = min(max(d, 0), longestDuration)
	return r
}

// Tenant returns who asks.
func (r Request) Tenant() string { return r.tenant }

// Amount returns the amount set by [Request.N].
func (r Request) Amount() int64 { return r.amount }

// AmountFor returns the amount that NFor has set under the given name, or else
// the one set by N.
func (r Request) AmountFor(limit string) int64 {
	if amount, ok := r.amounts.get(limit); ok {
		return amount
	}
	return r.amount
}

// amountOf returns the amount that a limit is charged, and the name under which
// NFor gave it, if it did.
func (r *Request) amountOf(limit *quota.Rule) (amount int64, givenAs string) {
	if r.amounts.empty() {
		return r.amount, ""
	}
	if amount, ok := r.amounts.get(limit.Name); ok {
		return amount, limit.Name
	}
	if amount, ok := r.amounts.get(limit.Unit); ok && limit.Unit != "" {
		return amount, limit.Unit
	}
	return r.amount, ""
}

// Attr returns an attribute's value, and whether the request has it.
func (r Request) Attr(attr string) (value string, ok bool) { return r.attrs.get(attr) }

func checkAmount(amount int64) error {
	if amount < 0 || amount > MaxAmount {
		return invalidErrorf("the amount %d is not between 0 and %d", amount, MaxAmount)
	}
	return nil
}

// pairs is an immutable map. Nearly always it is one short list. Past maxListed
// entries it splits by hash into a tree of such lists, so that with copies one
// path and not the whole map.
type pairs[V any] struct {
	list     []pair[V]
	branches *[branchCount]pairs[V] // in place of list
}

type pair[V any] struct {
	name  string
	value V
}

const (
	maxListed   = 8
	branchCount = 4
)

var branchSeed = maphash.MakeSeed()

// branchOf hashes the depth too, so that names which share a branch part below it.
func branchOf(name string, depth int) uint64 {
	return maphash.Comparable(branchSeed, pair[int]{name, depth}) % branchCount
}

func (p pairs[V]) empty() bool { return len(p.list) == 0 && p.branches == nil }

func (p pairs[V]) get(name string) (value V, ok bool) {
	for depth := 0; p.branches != nil; depth++ {
		p = p.branches[branchOf(name, depth)]
	}
	for _, entry := range p.list {
		if entry.name == name {
			return entry.value, true
		}
	}
	return value, false
}

func (p pairs[V]) with(name string, value V) pairs[V] { return p.insert(pair[V]{name, value}, 0) }

func (p pairs[V]) insert(added pair[V], depth int) pairs[V] {
	if p.branches == nil && len(p.list) < maxListed {
		others := append(make([]pair[V], 0, len(p.list)+1), p.list...)
		others = slices.DeleteFunc(others, func(entry pair[V]) bool { return entry.name == added.name })
		return pairs[V]{list: append(others, added)}
	}
	branches := new([branchCount]pairs[V])
	if p.branches != nil {
		*branches = *p.branches
	}
	for _, entry := range append(slices.Clip(p.list), added) {
		branch := &branches[branchOf(entry.name, depth)]
		*branch = branch.insert(entry, depth+1)
	}
	return pairs[V]{branches: branches}
}

// check returns the first error that f gives for an entry.
func (p pairs[V]) check(f func(name string, value V) error) error {
	for _, entry := range p.list {
		if err := f(entry.name, entry.value); err != nil {
			return err
		}
	}
	for i := 0; p.branches != nil && i < branchCount; i++ {
		if err := p.branches[i].check(f); err != nil {
			return err
		}
	}
	return nil
}
