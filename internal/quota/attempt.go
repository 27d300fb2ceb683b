package quota

import (
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

const (
	// maxRounds bounds a call's looks at the store. Four are enough unless the
	// state is lost again and again under the call.
	maxRounds = 16

	// maxShadowRecounts is how many of those a shadow may use.
	maxShadowRecounts = 3
)

// attempt is what one call knows of one counter. A call may read the store several
// times, with recounts in between, and each read is a look.
type attempt struct {
	*Target
	state *store.State // at the last look

	// A recount with a serial above baseline began after the call did. The call
	// accepts it however slow it was, so that nothing loops.
	baseline int64
	found    int64 // a budget's, at the first look
	retried  bool  // the call has used its one extra recount
	recounts int

	optional bool  // the recount that it waits for is due only to age
	failure  error // of a recount
	waived   bool  // it is a shadow, and the call goes on without it
}

func newAttempts(targets []Target) []attempt {
	attempts := make([]attempt, len(targets))
	for i := range targets {
		attempts[i].Target = &targets[i]
	}
	return attempts
}

// tooManyRounds is the error of a call that has reached maxRounds.
func tooManyRounds(targets []Target, attempts []attempt) error {
	if attempts == nil {
		attempts = newAttempts(targets)
	}
	worst := slices.MaxFunc(attempts, func(a, b attempt) int { return a.recounts - b.recounts })
	return fmt.Errorf("%v was lost or refreshed during every recount", worst.Target)
}

func (a *attempt) see(s *store.State) {
	if a.state == nil {
		a.found = s.Found
	}
	// A serial falls only if the counter was lost, with every recount before it.
	if a.state == nil || s.Serial < a.baseline {
		a.baseline = s.Serial
	}
	a.state = s
}

func (a *attempt) reading() Reading { return readingOf(a.Target, a.state) }

// fresh reports whether the counter has had a recount that began after the call.
func (a *attempt) fresh() bool { return a.state.LastRecount > a.baseline }

// uncounted reports whether the counter has no numbers to decide by.
func (a *attempt) uncounted() bool { return !a.Rule.Static && a.state.LastRecount == 0 }

// freshAfter is the serial above which the call accepts a recount of any age. After a
// failed recount an old one will do, unless it is from before an outage.
func (a *attempt) freshAfter() int64 {
	if a.failure != nil && !a.state.Outdated {
		return 0
	}
	return a.baseline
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
	case a.uncounted() || a.state.Outdated:
		return needNew
	case a.state.Age >= a.Rule.RefreshEvery:
		return needAged
	}
	return noNeed
}

// needRoom also wants a recount before a refusal that it could change.
func needRoom(a *attempt) need {
	basic, r := needRecent(a), a.reading()
	switch {
	case basic == needNew || a.Rule.Shadow || r.fits():
	case a.fresh():
		// A create that committed during the recount is counted twice, though
		// nothing is in flight any more. That is worth one more try.
		if !a.retried && r.fitsWithout(a.state.EndedOverlap()) {
			return needNew
		}
	case r.fitsWithout(r.slack):
		return needNew
	case !a.Rule.Static && a.state.Age >= a.Rule.RecheckAfter:
		return needAged
	}
	return basic
}

// full reports whether the counter would refuse by the numbers that it has.
func (a *attempt) full() bool {
	r := a.reading()
	return !a.Rule.Shadow && !a.uncounted() && !r.fits()
}

func needRoomIfFull(a *attempt) need {
	if a.full() {
		return needRoom(a)
	}
	return noNeed
}

func needExact(a *attempt) need {
	basic, r := needRecent(a), a.reading()
	switch {
	case a.Rule.Kind.Periodic && a.fresh() && !a.retried && a.state.Overlap > 0:
		return needNew // Calls have ended while it ran.
	case basic == needNew || a.fresh() || a.Rule.Kind.Counted && r.Max == store.Unlimited:
	case r.slack > 0:
		return needNew
	case !a.Rule.Static && r.Available() == 0 && a.state.Age >= a.Rule.RecheckAfter:
		return needAged
	}
	return basic
}

func needUsage(a *attempt) need {
	if a.Rule.Kind.Counted && a.state.Max == store.Unlimited && (!a.fresh() || a.state.Count == store.NoCount) {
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
func firmRefusal(attempts []attempt) (refusal *Refusal) {
	for i := range attempts {
		a := &attempts[i]
		if why := needRoom(a); why == noNeed || why == needAged && a.failure != nil {
			r := a.reading()
			refusal = harder(refusal, r.refusal())
		}
	}
	return refusal
}
