package rediscaps

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

const (
	// maxRounds bounds a call's looks at Redis. Four are enough unless the state
	// is lost or refreshed again and again under the call.
	maxRounds = 16

	// maxShadowRecounts is how many of those a shadow may use.
	maxShadowRecounts = 3
)

// unsettled is the error of a call that has run out of rounds.
func unsettled(inquiries []inquiry) error {
	worst := slices.MaxFunc(inquiries, func(a, b inquiry) int { return a.recounts - b.recounts })
	return fmt.Errorf("%v was lost or refreshed during every recount", worst.key)
}

// need is why a counter should be recounted before a call goes on.
type need int

const (
	noNeed   need = iota
	needAged      // If the recount fails, the old state will do.
	needNew       // Nothing else will do.
)

// inquiry follows one counter through the looks that a call takes at it.
type inquiry struct {
	*target
	seen snapshot

	// A recount with a serial above baseline began after the call did. That
	// makes it final for the call, however slow it was, so that nothing loops.
	baseline int64
	looked   bool
	appealed bool // it has set one final recount aside
	recounts int

	dispensable bool  // the recount that it waits for is due only to age
	joined      bool  // that recount was already running
	failure     error // of a recount
	waived      bool  // it is a shadow, and the call goes on without it
}

func newInquiries(targets []target) []inquiry {
	inquiries := make([]inquiry, len(targets))
	for i := range targets {
		inquiries[i].target = &targets[i]
	}
	return inquiries
}

func (q *inquiry) see(s snapshot) {
	// A serial falls only if the counter was lost, with every recount before it.
	if !q.looked || s.serial < q.baseline {
		q.baseline = s.serial
	}
	q.seen, q.looked = s, true
}

func (q *inquiry) final() bool { return q.looked && q.seen.basis > q.baseline }

// freshAfter is the serial above which the call accepts a recount of any age.
func (q *inquiry) freshAfter() int64 {
	switch {
	case q.failure != nil:
		return 0
	case !q.looked:
		return MaxAmount
	}
	return q.baseline
}

// needFunc decides whether what a call has seen of a counter is good enough.
type needFunc func(cfg *CountConfig, q *inquiry) need

// needBasis wants only a limit and count that are not older than RefreshEvery.
func needBasis(cfg *CountConfig, q *inquiry) need {
	switch {
	case q.rule.certain() || q.final():
		return noNeed
	case q.seen.basis == 0:
		return needNew
	case q.seen.age >= cfg.RefreshEvery:
		return needAged
	}
	return noNeed
}

// needRoom also wants a recount before a refusal that it could change.
func needRoom(cfg *CountConfig, q *inquiry) need {
	basic := needBasis(cfg, q)
	r := q.seen.reading(q.target)
	switch {
	case basic == needNew || q.rule.certain() || q.rule.Shadow || r.fits(q.amount):
		return basic
	case q.final():
		// A create that committed during the recount is counted twice, though
		// nothing is in flight any more. That is worth one more try.
		if r.slack = q.seen.endedOverlap(); !q.appealed && r.mightFit(q.amount) {
			return needNew
		}
	case r.mightFit(q.amount):
		return needNew
	case q.seen.age >= cfg.RecheckAfter:
		return needAged
	}
	return basic
}

// needExact wants numbers that a recount would not change.
func needExact(cfg *CountConfig, q *inquiry) need {
	basic := needBasis(cfg, q)
	r := q.seen.reading(q.target)
	switch {
	case basic == needNew || q.rule.certain() || q.final() || r.Max == Unlimited:
		return basic
	case r.slack > 0:
		return needNew
	case r.Available() == 0 && q.seen.age >= cfg.RecheckAfter:
		return needAged
	}
	return basic
}

// needUsage is needExact for unlimited counters too, which only a recount knows.
func needUsage(cfg *CountConfig, q *inquiry) need {
	if q.rule.counted && q.seen.max == Unlimited && (!q.final() || q.seen.count == noCount) {
		return needNew
	}
	return needExact(cfg, q)
}

// needWitness wants a recount that began after the call.
func needWitness(_ *CountConfig, q *inquiry) need {
	if q.final() {
		return noNeed
	}
	return needNew
}

// query says how good the readings of a call must be.
type query struct {
	need      needFunc
	mustCount bool // count even if the counter is unlimited
	strict    bool // a failed recount fails the call, even for a shadow
	cold      coldPolicy
}

// coldPolicy says when a call counts the counters that have no count yet.
type coldPolicy int

const (
	countCold       coldPolicy = iota
	countColdIfRoom            // unless a counter that has a count lacks room
	skipCold
)

// cold reports whether the counter has no count or limit to decide by.
func (q *inquiry) cold() bool { return q.seen.basis == 0 && !q.rule.certain() }

// skipsCold reports whether this look leaves the cold counters uncounted.
func (how query) skipsCold(inquiries []inquiry) bool {
	full := func(q inquiry) bool {
		r := q.seen.reading(q.target)
		return !q.cold() && r.refusal() != nil
	}
	return how.cold == skipCold || how.cold == countColdIfRoom && slices.ContainsFunc(inquiries, full)
}

// recountAsNeeded runs the recounts that the last look calls for, all at once,
// and reports whether the call should look again.
func (l *limiter) recountAsNeeded(ctx context.Context, inquiries []inquiry, how query) (again bool, err error) {
	recounts := make([]*recount, len(inquiries))
	skipsCold := how.skipsCold(inquiries)
	for i := range inquiries {
		q := &inquiries[i]
		why := how.need(&l.cfg, q)
		switch {
		case q.waived || why == noNeed || why == needAged && q.failure != nil:
		case skipsCold && q.cold():
		case q.rule.Shadow && !how.strict && (q.failure != nil || q.recounts == maxShadowRecounts):
			q.waived, again = true, true
		case q.failure != nil:
			return false, q.failure
		default:
			if q.final() {
				q.appealed, q.baseline = true, q.seen.serial
			}
			q.recounts++
			q.dispensable = why == needAged
			recounts[i], again = l.startRecount(ctx, q, how), true
		}
	}
	for i, running := range recounts {
		if running == nil {
			continue
		}
		if err := l.awaitRecount(ctx, &inquiries[i], running, how); err != nil {
			return false, err
		}
	}
	return again, nil
}

func (l *limiter) awaitRecount(ctx context.Context, q *inquiry, running *recount, how query) error {
	optional := q.rule.Shadow && !how.strict
	limited := ctx
	if optional {
		// A slow database must not hold up a request for a limit that is on trial.
		var cancel context.CancelFunc
		limited, cancel = flight.Briefly(ctx, l.cfg.Timeout)
		defer cancel()
	} else if q.dispensable && !running.retried.IsZero() {
		// Nor must one that has hung before, when there is an old count to go by.
		var cancel context.CancelFunc
		limited, cancel = flight.Briefly(ctx, l.cfg.Timeout-time.Since(running.retried))
		defer cancel()
	}
	if err := flight.Await(limited, running.done); err != nil {
		if ctx.Err() != nil {
			return err
		}
		q.failure = fmt.Errorf("%w: %v: the recount is slow", ErrUnavailable, q.key)
		return nil
	}
	if running.redisErr != nil || running.failure == nil {
		return running.redisErr
	}
	if how.strict && q.joined && q.recounts == 1 {
		return nil // That recount may be older than the call, which gets one of its own.
	}
	if !optional && (how.strict || isVerdict(running.failure)) {
		return running.failure
	}
	q.failure = running.failure
	return nil
}
