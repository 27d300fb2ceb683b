package main

import (
	"context"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/examples/saas/internal/dbtest"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// whileRunning runs the program for as long as use takes.
func whileRunning(t *testing.T, opts options, use func(client)) {
	t.Helper()
	opts.addr, opts.limits = "127.0.0.1:0", "limits.yaml"
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	listening, ended := make(chan net.Addr), make(chan error, 1)
	go func() { ended <- run(ctx, opts, func(addr net.Addr) { listening <- addr }) }()
	select {
	case addr := <-listening:
		use(client{t: t, url: "http://" + addr.String()})
		stop()
		require.NoError(t, <-ended)
	case err := <-ended:
		t.Fatal(err)
	}
}

func TestRunsWithNoServers(t *testing.T) {
	whileRunning(t, options{}, func(c client) {
		c.setPlan("free")
		c.fill(projects, named, 3)
		assert.Regexp(t, `rediscaps_decisions_total{.*outcome="refused".*} 1\n`, c.expect(http.StatusOK, "GET /metrics", ""))
	})
}

func TestLimitsSurviveARestartOnAnotherRedis(t *testing.T) {
	opts := options{database: dbtest.NewSource(t)}
	whileRunning(t, opts, func(c client) {
		c.setPlan("free")
		c.create(projects, named)
	})
	external := redistest.New(t)
	opts.redis = "redis://" + external.Addr
	whileRunning(t, opts, func(c client) { c.fill(projects, named, 2) })
	assert.NotEmpty(t, external.Client.Keys(t.Context(), "*").Val())
}

func TestBadURLsAreNamed(t *testing.T) {
	assert.ErrorContains(t, run(t.Context(), options{database: "mysql://127.0.0.1/saas"}, nil), `scheme is "mysql"`)
	assert.ErrorContains(t, run(t.Context(), options{redis: "http://127.0.0.1"}, nil), "opening Redis")
}

func TestEmbeddedRedisExpiresKeys(t *testing.T) {
	rdb, closeRedis, err := openRedis("")
	require.NoError(t, err)
	defer closeRedis()
	require.NoError(t, rdb.Set(t.Context(), "key", 1, time.Millisecond).Err())
	assert.Eventually(t, func() bool {
		n, err := rdb.Exists(t.Context(), "key").Result()
		return err == nil && n == 0
	}, 10*time.Second, 20*time.Millisecond)
}
