package main

import (
	"context"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// fault runs under load, notes in the history what it broke and when, and returns once that is mended.
// What it does not note excuses nothing.
type fault func(context.Context, *trial) error

// heldFault is a fault that lasts for as long as hold runs, so that a schedule can use it too.
type heldFault func(ctx context.Context, t *trial, hold func() error) error

// alone holds the fault for the trial's length, while all tenants create.
func alone(f heldFault) fault {
	return func(ctx context.Context, t *trial) error { return f(ctx, t, t.hold) }
}

// scenario is a deployment and a fault.
type scenario struct {
	name        string
	deploy      deployer
	fault       fault
	setup       history.Setup // oneCap if it is not set
	habits      worker.Habits
	checks      []func(*history.History) error // beyond those of every scenario
	proxied     bool                           // each worker reaches Redis through a proxy of its own
	overlapping bool                           // the fault is a schedule of several
	long        bool                           // left out by -short
	hint        string                         // printed with a failure
}

// The names of the limits.
const (
	projects = "projects"
	perUser  = "per-user"
	system   = "system"
	creates  = "creates"
	running  = "running"
	budget   = "budget"
)

// oneCap has a RefreshEvery so long that age mends nothing.
var oneCap = history.Setup{Limits: severalLimits[:1], RefreshEvery: time.Hour}

// severalLimits are sized so that each of them refuses some creates. Only the limiter without
// RequireRedis keeps FailOpen.
var severalLimits = []rediscaps.Limit{
	{Namespace: "faults", Name: projects, Max: initialLimit},
	{Namespace: "faults", Name: perUser, Max: 4, Variables: []string{history.UserVariable}},
	{Namespace: "faults", Name: system, Max: 48, Global: true},
	{Namespace: "faults", Name: creates, Max: 12, Window: 500 * time.Millisecond, FailOpen: true},
}

var scenarios = slices.Concat(capScenarios, kindScenarios, prefetchScenarios)

var capScenarios = []scenario{
	{name: "control", deploy: standalone(), fault: noFault, habits: worker.Habits{Naive: true}},
	{name: "no-fault", deploy: standalone(), fault: noFault},
	{name: "no-fault-cluster", deploy: cluster(), fault: noFault, long: true},
	{name: "sloppy-releases", deploy: standalone(), fault: noFault, habits: worker.Habits{Sloppy: true}},
	{name: "killed-mid-create", deploy: standalone(), fault: killAt(worker.BeforeInsert, worker.AfterInsert), habits: impatient},
	{name: "killed-mid-recount", deploy: standalone(), fault: killAt(worker.InRecount), habits: impatient},
	{name: "late-inserts", deploy: standalone(), fault: untilLateInserts, habits: worker.Habits{GivesUp: true}, long: true},
	{name: "lease-outlived", deploy: standalone(), fault: outliveLeases, long: true},
	{name: "worker-frozen", deploy: standalone(), fault: freezePastLease, habits: impatient, long: true},
	{name: "limit-lowered", deploy: standalone(), fault: lowerLimit},
	{name: "limit-introduced", deploy: standalone(), fault: introduceLimit, long: true},

	{name: "replies-dropped", deploy: standalone(), proxied: true, fault: disturbSurely(droppedReplies)},
	{name: "commands-delayed", deploy: standalone(), proxied: true, fault: disturbSurely(delayedCommands), long: true},
	{name: "commands-repeated", deploy: standalone(), proxied: true, fault: disturbSurely(repeatedCommands)},
	{name: "commands-timed-out", deploy: standalone(), proxied: true, fault: timeOutSurely, long: true},
	{name: "one-worker-cut-off", deploy: standalone(), proxied: true, fault: alone(cutOff(1))},

	{name: "flushall", deploy: standalone(), fault: flushAll},
	{name: "script-flush", deploy: standalone(), fault: flushScripts},
	{name: "eviction", deploy: standalone(), fault: evict},
	{name: "wrong-type", deploy: standalone(), fault: changeTypes},
	{name: "garbled-fields", deploy: standalone(), fault: garble, habits: impatient},
	{name: "acl-without-info", deploy: restricted, fault: flushWithoutInfo, long: true},
	{name: "out-of-memory", deploy: standalone(), fault: alone(exhaustMemory), long: true},
	{name: "read-only", deploy: standalone(), fault: alone(makeReadOnly), long: true},
	{name: "restart-old-snapshot", deploy: standalone(), fault: alone(restartFromSnapshot)},
	{name: "restart-aof", deploy: standalone("--appendonly", "yes", "--appendfsync", "no"), fault: restartFromAOF, long: true},
	{name: "sigstop", deploy: standalone(), fault: alone(freezeRedis)},
	{name: "postgres-down", deploy: standalone(), fault: alone(stopPostgres), long: true},
	{name: "both-down", deploy: standalone(), fault: stopBoth},

	{name: "sentinel-failover", deploy: sentinel, fault: failOverLosingWrites},
	{name: "cluster-failover", deploy: cluster(), fault: failOverLosingWrites},
	{name: "cluster-frozen-primary", deploy: cluster(), fault: failOverFromFrozen},
	{name: "cluster-resharding", deploy: cluster(), fault: reshard, long: true},
	{name: "cluster-dead-shard", deploy: cluster("--cluster-require-full-coverage", "no"), fault: killShard, long: true},

	// The idle tenants fill up in an outage that outlasts RefreshEvery, and Counter fails as Redis returns.
	schedule{
		{redisFrozen, 0, 5500 * time.Millisecond},
		{allTenantsCreate, 700 * time.Millisecond, 1500 * time.Millisecond},
		{counterFails, 5 * time.Second, 4 * time.Second},
		{allTenantsCreate, 7500 * time.Millisecond, 1500 * time.Millisecond},
	}.scenario("outage-then-counter-fails", history.Setup{Limits: severalLimits, RefreshEvery: shortRefresh}, impatient),
	schedule{
		{newPlan(projects, 1000, true), 0, 0},
		{newPlan(perUser, 1000, true), 0, 0},
		{newPlan(system, 1000, true), 0, 0},
		{counterFails, time.Second, 5 * time.Second},
		{newPlan(projects, 1, false), 1200 * time.Millisecond, 0},
	}.scenario("lowered-while-counter-fails", history.Setup{Limits: severalLimits, RefreshEvery: shortRefresh}, impatient),
	schedule{{repeated, 0, 3 * time.Second}}.scenario("repeated-on-several-limits", history.Setup{Limits: severalLimits, RefreshEvery: time.Hour}, worker.Habits{}),
}

// impatient shortens the wait for a recount that cannot finish: its worker is gone, or its token is garbled.
var impatient = worker.Habits{CallbackTimeout: 1500 * time.Millisecond}

// inTurn runs one fault after another.
func inTurn(faults ...fault) fault {
	return func(ctx context.Context, t *trial) error {
		for _, f := range faults {
			if err := f(ctx, t); err != nil {
				return err
			}
		}
		return nil
	}
}

func noFault(_ context.Context, t *trial) error { return t.hold() }
