package rediscaps_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

func TestAMissIsLoadedWhileItsSlotIsMoving(t *testing.T) {
	t.Parallel()
	if !onCluster() {
		t.Skip("needs a Cluster")
	}
	cluster, err := redisproc.StartCluster(redisBinary(), 3, 0, "--cluster-node-timeout", "15000")
	require.NoError(t, err)
	t.Cleanup(cluster.Stop)
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
	t.Cleanup(func() { _ = client.Close() })
	names, err := rediscaps.NewHashStore[string](client, rediscaps.HashConfig{Namespace: "shop", Name: "names", TTL: time.Hour, Timeout: 20 * time.Second})
	require.NoError(t, err)
	read := func(id, inDatabase string) string {
		name, err := names.GetOrLoad(t.Context(), "acme", id, func(context.Context) (string, error) { return inDatabase, nil })
		require.NoError(t, err)
		return name
	}
	require.NoError(t, names.Set(t.Context(), "acme", "cached", "Ann"))

	i := slices.IndexFunc(cluster.Servers, func(node *redisproc.Server) bool { return node.Do("DBSIZE").Val() != int64(0) })
	from, to := cluster.Servers[i], cluster.Servers[(i+1)%3]
	slot := from.Do("CLUSTER", "KEYSLOT", from.Do("RANDOMKEY").Val()).Val()
	require.NoError(t, to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", from.Do("CLUSTER", "MYID").Val()).Err())
	require.NoError(t, from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", to.Do("CLUSTER", "MYID").Val()).Err())

	assert.Equal(t, "Ann", read("cached", "unused"))
	assert.Equal(t, "Bo", read("missing", "Bo"))
	assert.Equal(t, "Cy", read("missing", "Cy"), "with no lease, nothing may be stored")
}
