package quota_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

const modelLimit = 6

// model takes random steps against one counter, one step at a time, so that a
// seed always gives the same history. Each result is checked against its table.
type model struct {
	*rig.Shop
	random *rand.Rand
	actor  *rig.Process

	creates   []*modelCreate
	releases  int      // not yet sent, for deletes that have landed
	recount   func()   // ends the slow recount, if one is running
	delayed   []func() // commands that the network will deliver again
	hasCounts bool

	options []func(*rediscaps.CountConfig) // of every process
	plan    int64
	faulty  bool // the steps include faults
	failing bool // Counter fails
}

type modelCreate struct {
	*rediscaps.Reservation
	amount int64
	landed bool
}

func TestRandomHistoriesStayWithinTheLimit(t *testing.T) {
	t.Parallel()
	for seed := range rig.Seeds(25) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := newModel(rig.NewShop(t, rig.Projects(modelLimit)), seed, modelTimes)
			steps := []func(){
				m.reserve, m.reserve, m.reserve, m.land, m.land, m.end, m.end, m.grow,
				m.delete, m.release, m.toggleRecount, m.delay, m.deliver,
			}
			for step := range 150 {
				steps[m.random.IntN(len(steps))]()
				require.LessOrEqual(t, m.promised(), int64(modelLimit), "after step %d", step)
			}
			m.calmDown()
			require.Equal(t, modelLimit-m.Table.Total("acme"), m.actor.MustAvailable(rig.Acme), "no slot is withheld for good")
		})
	}
}

// A lowered plan can leave a tenant over its limit, so here each grant is judged.
func TestRandomHistoriesWithFaultsGrantOnlyWithinThePlan(t *testing.T) {
	t.Parallel()
	for seed := range rig.Seeds(15) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(modelLimit))
			m := newModel(s, seed, s.WithPlans, modelTimes, func(cfg *rediscaps.CountConfig) { cfg.RefreshEvery = time.Hour })
			m.faulty = true
			steps := []func(){
				m.reserve, m.reserve, m.reserve, m.reserve, m.land, m.land, m.end, m.end, m.grow,
				m.delete, m.delete, m.delete, m.release, m.toggleRecount, m.delay, m.deliver,
				m.toggleCounter, m.changePlan, m.longOutage,
			}
			for range 100 {
				steps[m.random.IntN(len(steps))]()
			}
			s.Table.SetError(nil)
			s.SetPlan("acme", 1000)
			m.calmDown()
			require.Equal(t, 1000-s.Table.Total("acme"), m.actor.MustAvailable(rig.Acme), "no slot is withheld for good")
		})
	}
}

func newModel(s *rig.Shop, seed uint64, options ...func(*rediscaps.CountConfig)) *model {
	m := &model{Shop: s, random: rand.New(rand.NewPCG(seed, 0)), options: options, plan: modelLimit}
	if seed%2 == 1 {
		m.options = append(m.options, rig.Unobserved)
	}
	m.actor = s.Start(m.options...)
	return m
}

// Nothing ages by itself, even on a real server.
func modelTimes(cfg *rediscaps.CountConfig) {
	cfg.Lease, cfg.RefreshEvery, cfg.RecheckAfter = 100*time.Hour, 100*time.Hour, time.Minute
}

// promised is what exists and what has been granted but has not landed.
func (m *model) promised() int64 {
	total := m.Table.Total("acme")
	for _, c := range m.creates {
		if !c.landed {
			total += c.amount
		}
	}
	return total
}

// attempt makes a request. If that needs a recount, the slow one ends first.
func (m *model) attempt(amount int64, request func() error) bool {
	if m.faulty && m.recount == nil {
		m.Advance(time.Minute) // Any backoff ends, and so does the lock of a late Begin.
	}
	done := make(chan error, 1)
	waiting := make(chan struct{}, 1)
	m.actor.Once("begin", func(send func() error) error {
		defer func() { waiting <- struct{}{} }()
		return send()
	})
	go func() { done <- request() }()

	var err error
	select {
	case <-waiting:
		m.endRecount()
		err = rig.Receive(m.T, done)
	case err = <-done:
		if len(waiting) > 0 {
			m.endRecount() // As above, so that the race decides nothing.
		}
	}
	m.actor.Disarm()
	m.hasCounts = true
	return m.judge(amount, err)
}

// judge reports whether err is a grant, and requires that a grant had room.
func (m *model) judge(amount int64, err error) bool {
	if m.failing && errors.Is(err, rig.ErrDatabase) || rig.Granted(m.T, []error{err}) == 0 {
		return false
	}
	require.LessOrEqual(m.T, m.promised()+amount, m.plan)
	return true
}

func (m *model) reserve() {
	c := &modelCreate{amount: 1 + m.random.Int64N(2)}
	if m.attempt(c.amount, func() (err error) {
		c.Reservation, err = m.actor.Reserve(context.Background(), rig.Acme.N(c.amount))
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
		if !c.landed && m.attempt(1, func() error { return c.Grow(context.Background(), 1) }) {
			c.amount++
		}
	})
}

func (m *model) land() {
	m.someCreate(func(c *modelCreate) {
		if !c.landed {
			c.amount, c.landed = 1+m.random.Int64N(c.amount), true
			m.Table.Insert(rig.Acme.N(c.amount))
		}
	})
}

// end also cancels creates that did land, as a caller does whose COMMIT timed out.
func (m *model) end() {
	m.someCreate(func(c *modelCreate) {
		if c.landed && m.random.IntN(4) > 0 {
			require.NoError(m.T, c.CommitN(context.Background(), c.amount))
		} else {
			require.NoError(m.T, c.Cancel(context.Background()))
		}
		m.creates = slices.DeleteFunc(m.creates, func(other *modelCreate) bool { return other == c })
	})
}

// delete's Release comes later: never, once or twice.
func (m *model) delete() {
	if m.Table.Total("acme") > 0 {
		m.Table.Delete(rig.Acme)
		m.releases += m.random.IntN(3)
	}
}

func (m *model) release() {
	if m.releases > 0 {
		m.releases--
		require.NoError(m.T, m.actor.Release(context.Background(), rig.Acme))
	}
}

func (m *model) toggleRecount() {
	if m.recount != nil || !m.hasCounts || m.failing || m.plan == rediscaps.Unlimited {
		m.endRecount()
		return
	}
	recounter := m.Start(m.options...)
	endHeld := startHeldRecount(recounter, time.Minute)
	m.recount = func() {
		endHeld()
		begin, finish := recounter.Last("begin"), recounter.Last("finish")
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
	if m.actor.HasSent(step) {
		m.delayed = append(m.delayed, m.actor.Last(step))
	}
}

func (m *model) deliver() {
	if len(m.delayed) > 0 {
		m.delayed[m.random.IntN(len(m.delayed))]()
	}
}

// pause lands every create, since neither an outage nor an unlimited plan keeps
// count of those in flight.
func (m *model) pause() {
	m.endRecount()
	m.Advance(time.Minute)
	for _, c := range m.creates {
		if !c.landed {
			c.landed = true
			m.Table.Insert(rig.Acme.N(c.amount))
		}
	}
}

func (m *model) toggleCounter() {
	m.endRecount()
	m.Table.SetError(nil)
	if m.failing = !m.failing; m.failing {
		m.Table.SetError(rig.ErrDatabase)
	}
}

// changePlan has the new plan take effect, by Refresh or by RefreshEvery.
func (m *model) changePlan() {
	m.pause()
	m.plan = max(0, m.Table.Total("acme")-1+m.random.Int64N(modelLimit))
	if m.random.IntN(5) == 0 {
		m.plan = rediscaps.Unlimited
	}
	m.SetPlan("acme", m.plan)
	if m.random.IntN(2) == 0 {
		m.Advance(time.Hour)
	} else if err := m.actor.Refresh(context.Background(), rig.Acme); !m.failing {
		require.NoError(m.T, err)
	}
}

// longOutage has a process create without Redis, for longer than its Lease and
// RefreshEvery. Counter may begin to fail just as Redis returns.
func (m *model) longOutage() {
	m.pause()
	cut := m.Start(m.WithPlans, briefTimes)
	cut.SetDown(true)
	for range 1 + m.random.IntN(3) {
		r, err := cut.Reserve(context.Background(), rig.Acme)
		if m.judge(1, err) {
			m.Table.Insert(rig.Acme)
			require.NoError(m.T, r.Commit(context.Background()))
		}
	}
	stayDown(cut, rig.Acme)
	if m.random.IntN(2) == 0 {
		m.toggleCounter()
	}
	cut.SetDown(false)
	_, _ = cut.Available(context.Background(), rig.Acme) // It sends what is pending first.
}

func (m *model) calmDown() {
	m.endRecount()
	for len(m.creates) > 0 {
		m.end()
	}
	m.Advance(100 * time.Hour)
}
