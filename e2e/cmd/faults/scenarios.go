package main

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// scenario is a deployment and a fault. The fault runs under load, notes in the history what it
// broke and when, and returns once that is mended. What it does not note excuses nothing.
type scenario struct {
	name    string
	deploy  deployer
	fault   func(context.Context, *trial) error
	habits  worker.Habits
	proxied bool // each worker reaches Redis through a proxy of its own
	long    bool // left out by -short
}

var scenarios = []scenario{
	{name: "control", deploy: standalone(), fault: noFault, habits: worker.Habits{Naive: true}},
	{name: "no-fault", deploy: standalone(), fault: noFault},
	{name: "no-fault-cluster", deploy: cluster(), fault: noFault, long: true},
	{name: "sloppy-releases", deploy: standalone(), fault: noFault, habits: worker.Habits{Sloppy: true}},
	{name: "killed-mid-create", deploy: standalone(), fault: killAt(worker.BeforeInsert, worker.AfterInsert), habits: impatient},
	{name: "killed-mid-recount", deploy: standalone(), fault: killAt(worker.InRecount), habits: impatient},
	{name: "lease-outlived", deploy: standalone(), fault: outliveLeases, long: true},
	{name: "worker-frozen", deploy: standalone(), fault: freezeWorker, habits: impatient, long: true},
	{name: "limit-lowered", deploy: standalone(), fault: lowerLimit},
	{name: "limit-introduced", deploy: standalone(), fault: introduceLimit, long: true},

	{name: "replies-dropped", deploy: standalone(), proxied: true, fault: disturb(proxy.Faults{DropReplies: 0.03})},
	{name: "commands-delayed", deploy: standalone(), proxied: true, fault: disturb(proxy.Faults{Jitter: 60 * time.Millisecond}), long: true},
	{name: "commands-repeated", deploy: standalone(), proxied: true, fault: disturb(proxy.Faults{
		Jitter: 5 * time.Millisecond, Repeat: 0.4, RepeatWithin: moment / 2,
	})},
	{name: "commands-timed-out", deploy: standalone(), proxied: true, fault: delayPastTimeout, long: true},
	{name: "one-worker-cut-off", deploy: standalone(), proxied: true, fault: cutOffOneWorker},

	{name: "flushall", deploy: standalone(), fault: flushAll},
	{name: "script-flush", deploy: standalone(), fault: flushScripts},
	{name: "eviction", deploy: standalone(), fault: evict},
	{name: "wrong-type", deploy: standalone(), fault: changeTypes},
	{name: "garbled-fields", deploy: standalone(), fault: garble, habits: impatient},
	{name: "acl-without-info", deploy: restricted, fault: flushWithoutInfo, long: true},
	{name: "out-of-memory", deploy: standalone(), fault: exhaustMemory, long: true},
	{name: "read-only", deploy: standalone(), fault: makeReadOnly, long: true},
	{name: "restart-old-snapshot", deploy: standalone(), fault: restartFromSnapshot},
	{name: "restart-aof", deploy: standalone("--appendonly", "yes", "--appendfsync", "no"), fault: restartFromAOF, long: true},
	{name: "sigstop", deploy: standalone(), fault: freezeRedis},
	{name: "postgres-down", deploy: standalone(), fault: stopPostgres, long: true},
	{name: "both-down", deploy: standalone(), fault: stopBoth},

	{name: "sentinel-failover", deploy: sentinel, fault: failOverLosingWrites},
	{name: "cluster-failover", deploy: cluster(), fault: failOverLosingWrites},
	{name: "cluster-frozen-primary", deploy: cluster(), fault: failOverFromFrozen},
	{name: "cluster-resharding", deploy: cluster(), fault: reshard, long: true},
	{name: "cluster-dead-shard", deploy: cluster("--cluster-require-full-coverage", "no"), fault: killShard, long: true},
}

// impatient shortens the wait for a recount that cannot finish: its worker is gone, or its token is garbled.
var impatient = worker.Habits{CallbackTimeout: 1500 * time.Millisecond}

func noFault(_ context.Context, t *trial) error { return t.hold() }
