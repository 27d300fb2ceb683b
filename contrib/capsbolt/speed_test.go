package capsbolt_test

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// spend makes n calls, which go round the tenants.
func spend(b *testing.B, limiter *rediscaps.CountLimiter, callers, tenants, n int) {
	var wg sync.WaitGroup
	var made atomic.Int64
	for range callers {
		wg.Go(func() {
			for i := int(made.Add(1)); i <= n; i = int(made.Add(1)) {
				if err := limiter.Spend(b.Context(), rediscaps.For(strconv.Itoa(i%tenants))); err != nil {
					assert.NoError(b, err)
					return
				}
			}
		})
	}
	wg.Wait()
}

// The file is in TMPDIR, which must be on the disk to measure.
func BenchmarkSpend(b *testing.B) {
	for _, tenants := range []int{1, 10_000} {
		for _, callers := range []int{1, 64} {
			b.Run(fmt.Sprintf("tenants=%d/callers=%d", tenants, callers), func(b *testing.B) {
				limiter := limiterOn(b, open(b, newPath(b)), hourly)
				spend(b, limiter, 1000, tenants, tenants)
				b.ResetTimer()
				spend(b, limiter, callers, tenants, b.N)
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "calls/s")
			})
		}
	}
}

var counters = flag.Int("counters", 1_000_000, "how many counters BenchmarkStart loads")

func BenchmarkStart(b *testing.B) {
	path := newPath(b)
	journal := open(b, path)
	spend(b, limiterOn(b, journal, hourly), 10_000, *counters, *counters)
	require.NoError(b, journal.Close())
	for b.Loop() {
		journal := open(b, path)
		left, err := limiterOn(b, journal, hourly).Available(b.Context(), rediscaps.For("0"))
		require.NoError(b, err)
		require.Equal(b, hourly.Max-1, left)
		require.NoError(b, journal.Close())
	}
	info, err := os.Stat(path)
	require.NoError(b, err)
	b.ReportMetric(float64(info.Size())/(1<<20), "MiB")
}
