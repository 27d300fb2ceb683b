package rediscaps_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// playCreates runs random creates on a cap of 12, and returns all that the caller and the observer saw.
func playCreates(t *testing.T, seed uint64, limits ...rediscaps.Limit) (seen []string) {
	var mu sync.Mutex
	see := func(what ...any) {
		mu.Lock()
		defer mu.Unlock()
		seen = append(seen, fmt.Sprint(what...))
	}
	synctest.Test(t, func(t *testing.T) {
		var rows atomic.Int64
		limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
			Limits:  limits,
			Counter: func(context.Context, rediscaps.Key) (int64, error) { return rows.Load(), nil },
			Observer: func(_ context.Context, e rediscaps.Event) {
				if e.Op != rediscaps.OpRecount { // One in the background comes in any order.
					see(e.Op, e.Outcome, e.Counter, e.Amount, e.Crossed(0.5), e.Err)
				}
			},
		})
		require.NoError(t, err)
		random, ctx := rand.New(rand.NewPCG(seed, 0)), t.Context()
		for range 300 {
			amount, ending := random.Int64N(4), random.IntN(9)
			var kept context.Context
			func() {
				defer func() { see("panic: ", recover()) }()
				err = limiter.Do(ctx, rig.Acme.N(amount), func(ctx context.Context) error {
					synctest.Wait()
					switch kept = ctx; ending {
					case 0:
						return rig.ErrDatabase
					case 1:
						return context.DeadlineExceeded
					case 2:
						panic("on purpose")
					case 3:
						rows.Add(amount / 2)
						return limiter.Report(ctx, "projects", amount/2)
					case 4:
						if err := limiter.Use(ctx, "projects", amount+1); err != nil {
							return err
						}
						rows.Add(1)
					case 5:
						assert.NoError(t, limiter.PurgeTenant(ctx, "acme"))
						rows.Add(random.Int64N(3))
					}
					rows.Add(amount)
					return nil
				})
			}()
			if kept != nil {
				assert.ErrorIs(t, limiter.Report(kept, "projects", 0), rediscaps.ErrConfig, "the work has ended")
			}
			see(err)
			if deleted := random.Int64N(rows.Load() + 1); random.IntN(4) == 0 {
				rows.Add(-deleted)
				require.NoError(t, limiter.Release(ctx, rig.Acme.N(deleted)))
			}
			time.Sleep(time.Duration(random.IntN(7000))*time.Millisecond + time.Microsecond)
		}
		time.Sleep(time.Hour) // The store's timers stop.
	})
	return seen
}

func TestTheShortPathOfDoDecidesAndReportsAsTheLongOne(t *testing.T) {
	t.Parallel()
	neverApplies := rig.OnlyIf(rig.Hourly(1), rediscaps.Has("nothing")) // A second limit rules the short path out.
	for seed := range rig.Seeds(10) {
		require.Equal(t, playCreates(t, seed, rig.Projects(12), neverApplies), playCreates(t, seed, rig.Projects(12)), "seed %d", seed)
	}
}
