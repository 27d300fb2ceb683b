package memstore

import (
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// credits is what a budget keeps for its credits, as in lua/credits.lua.
type credits struct {
	credit, until int64
	log           store.CreditLog
}

// close stops trusting the last recount's limit, and begins the log.
func (cr *credits) close(c *counter) {
	if !cr.log.Closed {
		cr.log.Closed, cr.log.UsedThen, c.last = true, c.settled-c.overlap, recount{}
	}
}

// noteLate logs a change of usage, if no limit is trusted. cr may be nil.
func (cr *credits) noteLate(at, amount int64) {
	if cr == nil || !cr.log.Closed || amount == 0 {
		return
	}
	if cr.log.Late = append(cr.log.Late, store.Charge{At: at, Amount: amount}); len(cr.log.Late) > store.MaxLate {
		cr.log.Late = shorten(cr.log.Late)
	}
}

// shorten joins the two neighbours that are closest in time, since a boundary is least likely to lie between them.
func shorten(log []store.Charge) []store.Charge {
	gap := func(i int) int64 { return max(log[i].At-log[i-1].At, log[i-1].At-log[i].At) }
	closest := 1
	for i := 2; i < len(log); i++ {
		if gap(i) <= gap(closest) {
			closest = i
		}
	}
	log[closest].Amount = min(log[closest].Amount+log[closest-1].Amount, store.MaxAmount)
	return slices.Delete(log, closest-1, closest)
}
