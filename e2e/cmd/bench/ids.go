package main

// What requests with an ID cost.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	storedIDsTarget = "ids-stored"
	sampledIDs      = 10_000
)

type limiterCall = func(*rediscaps.CountLimiter, context.Context, rediscaps.Request) error

// withID gives each call a new ID, as long as a UUID.
func withID(call limiterCall) limiterCall {
	return func(limits *rediscaps.CountLimiter, ctx context.Context, req rediscaps.Request) error {
		const prefix = "0000000000000000-id-"
		id := strconv.AppendUint([]byte(prefix), rand.Uint64()|1<<63, 16)
		return call(limits, ctx, req.ID(string(id)))
	}
}

func spendTokens(limits *rediscaps.CountLimiter, ctx context.Context, req rediscaps.Request) error { //nolint:revive // as doNothing
	return limits.Spend(ctx, req.NFor(budgetLimit.Unit, 1500))
}

// printStoredIDs prints the bytes that Redis keeps for an ID, and one tenant's speed before and after it has many.
func printStoredIDs(ctx context.Context, server *redisproc.Server, opts options) error {
	e := &env{addr: server.Addr, pool: opts.pool, tenants: []string{rig.Tenant(0)}}
	defer e.close()
	spend, spendErr := ours{limit: budgetLimit, call: withID(spendTokens)}.open(ctx, e)
	do, doErr := ours{limit: budgetLimit, call: withID(doAndReport)}.open(ctx, e)
	if err := errors.Join(spendErr, doErr); err != nil {
		return err
	}
	store := func(op operation, n int) error {
		return rig.Each(ctx, 8*targetCallers, n, func(ctx context.Context, _ int) error { return op(ctx, 0) })
	}

	sampled := min(sampledIDs, opts.storedIDs)
	markdown.Heading(fmt.Sprintf("Bytes in Redis for an ID of 36 bytes, over %d", sampled), "call", "bytes")
	for _, c := range []struct {
		name string
		op   operation
	}{{nameSpendBudgetID, spend}, {nameDoBudgetID, do}} {
		warmErr := errors.Join(store(c.op, sampled), server.Do("FLUSHALL").Err()) // The connections' buffers are no part of an ID.
		before, beforeErr := infoSum(server, "used_memory")
		storeErr := store(c.op, sampled)
		after, afterErr := infoSum(server, "used_memory")
		if err := errors.Join(warmErr, beforeErr, storeErr, afterErr); err != nil {
			return err
		}
		markdown.Row(c.name, fmt.Sprintf("%.0f", (after-before)/float64(sampled)))
	}

	markdown.Heading(nameDoBudgetID+", "+hotTenant.String(), "IDs at the start", "ops/s", "p99 µs", "Redis µs/op")
	for _, n := range []int{0, opts.storedIDs} {
		if err := errors.Join(server.Do("FLUSHALL").Err(), store(spend, n)); err != nil {
			return err
		}
		r := make(results)
		for range opts.rounds {
			s, err := timed(ctx, server, do, hotTenant, opts.duration)
			if err != nil {
				return err
			}
			r[""] = append(r[""], s)
		}
		markdown.Row(strconv.Itoa(n), fmt.Sprintf("%.0f", r.speed("")),
			fmt.Sprintf("%.0f", r.median("", func(s sample) float64 { return s.p99 })),
			fmt.Sprintf("%.1f", r.median("", func(s sample) float64 { return s.redisCPU })))
	}
	return nil
}
