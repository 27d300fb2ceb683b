package rediscaps_test

import (
	"context"
	"time"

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
