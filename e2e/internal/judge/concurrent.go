package judge

// The guarantees of a concurrent limit.

import (
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// runningFit goes through the database's runs. As each begins, those running beyond Max must be no more than
// the latest grant could overlook: runs whose slots Redis had lost, had let expire, or never gave.
func runningFit(k counter) error {
	mayOverlook := func(grant, other *history.Create) bool {
		held := history.Span{From: other.From, To: k.runs[other.Row].To}
		return grant.Fallback || other.Fallback || lostBefore(k.History, held, grant) || outlivedLease(k.History, held, other, grant)
	}
	grants := k.where(k.ran)
	slices.SortFunc(grants, func(a, b *history.Create) int { return k.runs[a.Row].From.Compare(k.runs[b.Row].From) })
	var running []*history.Create
	for _, c := range grants {
		began := k.runs[c.Row].From
		running = append(slices.DeleteFunc(running, func(other *history.Create) bool { return !k.runs[other.Row].To.After(began) }), c)
		if over := unexcused(k.History, k.limit, running, mayOverlook); over > 0 {
			return fmt.Errorf("had %d running at %s, %d more than the guarantee allows:%s", len(running), k.Clock(began), over, k.Describe(running...))
		}
	}
	return nil
}

// refusedWhenBusy checks that each refusal met enough holders. So Commit and Cancel free a slot at once, and
// a killed holder's is back after Lease.
func refusedWhenBusy(k counter) error {
	for _, refusal := range k.refusals() {
		var holders int64
		for _, c := range k.calls {
			if k.mayCharge(c) && (history.Span{From: c.From, To: latest(c.To, c.Ended)}).Overlaps(refusal.Span) {
				holders++
			}
		}
		least := minDuring(k.History, k.limit, refusal.Span)
		leased := history.Span{From: refusal.From.Add(-history.Lease - history.Timeout), To: refusal.To}
		if holders < least && !k.troubled(leased) && !k.repeatedAfterRefusal(leased) && !k.killedHolding(leased) {
			return fmt.Errorf("refused with only %d of %d running:%s", holders, least, k.Describe(refusal))
		}
	}
	return nil
}

// killedHolding reports whether a worker that was killed may have taken or renewed a slot within s. Its
// last calls are not in the history, and may have been waiting for some time.
func (k counter) killedHolding(s history.Span) bool {
	return anyNear(k.Kills, 0, s) || slices.ContainsFunc(k.Kills, func(kill history.Span) bool {
		return kill.From.After(s.To) && (kill.From.Sub(s.To) < history.Lease+history.Recovery || stalled(k.History, s))
	})
}
