// Package history is the record of one run under faults: what the workers saw, what the database
// did, and what was broken when. All times are from the one machine's wall clock.
package history

import (
	"fmt"
	"slices"
	"time"
)

// The settings that the workers run with and the judges hold them to.
const (
	Lease        = 2 * time.Second
	RecheckAfter = time.Second
	Timeout      = 500 * time.Millisecond
	Recovery     = 2 * time.Second // from the return of Redis to the return of service
)

// Tenant is one of Tenants tenants. The first BusyTenants create and delete all the time. The others
// never delete and create only during a fault and at the end, so no stray recount mends their counters.
type Tenant int

// The numbers of tenants.
const (
	BusyTenants Tenant = 8
	Tenants     Tenant = 12
)

// Strict reports whether the tenant's limiter has RequireRedis, so that each run tests both modes.
func (t Tenant) Strict() bool { return t%2 == 0 }

// Name is what the library knows the tenant by. No name contains another.
func (t Tenant) Name() string { return fmt.Sprintf("tenant-%02d", int(t)) }

// ParseTenant is the inverse of Name.
func ParseTenant(name string) (t Tenant, err error) {
	_, err = fmt.Sscanf(name, "tenant-%d", &t)
	return t, err
}

// Worker identifies one process.
type Worker int

// Span is a stretch of time.
type Span struct{ From, To time.Time }

// Overlaps reports whether the spans share a moment.
func (s Span) Overlaps(other Span) bool { return !s.From.After(other.To) && !other.From.After(s.To) }

// Contains reports whether other lies wholly within s.
func (s Span) Contains(other Span) bool { return !other.From.Before(s.From) && !other.To.After(s.To) }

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

// Create is one attempt to create a row. The fields after Outcome are for a granted one.
type Create struct {
	Call
	Outcome Outcome

	Row       int64
	Landed    time.Time // the INSERT had returned
	Ended     time.Time // Commit or Cancel had returned
	Renewing  bool      // slow on purpose, under Do, which must keep its lease
	Confirmed bool      // Commit returned nil
	Overrun   bool      // told of ErrOverrun, and undone
}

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
	Tenant   Tenant
	Row      int64
	Inserted bool
	At       time.Time
}

// Plan is a limit for every tenant. It was written to the database and refreshed within Change.
type Plan struct {
	Max    int64
	Change Span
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
)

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
	Creates       []*Create
	Reads         []*Read
	Invalidations []*Invalidation
	Changes       []Change // in the order in which each tenant's were committed

	Plans     []Plan
	Outages   []Outage
	Losses    []Span // moments at which Redis forgot reservations
	Rollbacks []Span // stretches whose acknowledged writes Redis lost, while it kept older ones
}
