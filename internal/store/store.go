// Package store is the boundary between the protocol and the place where
// counters are kept. [Store] has one method for each atomic step, and the rest of
// the package is the plain values that those steps take and return.
//
// A store does arithmetic and keeps time. It never calls the user's code, and
// never decides to recount: it only says what it holds, and package quota acts
// on that. Each counter has an upper bound on its usage, which a grant raises and
// which only a rollback, a refund, the passing of time or a recount lowers.
//
// The counters of one call share a hash tag, which means that they belong to one
// tenant, or are all global.
package store

import (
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
)

// An error that matches none of these is a failure, but no outage.
var (
	// ErrDown is matched when there is evidence that the store is out of service.
	ErrDown = errors.New("the store is down")

	// ErrClosed is matched when no later call can succeed.
	ErrClosed = errors.New("the store is closed")

	// ErrCannotScan is matched when the store's setup hides some of its keys.
	ErrCannotScan = errors.New("the store cannot list its keys")
)

// Store keeps counters. It is safe for concurrent use. After an error a step may
// or may not have run, and each is safe to repeat.
type Store interface {
	// Prepare is called once for a rule, before any other method sees it.
	Prepare(rule *Rule)

	// Reserve grants all the claims or none, and fills in their results.
	Reserve(ctx context.Context, claims []Claim, options ReserveOptions) (granted bool, err error)

	// Read sets each claim's State, and changes nothing.
	Read(ctx context.Context, claims []Claim) error

	// Renew restarts a reservation's lease. One that was dropped stays dropped.
	Renew(ctx context.Context, c Counter, ticket Ticket, renewal Renewal) (held bool, err error)

	// Settle ends grants. It returns a receipt for each ending that has news. To
	// try again after an error, pass the same values: Settle has marked them so
	// that none counts twice.
	Settle(ctx context.Context, endings []Ending) ([]Receipt, error)

	// Release notes that the claims' amounts were deleted. It frees nothing, but
	// makes a recount worth running.
	Release(ctx context.Context, claims []Claim) error

	// Invalidate forgets part of what is known of a counter.
	Invalidate(ctx context.Context, key string, scope Scope) error

	// BeginRecount tries to take the counter's recount lock.
	BeginRecount(ctx context.Context, c Counter, attempt LockAttempt) (Lock, error)

	// ProlongRecount gives a lock that is still held a new total lifetime.
	ProlongRecount(ctx context.Context, c Counter, serial int64, lifetime time.Duration) error

	// SetMax gives the last recount a new limit, for a recount that still holds the
	// lock. The count keeps its age. A cap that was unlimited has none, and so
	// loses its last recount.
	SetMax(ctx context.Context, c Counter, serial, limit int64) error

	// FinishRecount stores what a recount found, if it still holds the lock.
	FinishRecount(ctx context.Context, c Counter, serial int64, found Findings) (Stored, error)

	// Sweep drops expired reservations. Unless all is set, it may look at only some.
	Sweep(ctx context.Context, c Counter, all bool) error

	// Scan yields keys in pages, and stops after an error. They are all those that
	// begin with prefix and later have infix. A key may come twice.
	Scan(ctx context.Context, prefix, infix string) iter.Seq2[[]string, error]
}

// BlockStore is a Store that is worth prefetching from.
type BlockStore interface {
	Store

	// TakeBlock reserves up to the claim's amount for a process to hand out, and
	// fills in the claim's results. A block is a small share of the room left, and
	// lasts for at most life. It ends with an [Ending] whose action is [Return].
	TakeBlock(ctx context.Context, claim *Claim, life time.Duration, abandon func(Ending)) (Block, error)
}

// Block is what TakeBlock gave. Its Amount is 0 if it gave nothing.
type Block struct {
	Amount int64
	Life   time.Duration // from when it was asked for
}

// Scope is how much Invalidate forgets.
type Scope string

const (
	// LastRecount makes a recount come before the next decision. A recount that
	// is running may have read the old state, so it loses its lock.
	LastRecount Scope = "count"

	// AllUsage also forgets what a window or a budget has used.
	AllUsage Scope = "usage"

	// OtherRecount forgets the recount that is kept for processes with another
	// Limit.Max.
	OtherRecount Scope = "others"
)
