package rediscaps_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// The limiters' defaults.
const (
	lease        = 30 * time.Second
	refreshEvery = time.Minute
	recheckAfter = 5 * time.Second
)

var (
	acme        = rediscaps.For("acme")
	errDatabase = errors.New("the database is on fire")
)

func projects(limit int64) rediscaps.Limit { return capNamed("projects", limit) }

// shop is a service under test: a Redis, a table, and any number of processes.
type shop struct {
	*server
	limits []rediscaps.Limit
	table  *capstest.Table

	mu       sync.Mutex
	plans    map[string]int64 // by tenant
	counting []*gate
}

func newShop(t testing.TB, limits ...rediscaps.Limit) *shop { return shopOn(newServer(t), limits...) }

func shopOn(s *server, limits ...rediscaps.Limit) *shop {
	return &shop{server: s, limits: limits, table: capstest.NewTable(limits...), plans: make(map[string]int64)}
}

// holdCount stops the next call of Counter, after it has read the table.
func (s *shop) holdCount() *gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := newGate(s.t)
	s.counting = append(s.counting, g)
	return g
}

func (s *shop) count(ctx context.Context, key rediscaps.Key) (int64, error) {
	n, err := s.table.Counter(ctx, key)
	s.mu.Lock()
	var g *gate
	if len(s.counting) > 0 {
		g, s.counting = s.counting[0], s.counting[1:]
	}
	s.mu.Unlock()
	if g != nil {
		g.pass()
	}
	return n, err
}

// setPlan sets the limit that processes started with withPlans give a tenant.
func (s *shop) setPlan(tenant string, limit int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.plans[tenant] = limit
}

func (s *shop) withPlans(cfg *rediscaps.CountConfig) {
	cfg.MaxFunc = func(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if plan, ok := s.plans[key.Tenant]; ok {
			return plan, nil
		}
		return limit.Max, nil
	}
}

// process is one limiter with its own client.
type process struct {
	*rediscaps.CountLimiter
	*wire
	shop   *shop
	events *events
}

func (s *shop) start(options ...func(*rediscaps.CountConfig)) *process {
	s.t.Helper()
	p := &process{wire: s.connect(), shop: s, events: new(events)}
	cfg := rediscaps.CountConfig{Limits: s.limits, Counter: s.count, Timeout: patience, Observer: p.events.observe}
	for _, option := range options {
		option(&cfg)
	}
	var err error
	p.CountLimiter, err = rediscaps.NewCountLimiter(p.client, cfg)
	require.NoError(s.t, err)
	return p
}

// unobserved selects the shorter replies that a limiter without an observer gets.
func unobserved(cfg *rediscaps.CountConfig) { cfg.Observer = nil }

// create inserts req into the table, if the limiter lets it.
func (p *process) create(req rediscaps.Request) error {
	return p.Do(context.Background(), req, p.shop.table.Create(req))
}

// mustCreate creates req n times.
func (p *process) mustCreate(req rediscaps.Request, n int) {
	p.shop.t.Helper()
	for i := range n {
		require.NoError(p.shop.t, p.create(req), "create %d of %d", i+1, n)
	}
}

// mustRefuse tries a create and returns its refusal.
func (p *process) mustRefuse(req rediscaps.Request) *rediscaps.LimitError {
	p.shop.t.Helper()
	var refusal *rediscaps.LimitError
	require.ErrorAs(p.shop.t, p.create(req), &refusal)
	return refusal
}

func (p *process) mustReserve(req rediscaps.Request) *rediscaps.Reservation {
	p.shop.t.Helper()
	r, err := p.Reserve(context.Background(), req)
	require.NoError(p.shop.t, err)
	return r
}

// mustDelete deletes req from the table and releases it.
func (p *process) mustDelete(req rediscaps.Request) {
	p.shop.t.Helper()
	p.shop.table.Delete(req)
	require.NoError(p.shop.t, p.Release(context.Background(), req))
}

func (p *process) available(req rediscaps.Request) int64 {
	p.shop.t.Helper()
	n, err := p.Available(context.Background(), req)
	require.NoError(p.shop.t, err)
	return n
}

// counter returns req's counter under the named limit.
func (p *process) counter(req rediscaps.Request, limit string) rediscaps.Counter {
	p.shop.t.Helper()
	counters, err := p.Counters(context.Background(), req)
	require.NoError(p.shop.t, err)
	for _, c := range counters {
		if c.Key.Limit == limit {
			return c
		}
	}
	require.FailNow(p.shop.t, "no such counter", limit)
	return rediscaps.Counter{}
}

// granted counts the nil errors, and requires the others to be refusals.
func granted(t testing.TB, errs []error) (n int) {
	t.Helper()
	for _, err := range errs {
		if err == nil {
			n++
		} else {
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		}
	}
	return n
}
