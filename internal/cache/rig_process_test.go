package cache_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// cacheLease is how long a silent holder keeps its lease under cacheConfig. It
// is longer than patience, so a test that has to wait one out fails.
const cacheLease = time.Minute + time.Second

type cacheLoader = func(context.Context) (string, error)

// cacheProcess is one HashStore with its own client. Its helpers are about the
// tenant "acme".
type cacheProcess struct {
	*rediscaps.HashStore[string]
	*rig.Wire
	t      testing.TB
	events *rig.Events
}

func cacheConfig(options ...func(*rediscaps.HashConfig)) rediscaps.HashConfig {
	cfg := rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: time.Hour, Timeout: time.Minute, CallbackTimeout: time.Minute,
	}
	for _, option := range options {
		option(&cfg)
	}
	return cfg
}

func cacheOf[T any](s *rig.Server, options ...func(*rediscaps.HashConfig)) *rediscaps.HashStore[T] {
	s.T.Helper()
	store, err := rediscaps.NewHashStore[T](s.Dial(), cacheConfig(options...))
	require.NoError(s.T, err)
	return store
}

func startCache(s *rig.Server, options ...func(*rediscaps.HashConfig)) *cacheProcess {
	s.T.Helper()
	p := &cacheProcess{Wire: s.Connect(), t: s.T, events: new(rig.Events)}
	s.T.Cleanup(func() { p.SetDown(false) }) // Pending deletes end once they see that the client is closed.
	cfg := cacheConfig(options...)
	cfg.Observer = func(ctx context.Context, e rediscaps.Event) {
		p.events.Observe(ctx, e)
		if caller, ok := ctx.(*cacheCaller); ok {
			caller.looked.Store(true)
		}
	}
	var err error
	p.HashStore, err = rediscaps.NewHashStore[string](p.Client, cfg)
	require.NoError(s.T, err)
	return p
}

func cacheNotFoundFor(ttl time.Duration) func(*rediscaps.HashConfig) {
	return func(cfg *rediscaps.HashConfig) { cfg.NotFoundTTL = ttl }
}

func (p *cacheProcess) mustSet(id, value string) {
	p.t.Helper()
	require.NoError(p.t, p.Set(p.t.Context(), "acme", id, value))
}

func (p *cacheProcess) mustDelete(id string) {
	p.t.Helper()
	require.NoError(p.t, p.Delete(p.t.Context(), "acme", id))
}

// cached returns an entry's value, or "" after a miss.
func (p *cacheProcess) cached(id string) string {
	p.t.Helper()
	value, err := p.Get(p.t.Context(), "acme", id)
	if err != nil {
		require.Equal(p.t, rediscaps.ErrMiss, err)
	}
	return value
}

// through returns GetOrLoad's value, given a loader that would return inDatabase.
func (p *cacheProcess) through(id, inDatabase string) string {
	p.t.Helper()
	return p.ask(p.t.Context(), id, cacheLoads(inDatabase)).value()
}

func cacheLoads(value string) cacheLoader {
	return func(context.Context) (string, error) { return value, nil }
}

// cacheCall is a GetOrLoad that runs in the background.
type cacheCall struct {
	t      testing.TB
	wait   func() error
	result string
}

func (p *cacheProcess) ask(ctx context.Context, id string, load cacheLoader) *cacheCall {
	call := &cacheCall{t: p.t}
	call.wait = rig.Background(p.t, func() (err error) {
		call.result, err = p.GetOrLoad(ctx, "acme", id, load)
		return err
	})
	return call
}

func (c *cacheCall) value() string {
	c.t.Helper()
	require.NoError(c.t, c.wait())
	return c.result
}

// hold starts a GetOrLoad and returns once it is loading. The load goes on when
// the gate opens.
func (p *cacheProcess) hold(ctx context.Context, id string, load cacheLoader) (*cacheCall, *rig.Gate) {
	p.t.Helper()
	g := rig.NewGate(p.t)
	call := p.ask(ctx, id, func(ctx context.Context) (string, error) {
		g.Pass()
		return load(ctx)
	})
	g.Await()
	return call, g
}

// slowLoad is hold for a load that succeeds. finish returns its caller's value.
func (p *cacheProcess) slowLoad(id, value string) (finish func() string) {
	p.t.Helper()
	call, g := p.hold(p.t.Context(), id, cacheLoads(value))
	return func() string {
		p.t.Helper()
		g.Open()
		return call.value()
	}
}

// join starts a GetOrLoad of "ann" and returns once it has missed and is waiting.
func (p *cacheProcess) join(ctx context.Context, load cacheLoader) *cacheCall {
	p.t.Helper()
	waiting := make(chan struct{})
	call := p.ask(&cacheCaller{Context: ctx, waits: sync.OnceFunc(func() { close(waiting) })}, "ann", load)
	rig.Receive(p.t, waiting)
	return call
}

// cacheCaller is a context that tells when its caller first blocks after a look
// at the cache.
type cacheCaller struct {
	context.Context //nolint:containedctx // it is one
	looked          atomic.Bool
	waits           func()
}

func (c *cacheCaller) Done() <-chan struct{} {
	if c.looked.Load() {
		c.waits()
	}
	return c.Context.Done()
}

// cacheKeys returns the keys of the only generation and the only entry.
func cacheKeys(s *rig.Server) (generation, entry string) {
	s.T.Helper()
	keys := s.Keys()
	require.Len(s.T, keys, 2)
	assert.True(s.T, strings.Contains(keys[0], "}:e:") && strings.Contains(keys[1], "}:g:"), keys)
	return keys[1], keys[0]
}

// cacheWrites are the ways to revoke a load of "ann", and what each leaves cached.
var cacheWrites = map[string]struct {
	do     func(*cacheProcess) error
	leaves string
}{
	"Set":    {func(p *cacheProcess) error { return p.Set(p.t.Context(), "acme", "ann", "new") }, "new"},
	"Delete": {func(p *cacheProcess) error { return p.Delete(p.t.Context(), "acme", "bob", "ann") }, ""},
	"Clear":  {func(p *cacheProcess) error { return p.Clear(p.t.Context(), "acme") }, ""},
}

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
	wait := rig.Background(p.t, func() (err error) {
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
	g := rig.NewGate(p.t)
	wait := p.askPage(p.t.Context(), func(ctx context.Context, ids []string) (map[string]string, error) {
		g.Pass()
		return load(ctx, ids)
	}, ids...)
	g.Await()
	return func() map[string]string {
		g.Open()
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

func numberedIDs(n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = strconv.Itoa(i)
	}
	return ids
}
