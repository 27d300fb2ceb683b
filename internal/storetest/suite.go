package storetest

import (
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Run checks a store, with a new one for each rule.
func Run(t *testing.T, open Open) {
	for _, check := range []func(*testing.T, *rig){
		everyKindGrantsExactlyItsLimit,
		aRefusalByOneCounterTakesNothingFromTheOthers,
		nothingIsGrantedWithoutARecentRecount,
		onlyARecountFreesACap,
		whatEndsDuringARecountIsAddedToIt,
		aRecountThatLostItsLockStoresNothing,
		aNewLimitHoldsBeforeItsCountComes,
		aRenewalKeepsAReservationAndCannotBringOneBack,
		aLowerReportNeverFreesALaterWindow,
		aSlidingLimitFreesEachChargeAWindowAfterItsBucket,
		aBucketKeepsThePartsOfAToken,
		aRefundNeverGivesABucketWhatTheRefillHas,
		aBusyBucketRefundsEachEstimate,
		aBucketPaysOffAReportButNotALoweredLimit,
		aShadowBucketRunsUpNoDebt,
		aBucketAgreesWithExactArithmetic,
		refundsLetNoSpanPassABucketsBound,
		aRecountNeverLowersWhatABudgetWasTold,
		aBudgetsReservationsCarryOverToTheNextPeriod,
		scanYieldsTheLiveKeysThatMatch,
		endingAPartAgainChangesNothing,
	} {
		name := runtime.FuncForPC(reflect.ValueOf(check).Pointer()).Name()
		t.Run(name[strings.LastIndex(name, ".")+1:], func(t *testing.T) {
			t.Parallel()
			check(t, newRig(t, open, &Clock{Began: time.Now()}))
		})
	}
}

func everyKindGrantsExactlyItsLimit(t *testing.T, r *rig) {
	for _, kind := range kinds {
		c := r.ready(kind, 5)
		r.grant(c, 3)
		r.refuse(c, 3)
		last := r.grant(c, 2)
		assert.EqualValues(t, 5, last.Usage.Used+last.Usage.Reserved, kind.Name)
		assert.Equal(t, kind.Leased, last.Ticket.Leased, kind.Name)
		r.refuse(c, 0)

		r.apply(last, store.Rollback, 0)
		r.grant(c, 2)
	}
}

func aRefusalByOneCounterTakesNothingFromTheOthers(t *testing.T, r *rig) {
	var all []store.Counter
	for _, kind := range kinds {
		all = append(all, r.ready(kind, 1))
	}
	for _, full := range all {
		part := r.grant(full, 1)
		_, granted := r.reserve(1, false, all...)
		require.False(t, granted)
		r.apply(part, store.Rollback, 0)
	}
	_, granted := r.reserve(1, false, all...)
	assert.True(t, granted)
}

func nothingIsGrantedWithoutARecentRecount(t *testing.T, r *rig) {
	c := r.counter(store.Cap, 5)
	assert.Zero(t, r.refuse(c, 1).LastRecount)
	r.recount(c, 5, 0)
	assert.Nil(t, r.grant(c, 1).State)

	r.advance(refresh - tick)
	assert.NotNil(t, r.grant(c, 1).State, "it is time to recount ahead")
	r.advance(tick)
	old := r.refuse(c, 1)

	parts := []store.Part{{Counter: c, Amount: 1, Extra: &store.Extra{FreshAfter: old.LastRecount - 1}}}
	granted, err := r.Take(t.Context(), store.Step{Parts: parts})
	require.NoError(t, err)
	assert.True(t, granted, "the caller accepts that recount")
}

func onlyARecountFreesACap(t *testing.T, r *rig) {
	c := r.ready(store.Cap, 3)
	r.apply(r.grant(c, 1), store.Commit, 1)
	r.change(c, store.Release, 1)
	r.apply(r.grant(c, 1), store.Commit, 0)
	abandoned := r.grant(c, 1)
	r.advance(lease)
	r.change(c, store.Sweep, 0)

	assert.EqualValues(t, 3, r.refuse(c, 1).Slack())
	assert.True(t, r.apply(abandoned, store.Commit, 1).Lost)
	r.recount(c, 3, 0)
	r.grant(c, 3)
}

func whatEndsDuringARecountIsAddedToIt(t *testing.T, r *rig) {
	c := r.ready(store.Cap, 5)
	early := r.grant(c, 1)
	lock := r.begin(c)
	r.apply(early, store.Commit, 1)
	r.apply(r.grant(c, 2), store.Commit, 2)
	r.finish(c, lock, 5, 0) // It read the table before either landed.
	assert.Equal(t, [2]int64{3, 0}, r.taken(c))
}

func aRecountThatLostItsLockStoresNothing(t *testing.T, r *rig) {
	c := r.counter(store.Cap, 5)
	slow := r.begin(c)
	r.store(c, slow, store.Findings{Outcome: store.Slow, Lifetime: 3 * tick})
	r.advance(2 * tick)
	assert.Equal(t, store.Busy, r.begin(c).Status)
	r.advance(tick)
	next := r.begin(c)
	assert.False(t, r.finish(c, slow, 5, 0).OK)

	r.change(c, store.Expire, 0)
	assert.False(t, r.finish(c, next, 5, 0).OK)
	r.refuse(c, 1)
}

func aNewLimitHoldsBeforeItsCountComes(t *testing.T, r *rig) {
	c := r.counter(store.Cap, 0, dynamic)
	r.recount(c, 100, 2)
	r.store(c, r.begin(c), store.Findings{Outcome: store.MaxKnown, Max: 3})
	r.grant(c, 1)
	r.refuse(c, 1)
}

func aRenewalKeepsAReservationAndCannotBringOneBack(t *testing.T, r *rig) {
	c := r.ready(store.Concurrent, 4)
	kept, later, dropped := r.grant(c, 1), r.grant(c, 2), r.grant(c, 1)
	r.advance(lease - tick)
	kept.Extra = &store.Extra{Later: &later}
	assert.False(t, r.apply(kept, store.Renew, store.NoCount).Lost)

	r.advance(tick)
	r.change(c, store.Sweep, 0)
	assert.True(t, r.apply(dropped, store.Renew, store.NoCount).Lost)
	assert.Equal(t, [2]int64{0, 3}, r.taken(c))
	r.apply(kept, store.Commit, 0)
	assert.Equal(t, [2]int64{0, 0}, r.taken(c))
}

func aLowerReportNeverFreesALaterWindow(t *testing.T, r *rig) {
	for _, kind := range []*store.Kind{store.Window, store.Sliding, store.TokenBucket} {
		c := r.counter(kind, 10)
		lower, higher, same := r.grant(c, 4), r.grant(c, 1), r.grant(c, 3)
		r.apply(same, store.Commit, 1)
		assert.Equal(t, [2]int64{6, 0}, r.taken(c), kind.Name)

		r.advance(window + tick)
		r.grant(c, 5)
		r.apply(lower, store.Commit, 0)
		r.apply(higher, store.Commit, 21)
		assert.Equal(t, [2]int64{25, 0}, r.taken(c), kind.Name)
	}
}

func aSlidingLimitFreesEachChargeAWindowAfterItsBucket(t *testing.T, r *rig) {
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
}

func aRecountNeverLowersWhatABudgetWasTold(t *testing.T, r *rig) {
	c := r.counter(store.Budget, 1000)
	r.recount(c, 1000, 100)
	ended := r.apply(r.grant(c, 500), store.Commit, 50)
	assert.Equal(t, []int64{100, 150}, []int64{ended.State.Peak, ended.State.Settled})

	for _, step := range []struct{ spent, used int64 }{{0, 150}, {150, 150}, {400, 400}, {0, 400}} {
		r.recount(c, 1000, step.spent)
		assert.Equal(t, [2]int64{step.used, 0}, r.taken(c))
	}
}

func aBudgetsReservationsCarryOverToTheNextPeriod(t *testing.T, r *rig) {
	if r.FixedDate {
		t.Skip("the time of day cannot be moved")
	}
	c := r.ready(store.Budget, 1000)
	r.advance(period - 2*tick)
	r.recount(c, 1000, 700)
	part, late := r.grant(c, 10), r.begin(c)
	r.advance(tick)
	assert.False(t, r.finish(c, late, 1000, 700).OK)
	assert.Equal(t, [2]int64{0, 10}, r.taken(c))
	r.apply(part, store.Commit, 30)
	assert.Equal(t, [2]int64{30, 0}, r.taken(c))
}

func scanYieldsTheLiveKeysThatMatch(t *testing.T, r *rig) {
	live, expired, other := r.ready(store.Cap, 1), r.counter(store.Window, 1), r.counter(store.Concurrent, 1)
	other.Tenant = "acme2"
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
	assert.Equal(t, []string{live.Key()}, scan("rc1:{shop:acme}:c:", ""))
	assert.Equal(t, []string{other.Key(), live.Key()}, scan("rc1:{shop:", "}:c:"))
	assert.Empty(t, scan("rc1:{shop:", "}:s:"))
}

func endingAPartAgainChangesNothing(t *testing.T, r *rig) {
	for _, kind := range kinds {
		c := r.ready(kind, 10)
		ended := []store.Part{r.apply(r.grant(c, 4), store.Commit, 3)}
		before := r.taken(c)
		require.NoError(t, r.Apply(t.Context(), store.Step{Parts: ended}))
		assert.Equal(t, before, r.taken(c), kind.Name)
	}
}
