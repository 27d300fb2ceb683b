package rediscaps_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

const modelLimit = 6

// model takes random steps against one counter, one step at a time, so that a
// seed always gives the same history. Its table is the judge.
type model struct {
	*shop
	random *rand.Rand
	actor  *process

	creates   []*modelCreate
	releases  int      // owed for deletes that have landed
	recount   func()   // ends the slow recount, if one is running
	delayed   []func() // commands that the network will deliver again
	hasCounts bool
}

type modelCreate struct {
	*rediscaps.Reservation
	amount int64
	landed bool
}

func TestRandomHistoriesStayWithinTheLimit(t *testing.T) {
	t.Parallel()
	for seed := range uint64(25) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := newShop(t, projects(modelLimit))
			m := &model{shop: s, random: rand.New(rand.NewPCG(seed, 0)), actor: s.start(modelTimes)}
			if seed%2 == 1 {
				m.actor = s.start(modelTimes, unobserved)
			}
			steps := []func(){
				m.reserve, m.reserve, m.reserve, m.land, m.land, m.end, m.end, m.grow,
				m.delete, m.release, m.toggleRecount, m.delay, m.deliver,
			}
			for step := range 150 {
				steps[m.random.IntN(len(steps))]()
				require.LessOrEqual(t, m.promised(), int64(modelLimit), "after step %d", step)
			}
			m.calmDown()
			require.Equal(t, modelLimit-s.table.Total("acme"), m.actor.available(acme), "no slot is withheld for good")
		})
	}
}

// Nothing ages by itself, even on a real server.
func modelTimes(cfg *rediscaps.CountConfig) {
	cfg.Lease, cfg.RefreshEvery, cfg.RecheckAfter = 100*time.Hour, 100*time.Hour, time.Minute
}

// promised is what exists and what has been granted but has not landed.
func (m *model) promised() int64 {
	total := m.table.Total("acme")
	for _, c := range m.creates {
		if !c.landed {
			total += c.amount
		}
	}
	return total
}

// attempt makes a request. If that needs a recount, the slow one ends first.
func (m *model) attempt(request func() error) bool {
	done := make(chan error, 1)
	waiting := make(chan struct{}, 1)
	m.actor.once("begin", func(send func() error) error {
		defer func() { waiting <- struct{}{} }()
		return send()
	})
	go func() { done <- request() }()

	var err error
	select {
	case <-waiting:
		m.endRecount()
		err = receive(m.t, done)
	case err = <-done:
		if len(waiting) > 0 {
			m.endRecount() // As above, so that the race decides nothing.
		}
	}
	m.actor.disarm()
	m.hasCounts = true
	return granted(m.t, []error{err}) == 1
}

func (m *model) reserve() {
	c := &modelCreate{amount: 1 + m.random.Int64N(2)}
	if m.attempt(func() (err error) {
		c.Reservation, err = m.actor.Reserve(context.Background(), acme.N(c.amount))
		return err
	}) {
		m.creates = append(m.creates, c)
	}
}

func (m *model) someCreate(f func(*modelCreate)) {
	if len(m.creates) > 0 {
		f(m.creates[m.random.IntN(len(m.creates))])
	}
}

func (m *model) grow() {
	m.someCreate(func(c *modelCreate) {
		if !c.landed && m.attempt(func() error { return c.Grow(context.Background(), 1) }) {
			c.amount++
		}
	})
}

func (m *model) land() {
	m.someCreate(func(c *modelCreate) {
		if !c.landed {
			c.amount, c.landed = 1+m.random.Int64N(c.amount), true
			m.table.Insert(acme.N(c.amount))
		}
	})
}

// end also cancels creates that did land, as a caller does whose COMMIT timed out.
func (m *model) end() {
	m.someCreate(func(c *modelCreate) {
		if c.landed && m.random.IntN(4) > 0 {
			require.NoError(m.t, c.CommitN(context.Background(), c.amount))
		} else {
			require.NoError(m.t, c.Cancel(context.Background()))
		}
		m.creates = slices.DeleteFunc(m.creates, func(other *modelCreate) bool { return other == c })
	})
}

// delete's Release comes later: never, once or twice.
func (m *model) delete() {
	if m.table.Total("acme") > 0 {
		m.table.Delete(acme)
		m.releases += m.random.IntN(3)
	}
}

func (m *model) release() {
	if m.releases > 0 {
		m.releases--
		require.NoError(m.t, m.actor.Release(context.Background(), acme))
	}
}

func (m *model) toggleRecount() {
	if m.recount != nil || !m.hasCounts {
		m.endRecount()
		return
	}
	recounter := m.start(modelTimes)
	endHeld := startHeldRecount(recounter, time.Minute)
	m.recount = func() {
		endHeld()
		begin, finish := recounter.last("begin"), recounter.last("finish")
		m.delayed = append(m.delayed, finish, func() {
			begin()
			finish()
		})
	}
}

func (m *model) endRecount() {
	if m.recount != nil {
		m.recount()
		m.recount = nil
	}
}

func (m *model) delay() {
	step := []string{"reserve", "settle", "extend", "release", "finish"}[m.random.IntN(5)]
	if m.actor.hasSent(step) {
		m.delayed = append(m.delayed, m.actor.last(step))
	}
}

func (m *model) deliver() {
	if len(m.delayed) > 0 {
		m.delayed[m.random.IntN(len(m.delayed))]()
	}
}

func (m *model) calmDown() {
	m.endRecount()
	for len(m.creates) > 0 {
		m.end()
	}
	m.advance(100 * time.Hour)
}
