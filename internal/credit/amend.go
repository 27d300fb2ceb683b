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
	if at > b.lastBoundary() && at < b.End {
		b.Marks = append(b.Marks[max(0, len(b.Marks)+1-maxMarks):], b.markAt(at))
	}
}

func (b *book) lastBoundary() int64 {
	if len(b.Marks) == 0 {
		return b.Start
	}
	return b.Marks[len(b.Marks)-1].At
}

// amend enters a change of usage from before the ledger's span, under the terms of its time. The usage
// of later spans may then have other payers, so it is taken out first and entered again. credits are in
// the order of drawing.
func (l *ledger) amend(b *book, change store.Charge, credits []store.Credit) {
	payers := l.payersSince(change.At, credits)
	ends := append(slices.Clone(b.Marks), b.markAt(store.Unlimited))
	first := slices.IndexFunc(ends, func(m mark) bool { return change.At < m.At })
	b.Marks, ends = b.Marks[:first], ends[first:]

	undone := make([][]draw, len(ends))
	for i := len(ends) - 1; i > 0; i-- {
		undone[i] = l.undraw(b, ends[i].Beyond-ends[i-1].Beyond)
	}
	if b.Used, b.Allowance = ends[0].Used, ends[0].Allowance; change.Amount < 0 {
		l.giveBack(b, min(b.Used, -change.Amount))
	} else {
		b.chargeAt(change, payers)
	}
	for i := 1; i < len(ends); i++ {
		b.Marks = append(b.Marks, b.markAt(ends[i-1].At))
		b.Allowance = ends[i].Allowance
		span := store.Charge{At: ends[i-1].At, Amount: ends[i].Used - ends[i-1].Used}
		span.Amount -= l.redrawWithdrawn(b, undone[i], span.At, payers)
		b.chargeAt(span, payers)
	}
}

// payer is a credit with its account.
type payer struct {
	store.Credit
	account *account
}

func (p *payer) isLive(at int64) bool { return p.Starts <= at && !p.HasExpired(at) }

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

// redrawWithdrawn puts back the draws on credits that could not pay at that time today, since
// other credits don't pay for those. It returns their sum.
func (l *ledger) redrawWithdrawn(b *book, draws []draw, at int64, payers []payer) (sum int64) {
	for _, d := range draws {
		if d.ID != uncovered && !slices.ContainsFunc(payers, func(p payer) bool { return p.account.ID == d.ID && p.isLive(at) }) {
			sum += b.drawFrom(cmp.Or(l.account(d.ID), &account{ID: d.ID}), d.Amount)
		}
	}
	b.Used += sum
	return sum
}

// chargeAt is ledger.charge with the credits of the usage's time.
func (b *book) chargeAt(usage store.Charge, payers []payer) {
	amount := b.use(usage.Amount)
	for _, p := range payers {
		if p.isLive(usage.At) {
			amount -= b.drawFrom(p.account, min(amount, p.Amount-p.account.Given))
		}
	}
	b.addDraw(uncovered, amount)
}
