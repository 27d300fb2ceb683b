package rediscaps_test

import (
	"context"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// The files testdata/format-*.json are what releases have stored, so they must
// never be edited to make a test pass. format-v1.json is the first release's, as
// miniredis held it.

// storedKey is a hash with its fields, or a string with its value.
type storedKey struct {
	TTL    int64             `json:"ttl_ms"`
	Fields map[string]string `json:"fields,omitempty"`
	Value  string            `json:"value,omitempty"`
}

func formatFixture(t *testing.T) (stored map[string]storedKey) {
	data, err := os.ReadFile("testdata/format-v1.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &stored))
	return stored
}

// formatStores is one store of each kind.
type formatStores struct {
	*rig.Process
	sizes *rediscaps.SizeLimiter
	cache *rediscaps.HashStore[map[string]string]
}

var (
	formatRequest = rig.Acme.With("user", "a:n n").With("kind", "gpu")
	formatLimits  = []rediscaps.Limit{
		rig.Projects(10),
		rig.OnlyIf(rig.SplitBy(rig.Hourly(60), "user", "kind"), rediscaps.Has("user"), rediscaps.OneOf("kind", "tpu", "gpu")),
		rig.OnlyIf(rig.AsGlobal(rig.CapNamed("all gpus", 100)), rediscaps.Has("kind"), rediscaps.Equals("kind", "gpu"), rediscaps.NotEquals("user", "")),
	}
)

func newFormatStores(t *testing.T, s *rig.Shop, client redis.UniversalClient) formatStores {
	var planned rediscaps.CountConfig
	s.WithPlans(&planned)
	stores := formatStores{Process: &rig.Process{Shop: s}}
	var errs [3]error
	stores.CountLimiter, errs[0] = rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: s.Limits, Counter: s.Count, Timeout: rig.Patience,
	})
	stores.sizes, errs[1] = rediscaps.NewSizeLimiter(client, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{rig.CapNamed("upload", 1000)}, MaxFunc: planned.MaxFunc, Timeout: rig.Patience,
	})
	stores.cache, errs[2] = rediscaps.NewHashStore[map[string]string](client, rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: time.Hour, NotFoundTTL: time.Minute, Timeout: rig.Patience,
	})
	require.Zero(t, errs)
	return stores
}

// identityFor returns the identity of the server that holds key.
func identityFor(s *rig.Server, key string) string {
	const script = `local info = redis.pcall('INFO', 'replication')
		return type(info) == 'string' and string.match(info, 'master_replid:(........)') or '-'`
	identity, err := s.Admin.Eval(context.Background(), script, []string{key}).Text()
	require.NoError(s.T, err)
	return identity
}

// shopWithVersion1 returns a shop whose Redis holds the fixture.
func shopWithVersion1(t *testing.T) *rig.Shop {
	ctx, s := t.Context(), rig.NewShop(t, formatLimits...)
	for key, k := range formatFixture(t) {
		if k.Fields == nil {
			require.NoError(t, s.Admin.Set(ctx, key, k.Value, 0).Err())
		}
		for field, value := range k.Fields {
			if rest, ok := strings.CutPrefix(value, "-"); ok {
				value = identityFor(s.Server, key) + rest
			}
			require.NoError(t, s.Admin.HSet(ctx, key, field, value).Err())
		}
		require.NoError(t, s.Admin.PExpire(ctx, key, time.Duration(k.TTL)*time.Millisecond).Err())
	}
	return s
}

func TestVersion1OfTheFormatIsRead(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), shopWithVersion1(t)
	stores := newFormatStores(t, s, s.Dial()) // Its table and plans are empty.

	counters, err := stores.Counters(ctx, formatRequest)
	require.NoError(t, err)
	require.Len(t, counters, 3)
	assert.Equal(t, 60, minutesLeft(counters[1].ResetsIn))
	counters[1].ResetsIn = 0
	assert.Equal(t, []rediscaps.Counter{
		{Key: rig.ShopKey("projects", "acme"), Max: 10, Used: 3, Reserved: 3},
		{Key: rig.ShopKey("hourly", "acme").With("user", "a:n n").With("kind", "gpu"), Max: 60, Used: 4, Window: time.Hour},
		{Key: rig.ShopKey("all gpus", ""), Max: 100, Used: 1, Reserved: 3},
	}, counters)
	assert.Equal(t, map[rediscaps.Key]int64{rig.ShopKey("projects", "{büsy}"): 1}, rig.ListedUse(t, stores.ListTenant(ctx, "{büsy}")))

	require.NoError(t, stores.sizes.Check(ctx, rig.Acme, rediscaps.MaxAmount))
	require.NoError(t, stores.sizes.SetLimits([]rediscaps.Limit{rig.CapNamed("upload", 2000)}))
	require.NoError(t, stores.sizes.Check(ctx, rig.Acme, 5000))

	values, err := stores.cache.GetMany(ctx, "acme", "id/1", "gone", "slow")
	require.NoError(t, err)
	assert.Equal(t, map[string]map[string]string{"id/1": {"name": "Ann"}}, values)
	_, err = stores.cache.Get(ctx, "acme", "gone")
	require.ErrorIs(t, err, rediscaps.ErrNotFound)

	// The stored reservation holds its slots until its lease ends.
	stores.MustCreate(rig.Acme.N(4), 1)
	assert.Zero(t, s.Table.Calls())
	assert.EqualValues(t, 3, stores.MustRefuse(rig.Acme.N(4)).Counter.Reserved)
	s.Advance(rig.Lease)
	stores.MustCreate(rig.Acme.N(6), 1)
}

func TestAnIdleCounterTakesAtMost400Bytes(t *testing.T) {
	t.Parallel()
	s := rig.ShopOn(rig.OwnServer(t), rig.Projects(100))
	s.Start().MustCreate(rig.Acme, 3)
	keys := s.Keys()
	require.Len(t, keys, 1)
	size, err := s.Admin.MemoryUsage(t.Context(), keys[0]).Result()
	require.NoError(t, err)
	assert.LessOrEqual(t, size, int64(400))
}
