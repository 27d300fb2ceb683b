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

// printStoredIDs prints the bytes that Redis keeps for an ID, and one tenant's speed with none and with many.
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

	if err := errors.Join(server.Do("FLUSHALL").Err(), store(spend, opts.storedIDs)); err != nil {
		return err
	}
	return compareWithEmptyServer(ctx, server, do, opts)
}

// compareWithEmptyServer times do in turns with the same on a new server, since a machine's speed drifts.
func compareWithEmptyServer(ctx context.Context, full *redisproc.Server, do operation, opts options) error {
	empty, err := redisproc.Start(rig.RedisBinary())
	if err != nil {
		return err
	}
	defer empty.Stop()
	e := &env{addr: empty.Addr, pool: opts.pool, tenants: []string{rig.Tenant(0)}}
	defer e.close()
	doOnEmpty, err := ours{limit: budgetLimit, call: withID(doAndReport)}.open(ctx, e)
	if err != nil {
		return err
	}
	turns := []struct {
		ids    string
		server *redisproc.Server
		do     operation
	}{{"0", empty, doOnEmpty}, {strconv.Itoa(opts.storedIDs), full, do}}
	r := make(results)
	for range opts.rounds {
		for _, turn := range turns {
			s, err := timed(ctx, turn.server, turn.do, hotTenant, opts.duration)
			if err != nil {
				return err
			}
			r[turn.ids] = append(r[turn.ids], s)
		}
	}
	markdown.Heading(nameDoBudgetID+", "+hotTenant.String(), "IDs at the start", "ops/s", "p99 µs", "Redis µs/op")
	for _, turn := range turns {
		markdown.Row(turn.ids, fmt.Sprintf("%.0f", r.speed(turn.ids)),
			fmt.Sprintf("%.0f", r.median(turn.ids, func(s sample) float64 { return s.p99 })),
			fmt.Sprintf("%.1f", r.median(turn.ids, func(s sample) float64 { return s.redisCPU })))
	}
	return nil
}
