package rediscaps

import "slices"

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
}

// For returns a request by tenant for one entity.
func For(tenant string) Request { return Request{tenant: tenant, amount: 1} }

// N sets the amount for every limit that has none from [Request.NFor].
// An amount of 0 is always granted, without I/O, which suits the upsert or the
// replay that turns out to create nothing.
func (r Request) N(amount int64) Request {
	r.amount = amount
	return r
}

// NFor sets the amount for one limit, so that one request can be "1 file and
// 5 MB". A name that the limiter does not have is an [ErrConfig].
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

// Tenant returns who asks.
func (r Request) Tenant() string { return r.tenant }

// Amount returns the amount set by [Request.N].
func (r Request) Amount() int64 { return r.amount }

// AmountFor returns the amount that the named limit is charged.
func (r Request) AmountFor(limit string) int64 {
	if amount, ok := r.amounts.get(limit); ok {
		return amount
	}
	return r.amount
}

// Attr returns an attribute's value, and whether the request has it.
func (r Request) Attr(attr string) (value string, ok bool) { return r.attrs.get(attr) }

func checkAmount(amount int64) error {
	if amount < 0 || amount > MaxAmount {
		return invalidErrorf("the amount %d is not between 0 and %d", amount, MaxAmount)
	}
	return nil
}

// pairs is a small immutable map.
type pairs[V any] []pair[V]

type pair[V any] struct {
	name  string
	value V
}

func (p pairs[V]) get(name string) (value V, ok bool) {
	for _, entry := range p {
		if entry.name == name {
			return entry.value, true
		}
	}
	return value, false
}

func (p pairs[V]) with(name string, value V) pairs[V] {
	others := append(make(pairs[V], 0, len(p)+1), p...)
	others = slices.DeleteFunc(others, func(entry pair[V]) bool { return entry.name == name })
	return append(others, pair[V]{name, value})
}
