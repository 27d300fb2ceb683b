package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

func TestADamagedCacheKeyIsAMissAndMends(t *testing.T) {
	t.Parallel()
	// Each gives the command that takes a key's place, given the generation.
	damage := map[string]func(key, generation string) []any{
		"evicted":         func(key, _ string) []any { return []any{"del", key} },
		"a hash":          func(key, _ string) []any { return []any{"hset", key, "a", "b"} },
		"a list":          func(key, _ string) []any { return []any{"rpush", key, "a"} },
		"empty":           func(key, _ string) []any { return []any{"set", key, ""} },
		"garbage":         func(key, _ string) []any { return []any{"set", key, "\xffnot what the store wrote"} },
		"cut short":       func(key, generation string) []any { return []any{"set", key, generation[:5]} },
		"an unknown kind": func(key, generation string) []any { return []any{"set", key, generation + "?x"} },
	}
	for name, command := range damage {
		for i, which := range []string{"generation", "entry"} {
			t.Run(which+" is "+name, func(t *testing.T) {
				s, ctx := newServer(t), t.Context()
				p := startCache(s)
				p.mustSet("ann", "old")
				generation, entry := cacheKeys(s)
				key := []string{generation, entry}[i]
				for _, mend := range []func(){func() { p.through("ann", "new") }, func() { p.mustSet("ann", "new") }} {
					words := command(key, s.admin.Get(ctx, generation).Val())
					require.NoError(t, s.admin.Del(ctx, key).Err())
					require.NoError(t, s.admin.Do(ctx, words...).Err())

					assert.Empty(t, p.cached("ann"))
					mend()
					assert.Equal(t, "new", p.cached("ann"))
					assert.Positive(t, s.admin.PTTL(ctx, key).Val())
				}
			})
		}
	}
}

func TestACacheWorksAfterAFlushOfDataAndScripts(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	p := startCache(s)
	finish := p.slowLoad("ann", "old")
	s.flush()
	s.flushScripts()
	finish()
	assert.Empty(t, p.cached("ann"), "the flush may have taken a Delete with it")
	p.through("ann", "new")
	assert.Equal(t, "new", p.cached("ann"))
}

func TestConcurrentCacheCallsGetTheirOwnEntriesOnAnyClient(t *testing.T) {
	t.Parallel()
	for name, connect := range map[string]func(t *testing.T) redis.UniversalClient{
		"plain": func(t *testing.T) redis.UniversalClient { return newServer(t).dial() },
		"AutoPipeliner": func(t *testing.T) redis.UniversalClient {
			return redistest.AutoPipeliner(t, newServer(t).dial(), "AutoPipeline")
		},
		"Ring": func(t *testing.T) redis.UniversalClient {
			shard := newServer // Each miniredis is a server of its own.
			if redisBinary() != "" {
				shard = ownServer
			}
			ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": shard(t).addrs[0], "b": shard(t).addrs[0]}})
			t.Cleanup(func() { _ = ring.Close() })
			return ring
		},
	} {
		t.Run(name, func(t *testing.T) {
			store, err := rediscaps.NewHashStore[string](connect(t), cacheConfig())
			require.NoError(t, err)
			require.NoError(t, errors.Join(together(40, func(i int) error {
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
