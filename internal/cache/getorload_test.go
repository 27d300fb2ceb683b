package cache_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestGetOrLoadDoesNotHideAWrongPassword(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	p.Once("mget", func(func() error) error { return rig.ReplyError("WRONGPASS invalid username-password pair") })
	err := p.ask(t.Context(), "ann", cacheLoads("Ann")).wait()
	assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
	assert.ErrorContains(t, err, "WRONGPASS")
}

// lapsing is a context whose deadline passes when the test cancels it.
type lapsing struct {
	context.Context //nolint:containedctx // it is one
}

func (c lapsing) Err() error {
	if c.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestADeadlineThatEndsAWaitOfGetOrLoadIsUnavailable(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	live, lapse := context.WithCancel(t.Context())
	ctx := lapsing{live}
	first, _ := p.hold(ctx, "ann", cacheLoads("x"))
	calls := []*cacheCall{first, p.join(ctx, cacheLoads("x")), startCache(s).join(ctx, cacheLoads("x"))}
	lapse()
	for _, call := range append(calls, p.ask(ctx, "ann", cacheLoads("x"))) {
		err := call.wait()
		assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	}
}

func TestAPageLoadsWhatIsMissingInThreeRoundTripsAndThenHitsInOne(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		p, db := startCache(rig.NewServer(t), setting), new(rows)
		p.through("bob", "cached")
		want := map[string]string{"ann": "ANN", "bob": "cached", "c:y}": "C:Y}"}
		for _, trips := range [][][]string{{{"mget"}, {"lease"}, {"fill"}}, {{"mget"}}} {
			assert.Equal(t, trips, p.During(func() { assert.Equal(t, want, p.page(db.load, "ann", "bob", "c:y}", "ann", "bob")) }))
		}
		assert.Equal(t, [][]string{{"ann", "c:y}"}}, db.queries)
		assert.Empty(t, p.During(func() { assert.Equal(t, map[string]string{}, p.page(db.load)) }), "no ids")
	})
}

func TestAnIDThatThePageLoaderLeavesOutIsNotFound(t *testing.T) {
	t.Parallel()
	for ttl, queries := range map[time.Duration][][]string{0: {{"ann", "nobody"}, {"nobody"}}, time.Minute: {{"ann", "nobody"}}} {
		p, db := startCache(rig.NewServer(t), cacheNotFoundFor(ttl)), new(rows)
		for range 2 {
			assert.Equal(t, rowsOf("ann"), p.page(db.load, "ann", "nobody"))
		}
		assert.Equal(t, queries, db.queries)
	}
}

func TestAPageLoaderMayReorderItsIDsAndReturnOthers(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	assert.Equal(t, rowsOf("ann", "bob"), p.page(func(_ context.Context, ids []string) (map[string]string, error) {
		slices.Reverse(ids)
		return rowsOf("ann", "bob", "cy"), nil
	}, "ann", "bob"))
	assert.Equal(t, "ANN", p.cached("ann"))
	assert.Empty(t, p.cached("cy"), "it had no lease")
}

func TestAPageLoadThatFailsCachesNothingAndLeavesNoLease(t *testing.T) {
	t.Parallel()
	for want, load := range map[string]pageLoader{
		rig.ErrDatabase.Error():       func(context.Context, []string) (map[string]string, error) { return rowsOf("ann"), rig.ErrDatabase },
		rediscaps.ErrNotFound.Error(): func(context.Context, []string) (map[string]string, error) { return nil, rediscaps.ErrNotFound },
		"panicked: oops":              func(context.Context, []string) (map[string]string, error) { panic("oops") },
	} {
		s := rig.NewServer(t)
		p := startCache(s, cacheNotFoundFor(time.Hour))
		p.mustSet("cy", "CY")
		values, err := p.GetOrLoadMany(t.Context(), "acme", []string{"ann", "bob", "cy"}, load)
		assert.ErrorContains(t, err, want)
		assert.Nil(t, values)
		assert.Len(t, s.Keys(), 2, "the generation and cy")
	}
}

func TestOneBadValueInAPageDoesNotKeepTheOthersOutOfTheCache(t *testing.T) {
	t.Parallel()
	ctx, large := t.Context(), strings.Repeat("x", 20)
	store := cacheOf[any](rig.NewServer(t), func(cfg *rediscaps.HashConfig) { cfg.MaxValueSize = 10 })
	load := func(context.Context, []string) (map[string]any, error) {
		return map[string]any{"a": "A", "b": "B", "large": large, "nan": math.NaN()}, nil
	}
	values, err := store.GetOrLoadMany(ctx, "acme", []string{"large", "a"}, load)
	require.NoError(t, err)
	assert.Equal(t, map[string]any{"a": "A", "large": large}, values)
	_, err = store.GetOrLoadMany(ctx, "acme", []string{"nan", "b"}, load)
	assert.ErrorIs(t, err, rediscaps.ErrConfig)

	values, err = store.GetMany(ctx, "acme", "a", "b", "large", "nan")
	require.NoError(t, err)
	assert.Equal(t, map[string]any{"a": "A", "b": "B"}, values)
}

func TestAPageLoadsAgainWhatDoesNotDecode(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	require.NoError(t, cacheOf[int](s).Set(t.Context(), "acme", "ann", 7))
	p := startCache(s)
	assert.Equal(t, rowsOf("ann", "bob"), p.page(new(rows).load, "ann", "bob"))
	assert.Equal(t, "ANN", p.cached("ann"))
}

func TestADeleteDuringAPageLoadKeepsThatOneIDOut(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s := rig.NewServer(t)
		p := startCache(s, setting)
		finish := p.holdPage(new(rows).load, "ann", "bob", "cy")
		startCache(s).mustDelete("bob")
		assert.Equal(t, "new", p.through("bob", "new"), "a later caller does not join the load")
		assert.Equal(t, rowsOf("ann", "bob", "cy"), finish())
		assert.Equal(t, []string{"ANN", "new", "CY"}, []string{p.cached("ann"), p.cached("bob"), p.cached("cy")})
	})
}

func TestAPageLoadsItsOwnIDsBeforeItWaitsForOthers(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s, db := rig.NewServer(t), new(rows)
		p, other := startCache(s, setting), startCache(s, setting)
		finishHere, finishThere := p.slowLoad("ann", "ANN"), other.holdPage(new(rows).load, "bob")
		wait := p.askPage(t.Context(), db.load, "ann", "bob", "cy")
		rig.Eventually(t, "cy is loaded", func() bool { return other.cached("cy") == "CY" })
		finishHere()
		finishThere()
		assert.Equal(t, rowsOf("ann", "bob", "cy"), wait())
		assert.Equal(t, [][]string{{"cy"}}, db.queries)
	})
}

func TestAPageTakesOverTheIDsOfAFailedLoadElsewhere(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s, db := rig.NewServer(t), new(rows)
		p, other := startCache(s, setting), startCache(s)
		_, failing := other.hold(t.Context(), "ann", func(context.Context) (string, error) { return "", rig.ErrDatabase })
		wait := p.askPage(t.Context(), db.load, "ann", "bob")
		rig.Eventually(t, "bob is loaded", func() bool { return other.cached("bob") == "BOB" })
		failing.Open()
		assert.Equal(t, rowsOf("ann", "bob"), wait())
		assert.Equal(t, [][]string{{"bob"}, {"ann"}}, db.queries)
	})
}

func TestGetOrLoadSharesAPageLoad(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	finish := p.holdPage(func(context.Context, []string) (map[string]string, error) { return rowsOf("bob"), nil }, "ann", "bob")
	call := p.join(t.Context(), cacheLoads("a second load"))
	finish()
	assert.ErrorIs(t, call.wait(), rediscaps.ErrNotFound)
}

func TestOverlappingPagesInSeveralProcessesLoadEachIDOnce(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s, db, all := rig.NewServer(t), new(rows), numberedIDs(60)
		processes := []*cacheProcess{startCache(s, setting), startCache(s, setting), startCache(s, setting)}
		require.NoError(t, errors.Join(rig.Together(30, func(i int) error {
			ids := slices.Concat(all, all)[2*i : 2*i+20]
			rand.New(rand.NewPCG(1, uint64(i))).Shuffle(len(ids), func(a, b int) { ids[a], ids[b] = ids[b], ids[a] })
			values, err := processes[i%3].GetOrLoadMany(t.Context(), "acme", ids, db.load)
			assert.Equal(t, rowsOf(ids...), values)
			return err
		})...))
		assert.ElementsMatch(t, all, slices.Concat(db.queries...))
	})
}

func TestMissesAreLoadedWhicheverStepRedisFails(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		for _, step := range []string{"mget", "lease", "fill"} {
			failing := func() *cacheProcess {
				p := startCache(rig.NewServer(t), setting)
				p.Once(step, func(func() error) error {
					p.SetDown(true)
					return rig.ErrSwitchedOff
				})
				return p
			}
			p, db := failing(), new(rows)
			assert.Equal(t, "Ann", p.through("ann", "Ann"), step)
			assert.Empty(t, p.events.Of(rediscaps.OpFill, rediscaps.OutcomeOK), step)

			p = failing()
			assert.Equal(t, rowsOf("ann", "bob"), p.page(db.load, "ann", "bob", "nobody", "ann"), step)
			assert.Equal(t, [][]string{{"ann", "bob", "nobody"}}, db.queries, step)
		}
	})
}

func TestAMissIsLoadedWhileItsSlotIsMoving(t *testing.T) {
	t.Parallel()
	if !rig.OnCluster() {
		t.Skip("needs a Cluster")
	}
	cluster, err := redisproc.StartCluster(rig.RedisBinary(), 3, 0, "--cluster-node-timeout", "15000")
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
