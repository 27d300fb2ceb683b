package rediscaps_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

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
	cfg.Observer = p.events.Observe
	var err error
	p.HashStore, err = rediscaps.NewHashStore[string](p.Client, cfg)
	require.NoError(s.T, err)
	return p
}

// through calls GetOrLoad, with a loader that would return inDatabase.
func (p *cacheProcess) through(id, inDatabase string) {
	p.t.Helper()
	p.ask(p.t.Context(), id, cacheLoads(inDatabase)).value()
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

// With cacheConfig's TTL of an hour, a failed refresh is tried again after 5 minutes.
const cacheRefreshAfter = 40 * time.Minute

func cacheRefreshes(cfg *rediscaps.HashConfig) { cfg.RefreshAfter = cacheRefreshAfter }

// dueCache returns a process whose entry for "ann" is "old", and due for a refresh.
func dueCache(t *testing.T, options ...func(*rediscaps.HashConfig)) *cacheProcess {
	p := startCache(rig.NewServer(t), append(options, cacheRefreshes)...)
	p.through("ann", "old")
	p.Server.Advance(cacheRefreshAfter)
	return p
}

// holdRefresh reads "ann" until that starts a refresh, and returns once it is
// loading. finish returns once Redis has its result.
func (p *cacheProcess) holdRefresh(load cacheLoader) (finish func()) {
	p.t.Helper()
	loading := rig.NewGate(p.t)
	rig.Eventually(p.t, "a refresh begins", func() bool {
		_, _ = p.GetOrLoad(p.t.Context(), "acme", "ann", func(ctx context.Context) (string, error) {
			loading.Pass()
			return load(ctx)
		})
		select {
		case <-loading.Reached:
			return true
		case <-time.After(time.Second): // The last refresh had not quite ended.
			return false
		}
	})
	return func() {
		p.t.Helper()
		finished := make(chan struct{})
		var trap func(send func() error) error
		trap = func(send func() error) error {
			err := send()
			if err != nil { // NOSCRIPT
				p.Once("refresh_finish", trap)
			} else {
				close(finished)
			}
			return err
		}
		p.Once("refresh_finish", trap)
		loading.Open()
		rig.Receive(p.t, finished)
	}
}

// argumentLimit fails the test for a command that ElastiCache Serverless refuses.
type argumentLimit struct{ t *testing.T }

func (argumentLimit) DialHook(next redis.DialHook) redis.DialHook { return next }

func (l argumentLimit) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		assert.Less(l.t, len(cmd.Args()), 3999, cmd.Name())
		return next(ctx, cmd)
	}
}

func (l argumentLimit) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		for _, cmd := range cmds {
			assert.Less(l.t, len(cmd.Args()), 3999, cmd.Name())
		}
		return next(ctx, cmds)
	}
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
