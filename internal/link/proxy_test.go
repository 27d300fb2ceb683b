package link_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/proto"
	miniserver "github.com/alicebob/miniredis/v2/server"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

// listen serves each connection to a new loopback address, until the test ends.
func listen(t *testing.T, serve func(net.Conn)) (addr string) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer func() { _ = conn.Close() }()
				defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
				serve(conn)
			}()
		}
	}()
	return listener.Addr().String()
}

// shardingProxy routes a command by the hash tag of its first key. One with no key,
// such as HELLO or INFO, goes to the first shard, so the proxy looks like that server.
func shardingProxy(t *testing.T, addrs ...string) (addr string) {
	return listen(t, func(conn net.Conn) {
		shards := make([]*proto.Client, len(addrs))
		for i, addr := range addrs {
			shard, err := proto.Dial(addr)
			if err != nil {
				return
			}
			defer func() { _ = shard.Close() }()
			shards[i] = shard
		}
		for commands := bufio.NewReader(conn); ; {
			command, err := proto.Read(commands)
			if err != nil {
				return
			}
			words, _ := proto.ReadStrings(command)
			shard := shards[0]
			if key := map[string]int{"eval": 3, "evalsha": 3, "mget": 1, "unlink": 1}[words[0]]; key > 0 {
				tag, _, _ := strings.Cut(words[key], "}")
				shard = shards[int(crc32.ChecksumIEEE([]byte(tag)))%len(shards)]
			}
			reply, err := shard.Do(words...)
			if err != nil {
				return
			}
			_, _ = io.WriteString(conn, reply)
		}
	})
}

func TestLimitsHoldBehindAProxyThatRoutesByTheFirstKey(t *testing.T) {
	const tenants, limit = 20, 5
	client := newClient(t, redis.Options{Addr: shardingProxy(t, redistest.Start(t), redistest.Start(t)), Protocol: 2})
	limiter, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "app", Name: "calls", Max: limit, Window: time.Hour}}, Timeout: patience,
	})
	require.NoError(t, err)

	var granted atomic.Int32
	for range 3 * limit {
		var calls sync.WaitGroup
		for tenant := range tenants {
			calls.Go(func() {
				err := limiter.Do(t.Context(), rediscaps.For(strconv.Itoa(tenant)), func(context.Context) error {
					granted.Add(1)
					return nil
				})
				assert.True(t, err == nil || errors.Is(err, rediscaps.ErrLimitExceeded), err)
			})
		}
		calls.Wait()
	}
	assert.EqualValues(t, tenants*limit, granted.Load())
}

func TestTenantsShareACommandOnlyOnASingleServer(t *testing.T) {
	for name, c := range map[string]struct {
		commands int
		options  func(*testing.T) redis.Options
	}{
		"a plain server": {1, func(t *testing.T) redis.Options { return redis.Options{Addr: redistest.Start(t)} }},
		"a user without INFO": {1, func(t *testing.T) redis.Options {
			server := startServer(t, "--user", "app", "on", ">secret", "~{tenant*", "+@all", "-info")
			return redis.Options{Addr: server.Addr, Username: "app", Password: "secret"}
		}},
		"a server without HELLO": {1, func(t *testing.T) redis.Options {
			return redis.Options{Addr: startServer(t, "--rename-command", "HELLO", "hidden").Addr}
		}},
		"a proxy with two shards": {7, func(t *testing.T) redis.Options {
			return redis.Options{Addr: shardingProxy(t, redistest.Start(t), redistest.Start(t)), Protocol: 2}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			client := newClient(t, c.options(t))
			var commands atomic.Int32
			newTapOn(client).seen = func(_ context.Context, cmd redis.Cmder) {
				if cmd.Name() == "evalsha" {
					commands.Add(1)
				}
			}
			l, keys := link.New(client, patience), tenantKeys(14)
			release := l.Hold()
			var calls sync.WaitGroup
			for _, key := range keys {
				calls.Go(func() { assert.NoError(t, say(t.Context(), l, key)) })
			}
			require.Eventually(t, func() bool { return l.Queued() == len(keys) }, patience, time.Millisecond)
			release()
			calls.Wait()
			assert.EqualValues(t, c.commands, commands.Load())
			assert.Zero(t, client.DBSize(t.Context()).Val(), "the check leaves no key")
		})
	}
}

func TestEnvoysCountOfErrorsIsAnOutageUnlessItHidesARefusal(t *testing.T) {
	for hidden, outage := range map[string]bool{"no upstream host": true, "NOPERM this user may not run 'unlink'": false} {
		t.Run(hidden, func(t *testing.T) {
			server := miniredis.RunT(t)
			server.Server().SetPreHook(func(peer *miniserver.Peer, command string, _ ...string) bool {
				reply := map[string]string{"UNLINK": "finished with 1 error(s)", "EVAL": hidden}[command]
				if reply != "" {
					peer.WriteError(reply)
				}
				return reply != ""
			})
			unlink := &link.Command[echo]{Name: "unlink", Write: echoCommand.Write}
			l := link.New(newClient(t, redis.Options{Addr: server.Addr()}), patience)
			err := link.Do(t.Context(), l, unlink, "key", &echo{key: "key"})
			assert.Equal(t, outage, errors.Is(err, link.ErrDown), err)
			if !outage {
				assert.ErrorContains(t, err, hidden)
			}
			assert.Equal(t, outage, errors.Is(link.ElementError(reply(hidden)), link.ErrDown))
		})
	}
}

// distantProxy delivers what a client sends one round trip late.
func distantProxy(t *testing.T, server string, roundTrip time.Duration) (addr string) {
	return listen(t, func(conn net.Conn) {
		upstream, err := new(net.Dialer).DialContext(t.Context(), "tcp", server)
		if err != nil {
			return
		}
		defer func() { _ = upstream.Close() }()
		go func() { _, _ = io.Copy(conn, upstream) }()
		for data := make([]byte, 1<<20); ; {
			n, err := conn.Read(data)
			if err != nil {
				return
			}
			time.Sleep(roundTrip)
			_, _ = upstream.Write(data[:n])
		}
	})
}

// distantDialer reaches every server through a distantProxy, after a dial of one round trip.
func distantDialer(t *testing.T, roundTrip time.Duration) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		time.Sleep(roundTrip)
		if err := t.Context().Err(); err != nil {
			return nil, err
		}
		return new(net.Dialer).DialContext(ctx, network, distantProxy(t, addr, roundTrip))
	}
}

func TestADistantServerIsNoOutage(t *testing.T) {
	for _, roundTrip := range []time.Duration{125 * time.Millisecond, 200 * time.Millisecond} {
		for name, open := range map[string]func(*testing.T) redis.UniversalClient{
			"Client": func(t *testing.T) redis.UniversalClient {
				return newClient(t, redis.Options{Addr: redistest.Start(t), DB: 1, Dialer: distantDialer(t, roundTrip)})
			},
			"Client with TLS": func(t *testing.T) redis.UniversalClient {
				server := startTLSServer(t, "no")
				return newClient(t, redis.Options{Addr: distantProxy(t, server.tlsAddr, roundTrip), TLSConfig: server.trusted})
			},
			"hidden Client": func(t *testing.T) redis.UniversalClient {
				type hidden = redis.UniversalClient
				return struct{ hidden }{newClient(t, redis.Options{Addr: redistest.Start(t), Dialer: distantDialer(t, roundTrip)})}
			},
			"ClusterClient": func(t *testing.T) redis.UniversalClient {
				return newClusterClient(t, redis.ClusterOptions{Addrs: startCluster(t, 1).Addrs(), Dialer: distantDialer(t, roundTrip)})
			},
			"failover client": func(t *testing.T) redis.UniversalClient {
				return newFailoverClient(t, redis.FailoverOptions{Dialer: distantDialer(t, roundTrip)})
			},
		} {
			t.Run(fmt.Sprint(name, " at ", roundTrip), func(t *testing.T) {
				t.Parallel()
				firstCalls := func() error {
					l := link.New(open(t), timeout)
					return errors.Join(say(t.Context(), l, "key"), say(t.Context(), l, "key"), say(t.Context(), l, "key"))
				}
				// A pause of the machine adds to the distance, so start afresh after one.
				// A link that takes this distance for an outage fails every time.
				err := firstCalls()
				for tries := 1; err != nil && tries < 3; tries++ {
					t.Log(err)
					err = firstCalls()
				}
				require.NoError(t, err)
			})
		}
	}
}

// go-redis counts a command whose connection is closed under it in the application's metrics.
func TestAProbeIsNotCutShortWhileRedisIsWell(t *testing.T) {
	var probes, cutShort atomic.Int32
	dial := distantDialer(t, 160*time.Millisecond)
	client := newClient(t, redis.Options{
		Addr: redistest.Start(t),
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return &watchedConn{Conn: conn, probes: &probes, cutShort: &cutShort}, nil
		},
	})
	l := link.New(client, timeout)
	for range 8 {
		_ = say(t.Context(), l, "key")
	}
	assert.NotZero(t, probes.Load())
	assert.Zero(t, cutShort.Load())
}

// watchedConn counts the probes that it carries, and the reads that its closing ends.
type watchedConn struct {
	net.Conn
	probes, cutShort *atomic.Int32
}

func (c *watchedConn) Write(data []byte) (int, error) {
	if strings.Contains(string(data), ":probe") {
		c.probes.Add(1)
	}
	return c.Conn.Write(data)
}

func (c *watchedConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	if errors.Is(err, net.ErrClosed) {
		c.cutShort.Add(1)
	}
	return n, err
}
