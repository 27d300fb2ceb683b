//go:build !released

package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

func init() { purgeFigure = printPurge }

// printPurge purges a small tenant from among a million keys, and then the tenant
// that has all the rest.
func printPurge(ctx context.Context, server *redisproc.Server) error {
	e := &env{addr: server.Addr, pool: 1}
	defer e.close()
	client := e.goRedis()
	tenants := []struct {
		name string
		keys int64
	}{{"small", 1000}, {"large", 999_000}}
	for _, tenant := range tenants {
		if err := addEntries(ctx, client, tenant.name, tenant.keys); err != nil {
			return err
		}
	}

	markdown.Heading("PurgeTenant", "keys in Redis", "the tenant's", "seconds", "of Redis's CPU", "commands", "Redis's CPU for each, µs")
	for _, tenant := range tenants {
		before := client.DBSize(ctx).Val()
		cpuBefore, beforeErr := redisCPU(server)
		resetErr, start := client.ConfigResetStat(ctx).Err(), time.Now()
		purgeErr := rediscaps.PurgeTenant(ctx, client, "shop", tenant.name)
		took := time.Since(start)
		cpuAfter, afterErr := redisCPU(server)
		commands, statsErr := countCalls(ctx, client, "evalsha", "unlink")
		if err := errors.Join(beforeErr, resetErr, purgeErr, afterErr, statsErr); err != nil {
			return err
		}
		if deleted := before - client.DBSize(ctx).Val(); deleted != tenant.keys {
			return fmt.Errorf("the purge deleted %d keys of %d", deleted, tenant.keys)
		}
		cpu := cpuAfter - cpuBefore
		markdown.Row(fmt.Sprint(before), fmt.Sprint(tenant.keys), fmt.Sprintf("%.1f", took.Seconds()), fmt.Sprintf("%.1f", cpu),
			strconv.Itoa(commands), fmt.Sprintf("%.0f", cpu*1e6/float64(commands)))
	}
	return nil
}

// addEntries makes keys with the names of cache entries, a thousand at a time.
func addEntries(ctx context.Context, client *redis.Client, tenant string, n int64) error {
	const add = `for i = ARGV[2], ARGV[2] + 999 do redis.call('SET', ARGV[1] .. i, 'value', 'EX', 3600) end return 0`
	prefix := keys.NewSpace("shop", keys.Entry, "projects", ":").Key(tenant, "")
	for from := int64(0); from < n; from += 1000 {
		if err := client.Eval(ctx, add, nil, prefix, from).Err(); err != nil {
			return err
		}
	}
	return nil
}

func countCalls(ctx context.Context, client *redis.Client, commands ...string) (total int, err error) {
	stats, err := client.InfoMap(ctx, "commandstats").Result()
	if err != nil {
		return 0, err
	}
	for _, command := range commands {
		var calls int
		if _, err := fmt.Sscanf(stats["Commandstats"]["cmdstat_"+command], "calls=%d", &calls); err != nil {
			return 0, fmt.Errorf("the calls of %s: %w", command, err)
		}
		total += calls
	}
	return total, nil
}
