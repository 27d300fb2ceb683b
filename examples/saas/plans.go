package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps"
)

// freePlan gets each limit's max, so the file need not name it.
const freePlan = "free"

// plan is the limiters' PlanFunc. Its 404 for an unknown tenant reaches the client as it is.
func (db database) plan(ctx context.Context, tenant string) (plan string, err error) {
	err = db.QueryRowContext(ctx, `SELECT plan FROM tenants WHERE name = $1`, tenant).Scan(&plan)
	if plan == freePlan {
		plan = ""
	}
	return plan, orNotFound(err, "tenant", tenant)
}

// hasPlan reports whether a tenant can sign up for a plan.
func (s stores) hasPlan(plan string) bool {
	limits := slices.Concat(s.projects.Limits(), s.keys.Limits(), s.files.Limits(), s.exports.Limits(), s.uploads.Limits())
	return plan == freePlan || slices.ContainsFunc(limits, func(l rediscaps.Limit) bool {
		_, has := l.Plans[plan]
		return has
	})
}

// limitSets is the file's limits, by limiter.
type limitSets struct{ projects, keys, files, exports, uploads []rediscaps.Limit }

// splitLimits refuses a file that lacks one of the service's limits, or has another.
func splitLimits(limits []rediscaps.Limit) (limitSets, error) {
	var errs []error
	rest := slices.Clone(limits)
	take := func(names ...string) (set []rediscaps.Limit) {
		for _, name := range names {
			i := slices.IndexFunc(rest, func(l rediscaps.Limit) bool { return l.Namespace == namespace && l.Name == name })
			if i < 0 {
				errs = append(errs, fmt.Errorf("the limit %q in %q is missing", name, namespace))
				continue
			}
			set, rest = append(set, rest[i]), slices.Delete(rest, i, i+1)
		}
		return set
	}
	sets := limitSets{
		projects: take(limitProjects), keys: take(limitKeys), exports: take(limitExports), uploads: take(limitUpload),
		files: take(limitFiles, limitStorage), // One limiter, so that a file is charged to both or to neither.
	}
	for _, l := range rest {
		errs = append(errs, fmt.Errorf("the service has no limit %q in %q", l.Name, l.Namespace))
	}
	return sets, errors.Join(errs...)
}

// setLimits takes an edit of the file.
func (s *service) setLimits(limits []rediscaps.Limit) error {
	sets, err := splitLimits(limits)
	if err != nil {
		return err
	}
	// A trial run, so that no limiter takes an edit that another refuses. It does no I/O.
	if _, err := newStores(sets, s.db, s.rdb, nil, nil); err != nil {
		return err
	}
	return errors.Join(s.projects.SetLimits(sets.projects), s.keys.SetLimits(sets.keys), s.files.SetLimits(sets.files),
		s.exports.SetLimits(sets.exports), s.uploads.SetLimits(sets.uploads))
}
