package recipes

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps"
)

// planLimit is the limiters' MaxFunc.
func (s *shop) planLimit(ctx context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
	var most sql.NullInt64
	err := s.db.QueryRowContext(ctx, `
		SELECT CASE WHEN p.plan IS NULL THEN $3 ELSE p.amount END + (
			SELECT CAST(coalesce(sum(amount), 0) AS BIGINT) FROM extras
			WHERE tenant = $1 AND name = $2 AND (expires IS NULL OR expires > $4))
		FROM tenants t LEFT JOIN plan_limits p ON p.plan = t.plan AND p.name = $2
		WHERE t.name = $1`, key.Tenant, limit.Name, limit.Max, time.Now().UnixMilli()).Scan(&most)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return 0, rediscaps.ErrNotFound // The caller gets a 404.
	case err != nil:
		return 0, err
	case !most.Valid:
		return rediscaps.Unlimited, nil
	}
	return most.Int64, nil
}

func (s *shop) changePlan(ctx context.Context, tenant, plan string) error {
	if err := s.execOne(ctx, `UPDATE tenants SET plan = $2 WHERE name = $1`, tenant, plan); err != nil {
		return err
	}
	req := rediscaps.For(tenant)
	return errors.Join(s.projects.Refresh(ctx, req), s.machines.Refresh(ctx, req), s.files.RefreshTenant(ctx, tenant))
}
