package store

import (
	"sync/atomic"
	"time"
)

// Claim is a request's part on one counter.
type Claim struct {
	Counter

	// Amount may be 0, which is refused only if no room is left.
	Amount int64

	// FreshAfter accepts a recount of any age, if its serial is above this.
	FreshAfter int64

	// Found is a budget's State.Found at the call's first try, or Now at that try.
	Found int64

	// Ticket is set after a grant.
	Ticket Ticket

	// Usage is the counter just after a grant, if the rule is Observed or State is set.
	Usage Usage

	// State is set after a refusal, and after a grant that has more to tell: the
	// recount is older than RefreshAhead, or the counter is an unlimited cap or a budget.
	State *State
}

// Now is the Found of a call that has just begun.
const Now int64 = -1

// ReserveOptions apply to all claims of a call.
type ReserveOptions struct {
	// Spend charges for good. Every claim's kind must be Metered.
	Spend bool

	// Abandon is given the rollbacks for a grant that the caller did not see
	// because Reserve failed. It may be called after Reserve has returned.
	Abandon func(Ending)
}

// Ticket says what a grant has on a counter. The zero Ticket has nothing, as
// after a grant by an unlimited cap.
type Ticket struct {
	// ID names a reservation or a block. Reservations that were granted together
	// share it, and each has its own Seat.
	ID   uint64
	Seat byte

	Leased  bool // it is a reservation
	Alone   bool // no other reservation has its ID
	Renewed bool // Renew has been tried on it

	// Charged says that the amount was charged at once. Epoch and At tell which
	// window or period it went to, so that no refund goes to a later one.
	Charged bool
	Epoch   int64
	At      time.Duration

	// Found is a budget's State.Found at the grant. What counts find later may be this call's row.
	Found int64
}

// Renewal is what a renewal stores besides the new deadline.
type Renewal struct {
	// Later, if set, is a reservation that becomes part of the first.
	Later *Ticket

	// Report is what a budget's work has used so far, or NoCount. It is charged if the lease runs out.
	Report int64
}

// Held reports whether the grant left anything on the counter.
func (t *Ticket) Held() bool { return t.Leased || t.Charged }

// Action is how a grant ends.
type Action uint8

const (
	// Commit says that the work has run, and has used Used. That is 0 for a
	// create that failed. A metered kind takes it with the zero Ticket too.
	Commit Action = iota

	// Rollback says that the work never ran.
	Rollback

	// Revoke is the rollback of a charge whose reply never came. Only a store
	// makes one, for Abandon.
	Revoke

	// Return ends the drawing from a block, of which Used was drawn. A cap's
	// block takes more Returns, with ever less Running, until that is 0.
	Return

	// Linger says that a cap's create has failed, but may still land. It shortens
	// the lease to Rule.LingerFor, and has others wait for Amount. EndLinger
	// follows the create's real ending. Both take the zero Ticket too.
	Linger
	EndLinger

	// Restore raises a budget to Used, which it had in Period at the time Ended,
	// unless it is still on Server or has been reset since. A leased Ticket is made to
	// hold Amount for the time At.
	Restore
)

// Ending is the end of one grant on one counter.
type Ending struct {
	Counter
	Ticket Ticket
	Action Action

	Amount int64 // what the ticket holds
	Used   int64

	// For a cap's block: how much of Used is still running, and how much has
	// failed since the last Return.
	Running, Failed int64

	// Ended is when a budget's work ended, in Unix milliseconds, or 0 for now.
	Ended int64

	// For Restore.
	Period Period
	Server int64

	// Sent is set by the store, and shared by all copies of the ending.
	Sent *atomic.Pointer[Step]
}

// Step names one step of one command, so that a store can tell a replay.
type Step struct {
	Sender  uint64
	Command int64
	Number  int
}

// Receipt is the news about one ending.
type Receipt struct {
	Index int // among the endings

	// Lost says that the store no longer held the reservation.
	Lost bool

	// State is a budget just after the ending.
	State *State
}
