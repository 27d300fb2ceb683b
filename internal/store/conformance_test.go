package store_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

// These tests are what package quota relies on, from any Store.

func TestEveryKindGrantsExactlyItsLimit(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		for _, kind := range kinds {
			c := r.ready(kind, 5)
			r.grant(c, 3)
			r.refuse(c, 3)
			last := r.grant(c, 2)
			assert.EqualValues(t, 5, last.Usage.Used+last.Usage.Reserved, kind.Name)
			assert.Equal(t, kind.Leased, last.Ticket.Leased, kind.Name)
			r.refuse(c, 0)

			r.end(last, store.Rollback, 0)
			r.grant(c, 2)
		}
	})
}

func TestARefusalByOneCounterTakesNothingFromTheOthers(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		var all []store.Counter
		for _, kind := range kinds {
			all = append(all, r.ready(kind, 1))
		}
		for _, full := range all {
			claim := r.grant(full, 1)
			_, granted := r.reserve(1, false, all...)
			require.False(t, granted)
			r.end(claim, store.Rollback, 0)
		}
		_, granted := r.reserve(1, false, all...)
		assert.True(t, granted)
	})
}

func TestNothingIsGrantedWithoutARecentRecount(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.counter(store.Cap, 5)
		assert.Zero(t, r.refuse(c, 1).LastRecount)
		r.recount(c, 5, 0)
		assert.Nil(t, r.grant(c, 1).State)

		r.advance(refresh - tick)
		assert.NotNil(t, r.grant(c, 1).State, "it is time to recount ahead")
		r.advance(tick)
		old := r.refuse(c, 1)

		claims := []store.Claim{{Counter: c, Amount: 1, FreshAfter: old.LastRecount - 1}}
		granted, err := r.Reserve(t.Context(), claims, store.ReserveOptions{})
		require.NoError(t, err)
		assert.True(t, granted, "the caller accepts that recount")
	})
}

func TestOnlyARecountFreesACap(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.ready(store.Cap, 3)
		r.end(r.grant(c, 1), store.Commit, 1)
		require.NoError(t, r.Release(t.Context(), []store.Claim{{Counter: c, Amount: 1}}))
		r.end(r.grant(c, 1), store.Commit, 0)
		abandoned := r.grant(c, 1)
		r.advance(lease)
		require.NoError(t, r.Sweep(t.Context(), c, true))

		assert.EqualValues(t, 3, r.refuse(c, 1).Slack())
		assert.True(t, r.end(abandoned, store.Commit, 1).Lost)
		r.recount(c, 3, 0)
		r.grant(c, 3)
	})
}

func TestWhatEndsDuringARecountIsAddedToIt(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.ready(store.Cap, 5)
		early := r.grant(c, 1)
		lock := r.begin(c)
		r.end(early, store.Commit, 1)
		r.end(r.grant(c, 2), store.Commit, 2)
		r.finish(c, lock, 5, 0) // It read the table before either landed.
		assert.Equal(t, [2]int64{3, 0}, r.taken(c))
	})
}

func TestARecountThatLostItsLockStoresNothing(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.counter(store.Cap, 5)
		slow := r.begin(c)
		require.NoError(t, r.ProlongRecount(t.Context(), c, slow.Serial, 3*tick))
		r.advance(2 * tick)
		assert.Equal(t, store.Busy, r.begin(c).Status)
		r.advance(tick)
		next := r.begin(c)
		assert.False(t, r.finish(c, slow, 5, 0).OK)

		require.NoError(t, r.Invalidate(t.Context(), c.Key, store.LastRecount))
		assert.False(t, r.finish(c, next, 5, 0).OK)
		r.refuse(c, 1)
	})
}

func TestANewLimitHoldsBeforeItsCountComes(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.counter(store.Cap, 0, dynamic)
		r.recount(c, 100, 2)
		require.NoError(t, r.SetMax(t.Context(), c, r.begin(c).Serial, 3))
		r.grant(c, 1)
		r.refuse(c, 1)
	})
}

func TestARenewalKeepsAReservationAndCannotBringOneBack(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.ready(store.Concurrent, 4)
		kept, later, dropped := r.grant(c, 1), r.grant(c, 2), r.grant(c, 1)
		r.advance(lease - tick)
		held, err := r.Renew(t.Context(), c, kept.Ticket, store.Renewal{Later: &later.Ticket, Report: store.NoCount})
		require.NoError(t, err)
		assert.True(t, held)

		r.advance(tick)
		require.NoError(t, r.Sweep(t.Context(), c, true))
		held, err = r.Renew(t.Context(), c, dropped.Ticket, store.Renewal{Report: store.NoCount})
		require.NoError(t, err)
		assert.False(t, held)
		assert.Equal(t, [2]int64{0, 3}, r.taken(c))
		r.end(kept, store.Commit, 0)
		assert.Equal(t, [2]int64{0, 0}, r.taken(c))
	})
}

func TestALowerReportNeverFreesALaterWindow(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		for _, kind := range []*store.Kind{store.Window, store.Sliding} {
			c := r.counter(kind, 10)
			lower, higher, same := r.grant(c, 4), r.grant(c, 1), r.grant(c, 3)
			r.end(same, store.Commit, 1)
			assert.Equal(t, [2]int64{6, 0}, r.taken(c), kind.Name)

			r.advance(window + tick)
			r.grant(c, 5)
			r.end(lower, store.Commit, 0)
			r.end(higher, store.Commit, 21)
			assert.Equal(t, [2]int64{25, 0}, r.taken(c), kind.Name)
		}
	})
}

func TestASlidingLimitFreesEachChargeAWindowAfterItsBucket(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.counter(store.Sliding, 10)
		r.grant(c, 4)
		r.advance(10 * tick)
		r.grant(c, 6)
		r.advance(20 * tick)
		assert.Equal(t, tick, r.refuse(c, 4).RetryIn.Round(time.Minute))
		assert.Equal(t, 11*tick, r.refuse(c, 5).RetryIn.Round(time.Minute))
		r.advance(tick)
		r.refuse(c, 5)
		r.grant(c, 4)
	})
}

func TestARecountNeverLowersWhatABudgetWasTold(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.counter(store.Budget, 1000)
		r.recount(c, 1000, 100)
		receipt := r.end(r.grant(c, 500), store.Commit, 50)
		assert.Equal(t, []int64{100, 150}, []int64{receipt.State.Peak, receipt.State.Settled})

		for _, step := range []struct{ spent, used int64 }{{0, 150}, {150, 150}, {400, 400}, {0, 400}} {
			r.recount(c, 1000, step.spent)
			assert.Equal(t, [2]int64{step.used, 0}, r.taken(c))
		}
	})
}

func TestABudgetsReservationsCarryOverToTheNextPeriod(t *testing.T) {
	if onRealServer() {
		t.Skip("a real server's time of day cannot be moved")
	}
	eachStore(t, func(t *testing.T, r *rig) {
		c := r.ready(store.Budget, 1000)
		r.advance(period - 2*tick)
		r.recount(c, 1000, 700)
		claim, late := r.grant(c, 10), r.begin(c)
		r.advance(tick)
		assert.False(t, r.finish(c, late, 1000, 700).OK)
		assert.Equal(t, [2]int64{0, 10}, r.taken(c))
		r.end(claim, store.Commit, 30)
		assert.Equal(t, [2]int64{30, 0}, r.taken(c))
	})
}

func TestScanYieldsTheLiveKeysThatMatch(t *testing.T) {
	eachStore(t, func(t *testing.T, r *rig) {
		live, expired, other := r.ready(store.Cap, 1), r.counter(store.Window, 1), r.counter(store.Concurrent, 1)
		other.Key = "rc1:{shop:acme2}:c:x"
		r.grant(expired, 1)
		r.grant(other, 1)
		r.advance(window)
		scan := func(prefix, infix string) (keys []string) {
			for page, err := range r.Scan(t.Context(), prefix, infix) {
				require.NoError(t, err)
				keys = append(keys, page...)
			}
			return slices.Sorted(slices.Values(keys))
		}
		assert.Equal(t, []string{live.Key}, scan("rc1:{shop:acme}:c:", ""))
		assert.Equal(t, []string{other.Key, live.Key}, scan("rc1:{shop:", "}:c:"))
		assert.Empty(t, scan("rc1:{shop:", "}:s:"))
	})
}
