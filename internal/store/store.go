// Package store is the boundary between the protocol and the place where
// counters are kept. Each method of [Store] is one atomic step, and the rest of
// the package is the plain values that those steps take and return.
//
// A store does arithmetic and keeps time. It never calls the user's code, and
// never decides to recount: it only says what it holds, and package quota acts
// on that. Each counter has an upper bound on its usage, which a grant raises and
// which only a rollback, a refund, the passing of time or a recount lowers.
package store

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"math"
	"time"
)

const (
	// Unlimited is the limit that allows any amount.
	Unlimited int64 = math.MaxInt64

	// MaxAmount is the largest number that a store holds exactly.
	MaxAmount int64 = 1<<53 - 1

	// NoCount stands for a count that was not read.
	NoCount int64 = -1

	// MostAhead is how far a caller's clock may be ahead of the store's.
	MostAhead = time.Minute
)

// An error that matches none of these is a failure, but no outage.
var (
	// ErrDown is matched when there is evidence that the store is out of service.
	ErrDown = errors.New("the store is down")

	// ErrClosed is matched when no later call can succeed.
	ErrClosed = errors.New("the store is closed")

	// ErrUnwritten is matched when a step was undone because it could not be made durable.
	ErrUnwritten = errors.New("the journal could not be written")

	// ErrAhead is matched when a step's time is more than MostAhead after the store's.
	ErrAhead = errors.New("the time is in the future")

	// ErrCannotScan is matched when the store's setup hides some of its keys.
	ErrCannotScan = errors.New("the store cannot list its keys")
)

// Source is where a grant's parts come from, and so where they end: the store, a
// prefetched block, or the ledger of an outage.
type Source interface {
	// Apply does the Action of each part that has one, and then clears it, so that
	// applying the part again changes nothing. After an error the same parts can be
	// applied again, and none counts twice.
	//
	// A source in this process may leave an Action for the store to do.
	Apply(ctx context.Context, step Step) error
}

// Store keeps counters. It is safe for concurrent use. After an error a step may
// or may not have run.
type Store interface {
	Source

	// Prepare is called once for a rule, before any other method sees it.
	Prepare(rule *Rule)

	// Take grants the amounts of all the parts or of none.
	Take(ctx context.Context, step Step) (granted bool, err error)

	// Read sets each part's State, and changes nothing.
	Read(ctx context.Context, step Step) error

	// Lock drops the counter's expired reservations, and tries to begin a recount.
	Lock(ctx context.Context, c Counter, attempt LockAttempt) (Lock, error)

	// Finish stores what a recount has found, if it still holds the lock.
	Finish(ctx context.Context, c Counter, serial int64, found Findings) (Stored, error)

	// Scan yields keys in pages, and stops after an error. They are all those that
	// begin with prefix and later have infix. A key may come twice.
	Scan(ctx context.Context, prefix, infix string) iter.Seq2[[]string, error]
}

// BlockStore is a Store that is worth prefetching from.
type BlockStore interface {
	Store

	// TakeBlock reserves up to the amount of the step's one part, for a process to hand
	// out. It sets the Amount to what it gave, which is a small share of the room left
	// and may be 0. life counts from the call. The block ends with [Return].
	TakeBlock(ctx context.Context, step Step, longest time.Duration) (life time.Duration, err error)
}

// Step is what one call does, atomically. Its results go into the parts.
type Step struct {
	// Parts are all on one tenant's counters, or all on global ones.
	Parts []Part

	// Spend has Take charge for good. Every part's kind must be Metered.
	Spend bool

	// Force has a Spend charge usage that has already happened, which no limit refuses. At
	// is when, in Unix milliseconds, or 0 for now. A window or period that began later is passed over.
	Force bool
	At    int64

	// Lease, if set, is for the reservations that the step makes or renews, in place of the rule's.
	Lease time.Duration

	// Record is set for a request with an ID. Apply then needs no part.
	Record *Record

	// Watched tells Take that this process will end the grant if it lives. So a store in
	// the same process needs no lease.
	Watched bool

	// Abandon is given the rollback of what a failed call may have taken. It may be
	// called after that call has returned. With a Record it is not: that tells what has run.
	Abandon func(Part)
}

// LeaseOf returns the length of a part's lease.
func (s *Step) LeaseOf(p *Part) time.Duration { return cmp.Or(s.Lease, p.Rule.Lease) }

// Tenant returns whose counters the step is on, or "" for the global ones.
func (s *Step) Tenant() string {
	if s.Record != nil {
		return s.Record.Tenant
	}
	return s.Parts[0].Tenant
}
