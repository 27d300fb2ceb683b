package judge

// The guarantees of the numbers that Counters gives. They rest on the least and the most that a counter
// may hold, going by the database's record of what each run used.

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// inFlightTokens is more than all calls that run at one time can have reserved or used.
const inFlightTokens = 3 * history.Callers * history.MostTokens

// readingsFit checks what Counters said when no call was running.
func readingsFit(k counter) error {
	for _, r := range k.readings() {
		if r.Reserved > 0 && !k.unseenCharges(history.Span{To: r.To}) {
			return fmt.Errorf("had %d reserved at %s, with nothing running", r.Reserved, k.Clock(r.From))
		}
		if !history.IsSum(k.limit) {
			continue
		}
		least, _ := k.leastUsed(r.Span, r.Final)
		switch {
		case r.Refreshed && k.reseeded():
			least = k.recorded()
		case r.Refreshed:
			least += k.streamed()
		}
		if most, known := k.mostUsed(r.Span); r.Used+r.Reserved < least || known && r.Used > most {
			return fmt.Errorf("had %d used at %s, and the record allows %d to %d", r.Used, k.Clock(r.From), least, most)
		}
	}
	return nil
}

// readings returns those of this counter that were taken while no call was running.
func (k counter) readings() []history.Reading {
	return slices.DeleteFunc(slices.Clone(k.Readings), func(r history.Reading) bool {
		return r.Limit != k.limit.Name || r.Counter(k.limit) != k.id || !r.Final && !k.quiet(r.Span)
	})
}

// quiet reports whether all calls had ended long enough before s for their blocks to be back.
func (k counter) quiet(s history.Span) bool {
	s.From = s.From.Add(-k.Prefetch - history.Timeout)
	return !stalled(k.History, s) && !slices.ContainsFunc(k.calls, func(c *history.Create) bool {
		return history.Span{From: c.Asked().From, To: latest(c.To, c.Ended)}.Overlaps(s)
	})
}

func (k counter) reseeded() bool { return history.IsBudget(k.limit) && k.SpentFunc }

// periodStart returns the beginning of the period that t is in, or the zero time for the first.
func (k counter) periodStart(t time.Time) time.Time {
	if history.IsBudget(k.limit) && t.After(k.NewPeriod.Add(-clockStep)) {
		return k.NewPeriod
	}
	return time.Time{}
}

// charge returns what a granted call costs once it is settled.
func (k counter) charge(c *history.Create) int64 {
	switch {
	case k.limit.Unit == "":
		return 1
	case c.Reported:
		return k.runs[c.Row].Used
	case c.Progress > 0:
		return c.Progress
	case history.IsBudget(k.limit) && c.Method != history.Spend:
		return 0 // Only work that failed does not report.
	}
	return c.Estimate
}

// unanswered reports whether c's usage may have stayed in its process when c ended.
func unanswered(c *history.Create) bool { return c.Fallback || c.Unsettled }

func (k counter) killed(c *history.Create) bool { return slices.Contains(k.Killed, c.Worker) }

// settledBy returns the time by which Redis must have the usage of a call that has ended.
func (k counter) settledBy(c *history.Create) time.Time {
	if unanswered(c) {
		return k.deliveries.OfCreate(c)
	}
	return c.Ended
}

// leastUsed returns what Redis must know of throughout s, and the part of it that was under way at a count.
// A process keeps its usage through an outage of any length, so once drained it has sent all of it.
func (k counter) leastUsed(s history.Span, drained bool) (used, inCount int64) {
	start := k.periodStart(s.To)
	for _, c := range k.calls {
		if c.Outcome != history.Granted || c.Ended.IsZero() || c.From.Before(start) || c.Fallback && !history.IsBudget(k.limit) {
			continue
		}
		if !k.settledBy(c).Before(s.From) && (!drained || k.killed(c)) {
			continue
		}
		charge := k.charge(c)
		switch {
		case !k.reseeded():
			if k.restarts(history.Span{From: c.From, To: s.To}) > 0 {
				continue
			}
		case c.Method == history.Spend && k.inCount[c]:
			continue // Its row is written after its charge.
		default:
			charge = min(charge, k.runs[c.Row].Used) // Whatever Redis loses, SpentFunc has.
		}
		if used += charge; k.inCount[c] {
			inCount += charge
		}
	}
	return used, inCount
}

// mostUsed returns all that Redis can have been charged by the end of s. It is not known if blocks may be lost.
func (k counter) mostUsed(s history.Span) (used int64, known bool) {
	known = k.Prefetch == 0 || !k.unseenCharges(history.Span{To: s.To})
	if history.IsBudget(k.limit) {
		return k.mostSpent(s), known
	}
	for _, c := range k.calls {
		switch {
		case c.Outcome == history.Refused || c.From.After(s.To):
		case k.limit.Unit == "":
			used++
		case c.Outcome != history.Granted || unanswered(c) || c.Ended.IsZero():
			used += history.MostTokens
		default:
			used += max(k.charge(c), k.runs[c.Row].Used)
		}
	}
	return used + int64(len(k.Kills))*inFlightTokens, known
}
