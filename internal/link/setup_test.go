package link_test

// These tests tell mistakes in the setup from the outages that they look like.

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

// tlsServer has a port with TLS beside its plain one.
type tlsServer struct {
	*redisproc.Server
	tlsAddr string
	trusted *tls.Config // has no client certificate
}

func startTLSServer(t *testing.T, authClients string) tlsServer {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	secret, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret})...)
	file := filepath.Join(t.TempDir(), "server.pem")
	require.NoError(t, os.WriteFile(file, both, 0o600))

	addr, port, err := child.FreeAddr()
	require.NoError(t, err)
	server, err := redisproc.Start(redisBinary(t), "--tls-port", port, "--tls-auth-clients", authClients,
		"--tls-cert-file", file, "--tls-key-file", file, "--tls-ca-cert-file", file)
	if err != nil && strings.Contains(err.Error(), "Bad directive") {
		t.Skip("needs a server that was built with TLS")
	}
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(both)
	return tlsServer{Server: server, tlsAddr: addr, trusted: &tls.Config{RootCAs: roots, ServerName: "127.0.0.1"}}
}

func newFailoverClient(t *testing.T, options redis.FailoverOptions) *redis.Client {
	deployment, err := redisproc.StartSentinel(redisBinary(t), 1)
	require.NoError(t, err)
	t.Cleanup(deployment.Stop)
	options.MasterName, options.SentinelAddrs = cmp.Or(options.MasterName, redisproc.MasterName), deployment.Addrs()
	client := redis.NewFailoverClient(&options)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestAMistakeWithTLSIsNoOutage(t *testing.T) {
	t.Parallel()
	server := startTLSServer(t, "yes")
	// The server's reset has come by the time of the first write.
	dialAndPause := func(ctx context.Context, network, addr string) (net.Conn, error) {
		defer time.Sleep(30 * time.Millisecond)
		return (&tls.Dialer{Config: server.trusted}).DialContext(ctx, network, addr)
	}
	for name, c := range map[string]struct {
		says   string
		client redis.UniversalClient
	}{
		"only the server has it": {"client has no TLSConfig", newClient(t, redis.Options{Addr: server.tlsAddr})},
		"only the client has it": {"does not use TLS", newClient(t, redis.Options{Addr: server.Addr, TLSConfig: server.trusted})},
		"only the Cluster has it": {
			"client has no TLSConfig", newClusterClient(t, redis.ClusterOptions{Addrs: []string{server.tlsAddr}}),
		},
		"only the ClusterClient has it": {
			"does not use TLS", newClusterClient(t, redis.ClusterOptions{Addrs: []string{server.Addr}, TLSConfig: server.trusted}),
		},
		"no client certificate": {"certificate required", newClient(t, redis.Options{Addr: server.tlsAddr, Dialer: dialAndPause})},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			call := newWindow(t, c.client, shortTimeout)
			for range 2 {
				err := call()
				require.ErrorIs(t, err, rediscaps.ErrUnavailable)
				require.ErrorContains(t, err, c.says)
			}
		})
	}
}

func TestAServerWithTLSThatHangsOrStopsIsAnOutage(t *testing.T) {
	server := startTLSServer(t, "no")
	options := redis.Options{Addr: server.tlsAddr, TLSConfig: server.trusted}
	require.NoError(t, server.Freeze())
	require.ErrorIs(t, say(t.Context(), link.New(newClient(t, options), timeout), "key"), link.ErrDown)
	server.Kill()
	require.ErrorIs(t, say(t.Context(), link.New(newClient(t, options), timeout), "key"), link.ErrDown)
}

func TestMaxClientsOverTLSIsNoOutageWhileTheClientIsAnswered(t *testing.T) {
	server := startTLSServer(t, "no")
	client := newClient(t, redis.Options{Addr: server.tlsAddr, TLSConfig: server.trusted, MaxRetries: -1, DialerRetries: 1})
	require.NoError(t, client.ConfigSet(t.Context(), "maxclients", "1").Err())

	// The client's only connection is in use, so the call has to dial.
	held := client.Conn()
	require.NoError(t, held.Ping(t.Context()).Err())
	result := make(chan error, 1)
	go func() { result <- say(t.Context(), link.New(client, patience), "key") }()
	require.Eventually(t, func() bool {
		rejected, _ := strconv.Atoi(held.InfoMap(t.Context(), "stats").Item("Stats", "rejected_connections"))
		return rejected >= 3 || len(result) > 0
	}, patience, time.Millisecond)
	require.NoError(t, held.Close())
	require.NoError(t, <-result)
}

func TestADialThatFindsNoServerIsAnOutage(t *testing.T) {
	for name, failure := range map[string]*net.OpError{
		"a Service with no backend": {Op: "dial", Net: "tcp", Err: os.NewSyscallError("connect", syscall.EPERM)},
		"a full backlog":            {Op: "dial", Net: "unix", Err: os.NewSyscallError("connect", syscall.EAGAIN)},
	} {
		client, n := newNetwork(t, redis.Options{MaxRetries: -1, DialerRetries: 1})
		n.dialErr.Store(new(error(failure)))
		assert.ErrorIs(t, say(t.Context(), link.New(client, patience), "key"), link.ErrDown, name)
	}
}

func TestARingWhosePingIsRefusedIsNoOutage(t *testing.T) {
	server := startServer(t, "--user", "app", "on", ">secret", "~*", "+@all", "-ping")
	downRing := func(password string) *redis.Ring {
		ring := redis.NewRing(&redis.RingOptions{
			Addrs: map[string]string{"only": server.Addr}, Username: "app", Password: password,
			HeartbeatFrequency: 5 * time.Millisecond, MaxRetries: -1, DialerRetries: 1,
		})
		t.Cleanup(func() { _ = ring.Close() })
		require.Eventually(t, func() bool { return ring.Len() == 0 }, patience, time.Millisecond)
		return ring
	}
	for password, says := range map[string]string{"secret": "NOPERM", "typo": "WRONGPASS"} {
		cache := newCache(t, downRing(password), patience)
		for range 2 {
			_, err := cache.GetOrLoad(t.Context(), "acme", "id", func(context.Context) (string, error) { return "loaded", nil })
			require.ErrorIs(t, err, rediscaps.ErrUnavailable)
			require.ErrorContains(t, err, says)
		}
	}

	server.Kill()
	require.ErrorIs(t, say(t.Context(), link.New(downRing("secret"), patience), "key"), link.ErrDown)
}

func TestOnlyAPolicyWithAMaxmemoryMayEvict(t *testing.T) {
	for fields, policy := range map[string]string{
		"maxmemory:1024\r\nmaxmemory_human:1K\r\nmaxmemory_policy:allkeys-lru": "allkeys-lru",
		"maxmemory:1024\r\nmaxmemory_human:1K\r\nmaxmemory_policy:noeviction":  "",
		"maxmemory:0\r\nmaxmemory_human:0B\r\nmaxmemory_policy:allkeys-lru":    "",
		"used_memory:1024": "",
	} {
		assert.Equal(t, policy, link.EvictionPolicy("# Memory\r\n"+fields+"\r\n"), fields)
	}
}
