package store

import (
	"time"
)

// Century is as long as a store keeps anything.
const Century = 100 * 365 * 24 * time.Hour

// Credit is an amount on top of a budget's Max. Its times are in Unix milliseconds, and Expires is 0 for never.
type Credit struct {
	ID                      string
	Amount, Starts, Expires int64
}

// HasExpired reports whether the credit has ended by the given time.
func (c Credit) HasExpired(at int64) bool { return c.Expires != 0 && c.Expires <= at }

// CreditTerms are what a recount stores for a budget that may have credits.
type CreditTerms struct {
	// Ledger is for the next recount. With none, the rest does not apply.
	Ledger string

	// Credit is the part of Max that credits give. That Max is trusted only until the time Until.
	Credit, Until int64

	// Boundaries have passed, the latest first. There is at least one. Other terms hold for usage from before each.
	Boundaries []int64

	// Keep is how long the counter must live even if it is idle.
	Keep time.Duration
}

// CreditLog is what a store has kept for the next recount of a budget that may have credits.
type CreditLog struct {
	Ledger string

	// Used is the period's likely usage now.
	Used int64

	// Started says that the terms' Until has passed, or that a refund has come, or usage from before a
	// boundary. UsedThen is the usage at that moment, and Changes what was charged or refunded after it.
	Started  bool
	UsedThen int64
	Changes  []Charge
}

// Charge is a change of a budget's usage, at a time in Unix milliseconds.
type Charge struct{ At, Amount int64 }

// MaxChanges bounds a CreditLog's Changes. Beyond it, those that are close in time are joined, until half are left.
const MaxChanges = 64

// MaxBoundaries is below half of MaxChanges, so that changes can always be joined without crossing one.
const MaxBoundaries = 24
