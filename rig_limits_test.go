package rediscaps_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// This file has the helpers for tests with several limits.

func capNamed(name string, limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: name, Max: limit}
}

// hourly is a window so long that the real time of a test does not matter.
func hourly(limit int64) rediscaps.Limit {
	return rediscaps.Limit{Namespace: "shop", Name: "hourly", Max: limit, Window: time.Hour}
}

func splitBy(limit rediscaps.Limit, variables ...string) rediscaps.Limit {
	limit.Variables = variables
	return limit
}

func onlyIf(limit rediscaps.Limit, conditions ...rediscaps.Condition) rediscaps.Limit {
	limit.Conditions = conditions
	return limit
}

func asGlobal(limit rediscaps.Limit) rediscaps.Limit {
	limit.Global = true
	return limit
}

func asShadow(limit rediscaps.Limit) rediscaps.Limit {
	limit.Shadow = true
	return limit
}

func asFailOpen(limit rediscaps.Limit) rediscaps.Limit {
	limit.FailOpen = true
	return limit
}

func shopKey(limit, tenant string) rediscaps.Key {
	return rediscaps.Key{Namespace: "shop", Limit: limit, Tenant: tenant}
}

// byLimit is an amount for each limit, by name.
type byLimit = map[string]int64

// taken returns what is used or reserved of each of req's counters.
func (p *process) taken(req rediscaps.Request) byLimit {
	p.shop.t.Helper()
	counters, err := p.Counters(context.Background(), req)
	require.NoError(p.shop.t, err)
	taken := make(byLimit)
	for _, c := range counters {
		taken[c.Key.Limit] = c.Used + c.Reserved
	}
	return taken
}

// refusedBy tries a create and returns the name of the limit that refuses it.
func (p *process) refusedBy(req rediscaps.Request) string {
	p.shop.t.Helper()
	return p.mustRefuse(req).Counter.Key.Limit
}

func (p *process) mustSetLimits(limits ...rediscaps.Limit) {
	p.shop.t.Helper()
	require.NoError(p.shop.t, p.SetLimits(limits))
}

// eachBudget is eachStore for a budget alone, a Global one, and one among other limits.
func eachBudget(t *testing.T, limit int64, test func(*testing.T, *gateway)) {
	t.Helper()
	daily := tokenBudget(1e6)
	daily.Name, daily.Period = "daily", rediscaps.Day
	for name, limits := range map[string][]rediscaps.Limit{
		"alone":        {tokenBudget(limit)},
		"Global":       {inTokens(hourly(1e6)), asGlobal(tokenBudget(limit))},
		"among others": {inTokens(slidingHour(1e6)), daily, tokenBudget(limit)},
	} {
		t.Run(name, func(t *testing.T) { eachStore(t, limits, test) })
	}
}

func (p *process) mustSpend(tokens int64) {
	p.shop.t.Helper()
	require.NoError(p.shop.t, p.Spend(context.Background(), acmeTokens(tokens)))
}

func (p *process) assertBudget(used, reserved int64) {
	p.shop.t.Helper()
	c := p.budget()
	assert.Equal(p.shop.t, [2]int64{used, reserved}, [2]int64{c.Used, c.Reserved}, "used and reserved")
}

// resetBudget does not read the counter first.
func (p *process) resetBudget() {
	p.shop.t.Helper()
	key := shopKey("budget", "acme")
	for _, limit := range p.Limits() {
		if limit.Name == key.Limit && limit.Global {
			key.Tenant = ""
		}
	}
	require.NoError(p.shop.t, p.Reset(context.Background(), key))
}

func (p *process) overruns() []rediscaps.Event {
	return p.events.of(rediscaps.OpCommit, rediscaps.OutcomeOverrun)
}

func leaseOf(d time.Duration) func(*rediscaps.CountConfig) {
	return func(cfg *rediscaps.CountConfig) { cfg.Lease = d }
}
