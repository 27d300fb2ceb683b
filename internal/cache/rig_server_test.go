package cache_test

import (
	"context"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// The tests run on miniredis. If redisproc.EnvBinary names a redis-server they
// run on the servers or Clusters of this pool.
var realServers redistest.Pool

// The variables are read in each test, where go test notes them for its cache.
func redisBinary() string { return os.Getenv(redisproc.EnvBinary) }
func onCluster() bool     { return redistest.OnCluster() }

func TestMain(m *testing.M) {
	logging.Disable() // Outages are part of the tests.
	defer realServers.Stop()
	m.Run()
}

// server is an empty Redis that no other test uses meanwhile, so tests can run
// in parallel.
type server struct {
	t     testing.TB
	addrs []string
	mini  *miniredis.Miniredis // nil on a real server
	proc  *redisproc.Server    // set by ownServer
	admin redis.UniversalClient
}

func newServer(t testing.TB) *server {
	t.Helper()
	s := &server{t: t}
	if redisBinary() != "" {
		s.addrs = realServers.Lend(t)
	} else {
		s.mini = miniredis.RunT(t)
		s.addrs = []string{s.mini.Addr()}
	}
	s.admin = s.dial()
	return s
}

// ownServer is a real standalone server that the test may reconfigure, freeze
// or restart. Without a redis-server the test is skipped.
func ownServer(t testing.TB) *server {
	t.Helper()
	if redisBinary() == "" {
		t.Skip("needs " + redisproc.EnvBinary)
	}
	proc, err := redisproc.Start(redisBinary())
	require.NoError(t, err)
	t.Cleanup(proc.Stop)
	s := &server{t: t, addrs: []string{proc.Addr}, proc: proc}
	s.admin = s.dial()
	return s
}

// dial returns a client with go-redis's defaults.
func (s *server) dial() redis.UniversalClient {
	client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: s.addrs})
	s.t.Cleanup(func() { _ = client.Close() })
	return client
}

// eachNode runs f on every primary, one at a time.
func (s *server) eachNode(f func(ctx context.Context, node *redis.Client)) {
	ctx := context.Background()
	switch admin := s.admin.(type) {
	case *redis.Client:
		f(ctx, admin)
	case *redis.ClusterClient:
		var mu sync.Mutex
		var nodes []*redis.Client
		require.NoError(s.t, admin.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
			mu.Lock()
			defer mu.Unlock()
			nodes = append(nodes, node)
			return nil
		}))
		for _, node := range nodes {
			f(ctx, node)
		}
	}
}

func (s *server) flush() {
	s.eachNode(func(ctx context.Context, node *redis.Client) { require.NoError(s.t, node.FlushAll(ctx).Err()) })
}

func (s *server) flushScripts() {
	s.eachNode(func(ctx context.Context, node *redis.Client) { require.NoError(s.t, node.ScriptFlush(ctx).Err()) })
}

// keys returns all keys, sorted.
func (s *server) keys() (keys []string) {
	s.eachNode(func(ctx context.Context, node *redis.Client) {
		some, err := node.Keys(ctx, "*").Result()
		require.NoError(s.t, err)
		keys = append(keys, some...)
	})
	slices.Sort(keys)
	return keys
}

// advance moves the stores' clock. All their time is kept in TTLs, so on a real
// server it shortens those. Real time passes there as well.
func (s *server) advance(d time.Duration) {
	if s.mini != nil {
		s.mini.FastForward(d)
		return
	}
	s.eachNode(func(_ context.Context, node *redis.Client) { redistest.ShortenTTLs(s.t, node, d) })
}
