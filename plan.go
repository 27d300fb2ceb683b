package rediscaps

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/rediscaps/rediscaps/internal/store"
)

// PlanFunc returns the name of the tenant's plan, or "" for none. A limit whose
// Plans have that name gives the tenant that Max, and any other its own Max.
// Names match exactly. One that no limit of the limiter has is probably a
// mistake, so the observer is told of it once, with [OpNotice].
//
// It is called for each counter of a limit that has Plans, just before [MaxFunc]
// and under the same rules, and not on every request. After a change of plan,
// call [CountLimiter.Refresh] to make it hold at once.
type PlanFunc func(ctx context.Context, tenant string) (string, error)

func (l Limit) validatePlans(field string) error {
	if l.Global && len(l.Plans) > 0 {
		return configErrorf("%s has both Global and Plans, but a counter that all tenants share has no plan", field)
	}
	for _, plan := range slices.Sorted(maps.Keys(l.Plans)) {
		if plan == "" {
			return configErrorf("%s.Plans has a plan with no name: Max is for the tenants on no plan", field)
		}
		if err := checkName("a name in "+field+".Plans", plan); err != nil {
			return err
		}
		if err := checkMax(fmt.Sprintf("%s.Plans[%q]", field, plan), l.Plans[plan]); err != nil {
			return err
		}
	}
	return nil
}

// plansDigest tells one set of Plans from another. It is "" for none.
func (l Limit) plansDigest() string {
	if len(l.Plans) == 0 {
		return ""
	}
	digest := sha256.New()
	for _, plan := range slices.Sorted(maps.Keys(l.Plans)) {
		_, _ = fmt.Fprintf(digest, "%q %d\n", plan, l.Plans[plan]) // A hash takes every write.
	}
	return hex.EncodeToString(digest.Sum(nil)[:8])
}

// planOf asks for the plan of a counter's tenant.
func (l *limiter) planOf(ctx context.Context, c store.Counter) (string, error) {
	plan, err := l.cfg.PlanFunc(ctx, c.Tenant)
	if err != nil {
		return "", fmt.Errorf("PlanFunc: %w", err)
	}
	if plan != "" && !l.rules.Load().hasPlan(plan) && l.unknownPlans.add(clip(plan)) {
		l.engine.Notice(c, fmt.Errorf("rediscaps: PlanFunc returned the plan %q, which is in no limit's Plans, "+
			"so its tenants get each limit's Max", clip(plan)))
	}
	return plan, nil
}

func (s *ruleSet) hasPlan(plan string) bool {
	return slices.ContainsFunc(s.defined, func(l Limit) bool {
		_, has := l.Plans[plan]
		return has
	})
}

// maxUnknownPlans bounds the notices of a PlanFunc that returns a new name for each tenant.
const maxUnknownPlans = 100

// unknownPlans are the names that the observer has been told of.
type unknownPlans struct {
	mu    sync.Mutex
	names []string
}

// add reports whether the plan is due a notice.
func (u *unknownPlans) add(plan string) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.names) == maxUnknownPlans || slices.Contains(u.names, plan) {
		return false
	}
	u.names = append(u.names, plan)
	return true
}
