// Package stayup measures that a process which uses the library stays responsive and small, whatever
// Redis does, and stays exact when the process itself is overloaded.
package stayup

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// Check is one experiment.
type Check struct {
	Name    string
	measure func(context.Context, *redisproc.Server, *redis.Client) ([]Figure, error)
}

// Checks returns all of them, or only quick ones if short is set.
func Checks(short bool) []Check {
	if short {
		return []Check{{"frozen-redis", frozenFor(3 * time.Second)}, {"stampede", stampede}, {"burst", burst}}
	}
	return []Check{
		{"come-and-go", comeAndGo},                    // first, since what the others leave to be collected would hide a leak
		{"frozen-redis", frozenFor(25 * time.Second)}, // longer than all of go-redis's own timeouts and retries
		{"stampede", stampede},
		{"burst", burst},
	}
}

// Run carries the check out with a new server and a default client.
func (c Check) Run(ctx context.Context) ([]Figure, error) {
	server, err := redisproc.Start(rig.RedisBinary())
	if err != nil {
		return nil, err
	}
	defer server.Stop()
	client := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer func() { _ = client.Close() }()
	return c.measure(ctx, server, client)
}

// Figure is one measurement. Err is set if it is out of bounds.
type Figure struct {
	Name, Measured, Allowed string
	Err                     error
}

func atMost[T int | int64 | time.Duration](name string, measured, allowed T) Figure {
	f := Figure{Name: name, Measured: format(measured), Allowed: format(allowed)}
	if measured > allowed {
		f.Err = fmt.Errorf("%s: %s is more than %s", name, f.Measured, f.Allowed)
	}
	return f
}

func format(value any) string {
	if d, ok := value.(time.Duration); ok {
		return fmt.Sprintf("%.1f ms", d.Seconds()*1e3)
	}
	return fmt.Sprint(value)
}

// peak is the highest of the values that it was shown.
type peak[T int | int64 | time.Duration] struct{ highest atomic.Int64 }

func (p *peak[T]) observe(value T) {
	for old := p.highest.Load(); int64(value) > old && !p.highest.CompareAndSwap(old, int64(value)); {
		old = p.highest.Load()
	}
}

func (p *peak[T]) get() T { return T(p.highest.Load()) }

const roomy = 1 << 40

func limits(name string) []rediscaps.Limit {
	return []rediscaps.Limit{{Namespace: "stayup", Name: name, Max: roomy}}
}

// stores is one store of each kind.
type stores struct {
	counts *rediscaps.CountLimiter
	sizes  *rediscaps.SizeLimiter
	cache  *rediscaps.HashStore[string]
}

// openStores sets every lease, age and TTL to lifetime.
func openStores(client redis.UniversalClient, lifetime time.Duration) (stores, error) {
	counts, countErr := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: limits("projects"), Counter: countNothing,
		Lease: lifetime, RefreshEvery: lifetime, RecheckAfter: lifetime, CallbackTimeout: lifetime,
	})
	sizes, sizeErr := rediscaps.NewSizeLimiter(client, rediscaps.SizeConfig{
		Limits:       limits("upload"),
		MaxFunc:      func(_ context.Context, _ rediscaps.Key, l rediscaps.Limit) (int64, error) { return l.Max, nil },
		RefreshEvery: lifetime, RecheckAfter: lifetime, CallbackTimeout: lifetime,
	})
	cache, cacheErr := rediscaps.NewHashStore[string](client, rediscaps.HashConfig{
		Namespace: "stayup", Name: "names", TTL: lifetime, CallbackTimeout: lifetime,
	})
	return stores{counts, sizes, cache}, errors.Join(countErr, sizeErr, cacheErr)
}

func countNothing(context.Context, rediscaps.Key) (int64, error) { return 0, nil }

func createNothing(context.Context) error { return nil }

// A use is one call of a store, on behalf of a tenant.
type use func(ctx context.Context, tenant string) error

func (s stores) create(ctx context.Context, tenant string) error {
	return s.counts.Do(ctx, rediscaps.For(tenant), createNothing)
}

func (s stores) checkSize(ctx context.Context, tenant string) error {
	return s.sizes.Check(ctx, rediscaps.For(tenant), 1)
}

func (s stores) read(ctx context.Context, tenant string) error {
	_, err := s.cache.GetOrLoad(ctx, tenant, "name", func(context.Context) (string, error) { return tenant, nil })
	return err
}
