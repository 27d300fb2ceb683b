package memstore

import (
	"cmp"
	"math"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// credits is what a budget keeps for its credits, as in lua/credits.lua. Its methods do nothing if it is nil.
type credits struct {
	credit, until int64
	boundaries    []int64
	log           store.CreditLog // as the last recount to begin has read it
	unread        []store.Charge  // the changes since
}

func (cr *credits) isBackdated(at int64) bool {
	return cr != nil && len(cr.boundaries) > 0 && at < cr.boundaries[0]
}

func (cr *credits) startLog(c *counter) {
	if cr != nil && !cr.log.Started {
		cr.log.Started, cr.log.UsedThen = true, c.likely()
	}
}

// logChange notes a change of the likely usage, if there is a log.
func (cr *credits) logChange(at, amount int64) {
	if cr != nil && cr.log.Started && amount != 0 {
		cr.unread = cr.shorten(append(cr.unread, store.Charge{At: at, Amount: amount}))
	}
}

// logTakeBack notes that usage has moved out of a period that is over.
func (cr *credits) logTakeBack(c *counter, at, amount int64) {
	cr.startLog(c)
	cr.logChange(at, -amount)
}

// hasLoggedRefund tells if a recount is due. For other changes one comes before a refusal or a read.
func (cr *credits) hasLoggedRefund() bool {
	isRefund := func(change store.Charge) bool { return change.Amount < 0 }
	return cr != nil && (slices.ContainsFunc(cr.log.Changes, isRefund) || slices.ContainsFunc(cr.unread, isRefund))
}

// readLog is for a recount that begins.
func (cr *credits) readLog() store.CreditLog {
	if cr == nil {
		return store.CreditLog{}
	}
	cr.log.Changes, cr.unread = cr.shorten(slices.Concat(cr.log.Changes, cr.unread)), nil
	return cr.log
}

// storeCredits takes a recount's terms, and what its count has taken off the usage.
func (b *budget) storeCredits(st step, c *counter, id store.Counter, terms *store.CreditTerms, returned int64) {
	var unread []store.Charge
	if b.credits != nil {
		unread = b.credits.unread
	}
	if b.credits = nil; terms == nil || terms.Ledger == "" {
		return
	}
	b.credits = &credits{credit: terms.Credit, boundaries: terms.Boundaries, until: terms.Until, log: store.CreditLog{Ledger: terms.Ledger}}
	st.keep(id, c, terms.Keep+id.Rule.Keep)
	if returned > 0 {
		unread = append(unread, store.Charge{At: st.wallTime(), Amount: -returned})
	}
	usage, needed := c.likely(), terms.Until <= st.wallTime()
	for _, change := range unread {
		if needed = needed || change.Amount < 0 || b.credits.isBackdated(change.At); change.At >= b.period.Start {
			usage -= change.Amount
		}
	}
	if needed {
		b.credits.log.Started, b.credits.log.UsedThen, b.credits.unread = true, max(0, usage), unread
	}
}

// shorten leaves at most MaxChanges, and then half, so that it seldom has work. It joins those that
// are closest in time, but none across a boundary that is known.
func (cr *credits) shorten(log []store.Charge) []store.Charge {
	if len(log) <= store.MaxChanges {
		return log
	}
	log = slices.SortedStableFunc(slices.Values(log), func(a, b store.Charge) int { return cmp.Compare(a.At, b.At) })
	for len(log) > store.MaxChanges/2 {
		closest, least := 0, int64(math.MaxInt64)
		for i := 1; i < len(log); i++ {
			earlier, later := log[i-1].At, log[i].At
			between := func(boundary int64) bool { return earlier < boundary && boundary <= later }
			if later-earlier <= least && !between(cr.until) && !slices.ContainsFunc(cr.boundaries, between) {
				closest, least = i, later-earlier
			}
		}
		log[closest].Amount = min(log[closest].Amount+log[closest-1].Amount, store.MaxAmount)
		log = slices.Delete(log, closest-1, closest)
	}
	return log
}
