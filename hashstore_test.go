package rediscaps_test

import (
	"context"
	"math/big"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestBadCacheCallsSendNothing(t *testing.T) {
	t.Parallel()
	p, ctx := startCache(rig.NewServer(t)), t.Context()
	long := strings.Repeat("x", rediscaps.MaxIDLength+1)
	second := func(_ any, err error) error { return err }
	loadPage := func(context.Context, []string) (map[string]string, error) { return nil, rig.ErrDatabase }
	assert.Empty(t, p.During(func() {
		for cause, err := range map[string]error{
			"the tenant is empty":  second(p.GetOrLoadMany(ctx, "", []string{"ann"}, loadPage)),
			"the id is empty":      second(p.GetOrLoadMany(ctx, "acme", []string{"ann", ""}, loadPage)),
			"the most is 100000":   second(p.GetOrLoadMany(ctx, "acme", make([]string, rediscaps.MaxIDs+1), loadPage)),
			"tenant is empty":      second(p.Get(ctx, "", "ann")),
			"tenant is 1025 bytes": p.Clear(ctx, long),
			"id is empty":          p.Delete(ctx, "acme", "ann", ""),
			"id is 1025 bytes":     second(p.GetOrLoad(ctx, "acme", long, cacheLoads("x"))),
			"100001 ids":           second(p.GetMany(ctx, "acme", make([]string, rediscaps.MaxIDs+1)...)),
		} {
			assert.ErrorIs(t, err, rediscaps.ErrInvalid, cause)
			assert.ErrorContains(t, err, cause)
		}
		for _, ttl := range []time.Duration{0, 60, -time.Second} {
			err := p.SetTTL(ctx, "acme", "ann", "x", ttl)
			assert.ErrorIs(t, err, rediscaps.ErrConfig)
			assert.ErrorContains(t, err, "TTL "+ttl.String())
		}
		assert.ErrorIs(t, second(p.GetOrLoad(ctx, "acme", "ann", nil)), rediscaps.ErrConfig)
		assert.ErrorIs(t, second(p.GetOrLoadMany(ctx, "acme", []string{"ann"}, nil)), rediscaps.ErrConfig)
	}))
	assert.ErrorIs(t, cacheOf[func()](p.Server).Set(ctx, "acme", "ann", func() {}), rediscaps.ErrConfig)
}

func TestABadHashConfigNamesItsField(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	for field, spoil := range map[string]func(*rediscaps.HashConfig){
		"Namespace":       func(cfg *rediscaps.HashConfig) { cfg.Namespace = "" },
		"Name":            func(cfg *rediscaps.HashConfig) { cfg.Name = "\xff" },
		"TTL":             func(cfg *rediscaps.HashConfig) { cfg.TTL = 0 },
		"NotFoundTTL":     func(cfg *rediscaps.HashConfig) { cfg.NotFoundTTL = 30 },
		"MaxValueSize":    func(cfg *rediscaps.HashConfig) { cfg.MaxValueSize = -1 },
		"Timeout":         func(cfg *rediscaps.HashConfig) { cfg.Timeout = -time.Second },
		"CallbackTimeout": func(cfg *rediscaps.HashConfig) { cfg.CallbackTimeout = 5 },

		"RefreshAfter is 1h0m0s, and must be less than TTL,": func(cfg *rediscaps.HashConfig) { cfg.RefreshAfter = cfg.TTL },
		"RefreshAfter is 30ns,":                              func(cfg *rediscaps.HashConfig) { cfg.RefreshAfter = 30 },
		"MaxLoads is -1,":                                    func(cfg *rediscaps.HashConfig) { cfg.MaxLoads = -1 },
	} {
		_, err := rediscaps.NewHashStore[string](p.Client, cacheConfig(spoil))
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, ": "+field+" ")
	}
	for _, client := range []redis.UniversalClient{nil, (*redis.Client)(nil)} {
		_, err := rediscaps.NewHashStore[string](client, cacheConfig())
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
	}
}

func TestTheDefaultCodecUsesPointerMethods(t *testing.T) {
	t.Parallel()
	type account struct{ Balance big.Int }
	accounts := cacheOf[account](rig.NewServer(t))
	require.NoError(t, accounts.Set(t.Context(), "acme", "ann", account{*big.NewInt(5)}))
	got, err := accounts.Get(t.Context(), "acme", "ann")
	require.NoError(t, err)
	assert.Equal(t, "5", got.Balance.String())
}
