package link_test

import (
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

func startCluster(t *testing.T, primaries int) *redisproc.Cluster {
	binary := os.Getenv(redisproc.EnvBinary)
	if binary == "" {
		t.Skip("needs " + redisproc.EnvBinary)
	}
	cluster, err := redisproc.StartCluster(binary, primaries, 0, "--cluster-node-timeout", "60000")
	require.NoError(t, err)
	t.Cleanup(cluster.Stop)
	return cluster
}

func TestASlowShardDelaysNoOther(t *testing.T) {
	cluster := startCluster(t, 2)
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs(), ReadTimeout: patience})
	defer func() { _ = client.Close() }()
	l := link.New(client, patience)
	const onFirst, onSecond = "{b}", "{a}" // slots 3300 and 15495
	require.NoError(t, say(t.Context(), l, onFirst))
	require.NoError(t, say(t.Context(), l, onSecond))

	require.NoError(t, cluster.Servers[0].Freeze())
	const waiters = 500
	slow := make(chan error, waiters)
	for range waiters {
		go func() { slow <- say(t.Context(), l, onFirst) }()
		require.NoError(t, say(t.Context(), l, onSecond))
	}
	require.Empty(t, slow)

	require.NoError(t, cluster.Servers[0].Thaw())
	for range waiters {
		require.NoError(t, <-slow)
	}
}

// Some hosted Redis services look like one server and still refuse to mix slots.
func TestAPlainClientLearnsFromCrossSlot(t *testing.T) {
	client := redis.NewClient(&redis.Options{Addr: startCluster(t, 1).Addrs()[0], ReadTimeout: time.Minute})
	defer func() { _ = client.Close() }()
	p := newTapOn(client)
	for _, err := range crowd(t, link.New(client, patience), p, tenantKeys(300)) {
		require.NoError(t, err)
	}
}
