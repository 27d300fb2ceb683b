package judge

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// Reads is the verdict on the cache.
type Reads struct {
	Excused   int // older than a Delete that it should know of, in one of the documented cases
	Unexcused int
	Breaches  []error
}

// Cache checks that no read is older than a Delete or Clear that had returned when the read began, that
// reads fail only when their loader may, and that there are hits again after healed. A Delete that
// failed binds its own process at once, and the others when that process has reached Redis.
func Cache(h *history.History, healed time.Time) Reads {
	var invalidations [history.Tenants][]*history.Invalidation
	for _, inv := range h.Invalidations {
		invalidations[inv.Tenant] = append(invalidations[inv.Tenant], inv)
	}
	deliveries := NewDeliveries(h)

	var verdict Reads
	var stale, failed error
	noHits := errors.New("the cache served no hit after the fault")
	for _, read := range h.Reads {
		if read.Err != "" {
			if !mayFail(h, read.Call) && !gaveUpOnSlowRedis(h, read.Call) {
				failed = fmt.Errorf("GetOrLoad failed while its loader worked: %s", h.DescribeCall(read.Call))
			}
			continue
		}
		if read.Doc.Loader != read.Worker && read.Doc.Load.From.After(healed) {
			noHits = nil
		}
		missed, excused := missedBy(h, deliveries, read, invalidations[read.Tenant])
		switch {
		case excused:
			verdict.Excused++
		case missed != nil:
			if verdict.Unexcused++; stale == nil {
				stale = fmt.Errorf("a read (%s) got version %d, which worker %d loaded from %s to %s, after the delete of version %d (%s)",
					h.DescribeCall(read.Call), read.Doc.Version, read.Doc.Loader, h.Clock(read.Doc.Load.From), h.Clock(read.Doc.Load.To),
					missed.Version, h.DescribeCall(missed.Call))
			}
		}
	}
	verdict.Breaches = slices.DeleteFunc([]error{stale, failed, noHits}, func(err error) bool { return err == nil })
	return verdict
}

// missedBy returns an invalidation that read is older than, if possible one without an excuse.
func missedBy(h *history.History, d Deliveries, read *history.Read, all []*history.Invalidation) (missed *history.Invalidation, excused bool) {
	for _, inv := range all {
		if inv.Version <= read.Doc.Version || !inv.To.Before(read.From) {
			continue
		}
		pending := history.Span{From: inv.From, To: d.ofInvalidation(inv)}
		if inv.Worker != read.Worker && !pending.To.Before(read.From) {
			continue
		}
		lost := slices.ContainsFunc(h.Rollbacks, func(rollback history.Span) bool {
			return rollback.Overlaps(pending) && rollback.From.Before(read.To)
		})
		if !lost && !sharedWhileCutOff(h, read, inv) {
			return inv, false
		}
		missed = inv
	}
	return missed, missed != nil
}

// sharedWhileCutOff reports whether read joined a running load in a process that could not hear of inv.
func sharedWhileCutOff(h *history.History, read *history.Read, inv *history.Invalidation) bool {
	if !read.Fallback && !disturbed(h, read.Call) || read.Doc.Loader != read.Worker || inv.Worker == read.Worker {
		return false
	}
	// A load may go on to wait for Redis. It is over when the call that started it returns.
	return !read.Doc.Load.To.Add(history.Timeout).Before(read.From) || slices.ContainsFunc(h.Reads, func(first *history.Read) bool {
		return first.Worker == read.Worker && first.Tenant == read.Tenant && first.Contains(history.Span{From: read.Doc.Load.From, To: read.From})
	})
}

// gaveUpOnSlowRedis reports whether c failed as a call does when Redis answers a probe, but has kept the
// process waiting for Timeout. That is no outage, so the loader does not stand in.
func gaveUpOnSlowRedis(h *history.History, c history.Call) bool {
	keptWaiting := func(worker history.Worker, s history.Span) bool {
		return worker == c.Worker && s.Length() >= history.Timeout && s.Overlaps(c.Span)
	}
	certainlyDown := slices.ContainsFunc(h.Outages, func(o history.Outage) bool {
		return o.Failure == history.RedisDown && o.Hits(c) && o.Contains(history.Span{From: c.From.Add(-history.Timeout), To: c.To})
	})
	return strings.Contains(c.Err, "could not wait for redis") && !certainlyDown &&
		(slices.ContainsFunc(h.Reads, func(r *history.Read) bool { return keptWaiting(r.Worker, r.Span) }) ||
			slices.ContainsFunc(h.Creates, func(other *history.Create) bool { return keptWaiting(other.Worker, other.Asked()) }))
}

// mayFail reports whether the loader could fail: it had no database, or was stalled past its deadline.
func mayFail(h *history.History, c history.Call) bool {
	return slices.ContainsFunc(h.CallbackFailures, func(f history.CallbackFailure) bool {
		return !f.CounterOnly && f.Plus(history.Timeout).Overlaps(c.Span)
	}) ||
		slices.ContainsFunc(h.Stalls, func(stall history.Stall) bool { return stall.Plus(history.Timeout).Overlaps(c.Span) }) ||
		slices.ContainsFunc(h.Outages, func(o history.Outage) bool {
			return (o.Failure == history.DatabaseDown || o.Failure == history.BothDown) && o.Plus(history.Recovery).Overlaps(c.Span)
		})
}
