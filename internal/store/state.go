package store

import "time"

// Usage is a counter's numbers as a user sees them.
type Usage struct {
	Max      int64
	Used     int64
	Reserved int64

	// ResetsIn is the time until a window or period ends, or until a sliding
	// limit's oldest usage leaves it. It is 0 if nothing is charged.
	ResetsIn time.Duration
}

// Available returns how much more fits.
func (u *Usage) Available() int64 {
	if u.Max == Unlimited {
		return Unlimited
	}
	return max(0, u.Max-u.Used-u.Reserved)
}

// Period is a budget's period in Unix milliseconds, from Start until before End.
// End is 0 if it is not known.
type Period struct{ Start, End int64 }

// State is all that a store holds of a counter. docs/storage.md describes the fields.
type State struct {
	// LastRecount is the serial of the recount to rely on, or 0 if there is none,
	// and Age the time since that began. Serial is that of the last one to begin.
	LastRecount int64
	Age         time.Duration
	Serial      int64

	// Outdated says that the last recount began before an outage ended.
	Outdated bool

	Now time.Duration // on the counter's own clock
	Due time.Duration // no lease runs out before this

	Max     int64
	Bound   int64 // never less than the usage, with all that is reserved
	Settled int64 // the part of Bound that is not reserved
	Freed   int64 // what was deleted, cancelled or dropped since the last recount
	Overlap int64 // what the last recount may have counted twice
	Doubled int64 // the estimate of how much of that it did
	Count   int64 // what the last recount found, or NoCount

	ResetsIn time.Duration
	RetryIn  time.Duration // until time alone makes room for the claim

	// Blocked is the part of Bound that processes hold in blocks, which are all
	// due back within BlockedFor.
	Blocked    int64
	BlockedFor time.Duration

	// Lingering is the part of Bound that interrupted creates keep, for at most LingersFor.
	Lingering  int64
	LingersFor time.Duration

	// Found rises by what a budget's counts find beyond its reports. Server changes
	// when the store may have lost writes, and is 0 if it cannot tell.
	Found, Server int64

	// Period is a budget's. Peak is the most that it had used of this Max in the
	// period, before this step.
	Period Period
	Peak   int64

	// Credit is the part of Max that credits give. Logged says that there are changes which other
	// credits may pay for, so that a recount may raise Max.
	Credit int64
	Logged bool
}

// Time is the store's, in Unix milliseconds, if a budget's period is known.
func (s *State) Time() int64 { return s.Period.End - s.ResetsIn.Milliseconds() }

// Reserved is the amount in flight.
func (s *State) Reserved() int64 { return s.Bound - s.Settled }

// EndedOverlap is what the last recount may have counted twice and the next would
// not. Overlap can be told apart only once its creates have ended.
func (s *State) EndedOverlap() int64 { return max(0, min(s.Overlap, s.Settled-max(0, s.Count))) }

// Slack is the most that a recount is known to be able to take off the bound.
func (s *State) Slack() int64 {
	slack := s.Freed + s.EndedOverlap()
	if s.Due <= s.Now {
		slack += s.Reserved()
	}
	return slack
}

// Upper is the usage that admission goes by, in which Used is an upper bound.
func (s *State) Upper() Usage {
	return Usage{Max: s.Max, Used: s.Settled, Reserved: s.Reserved(), ResetsIn: s.ResetsIn}
}

// Likely is the usage that takes deletes at their word, and counts no overlap twice.
func (s *State) Likely(kind *Kind) Usage {
	u := s.Upper()
	if kind.Counted {
		u.Used = max(0, u.Used-s.Freed-s.Doubled)
	} else {
		u.Used -= s.Overlap
	}
	return u
}
