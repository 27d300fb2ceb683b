package compat_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/compat/internal/worker"
)

// The kinds that the released commit lacks. Today's worker is the first of a pair.
var (
	sliding = rediscaps.Limit{Namespace: "shop", Name: "sliding", Max: room, Window: window, Sliding: true}
	jobs    = rediscaps.Limit{Namespace: "shop", Name: "jobs", Max: room, Concurrent: true}
	budget  = rediscaps.Limit{Namespace: "shop", Name: "budget", Max: room, Period: rediscaps.Year}
)

func newUsagePair(t *testing.T, todays []rediscaps.Limit, releaseds ...rediscaps.Limit) *pair {
	needsServer(t)
	p := newPair(t, today, released)
	p.first.startLimiter(settingsFor(todays...), false)
	p.second.startLimiter(settingsFor(releaseds...), false)
	return p
}

func (w *process) usage(method string) []worker.Usage {
	return begin[[]worker.Usage](w, method, none)()
}

func used(n int64) worker.Usage     { return worker.Usage{Max: room, Used: n} }
func reserved(n int64) worker.Usage { return worker.Usage{Max: room, Reserved: n} }

func TestSharedLimitsFillExactlyBesideTheNewKinds(t *testing.T) {
	p := newUsagePair(t, []rediscaps.Limit{sliding, projects, jobs, calls, budget}, projects, calls)
	require.Equal(t, 5, p.second.create(5))
	require.Equal(t, 5, p.first.create(5))
	first, second := begin[int](p.first, "Create", room), begin[int](p.second, "Create", room)
	todays := int64(5 + first())
	second()

	assert.Equal(t, room, p.rows())
	assert.Equal(t, []worker.Usage{used(todays), used(room), used(0), used(room), used(todays)}, p.first.usage("Read"))
	assert.Equal(t, []worker.Usage{used(room), used(room)}, p.second.usage("List"))
}

// A deploy may change a limit's kind and keep its name.
func TestANewKindSharesNothingWithTheReleasedLimitOfItsName(t *testing.T) {
	t.Parallel()
	for limit, want := range map[*rediscaps.Limit]worker.Usage{&sliding: used(room), &jobs: reserved(room), &budget: reserved(room)} {
		t.Run(limit.Name, func(t *testing.T) {
			old := rediscaps.Limit{Namespace: "shop", Name: limit.Name, Max: room, Window: limit.Window}
			p := newUsagePair(t, []rediscaps.Limit{*limit}, old)
			require.Equal(t, room, p.first.reserve(room))
			assert.Empty(t, p.second.usage("List"))
			require.Equal(t, 7, p.second.create(7))
			assert.Equal(t, []worker.Usage{used(7)}, p.second.usage("List"))

			p.second.do("Reset", limit.Name)
			p.second.do("Refresh", none)
			assert.Equal(t, []worker.Usage{want}, p.first.usage("List"))
			assert.Zero(t, p.first.create(1))
		})
	}
}

func TestTheReleasedWorkerRefusesTheDefinitionOfANewKind(t *testing.T) {
	needsServer(t)
	p := newPair(t, today, released)
	inTokens := calls
	inTokens.Unit = "tokens"
	for field, limit := range map[string]rediscaps.Limit{"sliding": sliding, "concurrent": jobs, "period": budget, "unit": inTokens} {
		config, err := json.Marshal(settingsFor(limit))
		require.NoError(t, err)
		assert.ErrorContains(t, p.second.rpc.Call("Worker.StartLimiter", worker.LimiterSetup{Config: config}, new(worker.None)), field)
	}
}

func TestTheReleasedWorkerCountsSpendsAndReportsOnASharedWindow(t *testing.T) {
	t.Parallel()
	for name, report := range map[string]int64{"lower": 0, "higher": 3} {
		t.Run(name, func(t *testing.T) {
			p := newUsagePair(t, []rediscaps.Limit{calls}, calls)
			require.Equal(t, 5, p.second.create(5))
			require.Equal(t, 5, begin[int](p.first, "Spend", 5)())
			require.Equal(t, 10, p.first.reserve(10))
			p.first.do("Report", worker.Amount{Limit: calls.Name, N: report})
			p.first.do("Commit", none)
			p.bothRead(10+10*report, 0)
			assert.EqualValues(t, room-10-10*report, p.race(room))
		})
	}
}

func TestALowReportFreesNothingOfAWindowThatTheReleasedWorkerOpened(t *testing.T) {
	t.Parallel()
	for name, endWindow := range map[string]func(*pair){
		"after its end": func(p *pair) { p.Advance(window + time.Second) },
		"after a Reset": func(p *pair) { p.second.do("Reset", calls.Name) },
	} {
		t.Run(name, func(t *testing.T) {
			needsServer(t)
			p := newPair(t, today, released)
			for _, w := range p.both() {
				w.startLimiter(settingsFor(calls), true) // With a MaxFunc the key outlives its window.
			}
			p.set(worker.PlanKey, room)
			require.Equal(t, 10, p.first.reserve(10))
			p.Advance(time.Second)
			endWindow(p)
			require.Equal(t, room, p.second.create(room))
			p.first.do("Report", worker.Amount{Limit: calls.Name})
			p.first.do("Commit", none)
			assert.Zero(t, p.race(1))
		})
	}
}

func TestAKilledHoldersSlotsAreBackAfterItsLease(t *testing.T) {
	needsServer(t)
	p := newPair(t, today, today)
	p.startLimiters(jobs, false)
	require.Equal(t, 40, p.first.reserve(40))
	p.first.Kill()
	p.Advance(lease / 2)
	require.Equal(t, room-40, p.second.reserve(room))
	p.Advance(lease/2 + time.Second)
	assert.Equal(t, 40, p.second.reserve(room))
}
