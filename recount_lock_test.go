package rediscaps_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// firstLockLife is how long a recount's lock lasts unless it is prolonged.
const firstLockLife = time.Second + patience

// hourToCount makes a prolonged lock last so long that a test which waits for it fails.
func hourToCount(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour }

// dieInRecount has a new process take acme's lock, and go silent.
func (s *shop) dieInRecount(option func(*rediscaps.CountConfig)) {
	s.start().mustCreate(rediscaps.For("warm scripts"), 1)
	dead := s.start(option)
	dying := dead.holdAfter("begin")
	background(s.t, func() error { return dead.create(acme.N(1000)) })
	dying.await()
}

// slowRecount is a create whose Counter is held, and which is about to prolong its lock.
type slowRecount struct {
	*process
	counting, prolonging *gate
	done                 func() error
}

func (s *shop) startSlowRecount() slowRecount {
	r := slowRecount{process: s.start(hourToCount), counting: s.holdCount()}
	r.prolonging = r.holdBefore("prolong")
	r.done = background(s.t, func() error { return r.create(acme) })
	r.prolonging.await()
	return r
}

func (r slowRecount) prolong() {
	r.prolonging.open()
	r.shop.awaitProlongedLock()
}

// mustFinish lets Counter return, and checks that the lock was still held.
func (r slowRecount) mustFinish() {
	r.counting.open()
	require.NoError(r.shop.t, r.done())
	assert.Empty(r.shop.t, r.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
}

func (s *shop) awaitProlongedLock() {
	eventually(s.t, "a lock is prolonged", func() bool {
		for _, fields := range s.hashes() {
			var server string
			var began, deadline int64
			if _, err := fmt.Sscan(fields["recount"], &server, &began, &deadline); err == nil {
				return deadline-began > firstLockLife.Milliseconds()
			}
		}
		return false
	})
}

// poll lets p ask for the lock n more times.
func (p *process) poll(n int) {
	for range n {
		asked := p.holdAfter("begin")
		asked.await()
		asked.open()
	}
}

func TestADeadProcessHoldsTheLockOnlyBriefly(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	s.dieInRecount(hourToCount)
	s.advance(firstLockLife)
	next := s.start(hourToCount)
	require.NoError(t, background(t, func() error { return next.create(acme) })())
}

func TestALockAlsoEndsOnTheWallClock(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	s.dieInRecount(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout, cfg.Timeout = 500*time.Millisecond, time.Second })
	s.start().mustCreate(acme, 1)
}

func TestASlowRecountKeepsItsLock(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	slow := s.startSlowRecount()
	slow.prolong()
	s.advance(time.Hour - time.Minute)

	other := s.start(hourToCount)
	otherDone := background(t, func() error { return other.create(acme) })
	other.poll(3)
	slow.mustFinish()
	require.NoError(t, otherDone())
}

func TestProlongingALockIsRetried(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p, counting := s.start(hourToCount), s.holdCount()
	p.once("prolong", func(func() error) error { return errSwitchedOff })
	done := background(t, func() error { return p.create(acme) })
	s.awaitProlongedLock()
	counting.open()
	require.NoError(t, done())
}

func TestAWaitingProcessSeesThatTheLockWasProlonged(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	if s.mini == nil {
		t.Skip("needs a clock that stands still")
	}
	slow := s.startSlowRecount()
	s.advance(firstLockLife - time.Millisecond)

	other := s.start(hourToCount)
	toldOneMillisecond := other.holdAfter("begin")
	otherDone := background(t, func() error { return other.create(acme) })
	toldOneMillisecond.await()
	slow.prolong()
	toldOneMillisecond.open()
	other.poll(4)

	slow.mustFinish()
	require.NoError(t, otherDone())
}

func TestALateProlongChangesNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	slow := s.startSlowRecount()
	slow.prolong()
	again := slow.last("prolong")
	changesNothing := func(when string) {
		before := s.hashes()
		again()
		assert.Equal(t, before, s.hashes(), when)
	}

	s.advance(time.Second)
	changesNothing("while its recount runs")
	slow.mustFinish()
	changesNothing("after it")
	s.flush()
	changesNothing("without the counter")
	s.dieInRecount(hourToCount)
	changesNothing("during another recount")
}
