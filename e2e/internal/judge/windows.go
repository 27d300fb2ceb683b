package judge

// The guarantees of fixed and sliding windows.

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// clockStep allows for Redis keeping time in whole milliseconds.
const clockStep = 2 * time.Millisecond

// admittedFit checks every stretch of time: it can touch one window that was open before it, one more for
// each Window that begins in it, and a new one after each restart. A FailOpen window is skipped in an outage.
func admittedFit(k counter) error {
	grants := k.where(func(c *history.Create) bool { return c.Outcome == history.Granted && !c.Fallback })
	return k.eachStretch(grants, never.Sub(k.Start), func(stretch history.Span) int64 {
		if history.IsSum(k.limit) {
			return 1 + k.restarts(stretch)
		}
		return 2 + int64(stretch.Length()/(k.limit.Window-clockStep)) + k.restarts(stretch)
	})
}

// everySpanFits checks that the database has no more runs than Max that were granted within one Window.
func everySpanFits(k counter) error {
	grants := k.where(func(c *history.Create) bool { return k.ran(c) && !c.Fallback })
	return k.eachStretch(grants, k.limit.Window-clockStep, func(stretch history.Span) int64 { return 1 + k.restarts(stretch) })
}

// eachStretch checks that no stretch of at most longest holds more grants than its share of times Max.
func (k counter) eachStretch(grants []*history.Create, longest time.Duration, times func(history.Span) int64) error {
	slices.SortFunc(grants, func(a, b *history.Create) int { return a.To.Compare(b.To) })
	plans := make(map[*history.Create]int64)
	for _, c := range grants {
		plans[c] = maxDuring(k.History, k.limit, c.Span)
	}
	for i, first := range grants {
		var admitted, most int64
		for _, last := range grants[i:] {
			stretch := history.Span{From: first.Asked().From, To: last.To}
			if stretch.Length() > longest {
				break
			}
			if last.Asked().From.Before(stretch.From) {
				continue
			}
			admitted, most = admitted+1, max(most, plans[last])
			if n := times(stretch); (admitted-1)/n >= most {
				return fmt.Errorf("admitted %d from %s to %s, more than %d times %d", admitted, k.Clock(stretch.From), k.Clock(stretch.To), n, most)
			}
		}
	}
	return nil
}

// restarts returns how often the counter may have started again within s, or while blocks drawn in s were
// held. An old snapshot counts twice, since it also brings back the window that was open.
func (k counter) restarts(s history.Span) (n int64) {
	for _, spans := range [][]history.Span{k.Losses, k.Rollbacks, k.Emptyings} {
		for _, restart := range spans {
			if restart.Plus(k.Prefetch).Overlaps(s) {
				n++
			}
		}
	}
	return n
}

// refusedWhenFull checks that each refusal follows enough calls to fill the window, so that none was charged twice.
func refusedWhenFull(k counter) error {
	length := k.limit.Window + clockStep
	if k.limit.Sliding {
		length += k.limit.Window / 15 // Room returns a bucket late, and a block is charged to the bucket in which it ends.
	}
	for _, refusal := range k.refusals() {
		window := history.Span{From: latest(refusal.From.Add(-length), k.lastEmptying(refusal.Span)), To: refusal.To}
		var charged int64
		for _, c := range k.calls {
			if c.Overlaps(window) && k.mayCharge(c) {
				charged++
			}
		}
		if least := minDuring(k.History, k.limit, refusal.Span); charged < least && !k.unseenCharges(window) {
			return fmt.Errorf("refused after only %d of %d:%s", charged, least, k.Describe(refusal))
		}
	}
	return nil
}
