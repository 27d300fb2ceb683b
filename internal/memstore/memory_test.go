package memstore_test

import (
	"context"
	"flag"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// These tests measure the whole heap, so they don't run in parallel.

var tenants = flag.Int("tenants", 10_000, "how many tenants come once")

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // The first leaves what pools hold.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// assertTenantsLeaveNothing has each tenant come once, and then lets their counters
// expire with no further call. One in a hundred come last, and keep every shard in use
// while the others expire.
func assertTenantsLeaveNothing(t *testing.T, lifetime time.Duration, visit func(rediscaps.Request) error) {
	t.Helper()
	come := func(prefix string, n int) {
		for i := range n {
			if err := visit(rediscaps.For(prefix + strconv.Itoa(i))); err != nil {
				require.NoError(t, err)
			}
		}
	}
	before := liveHeap()
	come("early-", *tenants)
	busy := liveHeap() - before
	time.Sleep(lifetime)
	come("late-", *tenants/100)
	time.Sleep(time.Minute + time.Second)
	few := liveHeap() - before
	time.Sleep(25 * time.Hour)
	idle := liveHeap() - before
	runtime.KeepAlive(visit)

	t.Logf("%d tenants; KiB of heap: %d with all, %d with a hundredth, %d with none", *tenants, busy>>10, few>>10, idle>>10)
	assert.Greater(t, busy, int64(100**tenants))
	assert.Less(t, few, busy/10)
	assert.Less(t, idle, int64(512<<10), "more than the runtime keeps of the timers' goroutines")
}

func TestTenantsThatNeverComeBackLeaveNoMemory(t *testing.T) {
	const idleCap = 12 * time.Minute
	for _, c := range []struct {
		limit    rediscaps.Limit
		lifetime time.Duration
	}{
		{rediscaps.Limit{Name: "cap"}, idleCap},
		{rediscaps.Limit{Name: "window", Window: 5 * time.Minute}, 5 * time.Minute},
		{rediscaps.Limit{Name: "sliding", Window: 5 * time.Minute, Sliding: true}, 6 * time.Minute},
		{rediscaps.Limit{Name: "concurrent", Concurrent: true}, idleCap},
		{rediscaps.Limit{Name: "budget", Period: rediscaps.Day}, time.Minute + idleCap},
	} {
		t.Run(c.limit.Name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				time.Sleep(24*time.Hour - time.Minute) // A budget lives until its period ends.
				c.limit.Namespace, c.limit.Max = "shop", 5
				limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
					Limits:  []rediscaps.Limit{c.limit},
					Counter: func(context.Context, rediscaps.Key) (int64, error) { return 0, nil },
				})
				require.NoError(t, err)
				assertTenantsLeaveNothing(t, c.lifetime, func(req rediscaps.Request) error {
					return limiter.Do(t.Context(), req, func(context.Context) error { return nil })
				})
			})
		})
	}
	t.Run("size", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			limiter, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{
				Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "upload", Max: 5}},
				MaxFunc: func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return 9, nil },
			})
			require.NoError(t, err)
			assertTenantsLeaveNothing(t, idleCap, func(req rediscaps.Request) error { return limiter.Check(t.Context(), req, 1) })
		})
	})
}
