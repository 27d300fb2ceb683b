package main

import (
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

const want = `CountLimiter: a tenant may have two notes.
  POST   /acme/notes    201 note 1
  POST   /acme/notes    201 note 2
  POST   /acme/notes    402 The limit "notes" is reached: 2 of 2 used, 1 requested.

A delete frees a slot.
  DELETE /acme/notes/1  204
  POST   /acme/notes    201 note 3

SizeLimiter: a note may have 20 bytes.
  POST   /globex/notes  413 The limit "note size" allows at most 20 bytes.

HashStore: the second read comes from the cache.
  GET    /acme/notes/2  200 call Ann
  GET    /acme/notes/2  200 call Ann
  database reads: 1

Redis is down: the database decides, and the limit holds.
  POST   /acme/notes    402 The limit "notes" is reached: 2 of 2 used, 1 requested.
  POST   /globex/notes  201 note 4
  GET    /acme/notes/2  200 call Ann

The database is down too: nothing gets in unchecked.
  POST   /globex/notes  503 Service Unavailable
`

func output(t *testing.T, url string) string {
	t.Helper()
	var out strings.Builder
	require.NoError(t, run(&out, url))
	return out.String()
}

func TestTheTourNeedsNoServer(t *testing.T) {
	assert.Equal(t, want, output(t, ""))
}

func TestTheTourRepeatsOnAServerAndLeavesItAlone(t *testing.T) {
	addr, ctx := redistest.Start(t), t.Context()
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer func() { _ = rdb.Close() }()
	require.NoError(t, rdb.Set(ctx, "mine", "kept", 0).Err())

	for range 2 {
		assert.Equal(t, want, output(t, "redis://"+addr))
	}
	assert.Equal(t, "kept", rdb.Get(ctx, "mine").Val())
	keys := rdb.Keys(ctx, "*").Val()
	assert.Greater(t, len(keys), 1)
	for _, key := range keys {
		assert.True(t, key == "mine" || rdb.PTTL(ctx, key).Val() > 0, "%s must expire", key)
	}
}

func TestTheTourStopsAtARedisThatItCannotUse(t *testing.T) {
	locked := miniredis.RunT(t)
	locked.RequireAuth("secret")
	var out strings.Builder
	assert.ErrorContains(t, run(&out, "redis://"+locked.Addr()), "NOAUTH")
	assert.ErrorContains(t, run(&out, "ftp://"+locked.Addr()), "scheme")
	assert.Empty(t, out.String())
}
