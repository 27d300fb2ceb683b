package judge

// The guarantees of a budget, against the usage table.

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// spendingFit checks that each grant counted all that was settled before it, and fitted beside that.
func spendingFit(k counter) error {
	for _, grant := range k.calls {
		if grant.Outcome != history.Granted || grant.Fallback && !k.SpentFunc {
			continue
		}
		settled, inCount := k.leastUsed(grant.Span, false)
		if most := maxDuring(k.History, k.limit, grant.Span); settled+grant.Estimate > most {
			return fmt.Errorf("granted %d more with %d of %d spent:%s", grant.Estimate, settled, most, k.Describe(grant))
		}
		// An event gives the likely usage, which leaves out what may have been counted twice.
		if grant.Method == history.Spend && k.inCount[grant] {
			inCount += grant.Estimate
		}
		if grant.Counted < settled-inCount && !grant.Fallback {
			return fmt.Errorf("counted %d with %d spent:%s", grant.Counted, settled-inCount, k.Describe(grant))
		}
	}
	return nil
}

// untoldFit checks that, where estimates are upper bounds, nothing over the limit goes untold: at no moment
// may the rows of the calls that were not told of an overrun add up to more than the limit.
func untoldFit(k counter) error {
	if !k.reseeded() || slices.ContainsFunc(k.calls, func(c *history.Create) bool { return k.runs[c.Row].Used > c.Estimate }) {
		return nil
	}
	untold := k.where(func(c *history.Create) bool { return k.runs[c.Row].Used > 0 && k.mustBeTold(c) && !k.told(c) })
	slices.SortFunc(untold, func(a, b *history.Create) int { return k.settledBy(a).Compare(k.settledBy(b)) })
	var lastAsked time.Time
	used := make(map[time.Time]int64) // by the start of the period
	for i, c := range untold {
		period := k.periodStart(c.From)
		used[period] += k.runs[c.Row].Used
		// Whichever of them was granted or checked last had to count all the others.
		lastAsked = latest(lastAsked, c.From)
		if most := maxDuring(k.History, k.limit, history.Span{From: lastAsked, To: k.settledBy(c)}); used[period] > most {
			return fmt.Errorf("had %d of %d used by calls that were told of no overrun. The last of them:%s",
				used[period], most, k.Describe(untold[max(0, i-11):i+1]...))
		}
	}
	return nil
}

// mustBeTold reports whether the library was in a position to check c's usage against the limit.
func (k counter) mustBeTold(c *history.Create) bool {
	switch {
	case c.Ended.IsZero() || unanswered(c) && k.killed(c):
		return false // Nobody is left to tell.
	case c.Method == history.Spend && k.inCount[c]:
		return false // It has no Commit, and a count may have missed its row.
	case maxDuring(k.History, k.limit, c.Span) == rediscaps.Unlimited && len(plansDuring(k.History, k.limit, history.Span{From: c.From, To: c.Ended})) > 1:
		return false // It had no reservation when a limit came.
	}
	return k.periodStart(c.From).Equal(k.periodStart(c.Ended.Add(2 * clockStep)))
}

// told reports whether c got ErrOverrun, or was settled late and its worker's observer has heard of one since.
func (k counter) told(c *history.Create) bool {
	return c.Overrun || unanswered(c) && slices.ContainsFunc(k.Notices, func(n history.Notice) bool {
		return n.What == history.Overran && n.Limit == k.limit.Name && n.Tenant == k.id.Tenant && n.Worker == c.Worker && !n.At.Before(k.runs[c.Row].To)
	})
}

// underWayAtCount returns the calls that had only one of their row and their charge at a count of the usage
// table. A count forgives such calls by their sum, so a Spend whose row is late can be taken off in another's place.
func (k counter) underWayAtCount() map[*history.Create]bool {
	if !k.reseeded() {
		return nil
	}
	counts := slices.Concat(k.Kills, k.Losses) // A killed worker's last count may not be in the history.
	for _, r := range k.Recounts {
		if r.Tenant == k.id.Tenant || r.Tenant == history.All {
			counts = append(counts, r.Span)
		}
	}
	calls := make(map[*history.Create]bool)
	for _, c := range k.calls {
		whole := history.Span{From: c.From, To: c.Ended}
		if c.Outcome == history.Granted && (unanswered(c) || anyNear(counts, 0, whole) || anyNear(k.Rollbacks, 0, whole)) {
			calls[c] = true
		}
	}
	return calls
}

// mostSpent returns all that a budget can have been charged by the end of s. With a usage table that is the
// table's sum, plus the charges that have no row and those that mayCountTwice.
func (k counter) mostSpent(s history.Span) (used int64) {
	start := k.periodStart(s.From)
	for _, c := range k.calls {
		if c.Outcome == history.Refused || c.From.After(s.To) {
			continue
		}
		run, charge := k.runs[c.Row], k.charge(c)
		switch {
		case c.Outcome != history.Granted:
			charge = 0
		case c.Ended.IsZero(): // It was killed, perhaps after its Commit.
			charge = max(charge, run.Used)
		case c.Ended.Before(start.Add(-clockStep)):
			continue
		}
		if used += charge; k.reseeded() {
			used += max(0, run.Used-charge)
		}
		if k.mayCountTwice(c) {
			used += max(charge, c.Estimate)
		}
	}
	if slices.ContainsFunc(k.calls, func(c *history.Create) bool { return c.Method == history.Spend }) {
		used += int64(len(k.Kills)) * history.Callers * history.MostTokens // Their Spends may be in no report.
	}
	return used
}

// mayCountTwice reports whether c's charge may have run as an outage began, with its reply lost, and been
// retried or taken back only after Lease. Redis has no record of it by then.
func (k counter) mayCountTwice(c *history.Create) bool {
	write := history.Span{From: k.runs[c.Row].To, To: c.Ended}
	switch {
	case c.Method == history.Spend && degraded(c):
		write = c.Span
	case !c.Unsettled || c.Method == history.Spend:
		return false
	}
	begins := func(outage history.Span) bool {
		return write.Overlaps(history.Span{From: outage.From.Add(-history.Timeout), To: outage.From})
	}
	return k.deliveries.OfCreate(c).Sub(write.From) > history.Lease &&
		(slices.ContainsFunc(k.Outages, func(o history.Outage) bool { return !o.Failure.SparesRedis() && o.Hits(c.Call) && begins(o.Span) }) ||
			slices.ContainsFunc(k.Stalls, func(stall history.Stall) bool { return begins(stall.Span) }))
}

// recorded returns what SpentFunc gives at the end.
func (k counter) recorded() (used int64) {
	for _, c := range k.calls {
		if run := k.runs[c.Row]; run.To.After(k.NewPeriod) {
			used += run.Used
		}
	}
	return used
}

// streamed returns what renewals had stored for calls that never ended, and that Redis has not lost since.
func (k counter) streamed() (used int64) {
	for _, c := range k.calls {
		if c.Stored && c.Ended.IsZero() && c.From.After(k.NewPeriod) && k.restarts(history.Span{From: c.From, To: never}) == 0 {
			used += c.Progress
		}
	}
	return used
}

// offTable returns the distance between each counter's last reading and its usage table, summed.
func offTable(h *history.History, limit rediscaps.Limit) (off int64) {
	for _, k := range countersOf(h, limit) {
		for _, r := range k.readings() {
			if r.Refreshed && k.reseeded() {
				off += max(r.Used-k.recorded(), k.recorded()-r.Used)
			}
		}
	}
	return off
}
