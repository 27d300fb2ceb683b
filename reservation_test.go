package rediscaps_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestTheFirstOfCommitAndCancelWins(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	p := s.start()
	committed, cancelled := p.mustReserve(acme), p.mustReserve(acme)
	c := p.counter(acme, "projects")
	assert.Equal(t, []int64{0, 2, 0}, []int64{c.Used, c.Reserved, c.Available()})

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	s.table.Insert(acme)
	require.NoError(t, committed.Commit(ended))
	require.NoError(t, cancelled.Cancel(ended))

	assert.Empty(t, p.during(func() {
		for _, r := range []*rediscaps.Reservation{committed, cancelled, {}, nil} {
			assert.NoError(t, r.Cancel(t.Context()))
			assert.NoError(t, r.Commit(t.Context()))
			assert.NoError(t, r.CommitN(t.Context(), 1))
			assert.NoError(t, r.Extend(t.Context()))
		}
		assert.NoError(t, new(rediscaps.Reservation).Grow(t.Context(), 1))
		assert.ErrorIs(t, committed.Grow(t.Context(), 1), rediscaps.ErrConfig)
	}))
	c = p.counter(acme, "projects")
	assert.Equal(t, []int64{1, 0}, []int64{c.Used, c.Reserved})
}

func TestCancelAfterACreateThatLandedAdmitsNobody(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	r := p.mustReserve(acme)
	s.table.Insert(acme)
	require.NoError(t, r.Cancel(t.Context()))
	p.mustRefuse(acme)
}

func TestCommitNFreesTheRest(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p := s.start()
	r := p.mustReserve(acme.N(8))
	require.ErrorIs(t, r.CommitN(t.Context(), 9), rediscaps.ErrInvalid)
	require.ErrorIs(t, r.CommitN(t.Context(), -1), rediscaps.ErrInvalid)
	assert.EqualValues(t, 2, p.available(acme), "it is still open")

	s.table.Insert(acme.N(3))
	require.NoError(t, r.CommitN(t.Context(), 3))
	assert.EqualValues(t, 7, p.available(acme))
}

func TestGrowReservesMoreAndRenews(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(10))
	p := s.start()
	r := p.mustReserve(acme.N(0))
	for range 4 {
		require.NoError(t, r.Grow(t.Context(), 2))
		s.advance(lease * 2 / 3)
	}
	require.ErrorIs(t, r.Grow(t.Context(), 3), rediscaps.ErrLimitExceeded)
	require.ErrorIs(t, r.Grow(t.Context(), -1), rediscaps.ErrInvalid)
	assert.EqualValues(t, 8, p.counter(acme, "projects").Reserved)
	assert.Equal(t, 1, reservationsIn(s), "however often it grows")

	s.table.Insert(acme.N(7))
	require.NoError(t, r.CommitN(t.Context(), 7))
	assert.EqualValues(t, 3, p.available(acme))
	assert.Zero(t, reservationsIn(s))
}

func reservationsIn(s *shop) (n int) {
	for _, fields := range s.hashes() {
		for field := range fields {
			if field[:2] == "r:" {
				n++
			}
		}
	}
	return n
}

func TestGrowAfterALostLeaseIsStillCheckedAtCommit(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(4))
	p := s.start()
	r := p.mustReserve(acme.N(2))
	s.flush()
	p.mustCreate(acme, 2)
	require.NoError(t, r.Grow(t.Context(), 2))

	s.table.Insert(acme.N(4))
	require.ErrorIs(t, r.Commit(t.Context()), rediscaps.ErrOverrun)
}

func TestAnAbandonedSlotReturnsAfterItsLease(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	s.advance(time.Second)
	s.start().mustReserve(acme)

	s.advance(lease - 2*time.Second)
	p.mustRefuse(acme)
	s.advance(2 * time.Second) // Less than RecheckAfter, so it is the lease that counts.
	p.mustCreate(acme, 1)
}

func TestThousandsOfAbandonedSlotsAreSweptInPages(t *testing.T) {
	t.Parallel()
	const n = 2000
	s := newShop(t, projects(n))
	p := s.start(unobserved)
	require.Equal(t, n, granted(t, together(n, func(int) error {
		_, err := p.Reserve(t.Context(), acme)
		return err
	})))
	s.advance(lease)
	assert.EqualValues(t, n, p.available(acme))
	assert.Zero(t, reservationsIn(s))
}

func TestExtendKeepsTheSlotButNeverBringsItBack(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	r := p.mustReserve(acme)
	for range 40 { // Longer than a counter lives by itself.
		s.advance(lease * 2 / 3)
		require.NoError(t, r.Extend(t.Context()))
	}
	p.mustRefuse(acme)

	s.advance(lease)
	p.mustCreate(acme, 1)
	require.ErrorIs(t, r.Extend(t.Context()), rediscaps.ErrLeaseLost)
	assert.Zero(t, reservationsIn(s))

	s.flush()
	require.ErrorIs(t, r.Extend(t.Context()), rediscaps.ErrLeaseLost)
	require.NoError(t, r.Cancel(t.Context()))
	assert.Empty(t, s.keys())
}

func TestACreateThatOutlivesItsLease(t *testing.T) {
	t.Parallel()
	for name, taken := range map[string]bool{"finds its slot free": false, "finds its slot taken": true} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(1))
			p := s.start()
			r := p.mustReserve(acme)
			s.advance(lease)
			require.EqualValues(t, 1, p.available(acme))
			if taken {
				p.mustCreate(acme, 1)
			}
			s.table.Insert(acme)

			if err := r.Commit(t.Context()); taken {
				require.ErrorIs(t, err, rediscaps.ErrOverrun)
			} else {
				require.NoError(t, err)
			}
			p.mustRefuse(acme)
		})
	}
}

func TestDoRenewsTheLeaseOfASlowCreate(t *testing.T) {
	t.Parallel()
	const short = 1500 * time.Millisecond
	s := newShop(t, projects(1))
	withLease := func(cfg *rediscaps.CountConfig) { cfg.Lease, cfg.RecheckAfter = short, time.Millisecond }
	slow, rival := s.start(withLease), s.start(withLease)
	require.EqualValues(t, 1, slow.available(acme))

	renewing := slow.holdBefore("extend")
	require.NoError(t, slow.Do(t.Context(), acme, func(context.Context) error {
		renewing.await()
		s.advance(short) // The first lease is over, though nobody has dropped it.
		renewing.open()
		eventually(t, "a renewal", func() bool { return len(slow.events.of(rediscaps.OpExtend, rediscaps.OutcomeOK)) > 0 })
		rival.mustRefuse(acme)
		next := slow.holdBefore("extend")
		next.await() // And they go on.
		next.open()
		return nil
	}))
}

func TestDoReturnsTheResultOfACreateThatOverran(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start()
	require.NoError(t, p.Do(t.Context(), acme, func(context.Context) error {
		s.flush()
		p.mustCreate(acme, 1)
		s.table.Insert(acme)
		return nil
	}))
	overruns := p.events.of(rediscaps.OpCommit, rediscaps.OutcomeOverrun)
	require.Len(t, overruns, 1)
	assert.EqualValues(t, 2, overruns[0].Counter.Used)
}

func TestTheCommitOfALostReservationThatCannotRecount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(2))
	p := s.start()
	r := p.mustReserve(acme)
	s.flush()
	p.mustCreate(acme, 1)
	s.table.Insert(acme)

	s.table.SetError(errDatabase)
	err := r.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, errDatabase)

	s.table.SetError(nil)
	p.mustRefuse(acme) // The count that missed it is not used again.
}

func TestCommandsThatRunTwiceChangeNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p := s.start()
	p.mustCreate(acme, 1)

	r := p.mustReserve(acme)
	p.last("reserve")()
	require.NoError(t, r.Grow(t.Context(), 1))
	p.last("extend")()
	assert.EqualValues(t, 2, p.counter(acme, "projects").Reserved)

	s.table.Insert(acme.N(2))
	require.NoError(t, r.Commit(t.Context()))
	p.last("settle")()
	p.last("extend")()
	c := p.counter(acme, "projects")
	assert.Equal(t, []int64{3, 0}, []int64{c.Used, c.Reserved})

	// A reserve that comes again after its commit holds a slot, for one lease.
	p.last("reserve")()
	assert.EqualValues(t, 1, p.available(acme))
	s.advance(lease)
	assert.EqualValues(t, 2, p.available(acme))
}

func TestTheCommitOfALostReservationKeepsItsCallersDeadline(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	p := s.start(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour })
	r := p.mustReserve(acme)
	s.flush()
	s.holdCount()

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	err := background(t, func() error { return r.Commit(ctx) })()
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}
