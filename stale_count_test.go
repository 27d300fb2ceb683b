package rediscaps_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// A count that misses a row must never be used again, not even while Counter fails.

const briefLease = 20 * time.Millisecond

// briefTimes lets an outage outlast Lease and RefreshEvery on the process's own clock.
func briefTimes(cfg *rediscaps.CountConfig) { cfg.Lease, cfg.RefreshEvery = briefLease, briefLease }

// stayDown keeps an outage going until a retry has failed after briefTimes ran out.
func (p *process) stayDown(req rediscaps.Request) {
	time.Sleep(2 * briefLease)
	for range 2 {
		_, _ = p.Available(context.Background(), req)
	}
}

// awaitNoCount waits until p has no count to go by. Counter must be failing.
func (p *process) awaitNoCount(req rediscaps.Request) {
	p.shop.t.Helper()
	eventually(p.shop.t, "the old count is dropped", func() bool {
		_, err := p.Available(context.Background(), req)
		return err != nil
	})
}

func TestCreatesInALongOutageAreNotForgottenWhenCounterFailsNext(t *testing.T) {
	t.Parallel()
	ann := acme.With("user", "ann")
	for name, limit := range map[string]rediscaps.Limit{
		"a tenant's cap": projects(3), "a user's cap": splitBy(projects(3), "user"), "a global cap": asGlobal(projects(3)),
	} {
		for _, asker := range []string{"the same process", "another process"} {
			t.Run(name+", "+asker, func(t *testing.T) {
				s := newShop(t, limit)
				cut, other := s.start(briefTimes), s.start()
				other.mustCreate(ann, 1)
				cut.setDown(true)
				cut.mustCreate(ann, 2)
				cut.stayDown(ann)

				s.table.SetError(errDatabase)
				cut.setDown(false)
				p := cut
				if asker == "another process" {
					p = other
					p.awaitNoCount(ann)
				}
				require.ErrorIs(t, p.create(ann), rediscaps.ErrUnavailable)

				s.table.SetError(nil)
				s.advance(recheckAfter)
				assert.EqualValues(t, 3, p.mustRefuse(ann).Counter.Used)
			})
		}
	}
}

func TestARefreshInALongOutageIsNotForgotten(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	cut, other := s.start(s.withPlans, briefTimes), s.start(s.withPlans)
	other.mustCreate(acme, 1)
	s.setPlan("acme", 1)
	cut.setDown(true)
	require.ErrorIs(t, cut.Refresh(t.Context(), acme), rediscaps.ErrUnavailable)
	cut.stayDown(acme)
	cut.setDown(false)
	eventually(t, "the new plan holds", func() bool { return other.available(acme) == 0 })
}

// eachLoss runs f with a reservation on a cap of 1 that Redis has lost. A recount
// has run since, and then the reservation's row has landed.
func eachLoss(t *testing.T, f func(t *testing.T, holder, other *process, lost *rediscaps.Reservation)) {
	for kind, limit := range map[string]rediscaps.Limit{"own": projects(1), "global": asGlobal(projects(1))} {
		for name, lose := range map[string]func(*shop){
			"the lease ran out": func(s *shop) { s.advance(lease + time.Second) },
			"a flush":           func(s *shop) { s.flush() },
		} {
			t.Run(kind+", "+name, func(t *testing.T) {
				s := newShop(t, limit)
				holder, other := s.start(), s.start()
				r := holder.mustReserve(acme)
				lose(s)
				require.EqualValues(t, 1, other.available(acme))
				s.table.Insert(acme)
				f(t, holder, other, r)
			})
		}
	}
}

func TestCancelOfALostReservationForcesARecountBeforeItReturns(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*rediscaps.Reservation, context.Context) error{
		"Cancel":     (*rediscaps.Reservation).Cancel,
		"CommitN(0)": func(r *rediscaps.Reservation, ctx context.Context) error { return r.CommitN(ctx, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			eachLoss(t, func(t *testing.T, holder, other *process, lost *rediscaps.Reservation) {
				require.NoError(t, end(lost, t.Context()))
				holder.setDown(true) // Nothing is left to the background.
				other.mustRefuse(acme)
			})
		})
	}
}

func TestALateCancelThatFindsItsReservationLostForcesARecount(t *testing.T) {
	t.Parallel()
	eachLoss(t, func(t *testing.T, holder, other *process, lost *rediscaps.Reservation) {
		holder.setDown(true)
		require.NoError(t, lost.Cancel(t.Context()))
		holder.setDown(false)
		eventually(t, "the row is counted", func() bool { return other.available(acme) == 0 })
	})
}

func TestACancelThatIsGivenUpForcesARecount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	holder, other := s.start(briefTimes), s.start()
	r := holder.mustReserve(acme)
	s.advance(recheckAfter)
	require.EqualValues(t, 1, other.available(acme))
	s.table.Insert(acme)

	holder.setDown(true)
	require.NoError(t, r.Cancel(t.Context()))
	holder.stayDown(acme)
	holder.setDown(false)
	eventually(t, "the row is counted", func() bool { return other.available(acme) == 0 })
}

func TestCancelOfAGrantFromAnOutageForcesARecountBeforeItReturns(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1))
	holder, other := s.start(), s.start()
	holder.setDown(true)
	r := holder.mustReserve(acme)
	holder.setDown(false)
	require.EqualValues(t, 1, holder.available(acme))

	s.table.Insert(acme)
	require.NoError(t, r.Cancel(t.Context()))
	holder.setDown(true)
	other.mustRefuse(acme)
}

func TestCancelOfALostReservationCreatesNoKey(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(1), hourly(5), asGlobal(capNamed("all", 5)))
	r := s.start().mustReserve(acme)
	s.flush()
	require.NoError(t, r.Cancel(t.Context()))
	assert.Empty(t, s.keys())
}

func TestCancelOfAHeldReservationKeepsTheCount(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(5))
	p := s.start()
	require.NoError(t, p.mustReserve(acme).Cancel(t.Context()))
	p.mustCreate(acme, 1)
	assert.Equal(t, 1, s.table.Calls())
}

func TestAnOutageThatTouchesTooManyCountersFailsClosed(t *testing.T) {
	if testing.Short() || redisBinary() != "" {
		t.Skip("it is slow, and reaches no server")
	}
	// Each request touches many counters, so that few requests are needed.
	const caps, about = 25, 250_000
	var limits []rediscaps.Limit
	for i := range caps {
		limits = append(limits, capNamed(fmt.Sprint("cap", i), 5))
	}
	p := newShop(t, limits...).start(unobserved,
		withCounter(func(context.Context, rediscaps.Key) (int64, error) { return 0, nil }))
	p.setDown(true)
	t.Cleanup(func() {
		_ = p.client.Close() // That drops what is pending.
		p.setDown(false)
	})
	tenants := 0
	fillTo := func(counters int) { // Refresh is the cheapest way to leave a count stale.
		for ; tenants*caps < counters; tenants++ {
			require.Error(t, p.Refresh(t.Context(), rediscaps.For(fmt.Sprint(tenants))))
		}
	}

	fillTo(about * 9 / 10)
	p.mustCreate(acme, 1)
	fillTo(about * 11 / 10)
	require.ErrorIs(t, p.create(rediscaps.For("late")), rediscaps.ErrUnavailable)
	require.ErrorContains(t, p.Refresh(t.Context(), rediscaps.For("late")), "will not be retried")
}
