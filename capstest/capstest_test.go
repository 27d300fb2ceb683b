package capstest_test

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

var acme = rediscaps.For("acme")

// spentWindow returns a Redis, and a create whose hourly limit of one is used up.
func spentWindow(t *testing.T) (*capstest.Redis, func() error) {
	rdb := capstest.NewRedis(t)
	limiter, err := rediscaps.NewCountLimiter(rdb.Client, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "rate", Max: 1, Window: time.Hour}},
		Timeout: time.Minute,
	})
	require.NoError(t, err)
	create := func() error { return limiter.Do(t.Context(), acme, func(context.Context) error { return nil }) }
	require.NoError(t, create())
	return rdb, create
}

func TestOnlyAdvanceMovesTheClock(t *testing.T) {
	rdb, create := spentWindow(t)
	rdb.Advance(time.Hour - time.Millisecond)
	var refusal *rediscaps.LimitError
	require.ErrorAs(t, create(), &refusal)
	assert.Equal(t, time.Millisecond, refusal.RetryAfter)
	rdb.Advance(time.Millisecond)
	require.NoError(t, create())
}

func TestAnOutageStartsAndEndsAtOnceAndKeepsTheData(t *testing.T) {
	rdb, create := spentWindow(t)
	for range 3 {
		rdb.SetDown(true)
		for range 3 {
			require.ErrorIs(t, create(), rediscaps.ErrUnavailable)
		}
		rdb.SetDown(false)
		require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
	}
}

func TestAnOutageCanComeBeforeTheFirstCommand(t *testing.T) {
	rdb := capstest.NewRedis(t)
	rdb.SetDown(true)
	require.ErrorContains(t, rdb.Client.Ping(t.Context()).Err(), "MASTERDOWN")
	rdb.SetDown(false)
	require.NoError(t, rdb.Client.Ping(t.Context()).Err())
}

func TestFlushLosesTheData(t *testing.T) {
	rdb, create := spentWindow(t)
	rdb.Flush()
	require.NoError(t, create())
}

func TestTheClientIsClosedWithItsTest(t *testing.T) {
	var rdb *capstest.Redis
	t.Run("owner", func(t *testing.T) { rdb = capstest.NewRedis(t) })
	require.ErrorIs(t, rdb.Client.Ping(t.Context()).Err(), redis.ErrClosed)
}
