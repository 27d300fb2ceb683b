package main

import (
	"context"
	"database/sql"
	"errors"
	"net/http"

	"github.com/rediscaps/rediscaps"
)

// putTenant signs a tenant up or changes its plan, with effect at once.
func (s *service) putTenant(w http.ResponseWriter, r *http.Request) error {
	plan, err := readName(r, "plan")
	if err != nil {
		return err
	}
	req := caller(r)
	err = s.db.change(r.Context(), `INSERT INTO tenants SELECT $1, name FROM plans WHERE name = $2
		ON CONFLICT (name) DO UPDATE SET plan = excluded.plan`, req.Tenant(), plan)
	if errors.Is(err, sql.ErrNoRows) {
		return problemf(http.StatusBadRequest, "There is no plan %q.", plan)
	}
	if err != nil {
		return err
	}
	// The plan has changed, even if the client hangs up now.
	if err := s.refreshLimits(context.WithoutCancel(r.Context()), req); err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, map[string]string{"tenant": req.Tenant(), "plan": plan})
	return nil
}

// refreshLimits makes every process read the tenant's plan again.
func (s *service) refreshLimits(ctx context.Context, req rediscaps.Request) error {
	_ = s.projects.Refresh(ctx, req)
	_ = s.files.Refresh(ctx, req)
	_ = s.uploads.Refresh(ctx, req)

	// Each user has a counter, and with it a copy of the limit.
	users, err := s.db.users(ctx, req.Tenant())
	for _, user := range users {
		_ = s.keys.Refresh(ctx, req.With(attrUser, user))
	}
	return err
}

// users returns a slice, so that its connection is free before Refresh needs one.
func (db database) users(ctx context.Context, tenant string) ([]string, error) {
	rows, err := db.QueryContext(ctx, `SELECT name FROM users WHERE tenant = $1`, tenant)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	var users []string
	for rows.Next() {
		var user string
		if err := rows.Scan(&user); err != nil {
			return nil, err
		}
		users = append(users, user)
	}
	return users, rows.Err()
}

// usage is one limit's line on a billing page.
type usage struct {
	Used int64  `json:"used"`
	Max  *int64 `json:"max"` // null is unlimited
}

// getUsage reports on the tenant's limits. Counters passes over the limit on
// keys unless the request has a user.
func (s *service) getUsage(w http.ResponseWriter, r *http.Request) error {
	report := map[string]usage{}
	for _, limiter := range []*rediscaps.CountLimiter{s.projects, s.keys, s.files} {
		counters, err := limiter.Counters(r.Context(), caller(r))
		if err != nil {
			return err
		}
		for _, c := range counters {
			line := usage{Used: c.Used}
			if c.Max != rediscaps.Unlimited {
				line.Max = &c.Max
			}
			report[c.Key.Limit] = line
		}
	}
	writeJSON(w, http.StatusOK, report)
	return nil
}
