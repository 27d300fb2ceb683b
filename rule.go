package rediscaps

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/store"
)

var calendars = map[Period]store.Calendar{Day: {Days: 1}, Week: {Days: 7}, Month: {Months: 1}, Year: {Months: 12}, Lifetime: {Lifetime: true}}

func (l Limit) kind() *store.Kind {
	switch {
	case l.Sliding:
		return store.Sliding
	case l.Refill:
		return store.TokenBucket
	case l.Window != 0:
		return store.Window
	case l.Concurrent:
		return store.Concurrent
	case l.Period != "":
		return store.Budget
	}
	return store.Cap
}

// countField names a field that is set and that only a CountLimiter takes, if any.
func (l Limit) countField() string {
	switch {
	case l.Window != 0:
		return "Window"
	case l.Concurrent:
		return "Concurrent"
	case l.Period != "":
		return "Period"
	case l.Unit != "":
		return "Unit"
	}
	return ""
}

// newRule makes a Limit ready for this limiter.
func (l *limiter) newRule(limit Limit) *store.Rule {
	r := &store.Rule{
		Kind: limit.kind(), Namespace: string(limit.Namespace), Name: limit.Name, Unit: limit.Unit,
		Variables: slices.Sorted(slices.Values(limit.Variables)),
		Max:       limit.Max, Plans: limit.plansDigest(), Window: limit.Window, Calendar: calendars[limit.Period],
		Global: limit.Global, FailOpen: limit.FailOpen, Shadow: limit.Shadow,
		Describe: func(c store.Counter) string { return keyOf(c).String() },
	}
	if l.keyKind == keys.Size {
		r.Kind = store.Size
	}
	r.MaxFunc = l.maxFuncOf(limit)
	bindCallbacks(r, &l.cfg)
	r.FormerKeys = keys.NewSpace(r.Namespace, l.keyKind, r.Name, ":"+limit.meaning())
	if r.Kind.Periodic {
		// A budget keeps its usage when its conditions are edited. The key that has them in
		// its meaning is still read, since usage is stored there too.
		limit.Conditions = nil
	}
	r.Keys = keys.NewSpace(r.Namespace, l.keyKind, r.Name, ":"+limit.meaning())
	return r
}

// meaning is a digest of what a limit counts, for its keys. It ignores the order
// of variables, conditions and values, which changes nothing that is counted.
func (l Limit) meaning() string {
	lines := []string{fmt.Sprintf("window %d", l.Window.Milliseconds())}
	if kind := l.kind(); kind != store.Cap && kind != store.Window {
		lines = append(lines, strings.TrimSpace(kind.Name+" "+string(l.Period)))
	}
	for _, variable := range l.Variables {
		lines = append(lines, "variable "+keys.Escape(variable))
	}
	for _, condition := range l.Conditions {
		words := []string{string(condition.op), keys.Escape(condition.attr)}
		for _, value := range condition.sorted {
			words = append(words, keys.Escape(value))
		}
		lines = append(lines, strings.Join(words, " "))
	}
	slices.Sort(lines)
	digest := sha256.Sum256([]byte(strings.Join(slices.Compact(lines), "\n")))
	return hex.EncodeToString(digest[:4])
}

// maxFuncOf returns what decides a counter's limit: the tenant's plan, and then the
// user's MaxFunc. It is nil if the limit's own Max does.
func (l *limiter) maxFuncOf(defined Limit) func(context.Context, store.Counter) (int64, error) {
	if len(defined.Plans) == 0 && l.cfg.MaxFunc == nil {
		return nil
	}
	return func(ctx context.Context, c store.Counter) (int64, error) {
		limit := defined
		if len(limit.Plans) > 0 {
			plan, err := l.planOf(ctx, c)
			if err != nil {
				return 0, err
			}
			if most, ok := limit.Plans[plan]; ok {
				limit.Max = most
			}
		}
		if l.cfg.MaxFunc == nil {
			return limit.Max, nil
		}
		most, err := l.cfg.MaxFunc(ctx, keyOf(c), limit.clone())
		if err != nil {
			return 0, fmt.Errorf("MaxFunc: %w", err)
		}
		if checkMax("", most) != nil {
			return 0, checkMax(fmt.Sprintf("MaxFunc's result for %v", c), most)
		}
		return most, nil
	}
}

// bindCallbacks gives the rule those callbacks that its kind uses, with checks on their results.
func bindCallbacks(r *store.Rule, cfg *CountConfig) {
	if r.Kind.Counted {
		r.CountFunc = func(ctx context.Context, c store.Counter, _ store.Period) (int64, error) {
			count, err := cfg.Counter(ctx, keyOf(c))
			return count, checkCount("Counter", c, count, err)
		}
	}
	if r.Kind.Periodic && cfg.SpentFunc != nil {
		r.CountFunc = func(ctx context.Context, c store.Counter, p store.Period) (int64, error) {
			start, end := time.UnixMilli(p.Start).UTC(), time.UnixMilli(p.End).UTC()
			if whole, _ := r.Calendar.Period(time.Time{}, p.Start, store.Period{}); r.Calendar.Lifetime {
				if start = time.Unix(0, 0).UTC(); p.End == whole.End {
					end = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)
				}
			}
			spent, err := cfg.SpentFunc(ctx, keyOf(c), start, end)
			return spent, checkCount("SpentFunc", c, spent, err)
		}
	}
	if r.Kind.Periodic && cfg.CreditFunc != nil {
		r.CreditFunc = cfg.CreditFunc.bind
	}
	if r.Kind.Periodic && !r.Calendar.Lifetime && cfg.AnchorFunc != nil {
		r.AnchorFunc = func(ctx context.Context, c store.Counter) (time.Time, error) {
			anchor, err := cfg.AnchorFunc(ctx, keyOf(c))
			if err != nil {
				return anchor, fmt.Errorf("AnchorFunc: %w", err)
			}
			if year := anchor.Year(); !anchor.IsZero() && (year < 1900 || year > 9999) {
				return anchor, configErrorf("AnchorFunc's result for %v is in the year %d, and must be from 1900 to 9999", c, year)
			}
			return anchor, nil
		}
	}
}

func checkCount(callback string, c store.Counter, count int64, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", callback, err)
	}
	if count < 0 || count > MaxAmount {
		return configErrorf("%s's result for %v is %d, and must be from 0 to %d", callback, c, count, MaxAmount)
	}
	return nil
}
