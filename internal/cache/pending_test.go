package cache_test

import (
	"context"
	"errors"
	"math"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// eachFailedCacheWrite runs test after each kind of write to "ann" has failed in
// p, for which Redis is still down.
func eachFailedCacheWrite(t *testing.T, test func(t *testing.T, p, other *cacheProcess)) {
	for name, write := range cacheWrites {
		t.Run(name, func(t *testing.T) {
			s := rig.NewServer(t)
			p, other := startCache(s), startCache(s)
			other.mustSet("ann", "old")
			p.SetDown(true)
			require.ErrorIs(t, write.do(p), rediscaps.ErrUnavailable)
			test(t, p, other)
		})
	}
}

func TestAFailedCacheWriteIsSentAsADeleteWhenRedisIsBack(t *testing.T) {
	t.Parallel()
	eachFailedCacheWrite(t, func(t *testing.T, p, other *cacheProcess) {
		assert.Equal(t, "old", other.cached("ann"))
		p.SetDown(false)
		rig.Eventually(t, "the idle process has deleted it", func() bool { return other.cached("ann") == "" })
	})
}

func TestAnEntryIsNotServedWhileItsDeleteIsPending(t *testing.T) {
	t.Parallel()
	eachFailedCacheWrite(t, func(t *testing.T, p, other *cacheProcess) {
		for range 1000 { // Redis takes reads again, but no writes.
			p.Once("unlink", func(func() error) error { return rig.ErrSwitchedOff })
		}
		p.SetDown(false)
		_, err := p.Get(t.Context(), "acme", "ann")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.Equal(t, "new", p.through("ann", "new"))
		assert.Equal(t, "old", other.cached("ann"))
	})
}

func TestAPendingDeleteSparesALaterValue(t *testing.T) {
	t.Parallel()
	for name, store := range map[string]func(*cacheProcess){
		"Set":       func(p *cacheProcess) { p.mustSet("ann", "later") },
		"GetOrLoad": func(p *cacheProcess) { p.through("ann", "later") },
	} {
		t.Run(name, func(t *testing.T) {
			eachFailedCacheWrite(t, func(t *testing.T, p, _ *cacheProcess) {
				p.SetDown(false)
				store(p)
				assert.Equal(t, "later", p.cached("ann"))
			})
		})
	}
}

func TestAFailedCacheWriteStopsALoadThatHasItsLease(t *testing.T) {
	t.Parallel()
	for name, write := range cacheWrites {
		t.Run(name, func(t *testing.T) {
			p := startCache(rig.NewServer(t))
			finish := p.slowLoad("ann", "old")
			p.SetDown(true)
			require.Error(t, write.do(p))
			p.SetDown(false)
			finish()
			assert.Empty(t, p.events.Of(rediscaps.OpFill, rediscaps.OutcomeOK))
		})
	}
}

func TestADeleteThatOutlastsItsDeadlineHoldsInItsProcess(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	p.mustSet("ann", "old")
	p.HoldBefore("unlink")
	ctx, cancel := context.WithTimeout(t.Context(), time.Second) // The delete must be on its way by then.
	defer cancel()
	require.ErrorIs(t, rig.Background(t, func() error { return p.Delete(ctx, "acme", "ann") })(), context.DeadlineExceeded)
	assert.Empty(t, p.cached("ann"))
}

func TestASetThatCannotStoreItsValueDeletesTheOldOne(t *testing.T) {
	t.Parallel()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	store := cacheOf[any](rig.NewServer(t), func(cfg *rediscaps.HashConfig) { cfg.MaxValueSize = 10 })
	for want, set := range map[error]func() error{
		rediscaps.ErrTooLarge: func() error { return store.Set(t.Context(), "acme", "ann", strings.Repeat("x", 11)) },
		rediscaps.ErrConfig:   func() error { return store.Set(t.Context(), "acme", "ann", math.NaN()) },
		context.Canceled:      func() error { return store.Set(cancelled, "acme", "ann", "new") },
	} {
		require.NoError(t, store.Set(t.Context(), "acme", "ann", "old"))
		require.ErrorIs(t, set(), want)
		_, err := store.Get(t.Context(), "acme", "ann")
		assert.Equal(t, rediscaps.ErrMiss, err, want)
	}
}

func TestAFullRecordOfDeletesWidensToTenantsAndThenTellsTheObserver(t *testing.T) {
	t.Parallel()
	s, ctx := rig.NewServer(t), t.Context()
	p := startCache(s)
	p.mustSet("ann", "Ann")
	require.NoError(t, p.Set(ctx, "globex", "bystander", "x"))
	p.SetDown(true)
	for range 2 { // The same deletes take no more room.
		require.Error(t, p.Delete(ctx, "acme", numberedIDs(10_000)...))
	}
	require.Error(t, p.Delete(ctx, "globex", "bob"))
	require.Error(t, errors.Join(rig.Together(9_999, func(i int) error { return p.Delete(ctx, strconv.Itoa(i), "ann") })...))
	require.Error(t, p.Delete(ctx, "globex", "cy"))
	assert.Empty(t, p.events.Of(rediscaps.OpDelete, rediscaps.OutcomeDiscarded))

	err := p.Delete(ctx, "initech", "ann")
	assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
	assert.ErrorContains(t, err, "will not be retried")
	dropped := p.events.Of(rediscaps.OpDelete, rediscaps.OutcomeDiscarded)
	require.Len(t, dropped, 1)
	assert.Equal(t, "initech", dropped[0].Counter.Key.Tenant)

	p.SetDown(false)
	rig.Eventually(t, "the tenant is cleared", func() bool {
		_, err := p.Get(ctx, "globex", "bystander")
		return errors.Is(err, rediscaps.ErrMiss)
	})
	assert.Equal(t, "Ann", p.cached("ann"), "its tenant's deletes fitted one by one")
}
