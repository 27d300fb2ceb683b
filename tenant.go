package rediscaps

import (
	"cmp"
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/purge"
)

// PurgeTenant deletes all that any store, under any definition, keeps in Redis for
// the tenant in that namespace: counters, size limits and cache entries. It leaves
// Global counters alone. Call it once for each namespace that you use. It is no
// error if there is nothing to delete.
//
// Stop the tenant's requests and delete its rows first. With Prefetch, then wait
// for that long plus Timeout. A load or recount that is running when PurgeTenant
// begins does not bring its result back, but later requests write new keys.
//
// To a limiter a purge is a loss of data: windows start again, as do budgets with no
// SpentFunc, and caps are recounted. A create that was running and ends up over its
// cap is reported as [ErrOverrun].
//
// It scans the server that holds the tenant, about 500 keys a round trip, so its
// time grows with all the keys on that server. It stops when ctx ends. After an
// error the purge is incomplete, and it is always safe to call again.
func PurgeTenant(ctx context.Context, client redis.UniversalClient, namespace Namespace, tenant string) error {
	if err := cmp.Or(checkClient(client), checkName("Namespace", string(namespace)), checkID("tenant", tenant)); err != nil {
		return err
	}
	if err := purge.Tenant(ctx, client, luaFiles, string(namespace), tenant); err != nil {
		return unavailable(ctx, fmt.Errorf("the purge of tenant %q is incomplete, so repeat it: %w", tenant, err))
	}
	return nil
}
