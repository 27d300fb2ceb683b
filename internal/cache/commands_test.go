package cache_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"

	"github.com/alicebob/miniredis/v2"
	miniserver "github.com/alicebob/miniredis/v2/server"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestConcurrentCacheCallsGetTheirOwnEntriesOnAnyClient(t *testing.T) {
	t.Parallel()
	for name, connect := range map[string]func(t *testing.T) redis.UniversalClient{
		"plain": func(t *testing.T) redis.UniversalClient { return rig.NewServer(t).Dial() },
		"AutoPipeliner": func(t *testing.T) redis.UniversalClient {
			return redistest.AutoPipeliner(t, rig.NewServer(t).Dial())
		},
		"Ring": func(t *testing.T) redis.UniversalClient {
			shard := rig.NewServer // Each miniredis is a server of its own.
			if rig.RedisBinary() != "" {
				shard = rig.OwnServer
			}
			ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": shard(t).Addrs[0], "b": shard(t).Addrs[0]}})
			t.Cleanup(func() { _ = ring.Close() })
			return ring
		},
	} {
		t.Run(name, func(t *testing.T) {
			store, err := rediscaps.NewHashStore[string](connect(t), cacheConfig())
			require.NoError(t, err)
			require.NoError(t, errors.Join(rig.Together(40, func(i int) error {
				return useEveryCacheCall(t, store, "tenant"+strconv.Itoa(i))
			})...))
		})
	}
}

func useEveryCacheCall(t *testing.T, store *rediscaps.HashStore[string], tenant string) error {
	ctx := context.Background()
	expect := func(want map[string]string) error {
		values, err := store.GetMany(ctx, tenant, "set", "absent", "loaded")
		assert.Equal(t, want, values)
		return err
	}
	loaded := fmt.Sprint("loaded for ", tenant)
	_, err := store.GetOrLoad(ctx, tenant, "loaded", cacheLoads(loaded))
	return errors.Join(err,
		store.Set(ctx, tenant, "set", tenant), expect(map[string]string{"set": tenant, "loaded": loaded}),
		store.Delete(ctx, tenant, "set"), expect(map[string]string{"loaded": loaded}),
		store.Clear(ctx, tenant), expect(map[string]string{}),
	)
}

// argumentLimit fails the test for a command that ElastiCache Serverless refuses.
type argumentLimit struct{ t *testing.T }

func (argumentLimit) DialHook(next redis.DialHook) redis.DialHook { return next }

func (l argumentLimit) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		assert.Less(l.t, len(cmd.Args()), 3999, cmd.Name())
		return next(ctx, cmd)
	}
}

func (l argumentLimit) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		for _, cmd := range cmds {
			assert.Less(l.t, len(cmd.Args()), 3999, cmd.Name())
		}
		return next(ctx, cmds)
	}
}

func TestTheMostIDsKeepEveryCommandUnder3999Arguments(t *testing.T) {
	t.Parallel()
	p, ctx, ids := startCache(rig.NewServer(t)), t.Context(), numberedIDs(rediscaps.MaxIDs)
	p.Client.AddHook(argumentLimit{t})
	want := map[string]string{"0": "first", "3899": "ends a command", "3900": "begins one", "99999": "last"}
	for id, value := range want {
		p.mustSet(id, value)
	}
	values, err := p.GetMany(ctx, "acme", ids...)
	require.NoError(t, err)
	assert.Equal(t, want, values)

	require.NoError(t, p.Delete(ctx, "acme", ids...))
	assert.Len(t, p.Server.Keys(), 1, "only the generation is left")
}

func TestALargePageIsOneLoadAndKeepsUnder3999Arguments(t *testing.T) {
	t.Parallel()
	p, db, ids := startCache(rig.NewServer(t), cacheRefreshes), new(rows), numberedIDs(5_100)
	p.Client.AddHook(argumentLimit{t})
	for range 2 {
		values, err := p.GetOrLoadMany(t.Context(), "acme", ids, db.load)
		require.NoError(t, err)
		assert.Equal(t, rowsOf(ids...), values)
	}
	assert.Equal(t, [][]string{ids}, db.queries)
	assert.False(t, p.HasSent("refresh_begin"), "each entry got its marker")
}

// behindEnvoy returns a process whose every MGET gets the given error in place of
// one key's value, as from Envoy's proxy.
func behindEnvoy(t *testing.T, position int, failure string) *cacheProcess {
	mini := miniredis.RunT(t)
	mini.Server().SetPreHook(func(peer *miniserver.Peer, command string, keys ...string) bool {
		if command != "MGET" {
			return false
		}
		peer.WriteLen(len(keys))
		for i := range keys {
			if i == position {
				peer.WriteError(failure)
			} else {
				peer.WriteNull()
			}
		}
		return true
	})
	return startCache(&rig.Server{T: t, Addrs: []string{mini.Addr()}, Mini: mini})
}

func TestAnOutageInTheElementsOfAReplyIsNoMiss(t *testing.T) {
	t.Parallel()
	for _, failure := range []string{"upstream failure", "no upstream host", "LOADING Redis is loading the dataset in memory"} {
		for position := range 2 { // the generation, the entry
			p := behindEnvoy(t, position, failure)
			_, err := p.Get(t.Context(), "acme", "ann")
			assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
			assert.ErrorContains(t, err, failure)
			_, err = p.GetMany(t.Context(), "acme", "ann", "bob")
			assert.ErrorIs(t, err, rediscaps.ErrUnavailable)

			assert.Equal(t, "Ann", p.through("ann", "Ann"))
			assert.Len(t, p.events.Of(rediscaps.OpGet, rediscaps.OutcomeFallback), 1)
			assert.Empty(t, p.events.Of(rediscaps.OpGet, rediscaps.OutcomeMiss))
			assert.Empty(t, p.Server.Mini.Keys())
		}
	}
}

func TestOtherErrorsInTheElementsOfAReplyAreNoOutage(t *testing.T) {
	t.Parallel()
	err := behindEnvoy(t, 1, "NOPERM no access to this key").ask(t.Context(), "ann", cacheLoads("Ann")).wait()
	assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
	assert.ErrorContains(t, err, "NOPERM")

	damaged := behindEnvoy(t, 1, "WRONGTYPE Operation against a key holding the wrong kind of value")
	assert.Empty(t, damaged.cached("ann"))
}

func TestAValueThatReadsLikeAProxysErrorIsAValue(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t), cacheVerbatim)
	p.mustSet("ann", "upstream failure")
	assert.Equal(t, "upstream failure", p.cached("ann"))
}
