package quota

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Rule is a limit as the protocol needs it. Fill in the limit's own fields, and
// then call [Config.Prepare].
type Rule struct {
	store.Rule

	Namespace, Name, Unit string
	Global, FailOpen      bool
	Calendar              Calendar // a budget's

	// The callbacks. Each is nil if the limit has none, and returns only valid results.
	MaxFunc    func(ctx context.Context, t *Target) (int64, error)
	CountFunc  func(ctx context.Context, t *Target, period store.Period) (int64, error)
	AnchorFunc func(ctx context.Context, t *Target) (time.Time, error)

	// Describe names a counter in an error.
	Describe func(t *Target) string

	// FormerKey, if set, returns where a budget's usage may have been stored before it had its present key.
	FormerKey func(t *Target) string

	// listing is a copy that takes any recount, for counters that are only shown.
	listing *store.Rule

	// waived is an unlimited copy of a shadow, for a call that could not count it.
	waived *store.Rule

	// observed returns a copy whose grants tell the usage, from which a queue learns the room.
	observed func() *store.Rule

	// refusing says that this Global limit refused the last request that it saw.
	refusing atomic.Bool
}

// Prepare completes a rule from the settings.
func (cfg *Config) Prepare(r *Rule) {
	r.Lease, r.RefreshEvery, r.RecheckAfter, r.Timeout = cfg.Lease, cfg.RefreshEvery, cfg.RecheckAfter, cfg.Timeout
	// A counter outlives its count, so that an old count is there to go on with
	// when the database fails.
	r.Keep = 10*cfg.RefreshEvery + 2*cfg.Lease + cfg.longestLockLife()
	r.Dynamic = r.MaxFunc != nil
	r.Static = !r.Dynamic && !r.Kind.Periodic && (!r.Kind.Counted || r.Max == store.Unlimited)
	if r.Kind.Periodic {
		r.Window = r.Calendar.longest()
	}
	if r.Shadow {
		waived := r.Rule
		waived.Max, waived.Dynamic, waived.Static = store.Unlimited, false, true
		r.waived = &waived
		cfg.Store.Prepare(r.waived)
	}
	listing := r.Rule
	listing.Listing, listing.Added = true, time.Time{}
	r.listing = &listing
	cfg.Store.Prepare(r.listing)
	r.Bypassed = r.Kind.Counted || r.FailOpen && r.CountFunc != nil
	r.observed = sync.OnceValue(func() *store.Rule { // Added is not set yet.
		observed := r.Rule
		observed.Observed = true
		cfg.Store.Prepare(&observed)
		return &observed
	})
	cfg.Store.Prepare(&r.Rule)
}

// Refreshable reports whether the rule's counters may hold a callback's result.
func (r *Rule) Refreshable() bool { return !r.Static || r.Kind.Counted }

// Target is one counter that a request concerns. It is immutable.
type Target struct {
	Rule   *Rule
	Key    string // in the store
	Tenant string // empty for a Global limit
	Values string // of the limit's variables, encoded
	Amount int64

	waiter *waiter // if its request has a Wait
}

func (t *Target) String() string { return t.Rule.Describe(t) }

func (t *Target) counter() store.Counter { return store.Counter{Rule: &t.Rule.Rule, Key: t.Key} }

func (t *Target) claim() store.Claim {
	return store.Claim{Counter: t.counter(), Amount: t.Amount, FreshAfter: store.MaxAmount, Found: store.Now}
}

func (t *Target) former() (former Target, ok bool) {
	if former = *t; t.Rule.FormerKey != nil {
		former.Key = t.Rule.FormerKey(t)
	}
	return former, former.Key != t.Key
}

// Need is the room that the target needs. An estimate of 0 needs some, since a
// report may follow.
func (t *Target) Need() int64 {
	if t.Rule.Kind.Metered {
		return max(t.Amount, 1)
	}
	return t.Amount
}

func (t *Target) global() bool { return t.Rule.Global }

// FirstEnforced returns the first target that is no shadow, or nil.
func FirstEnforced(targets []Target) *Target {
	for i := range targets {
		if !targets[i].Rule.Shadow {
			return &targets[i]
		}
	}
	return nil
}

// DropShadows removes the shadows from targets, in place.
func DropShadows(targets []Target) []Target {
	return slices.DeleteFunc(targets, func(t Target) bool { return t.Rule.Shadow })
}

// splitGlobal splits items into those on the tenant's counters and those on
// global ones. One step of the store cannot take both.
func splitGlobal[T any](items []T, isGlobal func(*T) bool) (own, global []T) {
	for i := range items {
		if isGlobal(&items[i]) {
			global = append(global, items[i])
		}
	}
	if len(global) == 0 {
		return items, nil
	}
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return isGlobal(&item) }), global
}
