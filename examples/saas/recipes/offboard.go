package recipes

import (
	"context"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) offboard(ctx context.Context, tenant string) error {
	if _, err := s.exec(ctx, `DELETE FROM tenants WHERE name = $1`, tenant); err != nil { // It cascades.
		return err
	}
	return rediscaps.PurgeTenant(ctx, s.rdb, "shop", tenant)
}
