package credit_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// row is a charge in the usage table.
type row struct {
	id     string
	at     time.Time
	amount int64
}

// model pays for each unit of usage by itself.
type model struct {
	month int
	paid  []string // for each unit of this month: a credit's ID, byAllowance or byNothing
	given map[string]int64
	rows  []charged // of this month, in the order of their times
}

type charged struct {
	row
	allowance int64
}

const byAllowance, byNothing = "allowance", "nothing"

func (m *model) count(payer string) int64 {
	return int64(len(slices.DeleteFunc(slices.Clone(m.paid), func(p string) bool { return p != payer })))
}

// payers returns who could pay for further units at a time, in order.
func (m *model) payers(at time.Time, allowance int64, credits []rediscaps.Credit) []string {
	if month := at.Year()*12 + int(at.Month()); month != m.month {
		m.month, m.paid, m.rows = month, nil, nil
	}
	payers := slices.Repeat([]string{byAllowance}, int(max(0, allowance-m.count(byAllowance)-m.count(byNothing))))
	expiry := func(c rediscaps.Credit) time.Time { return cmp.Or(c.Expires, at.AddDate(99, 0, 0)) }
	for _, c := range slices.SortedStableFunc(slices.Values(credits), func(a, b rediscaps.Credit) int {
		return cmp.Or(expiry(a).Compare(expiry(b)), a.Starts.Compare(b.Starts))
	}) {
		if !c.Starts.After(at) && expiry(c).After(at) {
			payers = append(payers, slices.Repeat([]string{c.ID}, int(max(0, c.Amount-m.given[c.ID])))...)
		}
	}
	return payers
}

// charge pays for the whole month again if the row is not its latest.
func (m *model) charge(r row, allowance int64, credits []rediscaps.Credit) {
	m.payers(r.at, allowance, credits)
	if i := slices.IndexFunc(m.rows, func(c charged) bool { return c.at.After(r.at) }); i >= 0 {
		rows := slices.Insert(m.rows, i, charged{r, allowance})
		m.refund(int64(len(m.paid)))
		m.rows = nil
		for _, c := range rows {
			m.charge(c.row, c.allowance, credits)
		}
		return
	}
	m.rows = append(m.rows, charged{r, allowance})
	payers := append(m.payers(r.at, allowance, credits), slices.Repeat([]string{byNothing}, int(r.amount))...)
	for _, payer := range payers[:r.amount] {
		m.paid = append(m.paid, payer)
		m.given[payer]++
	}
}

func (m *model) refund(amount int64) {
	for _, first := range []func(string) bool{func(p string) bool { return p != byAllowance }, func(string) bool { return true }} {
		for i := len(m.paid) - 1; i >= 0 && amount > 0; i-- {
			if first(m.paid[i]) {
				m.given[m.paid[i]]--
				m.paid, amount = slices.Delete(m.paid, i, i+1), amount-1
			}
		}
	}
}

// tenant is the database of one tenant with a monthly budget.
type tenant struct {
	mu        sync.Mutex
	allowance int64
	credits   []rediscaps.Credit
	rows      []row
	queries   int
	failure   error // of MaxFunc

	duringRecount func() // runs in the next one
}

func (d *tenant) change(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *tenant) withCredits(cfg *rediscaps.CountConfig) {
	cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (allowance int64, err error) {
		d.change(func() { allowance, err = d.allowance, d.failure })
		return allowance, err
	}
	cfg.CreditFunc = func(context.Context, rediscaps.Key) (credits []rediscaps.Credit, _ error) {
		var during func()
		if d.change(func() { credits, during, d.duringRecount = slices.Clone(d.credits), d.duringRecount, nil }); during != nil {
			during()
		}
		return credits, nil
	}
}

func (d *tenant) withTable(cfg *rediscaps.CountConfig) {
	cfg.SpentFunc = func(_ context.Context, _ rediscaps.Key, start, end time.Time) (sum int64, _ error) {
		d.change(func() {
			d.queries++
			for _, r := range d.rows {
				if !r.at.Before(start) && r.at.Before(end) {
					sum += r.amount
				}
			}
		})
		return sum, nil
	}
}

func TestTheBalanceMatchesAModelThatPaysForEachUnit(t *testing.T) {
	t.Parallel()
	for seed := range rig.Seeds(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rig.EachStore(t, []rediscaps.Limit{rig.TokenBudget(0)}, func(t *testing.T, g *rig.Gateway) { walk(t, g, seed) })
		})
	}
}

func walk(t *testing.T, g *rig.Gateway, seed uint64) {
	var (
		random   = rand.New(rand.NewPCG(seed, 1))
		d, m     = &tenant{allowance: 30}, &model{given: map[string]int64{}}
		hasTable = seed%2 == 0
		ctx      = t.Context()
		known    []row // whose IDs the store has
		refunded int   // the last month that had a refund, which does not say whose time it had
		plans    = []row{{amount: d.allowance}}
		history  string
	)
	p := g.Start(d.withCredits, func(cfg *rediscaps.CountConfig) {
		if cfg.RememberIDs = 400 * rig.OneDay; hasTable {
			d.withTable(cfg)
		}
	})
	days := func(most int) time.Duration { return time.Duration(random.IntN(most))*rig.OneDay + 30*time.Second }
	book := func(r row) {
		r.at = cmp.Or(r.at, g.Now())
		plan := slices.DeleteFunc(slices.Clone(plans), func(plan row) bool { return plan.at.After(r.at) })
		m.charge(r, plan[len(plan)-1].amount, d.credits)
		d.change(func() { d.rows, known = append(d.rows, r), append(known, r) })
	}
	for step := range 60 {
		g.Advance(time.Minute)
		r := row{id: fmt.Sprint(step), amount: 1 + random.Int64N(25)}
		req, available := rig.AcmeTokens(r.amount).ID(r.id), int64(len(m.payers(g.Now(), d.allowance, d.credits)))
		what := random.IntN(20)
		history += fmt.Sprintf("\n%v: step %d of %d, with %d left", g.Now(), what, r.amount, available)
		switch {
		case what < 6 && r.amount > available:
			require.ErrorIs(t, p.Spend(ctx, req), rediscaps.ErrLimitExceeded, history)
		case what < 6: // Work that may run past boundaries.
			held := p.MustReserve(req)
			g.Advance(time.Duration(what/4) * days(40))
			require.NoError(t, held.Report("tokens", r.amount))
			_ = held.Commit(ctx) // It may be an overrun by now.
			book(r)
		case what < 8:
			if r.at = g.Now(); what == 7 && refunded != m.month {
				r.at = r.at.AddDate(0, 0, -random.IntN(r.at.Day())) // Up to its month's start.
			}
			if hasTable && random.IntN(2) == 0 { // A count finds the row first, after all other usage.
				p.RecountAcme()
				book(r)
				p.RecountAcme()
				require.NoError(t, p.Record(ctx, req.At(r.at)))
			} else {
				require.NoError(t, p.Record(ctx, req.At(r.at)))
				if book(r); hasTable && what == 7 {
					p.RecountAcme() // Until then it may pass for a row that an earlier count has found.
				}
			}
		case what < 11:
			c := rediscaps.Credit{ID: r.id, Amount: 2 * r.amount, Starts: g.Now().Add(time.Duration(what/10) * days(20))}
			if random.IntN(4) > 0 {
				c.Expires = c.Starts.Add(days(90))
			}
			d.change(func() { d.credits = append(d.credits, c) })
			p.RecountAcme()
		case what < 12:
			if len(known) == 0 {
				p.RecountAcme() // The replay after a flush goes by the allowance that it finds.
			}
			d.change(func() { d.allowance = random.Int64N(60) })
			plans = append(plans, row{at: g.Now(), amount: d.allowance})
			p.RecountAcme()
		case what < 14 && len(known) > 0:
			r, known = known[len(known)-1], known[:len(known)-1]
			if r.at.Year()*12+int(r.at.Month()) == m.month {
				d.change(func() { d.rows = slices.DeleteFunc(d.rows, func(other row) bool { return other.id == r.id }) })
				require.NoError(t, p.Refund(ctx, rig.Acme.ID(r.id)))
				m.refund(r.amount)
				refunded = m.month
			}
		case what < 15 && hasTable && !g.Local:
			g.Flush()
			m, known, plans = &model{given: map[string]int64{}}, nil, []row{{amount: d.allowance}}
			for _, r := range slices.SortedStableFunc(slices.Values(d.rows), func(a, b row) int { return a.at.Compare(b.at) }) {
				m.charge(r, d.allowance, d.credits)
			}
		default:
			g.Advance(days([]int{3, 12, 80}[what%3]))
		}
		if random.IntN(3) == 0 { // A read is a recount too, so most steps go without.
			want := int64(len(m.payers(g.Now(), d.allowance, d.credits)))
			c := p.Budget()
			require.Equal(t, [2]int64{want, int64(len(m.paid))}, [2]int64{c.Available(), c.Used}, "available and used%s", history)
		}
	}
}
