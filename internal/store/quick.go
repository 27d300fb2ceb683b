package store

import "context"

// QuickSource grants the usual request, an amount on one cap, from this process's memory and
// without a [Part]. It only ever grants: in any doubt it returns the zero Quick, and Take decides.
// The Usage may be zero unless the rule is Observed.
type QuickSource interface {
	TakeQuickly(ctx context.Context, c Counter, amount int64) (Quick, Usage)
}

// Quick is a reservation from a [QuickSource]. It needs no renewal.
type Quick struct {
	Source QuickReservation
	ID     uint64 // the ticket's
}

// QuickReservation is the [Source] of a [Quick].
type QuickReservation interface {
	Source

	// CommitQuickly commits the whole amount. If it returns false it has done nothing, and Apply must.
	CommitQuickly(id uint64, amount int64) bool
}
