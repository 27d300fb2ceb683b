package quota_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// A count that misses a row must never be used again, not even while Counter fails.

const briefLease = 20 * time.Millisecond

// briefTimes lets an outage outlast Lease and RefreshEvery on the process's own clock.
func briefTimes(cfg *rediscaps.CountConfig) { cfg.Lease, cfg.RefreshEvery = briefLease, briefLease }

// stayDown keeps an outage going until a retry has failed after briefTimes ran out.
func stayDown(p *rig.Process, req rediscaps.Request) {
	time.Sleep(2 * briefLease)
	for range 2 {
		_, _ = p.Available(context.Background(), req)
	}
}

// awaitNoCount waits until p has no count to go by. Counter must be failing.
func awaitNoCount(p *rig.Process, req rediscaps.Request) {
	p.Shop.T.Helper()
	rig.Eventually(p.Shop.T, "the old count is dropped", func() bool {
		_, err := p.Available(context.Background(), req)
		return err != nil
	})
}

func TestCreatesInALongOutageAreNotForgottenWhenCounterFailsNext(t *testing.T) {
	t.Parallel()
	ann := rig.Acme.With("user", "ann")
	for name, limit := range map[string]rediscaps.Limit{
		"a tenant's cap": rig.Projects(3), "a user's cap": rig.SplitBy(rig.Projects(3), "user"), "a global cap": rig.AsGlobal(rig.Projects(3)),
	} {
		for _, asker := range []string{"the same process", "another process"} {
			t.Run(name+", "+asker, func(t *testing.T) {
				s := rig.NewShop(t, limit)
				cut, other := s.Start(briefTimes), s.Start()
				other.MustCreate(ann, 1)
				cut.SetDown(true)
				cut.MustCreate(ann, 2)
				stayDown(cut, ann)

				s.Table.SetError(rig.ErrDatabase)
				cut.SetDown(false)
				p := cut
				if asker == "another process" {
					p = other
					awaitNoCount(p, ann)
				}
				require.ErrorIs(t, p.Create(ann), rediscaps.ErrUnavailable)

				s.Table.SetError(nil)
				s.Advance(rig.RecheckAfter)
				assert.EqualValues(t, 3, p.MustRefuse(ann).Counter.Used)
			})
		}
	}
}

func TestARefreshInALongOutageIsNotForgotten(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	cut, other := s.Start(s.WithPlans, briefTimes), s.Start(s.WithPlans)
	other.MustCreate(rig.Acme, 1)
	s.SetPlan("acme", 1)
	cut.SetDown(true)
	require.ErrorIs(t, cut.Refresh(t.Context(), rig.Acme), rediscaps.ErrUnavailable)
	stayDown(cut, rig.Acme)
	cut.SetDown(false)
	rig.Eventually(t, "the new plan holds", func() bool { return other.MustAvailable(rig.Acme) == 0 })
}

// eachLoss runs f with a reservation on a cap of 1 that Redis has lost. A recount
// has run since, and then the reservation's row has landed.
func eachLoss(t *testing.T, f func(t *testing.T, holder, other *rig.Process, lost *rediscaps.Reservation)) {
	for kind, limit := range map[string]rediscaps.Limit{"own": rig.Projects(1), "global": rig.AsGlobal(rig.Projects(1))} {
		for name, lose := range map[string]func(*rig.Shop){
			"the lease ran out": func(s *rig.Shop) { s.Advance(rig.Lease + time.Second) },
			"a flush":           func(s *rig.Shop) { s.Flush() },
		} {
			t.Run(kind+", "+name, func(t *testing.T) {
				s := rig.NewShop(t, limit)
				holder, other := s.Start(), s.Start()
				r := holder.MustReserve(rig.Acme)
				lose(s)
				require.EqualValues(t, 1, other.MustAvailable(rig.Acme))
				s.Table.Insert(rig.Acme)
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
			eachLoss(t, func(t *testing.T, holder, other *rig.Process, lost *rediscaps.Reservation) {
				require.NoError(t, end(lost, t.Context()))
				holder.SetDown(true) // Nothing is left to the background.
				other.MustRefuse(rig.Acme)
			})
		})
	}
}

func TestALateCancelThatFindsItsReservationLostForcesARecount(t *testing.T) {
	t.Parallel()
	eachLoss(t, func(t *testing.T, holder, other *rig.Process, lost *rediscaps.Reservation) {
		holder.SetDown(true)
		require.NoError(t, lost.Cancel(t.Context()))
		holder.SetDown(false)
		rig.Eventually(t, "the row is counted", func() bool { return other.MustAvailable(rig.Acme) == 0 })
	})
}

func TestACancelThatIsGivenUpForcesARecount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	holder, other := s.Start(briefTimes), s.Start()
	r := holder.MustReserve(rig.Acme)
	s.Advance(rig.RecheckAfter)
	require.EqualValues(t, 1, other.MustAvailable(rig.Acme))
	s.Table.Insert(rig.Acme)

	holder.SetDown(true)
	require.NoError(t, r.Cancel(t.Context()))
	stayDown(holder, rig.Acme)
	holder.SetDown(false)
	rig.Eventually(t, "the row is counted", func() bool { return other.MustAvailable(rig.Acme) == 0 })
}

func TestCancelOfAGrantFromAnOutageForcesARecountBeforeItReturns(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1))
	holder, other := s.Start(), s.Start()
	holder.SetDown(true)
	r := holder.MustReserve(rig.Acme)
	holder.SetDown(false)
	require.EqualValues(t, 1, holder.MustAvailable(rig.Acme))

	s.Table.Insert(rig.Acme)
	require.NoError(t, r.Cancel(t.Context()))
	holder.SetDown(true)
	other.MustRefuse(rig.Acme)
}

func TestCancelOfALostReservationCreatesNoKey(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(1), rig.Hourly(5), rig.AsGlobal(rig.CapNamed("all", 5)))
	r := s.Start().MustReserve(rig.Acme)
	s.Flush()
	require.NoError(t, r.Cancel(t.Context()))
	assert.Empty(t, s.Keys())
}

func TestCancelOfAHeldReservationKeepsTheCount(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(5))
	p := s.Start()
	require.NoError(t, p.MustReserve(rig.Acme).Cancel(t.Context()))
	p.MustCreate(rig.Acme, 1)
	assert.Equal(t, 1, s.Table.Calls())
}

func TestAnOutageThatTouchesTooManyCountersFailsClosed(t *testing.T) {
	if testing.Short() || rig.RedisBinary() != "" {
		t.Skip("it is slow, and reaches no server")
	}
	// Each request touches many counters, so that few requests are needed.
	const caps, about = 25, 250_000
	var limits []rediscaps.Limit
	for i := range caps {
		limits = append(limits, rig.CapNamed(fmt.Sprint("cap", i), 5))
	}
	p := rig.NewShop(t, limits...).Start(rig.Unobserved,
		rig.WithCounter(func(context.Context, rediscaps.Key) (int64, error) { return 0, nil }))
	p.SetDown(true)
	t.Cleanup(func() {
		_ = p.Client.Close() // That drops what is pending.
		p.SetDown(false)
	})
	tenants := 0
	fillTo := func(counters int) { // Refresh is the cheapest way to leave a count stale.
		for ; tenants*caps < counters; tenants++ {
			require.Error(t, p.Refresh(t.Context(), rediscaps.For(fmt.Sprint(tenants))))
		}
	}

	fillTo(about * 9 / 10)
	p.MustCreate(rig.Acme, 1)
	fillTo(about * 11 / 10)
	require.ErrorIs(t, p.Create(rediscaps.For("late")), rediscaps.ErrUnavailable)
	require.ErrorContains(t, p.Refresh(t.Context(), rediscaps.For("late")), "will not be retried")
}

// Without an observer, lua/reserve.lua reads the fewest fields. Each case here leaves
// Redis showing room that is not there, for a reason that the script must still notice.
func TestACountThatCannotBeTrustedGrantsNothing(t *testing.T) {
	t.Parallel()
	set := func(field, value string) func(*rig.Process) {
		return func(p *rig.Process) {
			require.NoError(t, p.Shop.Admin.HSet(t.Context(), p.Shop.Keys()[0], field, value).Err())
		}
	}
	for name, spoil := range map[string]func(*rig.Process){
		"an old count":            func(p *rig.Process) { p.Shop.Advance(rig.RefreshEvery) },
		"a reset":                 resetAcme,
		"another server":          set("basis", "0badf00d/ 1 0 2"),
		"a count from the future": set("clock", "1"),
		"a negative bound":        set("bound", "-1"),
		"a broken bound":          set("bound", "0.5"),
		"a limit added anew": func(p *rig.Process) {
			require.NoError(t, p.SetLimits([]rediscaps.Limit{everyonesProjects}))
			require.NoError(t, p.SetLimits(p.Shop.Limits))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Projects(2))
			for _, p := range []*rig.Process{s.Start(rig.Unobserved), s.Start(rig.Unobserved, s.WithPlans)} {
				s.Flush()
				s.Table.Delete(rig.Acme.N(2))
				p.MustCreate(rig.Acme, 1)
				s.Table.Insert(rig.Acme)
				spoil(p)
				p.MustRefuse(rig.Acme)
			}
		})
	}
}

func TestAnUnobservedCapKeepsToThePlanAndRecognizesAReplay(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(100))
	s.SetPlan("acme", 3)
	p := s.Start(rig.Unobserved, s.WithPlans)
	p.MustCreate(rig.Acme, 1)
	p.MustReserve(rig.Acme)
	p.Last("reserve")()
	p.MustCreate(rig.Acme, 1)
	assert.EqualValues(t, 1, p.MustRefuse(rig.Acme).Counter.Reserved)
}
