package rig

import (
	"context"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	miniserver "github.com/alicebob/miniredis/v2/server"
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
func RedisBinary() string { return os.Getenv(redisproc.EnvBinary) }
func OnCluster() bool     { return redistest.OnCluster() }

// Main is the body of a package's TestMain. It stops the servers at the end.
func Main(m *testing.M) {
	logging.Disable() // Outages are part of the tests.
	// miniredis builds a Lua state for each script call, which is much garbage on a small heap.
	debug.SetGCPercent(400)
	defer realServers.Stop()
	m.Run()
}

// Server is an empty Redis that no other test uses meanwhile, so tests can run
// in parallel.
type Server struct {
	T     testing.TB
	Addrs []string
	Mini  *miniredis.Miniredis // nil on a real server
	Proc  *redisproc.Server    // set by ownServer
	Admin redis.UniversalClient
}

func NewServer(t testing.TB) *Server {
	t.Helper()
	s := &Server{T: t}
	if RedisBinary() != "" {
		s.Addrs = realServers.Lend(t)
	} else {
		s.Mini = miniredis.RunT(t)
		s.Addrs = []string{s.Mini.Addr()}
	}
	s.Admin = s.Dial()
	return s
}

// OwnServer is a real standalone server that the test may reconfigure, freeze
// or restart. Without a redis-server the test is skipped.
func OwnServer(t testing.TB) *Server {
	t.Helper()
	if RedisBinary() == "" {
		t.Skip("needs " + redisproc.EnvBinary)
	}
	proc, err := redisproc.Start(RedisBinary())
	require.NoError(t, err)
	t.Cleanup(proc.Stop)
	s := &Server{T: t, Addrs: []string{proc.Addr}, Proc: proc}
	s.Admin = s.Dial()
	return s
}

// Dial returns a client with go-redis's defaults.
func (s *Server) Dial() redis.UniversalClient {
	client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: s.Addrs})
	s.T.Cleanup(func() { _ = client.Close() })
	return client
}

// EachNode runs f on every primary, one at a time.
func (s *Server) EachNode(f func(ctx context.Context, node *redis.Client)) {
	ctx := context.Background()
	switch admin := s.Admin.(type) {
	case *redis.Client:
		f(ctx, admin)
	case *redis.ClusterClient:
		var mu sync.Mutex
		var nodes []*redis.Client
		require.NoError(s.T, admin.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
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

func (s *Server) Flush() {
	s.EachNode(func(ctx context.Context, node *redis.Client) { require.NoError(s.T, node.FlushAll(ctx).Err()) })
}

func (s *Server) FlushScripts() {
	s.EachNode(func(ctx context.Context, node *redis.Client) { require.NoError(s.T, node.ScriptFlush(ctx).Err()) })
}

// Keys returns all keys, sorted.
func (s *Server) Keys() (keys []string) {
	s.EachNode(func(ctx context.Context, node *redis.Client) {
		some, err := node.Keys(ctx, "*").Result()
		require.NoError(s.T, err)
		keys = append(keys, some...)
	})
	slices.Sort(keys)
	return keys
}

// Hashes returns every counter's fields, by key.
func (s *Server) Hashes() map[string]map[string]string {
	all := make(map[string]map[string]string)
	for _, key := range s.Keys() {
		if fields, err := s.Admin.HGetAll(context.Background(), key).Result(); err == nil {
			all[key] = fields
		}
	}
	return all
}

// Advance moves the stores' clock. All their time is kept in TTLs, so on a real
// server it shortens those. Real time passes there as well.
func (s *Server) Advance(d time.Duration) {
	if s.Mini != nil {
		s.Mini.FastForward(d)
		return
	}
	s.EachNode(func(_ context.Context, node *redis.Client) { redistest.ShortenTTLs(s.T, node, d) })
}

// StartSentinel starts a primary, a replica and a Sentinel, or skips the test.
func StartSentinel(t *testing.T) (*redisproc.Sentinel, *redis.Client) {
	if RedisBinary() == "" || OnCluster() {
		t.Skip("needs " + redisproc.EnvBinary + ", and no Cluster")
	}
	d, err := redisproc.StartSentinel(RedisBinary(), 1)
	require.NoError(t, err)
	t.Cleanup(d.Stop)
	// After PoolSize failed dials, go-redis fails further ones for up to a second, though the failover is done.
	client := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: redisproc.MasterName, SentinelAddrs: d.Addrs(), PoolSize: 10_000})
	t.Cleanup(func() { _ = client.Close() })
	return d, client
}

func ReservationsIn(s *Shop) (n int) {
	for _, fields := range s.Hashes() {
		for field := range fields {
			if field[:2] == "r:" {
				n++
			}
		}
	}
	return n
}

// HideInfo makes a server whose scripts cannot read INFO, as on some managed services.
func HideInfo(t *testing.T) *Server {
	if RedisBinary() != "" {
		s := OwnServer(t)
		require.NoError(t, s.Admin.Do(t.Context(), "ACL", "SETUSER", "default", "-info").Err())
		return s
	}
	s := NewServer(t)
	s.Mini.Server().SetPreHook(func(peer *miniserver.Peer, command string, _ ...string) bool {
		if command == "INFO" {
			peer.WriteError("ERR This Redis command is not allowed from script")
		}
		return command == "INFO"
	})
	return s
}

// Seeds returns how many of a random test's n seeds to run: few with -short, which is
// for repeating the tests on further servers.
func Seeds(n uint64) uint64 {
	if testing.Short() {
		return min(n, 2)
	}
	return n
}
