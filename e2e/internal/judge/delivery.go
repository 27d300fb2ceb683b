package judge

// When a process must have sent Redis the writes that it could not send at once.

import (
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// A store has had its chance to retry once Redis has answered it this many times in a row, with this
// pause before each call. Unlike a fixed time, that waits for a machine that stalls.
const (
	deliveryCalls = 4
	deliveryPause = 200 * time.Millisecond
)

// never is later than any run.
var never = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

// deliveredBy returns the time by which a store must have sent what it had pending at since, going by
// its calls, which are in the order of their beginnings.
func deliveredBy(h *history.History, calls []history.Call, since time.Time) time.Time {
	answered, last := 0, since
	for _, call := range calls {
		switch {
		case call.To.Before(since):
		case call.Fallback || cutOff(h, call, history.Span{From: last, To: call.To}):
			answered, last = 0, latest(last, call.To)
		case call.From.After(last.Add(deliveryPause)):
			if answered, last = answered+1, call.To; answered == deliveryCalls {
				return last
			}
		}
	}
	return never
}

// cutOff reports whether the call's worker may have been without Redis at some moment of s.
func cutOff(h *history.History, call history.Call, s history.Span) bool {
	return slices.ContainsFunc(h.Outages, func(o history.Outage) bool {
		o.Tenants = nil // What is pending may be for any of them.
		return !o.Failure.SparesRedis() && o.Hits(call) && o.Overlaps(s)
	})
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func byBeginning(a, b history.Call) int { return a.From.Compare(b.From) }

// Deliveries says when Redis must have heard of the creates and deletes of one history.
type Deliveries struct {
	history  *history.History
	limiters map[limiterID][]history.Call // those that got a decision
	caches   map[history.Worker][]history.Call
	known    map[history.Call]time.Time
}

type limiterID struct {
	worker history.Worker
	strict bool
}

// NewDeliveries sorts the history's calls by the store that made them.
func NewDeliveries(h *history.History) Deliveries {
	d := Deliveries{h, make(map[limiterID][]history.Call), make(map[history.Worker][]history.Call), make(map[history.Call]time.Time)}
	for _, c := range h.Creates {
		if id := (limiterID{c.Worker, c.Tenant.Strict()}); c.Fallback || !degraded(c) {
			d.limiters[id] = append(d.limiters[id], c.Call)
		}
	}
	for _, read := range h.Reads {
		if read.Fallback || read.Err == "" {
			d.caches[read.Worker] = append(d.caches[read.Worker], read.Call)
		}
	}
	for _, calls := range d.limiters {
		slices.SortFunc(calls, byBeginning)
	}
	for _, calls := range d.caches {
		slices.SortFunc(calls, byBeginning)
	}
	return d
}

// OfCreate returns the time by which Redis must know of a create that it had no reservation for.
func (d Deliveries) OfCreate(c *history.Create) time.Time {
	if c.Ended.IsZero() {
		return never // Its worker was killed.
	}
	settled := c.Ended.Add(c.Lead)
	if !c.GaveUp.IsZero() {
		settled = settled.Add(history.Linger)
	}
	return d.of(c.Call, d.limiters[limiterID{c.Worker, c.Tenant.Strict()}], settled)
}

// ofInvalidation returns the time by which Redis must have carried out a Delete or Clear.
func (d Deliveries) ofInvalidation(inv *history.Invalidation) time.Time {
	if inv.Err == "" {
		return inv.To
	}
	return d.of(inv.Call, d.caches[inv.Worker], inv.To)
}

func (d Deliveries) of(call history.Call, calls []history.Call, since time.Time) time.Time {
	if _, ok := d.known[call]; !ok {
		d.known[call] = deliveredBy(d.history, calls, since)
	}
	return d.known[call]
}
