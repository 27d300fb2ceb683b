package judge

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// counter is the part of a history that concerns one counter of one limit.
type counter struct {
	*history.History
	limit rediscaps.Limit
	id    history.Counter
	calls []*history.Create
	runs  map[int64]history.Run // by row

	deliveries Deliveries
	inCount    map[*history.Create]bool // see underWayAtCount
}

// counterCheck returns the first breach that it finds.
type counterCheck func(counter) error

func countersOf(h *history.History, limit rediscaps.Limit) (counters []counter) {
	runs := make(map[int64]history.Run)
	for _, run := range h.Runs {
		runs[run.Row] = run
	}
	calls := make(map[history.Counter][]*history.Create)
	for _, c := range h.Creates {
		id := c.Owner().Counter(limit)
		calls[id] = append(calls[id], c)
	}
	deliveries := NewDeliveries(h)
	for id := range calls {
		k := counter{History: h, limit: limit, id: id, calls: calls[id], runs: runs, deliveries: deliveries}
		k.inCount = k.underWayAtCount()
		counters = append(counters, k)
	}
	return counters
}

// checkCounters returns at most one breach for each check.
func checkCounters(h *history.History, limit rediscaps.Limit, checks ...counterCheck) (breaches []error) {
	counters := countersOf(h, limit)
	for _, check := range checks {
		for _, k := range counters {
			if err := check(k); err != nil {
				breaches = append(breaches, fmt.Errorf("%s %+v %w", limit.Name, k.id, err))
				break
			}
		}
	}
	return breaches
}

func (k counter) where(match func(*history.Create) bool) []*history.Create {
	return slices.DeleteFunc(slices.Clone(k.calls), func(c *history.Create) bool { return !match(c) })
}

// ran reports whether the database has a record of c's work.
func (k counter) ran(c *history.Create) bool {
	_, ok := k.runs[c.Row]
	return ok
}

// refusals returns those that Redis gave for this limit. One that waited may be an earlier call's.
func (k counter) refusals() []*history.Create {
	return k.where(func(c *history.Create) bool { return c.RefusedBy == k.limit.Name && !c.Fallback && !c.Waited })
}

// mayCharge reports whether c may have been charged, if only until another limit refused it.
func (k counter) mayCharge(c *history.Create) bool {
	inSteps := k.Has(func(l rediscaps.Limit) bool { return l.Global && (l.Name == c.RefusedBy || c.Waited) })
	return c.Outcome != history.Refused || inSteps || c.Lead > 0 && c.RefusedBy != k.limit.Name
}

// unseenCharges reports whether Redis may have been charged within s by a call outside it: a command that ran
// after its caller had given up, or one whose worker died before it could report. A stalled worker keeps its blocks.
func (k counter) unseenCharges(s history.Span) bool {
	return anyNear(k.Kills, history.Recovery, s) || k.troubled(s) || k.repeatedAfterRefusal(s) || k.Prefetch > 0 && stalled(k.History, s)
}

// troubled reports whether Redis failed some call within s, or shortly before.
func (k counter) troubled(s history.Span) bool {
	return slices.ContainsFunc(k.Outages, func(o history.Outage) bool {
		return !o.Failure.SparesRedis() && o.Plus(history.Recovery).Overlaps(s)
	}) || slices.ContainsFunc(k.Creates, func(c *history.Create) bool {
		return (degraded(c) || c.Unsettled) && history.Span{From: c.From, To: latest(c.To, c.Ended)}.Plus(history.Recovery).Overlaps(s)
	})
}

// repeatedAfterRefusal reports whether a reserve that granted nothing may have run again within s, and been
// granted then. Redis keeps a record only of those that it grants.
func (k counter) repeatedAfterRefusal(s history.Span) bool {
	return slices.ContainsFunc(k.Repeats, func(repeats history.Span) bool {
		return repeats.Plus(history.Timeout).Overlaps(s) && slices.ContainsFunc(k.calls, func(c *history.Create) bool {
			return (c.Outcome == history.Refused || c.Waited) && c.Overlaps(repeats)
		})
	})
}

// anyNear reports whether s overlaps one of the spans, or the time d after it.
func anyNear(spans []history.Span, d time.Duration, s history.Span) bool {
	return slices.ContainsFunc(spans, func(span history.Span) bool { return span.Plus(d).Overlaps(s) })
}

// lastEmptying returns the beginning of the last one that a decision within s must know of, or the zero time.
func (k counter) lastEmptying(s history.Span) (began time.Time) {
	for _, emptying := range k.Emptyings {
		if k.id.Tenant >= history.BusyTenants && emptying.To.Before(s.From) {
			began = emptying.From
		}
	}
	return began
}
