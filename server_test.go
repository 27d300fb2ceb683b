package rediscaps_test

import (
	"context"
	"fmt"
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
)

// The tests run on miniredis. If redisproc.EnvBinary names a redis-server they
// run on that, and if envCluster is set too, on a Cluster of three.
const envCluster = "REDISCAPS_CLUSTER"

var sharedAddrs []string

// The variables are read in each test, where go test notes them for its cache.
func redisBinary() string { return os.Getenv(redisproc.EnvBinary) }
func onCluster() bool     { return os.Getenv(envCluster) != "" && redisBinary() != "" }

func TestMain(m *testing.M) {
	logging.Disable() // Outages are part of the tests.
	stop, err := startShared()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	code := m.Run()
	stop()
	os.Exit(code)
}

func startShared() (stop func(), err error) {
	switch {
	case onCluster():
		cluster, err := redisproc.StartCluster(redisBinary(), 3, 0)
		if err != nil {
			return nil, err
		}
		sharedAddrs = cluster.Addrs()
		return cluster.Stop, nil
	case redisBinary() != "":
		server, err := redisproc.Start(redisBinary())
		if err != nil {
			return nil, err
		}
		sharedAddrs = []string{server.Addr}
		return server.Stop, nil
	}
	return func() {}, nil
}

// server is an empty Redis for one test. Real ones are shared, so tests that
// use it do not run in parallel.
type server struct {
	t     testing.TB
	addrs []string
	mini  *miniredis.Miniredis // nil on a real server
	proc  *redisproc.Server    // set by ownServer
	admin redis.UniversalClient
}

func newServer(t testing.TB) *server {
	t.Helper()
	s := &server{t: t, addrs: sharedAddrs}
	if !onCluster() && redisBinary() == "" {
		s.mini = miniredis.RunT(t)
		s.addrs = []string{s.mini.Addr()}
	}
	s.admin = s.dial()
	s.flush()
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

// hashes returns every counter's fields, by key.
func (s *server) hashes() map[string]map[string]string {
	all := make(map[string]map[string]string)
	for _, key := range s.keys() {
		if fields, err := s.admin.HGetAll(context.Background(), key).Result(); err == nil {
			all[key] = fields
		}
	}
	return all
}

// advance moves the stores' clock. All their time is kept in TTLs, so on a real
// server it shortens those. Real time passes there as well.
func (s *server) advance(d time.Duration) {
	if s.mini != nil {
		s.mini.FastForward(d)
		return
	}
	const shorten = `local ttl = redis.call('PTTL', KEYS[1])
		if ttl >= 0 then redis.call('PEXPIRE', KEYS[1], ttl - ARGV[1]) end
		return 0`
	for _, key := range s.keys() {
		require.NoError(s.t, s.admin.Eval(context.Background(), shorten, []string{key}, d.Milliseconds()).Err())
	}
}
