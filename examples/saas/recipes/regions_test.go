package recipes

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// region is a limiter with its own line to the home Redis. It is its client's redis.Limiter.
type region struct {
	*rediscaps.CountLimiter
	cutOff atomic.Bool
	rows   *atomic.Int64
}

func (r *region) Allow() error {
	if r.cutOff.Load() {
		return errors.New("the region is cut off")
	}
	return nil
}

func (*region) ReportResult(error) {}

// createUntilStopped makes at most n rows, and returns the first error.
func (r *region) createUntilStopped(n int) (err error) {
	for i := 0; i < n && err == nil; i++ {
		err = r.Do(context.Background(), acme, func(context.Context) error {
			r.rows.Add(1)
			return nil
		})
	}
	return err
}

const regionsLimit = 600

func eachSharedLimit(t *testing.T, test func(t *testing.T, regions []*region, rows *atomic.Int64)) {
	for kind, window := range map[string]time.Duration{"cap": 0, "window": time.Hour} {
		t.Run(kind, func(t *testing.T) {
			home, rows := redistest.Start(t), new(atomic.Int64)
			regions := []*region{{rows: rows}, {rows: rows}, {rows: rows}}
			for _, r := range regions {
				client := redis.NewClient(&redis.Options{Addr: home, Limiter: r})
				t.Cleanup(func() { _ = client.Close() })
				var err error
				r.CountLimiter, err = newRegionLimiter(client,
					[]rediscaps.Limit{{Namespace: "shop", Name: "rows", Max: regionsLimit, Window: window}},
					func(context.Context, rediscaps.Key) (int64, error) { return rows.Load(), nil })
				require.NoError(t, err)
			}
			test(t, regions, rows)
		})
	}
}

func TestRegionsShareOneLimitExactly(t *testing.T) {
	eachSharedLimit(t, func(t *testing.T, regions []*region, rows *atomic.Int64) {
		var busy sync.WaitGroup
		for _, r := range regions {
			busy.Go(func() {
				assert.ErrorIs(t, r.createUntilStopped(regionsLimit+1), rediscaps.ErrLimitExceeded)
				assert.NoError(t, r.Drain(t.Context()))
			})
		}
		busy.Wait()
		assert.EqualValues(t, regionsLimit, rows.Load())
	})
}

func TestARegionThatIsCutOffStopsAndNobodyPassesTheLimit(t *testing.T) {
	eachSharedLimit(t, func(t *testing.T, regions []*region, rows *atomic.Int64) {
		far, near := regions[0], regions[1]
		require.NoError(t, far.createUntilStopped(100))
		far.cutOff.Store(true)
		assert.ErrorIs(t, far.createUntilStopped(regionsLimit), rediscaps.ErrUnavailable)

		require.NoError(t, near.createUntilStopped(100), "the other regions go on")
		assert.ErrorIs(t, near.createUntilStopped(regionsLimit), rediscaps.ErrLimitExceeded)
		assert.LessOrEqual(t, rows.Load(), int64(regionsLimit))
	})
}
