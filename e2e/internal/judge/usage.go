package judge

// The guarantees of budgets, and of the numbers that Counters gives. Both rest on the least and the most
// that a counter may hold, going by the database's record of what each run used.

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// inFlightTokens is more than all calls that run at one time can have reserved or used.
const inFlightTokens = 3 * history.Callers * history.MostTokens

// spendingFit checks that each grant counted all that was settled before it, and fitted beside that.
func spendingFit(k counter) error {
	for _, grant := range k.calls {
		if grant.Outcome != history.Granted || grant.Fallback && !k.SpentFunc {
			continue
		}
		settled := k.leastUsed(grant.Span)
		if most := maxDuring(k.History, k.limit, grant.Span); settled+grant.Estimate > most {
			return fmt.Errorf("granted %d more with %d of %d spent:%s", grant.Estimate, settled, most, k.Describe(grant))
		}
		if grant.Counted < settled && !grant.Fallback {
			return fmt.Errorf("counted %d with %d spent:%s", grant.Counted, settled, k.Describe(grant))
		}
	}
	return nil
}

// readingsFit checks what Counters said when no call was running.
func readingsFit(k counter) error {
	for _, r := range k.Readings {
		if r.Limit != k.limit.Name || r.Counter(k.limit) != k.id || !r.Final && !k.quiet(r.Span) {
			continue
		}
		if r.Reserved > 0 && !k.unseenCharges(history.Span{To: r.To}) {
			return fmt.Errorf("had %d reserved at %s, with nothing running", r.Reserved, k.Clock(r.From))
		}
		if !history.IsSum(k.limit) {
			continue
		}
		least := k.leastUsed(r.Span)
		if r.Final && k.reseeded() { // It follows a Refresh.
			least = k.recorded()
		}
		if most, known := k.mostUsed(r.Span); r.Used+r.Reserved < least || known && r.Used > most {
			return fmt.Errorf("had %d used at %s, and the record allows %d to %d", r.Used, k.Clock(r.From), least, most)
		}
	}
	return nil
}

// quiet reports whether all calls had ended long enough before s for their blocks to be back.
func (k counter) quiet(s history.Span) bool {
	s.From = s.From.Add(-k.Prefetch - history.Timeout)
	return !stalled(k.History, s) && !slices.ContainsFunc(k.calls, func(c *history.Create) bool {
		return history.Span{From: c.Asked().From, To: latest(c.To, c.Ended)}.Overlaps(s)
	})
}

func (k counter) reseeded() bool { return k.limit.Period != "" && k.SpentFunc }

// periodStart returns the beginning of the period that t is in, or the zero time for the first.
func (k counter) periodStart(t time.Time) time.Time {
	if k.limit.Period != "" && t.After(k.NewPeriod.Add(-clockStep)) {
		return k.NewPeriod
	}
	return time.Time{}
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

// charge returns what a granted call costs once it is settled.
func (k counter) charge(c *history.Create) int64 {
	switch {
	case k.limit.Unit == "":
		return 1
	case c.Reported:
		return k.runs[c.Row].Used
	case k.limit.Period != "" && c.Method != history.Spend:
		return 0 // Only work that failed does not report.
	}
	return c.Estimate
}

// leastUsed returns what Redis must know of throughout s.
func (k counter) leastUsed(s history.Span) (used int64) {
	start := k.periodStart(s.To)
	for _, c := range k.calls {
		if c.Outcome != history.Granted || c.Fallback || c.Unsettled || c.Ended.IsZero() || !c.Ended.Before(s.From) || c.From.Before(start) {
			continue
		}
		atRisk := history.Span{From: c.From, To: s.To}
		if k.reseeded() && k.runs[c.Row].Used == k.charge(c) {
			// SpentFunc has it from the end of its run. Only Spend charges before that.
			if atRisk.To = c.Ended; c.Method != history.Spend {
				atRisk = history.Span{}
			}
		}
		if k.restarts(atRisk) == 0 {
			used += k.charge(c)
		}
	}
	if k.reseeded() && anyNear(k.Rollbacks, 0, history.Span{To: s.To}) {
		used -= 2 * inFlightTokens // What only SpentFunc knows of is short by the estimates in flight at the last recount.
	}
	return used
}

// mostUsed returns all that Redis can have been charged by the end of s. It is not known if blocks may be lost.
func (k counter) mostUsed(s history.Span) (used int64, known bool) {
	deliveries, start := NewDeliveries(k.History), k.periodStart(s.From)
	for _, c := range k.calls {
		settled := c.Outcome == history.Granted && !c.Fallback && !c.Unsettled && !c.Ended.IsZero()
		if c.Outcome == history.Refused || c.From.After(s.To) || settled && c.Ended.Before(start.Add(-clockStep)) {
			continue
		}
		most := max(k.charge(c), k.runs[c.Row].Used)
		switch {
		case k.limit.Unit == "":
			most = 1
		case !settled:
			most = history.MostTokens
		}
		used += most
		// After a loss, SpentFunc can have what is reported later.
		if k.reseeded() && (c.Fallback || anyNear(k.Losses, 0, history.Span{From: c.From, To: deliveries.OfCreate(c).Add(history.Lease)})) {
			used += most
		}
	}
	return used + int64(len(k.Kills))*inFlightTokens, k.Prefetch == 0 || !k.unseenCharges(history.Span{To: s.To})
}
