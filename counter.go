package rediscaps

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/internal/keys"
)

// Key identifies one counter. It is comparable, and nothing in it changes over
// that counter's life.
type Key struct {
	Namespace Namespace
	Limit     string // the limit's name
	Tenant    string // empty for a Global limit

	values string // the variables, as keys.EncodeValues writes them
}

// Value returns the value of one of the limit's Variables, or "" if the limit
// has no such variable.
func (k Key) Value(variable string) string { return k.Values()[variable] }

// Values returns the limit's Variables with their values, in a new map.
func (k Key) Values() map[string]string {
	values, _ := keys.DecodeValues(k.values) // Only valid text is ever stored in a Key.
	return values
}

// With returns the key with a variable set. It builds the keys for
// [CountLimiter.Reset] and for tests of a [CounterFunc].
func (k Key) With(variable, value string) Key {
	values := k.Values()
	values[variable] = value
	k.values = keys.EncodeValues(values)
	return k
}

// String describes the key on one line, with users' text quoted.
func (k Key) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%q in %q", clip(k.Limit), clip(string(k.Namespace)))
	if k.Tenant != "" {
		fmt.Fprintf(&text, " for tenant %q", clip(k.Tenant))
	}
	values := k.Values()
	for _, variable := range slices.Sorted(maps.Keys(values)) {
		fmt.Fprintf(&text, ", %q=%q", clip(variable), clip(values[variable]))
	}
	return text.String()
}

// Counter is a snapshot of one counter.
type Counter struct {
	Key Key

	// Max is the limit in force, which may be [Unlimited].
	Max int64

	// Used is what exists, what the current window has admitted, or what a
	// budget has spent in this period. It can exceed a Max that was lowered, or
	// after a report of more than was reserved. For a token bucket it is what is missing.
	Used int64

	// Reserved is held by work in flight. It is not part of Used.
	Reserved int64

	// Window is the limit's Window. It is 0 for the kinds that have none.
	Window time.Duration

	// ResetsIn is what is left of a fixed window or of a budget's period. For a
	// sliding limit it is the time until the oldest part of Used comes free. A
	// window's is 0 until first use. A token bucket's is the time until it is full.
	ResetsIn time.Duration

	// Concurrent is set for a concurrent limit. What is running is Reserved.
	Concurrent bool

	// PeriodStart and PeriodEnd are a budget's current period, which ends just
	// before PeriodEnd. They are zero for other kinds, and for a Lifetime budget.
	PeriodStart, PeriodEnd time.Time

	// Credit is the part of Max that credits give in this period, whether it is used or not.
	Credit int64
}

// Available returns how much more fits. It is never below 0, and is [Unlimited]
// when Max is.
func (c Counter) Available() int64 {
	if c.Max == Unlimited {
		return Unlimited
	}
	return max(0, c.Max-c.Used-c.Reserved)
}

// CounterFunc returns how much exists now for one counter. It must read the
// source of truth: the primary database, not a replica or a cache, and outside
// any transaction of the request.
//
// One call serves every caller who waits for it. So ctx has the first caller's
// values but not its cancellation, and CallbackTimeout as its deadline. A panic
// becomes an error for all who wait.
type CounterFunc func(ctx context.Context, key Key) (int64, error)

// SpentFunc returns what the source of truth has recorded for one budget's
// counter, from start until before end. It runs under the same rules as a
// [CounterFunc]. The record may be written during the work, or some time after it.
type SpentFunc func(ctx context.Context, key Key, start, end time.Time) (int64, error)

// AnchorFunc returns the moment from which a budget's periods are laid out, such
// as the subscription's start, in the time zone that they follow. An anchor on the
// 31st gives 28 February and then 31 March. The zero time means the default.
//
// It runs with [MaxFunc], under the same rules, and not on every request. If it
// gives a new anchor, the period under way keeps its usage, and ends at the first
// new boundary that is at most a tenth of a period before the end that it first had.
type AnchorFunc func(ctx context.Context, key Key) (time.Time, error)
