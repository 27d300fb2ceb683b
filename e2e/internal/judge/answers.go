package judge

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// maxDegraded is the share of calls that may go without Redis while nothing is wrong with it. It is
// not zero because a busy machine can stall a process for longer than the timeout.
const maxDegraded = 0.25

// Answers checks that no call got an answer that its outage rules out, and that Redis decided the others.
func Answers(h *history.History) (breaches []error) {
	for _, c := range h.Creates {
		if why := wrongAnswer(h, c); why != "" {
			breaches = append(breaches, fmt.Errorf("%s:%s", why, h.Describe(c)))
			break
		}
	}
	if err := servedByRedis(h.Creates, func(c *history.Create) bool { return !disturbed(h, c.Call) && (!degraded(c) || !stalled(h, c.Span)) }); err != nil {
		breaches = append(breaches, fmt.Errorf("outside any outage, %w", err))
	}
	return breaches
}

// Outages checks that each outage was felt, and by nobody whom it did not concern. That can be told
// only while faults come one at a time.
func Outages(h *history.History) (breaches []error) {
	if err := spared(h); err != nil {
		breaches = append(breaches, fmt.Errorf("of those whom the outage did not concern, %w", err))
	}
	for _, outage := range h.Outages {
		if err := Felt(outage, h.Creates); err != nil {
			breaches = append(breaches, err)
		}
	}
	return breaches
}

// spared checks that outages of some workers or tenants left the others with Redis. They are judged
// together, since one that stands for a mending may be too short for any call to fall into it.
func spared(h *history.History) error {
	partial := slices.DeleteFunc(slices.Clone(h.Outages), func(o history.Outage) bool { return o.Workers == nil && o.Tenants == nil })
	if len(partial) == 0 {
		return nil
	}
	return servedByRedis(h.Creates, func(c *history.Create) bool {
		return slices.ContainsFunc(partial, func(o history.Outage) bool { return o.Overlaps(c.Span) && !o.Hits(c.Call) })
	})
}

func wrongAnswer(h *history.History, c *history.Create) string {
	switch {
	case c.Outcome == history.Unexpected:
		return "an error that is neither a refusal nor ErrUnavailable"
	case c.Outcome == history.Unavailable:
		return ""
	case c.Fallback && c.Tenant.Strict():
		return "decided without Redis despite RequireRedis"
	}
	for _, outage := range h.Outages {
		if !outage.Hits(c.Call) || !outage.Contains(c.Span) {
			continue
		}
		switch {
		case outage.Failure == history.BothDown:
			return "decided while Redis and the database were down"
		case c.Lead > 0 && c.Outcome == history.Refused: // Prefetch remembers Counter's refusals too.
		case outage.Failure == history.RedisDown && !c.Fallback:
			return "decided without Counter while Redis was down"
		case outage.Failure == history.RedisReadOnly && !c.Fallback && c.Outcome == history.Granted:
			return "granted without Counter while Redis took no writes"
		}
	}
	return ""
}

// Felt checks that calls got the answers that the outage calls for, so a fault that never took hold does not pass.
func Felt(outage history.Outage, creates []*history.Create) error {
	some := func(match func(*history.Create) bool) bool {
		return slices.ContainsFunc(creates, func(c *history.Create) bool {
			return outage.Overlaps(c.Span) && outage.Hits(c.Call) && match(c)
		})
	}
	if outage.Failure == history.RedisUnsteady || outage.Failure == history.WorkerFrozen {
		return nil
	}
	if !some(func(c *history.Create) bool { return c.Outcome == history.Unavailable }) {
		return fmt.Errorf("no call got ErrUnavailable in an outage of %v", outage.Length())
	}
	counterWorks := outage.Failure == history.RedisDown || outage.Failure == history.RedisReadOnly
	if counterWorks && !some(func(c *history.Create) bool { return c.Fallback && c.Outcome == history.Granted }) {
		return fmt.Errorf("nothing was granted by Counter in an outage of %v", outage.Length())
	}
	return nil
}

// disturbed reports whether the call ran during an outage or the recovery from it.
func disturbed(h *history.History, c history.Call) bool {
	return slices.ContainsFunc(h.Outages, func(outage history.Outage) bool {
		return outage.Hits(c) && outage.Plus(history.Recovery).Overlaps(c.Span)
	})
}

func degraded(c *history.Create) bool {
	return c.Fallback || c.Outcome != history.Granted && c.Outcome != history.Refused
}

func servedByRedis(creates []*history.Create, counts func(*history.Create) bool) error {
	var all, without int
	var last *history.Create
	for _, c := range creates {
		if !counts(c) {
			continue
		}
		if all++; degraded(c) {
			without++
			last = c
		}
	}
	if all == 0 {
		return errors.New("no call was made")
	}
	if float64(without) > maxDegraded*float64(all) {
		return fmt.Errorf("%d of %d calls were not decided by Redis, the last being %+v", without, all, last)
	}
	return nil
}

// Prompt checks that Redis decided again within allowed of healed. It goes by the calls that began later
// than that, and not by when the first answer came, which on a slow machine says nothing of the library.
func Prompt(h *history.History, healed time.Time, allowed time.Duration) error {
	served := make(map[route]bool)
	for _, c := range h.Creates {
		switch key := (route{c.Worker, c.Tenant}); {
		case c.From.Before(healed) || c.Tenant >= history.BusyTenants || served[key]:
		case !degraded(c):
			served[key] = true
		case c.From.After(healed.Add(allowed)) && !stalled(h, history.Span{From: healed, To: c.To}):
			return fmt.Errorf("service did not return within %v of %s:%s", allowed, h.Clock(healed), h.Describe(c))
		}
	}
	return nil
}

// stalled reports whether some worker did not run for a part of s.
func stalled(h *history.History, s history.Span) bool {
	return slices.ContainsFunc(h.Stalls, func(stall history.Stall) bool { return stall.Overlaps(s) })
}

// route is one worker's calls for one tenant.
type route struct {
	worker history.Worker
	tenant history.Tenant
}

// Recovered returns how long after healed each of the workers had had an answer from Redis for each
// busy tenant, or false if that is still to come.
func Recovered(h *history.History, workers []history.Worker, healed time.Time) (time.Duration, bool) {
	first := make(map[route]time.Duration)
	for _, c := range h.Creates {
		key, after := route{c.Worker, c.Tenant}, c.To.Sub(healed)
		if known, ok := first[key]; c.From.After(healed) && !degraded(c) && (!ok || after < known) {
			first[key] = after
		}
	}
	var slowest time.Duration
	for _, worker := range workers {
		for tenant := range history.BusyTenants {
			after, ok := first[route{worker, tenant}]
			if !ok {
				return 0, false
			}
			slowest = max(slowest, after)
		}
	}
	return slowest, true
}
