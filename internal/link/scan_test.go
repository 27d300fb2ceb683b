package link_test

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/link"
)

// SCAN is never redirected. A node that has lost a tenant's slot just finds none
// of its keys, and RefreshTenant would take that for success.
func TestAScanFailsWhileItsSlotIsMovingAndThenFollowsIt(t *testing.T) {
	cluster := startCluster(t, 2)
	from, to := cluster.Servers[0], cluster.Servers[1]
	l := link.New(newClusterClient(t, redis.ClusterOptions{Addrs: cluster.Addrs(), ReadTimeout: patience}), patience)
	scan := func() (keys []string, _ error) {
		for page, err := range l.Scan(t.Context(), onFirst+"*", onFirst) {
			if err != nil {
				return nil, err
			}
			keys = append(keys, page...)
		}
		return keys, nil
	}
	const key = onFirst + "counter"
	require.NoError(t, from.Do("SET", key, "x").Err())
	keys, err := scan()
	require.NoError(t, err)
	require.Equal(t, []string{key}, keys)

	slot, toID := link.SlotOf(key), to.Do("CLUSTER", "MYID").Val()
	require.NoError(t, to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", from.Do("CLUSTER", "MYID").Val()).Err())
	require.NoError(t, from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", toID).Err())
	require.NoError(t, from.Do("MIGRATE", "127.0.0.1", to.Port(), key, 0, patience.Milliseconds()).Err())
	_, err = scan()
	require.ErrorContains(t, err, "are moving")

	require.NoError(t, to.Do("CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	require.NoError(t, from.Do("CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	keys, err = scan()
	require.NoError(t, err)
	require.Equal(t, []string{key}, keys)
}
