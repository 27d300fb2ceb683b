package cache_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestTwoHundredCallersWhoMissTogetherCauseOneLoad(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	processes := []*cacheProcess{startCache(s), startCache(s), startCache(s), startCache(s)}
	var loads atomic.Int32
	loading := rig.NewGate(t)
	var calls []*cacheCall
	for i := range 200 {
		calls = append(calls, processes[i%4].ask(t.Context(), "ann", func(context.Context) (string, error) {
			loads.Add(1)
			loading.Pass()
			return "Ann", nil
		}))
	}
	for _, p := range processes {
		rig.Eventually(t, "all have missed", func() bool { return len(p.events.Of(rediscaps.OpGet, rediscaps.OutcomeMiss)) == 50 })
	}
	loading.Open()
	for _, call := range calls {
		assert.Equal(t, "Ann", call.value())
	}
	assert.EqualValues(t, 1, loads.Load())
}

// eachCacheWrite runs test for each kind of write, from the loader's process
// and from another.
func eachCacheWrite(t *testing.T, test func(t *testing.T, loader *cacheProcess, write func(), leaves string)) {
	for name, write := range cacheWrites {
		for i, where := range []string{"here", "elsewhere"} {
			t.Run(name+" "+where, func(t *testing.T) {
				s := rig.NewServer(t)
				processes := []*cacheProcess{startCache(s), startCache(s)}
				test(t, processes[0], func() { require.NoError(t, write.do(processes[i])) }, write.leaves)
			})
		}
	}
}

func TestALoadFromBeforeAWriteIsNeverStored(t *testing.T) {
	t.Parallel()
	eachCacheWrite(t, func(t *testing.T, p *cacheProcess, write func(), leaves string) {
		finish := p.slowLoad("ann", "old")
		write()
		p.mustSet("bob", "Bob") // After a Clear there is a generation again.
		assert.Equal(t, "old", finish(), "its own caller came before the write")
		assert.Equal(t, leaves, p.cached("ann"))
		assert.Len(t, p.events.Of(rediscaps.OpFill, rediscaps.OutcomeDiscarded), 1)
	})
}

func TestALoadThatDoesNotSucceedLeavesNoLock(t *testing.T) {
	t.Parallel()
	for cause, load := range map[string]cacheLoader{
		rig.ErrDatabase.Error(): func(context.Context) (string, error) { return "half", rig.ErrDatabase },
		"context canceled":      func(context.Context) (string, error) { return "", context.Canceled },
		"not found":             func(context.Context) (string, error) { return "", rediscaps.ErrNotFound },
		"panicked: boom":        func(context.Context) (string, error) { panic("boom") },
		"ended its goroutine":   func(context.Context) (string, error) { runtime.Goexit(); return "", nil },
	} {
		t.Run(cause, func(t *testing.T) {
			s := rig.NewServer(t)
			p := startCache(s)
			first, loading := p.hold(t.Context(), "ann", load)
			neighbour := p.join(t.Context(), cacheLoads("not shared"))
			stranger := startCache(s).join(t.Context(), cacheLoads("Ann"))
			loading.Open()

			assert.ErrorContains(t, first.wait(), cause)
			assert.Empty(t, first.result)
			assert.ErrorContains(t, neighbour.wait(), cause)
			assert.Equal(t, "Ann", stranger.value())
			assert.Equal(t, "Ann", p.cached("ann"))
		})
	}
}

func TestALoadThatOutlastsCallbackTimeoutLeavesNoLock(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s, func(cfg *rediscaps.HashConfig) { cfg.CallbackTimeout = time.Millisecond })
	stuck, _ := p.hold(t.Context(), "ann", cacheLoads("too late"))
	assert.ErrorIs(t, stuck.wait(), context.DeadlineExceeded)
	assert.Equal(t, "Ann", startCache(s).through("ann", "Ann"))
}

func TestACancelledCallerFailsNobodyWhoSharesItsLoad(t *testing.T) {
	t.Parallel()
	type traceKey struct{}
	s := rig.NewServer(t)
	p, other := startCache(s), startCache(s)
	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), traceKey{}, "the first caller's"))
	first, loading := p.hold(ctx, "ann", func(ctx context.Context) (string, error) {
		return fmt.Sprint(ctx.Value(traceKey{})), ctx.Err()
	})
	leaving := []*cacheCall{first, p.join(ctx, cacheLoads("x")), other.join(ctx, cacheLoads("x"))}
	staying := []*cacheCall{p.join(t.Context(), cacheLoads("x")), other.join(t.Context(), cacheLoads("x"))}

	cancel()
	for _, call := range leaving {
		assert.Equal(t, context.Canceled, call.wait())
	}
	loading.Open()
	for _, call := range staying {
		assert.Equal(t, "the first caller's", call.value())
	}
}

func TestCallersWhoShareALoadGetTheirOwnCopies(t *testing.T) {
	t.Parallel()
	var seen rig.Events
	store := cacheOf[[]int](rig.NewServer(t), func(cfg *rediscaps.HashConfig) { cfg.Observer = seen.Observe })
	original, loading := []int{0}, rig.NewGate(t)
	copies := make([][]int, 8)
	wait := rig.Background(t, func() error {
		return errors.Join(rig.Together(len(copies), func(i int) (err error) {
			copies[i], err = store.GetOrLoad(t.Context(), "acme", "ann", func(context.Context) ([]int, error) {
				loading.Pass()
				return original, nil
			})
			return err
		})...)
	})
	rig.Eventually(t, "all have missed", func() bool { return len(seen.Of(rediscaps.OpGet, rediscaps.OutcomeMiss)) == len(copies) })
	loading.Open()
	require.NoError(t, wait())

	for _, own := range copies {
		own[0]++
		assert.Equal(t, []int{1}, own)
	}
	assert.Equal(t, []int{0}, original)
}

func TestNotFoundIsCachedForItsOwnTTL(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s, cacheNotFoundFor(5*time.Minute))
	gone := fmt.Errorf("no such user: %w", rediscaps.ErrNotFound)
	for _, id := range []string{"ann", "bob"} {
		assert.Equal(t, gone, p.ask(t.Context(), id, func(context.Context) (string, error) { return "", gone }).wait())
	}

	s.Advance(4 * time.Minute)
	assert.ErrorIs(t, p.ask(t.Context(), "ann", cacheLoads("Ann")).wait(), rediscaps.ErrNotFound)
	_, err := p.Get(t.Context(), "acme", "ann")
	assert.ErrorIs(t, err, rediscaps.ErrMiss)
	assert.ErrorIs(t, err, rediscaps.ErrNotFound)
	values, err := p.GetMany(t.Context(), "acme", "ann")
	require.NoError(t, err)
	assert.Empty(t, values)

	p.mustDelete("bob")
	assert.Equal(t, "Bob", p.through("bob", "Bob"))
	s.Advance(time.Minute)
	assert.Equal(t, "Ann", p.through("ann", "Ann"))
}

func TestEntriesThatAreLoadedTogetherDoNotExpireTogether(t *testing.T) {
	t.Parallel()
	ids := numberedIDs(100)
	for name, c := range map[string]struct {
		rows         map[string]string
		refreshAfter time.Duration
		spread       time.Duration
	}{
		"values":                    {rows: rowsOf(ids...), spread: 6 * time.Minute},
		"not found":                 {spread: 6 * time.Minute},
		"with time left to refresh": {rows: rowsOf(ids...), refreshAfter: 56 * time.Minute, spread: 2 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewServer(t)
			p := startCache(s, cacheNotFoundFor(time.Hour), func(cfg *rediscaps.HashConfig) { cfg.RefreshAfter = c.refreshAfter })
			began := time.Now()
			p.page(func(context.Context, []string) (map[string]string, error) { return c.rows, nil }, ids...)
			var ttls []time.Duration
			for _, key := range s.Keys() {
				if ttl := s.Admin.PTTL(t.Context(), key).Val(); ttl > c.refreshAfter { // Not the markers.
					ttls = append(ttls, ttl)
				}
			}
			require.Len(t, ttls, len(ids)+1, "the entries and their generation")
			assert.LessOrEqual(t, slices.Max(ttls), time.Hour)
			assert.GreaterOrEqual(t, slices.Min(ttls), time.Hour-c.spread-time.Since(began)-time.Millisecond)
			assert.Greater(t, slices.Max(ttls)-slices.Min(ttls), c.spread/2)
		})
	}
}
