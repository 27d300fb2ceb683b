package store

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/keys"
)

// Kind is a kind of limit. This table is all that the protocol knows of the
// kinds. The arithmetic of each is in a file of its name, in memstore and in lua/.
type Kind struct {
	Name string

	// Leased: a grant is a reservation, which must be renewed and ended.
	// Otherwise it is charged at once, and stays charged if the work fails.
	Leased bool

	// Metered: usage is spent for good. A report replaces the estimate, even if
	// it is higher or the work failed, and time brings the room back.
	Metered bool

	// Counted: usage is what exists in the database, so only a recount frees it.
	Counted bool

	// Slots: usage is the work that is running, which must stop without its slot.
	Slots bool

	// Periodic: usage belongs to a calendar period, which a recount works out.
	Periodic bool

	// Buckets: each charge belongs to a short span of time, and is refunded from that alone.
	Buckets bool

	// Refills: room comes back evenly, so each amount has its own time to wait.
	Refills bool

	// Blocks: a process may prefetch from it.
	Blocks bool
}

// The kinds. A size limit is a cap that is never counted or charged.
var (
	Cap         = &Kind{Name: "cap", Leased: true, Counted: true, Blocks: true}
	Window      = &Kind{Name: "window", Metered: true, Blocks: true}
	Sliding     = &Kind{Name: "sliding", Metered: true, Buckets: true, Blocks: true}
	TokenBucket = &Kind{Name: "token_bucket", Metered: true, Refills: true}
	Concurrent  = &Kind{Name: "concurrent", Leased: true, Slots: true}
	Budget      = &Kind{Name: "budget", Leased: true, Metered: true, Periodic: true}
	Size        = &Kind{Name: "cap"}
)

// Settings are a limiter's, for all of its rules.
type Settings struct {
	Lease        time.Duration
	RefreshEvery time.Duration // no recount older than this is relied on
	RecheckAfter time.Duration
	Timeout      time.Duration // also how long a block may take to come back after its end
}

// Rule is a limit with its limiter's settings. It is immutable once prepared.
type Rule struct {
	Kind *Kind
	Settings

	Namespace, Name, Unit string
	Position              int      // among the limiter's limits
	Variables             []string // in the order of the keys

	// FormerKeys differ from Keys if a budget's usage was once stored elsewhere.
	Keys, FormerKeys keys.Space

	// Max is the limit, or the default that MaxFunc is given.
	Max int64

	// Plans is a digest of the limit's plans, in letters and digits, or "" if it has none.
	Plans string

	// Window is a window's length, or the longest that a budget's period can be.
	Window   time.Duration
	Calendar Calendar

	Global, FailOpen bool
	Shadow           bool // it never refuses

	// Added is when the limit came into force, if that was after the limiter
	// started. Older recounts have missed the creates that it did not see.
	Added time.Time

	// The callbacks, for package quota. Each is nil if the limit has none, and returns only valid results.
	MaxFunc    func(ctx context.Context, c Counter) (int64, error)
	CountFunc  func(ctx context.Context, c Counter, period Period) (int64, error)
	AnchorFunc func(ctx context.Context, c Counter) (time.Time, error)
	CreditFunc func(ctx context.Context, c Counter, now int64) ([]Credit, error)

	// Describe names a counter in an error.
	Describe func(c Counter) string

	// Package quota sets the rest.

	Dynamic  bool          // its callbacks decide its Max
	Static   bool          // it can decide without a recount
	Observed bool          // a grant's Usage is wanted
	Listing  bool          // a recount will do even if it was for another Max or another server
	Bypassed bool          // while the store is down, the callbacks may admit without it
	Keep     time.Duration // how long an idle counter lives

	// These are copies that have Listing, Observed, no limit at all, or the FormerKeys.
	// AsFormer may be nil. A copy's Origin is the rule itself.
	AsListing, AsObserved, AsUnlimited, AsFormer, Origin *Rule

	// Refusing says that this Global limit refused the last request that it saw.
	Refusing *atomic.Bool

	// Prepared is the store's own form of the rule.
	Prepared string
}

// Base is the part of a limit's definition that MaxFunc's result depends on. A recount
// serves only the rules with the Base that it was made for.
type Base struct {
	Max   int64
	Plans string
}

// Base returns the rule's.
func (r *Rule) Base() Base { return Base{r.Max, r.Plans} }

// Refreshable reports whether the rule's counters may hold a callback's result.
func (r *Rule) Refreshable() bool { return !r.Static || r.Kind.Counted }

// RefreshAhead is the age at which a counter in use is recounted in the
// background, so that no caller has to wait at RefreshEvery.
func (r *Rule) RefreshAhead() time.Duration { return r.RefreshEvery - r.RefreshEvery/6 }

// LingerFor is how long a create that was interrupted keeps its slots.
func (r *Rule) LingerFor() time.Duration { return r.Lease / 10 }

// BucketEnd returns the end of the bucket for a charge at the given time, on the counter's clock.
func (r *Rule) BucketEnd(at time.Duration) time.Duration {
	width := max(time.Millisecond, (r.Window / 30).Truncate(time.Millisecond))
	return at - (at%width+width)%width + width // The time may be negative.
}

// Counter names one counter.
type Counter struct {
	Rule   *Rule
	Tenant string // empty for a Global limit
	Values string // of the limit's variables, encoded
}

// Key returns the counter's name in a store.
func (c Counter) Key() string { return string(c.AppendKey(make([]byte, 0, KeySize))) }

// KeySize is room for nearly every key. A buffer of this size stays on the stack.
const KeySize = 128

// AppendKey is Key for a lookup that should not allocate.
func (c Counter) AppendKey(buffer []byte) []byte {
	return c.Rule.Keys.Append(buffer, c.Tenant, c.Values)
}

// Is reports whether both have the same key, also under two versions of a limit.
func (c Counter) Is(other Counter) bool {
	return c.Tenant == other.Tenant && c.Values == other.Values && c.Rule.Keys == other.Rule.Keys
}

// Under returns the same tenant's counter under another rule.
func (c Counter) Under(rule *Rule) Counter { return Counter{rule, c.Tenant, c.Values} }

func (c Counter) String() string { return c.Rule.Describe(c) }
