package rig

import (
	"context"
	"iter"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func CapNamed(name string, limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: name, Max: limit}
}

// Hourly is a window so long that the real time of a test does not matter.
func Hourly(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "hourly", Max: limit, Window: time.Hour}
}

func SplitBy(limit rediscaps.Limit, variables ...string) rediscaps.Limit {
	limit.Variables = variables
	return limit
}

func OnlyIf(limit rediscaps.Limit, conditions ...rediscaps.Condition) rediscaps.Limit {
	limit.Conditions = conditions
	return limit
}

func AsGlobal(limit rediscaps.Limit) rediscaps.Limit {
	limit.Global = true
	return limit
}

func AsShadow(limit rediscaps.Limit) rediscaps.Limit {
	limit.Shadow = true
	return limit
}

func AsFailOpen(limit rediscaps.Limit) rediscaps.Limit {
	limit.FailOpen = true
	return limit
}

func ShopKey(limit, tenant string) rediscaps.Key {
	return rediscaps.Key{Namespace: "shop", Limit: limit, Tenant: tenant}
}

// ByLimit is an amount for each limit, by name.
type ByLimit = map[string]int64

// Taken returns what is used or reserved of each of req's counters.
func (p *Process) Taken(req rediscaps.Request) ByLimit {
	p.Shop.T.Helper()
	counters, err := p.Counters(context.Background(), req)
	require.NoError(p.Shop.T, err)
	taken := make(ByLimit)
	for _, c := range counters {
		taken[c.Key.Limit] = c.Used + c.Reserved
	}
	return taken
}

// RefusedBy tries a create and returns the name of the limit that refuses it.
func (p *Process) RefusedBy(req rediscaps.Request) string {
	p.Shop.T.Helper()
	return p.MustRefuse(req).Counter.Key.Limit
}

func (p *Process) MustSetLimits(limits ...rediscaps.Limit) {
	p.Shop.T.Helper()
	require.NoError(p.Shop.T, p.SetLimits(limits))
}

// EachBudget is EachStore for a budget alone, a Global one, and one among other limits.
func EachBudget(t *testing.T, limit int64, test func(*testing.T, *Gateway)) {
	t.Helper()
	daily := TokenBudget(1e6)
	daily.Name, daily.Period = "daily", rediscaps.Day
	for name, limits := range map[string][]rediscaps.Limit{
		"alone":        {TokenBudget(limit)},
		"Global":       {InTokens(Hourly(1e6)), AsGlobal(TokenBudget(limit))},
		"among others": {InTokens(SlidingHour(1e6)), daily, TokenBudget(limit)},
	} {
		t.Run(name, func(t *testing.T) { EachStore(t, limits, test) })
	}
}

func (p *Process) MustSpend(tokens int64) {
	p.Shop.T.Helper()
	require.NoError(p.Shop.T, p.Spend(context.Background(), AcmeTokens(tokens)))
}

func (p *Process) AssertBudget(used, reserved int64) {
	p.Shop.T.Helper()
	c := p.Budget()
	assert.Equal(p.Shop.T, [2]int64{used, reserved}, [2]int64{c.Used, c.Reserved}, "used and reserved")
}

// ResetBudget does not read the counter first.
func (p *Process) ResetBudget() {
	p.Shop.T.Helper()
	key := ShopKey("budget", "acme")
	for _, limit := range p.Limits() {
		if limit.Name == key.Limit && limit.Global {
			key.Tenant = ""
		}
	}
	require.NoError(p.Shop.T, p.Reset(context.Background(), key))
}

func (p *Process) Overruns() []rediscaps.Event {
	return p.Events.Of(rediscaps.OpCommit, rediscaps.OutcomeOverrun)
}

func LeaseOf(d time.Duration) func(*rediscaps.CountConfig) {
	return func(cfg *rediscaps.CountConfig) { cfg.Lease = d }
}

// ListedUse returns what a listing says is used or reserved, by key.
func ListedUse(t *testing.T, counters iter.Seq2[rediscaps.Counter, error]) map[rediscaps.Key]int64 {
	t.Helper()
	use := make(map[rediscaps.Key]int64)
	for c, err := range counters {
		require.NoError(t, err)
		use[c.Key] = c.Used + c.Reserved
	}
	return use
}

func FileOf(size int64) rediscaps.Request { return Acme.NFor("bytes", size) }

// tenantPlans is a table of tenants' plans.
type tenantPlans struct {
	sync.Map
	Calls atomic.Int64
}

func (b *tenantPlans) PlanFunc(_ context.Context, tenant string) (string, error) {
	b.Calls.Add(1)
	found, _ := b.Load(tenant)
	plan, _ := found.(string)
	err, _ := found.(error)
	return plan, err
}

func (b *tenantPlans) Use(cfg *rediscaps.CountConfig) { cfg.PlanFunc = b.PlanFunc }

func PlansOf(tenantsAndPlans ...string) *tenantPlans {
	book := new(tenantPlans)
	for pair := range slices.Chunk(tenantsAndPlans, 2) {
		book.Store(pair[0], pair[1])
	}
	return book
}

func ByPlan(limit rediscaps.Limit, plans map[string]int64) rediscaps.Limit {
	limit.Plans = plans
	return limit
}

func ForPro(limit rediscaps.Limit, most int64) rediscaps.Limit {
	return ByPlan(limit, map[string]int64{"pro": most})
}

// PlanBook is a MaxFunc that gives every counter the same limit, and notes who asked.
type PlanBook struct {
	mu     sync.Mutex
	Most   int64
	asked  []rediscaps.Key
	before func(rediscaps.Key) error // or nil
}

func (b *PlanBook) MaxOf(_ context.Context, key rediscaps.Key, _ rediscaps.Limit) (int64, error) {
	b.mu.Lock()
	most, before := b.Most, b.before
	b.asked = append(b.asked, key)
	b.mu.Unlock()
	if before != nil {
		return most, before(key)
	}
	return most, nil
}

// Change sets the limit and the hook, and forgets who asked.
func (b *PlanBook) Change(most int64, before func(rediscaps.Key) error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.Most, b.before, b.asked = most, before, nil
}

func (b *PlanBook) AskedFor() []rediscaps.Key {
	b.mu.Lock()
	defer b.mu.Unlock()
	return append([]rediscaps.Key(nil), b.asked...)
}

// Configure also keeps counts from ageing, so that only a refresh can bring a new plan.
func (b *PlanBook) Configure(cfg *rediscaps.CountConfig) {
	cfg.MaxFunc, cfg.RefreshEvery, cfg.RecheckAfter, cfg.CallbackTimeout = b.MaxOf, time.Hour, time.Hour, Patience
}

func LimitOnEachUser(limit rediscaps.Limit) rediscaps.Limit {
	limit.Namespace, limit.Name, limit.Variables = "shop", "keys", []string{"user"}
	return limit
}

func AcmeUser(i int) rediscaps.Request { return Acme.With("user", strconv.Itoa(i)) }

// EachWindowKind runs a test on an hourly limit from Max, and from a MaxFunc,
// with which the key outlives the window.
func EachWindowKind(t *testing.T, limit int64, test func(t *testing.T, p *Process)) {
	t.Run("from Max", func(t *testing.T) { test(t, NewShop(t, Hourly(limit)).Start(WithCounter(nil))) })
	t.Run("from MaxFunc", func(t *testing.T) {
		s := NewShop(t, Hourly(0))
		s.SetPlan("acme", limit)
		test(t, s.Start(WithCounter(nil), s.WithPlans, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = 15 * time.Minute }))
	})
}

// MinutesLeft rounds up, which hides the real time that passes on a real server.
func MinutesLeft(d time.Duration) int { return int((d + time.Minute - 1) / time.Minute) }
