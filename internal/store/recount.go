package store

import "time"

// LockAttempt asks for a counter's recount lock, which lets one process at a
// time run the callbacks.
type LockAttempt struct {
	Owner     uint64 // the same for every try of one recount
	Seen      int64  // the LastRecount that was not good enough
	MustCount bool   // a newer recount will do only if it has a count
	Hurried   bool   // it need not drop every expired reservation
	Overrule  int64  // the serial of a holder whose time is up on the caller's clock
	Lifetime  time.Duration

	// Abandon is called if the lock may have been taken although Lock failed.
	Abandon func()
}

// LockStatus is the answer to a LockAttempt.
type LockStatus int

// The values are those of lua/begin.lua.
const (
	Started   LockStatus = iota + 1
	NotNeeded            // a newer recount has finished
	Busy                 // another recount holds the lock
)

// Lock is the result of an attempt.
type Lock struct {
	Status LockStatus
	Serial int64         // of the recount that holds the lock
	Left   time.Duration // of a busy lock's lifetime

	// For a budget: the store's time in Unix milliseconds, and the period under way,
	// with the end that it first had.
	Now    int64
	Period Period

	Credits CreditLog

	// Blind says that the store cannot tell when it has lost writes.
	Blind bool
}

// Outcome is how far a recount's callbacks got.
type Outcome string

// The values are those of lua/finish.lua.
const (
	// Slow keeps the lock, and gives it Lifetime from when it was taken.
	Slow Outcome = "slow"

	// MaxKnown keeps the lock, and gives the last recount the new Max, so that it holds
	// even if the count fails. A cap that was unlimited has no count, and loses its recount.
	MaxKnown Outcome = "max_known"

	// Complete replaces the last recount.
	Complete Outcome = "complete"

	// Failed changes nothing.
	Failed Outcome = "failed"

	// Rejected is an answer such as "no such tenant", so the last recount is dropped.
	Rejected Outcome = "rejected"
)

// Findings are what a recount's callbacks returned.
type Findings struct {
	Outcome Outcome
	Max     int64
	Count   int64 // or NoCount

	Lifetime time.Duration // for Slow

	// For a budget: the period that was counted, the end of the one after it, and the
	// start of the Lock's period.
	Period  Period
	NextEnd int64
	From    int64

	Credits *CreditTerms // if the rule has a CreditFunc
}

// Stored is the result of Finish.
type Stored struct {
	OK    bool  // false if the lock was lost, or the period has ended
	Drift int64 // what the count found beyond what the store expected
	State State
}
