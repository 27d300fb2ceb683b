package rediscaps_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// rows is a table behind a cache. An id that begins with "no" is not in it, and
// any other has itself in capitals as its value.
type rows struct {
	mu      sync.Mutex
	queries [][]string
}

func (r *rows) load(_ context.Context, ids []string) (map[string]string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queries = append(r.queries, slices.Clone(ids))
	return rowsOf(ids...), nil
}

func rowsOf(ids ...string) map[string]string {
	found := make(map[string]string)
	for _, id := range ids {
		if !strings.HasPrefix(id, "no") {
			found[id] = strings.ToUpper(id)
		}
	}
	return found
}

type pageLoader = func(context.Context, []string) (map[string]string, error)

// askPage starts a GetOrLoadMany, and returns a function that waits for its values.
func (p *cacheProcess) askPage(ctx context.Context, load pageLoader, ids ...string) func() map[string]string {
	var values map[string]string
	wait := background(p.t, func() (err error) {
		values, err = p.GetOrLoadMany(ctx, "acme", ids, load)
		return err
	})
	return func() map[string]string {
		p.t.Helper()
		require.NoError(p.t, wait())
		return values
	}
}

func (p *cacheProcess) page(load pageLoader, ids ...string) map[string]string {
	p.t.Helper()
	return p.askPage(p.t.Context(), load, ids...)()
}

// holdPage is askPage that returns once it is loading.
func (p *cacheProcess) holdPage(load pageLoader, ids ...string) (finish func() map[string]string) {
	g := newGate(p.t)
	wait := p.askPage(p.t.Context(), func(ctx context.Context, ids []string) (map[string]string, error) {
		g.pass()
		return load(ctx, ids)
	}, ids...)
	g.await()
	return func() map[string]string {
		g.open()
		return wait()
	}
}

// eachCacheSetting runs a test with each setting that changes how loads are made.
func eachCacheSetting(t *testing.T, test func(t *testing.T, setting func(*rediscaps.HashConfig))) {
	for name, setting := range map[string]func(*rediscaps.HashConfig){
		"plain": func(*rediscaps.HashConfig) {}, "RefreshAfter": cacheRefreshes, "MaxLoads": cacheMaxLoads(2),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, setting)
		})
	}
}

func TestAPageLoadsWhatIsMissingInThreeRoundTripsAndThenHitsInOne(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		p, db := startCache(newServer(t), setting), new(rows)
		p.through("bob", "cached")
		want := map[string]string{"ann": "ANN", "bob": "cached", "c:y}": "C:Y}"}
		for _, trips := range [][][]string{{{"mget"}, {"lease"}, {"fill"}}, {{"mget"}}} {
			assert.Equal(t, trips, p.during(func() { assert.Equal(t, want, p.page(db.load, "ann", "bob", "c:y}", "ann", "bob")) }))
		}
		assert.Equal(t, [][]string{{"ann", "c:y}"}}, db.queries)
		assert.Empty(t, p.during(func() { assert.Equal(t, map[string]string{}, p.page(db.load)) }), "no ids")
	})
}

func TestAnIDThatThePageLoaderLeavesOutIsNotFound(t *testing.T) {
	t.Parallel()
	for ttl, queries := range map[time.Duration][][]string{0: {{"ann", "nobody"}, {"nobody"}}, time.Minute: {{"ann", "nobody"}}} {
		p, db := startCache(newServer(t), cacheNotFoundFor(ttl)), new(rows)
		for range 2 {
			assert.Equal(t, rowsOf("ann"), p.page(db.load, "ann", "nobody"))
		}
		assert.Equal(t, queries, db.queries)
	}
}

func TestAPageLoaderMayReorderItsIDsAndReturnOthers(t *testing.T) {
	t.Parallel()
	p := startCache(newServer(t))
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
		errDatabase.Error():           func(context.Context, []string) (map[string]string, error) { return rowsOf("ann"), errDatabase },
		rediscaps.ErrNotFound.Error(): func(context.Context, []string) (map[string]string, error) { return nil, rediscaps.ErrNotFound },
		"panicked: oops":              func(context.Context, []string) (map[string]string, error) { panic("oops") },
	} {
		s := newServer(t)
		p := startCache(s, cacheNotFoundFor(time.Hour))
		p.mustSet("cy", "CY")
		values, err := p.GetOrLoadMany(t.Context(), "acme", []string{"ann", "bob", "cy"}, load)
		assert.ErrorContains(t, err, want)
		assert.Nil(t, values)
		assert.Len(t, s.keys(), 2, "the generation and cy")
	}
}

func TestOneBadValueInAPageDoesNotKeepTheOthersOutOfTheCache(t *testing.T) {
	t.Parallel()
	ctx, large := t.Context(), strings.Repeat("x", 20)
	store := cacheOf[any](newServer(t), func(cfg *rediscaps.HashConfig) { cfg.MaxValueSize = 10 })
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
	s := newServer(t)
	require.NoError(t, cacheOf[int](s).Set(t.Context(), "acme", "ann", 7))
	p := startCache(s)
	assert.Equal(t, rowsOf("ann", "bob"), p.page(new(rows).load, "ann", "bob"))
	assert.Equal(t, "ANN", p.cached("ann"))
}

func TestADeleteDuringAPageLoadKeepsThatOneIDOut(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s := newServer(t)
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
		s, db := newServer(t), new(rows)
		p, other := startCache(s, setting), startCache(s, setting)
		finishHere, finishThere := p.slowLoad("ann", "ANN"), other.holdPage(new(rows).load, "bob")
		wait := p.askPage(t.Context(), db.load, "ann", "bob", "cy")
		eventually(t, "cy is loaded", func() bool { return other.cached("cy") == "CY" })
		finishHere()
		finishThere()
		assert.Equal(t, rowsOf("ann", "bob", "cy"), wait())
		assert.Equal(t, [][]string{{"cy"}}, db.queries)
	})
}

func TestAPageTakesOverTheIDsOfAFailedLoadElsewhere(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s, db := newServer(t), new(rows)
		p, other := startCache(s, setting), startCache(s)
		_, failing := other.hold(t.Context(), "ann", func(context.Context) (string, error) { return "", errDatabase })
		wait := p.askPage(t.Context(), db.load, "ann", "bob")
		eventually(t, "bob is loaded", func() bool { return other.cached("bob") == "BOB" })
		failing.open()
		assert.Equal(t, rowsOf("ann", "bob"), wait())
		assert.Equal(t, [][]string{{"bob"}, {"ann"}}, db.queries)
	})
}

func TestGetOrLoadSharesAPageLoad(t *testing.T) {
	t.Parallel()
	p := startCache(newServer(t))
	finish := p.holdPage(func(context.Context, []string) (map[string]string, error) { return rowsOf("bob"), nil }, "ann", "bob")
	call := p.join(t.Context(), cacheLoads("a second load"))
	finish()
	assert.ErrorIs(t, call.wait(), rediscaps.ErrNotFound)
}

func TestOverlappingPagesInSeveralProcessesLoadEachIDOnce(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		s, db, all := newServer(t), new(rows), numberedIDs(60)
		processes := []*cacheProcess{startCache(s, setting), startCache(s, setting), startCache(s, setting)}
		require.NoError(t, errors.Join(together(30, func(i int) error {
			ids := slices.Concat(all, all)[2*i : 2*i+20]
			rand.New(rand.NewPCG(1, uint64(i))).Shuffle(len(ids), func(a, b int) { ids[a], ids[b] = ids[b], ids[a] })
			values, err := processes[i%3].GetOrLoadMany(t.Context(), "acme", ids, db.load)
			assert.Equal(t, rowsOf(ids...), values)
			return err
		})...))
		assert.ElementsMatch(t, all, slices.Concat(db.queries...))
	})
}

func TestAPageIsLoadedWhicheverStepRedisFails(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		for _, step := range []string{"mget", "lease", "fill"} {
			p, db := startCache(newServer(t), setting), new(rows)
			p.once(step, func(func() error) error {
				p.setDown(true)
				return errSwitchedOff
			})
			assert.Equal(t, rowsOf("ann", "bob"), p.page(db.load, "ann", "bob", "nobody", "ann"), step)
			assert.Equal(t, [][]string{{"ann", "bob", "nobody"}}, db.queries, step)
		}
	})
}

func TestPagesShareTheirLoadsWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p, db := startCache(newServer(t)), new(rows)
	p.setDown(true)
	first := p.holdPage(db.load, "ann", "bob")
	second := p.holdPage(db.load, "bob", "cy")
	assert.Equal(t, rowsOf("ann", "bob"), first())
	assert.Equal(t, rowsOf("bob", "cy"), second())
	assert.ElementsMatch(t, [][]string{{"ann", "bob"}, {"cy"}}, db.queries)
}

func TestAPageLoaderThatAsksForOneOfItsIDsIsToldAtOnce(t *testing.T) {
	t.Parallel()
	eachCacheSetting(t, func(t *testing.T, setting func(*rediscaps.HashConfig)) {
		p := startCache(newServer(t), setting)
		_, err := p.GetOrLoadMany(t.Context(), "acme", []string{"ann", "bob"}, func(ctx context.Context, _ []string) (map[string]string, error) {
			return p.GetOrLoadMany(ctx, "acme", []string{"cy", "bob"}, new(rows).load)
		})
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, `the loader of id "bob"`)
	})
}

func TestALargePageIsOneLoadAndKeepsUnder3999Arguments(t *testing.T) {
	t.Parallel()
	p, db, ids := startCache(newServer(t), cacheRefreshes), new(rows), numberedIDs(5_100)
	p.client.AddHook(argumentLimit{t})
	for range 2 {
		values, err := p.GetOrLoadMany(t.Context(), "acme", ids, db.load)
		require.NoError(t, err)
		assert.Equal(t, rowsOf(ids...), values)
	}
	assert.Equal(t, [][]string{ids}, db.queries)
	assert.False(t, p.hasSent("refresh_begin"), "each entry got its marker")
}

func TestBadPagesSendNothing(t *testing.T) {
	t.Parallel()
	p, ctx, load := startCache(newServer(t)), t.Context(), new(rows).load
	assert.Empty(t, p.during(func() {
		_, err := p.GetOrLoadMany(ctx, "acme", []string{"ann"}, nil)
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		_, err = p.GetOrLoadMany(ctx, "", []string{"ann"}, load)
		assert.ErrorContains(t, err, "the tenant is empty")
		_, err = p.GetOrLoadMany(ctx, "acme", []string{"ann", ""}, load)
		assert.ErrorContains(t, err, "the id is empty")
		_, err = p.GetOrLoadMany(ctx, "acme", numberedIDs(rediscaps.MaxIDs+1), load)
		assert.ErrorContains(t, err, "the most is 100000")
	}))
}
