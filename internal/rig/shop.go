package rig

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
	Lease        = 30 * time.Second
	RefreshEvery = time.Minute
	RecheckAfter = 5 * time.Second
)

var (
	Acme        = rediscaps.For("acme")
	ErrDatabase = errors.New("the database is on fire")
)

func Projects(limit int64) rediscaps.Limit { return CapNamed("projects", limit) }

// Shop is a service under test: a Redis, a table, and any number of processes.
type Shop struct {
	*Server
	Limits []rediscaps.Limit
	Table  *capstest.Table

	mu       sync.Mutex
	plans    map[string]int64 // by tenant
	counting []*Gate
}

func NewShop(t testing.TB, limits ...rediscaps.Limit) *Shop { return ShopOn(NewServer(t), limits...) }

func ShopOn(s *Server, limits ...rediscaps.Limit) *Shop {
	return &Shop{Server: s, Limits: limits, Table: capstest.NewTable(limits...), plans: make(map[string]int64)}
}

// HoldCount stops the next call of Counter, after it has read the table.
func (s *Shop) HoldCount() *Gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := NewGate(s.T)
	s.counting = append(s.counting, g)
	return g
}

func (s *Shop) Count(ctx context.Context, key rediscaps.Key) (int64, error) {
	n, err := s.Table.Counter(ctx, key)
	s.mu.Lock()
	var g *Gate
	if len(s.counting) > 0 {
		g, s.counting = s.counting[0], s.counting[1:]
	}
	s.mu.Unlock()
	if g != nil {
		g.Pass()
	}
	return n, err
}

// SetPlan sets the limit that processes started with WithPlans give a tenant.
func (s *Shop) SetPlan(tenant string, limit int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.plans[tenant] = limit
}

func (s *Shop) WithPlans(cfg *rediscaps.CountConfig) {
	cfg.MaxFunc = func(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if plan, ok := s.plans[key.Tenant]; ok {
			return plan, nil
		}
		return limit.Max, nil
	}
}

// Process is one limiter with its own client.
type Process struct {
	*rediscaps.CountLimiter
	*Wire
	Shop   *Shop
	Events *Events
}

func (s *Shop) Start(options ...func(*rediscaps.CountConfig)) *Process {
	s.T.Helper()
	p := &Process{Wire: s.Connect(), Shop: s, Events: new(Events)}
	cfg := rediscaps.CountConfig{Limits: s.Limits, Counter: s.Count, Timeout: Patience, Observer: p.Events.Observe}
	for _, option := range options {
		option(&cfg)
	}
	var err error
	p.CountLimiter, err = rediscaps.NewCountLimiter(p.Client, cfg)
	require.NoError(s.T, err)
	return p
}

// Unobserved selects the shorter replies that a limiter without an observer gets.
func Unobserved(cfg *rediscaps.CountConfig) { cfg.Observer = nil }

// Create inserts req into the table, if the limiter lets it.
func (p *Process) Create(req rediscaps.Request) error {
	return p.Do(context.Background(), req, p.Shop.Table.Create(req))
}

// MustCreate creates req n times.
func (p *Process) MustCreate(req rediscaps.Request, n int) {
	p.Shop.T.Helper()
	for i := range n {
		require.NoError(p.Shop.T, p.Create(req), "create %d of %d", i+1, n)
	}
}

// MustRefuse tries a create and returns its refusal.
func (p *Process) MustRefuse(req rediscaps.Request) *rediscaps.LimitError {
	p.Shop.T.Helper()
	var refusal *rediscaps.LimitError
	require.ErrorAs(p.Shop.T, p.Create(req), &refusal)
	return refusal
}

func (p *Process) MustReserve(req rediscaps.Request) *rediscaps.Reservation {
	p.Shop.T.Helper()
	r, err := p.Reserve(context.Background(), req)
	require.NoError(p.Shop.T, err)
	return r
}

// MustDelete deletes req from the table and releases it.
func (p *Process) MustDelete(req rediscaps.Request) {
	p.Shop.T.Helper()
	p.Shop.Table.Delete(req)
	require.NoError(p.Shop.T, p.Release(context.Background(), req))
}

func (p *Process) MustAvailable(req rediscaps.Request) int64 {
	p.Shop.T.Helper()
	n, err := p.Available(context.Background(), req)
	require.NoError(p.Shop.T, err)
	return n
}

// CounterOf returns req's counter under the named limit.
func (p *Process) CounterOf(req rediscaps.Request, limit string) rediscaps.Counter {
	p.Shop.T.Helper()
	counters, err := p.Counters(context.Background(), req)
	require.NoError(p.Shop.T, err)
	for _, c := range counters {
		if c.Key.Limit == limit {
			return c
		}
	}
	require.FailNow(p.Shop.T, "no such counter", limit)
	return rediscaps.Counter{}
}

// Granted counts the nil errors, and requires the others to be refusals.
func Granted(t testing.TB, errs []error) (n int) {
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

func RequireRedis(cfg *rediscaps.CountConfig) { cfg.RequireRedis = true }

func WithMax(limit int64) func(*rediscaps.CountConfig) {
	return func(cfg *rediscaps.CountConfig) { cfg.Limits = []rediscaps.Limit{Projects(limit)} }
}

func WithCounter(counter rediscaps.CounterFunc) func(*rediscaps.CountConfig) {
	return func(cfg *rediscaps.CountConfig) { cfg.Counter = counter }
}
