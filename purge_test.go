package rediscaps_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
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

const acmePrefix = "rc1:{shop:acme}:"

func purgeAcme(t *testing.T, client redis.UniversalClient) {
	t.Helper()
	require.NoError(t, rediscaps.PurgeTenant(t.Context(), client, "shop", "acme"))
}

// addAcmeKeys gives acme enough keys for several pages of a scan.
func addAcmeKeys(t *testing.T, client redis.UniversalClient) {
	t.Helper()
	var pairs []any
	for i := range 5000 {
		pairs = append(pairs, acmePrefix+"e:users:"+strconv.Itoa(i), "x")
	}
	require.NoError(t, client.MSet(t.Context(), pairs...).Err())
}

func TestAPurgeDeletesEveryKindOfKeyThatVersion1Has(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	for key := range formatFixture(t) {
		require.NoError(t, s.Admin.Set(t.Context(), key, "x", 0).Err())
	}
	before := s.Keys()
	others := slices.DeleteFunc(s.Keys(), func(key string) bool { return strings.HasPrefix(key, acmePrefix) })
	require.Greater(t, len(before), len(others)+4)
	require.Contains(t, strings.Join(others, " "), "rc1:{shop:}:c:", "a Global counter")
	for range 2 {
		purgeAcme(t, s.Admin)
		assert.Equal(t, others, s.Keys())
	}
}

func TestAPurgeTouchesNoOtherTenantOrNamespaceWhateverTheirNames(t *testing.T) {
	t.Parallel()
	s, ctx := rig.NewShop(t, rig.Projects(10), rig.AsGlobal(rig.CapNamed("all", 1000))), t.Context()
	p, cache := s.Start(), startCache(s.Server, cacheRefreshes)
	tenants := []string{
		"*", "?", "[a-z]", `\`, `a\`, "a*", "a", "A", "ab", "a:b", "a}", "a}:e:users", "}", "{", ":", " ", "+", "%2A", "a.b", "a-b", "\n", "\x00",
		"\xff", "\xfe", "ü", strings.Repeat("é", rediscaps.MaxIDLength/2),
	}
	for _, namespace := range []rediscaps.Namespace{"sho", "shop:a", "shop*"} {
		store := cacheOf[string](s.Server, func(cfg *rediscaps.HashConfig) { cfg.Namespace = namespace })
		require.NoError(t, store.Set(ctx, "a", "ann", "x"))
	}
	p.MustCreate(rig.Acme, 1)
	var before [][]string // the keys before each tenant came
	for _, tenant := range slices.Backward(tenants) {
		before = append(before, s.Keys())
		p.MustCreate(rediscaps.For(tenant), 1)
		require.NoError(t, cache.Set(ctx, tenant, "ann", "x"))
	}
	for i, tenant := range tenants {
		require.NoError(t, rediscaps.PurgeTenant(ctx, s.Admin, "shop", tenant))
		require.Equal(t, before[len(tenants)-1-i], s.Keys(), "%q", tenant)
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

func TestAPurgeThatFailsOrIsCancelledSaysSoAndCanBeRepeated(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	w := s.Connect()
	w.Client.AddHook(argumentLimit{t})
	addAcmeKeys(t, s.Admin)
	for _, step := range []string{"scan", "unlink"} {
		w.Once(step, func(func() error) error { return rig.ReplyError("NOPERM not for you") })
		err := rediscaps.PurgeTenant(t.Context(), w.Client, "shop", "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorContains(t, err, `the purge of tenant "acme" is incomplete`)
	}

	stuck := w.HoldAfter("unlink")
	ctx, cancel := context.WithCancel(t.Context())
	wait := rig.Background(t, func() error { return rediscaps.PurgeTenant(ctx, w.Client, "shop", "acme") })
	stuck.Await()
	cancel()
	err := wait()
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "incomplete")
	assert.NotEmpty(t, s.Keys())

	purgeAcme(t, w.Client)
	assert.Empty(t, s.Keys())
}

func TestALoadInFlightDoesNotUndoAPurge(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	finishRefresh := p.holdRefresh(cacheLoads("purged"))
	finishLoad, finishPage := p.slowLoad("bob", "purged"), p.holdPage(new(rows).load, "cy", "di")
	purgeAcme(t, p.Server.Admin)
	finishRefresh()
	finishLoad()
	finishPage()
	assert.Empty(t, p.Server.Keys())
}

func TestALoadThatEndsDuringAPurgeLeavesNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	finish, w := startCache(s, cacheRefreshes).slowLoad("ann", "purged"), s.Connect()
	scanned := w.HoldBefore("unlink")
	wait := rig.Background(t, func() error { return rediscaps.PurgeTenant(t.Context(), w.Client, "shop", "acme") })
	scanned.Await()
	finish()
	scanned.Open()
	require.NoError(t, wait())
	assert.Empty(t, s.Keys())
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
	purgeAcme(t, s.Admin)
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
			purgeAcme(t, s.Admin)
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
		client := redistest.AutoPipeliner(t, s.Dial(), "AutoPipeline")
		addAcmeKeys(t, s.Admin)
		purgeAcme(t, client)
		assert.Empty(t, s.Keys())
	})
	t.Run("Ring", func(t *testing.T) {
		a, b := rig.OwnServer(t), rig.OwnServer(t)
		ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addrs[0], "b": b.Addrs[0]}})
		t.Cleanup(func() { _ = ring.Close() })
		addAcmeKeys(t, ring)
		purgeAcme(t, ring)
		assert.Empty(t, slices.Concat(a.Keys(), b.Keys()))
	})
}

func TestAPurgeStartsAgainAfterASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := rig.StartSentinel(t)
	w := &rig.Wire{Client: client, Server: &rig.Server{T: t}, Sent: make(map[string][]any)}
	client.AddHook(w)
	addAcmeKeys(t, client)
	rig.Eventually(t, "the replica has them", func() bool { return d.Replica.Do("DBSIZE").Val() == int64(5000) })

	begun := w.HoldAfter("unlink")
	wait := rig.Background(t, func() error { return rediscaps.PurgeTenant(t.Context(), client, "shop", "acme") })
	begun.Await()
	d.Primary.Kill()
	require.Eventually(t, func() bool { return client.Del(t.Context(), "a write").Err() == nil }, 3*rig.Patience, 50*time.Millisecond)
	begun.Open()
	require.NoError(t, wait())
	assert.Equal(t, int64(0), d.Replica.Do("DBSIZE").Val())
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
	stays, goes := acmePrefix+"g:users", acmePrefix+"g:orgs"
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
	purgeAcme(t, unaware)
	assert.Empty(t, s.Keys())
}
