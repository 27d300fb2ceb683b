package store

import "time"

// RetryInFlight is the wait to suggest when a refusal rests on work in flight.
// Most work is over in far less.
const RetryInFlight = time.Second

// Refusal is the error for a request that does not fit. It is never wrapped.
type Refusal struct {
	// Part is the one that does not fit. Its Usage has the upper bound.
	Part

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

func (r *Refusal) Error() string { return r.String() + " has no room" }

// AsRefusal returns nil for any other error.
func AsRefusal(err error) *Refusal {
	refusal, _ := err.(*Refusal) //nolint:errorlint // one that a callback has wrapped is a failure
	return refusal
}

// Enforced returns the limit that requests are held to, given the counter's.
func (r *Rule) Enforced(limit int64) int64 {
	if r.Shadow {
		return Unlimited
	}
	return limit
}

// FitsWithout reports whether the part would fit in its State if the bound fell by amount.
func (p *Part) FitsWithout(amount int64) bool {
	limit := p.Rule.Enforced(p.State.Max)
	return limit == Unlimited || p.Need() <= max(0, limit-max(0, p.State.Bound-amount))
}

// Refusal returns nil if the part fits in its State.
func (p *Part) Refusal() *Refusal {
	if p.FitsWithout(0) {
		return nil
	}
	s, kind := p.State, p.Rule.Kind
	refusal := &Refusal{Part: Part{Counter: p.Counter, Amount: p.Amount, State: s, Usage: s.Upper()}}
	mayEnd := s.Reserved()
	if kind.Counted {
		mayEnd += s.Slack()
	}
	switch {
	case p.Need() > s.Max:
	case kind.Leased && p.FitsWithout(mayEnd):
		refusal.RetryAfter, refusal.InFlight = RetryInFlight, true
	case kind.Metered && !p.Rule.Calendar.Lifetime:
		refusal.RetryAfter = s.RetryIn
	}
	if blocked := s.Blocked + s.Lingering; blocked > 0 && p.FitsWithout(blocked+s.Slack()) {
		refusal.BlockedFor = max(s.BlockedFor, s.LingersFor)
	}
	return refusal
}

// Harder returns the refusal to report: one that waiting won't fix, or else the
// longer wait. Either may be nil.
func Harder(a, b *Refusal) *Refusal {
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
