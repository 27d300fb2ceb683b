// Package redistest gives a test a Redis of its own: the server that
// redisproc.EnvBinary names, or else miniredis.
package redistest

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// Redis is like capstest.Redis, but can be a real server, whose clock also runs
// by itself.
type Redis struct {
	Addr   string
	Client *redis.Client

	t    testing.TB
	mini *miniredis.Miniredis // nil on a real server
	proc *redisproc.Server    // nil on miniredis
}

// New starts a Redis for the length of the test.
func New(t testing.TB) *Redis {
	t.Helper()
	binary := os.Getenv(redisproc.EnvBinary)
	if binary == "" {
		return NewMini(t)
	}
	proc, err := redisproc.Start(binary, "--replica-serve-stale-data", "no") // for SetDown
	require.NoError(t, err)
	t.Cleanup(proc.Stop)
	return connect(&Redis{Addr: proc.Addr, t: t, proc: proc})
}

// NewMini is New on miniredis, for a test that needs the clock to stand still.
func NewMini(t testing.TB) *Redis {
	t.Helper()
	mini := miniredis.RunT(t)
	return connect(&Redis{Addr: mini.Addr(), t: t, mini: mini})
}

func connect(r *Redis) *Redis {
	r.Client = redis.NewClient(&redis.Options{Addr: r.Addr, MaxRetries: -1})
	r.t.Cleanup(func() { _ = r.Client.Close() })
	return r
}

// Start is New for a test that needs only the address.
func Start(t testing.TB) (addr string) {
	t.Helper()
	return New(t).Addr
}

// Advance moves the stores' clock.
func (r *Redis) Advance(d time.Duration) {
	if r.mini != nil {
		r.mini.FastForward(d)
		return
	}
	ShortenTTLs(r.t, r.Client, d)
}

// SetDown starts or ends an outage, in which commands get MASTERDOWN and the
// data is kept. A real server becomes a replica of itself, which never syncs.
func (r *Redis) SetDown(down bool) {
	switch {
	case r.mini != nil && down:
		r.mini.SetError("MASTERDOWN the test has switched Redis off")
	case r.mini != nil:
		r.mini.SetError("")
	case down:
		require.NoError(r.t, r.proc.Do("REPLICAOF", "127.0.0.1", r.proc.Port()).Err())
	default:
		require.NoError(r.t, r.proc.Do("REPLICAOF", "NO", "ONE").Err())
	}
}

// Flush loses all data.
func (r *Redis) Flush() { require.NoError(r.t, r.Client.FlushAll(context.Background()).Err()) }

// ShortenTTLs moves the stores' clock on a real server or Cluster node. That
// works because they keep all their time in TTLs.
func ShortenTTLs(t testing.TB, node *redis.Client, d time.Duration) {
	t.Helper()
	const shorten = `local ttl = redis.call('PTTL', KEYS[1])
		if ttl >= 0 then redis.call('PEXPIRE', KEYS[1], ttl - ARGV[1]) end
		return 0`
	ctx := context.Background()
	keys, err := node.Keys(ctx, "*").Result()
	require.NoError(t, err)
	for _, key := range keys {
		require.NoError(t, node.Eval(ctx, shorten, []string{key}, d.Milliseconds()).Err())
	}
}

// AutoPipeliner returns client's.
func AutoPipeliner(t *testing.T, client redis.UniversalClient) redis.UniversalClient {
	t.Helper()
	auto, err := client.AutoPipeline()
	require.NoError(t, err)
	return auto
}
