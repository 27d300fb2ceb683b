package link_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

func startCluster(t *testing.T, primaries int) *redisproc.Cluster {
	cluster, err := redisproc.StartCluster(redisBinary(t), primaries, 0, "--cluster-node-timeout", "60000")
	require.NoError(t, err)
	t.Cleanup(cluster.Stop)
	return cluster
}

func newClusterClient(t *testing.T, options redis.ClusterOptions) *redis.ClusterClient {
	client := redis.NewClusterClient(&options)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// eachClusterClient runs test with a ClusterClient and with its AutoPipeliner.
func eachClusterClient(t *testing.T, test func(*testing.T, *redisproc.Cluster, redis.UniversalClient)) {
	for _, name := range []string{"ClusterClient", "AutoPipeliner"} {
		t.Run(name, func(t *testing.T) {
			cluster := startCluster(t, 2)
			client := newClusterClient(t, redis.ClusterOptions{Addrs: cluster.Addrs(), ReadTimeout: patience})
			if name == "ClusterClient" {
				test(t, cluster, client)
				return
			}
			test(t, cluster, redistest.AutoPipeliner(t, client))
		})
	}
}

const onFirst, onSecond = "{b}", "{a}" // slots 3300 and 15495

func TestASlowShardDelaysNoOther(t *testing.T) {
	eachClusterClient(t, func(t *testing.T, cluster *redisproc.Cluster, client redis.UniversalClient) {
		l := link.New(client, patience)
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
	})
}

func TestAFrozenShardIsAnOutageOnlyForItsOwnKeys(t *testing.T) {
	eachClusterClient(t, func(t *testing.T, cluster *redisproc.Cluster, client redis.UniversalClient) {
		l := link.New(client, time.Second)
		require.NoError(t, say(t.Context(), l, onFirst))
		require.NoError(t, say(t.Context(), l, onSecond))

		require.NoError(t, cluster.Servers[0].Freeze())
		require.ErrorIs(t, say(t.Context(), l, onFirst), link.ErrDown)
		require.NoError(t, say(t.Context(), l, onSecond))

		require.NoError(t, cluster.Servers[0].Thaw())
		require.Eventually(t, func() bool { return say(t.Context(), l, onFirst) == nil }, patience, time.Millisecond)
	})
}

// moveOneKey begins to move the only slot in use, and stops after the key that matches.
func moveOneKey(t *testing.T, cluster *redisproc.Cluster, pattern string) {
	from, to := cluster.Servers[0], cluster.Servers[1]
	if from.Do("DBSIZE").Val() == int64(0) {
		from, to = to, from
	}
	keys, err := from.Do("KEYS", pattern).StringSlice()
	require.NoError(t, err)
	require.Len(t, keys, 1)
	slot := link.SlotOf(keys[0])
	require.EqualValues(t, from.Do("CLUSTER", "KEYSLOT", keys[0]).Val(), slot)
	require.NoError(t, to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", from.Do("CLUSTER", "MYID").Val()).Err())
	require.NoError(t, from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", to.Do("CLUSTER", "MYID").Val()).Err())
	require.NoError(t, from.Do("MIGRATE", "127.0.0.1", to.Port(), keys[0], 0, patience.Milliseconds()).Err())
}

func TestSeveralLimitsHoldWhileTheirSlotMoves(t *testing.T) {
	cluster, ctx := startCluster(t, 2), t.Context()
	var rows atomic.Int64
	limiter, err := rediscaps.NewCountLimiter(newClusterClient(t, redis.ClusterOptions{Addrs: cluster.Addrs()}), rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "app", Name: "calls", Max: 100, Window: time.Hour},
			{Namespace: "app", Name: "rows", Max: 100},
			{Namespace: "app", Name: "tight", Max: 4, Window: time.Hour},
			{Namespace: "app", Name: "workers", Max: 100, Concurrent: true},
		},
		Counter: func(context.Context, rediscaps.Key) (int64, error) { return rows.Load(), nil },
		Timeout: patience,
	})
	require.NoError(t, err)
	acme := rediscaps.For("acme")
	create := func() error {
		return limiter.Do(ctx, acme, func(context.Context) error {
			rows.Add(1)
			return nil
		})
	}
	require.NoError(t, create())
	moveOneKey(t, cluster, "*rows*")

	var calls sync.WaitGroup
	for range 8 {
		calls.Go(func() {
			if err := create(); err != nil {
				assert.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
			}
		})
	}
	calls.Wait()
	assert.EqualValues(t, 4, rows.Load())
	refusal, refused := errors.AsType[*rediscaps.LimitError](create())
	require.True(t, refused)
	assert.Equal(t, "tight", refusal.Counter.Key.Limit)

	rows.Add(-1)
	require.NoError(t, limiter.Release(ctx, acme))
	counters, err := limiter.Counters(ctx, acme)
	require.NoError(t, err)
	taken := make(map[string]int64)
	for _, c := range counters {
		taken[c.Key.Limit] = c.Used + c.Reserved
	}
	assert.Equal(t, map[string]int64{"calls": 4, "rows": 3, "tight": 4, "workers": 0}, taken, "the refused took nothing")
}

func TestACacheWorksWhileItsSlotMoves(t *testing.T) {
	eachClusterClient(t, func(t *testing.T, cluster *redisproc.Cluster, client redis.UniversalClient) {
		ctx, cache := t.Context(), newCache(t, client, patience)
		for _, id := range []string{"moved", "stays", "deleted"} {
			require.NoError(t, cache.Set(ctx, "acme", id, "old"))
		}

		moveOneKey(t, cluster, "*moved*")

		value, err := cache.Get(ctx, "acme", "moved")
		require.NoError(t, err)
		require.Equal(t, "old", value)
		_, err = cache.Get(ctx, "acme", "never set")
		require.ErrorIs(t, err, rediscaps.ErrMiss)

		require.NoError(t, cache.Delete(ctx, "acme", "moved", "deleted", "never set"))
		values, err := newCache(t, client, patience).GetMany(ctx, "acme", "moved", "stays", "deleted")
		require.NoError(t, err)
		require.Equal(t, map[string]string{"stays": "old"}, values)
	})
}

// shard is a cluster of one primary and one replica, whose client learns of a
// failover only when the test says so.
type shard struct {
	primary, replica *miniredis.Miniredis
	client           *redis.ClusterClient
	swapped          atomic.Bool // in the layout that the client is given
}

func newShard(t *testing.T) *shard {
	s := &shard{primary: miniredis.RunT(t), replica: miniredis.RunT(t)}
	first, second := redis.ClusterNode{Addr: s.primary.Addr()}, redis.ClusterNode{Addr: s.replica.Addr()}
	s.client = newClusterClient(t, redis.ClusterOptions{ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
		nodes := []redis.ClusterNode{first, second}
		if s.swapped.Load() {
			slices.Reverse(nodes)
		}
		return []redis.ClusterSlot{{End: redisproc.Slots - 1, Nodes: nodes}}, nil
	}})
	return s
}

// failOver stops the primary, and waits until l has a detour to the replica.
func (s *shard) failOver(t *testing.T, l *link.Link) {
	require.NoError(t, say(t.Context(), l, "key"))
	s.primary.Close()
	require.Eventually(t, func() bool { return say(t.Context(), l, "key") == nil }, patience, time.Millisecond)
	require.Equal(t, 1, detours(l))
}

func detours(l *link.Link) int {
	_, n := l.Shards()
	return n
}

func TestADetourEndsWithAFailback(t *testing.T) {
	for _, refusal := range []string{"MOVED 12539 PRIMARY", "READONLY You can't write against a read only replica."} {
		t.Run(strings.Fields(refusal)[0], func(t *testing.T) {
			s := newShard(t)
			l := link.New(s.client, patience)
			s.failOver(t, l)

			require.NoError(t, s.primary.Restart())
			// After many refused connections, go-redis takes a moment to dial again.
			require.Eventually(t, func() bool { return errors.Is(s.client.Get(t.Context(), "key").Err(), redis.Nil) }, patience, time.Millisecond)
			s.replica.SetError(strings.Replace(refusal, "PRIMARY", s.primary.Addr(), 1))
			require.NoError(t, say(t.Context(), l, "key"))
			require.Zero(t, detours(l))
		})
	}
}

func TestADetourEndsWhenTheClientLearnsOfTheFailover(t *testing.T) {
	s := newShard(t)
	l := link.New(s.client, patience)
	s.failOver(t, l)

	s.swapped.Store(true)
	require.Eventually(t, func() bool {
		s.client.ReloadState(t.Context())
		return detours(l) == 0
	}, patience, 10*time.Millisecond)
	require.NoError(t, say(t.Context(), l, "key"))
}

func TestTheLaneOfANodeThatIsNoLongerUsedIsFreed(t *testing.T) {
	s := newShard(t)
	l := link.New(s.client, patience)
	l.SetLaneLife(50 * time.Millisecond)
	require.NoError(t, say(t.Context(), l, "key"))

	require.Eventually(t, func() bool {
		lanes, _ := l.Shards()
		return lanes == 0
	}, patience, time.Millisecond)
	require.NoError(t, say(t.Context(), l, "key"))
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
