package stayup

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// stampede has every tenant need its Counter at once, after a flush and in an outage. Its Timeout is
// long, or a machine that stalls would fail the queued calls, as it should, and with them the check.
func stampede(ctx context.Context, server *redisproc.Server, client *redis.Client) (figures []Figure, err error) {
	const tenants, callers, maxCallbacks = 10_000, 1000, 24
	var running, calls atomic.Int64
	var busiest peak[int64]
	limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: limits("projects"), MaxCallbacks: maxCallbacks, Timeout: 20 * time.Second,
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			calls.Add(1)
			busiest.observe(running.Add(1))
			defer running.Add(-1)
			time.Sleep(time.Millisecond)
			return countNothing(ctx, key)
		},
	})
	if err != nil {
		return nil, err
	}
	for _, phase := range []struct {
		name  string
		begin func() error
	}{
		{"from cold", func() error { return nil }},
		{"after a flush", func() error { return client.FlushAll(ctx).Err() }},
		{"in an outage", func() error { server.Kill(); return nil }},
	} {
		calls.Store(0)
		busiest.highest.Store(0)
		if err := phase.begin(); err != nil {
			return figures, err
		}
		if err := rig.Each(ctx, callers, tenants, func(ctx context.Context, i int) error {
			return limiter.Do(ctx, rediscaps.For(rig.Tenant(i)), createNothing)
		}); err != nil {
			return figures, fmt.Errorf("%s: %w", phase.name, err)
		}
		if calls.Load() < tenants {
			return figures, fmt.Errorf("%s, only %d of %d tenants were counted", phase.name, calls.Load(), tenants)
		}
		figures = append(figures, atMost(fmt.Sprintf("Counter calls at once, %d tenants %s", tenants, phase.name), busiest.get(), maxCallbacks))
	}
	return figures, nil
}

// comeAndGo has each tenant use every store once, and then looks for what is left.
func comeAndGo(ctx context.Context, _ *redisproc.Server, client *redis.Client) ([]Figure, error) {
	const tenants = 100_000
	s, err := openStores(client, time.Second)
	if err != nil {
		return nil, err
	}
	heap, goroutines := rig.LiveHeap(), runtime.NumGoroutine()
	if err := rig.Each(ctx, 64, tenants, func(ctx context.Context, i int) error {
		tenant := rig.Tenant(i)
		return errors.Join(s.create(ctx, tenant), s.checkSize(ctx, tenant), s.read(ctx, tenant), s.counts.Release(ctx, rediscaps.For(tenant)))
	}); err != nil {
		return nil, err
	}
	if keys, err := client.DBSize(ctx).Result(); keys == 0 {
		return nil, errors.Join(errors.New("the tenants wrote no keys"), err)
	}

	var keys int64
	// Keys that are left after the wait show in the figure.
	_ = child.Await(90*time.Second, func() error {
		if keys, err = client.DBSize(ctx).Result(); keys > 0 {
			return errors.New("keys are left")
		}
		return nil
	})
	goroutines = max(runtime.NumGoroutine()-goroutines, 0)
	err = errors.Join(err, client.Close()) // its connections' buffers are not the library's
	heap = rig.LiveHeap() - heap
	runtime.KeepAlive(s)
	return []Figure{
		atMost(fmt.Sprintf("keys left by %d tenants", tenants), keys, 0),
		atMost("goroutines left", goroutines, 0),
		atMost("heap left, KiB", heap>>10, 256), // less than 3 bytes a tenant
	}, err
}
