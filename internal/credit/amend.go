package credit

import (
	"cmp"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// maxMarks bounds a book's. Usage from before the oldest counts as just before it, as far as the allowance goes.
const maxMarks = 16

// mark is a book as it stood at a boundary.
type mark struct {
	At        int64 `json:"at"`
	Allowance int64 `json:"allowance"`
	Used      int64 `json:"used,omitempty"`
	Beyond    int64 `json:"beyond,omitempty"` // the sum of the draws
}

func (b *book) markAt(at int64) mark {
	return mark{At: at, Allowance: b.Allowance, Used: b.Used, Beyond: b.beyond()}
}

// addMark takes all that has been entered for usage from before the boundary.
func (b *book) addMark(at int64) {
	if n := len(b.Marks); b.Start < at && at < b.End && (n == 0 || b.Marks[n-1].At < at) {
		b.Marks = append(b.Marks[max(0, n+1-maxMarks):], b.markAt(at))
	}
}

// boundaries returns those that have passed, the latest first.
func (l *ledger) boundaries() (times []int64) {
	for _, b := range []*book{&l.book, l.Last} {
		if b != nil {
			for _, m := range slices.Backward(b.Marks) {
				times = append(times, m.At)
			}
			times = append(times, b.Start)
		}
	}
	return times[:min(len(times), store.MaxBoundaries)]
}

// amend enters a change of usage from before the ledger's span, under the terms of its time. Later usage
// may then have other payers, so it is taken out first and entered again. credits are in the order of drawing.
func (l *ledger) amend(b *book, change store.Charge, credits []store.Credit) {
	payers := l.payersSince(change.At, credits)
	if b == l.Last {
		defer l.release(payers)()
	}
	defer l.takeOut(b, change.At, payers)()
	if change.Amount < 0 {
		l.giveBack(b, min(b.Used, -change.Amount))
	} else {
		b.chargeAt(change, payers)
	}
}

// takeOut undoes the usage of the spans that begin after a time, and returns a function that enters it again.
func (l *ledger) takeOut(b *book, after int64, payers []payer) (putBack func()) {
	ends := append(slices.Clone(b.Marks), b.markAt(store.Unlimited))
	first := slices.IndexFunc(ends, func(m mark) bool { return after < m.At })
	b.Marks, ends = b.Marks[:first], ends[first:]

	undone := make([][]draw, len(ends))
	for i := len(ends) - 1; i > 0; i-- {
		undone[i] = l.undraw(b, ends[i].Beyond-ends[i-1].Beyond)
	}
	b.Used, b.Allowance = ends[0].Used, ends[0].Allowance
	return func() {
		for i := 1; i < len(ends); i++ {
			b.Marks = append(b.Marks, b.markAt(ends[i-1].At))
			b.Allowance = ends[i].Allowance
			l.enterAgain(b, store.Charge{At: ends[i-1].At, Amount: ends[i].Used - ends[i-1].Used}, undone[i], payers)
		}
	}
}

// enterAgain enters a span's usage, which had the given draws. What was uncovered, or paid by
// a credit that has been withdrawn since, stays so: other credits don't pay for that.
func (l *ledger) enterAgain(b *book, span store.Charge, draws []draw, payers []payer) {
	kept := slices.DeleteFunc(draws, func(d draw) bool {
		return slices.ContainsFunc(payers, func(p payer) bool { return p.ID == d.ID && p.isLive(span.At) })
	})
	for _, d := range kept {
		span.Amount -= d.Amount
	}
	b.chargeAt(span, payers)
	for _, d := range slices.Backward(kept) {
		b.Used += b.drawFrom(cmp.Or(l.account(d.ID), &account{ID: d.ID}), d.Amount)
	}
}

// release frees what the running period has drawn from the payers, for usage of the period before. It returns a
// function that draws that again. Only what a credit no longer has moves to others.
func (l *ledger) release(payers []payer) (redraw func()) {
	draws, byID := l.Draws, make(map[string]*payer, len(payers))
	for i := range payers {
		byID[payers[i].ID] = &payers[i]
	}
	for _, d := range draws {
		if p := byID[d.ID]; p != nil {
			p.account.Given -= d.Amount
		}
	}
	return func() {
		l.Draws = nil
		for _, d := range draws {
			if p := byID[d.ID]; p == nil {
				l.addDraw(d.ID, d.Amount)
			} else if gone := d.Amount - l.drawFrom(p.account, min(d.Amount, p.rest())); gone > 0 {
				l.drawAt(store.Charge{At: l.timeOfDraw(l.beyond() + gone), Amount: gone}, payers)
			}
		}
	}
}

// timeOfDraw returns a time in the span in which the period's draws reached a sum.
func (l *ledger) timeOfDraw(sum int64) int64 {
	if i := slices.IndexFunc(l.Marks, func(m mark) bool { return sum <= m.Beyond }); i >= 0 {
		return l.Marks[i].At - 1
	}
	return l.At
}

// payer is a credit with its account.
type payer struct {
	store.Credit
	account *account
}

func (p *payer) isLive(at int64) bool { return p.Starts <= at && !p.HasExpired(at) }

func (p *payer) rest() int64 { return p.Amount - p.account.Given }

// payersSince leaves out the credits that were made smaller than what they gave, and those that were forgotten.
func (l *ledger) payersSince(at int64, credits []store.Credit) (payers []payer) {
	known := l.accountsByID()
	for _, c := range credits {
		a := known[c.ID]
		if c.HasExpired(at) || a == nil && c.HasExpired(l.Forgot) {
			continue
		} else if a == nil {
			a = &account{ID: c.ID, Expires: c.Expires}
			l.Accounts = append(l.Accounts, a)
		}
		if a.Given <= c.Amount {
			payers = append(payers, payer{c, a})
		}
	}
	return payers
}

// chargeAt is ledger.charge with the credits of the usage's time.
func (b *book) chargeAt(usage store.Charge, payers []payer) {
	b.drawAt(store.Charge{At: usage.At, Amount: b.use(usage.Amount)}, payers)
}

// drawAt is for usage beyond the allowance.
func (b *book) drawAt(usage store.Charge, payers []payer) {
	amount := usage.Amount
	for _, p := range payers {
		if p.isLive(usage.At) {
			amount -= b.drawFrom(p.account, min(amount, p.rest()))
		}
	}
	b.addDraw(uncovered, amount)
}
