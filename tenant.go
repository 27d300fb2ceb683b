package rediscaps

import (
	"cmp"
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/purge"
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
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
	return purgeError(ctx, tenant, purge.Tenant(ctx, client, luaFiles, string(namespace), tenant))
}

// PurgeTenant deletes the tenant's counters and IDs in this limiter's namespace, under any
// definition, from Redis, from memory or from the [Journal]. It leaves Global counters, size
// limits and cache entries alone. For the rest it is as the function [PurgeTenant].
func (l *CountLimiter) PurgeTenant(ctx context.Context, tenant string) error {
	if err := checkID("tenant", tenant); err != nil {
		return err
	}
	core, namespace := l.core, string(l.core.rules.Load().namespace)
	var parts []store.Part
	for batch, err := range core.scan(ctx, tenant, 128) {
		if err != nil {
			return purgeError(ctx, tenant, err)
		}
		parts = append(parts, batch.parts...)
	}
	counters, _ := keys.OfKind(namespace, tenant, keys.Count)
	erase := func(ctx context.Context) error {
		for _, some := range []struct{ tenant, prefix string }{
			{tenant, counters}, {tenant, keys.IDPrefix(namespace, tenant, false)}, {"", keys.IDPrefix(namespace, tenant, true)},
		} {
			if err := core.erase(ctx, some.tenant, some.prefix); err != nil {
				return err
			}
		}
		return nil
	}
	return purgeError(ctx, tenant, core.engine.Change(ctx, quota.Purge(erase), parts))
}

func purgeError(ctx context.Context, tenant string, err error) error {
	if err == nil {
		return nil
	}
	return unavailable(ctx, fmt.Errorf("the purge of tenant %q is incomplete, so repeat it: %w", tenant, err))
}
