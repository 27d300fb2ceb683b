package quota_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestTheFirstOfCommitAndCancelWins(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	p := s.Start()
	committed, cancelled := p.MustReserve(rig.Acme), p.MustReserve(rig.Acme)
	c := p.CounterOf(rig.Acme, "projects")
	assert.Equal(t, []int64{0, 2, 0}, []int64{c.Used, c.Reserved, c.Available()})

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	s.Table.Insert(rig.Acme)
	require.NoError(t, committed.Commit(ended))
	require.NoError(t, cancelled.Cancel(ended))

	assert.Empty(t, p.During(func() {
		for _, r := range []*rediscaps.Reservation{committed, cancelled, {}, nil} {
			assert.NoError(t, r.Cancel(t.Context()))
			assert.NoError(t, r.Commit(t.Context()))
			assert.NoError(t, r.CommitN(t.Context(), 1))
			assert.NoError(t, r.Extend(t.Context()))
		}
		assert.NoError(t, new(rediscaps.Reservation).Grow(t.Context(), 1))
		assert.ErrorIs(t, committed.Grow(t.Context(), 1), rediscaps.ErrConfig)
	}))
	c = p.CounterOf(rig.Acme, "projects")
	assert.Equal(t, []int64{1, 0}, []int64{c.Used, c.Reserved})
}

func TestCancelAfterACreateThatLandedAdmitsNobody(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	r := p.MustReserve(rig.Acme)
	s.Table.Insert(rig.Acme)
	require.NoError(t, r.Cancel(t.Context()))
	p.MustRefuse(rig.Acme)
}

func TestCommitNFreesTheRest(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p := s.Start()
	r := p.MustReserve(rig.Acme.N(8))
	require.ErrorIs(t, r.CommitN(t.Context(), 9), rediscaps.ErrInvalid)
	require.ErrorIs(t, r.CommitN(t.Context(), -1), rediscaps.ErrInvalid)
	assert.EqualValues(t, 2, p.MustAvailable(rig.Acme), "it is still open")

	s.Table.Insert(rig.Acme.N(3))
	require.NoError(t, r.CommitN(t.Context(), 3))
	assert.EqualValues(t, 7, p.MustAvailable(rig.Acme))
}

func TestGrowReservesMoreAndRenews(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(10))
	p := s.Start()
	r := p.MustReserve(rig.Acme.N(0))
	for range 4 {
		require.NoError(t, r.Grow(t.Context(), 2))
		s.Advance(rig.Lease * 2 / 3)
	}
	require.ErrorIs(t, r.Grow(t.Context(), 3), rediscaps.ErrLimitExceeded)
	require.ErrorIs(t, r.Grow(t.Context(), -1), rediscaps.ErrInvalid)
	assert.EqualValues(t, 8, p.CounterOf(rig.Acme, "projects").Reserved)
	assert.Equal(t, 1, rig.ReservationsIn(s), "however often it grows")

	s.Table.Insert(rig.Acme.N(7))
	require.NoError(t, r.CommitN(t.Context(), 7))
	assert.EqualValues(t, 3, p.MustAvailable(rig.Acme))
	assert.Zero(t, rig.ReservationsIn(s))
}

func TestGrowAfterALostLeaseIsStillCheckedAtCommit(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(4))
	p := s.Start()
	r := p.MustReserve(rig.Acme.N(2))
	s.Flush()
	p.MustCreate(rig.Acme, 2)
	require.NoError(t, r.Grow(t.Context(), 2))

	s.Table.Insert(rig.Acme.N(4))
	require.ErrorIs(t, r.Commit(t.Context()), rediscaps.ErrOverrun)
}

func TestAnAbandonedSlotReturnsAfterItsLease(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	s.Advance(time.Second)
	s.Start().MustReserve(rig.Acme)

	s.Advance(rig.Lease - 2*time.Second)
	p.MustRefuse(rig.Acme)
	s.Advance(2 * time.Second) // Less than RecheckAfter, so it is the lease that counts.
	p.MustCreate(rig.Acme, 1)
}

func TestThousandsOfAbandonedSlotsAreSweptInPages(t *testing.T) {
	t.Parallel()
	const n = 2000
	s := rig.NewShop(t, rig.Projects(n))
	p := s.Start(rig.Unobserved)
	require.Equal(t, n, rig.Granted(t, rig.Together(n, func(int) error {
		_, err := p.Reserve(t.Context(), rig.Acme)
		return err
	})))
	s.Advance(rig.Lease)
	assert.EqualValues(t, n, p.MustAvailable(rig.Acme))
	assert.Zero(t, rig.ReservationsIn(s))
}

func TestExtendKeepsTheSlotButNeverBringsItBack(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	r := p.MustReserve(rig.Acme)
	for range 40 { // Longer than a counter lives by itself.
		s.Advance(rig.Lease * 2 / 3)
		require.NoError(t, r.Extend(t.Context()))
	}
	p.MustRefuse(rig.Acme)

	s.Advance(rig.Lease)
	p.MustCreate(rig.Acme, 1)
	require.ErrorIs(t, r.Extend(t.Context()), rediscaps.ErrLeaseLost)
	assert.Zero(t, rig.ReservationsIn(s))

	s.Flush()
	require.ErrorIs(t, r.Extend(t.Context()), rediscaps.ErrLeaseLost)
	require.NoError(t, r.Cancel(t.Context()))
	assert.Empty(t, s.Keys())
}

func TestACreateThatOutlivesItsLease(t *testing.T) {
	t.Parallel()
	for name, taken := range map[string]bool{"finds its slot free": false, "finds its slot taken": true} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(1))
			p := s.Start()
			r := p.MustReserve(rig.Acme)
			s.Advance(rig.Lease)
			require.EqualValues(t, 1, p.MustAvailable(rig.Acme))
			if taken {
				p.MustCreate(rig.Acme, 1)
			}
			s.Table.Insert(rig.Acme)

			if err := r.Commit(t.Context()); taken {
				require.ErrorIs(t, err, rediscaps.ErrOverrun)
			} else {
				require.NoError(t, err)
			}
			p.MustRefuse(rig.Acme)
		})
	}
}

func TestDoRenewsTheLeaseOfASlowCreate(t *testing.T) {
	t.Parallel()
	const short = 1500 * time.Millisecond
	s := rig.NewShop(t, rig.Projects(1))
	withLease := func(cfg *rediscaps.CountConfig) { cfg.Lease, cfg.RecheckAfter = short, time.Millisecond }
	slow, rival := s.Start(withLease), s.Start(withLease)
	require.EqualValues(t, 1, slow.MustAvailable(rig.Acme))

	renewing := slow.HoldBefore("extend")
	require.NoError(t, slow.Do(t.Context(), rig.Acme, func(context.Context) error {
		renewing.Await()
		s.Advance(short) // The first lease is over, though nobody has dropped it.
		renewing.Open()
		rig.Eventually(t, "a renewal", func() bool { return len(slow.Events.Of(rediscaps.OpExtend, rediscaps.OutcomeOK)) > 0 })
		rival.MustRefuse(rig.Acme)
		next := slow.HoldBefore("extend")
		next.Await() // And they go on.
		next.Open()
		return nil
	}))
}

func TestDoReturnsTheResultOfACreateThatOverran(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start()
	require.NoError(t, p.Do(t.Context(), rig.Acme, func(context.Context) error {
		s.Flush()
		p.MustCreate(rig.Acme, 1)
		s.Table.Insert(rig.Acme)
		return nil
	}))
	overruns := p.Events.Of(rediscaps.OpCommit, rediscaps.OutcomeOverrun)
	require.Len(t, overruns, 1)
	assert.EqualValues(t, 2, overruns[0].Counter.Used)
}

func TestTheCommitOfALostReservationThatCannotRecount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(2))
	p := s.Start()
	r := p.MustReserve(rig.Acme)
	s.Flush()
	p.MustCreate(rig.Acme, 1)
	s.Table.Insert(rig.Acme)

	s.Table.SetError(rig.ErrDatabase)
	err := r.Commit(t.Context())
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorIs(t, err, rediscaps.ErrUnavailable)
	require.ErrorIs(t, err, rig.ErrDatabase)

	s.Table.SetError(nil)
	p.MustRefuse(rig.Acme) // The count that missed it is not used again.
}

func TestCommandsThatRunTwiceChangeNothing(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start()
	p.MustCreate(rig.Acme, 1)

	r := p.MustReserve(rig.Acme)
	p.Last("reserve")()
	require.NoError(t, r.Grow(t.Context(), 1))
	p.Last("extend")()
	assert.EqualValues(t, 2, p.CounterOf(rig.Acme, "projects").Reserved)

	s.Table.Insert(rig.Acme.N(2))
	require.NoError(t, r.Commit(t.Context()))
	p.Last("settle")()
	p.Last("extend")()
	c := p.CounterOf(rig.Acme, "projects")
	assert.Equal(t, []int64{3, 0}, []int64{c.Used, c.Reserved})

	// A reserve that comes again after its commit holds a slot, for one lease.
	p.Last("reserve")()
	assert.EqualValues(t, 1, p.MustAvailable(rig.Acme))
	s.Advance(rig.Lease)
	assert.EqualValues(t, 2, p.MustAvailable(rig.Acme))
}

func TestTheCommitOfALostReservationKeepsItsCallersDeadline(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	p := s.Start(func(cfg *rediscaps.CountConfig) { cfg.CallbackTimeout = time.Hour })
	r := p.MustReserve(rig.Acme)
	s.Flush()
	s.HoldCount()

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	err := rig.Background(t, func() error { return r.Commit(ctx) })()
	require.ErrorIs(t, err, rediscaps.ErrOverrun)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}
