package judge

// The guarantees of a cap.

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

type capJudge struct {
	*history.History
	limit      rediscaps.Limit
	deliveries Deliveries
	creates    map[int64]*history.Create // by row
	fallbacks  map[limiterID][]*history.Create
	mixed      map[int64]bool // by row: it fell back, but Redis may have decided it after all
}

// checkCap replays the database's changes. After each insert, a counter's rows over the limit must be no
// more than those that the guarantees let the latest grant overlook. In most runs that is none.
func checkCap(h *history.History, limit rediscaps.Limit, verdict *Rows) {
	j := capJudge{History: h, limit: limit, deliveries: NewDeliveries(h), creates: createsByRow(h)}
	j.sortFallbacks()
	var first error
	rows := make(map[history.Counter][]*history.Create)
	for _, change := range h.Changes {
		counter, c := change.Counter(limit), j.creates[change.Row]
		if c == nil {
			verdict.Breaches = append(verdict.Breaches, fmt.Errorf("a row was never granted: %+v", change))
			return
		}
		if !change.Inserted {
			rows[counter] = slices.DeleteFunc(rows[counter], func(row *history.Create) bool { return row == c })
			continue
		}
		live := append(rows[counter], c) //nolint:gocritic // stored on the next line
		rows[counter] = live
		// The plan may have been raised between a slow create's grant and its insert.
		verdict.PeakOver = max(verdict.PeakOver, int64(len(live))-maxDuring(h, limit, history.Span{From: c.From, To: change.At}))
		if over := unexcused(h, limit, live, j.mayOverlook); over > 0 {
			if verdict.Unexcused++; first == nil {
				first = fmt.Errorf("%s %+v had %d rows at %s, %d more than the guarantee allows. The last of them:%s",
					limit.Name, counter, len(live), h.Clock(change.At), over, h.Describe(live[max(0, len(live)-12):]...))
				verdict.Breaches = append(verdict.Breaches, first)
			}
		}
	}
	for _, live := range rows {
		verdict.FinalOver += max(int64(len(live))-lastMax(h, limit), 0)
	}
	for _, check := range []func() error{j.confirmedFit, j.turnsTaken, j.outageOverrunsTold} {
		if err := check(); err != nil {
			verdict.Breaches = append(verdict.Breaches, err)
		}
	}
}

// createsByRow fills in Landed for the creates of killed workers: a change is visible before the next begins.
func createsByRow(h *history.History) map[int64]*history.Create {
	creates := make(map[int64]*history.Create)
	for _, c := range h.Creates {
		if c.Outcome == history.Granted {
			creates[c.Row] = c
		}
	}
	for i, change := range h.Changes {
		if c := creates[change.Row]; c != nil && c.Landed.IsZero() {
			c = new(*c)
			c.Landed = h.Changes[min(i+1, len(h.Changes)-1)].At
			creates[change.Row] = c
		}
	}
	return creates
}

// unexcused returns by how much a counter's rows exceed the guarantee. Whichever of them was granted
// last had to count all the others, except those that it was allowed to overlook.
func unexcused(h *history.History, limit rediscaps.Limit, rows []*history.Create, mayOverlook func(grant, other *history.Create) bool) int64 {
	lastAsked := slices.MaxFunc(rows, func(a, b *history.Create) int { return a.From.Compare(b.From) }).From
	least := int64(len(rows))
	for _, grant := range rows {
		if grant.To.Before(lastAsked) {
			continue // it cannot have been the last
		}
		over := int64(len(rows)) - maxDuring(h, limit, grant.Span)
		for _, other := range rows {
			if over > 0 && other != grant && mayOverlook(grant, other) {
				over--
			}
		}
		least = min(least, over)
	}
	return least
}

// mayOverlook is the table of guarantees: it reports whether grant was allowed not to count other.
func (j capJudge) mayOverlook(grant, other *history.Create) bool {
	if j.wasUnlimited(other) && !j.recountedSince(other, grant) {
		return true // It held no reservation, so its end tells Redis nothing.
	}
	if freed := other.GaveUp.Add(history.Linger); !other.GaveUp.IsZero() && other.Landed.After(freed) && grant.To.After(freed) && !j.recountedSince(other, grant) {
		return true // It landed after the time for which its slot was kept.
	}
	if grant.Lead > 0 && slices.ContainsFunc(j.Losses, func(loss history.Span) bool { return loss.Overlaps(grant.Span) && other.To.After(loss.From) }) {
		return true // It may be from a block that Redis had lost by the time that it granted other.
	}
	if grant.Fallback && other.InFlight().Overlaps(grant.Span) {
		// Redis is down, and a process knows only of the creates that it has itself granted since.
		if other.Worker != grant.Worker || !other.Fallback || j.mayBeMixed(other) || outlivedLease(j.History, other.InFlight(), other, grant) {
			return true
		}
	}
	if grant.Fallback && !j.mayBeMixed(grant) {
		return false
	}
	// Redis decides, and may have no reservation for other. That lasts until other has ended and its
	// process has reached Redis, or RefreshEvery has passed.
	unreserved := other.Fallback || outlivedLease(j.History, other.InFlight(), other, grant) || lostBefore(j.History, other.InFlight(), grant)
	endedHere := other.Worker == grant.Worker && other.Lead == 0 && other.GaveUp.IsZero() && !other.Ended.IsZero() && other.Ended.Before(grant.From)
	return unreserved && !endedHere && !j.recountedSince(other, grant) && grant.From.Before(j.deliveries.OfCreate(other))
}

// outlivedLease reports whether other's lease may have ended within held, and before grant was decided.
func outlivedLease(h *history.History, held history.Span, other, grant *history.Create) bool {
	expiry := other.From.Add(history.Lease)
	// A block is renewed in the background, so its draws do not hear of a renewal that fails.
	renewed := other.Renewing && (other.Lead == 0 || !cutOff(h, other.Call, held))
	return !renewed && held.To.After(expiry) && grant.To.After(expiry)
}

// lostBefore reports whether Redis may have lost what was held, before grant was decided.
func lostBefore(h *history.History, held history.Span, grant *history.Create) bool {
	return slices.ContainsFunc(h.Losses, func(loss history.Span) bool { return held.Overlaps(loss) && grant.To.After(loss.From) })
}

// wasUnlimited reports whether c may have been granted without a limit, and been in flight when one came.
func (j capJudge) wasUnlimited(c *history.Create) bool {
	return maxDuring(j.History, j.limit, c.Span) == rediscaps.Unlimited && len(plansDuring(j.History, j.limit, c.InFlight())) > 1
}

// recountedSince reports whether grant must have gone by a count that began after other had landed.
func (j capJudge) recountedSince(other, grant *history.Create) bool {
	return grant.From.Sub(other.Landed) > j.RefreshEvery && len(failuresNear(j.History, grant.Span)) == 0 || j.sawOutageSince(other, grant)
}

// confirmedFit checks "none beyond the limit once those given ErrOverrun are undone", and not only at
// the end: at no moment may the rows whose Commit returned nil exceed the limit.
func (j capJudge) confirmedFit() error {
	// Without RequireRedis, this is not promised across an outage.
	outage := len(j.Outages) > 0 || slices.ContainsFunc(j.Creates, func(c *history.Create) bool { return c.Fallback })
	deleted := make(map[int64]time.Time)
	var confirmed []*history.Create
	for _, change := range j.Changes {
		if c := j.creates[change.Row]; !change.Inserted {
			deleted[change.Row] = change.At
		} else if c.Confirmed && (c.Tenant.Strict() || !outage) {
			confirmed = append(confirmed, c)
		}
	}
	slices.SortFunc(confirmed, func(a, b *history.Create) int { return a.Ended.Compare(b.Ended) })

	rows := make(map[history.Counter][]*history.Create)
	for _, c := range confirmed {
		counter := c.Owner().Counter(j.limit)
		live := slices.DeleteFunc(append(rows[counter], c), func(row *history.Create) bool {
			at, ok := deleted[row.Row]
			return ok && !at.After(c.Ended)
		})
		rows[counter] = live
		if most := j.maxEver(c.Ended); int64(len(live)) > most {
			return fmt.Errorf("%s %+v had %d rows that Commit had confirmed, with a limit of %d:%s", j.limit.Name, counter, len(live), most, j.Describe(live...))
		}
	}
	return nil
}

// maxEver returns the highest Max up to t. Rows stay when a limit is lowered.
func (j capJudge) maxEver(t time.Time) int64 {
	return maxDuring(j.History, j.limit, history.Span{To: t})
}
