package quota

import (
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// maxRounds bounds a call's looks at the store. Four are enough unless the
// state is lost again and again under the call.
const maxRounds = 16

// attempt is what one call knows of one counter. A call may read the store several
// times, with recounts in between, and each read is a look.
type attempt struct {
	*store.Part // with the State at the last look

	// A recount with a serial above baseline began after the call did. The call
	// accepts it however slow it was, so that nothing loops.
	baseline int64
	found    int64 // a budget's, at the first look
	retried  bool  // the call has used its one extra recount
	recounts int

	optional bool  // the recount that it waits for is due only to age
	failure  error // of a recount
	forced   bool  // no lack of room refuses it
	waived   bool  // it is a shadow, and the call goes on without it
}

// see takes the states of a look. attempts are nil at the first.
func see(attempts []attempt, parts []store.Part, forced bool) []attempt {
	for i := range parts {
		s := parts[i].State
		if i == len(attempts) {
			attempts = append(attempts, attempt{Part: &parts[i], baseline: s.Serial, found: s.Found, forced: forced})
		}
		// A serial falls only if the counter was lost, with every recount before it.
		attempts[i].baseline = min(attempts[i].baseline, s.Serial)
	}
	return attempts
}

// tooManyRounds is the error of a call that has reached maxRounds.
func tooManyRounds(parts []store.Part, attempts []attempt) error {
	worst := parts[0].Counter
	if attempts != nil {
		worst = slices.MaxFunc(attempts, func(a, b attempt) int { return a.recounts - b.recounts }).Counter
	}
	return fmt.Errorf("%v was lost or refreshed during every recount", worst)
}

// fits reports whether room is no reason to refuse.
func (a *attempt) fits() bool { return a.forced || a.FitsWithout(0) }

// fresh reports whether the counter has had a recount that began after the call.
func (a *attempt) fresh() bool { return a.State.LastRecount > a.baseline }

// uncounted reports whether the counter has no numbers to decide by.
func (a *attempt) uncounted() bool { return !a.Rule.Static && a.State.LastRecount == 0 }

// maxMayRise reports whether a recount may find other credits to pay for late usage. A call asks for two at most.
func (a *attempt) maxMayRise() bool { return a.State.Logged && (!a.fresh() || !a.retried) }

// heldBack is what a budget keeps reserved only until its next recount.
func (a *attempt) heldBack() int64 {
	if a.Rule.Kind.Periodic {
		return a.State.Freed
	}
	return 0
}

// retry returns the terms of the call's next try. After a failed recount an old one
// will do, unless it is from before an outage.
func (a *attempt) retry() *store.Extra {
	if a.failure != nil && (a.State == nil || !a.State.Outdated) {
		return &store.Extra{Found: a.found}
	}
	return &store.Extra{FreshAfter: a.baseline, Found: a.found}
}

// need is why a counter should be recounted before a call goes on.
type need int

const (
	noNeed   need = iota
	needAged      // If the recount fails, the old state will do.
	needNew       // Nothing else will do.
)

// Query says how good the numbers must be for a call.
type Query struct {
	need      func(a *attempt) need
	mustCount bool // count even if the counter is unlimited
	strict    bool // a failed recount fails the call, even for a shadow
	hurried   bool // the call does not care for expired reservations
	patient   bool // the call waits for interrupted creates

	waiter *waiter // of a request with a Wait
}

var (
	// ForRoom is enough to tell whether each target's amount fits.
	ForRoom = Query{need: needRoom}

	// ForAvailable gives numbers that a recount would not change.
	ForAvailable = Query{need: needExact, patient: true}

	// ForUsage is ForAvailable for unlimited counters too, which only a recount knows.
	ForUsage = Query{need: needUsage, mustCount: true, patient: true}

	forCheck   = Query{need: needFresh, strict: true}
	forRefresh = Query{need: needFresh, strict: true, hurried: true}

	// forPeek is ForRoom for a call that is refused anyway. It counts nothing anew.
	forPeek = Query{need: needRoomIfFull}
)

// needRecent wants only a limit and count that are not older than RefreshEvery.
func needRecent(a *attempt) need {
	switch {
	case a.Rule.Static || a.fresh():
		return noNeed
	case a.uncounted() || a.State.Outdated:
		return needNew
	case a.State.Age >= a.Rule.RefreshEvery:
		return needAged
	}
	return noNeed
}

// needDue is needRecent for a call to which an old count is of no use.
func needDue(a *attempt) need {
	if needRecent(a) == noNeed {
		return noNeed
	}
	return needNew
}

// needRoom also wants a recount before a refusal that it could change.
func needRoom(a *attempt) need {
	basic := needRecent(a)
	switch {
	case basic == needNew || a.fits():
	case a.fresh():
		// A create that committed during the recount is counted twice, though
		// nothing is in flight any more. That is worth one more try, as is a budget's refund.
		if !a.retried && a.FitsWithout(a.State.EndedOverlap()+a.heldBack()) {
			return needNew
		} else if a.maxMayRise() {
			return needAged
		}
	case a.FitsWithout(a.State.Slack()):
		return needNew
	case a.maxMayRise(), !a.Rule.Static && a.State.Age >= a.Rule.RecheckAfter:
		return needAged
	}
	return basic
}

// full reports whether the counter would refuse by the numbers that it has.
func (a *attempt) full() bool { return !a.uncounted() && !a.fits() }

func needRoomIfFull(a *attempt) need {
	if a.full() {
		return needRoom(a)
	}
	return noNeed
}

func needExact(a *attempt) need {
	basic := needRecent(a)
	switch {
	case a.Rule.Kind.Periodic && a.fresh() && !a.retried && a.State.Overlap+a.heldBack() > 0:
		return needNew // Calls have ended while it ran, or refunds.
	case basic != needNew && a.maxMayRise() && a.State.Slack() == 0:
		return needAged
	case basic == needNew || a.fresh() || a.Rule.Kind.Counted && a.State.Max == store.Unlimited:
	case a.State.Slack() > 0:
		return needNew
	case !a.Rule.Static && a.State.Bound >= a.State.Max && a.State.Age >= a.Rule.RecheckAfter:
		return needAged
	}
	return basic
}

func needUsage(a *attempt) need {
	if a.Rule.Kind.Counted && a.State.Max == store.Unlimited && (!a.fresh() || a.State.Count == store.NoCount) {
		return needNew
	}
	return needExact(a)
}

// needFresh wants a recount that began after the call.
func needFresh(a *attempt) need {
	if a.fresh() {
		return noNeed
	}
	return needNew
}

// firmRefusal returns the hardest refusal among the counters that have had the
// recounts they need, or nil.
func firmRefusal(attempts []attempt) (refusal *store.Refusal) {
	for i := range attempts {
		a := &attempts[i]
		if why := needRoom(a); !a.fits() && (why == noNeed || why == needAged && a.failure != nil) {
			refusal = store.Harder(refusal, a.Refusal())
		}
	}
	return refusal
}
