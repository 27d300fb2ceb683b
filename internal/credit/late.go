package credit

import (
	"cmp"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// recheckFor is how long a row may follow its period's end, or its Record, in milliseconds.
const recheckFor = 3_600_000

// enterCount brings the period's usage to what the store knows of, or to what the table has if that is more.
func (r *Recount) enterCount(l *ledger, known, counted int64) error {
	if counted > max(known, l.Used) {
		l.enter(max(known, l.Used))
		if err := r.enterMissed(l, &l.book, counted-l.Used, l.Marks); err != nil {
			return err
		}
	}
	l.enter(max(known, counted))
	return nil
}

// enterMissed enters the part of missed that the table has from before the last of marks.
func (r *Recount) enterMissed(l *ledger, b *book, missed int64, marks []mark) error {
	if len(marks) == 0 {
		return nil
	}
	last := marks[len(marks)-1]
	spent, err := r.Spent(store.Period{Start: b.Start, End: last.At})
	if missed = min(missed, spent-last.Used); err != nil || missed <= 0 {
		return err
	}
	used := b.Used + missed
	if err := r.enterMissed(l, b, missed, marks[:len(marks)-1]); err != nil {
		return err
	}
	l.amend(b, store.Charge{At: last.At - 1, Amount: used - b.Used}, r.Credits)
	return nil
}

// enterBackdated enters the logged changes that belong before the ledger's span. It returns
// the others in the order of their times, and the usage that they start from.
func (r *Recount) enterBackdated(l *ledger) (used int64, rest []store.Charge, _ error) {
	if used = l.Used; r.Stored.Started {
		used = r.Stored.UsedThen
	}
	for _, change := range slices.SortedStableFunc(slices.Values(r.Stored.Changes), func(a, b store.Charge) int { return cmp.Compare(a.At, b.At) }) {
		switch {
		case change.At < l.Start:
			if err := r.correctLast(l, change); err != nil {
				return 0, nil, err
			}
		case change.At < l.At:
			l.enter(max(l.Used, used))
			if used += change.Amount; change.Amount > 0 { // If it came during the last count, that may have entered it.
				change.Amount = max(0, used-l.Used)
			}
			l.amend(&l.book, change, r.Credits)
		default:
			rest = append(rest, change)
		}
	}
	return used, rest, nil
}

// correctLast enters a change in the period before. If there is a table it goes by that,
// since the count at the period's end may have found the change already.
func (r *Recount) correctLast(l *ledger, change store.Charge) error {
	last := l.Last
	inLast := last != nil && last.Start <= change.At && change.At < last.End
	switch {
	case r.Spent == nil && inLast:
		l.amend(last, change, r.Credits)
	case r.Spent == nil: // Of other periods nothing is kept, so all that is sure is what passes a whole allowance.
		l.amend(&book{Allowance: l.Allowance}, change, r.Credits)
	case inLast && change.Amount > 0:
		l.Recheck = r.Now + recheckFor
	case inLast:
		spent, err := r.Spent(store.Period{Start: last.Start, End: last.End})
		if err != nil {
			return err
		}
		change.Amount = min(0, max(change.Amount, spent-last.Used))
		l.amend(last, change, r.Credits)
	}
	return nil
}

// recheckLast enters the rows that the period before has gained.
func (r *Recount) recheckLast(l *ledger) error {
	if r.Spent == nil || l.Last == nil || l.Recheck == 0 {
		return nil
	}
	if l.Recheck <= r.Now {
		l.Recheck = 0
	}
	return r.enterMissed(l, l.Last, store.MaxAmount, append(slices.Clone(l.Last.Marks), l.Last.markAt(l.Last.End)))
}
