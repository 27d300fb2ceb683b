package history

import (
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
)

// The settings that all workers run with and the judges hold them to.
const (
	Lease        = 2 * time.Second
	RecheckAfter = time.Second
	Timeout      = 500 * time.Millisecond
	Recovery     = 2 * time.Second // from the return of Redis to the return of service
	Linger       = Lease / 10      // how long an interrupted create keeps its slot, and a turn lasts in an outage
)

// Setup is the part of the limiters' configuration that differs between runs.
type Setup struct {
	Limits       []rediscaps.Limit // each with its first plan as Max
	RefreshEvery time.Duration
	Prefetch     time.Duration // of two workers in three
	SpentFunc    bool          // budgets are re-seeded from the database
	Waits        bool          // some requests wait for room
}

// Limits that a run does not get to the end of.
const (
	Roomy   = 1 << 40   // as a Max
	Endless = time.Hour // as a Window
)

// Callers is how many creates each worker runs at once.
const Callers = 8

// Tokens is the Unit of the limits that are charged an estimate, and then told what was used.
const Tokens = "tokens"

// MostTokens bounds both of those amounts.
const MostTokens = 10

// Mark is the share of a limit whose crossing the workers report.
const Mark = 0.5

// Has reports whether any of the limits matches.
func (s Setup) Has(match func(rediscaps.Limit) bool) bool {
	return slices.ContainsFunc(s.Limits, match)
}

// IsCap reports whether the limit is on what exists.
func IsCap(l rediscaps.Limit) bool { return l.Window == 0 && !l.Concurrent && l.Period == "" }

// IsBudget reports whether the limit is on what is spent in a period.
func IsBudget(l rediscaps.Limit) bool { return l.Period != "" }

// IsSum reports whether the limit's usage only grows in a run, so that it can be added up.
func IsSum(l rediscaps.Limit) bool { return l.Period != "" || l.Window >= Endless }

// Tenant is one of Tenants tenants. The first BusyTenants create and delete all the time. The others
// never delete and create only when told to, so no stray recount mends their counters.
type Tenant int

// User is one of each tenant's Users users.
type User int

// The numbers of tenants and users.
const (
	BusyTenants Tenant = 8
	Tenants     Tenant = 12
	Users       User   = 3
)

// UserVariable is the request attribute that holds the User.
const UserVariable = "user"

// Strict reports whether the tenant's limiter has RequireRedis, so that each run tests both modes.
func (t Tenant) Strict() bool { return t%2 == 0 }

// Underestimates reports whether the tenant's work may use more than its estimate. Each mode has both sorts.
func (t Tenant) Underestimates() bool { return t%8 >= 6 }

// Name is what the library knows the tenant by. No name contains another.
func (t Tenant) Name() string { return fmt.Sprintf("tenant-%02d", int(t)) }

// ParseTenant is the inverse of Name.
func ParseTenant(name string) (t Tenant, err error) {
	_, err = fmt.Sscanf(name, "tenant-%d", &t)
	return t, err
}

// Owner is whom a row belongs to.
type Owner struct {
	Tenant Tenant
	User   User
}

// Owners returns every user of every tenant.
func Owners() (owners []Owner) {
	for tenant := range Tenants {
		for user := range Users {
			owners = append(owners, Owner{tenant, user})
		}
	}
	return owners
}

// IdleOwners returns the users of the tenants that are not busy.
func IdleOwners() []Owner { return Owners()[int(BusyTenants)*int(Users):] }

// All stands for every tenant or every user in a Counter.
const All = -1

// Counter says which rows count together under a limit. The two modes share none, not even under a
// Global limit, since RequireRedis promises nothing unless every process sets it.
type Counter struct {
	Strict bool
	Tenant Tenant
	User   User
}

// Counter returns the counter that the owner's rows are charged to under the limit.
func (o Owner) Counter(limit rediscaps.Limit) Counter {
	c := Counter{o.Tenant.Strict(), o.Tenant, o.User}
	if limit.Global {
		c.Tenant = All
	}
	if !slices.Contains(limit.Variables, UserVariable) {
		c.User = All
	}
	return c
}
