package rediscaps_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// firstTokenLife is how long a token lasts unless it is prolonged.
const firstTokenLife = time.Second + patience

// A test that waits out a prolonged token under hourToCount fails.
func hourToCount(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour }

// dieInRecount has a new process take acme's token, and go silent.
func (s *shop) dieInRecount(option func(*rediscaps.CountConfig)) {
	s.start().mustCreate(rediscaps.For("warm scripts"), 1)
	dead := s.start(option)
	dying := dead.holdAfter("begin")
	background(s.t, func() error { return dead.create(acme.N(1000)) })
	dying.await()
}

// slowRecount is a create whose Counter is held, and whose prolong is about to leave.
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
	r.shop.awaitProlongedToken()
}

// mustFinish lets Counter return, and checks that the token still stood.
func (r slowRecount) mustFinish() {
	r.counting.open()
	require.NoError(r.shop.t, r.done())
	assert.Empty(r.shop.t, r.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
}

func (s *shop) awaitProlongedToken() {
	eventually(s.t, "a token is prolonged", func() bool {
		for _, fields := range s.hashes() {
			var server string
			var began, deadline int64
			if _, err := fmt.Sscan(fields["recount"], &server, &began, &deadline); err == nil {
				return deadline-began > firstTokenLife.Milliseconds()
			}
		}
		return false
	})
}

// poll lets p ask for the token n more times.
func (p *process) poll(n int) {
	for range n {
		asked := p.holdAfter("begin")
		asked.await()
		asked.open()
	}
}

func TestADeadProcessHoldsTheTokenOnlyBriefly(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	s.dieInRecount(hourToCount)
	s.advance(firstTokenLife)
	next := s.start(hourToCount)
	require.NoError(t, background(t, func() error { return next.create(acme) })())
}

func TestATokenAlsoEndsOnTheWallClock(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	s.dieInRecount(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout, cfg.Timeout = 500*time.Millisecond, time.Second })
	s.start().mustCreate(acme, 1)
}

func TestASlowRecountKeepsItsToken(t *testing.T) {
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

func TestAFailedProlongIsTriedAgain(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p, counting := s.start(hourToCount), s.holdCount()
	p.once("prolong", func(func() error) error { return errSwitchedOff })
	done := background(t, func() error { return p.create(acme) })
	s.awaitProlongedToken()
	counting.open()
	require.NoError(t, done())
}

func TestAWaitingProcessSeesThatTheTokenWasProlonged(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	if s.mini == nil {
		t.Skip("needs a clock that stands still")
	}
	slow := s.startSlowRecount()
	s.advance(firstTokenLife - time.Millisecond)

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
