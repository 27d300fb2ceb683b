package quota

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// record is what the store keeps of a request's ID: beside the tenant's counters, and
// another beside the global ones. Its body is JSON, which docs/storage.md describes.
type record struct {
	Tries []*try `json:"t,omitempty"`

	// Committed is the try that was committed, spent or recorded, if one was.
	Committed string `json:"c,omitempty"`

	// Global has the amounts that the last try has on global counters, so that
	// anybody can complete that step.
	Global []recordedPart `json:"g,omitempty"`

	// Spent says that the global step is a decision, which may still refuse.
	Spent bool `json:"s,omitempty"`

	// Attempt is the version that charged the tenant's side ahead of a global step. Void, on the
	// global side, has the last attempts that gave up on theirs.
	Attempt string   `json:"a,omitempty"`
	Void    []string `json:"v,omitempty"`

	// At is the time that Record was given for the global step, in Unix milliseconds.
	At int64 `json:"w,omitempty"`

	version string
	age     time.Duration // since it was written
	now     time.Duration // on its own clock, when it was read
}

// try is one grant under an ID. It is named for the version that its first step wrote.
type try struct {
	Name  string         `json:"n"`
	State tryState       `json:"s,omitempty"`
	Parts []recordedPart `json:"p,omitempty"`

	// Holder is the handle that has taken it over, if any has.
	Holder string `json:"h,omitempty"`

	// Waived says that it has lost its estimates on budgets to another try's commit, and pays them nothing.
	Waived bool `json:"w,omitempty"`

	// Lease is an open or lapsed try's, in milliseconds. It runs out at Ends on the record's clock, and
	// was last renewed at the store's time Renewed. Both are 0 if that was the step that wrote the record.
	Lease   int64 `json:"l,omitempty"`
	Ends    int64 `json:"e,omitempty"`
	Renewed int64 `json:"r,omitempty"`
}

type tryState int

const (
	tryEnded tryState = iota
	tryOpen
	tryLapsed // its reservations were given up, and it may be resumed
)

// recordedPart is a part of a try. With no ticket it is an amount that is wanted, or that was
// used and holds nothing.
type recordedPart struct {
	Limit   string `json:"l"`
	Meaning string `json:"m"`
	Values  string `json:"v,omitempty"`
	Amount  int64  `json:"a,omitempty"`

	// Report is the counter's at the last renewal, on the first of its parts.
	Report *int64 `json:"r,omitempty"`

	// Step is the version of the step that took it, unless that was the try's first.
	Step string `json:"g,omitempty"`

	// Stamp, counting from 1, says where the store has put the ticket. Otherwise it is here.
	Stamp int `json:"s,omitempty"`

	ID      uint64 `json:"i,omitempty"`
	Seat    byte   `json:"t,omitempty"`
	Found   int64  `json:"f,omitempty"`
	Charged bool   `json:"c,omitempty"`
	Epoch   int64  `json:"e,omitempty"`
	At      int64  `json:"w,omitempty"` // in nanoseconds
	Reset   int64  `json:"x,omitempty"`
}

func recordPart(c store.Counter, amount int64) recordedPart {
	return recordedPart{Limit: c.Rule.Name, Meaning: c.Rule.Keys.Meaning(), Values: c.Values, Amount: amount}
}

func (p *recordedPart) setTicket(t store.Ticket) {
	p.Stamp, p.ID, p.Seat, p.Found, p.Charged, p.Epoch, p.At = 0, t.ID, t.Seat, t.Found, t.Charged, t.Epoch, int64(t.At)
}

// ticket counts as renewed, since another handle may have moved it out of its group.
func (p *recordedPart) ticket() store.Ticket {
	return store.Ticket{
		ID: p.ID, Seat: p.Seat, Leased: p.ID != 0, Renewed: true, Found: p.Found, Charged: p.Charged, Epoch: p.Epoch, At: time.Duration(p.At),
	}
}

func (p *recordedPart) sameCounter(other *recordedPart) bool {
	return p.Limit == other.Limit && p.Meaning == other.Meaning && p.Values == other.Values
}

// sameSpan reports whether two charges on a counter went to one window, bucket or period.
func (p *recordedPart) sameSpan(other *recordedPart, rule *store.Rule) bool {
	return p.Epoch == other.Epoch && p.Reset == other.Reset &&
		(!rule.Kind.Buckets || rule.BucketEnd(time.Duration(p.At)) == rule.BucketEnd(time.Duration(other.At)))
}

// readRecord fills in what the store added to the body.
func readRecord(stored *store.StoredRecord) (*record, error) {
	r := &record{version: stored.Version, now: stored.Now, age: stored.Now - stored.Written}
	if stored.Version == store.NoRecord {
		return r, nil
	}
	if err := json.Unmarshal([]byte(stored.Body), r); err != nil || slices.Contains(r.Tries, nil) {
		return nil, fmt.Errorf("an ID's record is garbled: %q", stored.Body)
	}
	for _, t := range r.Tries {
		if t.State == tryOpen && t.Ends == 0 {
			t.Ends, t.Renewed = stored.Written.Milliseconds()+t.Lease, stored.WallTime
		}
		for i := range t.Parts {
			if p := &t.Parts[i]; p.Stamp > 0 && p.Stamp <= len(stored.Stamps) {
				stamp := stored.Stamps[p.Stamp-1]
				if p.Charged && !stamp.Ticket.Held() { // A Redate has left it where it was.
					stamp = store.Stamp{Ticket: p.ticket(), Reset: p.Reset}
				}
				p.setTicket(stamp.Ticket)
				p.Reset = stamp.Reset
			}
		}
	}
	return r, nil
}

func (r *record) clone() *record {
	c := *r
	c.Tries = make([]*try, len(r.Tries), len(r.Tries)+1)
	for i, t := range r.Tries {
		c.Tries[i] = new(*t)
		c.Tries[i].Parts = slices.Clone(t.Parts)
	}
	return &c
}

func (r *record) find(name string) *try {
	for _, t := range r.Tries {
		if t.Name == name {
			return t
		}
	}
	return nil
}

// last returns an ended try with nothing if there is none.
func (r *record) last() *try {
	if len(r.Tries) == 0 {
		return new(try)
	}
	return r.Tries[len(r.Tries)-1]
}

// addPast adds a try that the store has missed or lost. A try that is open or may be
// resumed stays the last, since that is the one that other calls look at.
func (r *record) addPast(t *try) {
	at := len(r.Tries)
	if r.last().State != tryEnded {
		at--
	}
	r.Tries = slices.Insert(r.Tries, at, t)
}

// overdue reports whether the try is open, and its lease has run out.
func (r *record) overdue(t *try) bool {
	return t.State == tryOpen && t.Ends != 0 && t.Ends <= r.now.Milliseconds()
}

// limits names those that the record is about.
func (r *record) limits() (names []string) {
	for _, t := range r.Tries {
		for i := range t.Parts {
			if !slices.Contains(names, t.Parts[i].Limit) {
				names = append(names, t.Parts[i].Limit)
			}
		}
	}
	return names
}

// longestLease is that of the tries that are open.
func (r *record) longestLease() (longest time.Duration) {
	for _, t := range r.Tries {
		if t.State == tryOpen {
			longest = max(longest, time.Duration(t.Lease)*time.Millisecond)
		}
	}
	return longest
}

// These bound a record whose request keeps failing.
const (
	triesKeptApart    = 4
	chargesForCounter = 32 // more than a sliding limit has buckets
)

// compact sums the charges of old tries in one try that has no name, for a refund to find.
func (r *record) compact(rules Rules) {
	for len(r.Tries) > triesKeptApart+1 {
		sum, old := r.Tries[0], slices.Concat(r.Tries[0].Parts, r.Tries[1].Parts)
		*sum, r.Tries = try{}, slices.Delete(r.Tries, 1, 2)
		for _, p := range old {
			if rule := rules.Named(p.Limit); p.Charged && rule != nil {
				sum.addCharge(p, rule)
			}
		}
	}
}

func (r *record) compacted() bool { return len(r.Tries) > 0 && r.Tries[0].Name == "" }

// restore takes a try back out of the sum, so that its late commit pays only the difference. seen is the
// try as its handle last saw it. It comes back ended: a cancel may be a retry of one that the sum has.
func (r *record) restore(seen *try, rules Rules) {
	sum, t := r.Tries[0], &try{Name: seen.Name}
	for _, total := range totals(seen.Parts) {
		rule := rules.Named(total.Limit)
		if rule == nil {
			continue
		}
		var charged int64
		for _, p := range seen.Parts {
			if p.Charged && p.sameCounter(&total) {
				charged += sum.moveCharge(t, p.Amount, func(in *recordedPart) bool { return in.sameCounter(&p) && in.sameSpan(&p, rule) })
			}
		}
		if !rule.Kind.Leased {
			continue
		}
		if total.Report != nil { // It was charged that when it was given up.
			charged += sum.moveCharge(t, *total.Report-charged, total.sameCounter)
		}
		total.Amount, total.Report = max(0, total.Amount-charged), nil
		t.Parts = append(t.Parts, total)
	}
	r.Tries = slices.Insert(r.Tries, 1, t)
}

// moveCharge moves up to amount from the charges that match to another try, and returns how much.
func (t *try) moveCharge(to *try, amount int64, match func(*recordedPart) bool) (moved int64) {
	for i := range t.Parts {
		if p := &t.Parts[i]; p.Charged && p.Amount > 0 && moved < amount && match(p) {
			share := *p
			share.Amount = min(p.Amount, amount-moved)
			p.Amount, moved, to.Parts = p.Amount-share.Amount, moved+share.Amount, append(to.Parts, share)
		}
	}
	return moved
}

func (t *try) hasCounterOf(p *recordedPart) bool {
	return slices.ContainsFunc(t.Parts, func(other recordedPart) bool { return other.sameCounter(p) })
}

func (t *try) addCharge(p recordedPart, rule *store.Rule) {
	var onCounter []int
	for i := range t.Parts {
		other := &t.Parts[i]
		if !other.sameCounter(&p) {
			continue
		}
		if other.sameSpan(&p, rule) {
			other.Amount = min(other.Amount+p.Amount, store.MaxAmount)
			return
		}
		onCounter = append(onCounter, i)
	}
	if p.Report, p.Step = nil, ""; len(onCounter) == chargesForCounter {
		t.Parts = slices.Delete(t.Parts, onCounter[0], onCounter[0]+1) // Its window is over.
	}
	t.Parts = append(t.Parts, p)
}

// totals returns one part with no ticket for each counter, with the sum of its amounts.
func totals(parts []recordedPart) (sums []recordedPart) {
	for _, p := range parts {
		if i := slices.IndexFunc(sums, func(sum recordedPart) bool { return sum.sameCounter(&p) }); i >= 0 {
			sums[i].Amount = min(sums[i].Amount+p.Amount, store.MaxAmount)
		} else {
			sums = append(sums, recordedPart{Limit: p.Limit, Meaning: p.Meaning, Values: p.Values, Amount: p.Amount, Report: p.Report})
		}
	}
	return sums
}
