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
	if !s.hasPlan(plan) {
		return problemf(http.StatusBadRequest, "There is no plan %q.", plan)
	}
	req := caller(r)
	err = s.db.change(r.Context(), `INSERT INTO tenants VALUES ($1, $2)
		ON CONFLICT (name) DO UPDATE SET plan = excluded.plan`, req.Tenant(), plan)
	if err != nil {
		return err
	}
	// The plan has changed, even if the client hangs up now.
	s.refreshLimits(context.WithoutCancel(r.Context()), req)
	writeJSON(w, http.StatusOK, map[string]string{"tenant": req.Tenant(), "plan": plan})
	return nil
}

// refreshLimits makes every process read the tenant's plan again. If it fails, the
// new plan still holds within a minute.
func (s *service) refreshLimits(ctx context.Context, req rediscaps.Request) {
	_ = s.projects.Refresh(ctx, req)
	_ = s.files.Refresh(ctx, req)
	_ = s.exports.Refresh(ctx, req)
	_ = s.uploads.Refresh(ctx, req)

	// Each user has a counter, and with it a copy of the limit. Finding them takes a
	// scan of Redis, which Refresh spares the limits above.
	_ = s.keys.RefreshTenant(ctx, req.Tenant())
}

// deleteTenant erases a tenant. The rows go first, so that nothing can be cached or
// counted again. It succeeds for an unknown tenant, so that a client who was told
// that the purge failed can repeat the request.
func (s *service) deleteTenant(w http.ResponseWriter, r *http.Request) error {
	tenant := caller(r).Tenant()
	err := s.db.change(r.Context(), `DELETE FROM tenants WHERE name = $1`, tenant) // It cascades.
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return err
	}
	if err := rediscaps.PurgeTenant(r.Context(), s.rdb, namespace, tenant); err != nil {
		s.log.ErrorContext(r.Context(), "purge failed", "tenant", tenant, "error", err) // It has no observer.
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

// usage is one limit's line on a billing page.
type usage struct {
	Used   int64  `json:"used"`
	Max    *int64 `json:"max"`              // null is unlimited
	Credit int64  `json:"credit,omitempty"` // the part of Max that top-ups give
}

// getUsage reports on the tenant's limits. Counters passes over the limit on
// keys unless the request has a user.
func (s *service) getUsage(w http.ResponseWriter, r *http.Request) error {
	report := map[string]usage{}
	for _, limiter := range []*rediscaps.CountLimiter{s.projects, s.keys, s.files, s.exports} {
		counters, err := limiter.Counters(r.Context(), caller(r))
		if err != nil {
			return err
		}
		for _, c := range counters {
			line := usage{Used: c.Used, Credit: c.Credit}
			if c.Max != rediscaps.Unlimited {
				line.Max = &c.Max
			}
			report[c.Key.Limit] = line
		}
	}
	writeJSON(w, http.StatusOK, report)
	return nil
}
