package cache_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/rig"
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
				s, ctx := rig.NewServer(t), t.Context()
				p := startCache(s)
				p.mustSet("ann", "old")
				generation, entry := cacheKeys(s)
				key := []string{generation, entry}[i]
				for _, mend := range []func(){func() { p.through("ann", "new") }, func() { p.mustSet("ann", "new") }} {
					words := command(key, s.Admin.Get(ctx, generation).Val())
					require.NoError(t, s.Admin.Del(ctx, key).Err())
					require.NoError(t, s.Admin.Do(ctx, words...).Err())

					assert.Empty(t, p.cached("ann"))
					mend()
					assert.Equal(t, "new", p.cached("ann"))
					assert.Positive(t, s.Admin.PTTL(ctx, key).Val())
				}
			})
		}
	}
}

func TestACacheWorksAfterAFlushOfDataAndScripts(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	finish := p.slowLoad("ann", "old")
	s.Flush()
	s.FlushScripts()
	finish()
	assert.Empty(t, p.cached("ann"), "the flush may have taken a Delete with it")
	p.through("ann", "new")
	assert.Equal(t, "new", p.cached("ann"))
}
