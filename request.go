package rediscaps

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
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
	amounts *pair[int64]  // by limit
	attrs   *pair[string] // by attribute
	wait    time.Duration
	extra   *requestExtra // nil for most requests
}

type requestExtra struct {
	id    *string
	lease *time.Duration
	at    *time.Time

	// resumed has the counters of a reservation that was made with other attributes.
	resumed []store.Counter
}

const maxLease = 30 * 24 * time.Hour

func (r *Request) extras() requestExtra {
	if r.extra == nil {
		return requestExtra{}
	}
	return *r.extra
}

func (r Request) change(f func(*requestExtra)) Request {
	r.extra = new(r.extras())
	f(r.extra)
	return r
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

// ID names the request, so that it counts once however often it is sent, and so that
// another process can end it with [CountLimiter.Resume]. An ID is 1 to [MaxIDLength]
// bytes, and belongs to the tenant.
//
// While a request with that ID is open, or once one has been committed, spent or recorded,
// another is a [*DuplicateError] and its work does not run. After a refusal, a cancel or a
// lease that has run out, it is decided afresh. An ID is kept for RememberIDs.
//
// Such a request draws from no block, and needs Redis unless all its limits are FailOpen.
// If it applies to no limit, or only to shadows, a duplicate is not refused.
func (r Request) ID(id string) Request { return r.change(func(extra *requestExtra) { extra.id = &id }) }

// Lease is how long Reserve or Resume holds this request without an Extend, from 1 ms
// to 30 days, in place of the limiter's Lease. Do renews its own, and ignores this.
func (r Request) Lease(d time.Duration) Request {
	return r.change(func(extra *requestExtra) { extra.lease = &d })
}

// At says when the usage given to [CountLimiter.Record] happened. The default is now.
func (r Request) At(t time.Time) Request {
	return r.change(func(extra *requestExtra) { extra.at = &t })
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
func (r *Request) amountOf(limit *store.Rule) (amount int64, givenAs string) {
	if r.amounts == nil {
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

// pair is an entry of an immutable list, in which the latest value for a name stands.
// The empty list is nil.
type pair[V any] struct {
	name    string
	value   V
	earlier *pair[V]
}

func (p *pair[V]) find(name string) *pair[V] {
	for p != nil && p.name != name {
		p = p.earlier
	}
	return p
}

func (p *pair[V]) get(name string) (value V, ok bool) {
	if p = p.find(name); p == nil {
		return value, false
	}
	return p.value, true
}

// with replaces a value among the latest few, so that setting the same names again and
// again does not make the list longer.
func (p *pair[V]) with(name string, value V) *pair[V] {
	const few = 16
	return &pair[V]{name, value, p.without(name, few)}
}

func (p *pair[V]) without(name string, depth int) *pair[V] {
	if p == nil || depth == 0 {
		return p
	}
	if p.name == name {
		return p.earlier
	}
	if rest := p.earlier.without(name, depth-1); rest != p.earlier {
		return &pair[V]{p.name, p.value, rest}
	}
	return p
}
