package main

// Schedules that are drawn from a seed.

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

const (
	// roundLength is how long one seed's faults go on. A round has a deployment of its own, so that its
	// seed alone repeats it, and its schedule is short enough to read.
	roundLength     = 15 * time.Second
	longestDuration = 24 * time.Hour

	// shortRefresh is a RefreshEvery that faults can outlast.
	shortRefresh = 1500 * time.Millisecond
)

// The actions that the written schedules use too.
var (
	redisFrozen      = action{"frozen", partRedis, freezeRedis}
	repeated         = action{"commands repeated", partNetwork, disturb(repeatedCommands)}
	counterFails     = action{"Counter fails", partDatabase, breakCounter(worker.CounterFails)}
	allTenantsCreate = action{"the idle tenants create too", partCreates, following(func(o *worker.Orders) *bool { return &o.AllTenants }, true)}
)

func newPlan(limit string, most int64, withRefresh bool) action {
	name := fmt.Sprintf("%s becomes %d", limit, most)
	if most == rediscaps.Unlimited {
		name = limit + " becomes unlimited"
	}
	if withRefresh {
		name += ", with Refresh"
	}
	return action{name, partPlans, tryPlan(limit, most, withRefresh)}
}

// track is what can happen to one part. Each has its own draws, so its faults fall anywhere among the others'.
type track struct {
	longestGap time.Duration // between one action and the next
	actions    []action
}

func tracks(limits []rediscaps.Limit) []track {
	all := []track{
		{8 * time.Second, []action{
			redisFrozen, redisFrozen,
			{"killed, and restarted empty", partRedis, restartEmpty},
			{"saved, and then restarted from that snapshot", partRedis, restartFromSnapshot},
			{"out of memory", partRedis, exhaustMemory},
			{"read-only", partRedis, makeReadOnly},
			{"flushed", partRedis, func(_ context.Context, t *trial, _ func() error) error {
				return t.lose(command(t.server(), "FLUSHALL"))
			}},
			{"scripts flushed", partRedis, func(_ context.Context, t *trial, _ func() error) error {
				return command(t.server(), "SCRIPT", "FLUSH")()
			}},
		}},
		{6 * time.Second, []action{
			repeated,
			{"replies dropped", partNetwork, disturb(droppedReplies)},
			{"commands delayed", partNetwork, disturb(delayedCommands)},
			{"commands delayed past Timeout", partNetwork, delayPastTimeout},
			{"one worker cut off", partNetwork, cutOff(1)},
			{"all workers cut off", partNetwork, cutOff(workers)},
		}},
		{8 * time.Second, []action{
			counterFails, counterFails,
			{"Counter hangs", partDatabase, breakCounter(worker.CounterHangs)},
			{"PostgreSQL stopped", partDatabase, stopPostgres},
		}},
		{2 * time.Second, []action{allTenantsCreate}},
		{4 * time.Second, []action{
			{"deletes stop", partDeletes, following(func(o *worker.Orders) *bool { return &o.NoDeletes }, true)},
			{"the idle tenants are emptied", partDeletes, emptyIdleTenants},
		}},
	}

	processes := track{longestGap: 8 * time.Second}
	for place := range workers {
		processes.actions = append(processes.actions,
			action{fmt.Sprintf("number %d is killed", place+1), partWorkers, killWorker(place)},
			action{fmt.Sprintf("number %d is frozen", place+1), partWorkers, freezeWorker(place)},
			action{"some creates outlive their leases", partWorkers, following(func(o *worker.Orders) *bool { return &o.Slow }, true)})
	}
	plans := track{longestGap: 3 * time.Second}
	for _, limit := range limits {
		choices := []int64{limit.Max / 4, limit.Max / 2, limit.Max, 100 * limit.Max, rediscaps.Unlimited}
		if limit.Max == history.Roomy {
			choices = []int64{500, 1500, limit.Max, limit.Max, limit.Max}
		}
		for _, most := range choices {
			plans.actions = append(plans.actions, newPlan(limit.Name, most, true), newPlan(limit.Name, most, false))
		}
	}
	return append(all, processes, plans)
}

// seededRounds returns enough rounds to fill the duration on each of three limiters.
func seededRounds(seed uint64, duration time.Duration) (rounds []scenario) {
	for ; duration > 0; duration, seed = duration-roundLength, seed+1 {
		for stream, limiter := range []struct {
			name  string
			setup history.Setup
		}{{"caps", history.Setup{Limits: severalLimits}}, {"kinds", everyKind}, {"prefetch", prefetchedSeveral}} {
			random := rand.New(rand.NewPCG(seed, uint64(stream)))
			habits, setup := impatient, limiter.setup
			habits.Sloppy = random.IntN(2) == 0
			// With the long one, age mends nothing.
			setup.RefreshEvery = pick(random, []time.Duration{shortRefresh, shortRefresh, time.Hour})
			round := draw(random, setup.Limits).scenario(fmt.Sprintf("seeded-%s-%d", limiter.name, seed), setup, habits)
			round.hint = fmt.Sprintf("to run it again: go run ./cmd/faults -run seeded-%s -seed %d -duration %v", limiter.name, seed, roundLength)
			rounds = append(rounds, round)
		}
	}
	return rounds
}

func draw(random *rand.Rand, limits []rediscaps.Limit) (s schedule) {
	upTo := func(longest time.Duration) time.Duration {
		return time.Duration(random.Int64N(int64(longest))).Truncate(10 * time.Millisecond)
	}
	for _, track := range tracks(limits) {
		for at := upTo(track.longestGap); at < roundLength; {
			// Half of the faults outlast a lease and RefreshEvery.
			length := pick(random, []time.Duration{moment + upTo(time.Second), history.Lease + moment + upTo(3*time.Second)})
			e := event{pick(random, track.actions), at, min(length, roundLength-at)}
			s = append(s, e)
			// One in four is followed at once by the next.
			at += e.length + upTo(track.longestGap)*pick(random, []time.Duration{0, 1, 1, 1})
		}
	}
	slices.SortStableFunc(s, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	return s
}

func pick[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }
