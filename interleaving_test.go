package rediscaps_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	miniserver "github.com/alicebob/miniredis/v2/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// Each of these broke an earlier form of the protocol. docs/protocol.md tells them.

// startHeldRecount has p recount acme's warm counter, and stops it once Counter
// has read the table. Grants go on meanwhile, since the count is not old enough
// to stop them.
func startHeldRecount(p *process, itsRecheckAfter time.Duration) (finish func()) {
	counting := p.shop.holdCount()
	p.shop.advance(itsRecheckAfter)
	refused := background(p.shop.t, func() error { return p.create(acme.N(1000)) })
	counting.await()
	return func() {
		counting.open()
		require.ErrorIs(p.shop.t, refused(), rediscaps.ErrLimitExceeded)
	}
}

func TestALateBeginAndFinishCannotRestoreAnOldCount(t *testing.T) {
	t.Parallel()
	for name, between := range map[string]func(*process){
		"at once":               func(*process) {},
		"after a flush":         func(p *process) { p.shop.flush() },
		"after another's Reset": func(p *process) { require.NoError(t, p.Refresh(t.Context(), acme)); resetAcme(p) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(1))
			recounter, a := s.start(), s.start()
			require.EqualValues(t, 1, recounter.available(acme))

			finish := startHeldRecount(recounter, recheckAfter) // Begin; read 0
			a.mustCreate(acme, 1)
			finish()
			beginAgain, finishAgain := recounter.last("begin"), recounter.last("finish")
			between(a)
			beginAgain()
			finishAgain()

			s.advance(2 * patience) // A late Begin may hold the lock until its deadline.
			a.mustRefuse(acme)
		})
	}
}

func resetAcme(p *process) {
	require.NoError(p.shop.t, p.Reset(context.Background(), shopKey("projects", "acme")))
}

// restartable returns a server, and a function that takes a snapshot of it. That
// in turn returns a function that restarts the server from the snapshot.
func restartable(t *testing.T) (*server, func() (restart func())) {
	if redisBinary() != "" {
		s := ownServer(t)
		return s, func() func() {
			require.NoError(t, s.proc.Do("SAVE").Err())
			return func() { require.NoError(t, s.proc.Restart()) }
		}
	}
	s := newServer(t)
	newIdentity := fakeIdentity(s.mini)
	return s, func() func() {
		key := s.keys()[0]
		fields, ttl := s.hashes()[key], s.mini.TTL(key)
		return func() {
			s.flush()
			require.NoError(t, s.admin.HSet(t.Context(), key, fields).Err())
			s.mini.SetTTL(key, ttl)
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
	s := shopOn(server, projects(1))
	recounter, a := s.start(), s.start()
	require.EqualValues(t, 1, recounter.available(acme))

	finish := startHeldRecount(recounter, recheckAfter) // Begin; read 0
	restart := snapshot()
	a.mustCreate(acme, 1)
	restart()
	finish()

	a.mustRefuse(acme)
	assert.Len(t, recounter.events.of(rediscaps.OpRecount, rediscaps.OutcomeDiscarded), 1)
}

func TestACountFromBeforeARestartIsNotTrusted(t *testing.T) {
	t.Parallel()
	server, snapshot := restartable(t)
	p := shopOn(server, projects(2)).start()
	p.mustCreate(acme, 1)
	restart := snapshot()
	p.mustCreate(acme, 1)
	restart()
	p.mustRefuse(acme)
}

func TestRefreshOutlastsARecountThatReadTheOldPlan(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	recounter, billing := s.start(s.withPlans), s.start(s.withPlans)
	billing.mustCreate(acme, 1)

	finish := startHeldRecount(recounter, recheckAfter) // It has read the limit 2.
	s.setPlan("acme", 1)
	refreshed := billing.startRefresh(t.Context())
	finish()
	require.NoError(t, refreshed())

	assert.EqualValues(t, 1, billing.mustRefuse(acme).Counter.Max)
}

func TestADeleteThatRacesWithARecountIsNotSubtractedTwice(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	p := s.start()
	p.mustCreate(acme, 2)

	s.table.Delete(acme)
	require.NoError(t, p.Refresh(t.Context(), acme))
	require.NoError(t, p.Release(t.Context(), acme))

	p.mustCreate(acme, 1)
	p.mustRefuse(acme)
}

func TestCreatesCountedTwiceComeFreeWhenTheyCommit(t *testing.T) {
	t.Parallel()
	for name, check := range map[string]func(*process){
		"Available": func(p *process) { assert.EqualValues(t, 5, p.available(acme)) },
		"Reserve":   func(p *process) { p.mustCreate(acme, 5) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(10))
			p := s.start()
			var landed []*rediscaps.Reservation
			for range 5 {
				landed = append(landed, p.mustReserve(acme))
				s.table.Insert(acme)
			}
			require.NoError(t, p.Refresh(t.Context(), acme))
			calls := s.table.Calls()
			assert.Positive(t, p.mustRefuse(acme).RetryAfter, "the refusal rests on creates in flight")
			assert.Equal(t, calls, s.table.Calls(), "which no recount can tell apart yet")

			for _, r := range landed {
				require.NoError(t, r.Commit(t.Context()))
			}
			check(p)
		})
	}
}

func TestTheCommitOfALostReservationCountsOtherReservationsToo(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	a := p.mustReserve(acme)
	s.flush()
	b := p.mustReserve(acme)

	s.table.Insert(acme) // A lands, and the count of 1 alone looks fine.
	err := a.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.NotErrorIs(t, err, rediscaps.ErrUnavailable)

	s.table.Insert(acme)
	require.NoError(t, b.Commit(t.Context()))
}
