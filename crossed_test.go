package rediscaps_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// crossings returns the usage at each grant that passed the fraction.
func crossings(fraction float64, processes ...*process) (reached []int64) {
	for _, p := range processes {
		for _, e := range p.events.of(rediscaps.OpReserve, rediscaps.OutcomeGranted) {
			if e.Crossed(fraction) {
				reached = append(reached, e.Counter.Used+e.Counter.Reserved)
			}
		}
	}
	return reached
}

func TestCrossedIsTrueForTheGrantThatPassesTheMark(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects(10), hourly(10), asGlobal(projects(10))} {
		p := newShop(t, limit).start()
		p.mustCreate(acme, 3)
		p.mustCreate(acme.N(4), 1)
		p.mustRefuse(acme.N(4))
		p.mustCreate(acme, 3)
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
	for _, limit := range []rediscaps.Limit{projects(50), hourly(50)} {
		s := newShop(t, limit)
		processes := []*process{s.start(), s.start(), s.start()}
		require.Equal(t, 50, granted(t, together(150, func(i int) error { return processes[i%3].create(acme) })))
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
			s := newShop(t, projects(10))
			p := s.start()
			p.mustCreate(acme, 3)
			r := p.mustReserve(acme)
			if landed {
				s.table.Insert(acme)
			}
			require.NoError(t, p.Refresh(t.Context(), acme))
			p.mustCreate(acme, 1)
			require.NoError(t, p.Refresh(t.Context(), acme))
			if !landed {
				s.table.Insert(acme)
			}
			require.NoError(t, r.Commit(t.Context()))
			p.mustCreate(acme, 2)
			s.advance(refreshEvery)
			p.mustCreate(acme, 1)
			s.flush()
			p.mustCreate(acme, 2)

			for n := range int64(10) {
				assert.Equal(t, []int64{n + 1}, crossings(float64(n+1)/10, p))
			}
		})
	}
}

func TestCrossedIsTrueOnceForAGrantDuringARecount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p, impatient := s.start(), s.start(func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Second })
	p.mustCreate(acme, 7)
	s.advance(time.Second)
	counting := s.holdCount()
	wait := background(t, func() error { return impatient.create(acme) })
	counting.await()
	p.mustCreate(acme, 1)
	counting.open()
	require.NoError(t, wait())
	p.mustCreate(acme, 1)
	for n := int64(8); n <= 10; n++ {
		assert.Equal(t, []int64{n}, crossings(float64(n)/10, p, impatient))
	}
}

func TestCrossedIsTrueAgainAfterUsageFalls(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(10)).start()
	p.mustCreate(acme, 9)
	p.mustDelete(acme)
	p.mustCreate(acme, 1)
	assert.Equal(t, []int64{8}, crossings(0.8, p), "it never fell below the mark")

	p.mustDelete(acme.N(2))
	p.mustCreate(acme, 2)
	assert.Equal(t, []int64{8, 8}, crossings(0.8, p))
}

func TestCrossedWorksForGrowAndWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	for _, down := range []bool{false, true} {
		p := newShop(t, projects(10)).start()
		p.setDown(down)
		p.mustCreate(acme, 5)
		require.NoError(t, p.mustReserve(acme).Grow(t.Context(), 3))
		assert.Equal(t, []int64{5}, crossings(0.5, p))
		assert.Equal(t, []int64{9}, crossings(0.8, p))
	}
}
