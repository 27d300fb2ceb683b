// Package history is the record of one run under faults: what the workers saw, what the database
// did, and what was broken when. All times are from the one machine's wall clock.
package history

import (
	"slices"
	"time"
)

// Worker identifies one process.
type Worker int

// Span is a stretch of time.
type Span struct{ From, To time.Time }

// Overlaps reports whether the spans share a moment.
func (s Span) Overlaps(other Span) bool { return !s.From.After(other.To) && !other.From.After(s.To) }

// Contains reports whether other lies wholly within s.
func (s Span) Contains(other Span) bool { return !other.From.Before(s.From) && !other.To.After(s.To) }

// Length returns how long the span lasts.
func (s Span) Length() time.Duration { return s.To.Sub(s.From) }

// Plus returns the span with an end that is d later.
func (s Span) Plus(d time.Duration) Span { return Span{s.From, s.To.Add(d)} }

// Outcome is the limiter's answer to a create.
type Outcome string

// The outcomes.
const (
	Granted     Outcome = "granted"
	Refused     Outcome = "refused"
	Unavailable Outcome = "unavailable"
	Unexpected  Outcome = "unexpected"
)

// Call is what all calls of the library have in common.
type Call struct {
	Worker   Worker
	Tenant   Tenant
	Span            // until the answer
	Fallback bool   // answered without Redis
	Err      string // empty on success
}

// Create is one attempt to create a row.
type Create struct {
	Call
	User      User
	Outcome   Outcome
	RefusedBy string // the limit's name
	Mixed     bool   // Fallback is set, but Redis may have decided some of the limits
	Method    Method
	Waited    bool  // it had Wait set
	Estimate  int64 // in Tokens

	// Lead is how long before the call Redis may have decided it, by a block or a refusal that Prefetch
	// kept, and how long after its end it may be settled. From is earlier by this much.
	Lead time.Duration

	// The rest is for a granted one. If its worker was killed, it has only Row.
	Row       int64
	Landed    time.Time // the INSERT had returned
	GaveUp    time.Time // it returned a timeout to Do, while its INSERT went on
	Ended     time.Time // Commit or Cancel had returned
	Renewing  bool      // slow on purpose, under Do, and nothing kept Do from renewing its lease
	Confirmed bool      // Commit returned nil
	Overrun   bool      // told of ErrOverrun, and undone
	Counted   int64     // what the budget's grant said was used or reserved by others
	Reported  bool      // it reported the usage in its Run
	Progress  int64     // what it reported before that, as a stream does
	Stored    bool      // Redis answered a renewal that began after Progress
	Unsettled bool      // Redis did not answer its Commit or Cancel
	LeaseLost bool      // its context was cancelled with ErrLeaseLost
}

// Method is how a create went through the limiter.
type Method string

// The methods.
const (
	Reserve Method = "Reserve"
	Do      Method = "Do"
	Spend   Method = "Spend"
)

// Asked is the time that the call itself took, without its Lead.
func (c *Create) Asked() Span { return Span{c.From.Add(c.Lead), c.To} }

// Owner returns whom the row is for.
func (c *Create) Owner() Owner { return Owner{c.Tenant, c.User} }

// InFlight is the time in which the row may have been granted but not yet visible.
func (c *Create) InFlight() Span { return Span{c.From, c.Landed} }

// Doc is a cached value: a tenant's version number, and who read it from the database when.
type Doc struct {
	Version int64
	Loader  Worker
	Load    Span
}

// Read is one GetOrLoad.
type Read struct {
	Call
	Doc Doc
}

// Invalidation is one Delete or Clear, made after Version was written to the database.
type Invalidation struct {
	Call
	Version int64
}

// Change is one row that the database inserted or deleted.
type Change struct {
	Owner
	Row      int64
	Inserted bool
	At       time.Time
}

// Run is the database's record of one granted create's work, by its own clock.
type Run struct {
	Row  int64
	Span       // To is From if the end was never recorded
	Used int64 // in Tokens
}

// Reading is what Counters said of one limit, in a process that is no worker.
type Reading struct {
	Span
	Owner
	Limit          string
	Used, Reserved int64
	Final          bool // the workers had drained and exited
	Refreshed      bool // it is final, and follows a Refresh
}

// Notice is an event that a worker's observer got.
type Notice struct {
	What   NoticeKind
	Worker Worker
	Limit  string
	Tenant Tenant // All for a Global limit
	At     time.Time
}

// NoticeKind is what a Notice is of.
type NoticeKind int

// The kinds of Notice.
const (
	CrossedMark NoticeKind = iota + 1
	Overran
	TookBlock
)

// Plan is a new Max for all counters of one limit.
type Plan struct {
	Limit     string
	Max       int64
	Change    Span // in which it was written to the database
	Refreshed bool // Refresh returned nil for every counter, also within Change
}

// Recount is a time in which SpentFunc may have been asked about a tenant, or about All.
type Recount struct {
	Span
	Tenant Tenant
}

// CallbackFailure is a recount or a load that failed.
type CallbackFailure struct {
	Span
	CounterOnly bool // MaxFunc had answered
}

// Stall is a time in which a worker did not run, because it was frozen or the machine was busy.
type Stall struct {
	Span
	Worker Worker
}

// Failure says what did not work during an Outage.
type Failure int

// The failures.
const (
	RedisUnsteady Failure = iota // some calls may fail
	RedisReadOnly                // it answers, but takes no reservation
	RedisDown
	DatabaseDown
	BothDown
	WorkerFrozen
	CounterDown // MaxFunc and the rest of the database work
)

// SparesRedis reports whether Redis could be reached during the failure.
func (f Failure) SparesRedis() bool { return f == DatabaseDown || f == CounterDown }

// Outage is a failure, for some workers and tenants. A nil list stands for all.
type Outage struct {
	Span
	Failure Failure
	Workers []Worker
	Tenants []Tenant
}

// Hits reports whether the outage concerns the call's worker and tenant.
func (o Outage) Hits(c Call) bool {
	return (o.Workers == nil || slices.Contains(o.Workers, c.Worker)) && (o.Tenants == nil || slices.Contains(o.Tenants, c.Tenant))
}

// History is everything that is known of a run.
type History struct {
	Setup
	Start time.Time // of the faults

	// What the workers reported.
	Creates          []*Create
	Reads            []*Read
	Invalidations    []*Invalidation
	CallbackFailures []CallbackFailure
	Stalls           []Stall
	Notices          []Notice
	Recounts         []Recount

	Changes  []Change // the database's log, in the order of the commits
	Runs     []Run
	Readings []Reading

	// What was done to the deployment.
	Plans     []Plan
	Outages   []Outage
	Kills     []Span // in which a worker died
	Killed    []Worker
	Losses    []Span    // moments at which Redis forgot reservations
	Rollbacks []Span    // stretches whose acknowledged writes Redis lost, while it kept older ones
	Repeats   []Span    // in which commands ran a second time, late
	Emptyings []Span    // in which the idle tenants got all their room back, by Reset or Release
	NewPeriod time.Time // when the budgets' period ended, if it did
}
