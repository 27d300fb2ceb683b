package main

// A scenario for each promise of Prefetch.

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

const (
	prefetch = 600 * time.Millisecond

	// prefetchLimit is large, since there are no blocks near a limit.
	prefetchLimit = 64
)

func prefetched(limits ...rediscaps.Limit) history.Setup {
	return history.Setup{Limits: limits, RefreshEvery: time.Hour, Prefetch: prefetch}
}

var (
	prefetchedCap     = prefetched(rediscaps.Limit{Namespace: "faults", Name: projects, Max: prefetchLimit})
	prefetchedWindow  = prefetched(rediscaps.Limit{Namespace: "faults", Name: creates, Max: prefetchLimit, Window: history.Endless})
	prefetchedSliding = prefetched(rediscaps.Limit{Namespace: "faults", Name: system, Max: 100, Window: 3 * time.Second, Sliding: true, Global: true})
	prefetchedRoomy   = prefetched(
		rediscaps.Limit{Namespace: "faults", Name: projects, Max: history.Roomy},
		rediscaps.Limit{Namespace: "faults", Name: creates, Max: history.Roomy, Window: history.Endless},
		rediscaps.Limit{Namespace: "faults", Name: "tokens-used", Max: history.Roomy, Window: history.Endless, Unit: history.Tokens},
	)
	prefetchedSeveral = prefetched(
		rediscaps.Limit{Namespace: "faults", Name: projects, Max: prefetchLimit},
		rediscaps.Limit{Namespace: "faults", Name: perUser, Max: prefetchLimit / 2, Variables: []string{history.UserVariable}},
		rediscaps.Limit{Namespace: "faults", Name: system, Max: 5 * prefetchLimit, Global: true},
		rediscaps.Limit{Namespace: "faults", Name: creates, Max: 40, Window: time.Second, FailOpen: true},
	)
)

var (
	drawing          = worker.Habits{NeverReserves: true}
	drawingImpatient = worker.Habits{NeverReserves: true, CallbackTimeout: impatient.CallbackTimeout}
)

var prefetchScenarios = []scenario{
	// Nobody is over, and after SIGKILL a cap's block comes back while a window's counts as spent.
	{name: "prefetch-races", setup: prefetchedSeveral, deploy: cluster(), fault: withBlocks(noFault), long: true},
	{name: "prefetch-sliding", setup: prefetchedSliding, deploy: standalone(), fault: withBlocks(untilRefused), habits: drawing, long: true},
	{name: "prefetch-replies-dropped", setup: prefetchedCap, deploy: standalone(), proxied: true, fault: withBlocks(disturbSurely(droppedReplies)), long: true},
	{name: "prefetch-commands-repeated", setup: prefetchedSeveral, deploy: standalone(), proxied: true, fault: withBlocks(disturbSurely(repeatedCommands)), long: true},
	{name: "prefetch-frozen-past-its-block", setup: prefetchedCap, deploy: standalone(), fault: withBlocks(freezePastLease), habits: drawingImpatient, long: true},
	{name: "prefetch-killed-cap", setup: prefetchedCap, deploy: standalone(), fault: withBlocks(killBlockHolders), habits: drawingImpatient},
	{name: "prefetch-killed-window", setup: prefetchedWindow, deploy: standalone(), fault: withBlocks(killBlockHolders), habits: drawingImpatient, long: true},

	// A tenant with room is not refused, a mark is reported, and changes hold within Prefetch.
	{name: "prefetch-exact-cap-and-release", setup: prefetchedCap, deploy: standalone(), fault: withBlocks(refill(releaseAll)), habits: drawing, checks: checks(judge.NoEarlyRefusal)},
	{name: "prefetch-exact-window-and-reset", setup: prefetchedWindow, deploy: standalone(), fault: withBlocks(refill(resetAll)), habits: drawing, long: true},
	{name: "prefetch-crossed", setup: prefetchedWindow, deploy: standalone(), fault: withBlocks(noFault), habits: drawing, checks: checks(judge.MarkCrossed), long: true},
	{name: "prefetch-limit-lowered", setup: prefetchedCap, deploy: standalone(), fault: withBlocks(lowerLimit), habits: drawing, long: true},
	{name: "prefetch-counters-and-drain", setup: prefetchedRoomy, deploy: standalone(), fault: withBlocks(readIdleCounters), habits: drawing},

	{name: "prefetch-flushall", setup: prefetchedCap, deploy: standalone(), fault: withBlocks(flushAll), long: true},
	{name: "prefetch-lost-block-is-told", setup: prefetchedCap, deploy: standalone(), fault: overdrawLostBlocks, habits: drawing, checks: checks(judge.OverrunTold), long: true},
	{name: "prefetch-redis-out-of-reach", setup: prefetchedCap, deploy: standalone(), fault: drawInOutage, habits: drawing, long: true},
}

// awaitBlock returns when a worker has just taken one.
func (t *trial) awaitBlock() error {
	began := time.Now()
	return await(func() error {
		if !slices.ContainsFunc(t.soFar().Notices, func(n history.Notice) bool { return n.What == history.TookBlock && n.At.After(began) }) {
			return errors.New("no worker took a block")
		}
		return nil
	})
}

// withBlocks starts the fault while blocks are held. The idle tenants are empty, so they are sure to get some.
func withBlocks(f fault) fault {
	return func(ctx context.Context, t *trial) error {
		return inOrder(func() error { return t.order(worker.Orders{AllTenants: true}) }, t.awaitBlock, func() error { return f(ctx, t) })
	}
}

// killBlockHolders kills the workers that have Prefetch.
func killBlockHolders(ctx context.Context, t *trial) error {
	return errors.Join(killWorker(0)(ctx, t, nil), killWorker(1)(ctx, t, nil), t.hold())
}

// refill waits until the workers remember refusals for the idle tenants, and then empties those from another process.
func refill(empty fault) fault {
	return func(ctx context.Context, t *trial) error {
		orders := worker.Orders{AllTenants: true, NoDeletes: true}
		if err := t.order(orders); err != nil {
			return err
		}
		t.awaitFull(ctx)
		emptying, err := span(func() error { return empty(ctx, t) })
		t.note(func(h *history.History) { h.Emptyings = append(h.Emptyings, emptying) })
		if err != nil {
			return err
		}
		return t.holdWith(2*prefetch, orders)
	}
}

func releaseAll(ctx context.Context, t *trial) error {
	return t.administer(ctx, projects, history.IdleOwners(), func(limits *rediscaps.CountLimiter, owner history.Owner, request rediscaps.Request) error {
		deleted, err := t.db.DeleteSome(ctx, owner.Tenant, math.MaxInt32)
		return errors.Join(err, limits.Release(ctx, request.N(int64(len(deleted)))))
	})
}

func resetAll(ctx context.Context, t *trial) error {
	return t.administer(ctx, creates, history.IdleOwners(), func(limits *rediscaps.CountLimiter, _ history.Owner, request rediscaps.Request) error {
		counters, err := limits.Counters(ctx, request)
		if err != nil {
			return err
		}
		return limits.Reset(ctx, counters[0].Key)
	})
}

// readIdleCounters reads them when their blocks have ended. The busy tenants hold theirs until the workers drain.
func readIdleCounters(ctx context.Context, t *trial) error {
	if err := inOrder(t.hold, pause(prefetch+history.Timeout+moment)); err != nil {
		return err
	}
	for _, limit := range t.history.Limits {
		readings, err := t.read(ctx, limit.Name, history.IdleOwners(), false)
		if err != nil {
			return err
		}
		t.note(func(h *history.History) { h.Readings = append(h.Readings, readings...) })
	}
	return nil
}

// overdrawLostBlocks lowers the limit to 0 as Redis loses the blocks, so that every row drawn from them is over it.
func overdrawLostBlocks(ctx context.Context, t *trial) error {
	drawn := t.some("row from a lost block", func(c *history.Create) bool {
		_, ok := judge.DrawnAfterLoss(t.soFar(), c)
		return ok
	})
	return await(func() error {
		return inOrder(
			t.awaitBlock,
			func() error { return tryPlan(projects, 0, false)(ctx, t, nil) },
			func() error { return t.lose(command(t.server(), "FLUSHALL")) },
			pause(history.Lease),
			t.changePlan(ctx, projects, prefetchLimit),
			drawn,
		)
	})
}

// drawInOutage freezes Redis until a block has served a call in the outage, which is judged as any other.
func drawInOutage(ctx context.Context, t *trial) error {
	drawn := t.some("grant from a block in an outage", func(c *history.Create) bool {
		return c.Outcome == history.Granted && !c.Fallback && slices.ContainsFunc(t.soFar().Outages, func(o history.Outage) bool {
			return o.Failure == history.RedisDown && o.Contains(c.Asked())
		})
	})
	return await(func() error {
		return inOrder(t.awaitBlock, func() error { return freezeRedis(ctx, t, t.hold) }, drawn)
	})
}
