package main

// The scenarios of sliding windows, concurrent limits and budgets.

import (
	"context"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

var (
	sliding = history.Setup{RefreshEvery: time.Hour, Waits: true, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: creates, Max: 4, Window: 500 * time.Millisecond, Sliding: true, FailOpen: true},
		{Namespace: "faults", Name: system, Max: 16, Window: 500 * time.Millisecond, Sliding: true, FailOpen: true, Global: true},
	}}
	concurrent = history.Setup{RefreshEvery: time.Hour, Waits: true, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: running, Max: 2, Concurrent: true, FailOpen: true},
	}}
	// roomyConcurrent refuses nobody, so a slot that is held at the end is a grant that counted twice.
	roomyConcurrent = history.Setup{RefreshEvery: time.Hour, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: running, Max: history.Roomy, Concurrent: true},
	}}
	reseededBudget = history.Setup{RefreshEvery: time.Hour, SpentFunc: true, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: budget, Max: 400, Period: rediscaps.Day, Unit: history.Tokens, FailOpen: true},
	}}
	// smallBudget is used up soon after each rise of its plan.
	smallBudget = history.Setup{RefreshEvery: time.Hour, SpentFunc: true, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: budget, Max: 40, Period: rediscaps.Day, Unit: history.Tokens, FailOpen: true},
	}}
	// tablelessBudget has only Redis and the workers' memory to keep its usage.
	tablelessBudget = history.Setup{RefreshEvery: time.Hour, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: budget, Max: history.Roomy, Period: rediscaps.Day, Unit: history.Tokens, FailOpen: true},
	}}
	// reports has no SpentFunc, so no recount mends a report that was lost or counted twice.
	reports = history.Setup{RefreshEvery: time.Hour, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: budget, Max: history.Roomy, Period: rediscaps.Day, Unit: history.Tokens},
		{Namespace: "faults", Name: "fixed", Max: history.Roomy, Window: history.Endless, Unit: history.Tokens},
		{Namespace: "faults", Name: "sliding", Max: history.Roomy, Window: history.Endless, Sliding: true, Unit: history.Tokens},
	}}
	// everyKind has a budget that only a new plan makes scarce, so that the caps can be filled.
	everyKind = history.Setup{SpentFunc: true, Waits: true, Limits: []rediscaps.Limit{
		{Namespace: "faults", Name: projects, Max: initialLimit},
		{Namespace: "faults", Name: creates, Max: 12, Window: 500 * time.Millisecond, Sliding: true, FailOpen: true},
		{Namespace: "faults", Name: running, Max: 4, Concurrent: true, FailOpen: true},
		{Namespace: "faults", Name: budget, Max: history.Roomy, Period: rediscaps.Day, Unit: history.Tokens, FailOpen: true},
	}}
)

var kindScenarios = []scenario{
	{name: "sliding-hammered", setup: sliding, deploy: standalone(), fault: untilRefused},
	{name: "sliding-commands-repeated", setup: sliding, deploy: standalone(), proxied: true, fault: inTurn(disturbSurely(repeatedCommands), untilRefused), long: true},
	{name: "sliding-sigstop", setup: sliding, deploy: standalone(), fault: inTurn(alone(freezeRedis), untilRefused), long: true},

	{name: "concurrent-holder-killed", setup: concurrent, deploy: standalone(), fault: inTurn(killAt(worker.BeforeInsert), outwaitLease, untilRefused), habits: impatient},
	{name: "concurrent-replies-dropped", setup: concurrent, deploy: standalone(), proxied: true, fault: inTurn(disturbSurely(droppedReplies), untilRefused), long: true},
	{name: "concurrent-commands-repeated", setup: roomyConcurrent, deploy: standalone(), proxied: true, fault: disturbSurely(repeatedCommands), long: true},
	{name: "concurrent-slots-flushed", setup: concurrent, deploy: standalone(), fault: flushSlots, long: true},
	{name: "concurrent-holder-cut-off", setup: concurrent, deploy: standalone(), proxied: true, fault: cutOffHolder, long: true},

	{name: "budget-used-up", setup: reseededBudget, deploy: standalone(), fault: noFault, checks: checks(judge.MarkCrossed), long: true},
	{name: "budget-faults-in-sequence", setup: smallBudget, deploy: standalone(), fault: faultsAtTheLimit, habits: onlyReserving},
	{name: "budget-flushall", setup: reseededBudget, deploy: standalone(), fault: flushAll},
	{name: "budget-killed-before-report", setup: reseededBudget, deploy: standalone(), fault: killBeforeReport, habits: impatient, long: true},
	{name: "budget-sigstop", setup: reseededBudget, deploy: standalone(), fault: alone(freezeRedis), long: true},
	{name: "budget-new-period", setup: reseededBudget, deploy: standalone(), fault: endPeriod, long: true},
	{name: "budget-cluster-failover", setup: reseededBudget, deploy: cluster(), fault: failOverLosingWrites, long: true},
	{name: "reports-killed-mid-stream", setup: tablelessBudget, deploy: standalone(), fault: killMidStream, habits: onlyReserving, long: true},
	{name: "reports-long-outage", setup: tablelessBudget, deploy: standalone(), fault: freezeRedisPastLease, habits: onlyReserving, long: true},
	{name: "reports-replies-dropped", setup: reports, deploy: standalone(), proxied: true, fault: disturbSurely(proxy.Faults{DropReplies: 1.0 / 7})},
	{name: "reports-commands-repeated", setup: reports, deploy: standalone(), proxied: true, fault: disturbSurely(repeatedCommands), long: true},
}

// onlyReserving leaves the judge no charge to guess at when a worker is killed.
var onlyReserving = worker.Habits{NeverSpends: true, CallbackTimeout: impatient.CallbackTimeout}

func checks(all ...func(*history.History) error) []func(*history.History) error { return all }

// untilRefused has all tenants create, and makes sure that a limit is reached.
func untilRefused(_ context.Context, t *trial) error {
	began := time.Now()
	return t.holdUntil(worker.Orders{}, t.some("refusal", func(c *history.Create) bool { return c.Outcome == history.Refused && c.From.After(began) }))
}

func outwaitLease(context.Context, *trial) error {
	time.Sleep(history.Lease + history.Timeout)
	return nil
}

// flushSlots goes on until a holder has found its slot taken, and Do has cancelled its work.
func flushSlots(_ context.Context, t *trial) error {
	cancelled := t.some("work that was cancelled with ErrLeaseLost", func(c *history.Create) bool { return c.LeaseLost })
	return t.holdUntil(worker.Orders{Slow: true}, func() error {
		return errors.Join(inOrder(pause(moment), func() error { return t.lose(command(t.server(), "FLUSHALL")) }), cancelled())
	})
}

// cutOffHolder goes on until Do has cancelled work whose lease it could not renew.
func cutOffHolder(ctx context.Context, t *trial) error {
	holding := func() error {
		t.recording.Lock()
		defer t.recording.Unlock()
		for _, c := range t.unfinished {
			if age := time.Since(c.To); c.Worker == 1 && c.Tenant.Strict() && c.Method == history.Do && age > moment/3 && age < moment {
				return nil
			}
		}
		return errors.New("the first worker has no slow create")
	}
	cancelled := t.some("work that was cancelled with ErrLeaseLost", func(c *history.Create) bool { return c.LeaseLost && c.Worker == 1 })
	return await(func() error {
		return inOrder(
			func() error { return t.order(worker.Orders{Slow: true}) },
			func() error { return await(holding) },
			func() error { return cutOff(1)(ctx, t, pause(worker.SlowCreate)) },
			cancelled,
		)
	})
}

// killBeforeReport kills a worker whose usage is in the table, while the budgets still have room.
func killBeforeReport(ctx context.Context, t *trial) error {
	if err := t.order(worker.Orders{AllTenants: true}); err != nil {
		return err
	}
	return t.replaceWorker(ctx, 0, func(victim *worker.Process) error { return dieAt(victim, worker.BeforeReport) })
}

// killMidStream kills a worker whose report so far is in Redis, and in no row.
func killMidStream(ctx context.Context, t *trial) error {
	return t.replaceWorker(ctx, 0, func(victim *worker.Process) error { return dieAt(victim, worker.MidStream) })
}

func freezeRedisPastLease(ctx context.Context, t *trial) error {
	return freezeRedis(ctx, t, func() error { return t.holdWith(history.Lease+history.Timeout+moment, worker.Orders{}) })
}

// faultsAtTheLimit runs one fault after another, and raises the budget a little for each. So every tenant
// reaches its limit under each fault, which is when usage that Redis has not seen can pass it.
func faultsAtTheLimit(ctx context.Context, t *trial) error {
	most := t.history.Limits[0].Max
	raise := func(withRefresh bool) func() error {
		return func() error {
			most += t.history.Limits[0].Max
			return tryPlan(budget, most, withRefresh)(ctx, t, nil)
		}
	}
	orders := func(o worker.Orders) func() error { return func() error { return t.order(o) } }
	flush := func() error { return t.lose(command(t.server(), "FLUSHALL")) }
	lapsed := t.some("work that outlived its lease", func(c *history.Create) bool {
		return c.Method == history.Reserve && c.Reported && c.Ended.Sub(c.To) > history.Lease
	})
	return inOrder(
		orders(worker.Orders{AllTenants: true, Slow: true}),
		func() error {
			return await(func() error { return inOrder(raise(true), pause(worker.SlowCreate+moment), lapsed) })
		},
		orders(worker.Orders{AllTenants: true}),
		raise(false), flush, pause(moment/3), flush, pause(moment/3), flush, pause(moment),
		raise(true), func() error { return killWorker(0)(ctx, t, nil) },
		func() error {
			return restartFromSnapshot(ctx, t, func() error { return inOrder(raise(true), pause(moment/2)) })
		},
		func() error {
			return freezeRedis(ctx, t, func() error { return inOrder(raise(false), pause(history.Lease+history.Timeout)) })
		},
	)
}

// endPeriod has the day end in the middle of the load. It flushes Redis, since a changed anchor does not
// shorten the period that a counter is in.
func endPeriod(ctx context.Context, t *trial) error {
	if err := await(t.some("report in the first period", func(c *history.Create) bool { return c.Reported })); err != nil {
		return err
	}
	end := time.Now().Add(t.length / 2).Truncate(time.Millisecond)
	t.note(func(h *history.History) { h.NewPeriod = end })
	return inOrder(
		func() error { return t.db.SetAnchor(ctx, end) },
		func() error { return t.lose(command(t.server(), "FLUSHALL")) },
		t.hold,
	)
}
