// Package credit works out what a budget's credits have given, and so its Max.
//
// Between two boundaries, which are a period's end and a credit's start or end, the
// terms don't change. So a store needs only a Max, and the usage at the next boundary.
// Each recount then enters what was used since the last one in a ledger, span by span:
// first on the period's allowance, and then on the live credit that expires soonest.
package credit

import (
	"cmp"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// ledger is stored with the counter as JSON, which docs/storage.md describes. Times are in Unix milliseconds.
type ledger struct {
	book

	// The span of the period for which the terms hold.
	At    int64 `json:"at"`
	Until int64 `json:"until"`

	// Last is the period before, for the changes that come late. Recounts ask the table
	// for its rows again, until one has done so after the time Recheck.
	Last    *book `json:"last,omitempty"`
	Recheck int64 `json:"recheck,omitempty"`

	// Accounts are in the order in which they are drawn from.
	Accounts []*account `json:"credits"`

	// Forgot is when the last of the credits ended that have no account, though they may have given something.
	Forgot int64 `json:"forgot,omitempty"`
}

// book is one period's usage, and what has paid for it.
type book struct {
	Start     int64 `json:"start"`
	End       int64 `json:"end"`
	Allowance int64 `json:"allowance"`

	// Used is the usage that has been entered. Draws is the part beyond the allowance, in order.
	Used  int64  `json:"used,omitempty"`
	Draws []draw `json:"draws,omitempty"`

	// Marks are the period's latest boundaries, in order, for the usage that comes late.
	Marks []mark `json:"marks,omitempty"`
}

// uncovered is the ID of a draw that no credit has paid for.
const uncovered = ""

type draw struct {
	ID     string `json:"id"`
	Amount int64  `json:"amount"`
}

// account is one credit. Its Amount is 0 unless it is live in the span.
type account struct {
	ID      string `json:"id"`
	Amount  int64  `json:"amount,omitempty"`
	Given   int64  `json:"given,omitempty"` // in all periods
	Expires int64  `json:"expires,omitempty"`
}

func (a *account) rest() int64 { return max(0, a.Amount-a.Given) }

// drawn returns what credits have given in the period.
func (b *book) drawn() (sum int64) {
	for _, d := range b.Draws {
		if d.ID != uncovered {
			sum += d.Amount
		}
	}
	return sum
}

// beyond returns the usage that the allowance has not paid for.
func (b *book) beyond() (sum int64) {
	for _, d := range b.Draws {
		sum += d.Amount
	}
	return sum
}

func (b *book) allowanceRest() int64 { return max(0, b.Allowance-(b.Used-b.drawn())) }

func (l *ledger) creditRest() (sum int64) {
	for _, a := range l.Accounts {
		sum = min(sum+a.rest(), store.MaxAmount)
	}
	return sum
}

// enter brings the period's usage to used.
func (l *ledger) enter(used int64) {
	if used = max(0, used); used < l.Used {
		l.giveBack(&l.book, l.Used-used)
	} else {
		l.charge(used - l.Used)
	}
}

// follow adds the changes before a time to used, and returns the later ones. It enters each refund
// after the usage before it, since their sum would hide which credit the refund restores.
func (l *ledger) follow(used int64, changes []store.Charge, until int64) (int64, []store.Charge) {
	for ; len(changes) > 0 && changes[0].At < until; changes = changes[1:] {
		amount := changes[0].Amount
		if amount < 0 {
			l.enter(max(l.Used, used))
			l.enter(l.Used + amount)
		}
		used += amount
	}
	return used, changes
}

func (l *ledger) charge(amount int64) {
	amount = l.use(amount)
	for _, a := range l.Accounts {
		amount -= l.drawFrom(a, min(amount, a.rest()))
	}
	l.addDraw(uncovered, amount)
}

// use adds usage, and returns the part that is beyond the allowance.
func (b *book) use(amount int64) (beyond int64) {
	beyond = max(0, amount-b.allowanceRest())
	b.Used += amount
	return beyond
}

func (b *book) drawFrom(a *account, amount int64) int64 {
	a.Given += amount
	b.addDraw(a.ID, amount)
	return amount
}

func (b *book) addDraw(id string, amount int64) {
	if n := len(b.Draws); n > 0 && b.Draws[n-1].ID == id {
		b.Draws[n-1].Amount += amount
	} else if amount > 0 {
		b.Draws = append(b.Draws, draw{ID: id, Amount: amount})
	}
}

// giveBack undoes a period's latest draws, and then the allowance's part. So a credit never
// pays for what was uncovered before it.
func (l *ledger) giveBack(b *book, amount int64) {
	b.Used -= amount
	l.undraw(b, amount)
	beyond := b.beyond()
	for i, m := range b.Marks {
		b.Marks[i].Used, b.Marks[i].Beyond = min(m.Used, b.Used), min(m.Beyond, beyond)
	}
}

// undraw undoes the latest draws, up to amount, and returns them.
func (l *ledger) undraw(b *book, amount int64) (undone []draw) {
	for amount > 0 && len(b.Draws) > 0 {
		last := &b.Draws[len(b.Draws)-1]
		restored := min(amount, last.Amount)
		if a := l.account(last.ID); a != nil {
			a.Given -= restored
		}
		undone = append(undone, draw{ID: last.ID, Amount: restored})
		if last.Amount, amount = last.Amount-restored, amount-restored; last.Amount == 0 {
			b.Draws = b.Draws[:len(b.Draws)-1]
		}
	}
	return undone
}

func (l *ledger) beginPeriod(period store.Period) {
	l.book = book{Start: period.Start, End: period.End, Allowance: l.Allowance}
}

// moveEnd follows a new anchor.
func (l *ledger) moveEnd(end int64) {
	if l.Until == l.End || l.Until > end {
		l.Until = end
	}
	l.End = end
}

// beginSpan takes the terms from the given time until the next boundary. credits are in the
// order of drawing. One that has expired or is no longer among them is remembered, in case it comes back.
func (l *ledger) beginSpan(at int64, credits []store.Credit) {
	l.At, l.Until = at, l.End
	known := l.accountsByID()
	var accounts, ended []*account
	for _, c := range credits {
		a := cmp.Or(known[c.ID], &account{ID: c.ID})
		delete(known, c.ID)
		switch a.Amount, a.Expires = 0, c.Expires; {
		case c.HasExpired(at):
		case c.Starts > at:
			l.Until = min(l.Until, c.Starts)
		default:
			if a.Amount = c.Amount; c.Expires != 0 {
				l.Until = min(l.Until, c.Expires)
			}
		}
		if a.Given > 0 && c.HasExpired(at) {
			ended = append(ended, a)
		} else if a.Given > 0 || a.Amount > 0 {
			accounts = append(accounts, a)
		}
	}
	for _, a := range l.Accounts {
		if known[a.ID] != nil && a.Given > 0 {
			a.Amount, ended = 0, append(ended, a)
		}
	}
	l.Accounts = slices.Concat(accounts, l.keepLatest(ended))
}

// keepLatest bounds the accounts of credits that have ended.
func (l *ledger) keepLatest(ended []*account) []*account {
	end := func(a *account) int64 { return min(cmp.Or(a.Expires, l.At), l.At) }
	slices.SortStableFunc(ended, func(a, b *account) int { return cmp.Compare(end(b), end(a)) })
	if len(ended) <= MaxCredits {
		return ended
	}
	l.Forgot = max(l.Forgot, end(ended[MaxCredits]))
	return ended[:MaxCredits]
}

// account returns nil if the credit has none.
func (l *ledger) account(id string) *account {
	if i := slices.IndexFunc(l.Accounts, func(a *account) bool { return a.ID == id }); i >= 0 {
		return l.Accounts[i]
	}
	return nil
}

func (l *ledger) accountsByID() map[string]*account {
	byID := make(map[string]*account, len(l.Accounts))
	for _, a := range l.Accounts {
		byID[a.ID] = a
	}
	return byID
}

// limit returns the Max under which just what is left is available, and the credits' part of it.
func (l *ledger) limit() (limit, credit int64) {
	if l.Allowance == store.Unlimited {
		return store.Unlimited, 0
	}
	limit, credit = l.Allowance+l.drawn(), l.drawn()+l.creditRest()
	if rest := l.allowanceRest() + l.creditRest(); rest > 0 {
		limit = l.Used + rest
	}
	limit = min(limit, store.MaxAmount)
	return limit, min(credit, limit)
}
