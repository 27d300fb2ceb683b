package link_test

// These tests use the public API, since what matters is whether a store falls back.

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

func TestMain(m *testing.M) {
	logging.Disable() // Outages are part of the tests.
	m.Run()
}

// redisBinary skips a test that has no real server.
func redisBinary(t *testing.T) string {
	binary := os.Getenv(redisproc.EnvBinary)
	if binary == "" {
		t.Skip("needs " + redisproc.EnvBinary)
	}
	return binary
}

func startServer(t *testing.T, args ...string) *redisproc.Server {
	server, err := redisproc.Start(redisBinary(t), args...)
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	return server
}

func newClient(t *testing.T, options redis.Options) *redis.Client {
	client := redis.NewClient(&options)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func newCache(t *testing.T, client redis.UniversalClient, timeout time.Duration) *rediscaps.HashStore[string] {
	cache, err := rediscaps.NewHashStore[string](client, rediscaps.HashConfig{Namespace: "app", Name: "pages", TTL: time.Hour, Timeout: timeout})
	require.NoError(t, err)
	return cache
}

var windowOfOne = []rediscaps.Limit{{Namespace: "app", Name: "calls", Max: 1, Window: time.Hour, FailOpen: true}}

// newWindow returns a call under a FailOpen window of one.
func newWindow(t *testing.T, client redis.UniversalClient, timeout time.Duration) (call func() error) {
	limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: windowOfOne, Timeout: timeout})
	require.NoError(t, err)
	return func() error {
		return limiter.Do(t.Context(), rediscaps.For("acme"), func(context.Context) error { return nil })
	}
}

// newSpentWindow returns a call that only the fallback can admit.
func newSpentWindow(t *testing.T, client redis.UniversalClient, timeout time.Duration) (call func() error) {
	require.NoError(t, newWindow(t, client, patience)())
	require.ErrorIs(t, newWindow(t, client, patience)(), rediscaps.ErrLimitExceeded)
	return newWindow(t, client, timeout)
}

const poolSize = 2

// holdPool blocks every connection of client's pool in a BLPOP.
func holdPool(t *testing.T, server *redisproc.Server, client redis.UniversalClient) (release func()) {
	var pops sync.WaitGroup
	for range poolSize {
		pops.Go(func() { _ = client.BLPop(context.Background(), 0, "jobs").Err() })
	}
	require.Eventually(t, func() bool {
		info, err := server.Info()
		return err == nil && info["blocked_clients"] == fmt.Sprint(poolSize)
	}, patience, 5*time.Millisecond)
	return func() {
		for range poolSize {
			require.NoError(t, server.Do("RPUSH", "jobs", "job").Err())
		}
		pops.Wait()
	}
}

func TestAPoolThatTheApplicationHoldsIsNoOutage(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T) (*redisproc.Server, redis.UniversalClient){
		"Client with a password": func(t *testing.T) (*redisproc.Server, redis.UniversalClient) {
			server := startServer(t, "--user", "app", "on", ">secret", "~*", "+@all")
			return server, newClient(t, redis.Options{Addr: server.Addr, PoolSize: poolSize, Username: "app", Password: "secret"})
		},
		"Client whose pool times out": func(t *testing.T) (*redisproc.Server, redis.UniversalClient) {
			server := startServer(t)
			return server, newClient(t, redis.Options{Addr: server.Addr, PoolSize: poolSize, PoolTimeout: 20 * time.Millisecond})
		},
		"wrapped Client": func(t *testing.T) (*redisproc.Server, redis.UniversalClient) {
			server := startServer(t)
			return server, struct{ redis.UniversalClient }{newClient(t, redis.Options{Addr: server.Addr, PoolSize: poolSize})}
		},
		"AutoPipeliner": func(t *testing.T) (*redisproc.Server, redis.UniversalClient) {
			server := startServer(t)
			return server, redistest.AutoPipeliner(t, newClient(t, redis.Options{Addr: server.Addr, PoolSize: poolSize}))
		},
		"ClusterClient": func(t *testing.T) (*redisproc.Server, redis.UniversalClient) {
			cluster := startCluster(t, 1)
			return cluster.Servers[0], newClusterClient(t, redis.ClusterOptions{Addrs: cluster.Addrs(), PoolSize: poolSize})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, client := open(t)
			call := newSpentWindow(t, client, shortTimeout)
			release := holdPool(t, server, client)

			var calls sync.WaitGroup
			for range 20 {
				calls.Go(func() {
					assert.Contains(t, []int{429, 503}, rediscaps.StatusCode(call()))
				})
			}
			calls.Wait()

			release()
			require.ErrorIs(t, call(), rediscaps.ErrLimitExceeded)
		})
	}
}

func TestAFrozenServerIsAnOutageAlsoWhenThePoolIsFull(t *testing.T) {
	t.Parallel()
	server := startServer(t)
	client := newClient(t, redis.Options{Addr: server.Addr, PoolSize: poolSize})
	call := newSpentWindow(t, client, shortTimeout)
	release := holdPool(t, server, client)

	require.NoError(t, server.Freeze())
	require.NoError(t, call(), "the fallback admits it")

	require.NoError(t, server.Thaw())
	require.Eventually(t, func() bool { return call() != nil }, patience, time.Millisecond, "the fallback ends, though the pool is still full")
	release()
	require.ErrorIs(t, call(), rediscaps.ErrLimitExceeded)
}

func TestWhichRepliesAreAnOutage(t *testing.T) {
	for text, outage := range map[string]bool{
		"LOADING Redis is loading the dataset in memory":               true,
		"READONLY You can't write against a read only replica.":        true,
		"CLUSTERDOWN The cluster is down":                              true,
		"NOREPLICAS Not enough good replicas to write.":                true,
		"MASTERDOWN Link with MASTER is down":                          true,
		"OOM command not allowed when used memory > 'maxmemory'.":      true,
		"MISCONF Errors writing to the AOF file":                       true,
		"BUSY Redis is busy running a script.":                         true,
		"ERR Error running script (call to f_1): @user_script:1: -OOM": true,
		"upstream failure": true,
		"no upstream host": true,
		"ERR Script attempted to execute a write command while the cluster is down and readonly script: 1f, on @user_script:1.":                                           true,
		"ERR Script attempted to execute a command while the cluster is down":                                                                                             true,
		"ERR Error running script (call to f_1): @user_script:1: @user_script: 1: Lua script attempted to execute a write command while the cluster is down and readonly": true,

		"ERR user_script:1: attempt to index a nil value":        false,
		"ERR unknown command 'evalsha'":                          false,
		"ERR max number of clients reached":                      false,
		"NOPERM this user has no permissions to run the command": false,
		"WRONGTYPE Operation against a key of the wrong kind":    false,
		"BUSYKEY Target key name already exists.":                false,
		"ERR something that a later Redis says":                  false,
	} {
		t.Run(text, func(t *testing.T) {
			server := miniredis.RunT(t)
			call := newSpentWindow(t, newClient(t, redis.Options{Addr: server.Addr(), MaxRetries: -1}), patience)
			server.SetError(text)
			if err := call(); outage {
				require.NoError(t, err)
			} else {
				require.ErrorIs(t, err, rediscaps.ErrUnavailable)
				require.ErrorContains(t, err, text)
			}
		})
	}
}

// atMaxClients takes the server's only connection, and returns its address.
func atMaxClients(t *testing.T, server *redisproc.Server) string {
	require.NoError(t, newClient(t, redis.Options{Addr: server.Addr}).ConfigSet(t.Context(), "maxclients", "1").Err())
	return server.Addr
}

func TestAClientThatCannotWorkIsNoOutage(t *testing.T) {
	failsToDial := func(err error) func(*testing.T) redis.UniversalClient {
		return func(t *testing.T) redis.UniversalClient {
			client, n := newNetwork(t, redis.Options{MaxRetries: -1})
			n.dialErr.Store(new(error(&net.OpError{Op: "dial", Err: err})))
			return client
		}
	}
	for name, c := range map[string]struct {
		says string
		open func(*testing.T) redis.UniversalClient
	}{
		"a closed Client": {"client is closed", func(t *testing.T) redis.UniversalClient {
			client := redis.NewClient(&redis.Options{Addr: redistest.Start(t)})
			require.NoError(t, client.Close())
			return client
		}},
		"a closed ClusterClient": {"client is closed", func(t *testing.T) redis.UniversalClient {
			client := newClusterClient(t, redis.ClusterOptions{Addrs: startCluster(t, 1).Addrs()})
			require.NoError(t, client.Ping(t.Context()).Err())
			require.NoError(t, client.Close())
			return client
		}},
		"a ClusterClient on a standalone server": {"redis is not a cluster", func(t *testing.T) redis.UniversalClient {
			return newClusterClient(t, redis.ClusterOptions{Addrs: []string{startServer(t).Addr}})
		}},
		"a master that the sentinels do not know": {"MasterName", func(t *testing.T) redis.UniversalClient {
			return newFailoverClient(t, redis.FailoverOptions{MasterName: "typo"})
		}},
		"a disabled command": {"unknown command", func(t *testing.T) redis.UniversalClient {
			return newClient(t, redis.Options{Addr: startServer(t, "--rename-command", "EVALSHA", "hidden").Addr})
		}},
		"a script that fails": {"script", func(t *testing.T) redis.UniversalClient {
			server := startServer(t, "--user", "app", "on", ">secret", "~*", "+@all", "-@hash")
			return newClient(t, redis.Options{Addr: server.Addr, Username: "app", Password: "secret"})
		}},
		"a wrong password": {"WRONGPASS", func(t *testing.T) redis.UniversalClient {
			return newClient(t, redis.Options{Addr: startServer(t, "--requirepass", "secret").Addr, Password: "typo"})
		}},
		"a server at maxclients": {"max number of clients", func(t *testing.T) redis.UniversalClient {
			return newClient(t, redis.Options{Addr: atMaxClients(t, startServer(t))})
		}},
		"a Cluster at maxclients": {"max number of clients", func(t *testing.T) redis.UniversalClient {
			return newClusterClient(t, redis.ClusterOptions{Addrs: []string{atMaxClients(t, startCluster(t, 1).Servers[0])}})
		}},
		"no file descriptor left":      {"too many open files", failsToDial(syscall.EMFILE)},
		"a host that has never worked": {"no such host", failsToDial(&net.DNSError{Err: "no such host", IsNotFound: true})},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			call := newWindow(t, c.open(t), patience)
			for range 2 {
				err := call()
				require.ErrorIs(t, err, rediscaps.ErrUnavailable)
				require.ErrorContains(t, err, c.says)
			}
		})
	}
}

func TestLargeRepliesOverASlowNetworkFailNoCall(t *testing.T) {
	// miniredis answers nobody else while it writes a reply.
	client, n := newNetwork(t, redis.Options{Addr: startServer(t).Addr})
	ctx, page := t.Context(), strings.Repeat("x", 900_000)
	ids := strings.Fields("0 1 2 3 4 5 6 7 8 9")
	writer := newCache(t, client, patience)
	for _, id := range ids {
		require.NoError(t, writer.Set(ctx, "big", id, page))
	}
	require.NoError(t, writer.Set(ctx, "small", "id", "value"))
	n.bytesPerSecond.Store(100e6 / 8) // The ten values take 720 ms.
	cache := newCache(t, client, timeout)

	for name, readAll := range map[string]func(*testing.T){
		"one GetMany": func(t *testing.T) {
			values, err := cache.GetMany(ctx, "big", ids...)
			assert.NoError(t, err)
			assert.Equal(t, len(ids), len(values))
		},
		"ten Gets at once": func(t *testing.T) {
			var gets sync.WaitGroup
			for _, id := range ids {
				gets.Go(func() {
					value, err := cache.Get(ctx, "big", id)
					assert.NoError(t, err)
					assert.Equal(t, len(page), len(value))
				})
			}
			gets.Wait()
		},
	} {
		t.Run(name+", alone", readAll)
		t.Run(name+", beside another tenant", func(t *testing.T) {
			reading, done := context.WithCancel(ctx)
			go func() {
				defer done()
				readAll(t)
			}()
			for reading.Err() == nil {
				_, err := cache.Get(ctx, "small", "id")
				assert.NoError(t, err)
				assert.NoError(t, cache.Delete(ctx, "small", "other"))
			}
		})
	}
}

func TestALimiterRefusesAClientThatMovesKeys(t *testing.T) {
	ring := redis.NewRing(&redis.RingOptions{})
	t.Cleanup(func() { _ = ring.Close() })
	for name, client := range map[string]redis.UniversalClient{
		"Ring":         ring,
		"wrapped Ring": struct{ redis.UniversalClient }{ring},
	} {
		_, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: windowOfOne})
		require.ErrorIs(t, err, rediscaps.ErrConfig, name)
		require.ErrorContains(t, err, "moves keys", name)
	}
}
