package storage

import (
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

var calls = []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 100_000, Window: time.Hour}}

func TestABadRedisURLIsAnErrorWithoutItsPassword(t *testing.T) {
	server := miniredis.RunT(t)
	server.RequireAuth("right")
	for _, url := range []string{"redis://:hunter2@" + server.Addr(), "redis://:hunter2/x@" + server.Addr(), "http://:hunter2@" + server.Addr()} {
		_, err := Redis(t.Context(), url)
		require.Error(t, err, url)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestOnlyInsecureSkipsTheCertificateCheck(t *testing.T) {
	for url, skips := range map[string]bool{"rediss://localhost:1": false, "rediss://localhost:1/#insecure": true} {
		options, err := parseRedisURL(url)
		require.NoError(t, err)
		assert.Equal(t, skips, options.TLSConfig.InsecureSkipVerify, url)
	}
}

func TestReadyFollowsRedis(t *testing.T) {
	server := miniredis.RunT(t)
	s, err := Redis(t.Context(), "redis://"+server.Addr())
	require.NoError(t, err)
	server.SetError("LOADING")
	require.Error(t, s.Ready(t.Context()))
	server.SetError("")
	require.NoError(t, s.Ready(t.Context()))
	require.NoError(t, s.Close(t.Context()))
}

func TestCloseGivesBlocksBack(t *testing.T) {
	url := "redis://" + miniredis.RunT(t).Addr()
	open := func() (*Store, *rediscaps.CountLimiter) {
		s, err := Redis(t.Context(), url)
		require.NoError(t, err)
		limiter, err := s.NewLimiter(rediscaps.CountConfig{Limits: calls, Prefetch: 10 * time.Second})
		require.NoError(t, err)
		return s, limiter
	}
	s, limiter := open()
	for range 500 {
		require.NoError(t, limiter.Spend(t.Context(), rediscaps.For("acme")))
	}
	require.NoError(t, s.Close(t.Context()))

	s, limiter = open()
	left, err := limiter.Available(t.Context(), rediscaps.For("acme"))
	require.NoError(t, err)
	assert.EqualValues(t, 99_500, left)
	require.NoError(t, s.Close(t.Context()))
}
