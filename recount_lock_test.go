package rediscaps_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// firstLockLife is how long a recount's lock lasts unless it is prolonged.
const firstLockLife = time.Second + rig.Patience

// hourToCount makes a prolonged lock last so long that a test which waits for it fails.
func hourToCount(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour }

// dieInRecount has a new process take acme's lock, and go silent.
func dieInRecount(s *rig.Shop, option func(*rediscaps.CountConfig)) {
	s.Start().MustCreate(rediscaps.For("warm scripts"), 1)
	dead := s.Start(option)
	dying := dead.HoldAfter("begin")
	rig.Background(s.T, func() error { return dead.Create(rig.Acme.N(1000)) })
	dying.Await()
}

// slowRecount is a create whose Counter is held, and which is about to prolong its lock.
type slowRecount struct {
	*rig.Process
	counting, prolonging *rig.Gate
	done                 func() error
}

func startSlowRecount(s *rig.Shop) slowRecount {
	r := slowRecount{Process: s.Start(hourToCount), counting: s.HoldCount()}
	r.prolonging = r.HoldBefore("prolong")
	r.done = rig.Background(s.T, func() error { return r.Create(rig.Acme) })
	r.prolonging.Await()
	return r
}

func (r slowRecount) prolong() {
	r.prolonging.Open()
	awaitProlongedLock(r.Shop)
}

// mustFinish lets Counter return, and checks that the lock was still held.
func (r slowRecount) mustFinish() {
	r.counting.Open()
	require.NoError(r.Shop.T, r.done())
	assert.Empty(r.Shop.T, r.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded))
}

func awaitProlongedLock(s *rig.Shop) {
	rig.Eventually(s.T, "a lock is prolonged", func() bool {
		for _, fields := range s.Hashes() {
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
func poll(p *rig.Process, n int) {
	for range n {
		asked := p.HoldAfter("begin")
		asked.Await()
		asked.Open()
	}
}

func TestADeadProcessHoldsTheLockOnlyBriefly(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	dieInRecount(s, hourToCount)
	s.Advance(firstLockLife)
	next := s.Start(hourToCount)
	require.NoError(t, rig.Background(t, func() error { return next.Create(rig.Acme) })())
}

func TestALockAlsoEndsOnTheWallClock(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	dieInRecount(s, func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout, cfg.Timeout = 500*time.Millisecond, time.Second })
	s.Start().MustCreate(rig.Acme, 1)
}

func TestASlowRecountKeepsItsLock(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	slow := startSlowRecount(s)
	slow.prolong()
	s.Advance(time.Hour - time.Minute)

	other := s.Start(hourToCount)
	otherDone := rig.Background(t, func() error { return other.Create(rig.Acme) })
	poll(other, 3)
	slow.mustFinish()
	require.NoError(t, otherDone())
}

func TestProlongingALockIsRetried(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p, counting := s.Start(hourToCount), s.HoldCount()
	p.Once("prolong", func(func() error) error { return rig.ErrSwitchedOff })
	done := rig.Background(t, func() error { return p.Create(rig.Acme) })
	awaitProlongedLock(s)
	counting.Open()
	require.NoError(t, done())
}

func TestAWaitingProcessSeesThatTheLockWasProlonged(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	if s.Mini == nil {
		t.Skip("needs a clock that stands still")
	}
	slow := startSlowRecount(s)
	s.Advance(firstLockLife - time.Millisecond)

	other := s.Start(hourToCount)
	toldOneMillisecond := other.HoldAfter("begin")
	otherDone := rig.Background(t, func() error { return other.Create(rig.Acme) })
	toldOneMillisecond.Await()
	slow.prolong()
	toldOneMillisecond.Open()
	poll(other, 4)

	slow.mustFinish()
	require.NoError(t, otherDone())
}

func TestALateProlongChangesNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	slow := startSlowRecount(s)
	slow.prolong()
	again := slow.Last("prolong")
	changesNothing := func(when string) {
		before := s.Hashes()
		again()
		assert.Equal(t, before, s.Hashes(), when)
	}

	s.Advance(time.Second)
	changesNothing("while its recount runs")
	slow.mustFinish()
	changesNothing("after it")
	s.Flush()
	changesNothing("without the counter")
	dieInRecount(s, hourToCount)
	changesNothing("during another recount")
}
