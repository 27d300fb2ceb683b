package redisstore_test

import (
	"encoding/json"
	"io/fs"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// testdata/format-ids.json is what testdata/writer left in a real server, in the namespace "named".
func TestStoredIDsAreStillRefusedResumedAndRefunded(t *testing.T) {
	t.Parallel()
	data, err := fs.ReadFile(rig.Module(), "testdata/format-ids.json")
	require.NoError(t, err)
	var file sampleFile
	require.NoError(t, json.Unmarshal(data, &file))
	ctx, rdb := t.Context(), capstest.NewRedis(t)
	rdb.SetTime(file.SavedAt.Add(time.Second))
	for key, k := range file.Keys {
		if k.Fields == nil {
			require.NoError(t, rdb.Client.Set(ctx, key, k.Value, 0).Err())
		} else {
			require.NoError(t, rdb.Client.HSet(ctx, key, k.Fields).Err())
		}
		require.NoError(t, rdb.Client.PExpire(ctx, key, time.Duration(k.TTL)*time.Millisecond).Err())
	}
	limiter, err := rediscaps.NewCountLimiter(rdb.Client, rediscaps.CountConfig{Timeout: rig.Patience, Limits: []rediscaps.Limit{
		{Namespace: "named", Name: "tokens", Max: 1000, Period: rediscaps.Month},
		{Namespace: "named", Name: "everyone", Max: 9000, Window: sampleDay, Global: true},
	}})
	require.NoError(t, err)

	assert.Equal(t, &rediscaps.DuplicateError{ID: "spent:1"}, limiter.Spend(ctx, rig.Acme.ID("spent:1")))
	assert.Equal(t, &rediscaps.DuplicateError{ID: "open", Running: true}, limiter.Spend(ctx, rig.Acme.ID("open")))
	require.NoError(t, limiter.Refund(ctx, rig.Acme.ID("spent:1")))
	require.NoError(t, limiter.Refund(ctx, rig.Acme.ID("refunded")))
	held, err := limiter.Resume(ctx, rig.Acme.ID("open"))
	require.NoError(t, err)
	require.NoError(t, held.Report("tokens", 1))
	require.NoError(t, held.Commit(ctx))

	counters, err := limiter.Counters(ctx, rig.Acme)
	require.NoError(t, err)
	taken := make(map[string][2]int64)
	for _, c := range counters {
		taken[c.Key.Limit] = [2]int64{c.Used, c.Reserved}
	}
	assert.Equal(t, map[string][2]int64{"tokens": {7 + 20 + 1, 0}, "everyone": {7 + 50, 0}}, taken)
}
