package purge_test

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAPurgeDeletesEveryKindOfKeyThatVersion1Has(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	for key := range rig.FormatFixture(t) {
		require.NoError(t, s.Admin.Set(t.Context(), key, "x", 0).Err())
	}
	before := s.Keys()
	others := slices.DeleteFunc(s.Keys(), func(key string) bool { return strings.HasPrefix(key, rig.AcmePrefix) })
	require.Greater(t, len(before), len(others)+4)
	require.Contains(t, strings.Join(others, " "), "rc1:{shop:}:c:", "a Global counter")
	for range 2 {
		rig.PurgeAcme(t, s.Admin)
		assert.Equal(t, others, s.Keys())
	}
}

func TestAPurgeOfBadInputSendsNothing(t *testing.T) {
	t.Parallel()
	w, ctx := rig.NewServer(t).Connect(), t.Context()
	assert.Empty(t, w.During(func() {
		assert.ErrorContains(t, rediscaps.PurgeTenant(ctx, w.Client, "shop", ""), "the tenant is empty", "that would be the Global counters")
		assert.ErrorContains(t, rediscaps.PurgeTenant(ctx, w.Client, "", "acme"), "Namespace is empty")
		assert.ErrorIs(t, rediscaps.PurgeTenant(ctx, nil, "shop", "acme"), rediscaps.ErrConfig)
	}))
}

func TestARecountInFlightDoesNotUndoAPurge(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p, counted := s.Start(), s.HoldCount()
	s.Table.Insert(rig.Acme.N(7))
	wait := rig.Background(t, func() error {
		_, err := p.Available(t.Context(), rig.Acme)
		return err
	})
	counted.Await()
	s.Table.Delete(rig.Acme.N(7))
	rig.PurgeAcme(t, s.Admin)
	counted.Open()
	require.NoError(t, wait())
	assert.EqualValues(t, 10, s.Start().MustAvailable(rig.Acme))
}

func TestAPurgeWhileCreatesRunLetsNoCapBePassedUnreported(t *testing.T) {
	t.Parallel()
	for name, taken := range map[string]bool{"its room is still free": false, "its room is taken": true} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(2), rig.AsGlobal(rig.CapNamed("all", 100)))
			p, other := s.Start(), s.Start()
			p.MustCreate(rig.Acme, 1)
			running := p.MustReserve(rig.Acme)
			rig.PurgeAcme(t, s.Admin)
			if taken {
				other.MustCreate(rig.Acme, 1)
			}
			s.Table.Insert(rig.Acme)

			if err := running.Commit(t.Context()); taken {
				require.ErrorIs(t, err, rediscaps.ErrOverrun)
				assert.Len(t, p.Events.Of(rediscaps.OpCommit, rediscaps.OutcomeOverrun), 1)
			} else {
				require.NoError(t, err)
			}
			other.MustRefuse(rig.Acme)
		})
	}
}

func TestAPurgeFindsTheTenantThroughAnyClient(t *testing.T) {
	t.Parallel()
	t.Run("AutoPipeliner", func(t *testing.T) {
		s := rig.NewServer(t)
		client := redistest.AutoPipeliner(t, s.Dial())
		rig.AddAcmeKeys(t, s.Admin)
		rig.PurgeAcme(t, client)
		assert.Empty(t, s.Keys())
	})
	t.Run("Ring", func(t *testing.T) {
		a, b := rig.OwnServer(t), rig.OwnServer(t)
		ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addrs[0], "b": b.Addrs[0]}})
		t.Cleanup(func() { _ = ring.Close() })
		rig.AddAcmeKeys(t, ring)
		rig.PurgeAcme(t, ring)
		assert.Empty(t, slices.Concat(a.Keys(), b.Keys()))
	})
}

func TestAPurgeStartsAgainAfterAFailover(t *testing.T) {
	t.Parallel()
	primary := rig.OwnServer(t).Proc
	replica, err := redisproc.Start(rig.RedisBinary(), "--replicaof", "127.0.0.1", primary.Port())
	require.NoError(t, err)
	t.Cleanup(replica.Stop)
	var current atomic.Pointer[redisproc.Server]
	current.Store(primary)
	client := redis.NewClient(&redis.Options{Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, current.Load().Addr) // as a failover client does
	}})
	t.Cleanup(func() { _ = client.Close() })
	w := &rig.Wire{Client: client, Server: &rig.Server{T: t}, Sent: make(map[string][]any)}
	client.AddHook(w)
	rig.AddAcmeKeys(t, client)
	rig.Eventually(t, "the replica has them", func() bool { return replica.Do("DBSIZE").Val() == int64(5000) })

	require.NoError(t, rediscaps.PurgeTenant(t.Context(), client, "shop", "nobody")) // It loads the script.
	begun := w.HoldAfter("scan")
	wait := rig.Background(t, func() error { return rediscaps.PurgeTenant(t.Context(), client, "shop", "acme") })
	begun.Await()
	require.NoError(t, replica.Do("REPLICAOF", "NO", "ONE").Err())
	current.Store(replica)
	primary.Kill()
	begun.Open()
	require.NoError(t, wait())
	assert.Equal(t, int64(0), replica.Do("DBSIZE").Val())
}

func TestAPurgeFailsWhileItsSlotIsMovingAndThenFollowsIt(t *testing.T) {
	t.Parallel()
	if !rig.OnCluster() {
		t.Skip("needs a Cluster")
	}
	cluster, err := redisproc.StartCluster(rig.RedisBinary(), 3, 0, "--cluster-node-timeout", "15000")
	require.NoError(t, err)
	t.Cleanup(cluster.Stop)
	s, ctx := &rig.Server{T: t, Addrs: cluster.Addrs()}, t.Context()
	s.Admin = s.Dial()
	stays, goes := rig.AcmePrefix+"g:users", rig.AcmePrefix+"g:orgs"
	require.NoError(t, s.Admin.MSet(ctx, stays, "x", goes, "x").Err())
	i := slices.IndexFunc(cluster.Servers, func(node *redisproc.Server) bool { return node.Do("DBSIZE").Val() == int64(2) })
	from, to := cluster.Servers[i], cluster.Servers[(i+1)%3]
	slot, fromID, toID := from.Do("CLUSTER", "KEYSLOT", stays).Val(), from.Do("CLUSTER", "MYID").Val(), to.Do("CLUSTER", "MYID").Val()
	migrate := func(key string) { require.NoError(t, from.Do("MIGRATE", "127.0.0.1", to.Port(), key, 0, 20_000).Err()) }
	unaware := s.Dial()
	require.NoError(t, unaware.Get(ctx, stays).Err())

	require.NoError(t, to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", fromID).Err())
	require.NoError(t, from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", toID).Err())
	migrate(goes)
	soon, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	assert.ErrorContains(t, rediscaps.PurgeTenant(soon, s.Admin, "shop", "acme"), "incomplete")

	migrate(stays)
	for _, node := range []*redisproc.Server{to, from} {
		require.NoError(t, node.Do("CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	}
	rig.PurgeAcme(t, unaware)
	assert.Empty(t, s.Keys())
}

func TestALimitersPurgeErasesOneTenantsCountersAndIDs(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{
		{Namespace: "shop", Name: "calls", Max: 10, Window: time.Hour, Variables: []string{"user"}},
		{Namespace: "shop", Name: "monthly", Max: 10, Period: rediscaps.Month},
		{Namespace: "shop", Name: "all", Max: 100, Window: time.Hour, Global: true},
	}
	rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
		p, ctx := g.Start(), t.Context()
		purged, other := rediscaps.For("a:b").With("user", "ann"), rediscaps.For("a:bc").With("user", "ann")
		require.NoError(t, p.Spend(ctx, purged.ID("job").N(9)))
		require.NoError(t, p.Spend(ctx, other.ID("job").N(9)))
		require.ErrorIs(t, p.PurgeTenant(ctx, ""), rediscaps.ErrInvalid)
		require.NoError(t, p.PurgeTenant(ctx, "a:b"))

		require.NoError(t, p.Spend(ctx, purged.ID("job").N(10)))
		require.ErrorIs(t, p.Spend(ctx, other.ID("job")), rediscaps.ErrDuplicate)
		assert.EqualValues(t, 1, p.MustAvailable(other))
		assert.EqualValues(t, 28, p.CounterOf(other, "all").Used)
	})
}

func TestALimitersPurgeLeavesTheCacheAndEndsItsBlocks(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rediscaps.Limit{Namespace: "shop", Name: "calls", Max: 100_000, Window: time.Hour})
	p, req := s.Start(func(cfg *rediscaps.CountConfig) { cfg.Lease, cfg.Prefetch = time.Hour, time.Minute }), rediscaps.For("acme")
	require.NoError(t, s.Admin.Set(t.Context(), rig.AcmePrefix+"e:users:1", "x", 0).Err())
	for range 200 {
		require.NoError(t, p.Spend(t.Context(), req))
	}
	require.NoError(t, p.PurgeTenant(t.Context(), "acme"))
	require.NoError(t, p.Drain(t.Context()))
	assert.Equal(t, []string{rig.AcmePrefix + "e:users:1"}, s.Keys())
}
