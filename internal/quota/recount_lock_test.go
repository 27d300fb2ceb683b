package quota_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	miniserver "github.com/alicebob/miniredis/v2/server"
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

// Each of these broke an earlier form of the protocol. docs/protocol.md tells them.

// startHeldRecount has p recount acme's warm counter, and stops it once Counter
// has read the table. Grants go on meanwhile, since the count is not old enough
// to stop them.
func startHeldRecount(p *rig.Process, itsRecheckAfter time.Duration) (finish func()) {
	counting := p.Shop.HoldCount()
	p.Shop.Advance(itsRecheckAfter)
	refused := rig.Background(p.Shop.T, func() error { return p.Create(rig.Acme.N(1000)) })
	counting.Await()
	return func() {
		counting.Open()
		require.ErrorIs(p.Shop.T, refused(), rediscaps.ErrLimitExceeded)
	}
}

func TestALateBeginAndFinishCannotRestoreAnOldCount(t *testing.T) {
	t.Parallel()
	for name, between := range map[string]func(*rig.Process){
		"at once":               func(*rig.Process) {},
		"after a flush":         func(p *rig.Process) { p.Shop.Flush() },
		"after another's Reset": func(p *rig.Process) { require.NoError(t, p.Refresh(t.Context(), rig.Acme)); resetAcme(p) },
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(1))
			recounter, a := s.Start(), s.Start()
			require.EqualValues(t, 1, recounter.MustAvailable(rig.Acme))

			finish := startHeldRecount(recounter, rig.RecheckAfter) // Begin; read 0
			a.MustCreate(rig.Acme, 1)
			finish()
			beginAgain, finishAgain := recounter.Last("begin"), recounter.Last("finish")
			between(a)
			beginAgain()
			finishAgain()

			s.Advance(2 * rig.Patience) // A late Begin may hold the lock until its deadline.
			a.MustRefuse(rig.Acme)
		})
	}
}

func resetAcme(p *rig.Process) {
	require.NoError(p.Shop.T, p.Reset(context.Background(), rig.ShopKey("projects", "acme")))
}

// restartable returns a server, and a function that takes a snapshot of it. That
// in turn returns a function that restarts the server from the snapshot.
func restartable(t *testing.T) (*rig.Server, func() (restart func())) {
	if rig.RedisBinary() != "" {
		s := rig.OwnServer(t)
		return s, func() func() {
			require.NoError(t, s.Proc.Do("SAVE").Err())
			return func() { require.NoError(t, s.Proc.Restart()) }
		}
	}
	s := rig.NewServer(t)
	newIdentity := fakeIdentity(s.Mini)
	return s, func() func() {
		key := s.Keys()[0]
		fields, ttl := s.Hashes()[key], s.Mini.TTL(key)
		return func() {
			s.Flush()
			require.NoError(t, s.Admin.HSet(t.Context(), key, fields).Err())
			s.Mini.SetTTL(key, ttl)
			newIdentity()
		}
	}
}

// fakeIdentity gives miniredis the INFO replication that it lacks.
func fakeIdentity(mini *miniredis.Miniredis) (change func()) {
	var changes atomic.Int32
	mini.Server().SetPreHook(func(peer *miniserver.Peer, command string, _ ...string) bool {
		if command != "INFO" {
			return false
		}
		peer.WriteBulk("master_replid:" + strings.Repeat(string('0'+changes.Load()), 40) + "\r\n")
		return true
	})
	return func() { changes.Add(1) }
}

func TestAFinishAfterARestartIsDiscarded(t *testing.T) {
	t.Parallel()
	server, snapshot := restartable(t)
	s := rig.ShopOn(server, rig.Projects(1))
	recounter, a := s.Start(), s.Start()
	require.EqualValues(t, 1, recounter.MustAvailable(rig.Acme))

	finish := startHeldRecount(recounter, rig.RecheckAfter) // Begin; read 0
	restart := snapshot()
	a.MustCreate(rig.Acme, 1)
	restart()
	finish()

	a.MustRefuse(rig.Acme)
	assert.Len(t, recounter.Events.Of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded), 1)
}

func TestACountFromBeforeARestartIsNotTrusted(t *testing.T) {
	t.Parallel()
	server, snapshot := restartable(t)
	p := rig.ShopOn(server, rig.Projects(2)).Start()
	p.MustCreate(rig.Acme, 1)
	restart := snapshot()
	p.MustCreate(rig.Acme, 1)
	restart()
	p.MustRefuse(rig.Acme)
}

func TestRefreshOutlastsARecountThatReadTheOldPlan(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	recounter, billing := s.Start(s.WithPlans), s.Start(s.WithPlans)
	billing.MustCreate(rig.Acme, 1)

	finish := startHeldRecount(recounter, rig.RecheckAfter) // It has read the limit 2.
	s.SetPlan("acme", 1)
	refreshed := startRefresh(t.Context(), billing)
	finish()
	require.NoError(t, refreshed())

	assert.EqualValues(t, 1, billing.MustRefuse(rig.Acme).Counter.Max)
}

func TestADeleteThatRacesWithARecountIsNotSubtractedTwice(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	p := s.Start()
	p.MustCreate(rig.Acme, 2)

	s.Table.Delete(rig.Acme)
	require.NoError(t, p.Refresh(t.Context(), rig.Acme))
	require.NoError(t, p.Release(t.Context(), rig.Acme))

	p.MustCreate(rig.Acme, 1)
	p.MustRefuse(rig.Acme)
}

func TestCreatesCountedTwiceComeFreeWhenTheyCommit(t *testing.T) {
	t.Parallel()
	for name, check := range map[string]func(*rig.Process){
		"Available": func(p *rig.Process) { assert.EqualValues(t, 5, p.MustAvailable(rig.Acme)) },
		"Reserve":   func(p *rig.Process) { p.MustCreate(rig.Acme, 5) },
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(10))
			p := s.Start()
			var landed []*rediscaps.Reservation
			for range 5 {
				landed = append(landed, p.MustReserve(rig.Acme))
				s.Table.Insert(rig.Acme)
			}
			require.NoError(t, p.Refresh(t.Context(), rig.Acme))
			calls := s.Table.Calls()
			assert.Positive(t, p.MustRefuse(rig.Acme).RetryAfter, "the refusal rests on creates in flight")
			assert.Equal(t, calls, s.Table.Calls(), "which no recount can tell apart yet")

			for _, r := range landed {
				require.NoError(t, r.Commit(t.Context()))
			}
			check(p)
		})
	}
}

func TestTheCommitOfALostReservationCountsOtherReservationsToo(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	a := p.MustReserve(rig.Acme)
	s.Flush()
	b := p.MustReserve(rig.Acme)

	s.Table.Insert(rig.Acme) // A lands, and the count of 1 alone looks fine.
	err := a.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.NotErrorIs(t, err, rediscaps.ErrUnavailable)

	s.Table.Insert(rig.Acme)
	require.NoError(t, b.Commit(t.Context()))
}
