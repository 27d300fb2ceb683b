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

// No time below passes by itself during a test, so a recount happens only
// because one worker has understood what the other wrote.
const (
	lease  = 10 * time.Minute
	window = 20 * time.Minute
	stale  = time.Hour

	room = 60 // every limit's
)

var (
	// The variable and the condition are part of the key, which both must spell alike.
	projects = rediscaps.Limit{
		Namespace: "shop", Name: "projects", Max: room,
		Variables: []string{"region"}, Conditions: []rediscaps.Condition{rediscaps.NotEquals("region", "moon")},
	}
	calls = rediscaps.Limit{Namespace: "shop", Name: "calls", Max: room, Window: window}
)

// settings are the plain fields of a CountConfig, by name.
type settings map[string]any

func settingsFor(limits ...rediscaps.Limit) settings {
	return settings{"Limits": limits, "Lease": lease, "RefreshEvery": stale, "RecheckAfter": stale}
}

func (w *process) startLimiter(s settings, maxFunc bool) {
	w.t.Helper()
	config, err := json.Marshal(s)
	require.NoError(w.t, err)
	w.do("StartLimiter", worker.LimiterSetup{Config: config, MaxFunc: maxFunc})
}

func (w *process) create(n int) (granted int)  { return begin[int](w, "Create", n)() }
func (w *process) reserve(n int) (granted int) { return begin[int](w, "Reserve", n)() }

// startLimiters gives both workers the limit. With maxFunc, only MaxFunc knows its Max.
func (p *pair) startLimiters(limit rediscaps.Limit, maxFunc bool) {
	if maxFunc {
		p.set(worker.PlanKey, int(limit.Max))
		limit.Max = 1
	}
	for _, w := range p.both() {
		w.startLimiter(settingsFor(limit), maxFunc)
	}
}

// eachSetup runs test both ways, with and without MaxFunc.
func eachSetup(t *testing.T, limit rediscaps.Limit, test func(*testing.T, *pair)) {
	t.Parallel()
	for name, maxFunc := range map[string]bool{"Max": false, "MaxFunc": true} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, func(t *testing.T, p *pair) {
				p.startLimiters(limit, maxFunc)
				test(t, p)
			})
		})
	}
}

// race has each worker try n creates at once.
func (p *pair) race(n int) (granted int) {
	first, second := begin[int](p.first, "Create", n), begin[int](p.second, "Create", n)
	return first() + second()
}

func (p *pair) rows() int {
	rows, err := p.Client.Get(p.t.Context(), worker.RowsKey).Int()
	require.NoError(p.t, err)
	return rows
}

// bothRead checks that the workers report the same numbers.
func (p *pair) bothRead(used, reserved int64) {
	p.t.Helper()
	for _, w := range p.both() {
		want := []worker.Usage{{Max: room, Used: used, Reserved: reserved}}
		assert.Equal(p.t, want, begin[[]worker.Usage](w, "Read", none)(), w.release)
	}
}

func TestTogetherTheyFillACapExactly(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		require.Equal(t, 5, p.first.create(5))
		require.Equal(t, 5, p.second.create(5))
		assert.Equal(t, room-10, p.race(room))
		assert.Equal(t, room, p.rows())
		p.bothRead(room, 0)
	})
}

func TestTogetherTheyFillEachWindowExactly(t *testing.T) {
	eachSetup(t, calls, func(t *testing.T, p *pair) {
		for _, opener := range p.both() {
			require.Equal(t, 5, opener.create(5))
			p.bothRead(5, 0)
			p.Advance(window / 2)
			assert.Equal(t, room-5, p.race(room))
			p.second.do("Refresh", none)
			assert.Zero(t, p.race(1))
			p.Advance(window / 2)
		}
	})
}

func TestACapFillsExactlyWhileBothRecountAndDelete(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		for round := range 20 {
			recount := begin[worker.None](p.both()[round%2], "Refresh", none)
			p.race(room / 6)
			recount()
			require.LessOrEqual(t, p.rows(), room)
			p.both()[round/2%2].do("Release", int64(3))
		}
		// A recount can withhold a slot while creates run, so the last go one by one.
		for i := range room - p.rows() {
			require.Equal(t, 1, p.both()[i%2].create(1))
		}
		assert.Zero(t, p.race(1))
		p.bothRead(room, 0)
	})
}

func TestARecountKeepsTheOthersReservations(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		require.Equal(t, 40, p.first.reserve(40))
		p.second.do("Refresh", none)
		p.bothRead(0, 40)
		assert.Equal(t, room-40, p.second.create(room))
		p.first.do("Commit", none)
		p.bothRead(room, 0)
	})
}

func TestARecountKeepsWhatTheOtherCreatesMeanwhile(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		require.Equal(t, 10, p.second.create(10))
		p.first.do("Release", int64(1))
		finishRecount := paused[[]worker.Usage](p, p.first, "Read", none)
		require.Equal(t, 20, p.second.create(20))
		finishRecount()
		assert.Equal(t, room-29, p.race(room))
	})
}

func TestTheOthersReleaseAndCancelMakeRoom(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		require.Equal(t, 3, p.first.reserve(3))
		require.Equal(t, room-3, p.second.create(room))
		p.first.do("Cancel", none)
		assert.Equal(t, 3, p.second.create(10))
		p.first.do("Release", int64(2))
		assert.Equal(t, 2, p.second.create(10))
	})
}

func TestTheOtherSweepsADeadWorkersReservationsAfterTheirLease(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		require.Equal(t, 40, p.first.reserve(40))
		p.first.Kill()
		p.Advance(lease / 2)
		require.Equal(t, room-40, p.second.create(room))
		p.Advance(lease/2 + time.Second)
		assert.Equal(t, 40, p.second.create(room))
	})
}

func TestASweepKeepsTheOthersRenewedReservations(t *testing.T) {
	eachSetup(t, projects, func(t *testing.T, p *pair) {
		require.Equal(t, 40, p.first.reserve(40))
		require.Equal(t, room-40, p.second.reserve(room)) // These expire.
		p.Advance(lease / 2)
		p.first.do("Extend", none)
		p.Advance(lease/2 + time.Second)
		assert.Equal(t, room-40, p.second.create(room))
		p.first.do("Commit", none)
		p.bothRead(room, 0)
	})
}

func TestTheOthersRefreshSpreadsANewPlan(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects, calls} {
		t.Run(limit.Name, func(t *testing.T) {
			bothWays(t, func(t *testing.T, p *pair) {
				p.startLimiters(limit, true)
				require.Equal(t, 10, p.second.create(10))
				p.set(worker.PlanKey, 15)
				p.first.do("Refresh", none)
				assert.Equal(t, 5, p.second.create(room))
			})
		})
	}
}
