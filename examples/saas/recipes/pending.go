package recipes

import (
	"context"

	"github.com/rediscaps/rediscaps"
)

func (s *shop) orderMachine(ctx context.Context, tenant, id string) error {
	// Counter: SELECT count(*) FROM machines WHERE tenant = $1 AND state <> 'failed'
	return s.machines.Do(ctx, rediscaps.For(tenant), func(ctx context.Context) error {
		return s.execOne(ctx, `INSERT INTO machines VALUES ($1, $2, 'pending')`, tenant, id)
	})
}

// failMachine is for the worker, in any process.
func (s *shop) failMachine(ctx context.Context, tenant, id string) error {
	if err := s.execOne(ctx, `UPDATE machines SET state = 'failed' WHERE tenant = $1 AND id = $2`, tenant, id); err != nil {
		return err
	}
	return s.machines.Release(ctx, rediscaps.For(tenant))
}
