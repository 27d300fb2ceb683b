package quota_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// crossings returns the usage at each grant that passed the fraction.
func crossings(fraction float64, processes ...*rig.Process) (reached []int64) {
	for _, p := range processes {
		for _, e := range p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeGranted) {
			if e.Crossed(fraction) {
				reached = append(reached, e.Counter.Used+e.Counter.Reserved)
			}
		}
	}
	return reached
}

func TestCrossedIsTrueForTheGrantThatPassesTheMark(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.Projects(10), rig.Hourly(10), rig.AsGlobal(rig.Projects(10))} {
		p := rig.NewShop(t, limit).Start()
		p.MustCreate(rig.Acme, 3)
		p.MustCreate(rig.Acme.N(4), 1)
		p.MustRefuse(rig.Acme.N(4))
		p.MustCreate(rig.Acme, 3)
		for fraction, want := range map[float64][]int64{
			0: nil, 0.01: {1}, 0.3: {3}, 0.5: {7}, 0.7: {7}, 0.75: {8}, 0.8: {8}, 1: {10}, 1.1: nil,
		} {
			assert.Equal(t, want, crossings(fraction, p), "at %v", fraction)
		}
	}
}

func TestCrossedIsFalseForOtherEvents(t *testing.T) {
	t.Parallel()
	grant := rediscaps.Event{
		Store: rediscaps.StoreCount, Op: rediscaps.OpReserve, Outcome: rediscaps.OutcomeGranted,
		Counter: rediscaps.Counter{Max: 10, Used: 7, Reserved: 1}, Amount: 1,
	}
	require.True(t, grant.Crossed(0.8))
	for name, change := range map[string]func(*rediscaps.Event){
		"a refusal":  func(e *rediscaps.Event) { e.Outcome = rediscaps.OutcomeRefused },
		"a size":     func(e *rediscaps.Event) { e.Store = rediscaps.StoreSize },
		"unlimited":  func(e *rediscaps.Event) { e.Counter.Max = rediscaps.Unlimited },
		"a Max of 0": func(e *rediscaps.Event) { e.Counter = rediscaps.Counter{Reserved: 1} },
	} {
		e := grant
		change(&e)
		assert.False(t, e.Crossed(0.8), name)
	}
}

func TestCrossedIsTrueOnceAmongRacingCallers(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{rig.Projects(50), rig.Hourly(50)} {
		s := rig.NewShop(t, limit)
		processes := []*rig.Process{s.Start(), s.Start(), s.Start()}
		require.Equal(t, 50, rig.Granted(t, rig.Together(150, func(i int) error { return processes[i%3].Create(rig.Acme) })))
		for n := range int64(50) {
			assert.Equal(t, []int64{n + 1}, crossings(float64(n+1)/50, processes...))
		}
	}
}

func TestCrossedIsTrueOnceAcrossARecount(t *testing.T) {
	t.Parallel()
	// A create in flight during a recount is in the bound twice if it has landed.
	for _, landed := range []bool{false, true} {
		t.Run(fmt.Sprint("landed ", landed), func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(10))
			p := s.Start()
			p.MustCreate(rig.Acme, 3)
			r := p.MustReserve(rig.Acme)
			if landed {
				s.Table.Insert(rig.Acme)
			}
			require.NoError(t, p.Refresh(t.Context(), rig.Acme))
			p.MustCreate(rig.Acme, 1)
			require.NoError(t, p.Refresh(t.Context(), rig.Acme))
			if !landed {
				s.Table.Insert(rig.Acme)
			}
			require.NoError(t, r.Commit(t.Context()))
			p.MustCreate(rig.Acme, 2)
			s.Advance(rig.RefreshEvery)
			p.MustCreate(rig.Acme, 1)
			s.Flush()
			p.MustCreate(rig.Acme, 2)

			for n := range int64(10) {
				assert.Equal(t, []int64{n + 1}, crossings(float64(n+1)/10, p))
			}
		})
	}
}

func TestCrossedIsTrueOnceForAGrantDuringARecount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p, impatient := s.Start(), s.Start(func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Second })
	p.MustCreate(rig.Acme, 7)
	s.Advance(time.Second)
	counting := s.HoldCount()
	wait := rig.Background(t, func() error { return impatient.Create(rig.Acme) })
	counting.Await()
	p.MustCreate(rig.Acme, 1)
	counting.Open()
	require.NoError(t, wait())
	p.MustCreate(rig.Acme, 1)
	for n := int64(8); n <= 10; n++ {
		assert.Equal(t, []int64{n}, crossings(float64(n)/10, p, impatient))
	}
}

func TestCrossedIsTrueAgainAfterUsageFalls(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(10)).Start()
	p.MustCreate(rig.Acme, 9)
	p.MustDelete(rig.Acme)
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, []int64{8}, crossings(0.8, p), "it never fell below the mark")

	p.MustDelete(rig.Acme.N(2))
	p.MustCreate(rig.Acme, 2)
	assert.Equal(t, []int64{8, 8}, crossings(0.8, p))
}

func TestCrossedWorksForGrowAndWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	for _, down := range []bool{false, true} {
		p := rig.NewShop(t, rig.Projects(10)).Start()
		p.SetDown(down)
		p.MustCreate(rig.Acme, 5)
		require.NoError(t, p.MustReserve(rig.Acme).Grow(t.Context(), 3))
		assert.Equal(t, []int64{5}, crossings(0.5, p))
		assert.Equal(t, []int64{9}, crossings(0.8, p))
	}
}
