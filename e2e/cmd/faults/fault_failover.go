package main

// Faults of Sentinel and Cluster deployments.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// replicationLag is how long a write may take to reach a replica that is in sync.
const replicationLag = 100 * time.Millisecond

// failOverLosingWrites cuts the replica off, lets the primary go on alone, and then kills it.
func failOverLosingWrites(_ context.Context, t *trial) error {
	victim, _, err := t.busiest()
	if err != nil {
		return err
	}
	counter, err := victim.counters()
	if err != nil {
		return err
	}
	lost := "lost" + counter[0] // with the hash tag of a slot that the victim serves
	return inOrder(
		t.rollBack(
			pause(replicationLag), freeze(victim.replica), command(victim.primary, "CLIENT", "KILL", "TYPE", "replica"),
			command(victim.primary, "SET", lost, 1),
			// Any longer, and the replica would count as failed itself.
			func() error { return t.holdWith(2*moment, worker.Orders{}) },
			t.kill(victim.primary),
		),
		victim.replica.Thaw,
		func() error { return t.outage(history.Outage{}, t.promotion(victim)) },
		has(victim.replica, lost, false),
	)
}

// failOverFromFrozen leaves the old primary frozen, so that no closed connection tells the clients.
func failOverFromFrozen(_ context.Context, t *trial) error {
	victim, _, err := t.busiest()
	if err != nil {
		return err
	}
	return inOrder(
		t.rollBack(pause(replicationLag), func() error { return t.lose(freeze(victim.primary)) }),
		func() error {
			return t.outage(history.Outage{}, func() error { return t.holdWith(history.Recovery/2, worker.Orders{}) }, t.promotion(victim))
		},
	)
}

// promotion waits until the victim's replica is the primary, and all whom a client may ask say so.
func (t *trial) promotion(victim shard) func() error {
	return func() error {
		return await(func() error {
			for _, s := range t.sentinels {
				addr, err := s.Do("SENTINEL", "GET-MASTER-ADDR-BY-NAME", redisproc.MasterName).StringSlice()
				if !slices.Contains(addr, victim.replica.Port()) {
					return errors.Join(fmt.Errorf("a Sentinel still names %q", addr), err)
				}
			}
			if t.sentinels != nil {
				return nil
			}
			return t.clusterAgrees(victim.replica, victim.primary)
		})
	}
}

// clusterAgrees checks that all nodes but the dead serve, and know primary as a healthy primary.
func (t *trial) clusterAgrees(primary *redisproc.Server, dead ...*redisproc.Server) error {
	for _, s := range t.shards {
		for _, node := range []*redisproc.Server{s.primary, s.replica} {
			if slices.Contains(dead, node) {
				continue
			}
			state, stateErr := node.Do("CLUSTER", "INFO").Text()
			view, viewErr := node.Do("CLUSTER", "NODES").Text()
			known := slices.ContainsFunc(strings.Split(view, "\n"), func(line string) bool {
				return strings.Contains(line, primary.Addr+"@") && strings.Contains(line, "master -")
			})
			if !known || !strings.Contains(state, "cluster_state:ok") {
				return errors.Join(fmt.Errorf("%s sees:\n%s", node.Addr, view), stateErr, viewErr)
			}
		}
	}
	return nil
}

// killShard kills a primary with its replica, and brings them back empty.
func killShard(_ context.Context, t *trial) error {
	victim, tenants, err := t.busiest()
	if err != nil {
		return err
	}
	return t.suffer(history.Outage{Failure: history.RedisDown, Tenants: tenants},
		t.kill(victim.replica, victim.primary),
		victim.primary.Restart,
		func() error { return await(func() error { return t.clusterAgrees(victim.primary, victim.replica) }) })
}

// reshard moves the slot of every tenant on one shard to another, a key at a time.
func reshard(_ context.Context, t *trial) error {
	source, _, err := t.busiest()
	if err != nil {
		return err
	}
	target := t.shards[(slices.Index(t.shards, source)+1)%len(t.shards)]
	keys, err := source.counters()
	if err != nil {
		return err
	}
	steps := []func() error{func() error { return t.order(worker.Orders{AllTenants: true}) }}
	for _, key := range keys {
		steps = append(steps, func() error { return t.moveSlot(key, source.primary, target.primary) }, has(target.primary, key, true))
	}
	return t.outage(history.Outage{}, append(steps, func() error { return t.order(worker.Orders{}) })...)
}

func (t *trial) moveSlot(key string, source, target *redisproc.Server) error {
	slot, slotErr := source.Do("CLUSTER", "KEYSLOT", key).Int()
	sourceID, sourceErr := source.Do("CLUSTER", "MYID").Text()
	targetID, targetErr := target.Do("CLUSTER", "MYID").Text()
	if err := errors.Join(slotErr, sourceErr, targetErr); err != nil {
		return err
	}
	return inOrder(
		command(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", sourceID),
		command(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", targetID),
		func() error {
			for {
				time.Sleep(t.length / 16)
				keys, err := source.Do("CLUSTER", "GETKEYSINSLOT", slot, 1).StringSlice()
				if err != nil || len(keys) == 0 {
					return err
				}
				if err := source.Do("MIGRATE", "127.0.0.1", target.Port(), keys[0], 0, 5000).Err(); err != nil {
					return err
				}
			}
		},
		command(target, "CLUSTER", "SETSLOT", slot, "NODE", targetID),
		command(source, "CLUSTER", "SETSLOT", slot, "NODE", targetID),
	)
}
