package prefetch_test

import (
	"context"
	"errors"
	"os"
	"reflect"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/internal/prefetch"
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/internal/store"
)

// None of these times passes by itself during a test. Tests move the clocks by
// whole ticks, and so stay minutes away from every boundary.
const (
	tick    = 10 * time.Minute
	life    = 55 * time.Minute // Prefetch
	timeout = 10 * time.Minute
	lease   = 6*time.Hour + 5*time.Minute
	span    = 17*time.Hour + 35*time.Minute // Window
	bucket  = span / 30
	never   = 1000 * time.Hour

	patience = time.Minute // for what must happen
)

// With this limit, takeBlock creates warmUp and then holds a block of blockSize.
const (
	limit     = 1000
	warmUp    = 20
	blockSize = 60
)

var (
	projects = rediscaps.Limit{Namespace: "shop", Name: "projects", Max: limit}
	calls    = rediscaps.Limit{Namespace: "shop", Name: "calls", Max: limit, Window: span}
	sliding  = rediscaps.Limit{Namespace: "shop", Name: "sliding", Max: limit, Window: span, Sliding: true}

	allKinds = []rediscaps.Limit{projects, calls, sliding}
	windows  = allKinds[1:]

	acme      = rediscaps.For("acme")
	errFailed = errors.New("the create has failed")

	realServers redistest.Pool
)

func TestMain(m *testing.M) {
	logging.Disable() // Outages are part of the tests.
	defer realServers.Stop()
	m.Run()
}

func onRealServer() bool { return os.Getenv(redisproc.EnvBinary) != "" }

// world is a Redis, a table, and the processes that share them.
type world struct {
	t      *testing.T
	ctx    context.Context //nolint:containedctx // it ends a test that hangs
	limits []rediscaps.Limit
	table  *capstest.Table

	addrs     []string
	mini      *miniredis.Miniredis // nil on a real server
	admin     redis.UniversalClient
	processes []*process
}

func newWorld(t *testing.T, limits ...rediscaps.Limit) *world {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	watchdog := time.AfterFunc(patience, cancel)
	t.Cleanup(func() { watchdog.Stop() })
	w := &world{t: t, ctx: ctx, limits: limits, table: capstest.NewTable(limits...)}
	if onRealServer() {
		w.addrs = realServers.Lend(t)
	} else {
		w.mini = miniredis.RunT(t)
		w.addrs = []string{w.mini.Addr()}
	}
	w.admin = w.dial()
	return w
}

// forEach runs test in a world with each one of the limits.
func forEach(t *testing.T, limits []rediscaps.Limit, test func(*testing.T, *world)) {
	t.Helper()
	t.Parallel()
	for _, l := range limits {
		t.Run(l.Name, func(t *testing.T) { test(t, newWorld(t, l)) })
	}
}

func (w *world) isCap() bool { return w.limits[0].Window == 0 }

func (w *world) dial() redis.UniversalClient {
	client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: w.addrs, ReadTimeout: patience})
	w.t.Cleanup(func() { _ = client.Close() })
	return client
}

func (w *world) eachNode(f func(*redis.Client)) {
	for _, addr := range w.addrs {
		node := redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: patience})
		f(node)
		require.NoError(w.t, node.Close())
	}
}

func (w *world) loseData() {
	w.eachNode(func(node *redis.Client) { require.NoError(w.t, node.FlushAll(w.ctx).Err()) })
}

// advance moves every clock, and lets the processes that are not frozen act on that.
func (w *world) advance(d time.Duration) {
	if first := life + tick/2; d > first { // Blocks go back when they end, not at the end of d.
		w.advance(first)
		d -= first
	}
	if w.mini != nil {
		w.mini.FastForward(d)
	} else {
		w.eachNode(func(node *redis.Client) { redistest.ShortenTTLs(w.t, node, d) })
	}
	for _, p := range w.processes {
		if p.control == nil {
			continue
		}
		if p.control.Skip(d); !p.frozen {
			p.wake()
		}
	}
}

// process is a limiter with its own client.
type process struct {
	*rediscaps.CountLimiter
	client  redis.UniversalClient
	world   *world
	wire    *wire
	store   *spy
	control *prefetch.Control // nil without Prefetch
	frozen  bool              // or dead, if it never wakes

	mu     sync.Mutex
	events []rediscaps.Event
}

type option = func(*rediscaps.CountConfig)

func noPrefetch(cfg *rediscaps.CountConfig) { cfg.Prefetch = 0 }
func unobserved(cfg *rediscaps.CountConfig) { cfg.Observer = nil }

func prefetchOf(d time.Duration) option { return func(cfg *rediscaps.CountConfig) { cfg.Prefetch = d } }

func (w *world) start(options ...option) *process {
	w.t.Helper()
	p := &process{world: w, wire: new(wire)}
	cfg := rediscaps.CountConfig{
		Limits: w.limits, Counter: w.table.Counter, Observer: p.observe, Prefetch: life,
		Lease: lease, Timeout: timeout, CallbackTimeout: patience, RefreshEvery: never, RecheckAfter: never,
	}
	for _, set := range options {
		set(&cfg)
	}
	p.client = w.dial()
	p.client.AddHook(p.wire)
	var err error
	p.CountLimiter, err = rediscaps.NewCountLimiter(p.client, cfg)
	require.NoError(w.t, err)

	core := reflect.ValueOf(p.CountLimiter).Elem().FieldByName("core").Elem()
	protocol := (*quota.Engine)(core.FieldByName("engine").UnsafePointer())
	blocks, ok := protocol.Store.(store.BlockStore)
	require.True(w.t, ok)
	p.store = &spy{BlockStore: blocks}
	protocol.Store = p.store
	if cfg.Prefetch > 0 {
		p.control = (*prefetch.Pool)(reflect.ValueOf(protocol).Elem().FieldByName("blocks").UnsafePointer()).Control()
	}
	w.processes = append(w.processes, p)
	return p
}

func (p *process) observe(_ context.Context, e rediscaps.Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.events = append(p.events, e)
}

func (p *process) eventsWhere(match func(rediscaps.Event) bool) []rediscaps.Event {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.events), func(e rediscaps.Event) bool { return !match(e) })
}

func (p *process) eventsOf(op rediscaps.Op) []rediscaps.Event {
	return p.eventsWhere(func(e rediscaps.Event) bool { return e.Op == op })
}

func (p *process) lastEvent(op rediscaps.Op) rediscaps.Event {
	p.world.t.Helper()
	events := p.eventsOf(op)
	require.NotEmpty(p.world.t, events, "no event of %s", op)
	return events[len(events)-1]
}

// rest waits for the process's background work.
func (p *process) rest() {
	if p.control != nil {
		p.control.AwaitTasks()
	}
}

func (p *process) wake() {
	if p.frozen = false; p.control != nil {
		p.control.FireTimers()
		p.rest()
	}
}

func (p *process) drain() {
	p.world.t.Helper()
	require.NoError(p.world.t, p.Drain(p.world.ctx))
}

// create inserts req into the table if the limiter lets it, and then rests.
func (p *process) create(req rediscaps.Request) error {
	defer p.rest()
	return p.Do(p.world.ctx, req, p.world.table.Create(req))
}

func (p *process) mustCreate(req rediscaps.Request, times int) {
	p.world.t.Helper()
	for i := range times {
		require.NoError(p.world.t, p.create(req), "create %d of %d", i+1, times)
	}
}

func (p *process) mustRefuse(req rediscaps.Request) (refusal *rediscaps.LimitError) {
	p.world.t.Helper()
	require.ErrorAs(p.world.t, p.create(req), &refusal)
	return refusal
}

// mustFill checks that exactly the given room is left, by taking it.
func (p *process) mustFill(req rediscaps.Request, room int64) {
	p.world.t.Helper()
	p.mustRefuse(req.N(room + 1))
	p.mustCreate(req.N(room), 1)
}

// takeBlock makes req's counters busy.
func (p *process) takeBlock(req rediscaps.Request) *process {
	p.world.t.Helper()
	before := p.control.Held()
	p.mustCreate(req.N(warmUp/2), 2)
	require.GreaterOrEqual(p.world.t, p.control.Held(), before+blockSize)
	return p
}

// asks returns how often f makes the process ask the store for a grant.
func (p *process) asks(f func()) int {
	before := p.store.count(reserve)
	f()
	return p.store.count(reserve) - before
}

// mustDraw checks that req is granted from memory.
func (p *process) mustDraw(req rediscaps.Request, times int) {
	p.world.t.Helper()
	require.Zero(p.world.t, p.asks(func() { p.mustCreate(req, times) }), "it asked Redis")
}

// mustAsk checks that req is granted by Redis.
func (p *process) mustAsk(req rediscaps.Request) {
	p.world.t.Helper()
	require.NotZero(p.world.t, p.asks(func() { p.mustCreate(req, 1) }), "it drew from a block")
}

// mustHaveNoBlock checks that req is not served from a block that p has already.
func (p *process) mustHaveNoBlock(req rediscaps.Request) {
	p.world.t.Helper()
	p.store.once(fetch, func(func()) {}) // It gets no new one.
	p.mustAsk(req)
}

// taken returns what is used or reserved under each of req's limits.
func (p *process) taken(req rediscaps.Request) (amounts []int64) {
	p.world.t.Helper()
	counters, err := p.Counters(p.world.ctx, req)
	require.NoError(p.world.t, err)
	for _, c := range counters {
		amounts = append(amounts, c.Used+c.Reserved)
	}
	return amounts
}

// work is a Do that is running.
type work struct {
	process *process
	ctx     context.Context //nolint:containedctx // for Report
	result  chan error
	done    chan error
}

func (p *process) begin(req rediscaps.Request) (*work, error) {
	defer p.rest()
	k := &work{process: p, result: make(chan error, 1), done: make(chan error, 1)}
	began := make(chan struct{})
	go func() {
		k.done <- p.Do(p.world.ctx, req, func(ctx context.Context) error {
			k.ctx = ctx
			close(began)
			select {
			case err := <-k.result:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	}()
	select {
	case <-began:
		return k, nil
	case err := <-k.done:
		return nil, err
	}
}

// mustBeginDraw begins work that is granted from memory.
func (p *process) mustBeginDraw(req rediscaps.Request) (k *work) {
	p.world.t.Helper()
	var err error
	require.Zero(p.world.t, p.asks(func() { k, err = p.begin(req) }), "it asked Redis")
	require.NoError(p.world.t, err)
	return k
}

func (k *work) end(result error) {
	k.result <- result
	require.ErrorIs(k.process.world.t, <-k.done, result)
	k.process.rest()
}

func (k *work) endWithReport(used int64) {
	w := k.process.world
	w.t.Helper()
	require.NoError(w.t, k.process.Report(k.ctx, w.limits[0].Name, used))
	k.end(nil)
}
