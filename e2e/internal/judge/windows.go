package judge

// The guarantees of a fixed window.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

func isWindow(limit rediscaps.Limit) bool { return limit.Window > 0 }

// checkWindow checks that no counter admitted too much, and none refused while it had room. The database
// does not know when a create was granted, so this goes by the workers' reports.
func checkWindow(h *history.History, limit rediscaps.Limit, verdict *Rows) {
	calls := make(map[history.Counter][]*history.Create)
	for _, c := range h.Creates {
		counter := c.Owner().Counter(limit)
		calls[counter] = append(calls[counter], c)
	}
	for _, check := range []func(*history.History, rediscaps.Limit, []*history.Create) error{admittedFit, refusedWhenFull} {
		for counter, calls := range calls {
			if err := check(h, limit, calls); err != nil {
				verdict.Breaches = append(verdict.Breaches, fmt.Errorf("%s %+v %w", limit.Name, counter, err))
				break
			}
		}
	}
}

// admittedFit checks every stretch of time: it can touch one window that was open before it, one more for
// each Window that begins in it, and a new one after each loss of data. A FailOpen window is skipped in an outage.
func admittedFit(h *history.History, limit rediscaps.Limit, calls []*history.Create) error {
	grants := slices.DeleteFunc(slices.Clone(calls), func(c *history.Create) bool { return c.Outcome != history.Granted || c.Fallback })
	slices.SortFunc(grants, func(a, b *history.Create) int { return a.To.Compare(b.To) })
	plans := make(map[*history.Create]int64)
	for _, c := range grants {
		plans[c] = maxDuring(h, limit, c.Span)
	}
	restarts := slices.Concat(h.Losses, h.Rollbacks) // An old snapshot also brings back the window that was open.
	for i, first := range grants {
		var admitted, most int64
		for _, last := range grants[i:] {
			if last.From.Before(first.From) {
				continue
			}
			admitted, most = admitted+1, max(most, plans[last])
			stretch := history.Span{From: first.From, To: last.To}
			windows := 2 + int64(stretch.Length()/(limit.Window-clockStep))
			for _, loss := range restarts {
				if loss.Overlaps(stretch) {
					windows++
				}
			}
			if (admitted-1)/windows >= most {
				return fmt.Errorf("admitted %d from %s to %s, in at most %d windows of %d", admitted, h.Clock(stretch.From), h.Clock(stretch.To), windows, most)
			}
		}
	}
	return nil
}

// clockStep allows for Redis keeping time in whole milliseconds.
const clockStep = 2 * time.Millisecond

// refusedWhenFull checks that each refusal follows enough calls to fill the window, so that none was charged twice.
func refusedWhenFull(h *history.History, limit rediscaps.Limit, calls []*history.Create) error {
	for _, refusal := range calls {
		window := history.Span{From: refusal.From.Add(-limit.Window - clockStep), To: refusal.To}
		if refusal.RefusedBy != limit.Name {
			continue
		}
		var charged int64
		for _, c := range calls {
			if c.Overlaps(window) && mayCharge(h, c) {
				charged++
			}
		}
		least := slices.MinFunc(plansDuring(h, limit, refusal.Span), func(a, b history.Plan) int { return cmp.Compare(a.Max, b.Max) }).Max
		if charged < least && !unseenCharges(h, window) {
			return fmt.Errorf("refused after only %d of %d:%s", charged, least, h.Describe(refusal))
		}
	}
	return nil
}

// mayCharge reports whether c may have been charged, if only until a Global limit refused it.
func mayCharge(h *history.History, c *history.Create) bool {
	return c.Outcome != history.Refused || slices.ContainsFunc(h.Limits, func(l rediscaps.Limit) bool { return l.Global && l.Name == c.RefusedBy })
}

// unseenCharges reports whether the window may hold charges from calls outside it: commands that ran after
// their callers had given up, or those of a worker that died before it could report.
func unseenCharges(h *history.History, window history.Span) bool {
	near := func(s history.Span) bool { return s.Plus(history.Recovery).Overlaps(window) }
	return slices.ContainsFunc(h.Kills, near) ||
		slices.ContainsFunc(h.Outages, func(o history.Outage) bool { return !o.Failure.SparesRedis() && near(o.Span) }) ||
		slices.ContainsFunc(h.Creates, func(c *history.Create) bool { return degraded(c) && near(c.Span) })
}
