package quota

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Hold is what a grant has on one counter.
type Hold struct {
	*Target
	Ticket store.Ticket

	// Amount is the target's, plus what Renew has folded in. Used is what it comes
	// to in the end: see [Apportion].
	Amount, Used int64

	// Progress is what the work has reported so far, for the next renewal to store.
	Progress *int64

	// Usage is the counter just after the grant. Its Max is Unlimited if that is not known.
	Usage  store.Usage
	Period store.Period

	// Block is set by package prefetch, if the amount was drawn from a block.
	Block uint64

	unseen bool         // the store was down, and has had no say
	local  *localHold   // if it was granted while the store was down
	spent  *store.State // if it has charged a budget for good
	slot   *slotLease   // if work must stop without it
}

// slotLease says how long the store is sure to hold a concurrent limit's slot.
type slotLease struct {
	renewed time.Time // when the last renewal that succeeded was sent
	lost    bool
}

// EmptyHold has nothing in the store. A metered limit is still charged when it ends.
func EmptyHold(t *Target) Hold {
	return Hold{Target: t, Amount: t.Amount, Usage: store.Usage{Max: store.Unlimited}}
}

func (h *Hold) global() bool { return h.Rule.Global }

// Leased reports whether the hold must be renewed while its work runs.
func (h *Hold) Leased() bool {
	return h.Ticket.Leased || h.local != nil || h.Block != 0 && h.Rule.Kind.Leased
}

// ending returns false if the store need not be told.
func (h *Hold) ending(action store.Action) (store.Ending, bool) {
	e := store.Ending{Counter: h.counter(), Ticket: h.Ticket, Action: action}
	if h.Ticket.Held() {
		e.Amount = h.Amount
	}
	if action != store.Rollback {
		e.Used = h.Used
	}
	return e, h.Ticket.Leased || h.Rule.Kind.Metered && e.Used != e.Amount
}

// Apportion sets what each hold has used. total gives a limit's amount for the
// whole work: the last report if there is one, or else what was committed.
func Apportion(holds []Hold, succeeded bool, total func(*Hold) (amount int64, reported bool)) {
	for i := range holds {
		h, kind := &holds[i], holds[i].Rule.Kind
		left, reported := total(h)
		switch {
		case !kind.Leased && !reported:
			if h.Ticket.Charged || h.Block != 0 { // Otherwise it was skipped in an outage.
				h.Used = h.Amount
			}
			continue
		case kind.Slots || !kind.Metered && !succeeded:
			left = 0
		}
		// Holds share a counter if a reservation has grown. The last takes any excess.
		last := true
		for j := range holds {
			if j < i && holds[j].Key == h.Key {
				left -= holds[j].Amount
			} else if j > i && holds[j].Key == h.Key {
				last = false
			}
		}
		if h.Used = max(0, left); !kind.Metered || !last {
			h.Used = min(h.Used, h.Amount)
		}
	}
}

// SlotsEnd returns the time at which work must stop unless its concurrent slots
// are renewed, which is a little before the store may give them away. It returns
// false if the work need never stop.
func SlotsEnd(holds []Hold) (end time.Time, ok bool) {
	for i := range holds {
		h := &holds[i]
		if h.slot == nil || h.Rule.FailOpen && !h.slot.lost {
			continue
		}
		at := h.slot.renewed
		if !h.slot.lost {
			at = at.Add(h.Rule.Lease - h.Rule.Lease/ticksPerLease)
		}
		if !ok || at.Before(end) {
			end, ok = at, true
		}
	}
	return end, ok
}
