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
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// rule is a Limit made ready for one limiter. It is immutable once it is in use.
type rule struct {
	Limit
	quota     quota.Rule
	space     keys.Space
	variables []string // in the order of the keys
}

var calendars = map[Period]quota.Calendar{Day: {Days: 1}, Week: {Days: 7}, Month: {Months: 1}, Year: {Months: 12}}

func (l Limit) kind() *store.Kind {
	switch {
	case l.Sliding:
		return store.Sliding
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

func newRule(limit Limit, keyKind keys.Kind, cfg *CountConfig) *rule {
	r := &rule{
		Limit:     limit.clone(),
		space:     keys.NewSpace(string(limit.Namespace), keyKind, limit.Name, ":"+limit.meaning()),
		variables: slices.Sorted(slices.Values(limit.Variables)),
		quota: quota.Rule{
			Rule: store.Rule{
				Kind: limit.kind(), Max: limit.Max, Window: limit.Window, Shadow: limit.Shadow,
				Observed: cfg.Observer != nil || cfg.Prefetch > 0,
			},
			Namespace: string(limit.Namespace), Name: limit.Name, Unit: limit.Unit,
			Global: limit.Global, FailOpen: limit.FailOpen, Calendar: calendars[limit.Period],
			Describe: func(t *quota.Target) string { return keyOf(t).String() },
		},
	}
	if keyKind == keys.Size {
		r.quota.Kind = store.Size
	}
	if limit.Period != "" && len(limit.Conditions) > 0 {
		// A budget keeps its usage when its conditions are edited. The key that has them in
		// its meaning is still read, since usage is stored there too.
		former := r.space
		limit.Conditions = nil
		r.space = keys.NewSpace(string(limit.Namespace), keyKind, limit.Name, ":"+limit.meaning())
		r.quota.FormerKey = func(t *quota.Target) string { return former.Key(t.Tenant, t.Values) }
	}
	r.bindCallbacks(cfg)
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

// bindCallbacks gives the rule those callbacks that its kind uses, with checks on their results.
func (r *rule) bindCallbacks(cfg *CountConfig) {
	if cfg.MaxFunc != nil {
		r.quota.MaxFunc = func(ctx context.Context, t *quota.Target) (int64, error) {
			limit, err := cfg.MaxFunc(ctx, keyOf(t), r.clone())
			if err != nil {
				return 0, fmt.Errorf("MaxFunc: %w", err)
			}
			if checkMax("", limit) != nil {
				return 0, checkMax(fmt.Sprintf("MaxFunc's result for %v", t), limit)
			}
			return limit, nil
		}
	}
	if r.quota.Kind.Counted {
		r.quota.CountFunc = func(ctx context.Context, t *quota.Target, _ store.Period) (int64, error) {
			count, err := cfg.Counter(ctx, keyOf(t))
			return count, checkCount("Counter", t, count, err)
		}
	}
	if r.quota.Kind.Periodic && cfg.SpentFunc != nil {
		r.quota.CountFunc = func(ctx context.Context, t *quota.Target, p store.Period) (int64, error) {
			spent, err := cfg.SpentFunc(ctx, keyOf(t), time.UnixMilli(p.Start).UTC(), time.UnixMilli(p.End).UTC())
			return spent, checkCount("SpentFunc", t, spent, err)
		}
	}
	if r.quota.Kind.Periodic && cfg.AnchorFunc != nil {
		r.quota.AnchorFunc = func(ctx context.Context, t *quota.Target) (time.Time, error) {
			anchor, err := cfg.AnchorFunc(ctx, keyOf(t))
			if err != nil {
				return anchor, fmt.Errorf("AnchorFunc: %w", err)
			}
			if year := anchor.Year(); !anchor.IsZero() && (year < 1900 || year > 9999) {
				return anchor, configErrorf("AnchorFunc's result for %v is in the year %d, and must be from 1900 to 9999", t, year)
			}
			return anchor, nil
		}
	}
}

func checkCount(callback string, t *quota.Target, count int64, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", callback, err)
	}
	if count < 0 || count > MaxAmount {
		return configErrorf("%s's result for %v is %d, and must be from 0 to %d", callback, t, count, MaxAmount)
	}
	return nil
}
