package rig

import (
	"context"
	"iter"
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
