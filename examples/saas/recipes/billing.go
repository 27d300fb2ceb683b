package recipes

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) newExportBudget() (*rediscaps.CountLimiter, error) {
	return rediscaps.NewCountLimiter(s.rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "exports", Max: 1000, Period: rediscaps.Month}},
		MaxFunc: s.planLimit,
		AnchorFunc: func(ctx context.Context, key rediscaps.Key) (time.Time, error) {
			var subscribed int64
			err := s.db.QueryRowContext(ctx, `SELECT subscribed FROM tenants WHERE name = $1`, key.Tenant).Scan(&subscribed)
			if errors.Is(err, sql.ErrNoRows) {
				err = rediscaps.ErrNotFound
			}
			return time.UnixMilli(subscribed).UTC(), err // The periods follow this time's zone.
		},
		SpentFunc: func(ctx context.Context, key rediscaps.Key, start, end time.Time) (n int64, err error) {
			err = s.db.QueryRowContext(ctx, `SELECT count(*) FROM exports WHERE tenant = $1 AND ended >= $2 AND ended < $3`,
				key.Tenant, start.UnixMilli(), end.UnixMilli()).Scan(&n)
			return n, err
		},
	})
}

func (s *shop) export(ctx context.Context, budget *rediscaps.CountLimiter, tenant string) error {
	return budget.Do(ctx, rediscaps.For(tenant), func(ctx context.Context) error {
		return s.execOne(ctx, `INSERT INTO exports VALUES ($1, $2)`, tenant, time.Now().UnixMilli())
	})
}
