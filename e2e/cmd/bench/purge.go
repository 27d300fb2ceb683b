package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	allKeys   = 1_000_000
	smallKeys = 1000 // The tenant "small" has these, and "large" the rest.
)

// printPurge refreshes and purges a small tenant from among a million keys, and
// then purges the tenant that has all the rest.
func printPurge(ctx context.Context, server *redisproc.Server) error {
	e := &env{addr: server.Addr, pool: 1}
	defer e.close()
	client := e.goRedis()
	var plan atomic.Int64
	plan.Store(10)
	limiter, err := addUserCounters(ctx, client, "small", smallKeys, &plan)
	if err != nil {
		return err
	}
	if err := addEntries(ctx, client, "large", allKeys-smallKeys); err != nil {
		return err
	}

	markdown.Heading("Whole tenants", "call", "keys in Redis", "the tenant's", "seconds", "of Redis's CPU", "commands", "Redis's CPU for each, µs")
	plan.Store(5)
	refresh := func() error { return limiter.RefreshTenant(ctx, "small") }
	if err := printTenantCall(ctx, server, client, "RefreshTenant", smallKeys, refresh, "scan", "evalsha"); err != nil {
		return err
	}
	if err := checkPlan(ctx, limiter, "small", smallKeys, plan.Load()); err != nil {
		return err
	}

	for _, tenant := range []struct {
		name string
		keys int64
	}{{"small", smallKeys}, {"large", allKeys - smallKeys}} {
		before := client.DBSize(ctx).Val()
		purge := func() error { return rediscaps.PurgeTenant(ctx, client, "shop", tenant.name) }
		if err := printTenantCall(ctx, server, client, "PurgeTenant", tenant.keys, purge, "evalsha", "unlink"); err != nil {
			return err
		}
		if deleted := before - client.DBSize(ctx).Val(); deleted != tenant.keys {
			return fmt.Errorf("the purge deleted %d keys of %d", deleted, tenant.keys)
		}
	}
	return nil
}

// printTenantCall prints the row of a call that sends the given commands.
func printTenantCall(
	ctx context.Context, server *redisproc.Server, client *redis.Client, name string, tenantKeys int64, call func() error, sends ...string,
) error {
	stored := client.DBSize(ctx).Val()
	cpuBefore, beforeErr := redisCPU(server)
	resetErr, start := client.ConfigResetStat(ctx).Err(), time.Now()
	callErr := call()
	took := time.Since(start)
	cpuAfter, afterErr := redisCPU(server)
	commands, statsErr := countCalls(ctx, client, sends...)
	if err := errors.Join(beforeErr, resetErr, callErr, afterErr, statsErr); err != nil {
		return err
	}
	cpu := cpuAfter - cpuBefore
	markdown.Row(name, fmt.Sprint(stored), fmt.Sprint(tenantKeys), fmt.Sprintf("%.1f", took.Seconds()), fmt.Sprintf("%.1f", cpu),
		strconv.Itoa(commands), fmt.Sprintf("%.0f", cpu*1e6/float64(commands)))
	return nil
}

// addUserCounters gives each of n users a cap's counter. Its callbacks take no time,
// and its counts don't age, so only a refresh brings a new plan.
func addUserCounters(ctx context.Context, client *redis.Client, tenant string, n int, plan *atomic.Int64) (*rediscaps.CountLimiter, error) {
	limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits:       []rediscaps.Limit{{Namespace: "shop", Name: "keys", Variables: []string{"user"}}},
		Counter:      func(context.Context, rediscaps.Key) (int64, error) { return 1, nil },
		MaxFunc:      func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return plan.Load(), nil },
		RefreshEvery: time.Hour,
	})
	for user := 0; user < n && err == nil; user++ {
		_, err = limiter.Counters(ctx, rediscaps.For(tenant).With("user", strconv.Itoa(user)))
	}
	return limiter, err
}

// checkPlan reads with ListTenant, which runs no callback and so shows what is stored.
func checkPlan(ctx context.Context, limiter *rediscaps.CountLimiter, tenant string, users int, plan int64) error {
	refreshed := map[rediscaps.Key]bool{}
	for counter, err := range limiter.ListTenant(ctx, tenant) {
		if err != nil {
			return err
		}
		if counter.Max == plan {
			refreshed[counter.Key] = true
		}
	}
	if len(refreshed) != users {
		return fmt.Errorf("the refresh reached %d counters of %d", len(refreshed), users)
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
