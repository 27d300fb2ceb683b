package rediscaps

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"
)

const (
	// Unlimited is the Max that allows any amount. It is the largest int64, so
	// that min, a test for > 0 and io.LimitReader need no special case.
	Unlimited int64 = math.MaxInt64

	// MaxAmount is the largest amount, count or limit other than [Unlimited].
	// Redis's scripts and JavaScript hold numbers exactly up to here.
	MaxAmount int64 = 1<<53 - 1

	// MaxLimits is the most limits that one limiter can have.
	MaxLimits = 256

	// The most that one limit can have. Every request pays for each.
	maxVariables, maxConditions = 64, 64

	// longestDuration keeps sums of settings far from overflow.
	longestDuration = 10 * 366 * 24 * time.Hour
)

// Limit is a definition: plain data that holds no state and round-trips through
// JSON. See [ParseLimits] for that form, and for YAML and Viper.
//
// There are six kinds of limit. Any other mix of these fields is an [ErrConfig].
//
//	kind        fields           what it limits
//	cap         none             what exists
//	window      Window           what a fixed window admits
//	sliding     Window, Sliding  what any span of that length admits
//	bucket      Window, Refill   a burst of Max, and then Max for each Window
//	concurrent  Concurrent       what is running
//	budget      Period           what is spent in a calendar or billing period
//
// Namespace and Name identify a limit. A change of Max, Plans, Unit, Shadow or
// FailOpen keeps its counters, and so does one of a budget's Conditions. A change of anything
// else gives it new ones, since the old numbers would mean something else.
type Limit struct {
	// Namespace is the same for all limits of a limiter.
	Namespace Namespace

	// Name is unique within the Namespace.
	Name string

	// Max is the most that is allowed: 0 for nothing, up to [MaxAmount], or
	// [Unlimited]. Plans override it for each tenant, and a [MaxFunc] for each counter.
	Max int64

	// Window limits what is admitted in each window of this length, a whole
	// number of milliseconds that starts at first use. A windowed counter lives
	// in Redis alone, and a failed create or a delete gives nothing back to it.
	Window time.Duration

	// Variables are the attributes that qualify the counter: there is one
	// counter for each tenant and set of values. There can be 64.
	Variables []string

	// Conditions are checked in order, and all must hold for the limit to apply.
	// There can be 64.
	Conditions []Condition

	// Global makes all tenants share the counter. Its Key has no Tenant.
	Global bool

	// Shadow makes the limit count and report to the observer, but never refuse,
	// fail a request or lower Available.
	Shadow bool

	// FailOpen skips the limit while Redis is down, where it would otherwise
	// give [ErrUnavailable]. A budget is decided by the limiter's SpentFunc
	// instead, if there is one. A cap cannot have it: its Counter decides.
	FailOpen bool `mapstructure:"fail_open"`

	// Sliding makes Max hold for every span of length Window, so that there is
	// no double burst where two fixed windows meet. Room comes back at most
	// Window/30 late.
	Sliding bool

	// Concurrent limits what is running. A request holds its amount from the
	// grant until it commits or cancels, or until its lease ends.
	Concurrent bool

	// Period makes the limit a budget: what may be spent in each day, week,
	// month or year. Work is charged to the period in which it ends.
	Period Period

	// Unit is what the limit counts, such as "tokens". [Request.NFor] and the
	// other methods that take a limit's name take its Unit too, and then mean
	// all the limits that share it. A request that charges such a limit must
	// give its amount with NFor. A Unit must not be another limit's Name.
	Unit string

	// Plans gives the Max for the tenants on each plan, by the name that the
	// limiter's [PlanFunc] returns. Max itself is for all other tenants. An edit
	// holds at once, as one of Max does. A Global limit cannot have Plans.
	Plans map[string]int64

	// Refill makes the limit a token bucket that holds Max, starts full, and refills
	// evenly in one Window. In any span d it admits at most Max + Max*d/Window. A report
	// above the estimate leaves a debt, which the refill pays first. One below it gives
	// back only what the refill has not. Prefetch takes no blocks from it.
	Refill bool
}

// Period is the length of a budget's period. Periods follow the UTC calendar,
// with weeks that begin on Monday, unless the limiter has an AnchorFunc.
type Period string

// The periods that a budget can have.
const (
	Day   Period = "day"
	Week  Period = "week"
	Month Period = "month"
	Year  Period = "year"

	// Lifetime is a budget that never starts again, such as a trial or a prepaid balance.
	// SpentFunc gets a span from 1970 to the year 9999, and a Counter has no period.
	Lifetime Period = "lifetime"
)

// MaxFunc returns the limit of one counter, for example an exception for one tenant.
// It is called for every limit of its limiter; to keep a default, return
// limit.Max, which is that of the tenant's plan if the limit has Plans. The result
// is cached in Redis.
//
// It runs under the same rules as a [CounterFunc]. [ErrNotFound], or an error
// with a status below 500 (see [WithStatus]), is an answer and not a failure: it
// goes to the caller as it is, even if an earlier limit is cached.
type MaxFunc func(ctx context.Context, key Key, limit Limit) (int64, error)

// Applies reports whether req meets all the limit's conditions. If one needs an
// attribute that req lacks, the error is an [ErrConfig], as it is from a limiter.
func (l Limit) Applies(req Request) (bool, error) {
	applies, undecided := allHold(l.Conditions, req)
	if undecided != nil && undecided.op == "" {
		return false, undecided.validate(fmt.Sprintf("a condition of limit %q", clip(l.Name)))
	}
	if undecided != nil {
		return false, configErrorf("limit %q needs the attribute %q", l.Name, undecided.attr)
	}
	return applies, nil
}

func (l Limit) clone() Limit {
	l.Variables = slices.Clone(l.Variables)
	l.Conditions = slices.Clone(l.Conditions)
	l.Plans = maps.Clone(l.Plans)
	return l
}

// validateLimits checks what holds for the limits of any limiter.
func validateLimits(limits []Limit) error {
	if len(limits) == 0 {
		return configErrorf("Limits is empty: to lift a limit, set its Max to Unlimited")
	}
	if len(limits) > MaxLimits {
		return configErrorf("Limits has %d limits, and the most is %d", len(limits), MaxLimits)
	}
	for i, limit := range limits {
		field := fmt.Sprintf("Limits[%d]", i)
		if err := limit.validate(field); err != nil {
			return err
		}
		if limit.Namespace != limits[0].Namespace {
			// %+q tells apart names that only look the same.
			return configErrorf("%s.Namespace is %+q, but Limits[0] has %+q, and a limiter has only one",
				field, limit.Namespace, limits[0].Namespace)
		}
		if first := slices.IndexFunc(limits, func(l Limit) bool { return l.Name == limit.Name }); first < i {
			return configErrorf("%s.Name %q is also the name of Limits[%d]", field, limit.Name, first)
		}
		if other := slices.IndexFunc(limits, func(l Limit) bool { return l.Name == limit.Unit }); limit.Unit != "" && other >= 0 && other != i {
			return configErrorf("%s.Unit %q is the name of Limits[%d], so NFor could not tell them apart", field, limit.Unit, other)
		}
	}
	return nil
}

func (l Limit) validate(field string) error {
	if err := checkName(field+".Namespace", string(l.Namespace)); err != nil {
		return err
	}
	if err := checkName(field+".Name", l.Name); err != nil {
		return err
	}
	if err := checkMax(field+".Max", l.Max); err != nil {
		return err
	}
	if err := l.validateKind(field); err != nil {
		return err
	}
	if err := l.validatePlans(field); err != nil {
		return err
	}
	if l.Unit != "" {
		if err := checkName(field+".Unit", l.Unit); err != nil {
			return err
		}
	}
	if len(l.Variables) > maxVariables {
		return configErrorf("%s has %d Variables, and the most is %d", field, len(l.Variables), maxVariables)
	}
	if len(l.Conditions) > maxConditions {
		return configErrorf("%s has %d Conditions, and the most is %d: OneOf can list many values", field, len(l.Conditions), maxConditions)
	}
	for i, variable := range l.Variables {
		if err := checkName(fmt.Sprintf("%s.Variables[%d]", field, i), variable); err != nil {
			return err
		}
		if slices.Contains(l.Variables[:i], variable) {
			return configErrorf("%s.Variables has %q twice", field, variable)
		}
	}
	for i, condition := range l.Conditions {
		if err := condition.validate(fmt.Sprintf("%s.Conditions[%d]", field, i)); err != nil {
			return err
		}
	}
	return nil
}

// validateKind checks that the fields describe exactly one of the six kinds.
func (l Limit) validateKind(field string) error {
	windowed, budget := l.Window != 0, l.Period != ""
	switch {
	case l.Window < 0 || l.Window > longestDuration || l.Window%time.Millisecond != 0:
		return configErrorf("%s.Window is %v, and must be whole milliseconds from 0 to 10 years", field, l.Window)
	case budget && !slices.Contains([]Period{Day, Week, Month, Year, Lifetime}, l.Period):
		return configErrorf("%s.Period is %q, and must be %q, %q, %q, %q or %q: for any other length use Window",
			field, clip(string(l.Period)), Day, Week, Month, Year, Lifetime)
	case windowed && budget:
		return configErrorf("%s has both Window and Period: to have both, write two limits", field)
	case l.Concurrent && windowed:
		return configErrorf("%s has both Concurrent and Window: to have both, write two limits", field)
	case l.Concurrent && budget:
		return configErrorf("%s has both Concurrent and Period: to have both, write two limits", field)
	case l.Sliding && !windowed:
		return configErrorf("%s.Sliding needs a Window: no other kind of limit slides", field)
	case l.Refill && !windowed:
		return configErrorf("%s.Refill needs a Window: the time in which an empty bucket fills", field)
	case l.Refill && l.Sliding:
		return configErrorf("%s has both Refill and Sliding: to have both, write two limits", field)
	case l.FailOpen && !windowed && !budget && !l.Concurrent:
		return configErrorf("%s.FailOpen needs a Window, a Period or Concurrent, and so a CountLimiter: "+
			"no other limit is skipped while Redis is down", field)
	}
	return nil
}

func checkMax(what string, limit int64) error {
	if limit < 0 || limit > MaxAmount && limit != Unlimited {
		return configErrorf("%s is %d, and must be from 0 to %d; for no limit use Unlimited", what, limit, MaxAmount)
	}
	return nil
}
