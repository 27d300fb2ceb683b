package quota

import (
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// retryInFlight is the wait to suggest when a refusal rests on work in flight.
// Most work is over in far less.
const retryInFlight = time.Second

// Reading is a counter's numbers, from the store or from the callbacks. Used is
// an upper bound.
type Reading struct {
	Target *Target
	store.Usage
	Period store.Period

	slack      int64 // how much of Used and Reserved a recount might take away
	retryIn    time.Duration
	blocked    int64
	blockedFor time.Duration
	now        time.Duration // on the counter's clock
}

func readingOf(t *Target, s *store.State) Reading {
	return Reading{
		Target: t, Usage: s.Upper(), Period: s.Period,
		slack: s.Slack(), retryIn: s.RetryIn, blocked: s.Blocked + s.Lingering, blockedFor: max(s.BlockedFor, s.LingersFor), now: s.Now,
	}
}

func (r *Reading) fits() bool { return r.Target.Need() <= r.Available() }

// fitsWithout reports whether the target would fit if the usage fell by amount.
func (r *Reading) fitsWithout(amount int64) bool {
	return r.Target.Need() <= r.Max-max(0, r.Used+r.Reserved-amount)
}

// Refusal is the error for a request that does not fit. It is never wrapped.
type Refusal struct {
	Reading

	// RetryAfter is 0 if waiting cannot help. It is a guess if InFlight is set:
	// the refusal then rests on work that may end at any moment.
	RetryAfter time.Duration
	InFlight   bool

	// BlockedFor is set if only prefetched blocks or interrupted creates are in the way, and
	// says when the last of them is overdue.
	BlockedFor time.Duration

	// Cause is the context's error, if its deadline cut a wait short.
	Cause error
}

func (r *Refusal) Error() string { return r.Target.String() + " has no room" }

// AsRefusal returns nil for any other error.
func AsRefusal(err error) *Refusal {
	refusal, _ := err.(*Refusal) //nolint:errorlint // one that a callback has wrapped is a failure
	return refusal
}

// refusal returns nil if the counter has room for its target.
func (r *Reading) refusal() *Refusal {
	kind := r.Target.Rule.Kind
	if r.Target.Rule.Shadow || r.fits() {
		return nil
	}
	refusal := &Refusal{Reading: *r}
	mayEnd := r.Reserved
	if kind.Counted {
		mayEnd += r.slack
	}
	switch {
	case r.Target.Need() > r.Max:
	case kind.Leased && r.fitsWithout(mayEnd):
		refusal.RetryAfter, refusal.InFlight = retryInFlight, true
	case kind.Metered:
		refusal.RetryAfter = r.retryIn
	}
	if r.blocked > 0 && r.fitsWithout(r.blocked+r.slack) {
		refusal.BlockedFor = r.blockedFor
	}
	return refusal
}

// harder returns the refusal to report: one that waiting won't fix, or else the
// longer wait. Either may be nil.
func harder(a, b *Refusal) *Refusal {
	switch {
	case a == nil || b == nil:
		if a == nil {
			return b
		}
	case (a.BlockedFor > 0) != (b.BlockedFor > 0):
		if a.BlockedFor > 0 {
			return b
		}
	case a.RetryAfter != 0 && (b.RetryAfter == 0 || b.RetryAfter > a.RetryAfter):
		return b
	}
	return a
}
