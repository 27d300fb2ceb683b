// Package judge holds a history to the library's guarantees.
package judge

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// Rows is the verdict on the rows that the database held.
type Rows struct {
	Created   int
	PeakOver  int64 // the most rows that an insert left one tenant over its limit
	FinalOver int64 // summed over the tenants, as is Withheld
	Withheld  int64 // slots still empty at the end

	// Unexcused counts the inserts that left more rows than the guarantees allow.
	Unexcused int
	Breaches  []error
}

// Limits replays the database's changes. After each insert, the rows over the limit must be no more
// than those that the guarantees let the latest grant overlook. In most runs that is none.
func Limits(h *history.History) Rows {
	var verdict Rows
	creates := make(map[int64]*history.Create)
	for _, c := range h.Creates {
		if c.Outcome == history.Granted {
			creates[c.Row] = c
		}
	}

	var rows [history.Tenants][]*history.Create
	for _, change := range h.Changes {
		live := &rows[change.Tenant]
		if !change.Inserted {
			*live = slices.DeleteFunc(*live, func(c *history.Create) bool { return c.Row == change.Row })
			continue
		}
		c := creates[change.Row]
		if c == nil { // its worker was killed before it could report
			c = &history.Create{Row: change.Row, Call: history.Call{Span: history.Span{To: change.At}}}
			creates[change.Row] = c
		}
		*live = append(*live, c)
		verdict.Created++
		verdict.PeakOver = max(verdict.PeakOver, int64(len(*live))-limitDuring(h, c.Span))
		if over := unexcused(h, *live); over > 0 {
			if verdict.Unexcused++; verdict.Unexcused == 1 {
				verdict.Breaches = append(verdict.Breaches, fmt.Errorf("tenant %d had %d rows at %s, %d more than the guarantee allows, after %+v",
					change.Tenant, len(*live), change.At.Format(time.StampMicro), over, *c))
			}
		}
	}

	limit := h.Plans[len(h.Plans)-1].Max
	for tenant := range history.Tenants {
		over := int64(len(rows[tenant])) - limit
		verdict.FinalOver += max(over, 0)
		verdict.Withheld += max(-over, 0)
		if err := confirmedFit(h, tenant, creates); err != nil {
			verdict.Breaches = append(verdict.Breaches, err)
		}
	}
	if verdict.Withheld > 0 {
		verdict.Breaches = append(verdict.Breaches, fmt.Errorf("%d slots were still withheld when all was calm", verdict.Withheld))
	}
	return verdict
}

// limitDuring returns the highest limit that may have been in force at some moment of s.
func limitDuring(h *history.History, s history.Span) (limit int64) {
	for i, plan := range h.Plans {
		replaced := i+1 < len(h.Plans) && h.Plans[i+1].Change.To.Before(s.From)
		if !replaced && !plan.Change.From.After(s.To) {
			limit = max(limit, plan.Max)
		}
	}
	return limit
}

// unexcused returns by how much a tenant's rows exceed the guarantee. Whichever of them was granted
// last had to count all the others, except those that it was allowed to overlook.
func unexcused(h *history.History, rows []*history.Create) int64 {
	lastAsked := slices.MaxFunc(rows, func(a, b *history.Create) int { return a.From.Compare(b.From) }).From
	least := int64(len(rows))
	for _, grant := range rows {
		if grant.To.Before(lastAsked) {
			continue // it cannot have been the last
		}
		over := int64(len(rows)) - limitDuring(h, grant.Span)
		for _, other := range rows {
			if over > 0 && other != grant && mayOverlook(h, grant, other) {
				over--
			}
		}
		least = min(least, over)
	}
	return least
}

// mayOverlook is the table of guarantees: it reports whether grant was allowed not to count other.
func mayOverlook(h *history.History, grant, other *history.Create) bool {
	if grant.Fallback {
		// Redis is down: creates in flight in other processes, or from before the outage.
		return other.InFlight().Overlaps(grant.Span) && (other.Worker != grant.Worker || !other.Fallback)
	}
	if other.Fallback {
		// After recovery: what the outage admitted, until the process that did so reaches Redis.
		return grant.From.Before(TellsRedisBy(h, other))
	}
	if expiry := other.From.Add(history.Lease); !other.Renewing && other.Landed.After(expiry) && grant.To.After(expiry) {
		return true // It outlived its lease.
	}
	// It was in flight when Redis forgot it.
	return slices.ContainsFunc(h.Losses, func(loss history.Span) bool {
		return other.InFlight().Overlaps(loss) && grant.To.After(loss.From)
	})
}

// TellsRedisBy returns the time by which Redis must know of a create that was granted without it.
func TellsRedisBy(h *history.History, c *history.Create) time.Time {
	reachable := c.Ended
	for _, outage := range h.Outages {
		if outage.From.Before(reachable) && outage.To.After(reachable) {
			reachable = outage.To
		}
	}
	return reachable.Add(history.Recovery)
}

// confirmedFit checks "none beyond the limit once those given ErrOverrun are undone", and not only at
// the end: at no moment may the rows whose Commit returned nil exceed the limit.
func confirmedFit(h *history.History, tenant history.Tenant, creates map[int64]*history.Create) error {
	deleted := make(map[int64]time.Time)
	var confirmed []*history.Create
	for _, change := range h.Changes {
		switch c := creates[change.Row]; {
		case change.Tenant != tenant:
		case !change.Inserted:
			deleted[change.Row] = change.At
		case !tenant.Strict() && (c.Fallback || len(h.Outages) > 0):
			return nil // Without RequireRedis, this is not promised across an outage.
		case c.Confirmed:
			confirmed = append(confirmed, c)
		}
	}
	slices.SortFunc(confirmed, func(a, b *history.Create) int { return a.Ended.Compare(b.Ended) })

	var live []*history.Create
	for _, c := range confirmed {
		live = slices.DeleteFunc(append(live, c), func(row *history.Create) bool {
			at, ok := deleted[row.Row]
			return ok && !at.After(c.Ended)
		})
		if limit := limitDuring(h, history.Span{To: c.Ended}); int64(len(live)) > limit {
			return fmt.Errorf("tenant %d had %d rows that Commit had confirmed, with a limit of %d, after %+v", tenant, len(live), limit, *c)
		}
	}
	return nil
}
