package stayup

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	burstCores     = 2
	burstLimiters  = 3
	burstTenants   = 1000
	burstCalls     = 5 * burstTenants
	burstCap       = 2
	burstCPU       = 300 * time.Microsecond // spent before Do, and again in the create
	burstWriteTime = 5 * time.Millisecond
)

// burst has more goroutines ready to run than the cores can serve within Timeout, while Redis is healthy.
// A limiter that takes its own slowness for an outage then admits too many, or with RequireRedis fails.
func burst(ctx context.Context, server *redisproc.Server, client *redis.Client) (figures []Figure, err error) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(burstCores))
	for _, mode := range []struct {
		name         string
		requireRedis bool
	}{{"by default", false}, {"with RequireRedis", true}} {
		if err := client.FlushAll(ctx).Err(); err != nil {
			return figures, err
		}
		b := &burstRun{rows: make(map[string]*atomic.Int64)}
		if err := b.run(ctx, server.Addr, mode.requireRedis); err != nil {
			return figures, fmt.Errorf("%s: %w", mode.name, err)
		}
		var over, empty int64
		for _, rows := range b.rows {
			over += max(rows.Load()-burstCap, 0)
			empty += max(burstCap-rows.Load(), 0)
		}
		figures = append(figures,
			atMost("rows over the limit, "+mode.name, over, 0),
			atMost(fmt.Sprintf("of %d calls, those that Redis did not decide, %s", burstCalls, mode.name), b.undecided.Load(), burstCalls/20),
			// Refusing everybody would pass the other two.
			atMost(fmt.Sprintf("of %d slots, those left empty, %s", burstTenants*burstCap, mode.name), empty, burstTenants*burstCap/10),
		)
	}
	return figures, nil
}

// burstRun is one burst, with a database in memory.
type burstRun struct {
	rows      map[string]*atomic.Int64 // by tenant
	undecided atomic.Int64             // calls that failed or fell back
}

// fellBackKey is the context key of a call's *atomic.Bool, which the observer sets.
type fellBackKey struct{}

func (b *burstRun) run(ctx context.Context, addr string, requireRedis bool) error {
	for i := range burstTenants {
		b.rows[rig.Tenant(i)] = new(atomic.Int64)
	}
	var limiters []*rediscaps.CountLimiter
	for range burstLimiters {
		client := redis.NewClient(&redis.Options{Addr: addr})
		defer func() { _ = client.Close() }()
		limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
			Limits:       []rediscaps.Limit{{Namespace: "burst", Name: "projects", Max: burstCap}},
			Counter:      func(_ context.Context, key rediscaps.Key) (int64, error) { return b.rows[key.Tenant].Load(), nil },
			RequireRedis: requireRedis,
			Observer: func(ctx context.Context, e rediscaps.Event) {
				if fellBack, ok := ctx.Value(fellBackKey{}).(*atomic.Bool); ok && e.Op == rediscaps.OpReserve && e.Outcome == rediscaps.OutcomeFallback {
					fellBack.Store(true)
				}
			},
		})
		if err != nil {
			return err
		}
		limiters = append(limiters, limiter)
	}

	start := make(chan struct{})
	var calls sync.WaitGroup
	for i := range burstCalls {
		calls.Go(func() {
			<-start
			// A tenant's calls are neighbours, so that they race on different limiters.
			b.call(ctx, limiters[i%burstLimiters], rig.Tenant(i*burstTenants/burstCalls))
		})
	}
	close(start)
	calls.Wait()
	return ctx.Err()
}

func (b *burstRun) call(ctx context.Context, limiter *rediscaps.CountLimiter, tenant string) {
	var fellBack atomic.Bool
	spin(burstCPU)
	err := limiter.Do(context.WithValue(ctx, fellBackKey{}, &fellBack), rediscaps.For(tenant), func(context.Context) error {
		spin(burstCPU)
		time.Sleep(burstWriteTime)
		b.rows[tenant].Add(1)
		return nil
	})
	if fellBack.Load() || err != nil && !errors.Is(err, rediscaps.ErrLimitExceeded) {
		b.undecided.Add(1)
	}
}

// spin keeps a core busy.
func spin(length time.Duration) {
	for end := time.Now().Add(length); time.Now().Before(end); {
		continue
	}
}
