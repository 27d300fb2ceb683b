package judge

// Which Max a decision may have gone by.

import (
	"cmp"
	"slices"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// plansOf returns the limit's plans in order, beginning with the one in its definition.
func plansOf(h *history.History, limit rediscaps.Limit) []history.Plan {
	plans := []history.Plan{{Max: limit.Max}}
	for _, plan := range h.Plans {
		if plan.Limit == limit.Name {
			plans = append(plans, plan)
		}
	}
	return plans
}

func lastMax(h *history.History, limit rediscaps.Limit) int64 {
	plans := plansOf(h, limit)
	return plans[len(plans)-1].Max
}

// plansDuring returns the plans that a decision within s may have gone by.
func plansDuring(h *history.History, limit rediscaps.Limit, s history.Span) (possible []history.Plan) {
	for _, plan := range plansOf(h, limit) {
		if plan.Change.From.After(s.To) {
			break
		}
		if replacesEarlier(h, plan, s) {
			possible = nil
		}
		possible = append(possible, plan)
	}
	return possible
}

// maxDuring returns the highest Max that a decision within s may have gone by.
func maxDuring(h *history.History, limit rediscaps.Limit, s history.Span) (highest int64) {
	for _, plan := range plansDuring(h, limit, s) {
		highest = max(highest, plan.Max)
	}
	return highest
}

// minDuring returns the lowest.
func minDuring(h *history.History, limit rediscaps.Limit, s history.Span) int64 {
	return slices.MinFunc(plansDuring(h, limit, s), func(a, b history.Plan) int { return cmp.Compare(a.Max, b.Max) }).Max
}

// replacesEarlier reports whether a decision within s must know of the plan: after a Refresh, or else
// after RefreshEvery if MaxFunc answers. A failing Counter only delays that by the pause between recounts.
func replacesEarlier(h *history.History, plan history.Plan, s history.Span) bool {
	if plan.Refreshed {
		return plan.Change.To.Before(s.From)
	}
	due := plan.Change.To.Add(h.RefreshEvery)
	return due.Before(s.From) && !slices.ContainsFunc(failuresNear(h, s), func(f history.CallbackFailure) bool {
		return !f.CounterOnly || s.From.Before(due.Add(history.RecheckAfter+2*f.Length()))
	})
}

// failuresNear returns the failed recounts that may have left a decision within s with numbers older
// than RefreshEvery. A stalled or killed worker may have had one that it never reported.
func failuresNear(h *history.History, s history.Span) (near []history.CallbackFailure) {
	add := func(f history.CallbackFailure) {
		if f.Plus(history.RecheckAfter + history.Timeout).Overlaps(s) {
			near = append(near, f)
		}
	}
	for _, f := range h.CallbackFailures {
		add(f)
	}
	for _, stall := range h.Stalls {
		add(history.CallbackFailure{Span: stall.Span})
	}
	for _, kill := range h.Kills {
		add(history.CallbackFailure{Span: kill})
	}
	return near
}
