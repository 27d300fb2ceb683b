// Package judge holds a history to the library's guarantees.
//
// It must not fail a run because the machine stalled. So wherever a guarantee depends on time, it goes
// by what the workers were seen to do, and not by how long they should have needed.
package judge

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// Rows is the verdict on what the limits admitted.
type Rows struct {
	Created   int
	PeakOver  int64 // the most rows that an insert left one counter over its cap
	FinalOver int64 // summed over the counters
	Withheld  int64 // rows that would still fit at the end
	OffTable  int64 // how far the budgets' final usage is from their usage table, summed over the counters

	// Unexcused counts the inserts that left more rows than the guarantees allow.
	Unexcused int
	Breaches  []error
}

// Limits checks each limit by the guarantees of its kind, and that no slot is withheld at the end.
func Limits(h *history.History) Rows {
	var verdict Rows
	for _, limit := range h.Limits {
		var checks []counterCheck
		switch {
		case limit.Concurrent:
			checks = []counterCheck{runningFit, refusedWhenBusy}
		case history.IsBudget(limit):
			checks = []counterCheck{spendingFit, untoldFit}
			verdict.OffTable += offTable(h, limit)
		case limit.Sliding:
			checks = []counterCheck{everySpanFits, refusedWhenFull}
		case limit.Window > 0:
			checks = []counterCheck{admittedFit, refusedWhenFull}
		default:
			checkCap(h, limit, &verdict)
		}
		verdict.Breaches = append(verdict.Breaches, checkCounters(h, limit, append(checks, readingsFit)...)...)
	}

	rows := make(map[int64]history.Owner)
	for _, change := range h.Changes {
		if change.Inserted {
			rows[change.Row] = change.Owner
			verdict.Created++
		} else {
			delete(rows, change.Row)
		}
	}
	if verdict.Withheld = Room(h, slices.Collect(maps.Values(rows))); verdict.Withheld > 0 {
		verdict.Breaches = append(verdict.Breaches, fmt.Errorf("%d slots were still withheld when all was calm", verdict.Withheld))
	}
	return verdict
}

// Exhausted reports whether every owner has been refused since then.
func Exhausted(h *history.History, since time.Time) bool {
	refused := make(map[history.Owner]bool)
	for _, c := range h.Creates {
		if c.Outcome == history.Refused && c.From.After(since) {
			refused[c.Owner()] = true
		}
	}
	return len(refused) == len(history.Owners())
}

// Room returns how many more rows the latest plans have room for, given the owner of each row that exists.
func Room(h *history.History, rows []history.Owner) (room int64) {
	if !h.Has(func(l rediscaps.Limit) bool { return history.IsCap(l) && l.Max < history.Roomy }) {
		return 0
	}
	fits := func(owner history.Owner) bool {
		return !slices.ContainsFunc(h.Limits, func(limit rediscaps.Limit) bool {
			var used int64
			for _, row := range rows {
				if row.Counter(limit) == owner.Counter(limit) {
					used++
				}
			}
			return history.IsCap(limit) && used >= lastMax(h, limit)
		})
	}
	for _, owner := range history.Owners() {
		for ; fits(owner); room++ {
			rows = append(slices.Clip(rows), owner)
		}
	}
	return room
}
