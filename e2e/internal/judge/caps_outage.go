package judge

// The guarantees of a cap in an outage, and after one.

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// outageShare is the part of a cap's room that a process may have in flight without Redis.
const outageShare = 16

func limiterOf(c *history.Create) limiterID { return limiterID{c.Worker, c.Tenant.Strict()} }

// sortFallbacks finds the calls that fell back. One that waited for its turn behind another goes back
// to Redis if the outage has ended by then.
func (j *capJudge) sortFallbacks() {
	j.fallbacks, j.mixed = make(map[limiterID][]*history.Create), make(map[int64]bool)
	for _, c := range j.Creates {
		if c.Fallback {
			j.fallbacks[limiterOf(c)] = append(j.fallbacks[limiterOf(c)], c)
		}
	}
	shared := j.Has(func(l rediscaps.Limit) bool { return l.Global && history.IsCap(l) })
	for _, calls := range j.fallbacks {
		for _, c := range calls {
			if c.Outcome != history.Granted || len(j.outagesAround(c, history.RedisDown, history.RedisReadOnly)) > 0 {
				continue
			}
			j.mixed[c.Row] = slices.ContainsFunc(calls, func(other *history.Create) bool {
				turn := history.Span{From: other.From, To: other.To.Add(history.Linger)}
				return other != c && (shared || other.Tenant == c.Tenant) && turn.Overlaps(c.Span)
			})
		}
	}
}

func (j capJudge) mayBeMixed(c *history.Create) bool { return c.Mixed || j.mixed[c.Row] }

// outagesAround returns those with one of the failures that hit c from its beginning to its answer.
func (j capJudge) outagesAround(c *history.Create, failures ...history.Failure) []history.Outage {
	return slices.DeleteFunc(slices.Clone(j.Outages), func(o history.Outage) bool {
		return !slices.Contains(failures, o.Failure) || !o.Hits(c.Call) || !o.Contains(c.Span)
	})
}

// sawOutageSince reports whether grant's process met an outage of grant's server after other had landed.
// It then trusts no count from before the end of that outage, on any counter.
func (j capJudge) sawOutageSince(other, grant *history.Create) bool {
	return slices.ContainsFunc(j.fallbacks[limiterOf(grant)], func(c *history.Create) bool {
		return c.From.After(other.Landed) && c.To.Before(grant.From) &&
			slices.ContainsFunc(j.outagesAround(c, history.RedisDown), func(o history.Outage) bool {
				return o.Tenants == nil || o.Hits(grant.Call) && !j.limit.Global
			})
	})
}

// grantedAlone reports whether c's row was granted by the callbacks and nothing else.
func (j capJudge) grantedAlone(c *history.Create) bool {
	return c.Fallback && !c.Landed.IsZero() && !j.mayBeMixed(c)
}

// turnsTaken checks that no process had more than its share of a cap in flight without Redis. A create
// stops counting towards that after Linger.
func (j capJudge) turnsTaken() error {
	for _, calls := range j.fallbacks {
		grants := slices.DeleteFunc(slices.Clone(calls), func(c *history.Create) bool { return !j.grantedAlone(c) })
		for _, c := range grants {
			holders := slices.DeleteFunc(slices.Clone(grants), func(other *history.Create) bool {
				return other.Owner().Counter(j.limit) != c.Owner().Counter(j.limit) ||
					other.To.After(c.To) || !c.To.Before(other.Landed) || c.To.Sub(other.From) >= history.Linger
			})
			most := maxDuring(j.History, j.limit, history.Span{From: c.To.Add(-history.Linger), To: c.To})
			if share := max(1, most/outageShare); int64(len(holders)) > share {
				return fmt.Errorf("%s had %d creates of one process in flight without Redis, whose share is %d:%s",
					j.limit.Name, len(holders), share, j.Describe(holders...))
			}
		}
	}
	return nil
}

// outageOverrunsTold checks that a create without Redis was confirmed only if the rows fitted that were
// there from its insert to its end.
func (j capJudge) outageOverrunsTold() error {
	deleted := make(map[int64]time.Time)
	for _, change := range j.Changes {
		if !change.Inserted {
			deleted[change.Row] = change.At
		}
	}
	rows := make(map[history.Counter][]int64)
	for _, change := range j.Changes {
		if !change.Inserted {
			continue
		}
		counter, c := change.Counter(j.limit), j.creates[change.Row]
		if rows[counter] = append(rows[counter], change.Row); !c.Confirmed || !j.grantedAlone(c) {
			continue
		}
		var stayed int64
		for _, row := range rows[counter] {
			if at, ok := deleted[row]; !ok || at.After(c.Ended) {
				stayed++
			}
		}
		if most := maxDuring(j.History, j.limit, history.Span{From: c.From, To: c.Ended}); stayed > most {
			return fmt.Errorf("%s %+v had %d rows of %d when a create without Redis was confirmed:%s", j.limit.Name, counter, stayed, most, j.Describe(c))
		}
	}
	return nil
}
