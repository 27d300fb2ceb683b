package judge

// Checks that hold only in the scenarios that are set up for them.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// NoEarlyRefusal checks that the first limit, a cap, refused nobody before Max creates had been granted since
// it was last empty. So blocks cost a tenant no room, and a Release elsewhere holds within Prefetch.
func NoEarlyRefusal(h *history.History) error {
	return errors.Join(checkCounters(h, h.Limits[0], func(k counter) error {
		for _, refusal := range k.refusals() {
			since := history.Span{From: k.lastEmptying(refusal.Span), To: refusal.To}
			granted := k.where(func(c *history.Create) bool {
				return c.Outcome == history.Granted && history.Span{From: c.From, To: c.Ended}.Plus(c.Lead).Overlaps(since)
			})
			if int64(len(granted)) < k.limit.Max && !k.unseenCharges(history.Span{From: refusal.From.Add(-history.Lease), To: refusal.To}) {
				return fmt.Errorf("refused after only %d of %d:%s", len(granted), k.limit.Max, h.Describe(refusal))
			}
		}
		return nil
	})...)
}

// MarkCrossed checks that every tenant, having used up the first limit, had its mark reported: on a budget
// once, and otherwise at least once. A call that Redis did not answer can skip it.
func MarkCrossed(h *history.History) error {
	return errors.Join(checkCounters(h, h.Limits[0], func(k counter) error {
		n := k.notices(history.CrossedMark, time.Time{})
		if n == 0 && !k.troubled(history.Span{To: never}) || n > 1 && k.limit.Period != "" {
			return fmt.Errorf("had Crossed true %d times", n)
		}
		return nil
	})...)
}

// OverrunTold checks that the observer heard of each tenant that got a row from a lost block, under a first
// limit that had become 0.
func OverrunTold(h *history.History) error {
	return errors.Join(checkCounters(h, h.Limits[0], func(k counter) error {
		for _, c := range k.calls {
			if loss, ok := DrawnAfterLoss(h, c); ok && k.notices(history.Overran, loss.From) == 0 {
				return fmt.Errorf("went over by a lost block, and the observer was not told:%s", h.Describe(c))
			}
		}
		return nil
	})...)
}

// DrawnAfterLoss returns the loss after which c got its row, although the first limit was then 0.
func DrawnAfterLoss(h *history.History, c *history.Create) (history.Span, bool) {
	i := slices.IndexFunc(h.Losses, func(loss history.Span) bool {
		plans := plansDuring(h, h.Limits[0], history.Span{From: loss.From, To: latest(c.To, c.Ended).Add(c.Lead + history.Timeout)})
		return loss.To.Before(c.Asked().From) && plans[len(plans)-1].Max == 0 && plans[len(plans)-1].Change.To.Before(loss.From)
	})
	if i < 0 || c.Fallback || c.Landed.IsZero() {
		return history.Span{}, false
	}
	return h.Losses[i], true
}

func (k counter) notices(what history.NoticeKind, since time.Time) (n int) {
	for _, notice := range k.Notices {
		if notice.What == what && notice.Limit == k.limit.Name && notice.Tenant == k.id.Tenant && notice.At.After(since) {
			n++
		}
	}
	return n
}
