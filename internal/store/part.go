package store

import (
	"sync/atomic"
	"time"
)

// Part is a grant's share of one counter. It is made when a request is matched to its
// limits, and the same value goes through every step until the grant ends.
type Part struct {
	Counter

	// Amount is what is asked for, and then what is held. An amount of 0 is refused
	// only if no room is left.
	Amount int64

	// Action is what the next Apply does, and Used the amount that it does that with.
	Used   int64
	Action Action

	// Lost says that the store has not held room for the part all along.
	Lost bool

	// Skipped says that the request was granted without this counter.
	Skipped bool

	// Ticket and Source are set by a grant. Without a Source, the store ends the part.
	Ticket Ticket
	Source Source

	// Usage is the counter just after the grant. Its Max is Unlimited if that is not known.
	Usage Usage

	// State is set by a read, a refusal and any step on a budget, and by a grant
	// whose recount is older than RefreshAhead or whose cap is unlimited.
	State *State

	// Extra is nil for most steps. Copies of a part share it, so replace it to change it.
	Extra *Extra

	// Sent is where a store notes how it has sent an ending, for all copies of the part.
	Sent *atomic.Pointer[Delivery]
}

// Extra has what only some steps need.
type Extra struct {
	// A Take that is tried again accepts a recount of any age whose serial is above
	// FreshAfter. Found is a budget's State.Found at the first try.
	FreshAfter, Found int64

	// Later is a part that Renew folds into this one.
	Later *Part

	// Renewed is when the last step that kept a concurrent limit's slot was sent.
	Renewed time.Time

	// Ended is when the work ended, in the store's Unix milliseconds, if not now.
	Ended int64

	// For Return on a cap: how much of Used is still running, and how much has
	// failed since the last Return.
	Running, Failed int64

	// For Refund: the Stamp's.
	Reset int64

	// For Restore.
	Period Period
	Server int64
}

// Extras returns a copy of Extra, which is zero if there is none.
func (p *Part) Extras() Extra {
	if p.Extra == nil {
		return Extra{}
	}
	return *p.Extra
}

// Now is the Found of a call that has just begun.
const Now int64 = -1

// Try returns the FreshAfter and Found for a Take.
func (p *Part) Try() (freshAfter, found int64) {
	if p.Extra == nil {
		return MaxAmount, Now
	}
	return p.Extra.FreshAfter, p.Extra.Found
}

// Clear forgets all but what the part asks for.
func (p *Part) Clear() { *p = Part{Counter: p.Counter, Amount: p.Amount} }

// Need is the room that the part needs. An estimate of 0 needs some, since a
// report may follow.
func (p *Part) Need() int64 {
	if p.Rule.Kind.Metered {
		return max(p.Amount, 1)
	}
	return p.Amount
}

// Taken is how much of Amount the ticket holds: all of it, or nothing.
func (p *Part) Taken() int64 {
	if p.Ticket.Held() {
		return p.Amount
	}
	return 0
}

// Credit returns the part of a budget's Max that credits give.
func (p *Part) Credit() int64 {
	if p.State == nil {
		return 0
	}
	return p.State.Credit
}

// Period returns a budget's, if it is known.
func (p *Part) Period() Period {
	if p.State == nil {
		return Period{}
	}
	return p.State.Period
}

// Ticket says what a grant has on a counter. It is plain data, so it can be stored.
// The zero Ticket has nothing, as after a grant by an unlimited cap.
type Ticket struct {
	// ID names a reservation or a block. Reservations that were granted together
	// share it, and each has its own Seat.
	ID   uint64
	Seat byte

	Leased  bool // it is a reservation
	Alone   bool // no other reservation has its ID
	Renewed bool // Renew has been tried on it
	Kept    bool // its source keeps it for as long as it is open, so it needs no renewal

	// Charged says that the amount was charged at once. Epoch and At tell which
	// window or period it went to, so that no refund goes to a later one.
	Charged bool
	Epoch   int64
	At      time.Duration

	// Found is a budget's State.Found at the grant. What counts find later may be this call's row.
	Found int64
}

// Held reports whether the grant left anything on the counter.
func (t *Ticket) Held() bool { return t.Leased || t.Charged }

// Action is a change to one counter.
type Action uint8

const (
	// None is passed over.
	None Action = iota

	// Commit says that the work has run, and has used Used. That is 0 for a
	// create that failed. A metered kind takes it with the zero Ticket too.
	Commit

	// Rollback says that the work never ran.
	Rollback

	// Revoke is the rollback of a charge whose reply never came. Only a store
	// makes one, for Abandon.
	Revoke

	// Refund gives back the Amount of a charge, if its window or period is still running
	// and has not been reset. On a budget, a later recount may take it off what counts have found.
	Refund

	// Redate says that the work behind a budget's charge has ended only now. If the charge's period is
	// over, Amount moves into this one, and credits get back what they paid for it there.
	Redate

	// Renew restarts a reservation's lease. One that was dropped stays dropped. Used is
	// what a budget's work has reported so far, or NoCount. It is charged if the lease runs out.
	Renew

	// Return ends the drawing from a block, of which Used was drawn. A cap's
	// block takes more Returns, with ever less Running, until that is 0.
	Return

	// Linger says that a cap's create has failed, but may still land. It shortens
	// the lease to Rule.LingerFor, and has others wait for Amount. It takes the zero Ticket too.
	Linger

	// EndLinger follows the real ending of such a create.
	EndLinger

	// Restore raises a budget to Used, which it had in Period at the time Ended,
	// unless it is still on Server or has been reset since. A leased Ticket is made to
	// hold Amount for the time At.
	Restore

	// Release notes that Amount was deleted. It frees nothing, but makes a recount
	// worth running.
	Release

	// Sweep drops the reservations whose leases have run out.
	Sweep

	// Expire makes a recount come before the next decision. A recount that is
	// running may have read the old state, so it loses its lock.
	Expire

	// ExpireOthers forgets the recount that is kept for processes with another Limit.Max.
	ExpireOthers

	// Reset is Expire, and also forgets what a window or a budget has used.
	Reset
)

// Delivery names one step of one command, so that a store can tell a replay.
type Delivery struct {
	Sender  uint64
	Command int64
	Number  int
}
