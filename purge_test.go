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
	s := newServer(t)
	for key := range formatFixture(t) {
		require.NoError(t, s.admin.Set(t.Context(), key, "x", 0).Err())
	}
	before := s.keys()
	others := slices.DeleteFunc(s.keys(), func(key string) bool { return strings.HasPrefix(key, acmePrefix) })
	require.Greater(t, len(before), len(others)+4)
	require.Contains(t, strings.Join(others, " "), "rc1:{shop:}:c:", "a Global counter")
	for range 2 {
		purgeAcme(t, s.admin)
		assert.Equal(t, others, s.keys())
	}
}

func TestAPurgeTouchesNoOtherTenantOrNamespaceWhateverTheirNames(t *testing.T) {
	t.Parallel()
	s, ctx := newShop(t, projects(10), asGlobal(capNamed("all", 1000))), t.Context()
	p, cache := s.start(), startCache(s.server, cacheRefreshes)
	tenants := []string{
		"*", "?", "[a-z]", `\`, `a\`, "a*", "a", "A", "ab", "a:b", "a}", "a}:e:users", "}", "{", ":", " ", "+", "%2A", "a.b", "a-b", "\n", "\x00",
		"\xff", "\xfe", "ü", strings.Repeat("é", rediscaps.MaxIDLength/2),
	}
	for _, namespace := range []rediscaps.Namespace{"sho", "shop:a", "shop*"} {
		store := cacheOf[string](s.server, func(cfg *rediscaps.HashConfig) { cfg.Namespace = namespace })
		require.NoError(t, store.Set(ctx, "a", "ann", "x"))
	}
	p.mustCreate(acme, 1)
	var before [][]string // the keys before each tenant came
	for _, tenant := range slices.Backward(tenants) {
		before = append(before, s.keys())
		p.mustCreate(rediscaps.For(tenant), 1)
		require.NoError(t, cache.Set(ctx, tenant, "ann", "x"))
	}
	for i, tenant := range tenants {
		require.NoError(t, rediscaps.PurgeTenant(ctx, s.admin, "shop", tenant))
		require.Equal(t, before[len(tenants)-1-i], s.keys(), "%q", tenant)
	}
}

func TestAPurgeOfBadInputSendsNothing(t *testing.T) {
	t.Parallel()
	w, ctx := newServer(t).connect(), t.Context()
	assert.Empty(t, w.during(func() {
		assert.ErrorContains(t, rediscaps.PurgeTenant(ctx, w.client, "shop", ""), "the tenant is empty", "that would be the Global counters")
		assert.ErrorContains(t, rediscaps.PurgeTenant(ctx, w.client, "", "acme"), "Namespace is empty")
		assert.ErrorIs(t, rediscaps.PurgeTenant(ctx, nil, "shop", "acme"), rediscaps.ErrConfig)
	}))
}

func TestAPurgeThatFailsOrIsCancelledSaysSoAndCanBeRepeated(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	w := s.connect()
	w.client.AddHook(argumentLimit{t})
	addAcmeKeys(t, s.admin)
	for _, step := range []string{"scan", "unlink"} {
		w.once(step, func(func() error) error { return replyError("NOPERM not for you") })
		err := rediscaps.PurgeTenant(t.Context(), w.client, "shop", "acme")
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorContains(t, err, `the purge of tenant "acme" is incomplete`)
	}

	stuck := w.holdAfter("unlink")
	ctx, cancel := context.WithCancel(t.Context())
	wait := background(t, func() error { return rediscaps.PurgeTenant(ctx, w.client, "shop", "acme") })
	stuck.await()
	cancel()
	err := wait()
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "incomplete")
	assert.NotEmpty(t, s.keys())

	purgeAcme(t, w.client)
	assert.Empty(t, s.keys())
}

func TestALoadInFlightDoesNotUndoAPurge(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	finishRefresh := p.holdRefresh(cacheLoads("purged"))
	finishLoad, finishPage := p.slowLoad("bob", "purged"), p.holdPage(new(rows).load, "cy", "di")
	purgeAcme(t, p.server.admin)
	finishRefresh()
	finishLoad()
	finishPage()
	assert.Empty(t, p.server.keys())
}

func TestALoadThatEndsDuringAPurgeLeavesNothing(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	finish, w := startCache(s, cacheRefreshes).slowLoad("ann", "purged"), s.connect()
	scanned := w.holdBefore("unlink")
	wait := background(t, func() error { return rediscaps.PurgeTenant(t.Context(), w.client, "shop", "acme") })
	scanned.await()
	finish()
	scanned.open()
	require.NoError(t, wait())
	assert.Empty(t, s.keys())
}

func TestARecountInFlightDoesNotUndoAPurge(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p, counted := s.start(), s.holdCount()
	s.table.Insert(acme.N(7))
	wait := background(t, func() error {
		_, err := p.Available(t.Context(), acme)
		return err
	})
	counted.await()
	s.table.Delete(acme.N(7))
	purgeAcme(t, s.admin)
	counted.open()
	require.NoError(t, wait())
	assert.EqualValues(t, 10, s.start().available(acme))
}

func TestAPurgeWhileCreatesRunLetsNoCapBePassedUnreported(t *testing.T) {
	t.Parallel()
	for name, taken := range map[string]bool{"its room is still free": false, "its room is taken": true} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(2), asGlobal(capNamed("all", 100)))
			p, other := s.start(), s.start()
			p.mustCreate(acme, 1)
			running := p.mustReserve(acme)
			purgeAcme(t, s.admin)
			if taken {
				other.mustCreate(acme, 1)
			}
			s.table.Insert(acme)

			if err := running.Commit(t.Context()); taken {
				require.ErrorIs(t, err, rediscaps.ErrOverrun)
				assert.Len(t, p.events.of(rediscaps.OpCommit, rediscaps.OutcomeOverrun), 1)
			} else {
				require.NoError(t, err)
			}
			other.mustRefuse(acme)
		})
	}
}

func TestAPurgeFindsTheTenantThroughAnyClient(t *testing.T) {
	t.Parallel()
	t.Run("AutoPipeliner", func(t *testing.T) {
		s := newServer(t)
		client := redistest.AutoPipeliner(t, s.dial(), "AutoPipeline")
		addAcmeKeys(t, s.admin)
		purgeAcme(t, client)
		assert.Empty(t, s.keys())
	})
	t.Run("Ring", func(t *testing.T) {
		a, b := ownServer(t), ownServer(t)
		ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.addrs[0], "b": b.addrs[0]}})
		t.Cleanup(func() { _ = ring.Close() })
		addAcmeKeys(t, ring)
		purgeAcme(t, ring)
		assert.Empty(t, slices.Concat(a.keys(), b.keys()))
	})
}

func TestAPurgeStartsAgainAfterASentinelFailover(t *testing.T) {
	t.Parallel()
	d, client := startSentinel(t)
	w := &wire{client: client, server: &server{t: t}, sent: make(map[string][]any)}
	client.AddHook(w)
	addAcmeKeys(t, client)
	eventually(t, "the replica has them", func() bool { return d.Replica.Do("DBSIZE").Val() == int64(5000) })

	begun := w.holdAfter("unlink")
	wait := background(t, func() error { return rediscaps.PurgeTenant(t.Context(), client, "shop", "acme") })
	begun.await()
	d.Primary.Kill()
	require.Eventually(t, func() bool { return client.Del(t.Context(), "a write").Err() == nil }, 3*patience, 50*time.Millisecond)
	begun.open()
	require.NoError(t, wait())
	assert.Equal(t, int64(0), d.Replica.Do("DBSIZE").Val())
}

func TestAPurgeFailsWhileItsSlotIsMovingAndThenFollowsIt(t *testing.T) {
	t.Parallel()
	if !onCluster() {
		t.Skip("needs a Cluster")
	}
	cluster, err := redisproc.StartCluster(redisBinary(), 3, 0, "--cluster-node-timeout", "15000")
	require.NoError(t, err)
	t.Cleanup(cluster.Stop)
	s, ctx := &server{t: t, addrs: cluster.Addrs()}, t.Context()
	s.admin = s.dial()
	stays, goes := acmePrefix+"g:users", acmePrefix+"g:orgs"
	require.NoError(t, s.admin.MSet(ctx, stays, "x", goes, "x").Err())
	i := slices.IndexFunc(cluster.Servers, func(node *redisproc.Server) bool { return node.Do("DBSIZE").Val() == int64(2) })
	from, to := cluster.Servers[i], cluster.Servers[(i+1)%3]
	slot, fromID, toID := from.Do("CLUSTER", "KEYSLOT", stays).Val(), from.Do("CLUSTER", "MYID").Val(), to.Do("CLUSTER", "MYID").Val()
	migrate := func(key string) { require.NoError(t, from.Do("MIGRATE", "127.0.0.1", to.Port(), key, 0, 20_000).Err()) }
	unaware := s.dial()
	require.NoError(t, unaware.Get(ctx, stays).Err())

	require.NoError(t, to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", fromID).Err())
	require.NoError(t, from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", toID).Err())
	migrate(goes)
	soon, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	assert.ErrorContains(t, rediscaps.PurgeTenant(soon, s.admin, "shop", "acme"), "incomplete")

	migrate(stays)
	for _, node := range []*redisproc.Server{to, from} {
		require.NoError(t, node.Do("CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	}
	purgeAcme(t, unaware)
	assert.Empty(t, s.keys())
}
