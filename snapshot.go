package rediscaps

import "time"

// retryInFlight is the wait to suggest when a refusal rests on creates in
// flight. Most creates are over in far less.
const retryInFlight = time.Second

// snapshot is a counter's state in Redis. docs/storage.md describes the fields.
type snapshot struct {
	basis   int64         // the serial of the recount to rely on, or 0 if there is none
	age     time.Duration // since that recount began
	serial  int64         // of the last recount that began
	now     time.Duration // on the counter's own clock
	max     int64
	bound   int64
	settled int64
	freed   int64
	overlap int64
	doubled int64
	count   int64         // or noCount
	due     time.Duration // no lease runs out before this
	resets  time.Duration // from now
}

func (r *numberReply) snapshot() snapshot {
	n := r.next(13)
	return snapshot{
		basis: n[0], age: milliseconds(n[1]), serial: n[2], now: milliseconds(n[3]), max: maxFromScript(n[4]),
		bound: n[5], settled: n[6], freed: n[7], overlap: n[8], doubled: n[9], count: n[10],
		due: milliseconds(n[11]), resets: milliseconds(n[12]),
	}
}

func (s *snapshot) reserved() int64 { return s.bound - s.settled }

// endedOverlap is what the last recount may have counted twice, and the next
// would not: overlap can be told apart only once it has ended.
func (s *snapshot) endedOverlap() int64 { return max(0, min(s.overlap, s.settled-max(0, s.count))) }

// slack is the most that a recount is known to be able to take off the bound.
func (s *snapshot) slack() int64 {
	slack := s.freed + s.endedOverlap()
	if s.due <= s.now {
		slack += s.reserved()
	}
	return slack
}

// reading is the counter as admission sees it: Used is an upper bound.
func (s *snapshot) reading(t *target) reading {
	r := reading{target: t, Counter: Counter{
		Key: t.key, Max: s.max, Used: s.settled, Reserved: s.reserved(), Window: t.rule.Window, ResetsIn: s.resets,
	}}
	if t.rule.counted {
		r.slack = s.slack()
	}
	return r
}

// estimate is the counter as it most likely is, taking deletes at their word.
func (s *snapshot) estimate(t *target) Counter {
	c := s.reading(t).Counter
	if t.rule.counted {
		c.Used = max(0, c.Used-s.freed-s.doubled)
	}
	return c
}

// reading is a counter's state, from Redis or from the callbacks.
type reading struct {
	Counter
	target *target
	slack  int64 // how much of Used and Reserved a recount might take away
}

func (r *reading) fits(amount int64) bool { return amount <= r.Available() }

// mightFit reports whether a recount could make room for amount.
func (r *reading) mightFit(amount int64) bool {
	return amount <= r.Max-max(0, r.Used+r.Reserved-r.slack)
}

// refusal returns nil if the counter has room for its target's amount.
func (r *reading) refusal() *LimitError {
	amount := r.target.amount
	if r.target.rule.Shadow || r.fits(amount) {
		return nil
	}
	refusal := &LimitError{Counter: r.Counter, Requested: amount}
	switch {
	case amount > r.Max:
	case r.Window > 0:
		refusal.RetryAfter = r.ResetsIn
	case amount <= r.Max-r.Used+r.slack:
		refusal.RetryAfter = retryInFlight
	}
	return refusal
}

// harder returns the refusal to report: one that waiting won't fix, or else the
// longer wait. Either may be nil.
func harder(a, b *LimitError) *LimitError {
	if a == nil || b != nil && a.RetryAfter != 0 && (b.RetryAfter == 0 || b.RetryAfter > a.RetryAfter) {
		return b
	}
	return a
}
