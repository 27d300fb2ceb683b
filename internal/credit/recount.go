package credit

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// MaxCredits bounds the unexpired credits of one counter.
const MaxCredits = 1000

// Recount is what one recount knows of a budget.
type Recount struct {
	Now       int64
	Period    store.Period
	Allowance int64
	Credits   []store.Credit

	// Stored is what the store has kept. Counted says that it knew of a period.
	Stored  store.CreditLog
	Counted bool

	// Count is what SpentFunc has found in the period, or NoCount.
	Count int64

	// PeriodAt returns the period that the calendar has at a time.
	PeriodAt func(at int64) store.Period

	// Spent is SpentFunc, or nil.
	Spent func(span store.Period) (int64, error)
}

// Settle enters what was used since the last recount, and sets found's Max and Credits.
// rebuilt says that the ledger was missing, and that the table shows that credits have given something.
func (r *Recount) Settle(found *store.Findings) (rebuilt bool, _ error) {
	r.Credits = slices.SortedFunc(slices.Values(r.Credits), drawOrder)
	l, fromTable, err := r.open()
	if err == nil {
		err = r.catchUp(l)
	}
	if err != nil {
		return false, err
	}
	l.Start = r.Period.Start // After a Reset, it may have begun before the ledger's last period ended.
	if err := r.enterCount(l, r.Stored.Used, r.Count); err != nil {
		return false, err
	}
	rebuilt = fromTable && slices.ContainsFunc(l.Accounts, func(a *account) bool { return a.Given > 0 })

	for _, at := range r.startsAndEnds() {
		l.addMark(at)
	}
	if l.Allowance != r.Allowance {
		l.addMark(r.Now)
		l.Allowance = r.Allowance
	}
	l.beginSpan(r.Now, r.Credits)
	terms := &store.CreditTerms{Boundaries: l.boundaries(), Until: l.Until}
	found.Max, terms.Credit = l.limit()
	inPeriod := func(c store.Credit) bool { return c.Starts < l.End && !c.HasExpired(l.Start) } // Late usage may draw from it.
	if len(l.Accounts) > 0 || l.drawn() > 0 || l.Forgot != 0 || slices.ContainsFunc(r.Credits, inPeriod) {
		text, _ := json.Marshal(l) // It has only numbers and valid text.
		terms.Ledger = string(text)
	}
	for _, a := range l.Accounts {
		left := store.Century
		if a.Expires != 0 && r.Spent != nil { // With no table, nothing else could tell what it has left if its end is put off.
			left = time.Duration(min(a.Expires-r.Now, store.Century.Milliseconds())) * time.Millisecond
		}
		terms.Keep = max(terms.Keep, left)
	}
	found.Credits = terms
	return rebuilt, nil
}

// startsAndEnds returns the credits' so far, in order.
func (r *Recount) startsAndEnds() (times []int64) {
	for _, c := range r.Credits {
		times = append(times, c.Starts, c.Expires)
	}
	slices.Sort(times)
	return slices.DeleteFunc(times, func(at int64) bool { return at > r.Now })
}

func drawOrder(a, b store.Credit) int {
	never := func(c store.Credit) int64 { return cmp.Or(c.Expires, store.Unlimited) }
	return cmp.Or(cmp.Compare(never(a), never(b)), cmp.Compare(a.Starts, b.Starts), strings.Compare(a.ID, b.ID))
}

// open returns the stored ledger, or else a new one. If the counter was lost, that is for the table to fill.
func (r *Recount) open() (l *ledger, fromTable bool, err error) {
	l = new(ledger)
	if json.Unmarshal([]byte(r.Stored.Ledger), l) == nil && !slices.Contains(l.Accounts, nil) {
		if err := r.recall(l); err != nil {
			return nil, false, err
		}
		switch {
		case !r.Counted && r.Period.Start < l.End: // The store forgets a running period only in a Reset.
			err = r.reset(l)
		case l.Start >= r.Period.Start:
			l.moveEnd(r.Period.End)
		}
		return l, false, err
	}

	r.Stored.Started, r.Stored.Changes = false, nil
	if r.Spent == nil || r.Counted && r.Stored.Ledger == "" { // The last recount knew of no credit.
		l = &ledger{book: book{Allowance: r.Allowance}}
		l.beginPeriod(r.Period)
		l.beginSpan(r.Now, nil)
		return l, false, nil
	}
	return r.beginReplay(r.Period.Start), true, nil
}

// beginReplay returns an empty ledger that begins with the first credit that matters to the period from.
func (r *Recount) beginReplay(from int64) *ledger {
	l := &ledger{book: book{Allowance: r.Allowance}}
	for _, c := range slices.Backward(r.Credits) { // What an expired one gave, a live one did not.
		if c.HasExpired(from) {
			l.Forgot = max(l.Forgot, c.Expires)
		} else if c.Starts < from {
			from = r.periodAt(c.Starts).Start
		}
	}
	l.beginPeriod(r.periodAt(from))
	l.beginSpan(l.Start, r.Credits)
	return l
}

// recall opens accounts for the credits that the ledger may have forgotten, and that have come back.
// The table tells what they gave until then. With no table they count as used up.
func (r *Recount) recall(l *ledger) error {
	var back []*account
	past := Recount{Now: l.Forgot, Allowance: r.Allowance, Credits: slices.Clone(r.Credits), PeriodAt: r.PeriodAt, Spent: r.Spent}
	for i, c := range r.Credits {
		if c.Starts < l.Forgot && c.Amount > 0 && !c.HasExpired(l.At) && l.account(c.ID) == nil {
			back, past.Credits[i].Expires = append(back, &account{ID: c.ID, Given: c.Amount}), l.Forgot
		}
	}
	if l.Accounts = append(l.Accounts, back...); len(back) == 0 || r.Spent == nil {
		return nil
	}
	slices.SortFunc(past.Credits, drawOrder)
	past.Period = r.periodAt(past.Now)
	replay := past.beginReplay(past.periodAt(past.Now - 1).Start)
	if err := past.catchUp(replay); err != nil {
		return err
	}
	for _, a := range back {
		a.Given = cmp.Or(replay.account(a.ID), new(account)).Given
	}
	return nil
}

// reset fits the ledger to a counter that starts afresh. A new anchor then holds at once,
// so the period may have another start.
func (r *Recount) reset(l *ledger) error {
	if r.Spent == nil {
		if l.End > r.Now { // What credits gave in a period that is over stands.
			r.Stored.Started, r.Stored.Changes = false, nil
			l.enter(0)
			l.beginPeriod(r.Period)
			l.beginSpan(r.Now, r.Credits)
		}
		return nil
	}

	// What the table still has stays with whatever paid for it. The rest is given back, as in a refund.
	r.Stored.Started, r.Stored.Changes, l.Marks = false, nil, nil
	start := r.Period.Start
	if start > l.Start {
		l.moveEnd(start) // Later usage belongs to the new period.
	} else {
		l.moveEnd(r.Period.End)
	}
	spent, err := r.Spent(store.Period{Start: l.Start, End: l.Until})
	if err != nil {
		return err
	}
	if l.enter(spent); start < l.Start { // The period takes in usage that an earlier one has paid for.
		spent, err = r.Spent(store.Period{Start: start, End: l.Start})
		l.Start, l.Used, l.Last = start, min(l.Used+spent, store.MaxAmount), nil
	}
	return err
}

func (r *Recount) periodAt(at int64) store.Period {
	if at >= r.Period.Start {
		return r.Period
	}
	period := r.PeriodAt(at)
	period.End = min(period.End, r.Period.Start)
	return period
}

// catchUp enters the usage at each boundary that has passed, and at each refund.
func (r *Recount) catchUp(l *ledger) error {
	used, late, err := r.enterBackdated(l)
	if err == nil {
		err = r.recheckLast(l)
	}
	if err != nil {
		return err
	}
	for l.Until <= r.Now {
		used, late = l.follow(used, late, l.Until)
		// The table matters where a credit could pay for it, and in the last two periods.
		if r.Spent != nil && (l.creditRest() > 0 || l.Until < l.End || l.End >= r.Period.Start) {
			spent, err := r.Spent(store.Period{Start: l.Start, End: l.Until})
			if err != nil {
				return err
			}
			if err := r.enterCount(l, used, spent); err != nil {
				return err
			}
			used = l.Used
		}
		l.enter(used)
		l.addMark(l.Until)
		at := l.Until
		if at == l.End {
			limit := r.periodAt(r.Period.Start - 1).Start // That period may still get late usage.
			if len(late) > 0 {
				limit = min(limit, late[0].At)
			}
			if at, err = r.skipQuiet(l, at, limit); err != nil {
				return err
			}
			period := r.periodAt(at)
			period.Start, used = max(period.Start, at), 0
			l.Last, l.Recheck = new(l.book), l.End+recheckFor
			l.beginPeriod(period)
		}
		l.beginSpan(at, r.Credits)
	}
	l.follow(used, late, store.Unlimited) // For the refunds of the span that is running. Settle enters its usage.
	return nil
}

// skipQuiet passes over periods that have used no more than one allowance between them, in ever
// longer steps. So a quiet tenant's years cost few queries. It returns the start of the next period.
func (r *Recount) skipQuiet(l *ledger, at, limit int64) (int64, error) {
	for periods := 2; r.Spent != nil; periods *= 2 {
		end := at
		for i := 0; i < periods && r.periodAt(end).End <= limit; i++ {
			end = r.periodAt(end).End
		}
		if end == at {
			break
		}
		if spent, err := r.Spent(store.Period{Start: at, End: end}); err != nil || spent > l.Allowance {
			return at, err
		}
		at = end
	}
	return at, nil
}
