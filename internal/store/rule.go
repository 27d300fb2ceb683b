package store

import "time"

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

	// Blocks: a process may prefetch from it.
	Blocks bool
}

// The kinds. A size limit is a cap that is never counted or charged.
var (
	Cap        = &Kind{Name: "cap", Leased: true, Counted: true, Blocks: true}
	Window     = &Kind{Name: "window", Metered: true, Blocks: true}
	Sliding    = &Kind{Name: "sliding", Metered: true, Buckets: true, Blocks: true}
	Concurrent = &Kind{Name: "concurrent", Leased: true, Slots: true}
	Budget     = &Kind{Name: "budget", Leased: true, Metered: true, Periodic: true}
	Size       = &Kind{Name: "cap"}
)

// Rule is a limit with its limiter's settings. It is immutable once prepared.
type Rule struct {
	Kind *Kind

	// Max is the limit, or if Dynamic is set, the default that MaxFunc is given.
	Max     int64
	Dynamic bool

	// Window is a window's length, or the longest that a budget's period can be.
	Window time.Duration

	Static   bool // it can decide without a recount
	Shadow   bool // it never refuses
	Observed bool // a grant's Usage is wanted
	Listing  bool // a recount will do even if it was for another Max or another server
	Bypassed bool // while the store is down, the callbacks may admit without it

	// Added is when the limit came into force, if that was after the limiter
	// started. Older recounts have missed the creates that it did not see.
	Added time.Time

	Lease        time.Duration
	RefreshEvery time.Duration // no recount older than this is relied on
	RecheckAfter time.Duration
	Timeout      time.Duration // how long a block may take to come back after its end
	Keep         time.Duration // how long an idle counter lives

	// Prepared is the store's own form of the rule.
	Prepared string
}

// RefreshAhead is the age at which a counter in use is recounted in the
// background, so that no caller has to wait at RefreshEvery.
func (r *Rule) RefreshAhead() time.Duration { return r.RefreshEvery - r.RefreshEvery/6 }

// LingerFor is how long a create that was interrupted keeps its slots.
func (r *Rule) LingerFor() time.Duration { return r.Lease / 10 }

// BucketEnd returns the end of the bucket for a charge at the given time, on the counter's clock.
func (r *Rule) BucketEnd(at time.Duration) time.Duration {
	width := max(time.Millisecond, (r.Window / 30).Truncate(time.Millisecond))
	return at.Truncate(width) + width
}

// Counter names one counter.
type Counter struct {
	Rule *Rule
	Key  string
}
