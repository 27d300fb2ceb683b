package redisstore_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// The files testdata/format-*.json are what releases have stored, so they must
// never be edited to make a test pass. format-v1.json is the first release's, as
// miniredis held it.

func TestVersion1OfTheFormatIsRead(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), rig.ShopWithVersion1(t)
	stores := rig.NewFormatStores(t, s, s.Dial()) // Its table and plans are empty.

	counters, err := stores.Counters(ctx, rig.FormatRequest)
	require.NoError(t, err)
	require.Len(t, counters, 3)
	assert.Equal(t, 60, rig.MinutesLeft(counters[1].ResetsIn))
	counters[1].ResetsIn = 0
	assert.Equal(t, []rediscaps.Counter{
		{Key: rig.ShopKey("projects", "acme"), Max: 10, Used: 3, Reserved: 3},
		{Key: rig.ShopKey("hourly", "acme").With("user", "a:n n").With("kind", "gpu"), Max: 60, Used: 4, Window: time.Hour},
		{Key: rig.ShopKey("all gpus", ""), Max: 100, Used: 1, Reserved: 3},
	}, counters)
	assert.Equal(t, map[rediscaps.Key]int64{rig.ShopKey("projects", "{büsy}"): 1}, rig.ListedUse(t, stores.ListTenant(ctx, "{büsy}")))

	require.NoError(t, stores.Sizes.Check(ctx, rig.Acme, rediscaps.MaxAmount))
	require.NoError(t, stores.Sizes.SetLimits([]rediscaps.Limit{rig.CapNamed("upload", 2000)}))
	require.NoError(t, stores.Sizes.Check(ctx, rig.Acme, 5000))

	values, err := stores.Cache.GetMany(ctx, "acme", "id/1", "gone", "slow")
	require.NoError(t, err)
	assert.Equal(t, map[string]map[string]string{"id/1": {"name": "Ann"}}, values)
	_, err = stores.Cache.Get(ctx, "acme", "gone")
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
