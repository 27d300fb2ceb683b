package rediscaps

import (
	"context"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/rediscaps/rediscaps/internal/credit"
	"github.com/rediscaps/rediscaps/internal/store"
)

// CreditFunc returns all that was ever bought or given on top of one budget's Max, also what
// has expired. It runs with MaxFunc and under its rules, so call [CountLimiter.Refresh] after a purchase.
// It is called for each of the limiter's budgets: key.Limit says which.
//
// Usage takes the period's allowance first, and then the live credit that expires soonest.
// What a credit has left carries into later periods. Usage is never moved: a downgrade does
// not make earlier usage eat a credit, a new credit does not pay for what nothing covered, and
// one that is no longer returned just gives no more. A Refund restores the credit drawn last.
//
// The counter remembers what each credit has given. After a loss of data that is worked out
// again from SpentFunc, and the observer is told. That uses today's allowance and anchor for
// all periods, so it is exact only if they have not changed. With no SpentFunc the store is the
// only record. A credit whose end is put off has only what it had left. More than 1,000 unexpired credits is an [ErrConfig].
type CreditFunc func(ctx context.Context, key Key) ([]Credit, error)

// Credit is an amount on top of a budget's Max, such as a top-up.
type Credit struct {
	ID      string // unique for the counter, and 1 to MaxIDLength bytes of UTF-8
	Amount  int64
	Starts  time.Time // required
	Expires time.Time // zero: never
}

func (f CreditFunc) bind(ctx context.Context, c store.Counter, now int64) ([]store.Credit, error) {
	given, err := f(ctx, keyOf(c))
	if err != nil {
		return nil, fmt.Errorf("CreditFunc: %w", err)
	}
	credits, seen, unexpired := make([]store.Credit, len(given)), make(map[string]bool, len(given)), 0
	for i, g := range given {
		problem := g.problem()
		if seen[g.ID] {
			problem = "has the ID of another"
		}
		if seen[g.ID] = true; problem != "" {
			return nil, configErrorf("CreditFunc's credit %q for %v %s", g.ID, c, problem)
		}
		if credits[i] = (store.Credit{ID: g.ID, Amount: g.Amount, Starts: g.Starts.UnixMilli()}); !g.Expires.IsZero() {
			credits[i].Expires = g.Expires.UnixMilli()
		}
		// A credit that was bought just now starts at once, though the database's clock is ahead.
		if ahead := credits[i].Starts - now; ahead > 0 && ahead <= clockSlack.Milliseconds() {
			credits[i].Starts = now
		}
		if !credits[i].HasExpired(now) {
			unexpired++
		}
	}
	if unexpired > credit.MaxCredits {
		return nil, configErrorf("CreditFunc's result for %v has %d unexpired credits, and the most is %d", c, unexpired, credit.MaxCredits)
	}
	return credits, nil
}

const clockSlack = time.Second

func (c *Credit) problem() string {
	switch {
	case c.ID == "" || len(c.ID) > MaxIDLength || !utf8.ValidString(c.ID):
		return fmt.Sprintf("needs an ID of 1 to %d bytes of UTF-8", MaxIDLength)
	case c.Amount < 0 || c.Amount > MaxAmount:
		return fmt.Sprintf("has the Amount %d, which must be from 0 to %d", c.Amount, MaxAmount)
	case c.Starts.UnixMilli() < 0 || c.Starts.Year() > 9999:
		return "needs a Starts from 1970 to 9999"
	case !c.Expires.IsZero() && (c.Expires.Before(c.Starts) || c.Expires.UnixMilli() <= 0 || c.Expires.Year() > 9999):
		return "needs an Expires that is zero, or from its Starts to 9999"
	}
	return ""
}
