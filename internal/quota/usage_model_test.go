package quota_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// Time moves in ticks, which keep well clear of the fixed window's end. So the
// time that passes by itself on a real server decides nothing.
const (
	usageTick = 7 * time.Minute
	usageSpan = 30 * usageTick // the sliding limit's window, with a bucket for each tick

	usageWindowMax, usageSlidingMax, usageBudgetMax, usageJobsMax = 40, 70, 200, 3
)

// usageModel takes random steps against a window, a sliding limit, a budget and a
// concurrent limit at once. A plain list of the charges is the judge.
type usageModel struct {
	*rig.Gateway
	random *rand.Rand
	actor  *rig.Process

	calls   []*usageCall
	charges []*usageCharge
	opened  time.Time        // the fixed window; zero if none is open
	window  int              // its number
	spent   map[string]int64 // by day
	delayed []func()         // commands that the network will deliver again
}

type usageCall struct {
	*rediscaps.Reservation
	charges []*usageCharge
}

type usageCharge struct {
	at     time.Time
	window int
	amount int64
}

func TestRandomUsageMatchesAListOfTheCharges(t *testing.T) {
	t.Parallel()
	limits := []rediscaps.Limit{
		rig.InTokens(rig.Hourly(usageWindowMax)), rig.InTokens(rig.SlidingHour(usageSlidingMax)), rig.TokenBudget(usageBudgetMax), rig.JobsAtOnce(usageJobsMax),
	}
	limits[1].Window, limits[2].Period = usageSpan, rediscaps.Day
	for seed := range rig.Seeds(10) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
				m := &usageModel{Gateway: g, random: rand.New(rand.NewPCG(seed, 0)), spent: make(map[string]int64)}
				options := []func(*rediscaps.CountConfig){modelTimes, g.WithTable}
				if seed%2 == 1 {
					options = append(options, g.WithPlans, rig.Unobserved)
				}
				m.actor = g.Start(options...)
				steps := []func(){m.reserve, m.reserve, m.reserve, m.spend, m.grow, m.end, m.end, m.end, m.pass, m.pass, m.actor.RecountAcme, m.deliver}
				for step := range 120 {
					steps[m.random.IntN(len(steps))]()
					m.check(step)
				}
			})
		})
	}
}

func (m *usageModel) today() string { return m.Now().Format(time.DateOnly) }

func (m *usageModel) sum(counts func(*usageCharge) bool) (total int64) {
	for _, c := range m.charges {
		if counts(c) {
			total += c.amount
		}
	}
	return total
}

func (m *usageModel) inWindow() int64 {
	return m.sum(func(c *usageCharge) bool { return !m.opened.IsZero() && c.window == m.window })
}

// inSpan returns the least and the most that the sliding limit may count.
func (m *usageModel) inSpan() (least, most int64) {
	return m.sum(func(c *usageCharge) bool { return m.Now().Sub(c.at) < usageSpan }),
		m.sum(func(c *usageCharge) bool { return m.Now().Sub(c.at) < usageSpan+usageTick })
}

func (c *usageCall) estimate() (total int64) {
	for _, charge := range c.charges {
		total += charge.amount
	}
	return total
}

func (m *usageModel) inBudget() int64 {
	total := m.spent[m.today()]
	for _, c := range m.calls {
		total += c.estimate()
	}
	return total
}

func (m *usageModel) check(step int) {
	taken := m.actor.Taken(rig.Acme)
	least, most := m.inSpan()
	want := rig.ByLimit{"hourly": m.inWindow(), "sliding": min(max(least, taken["sliding"]), most), "budget": m.inBudget(), "jobs": int64(len(m.calls))}
	require.Equal(m.T, want, taken, "after step %d", step)
}

func (m *usageModel) charge(amount int64) *usageCharge {
	if m.opened.IsZero() {
		m.opened = m.Now()
		m.window++
	}
	m.charges = append(m.charges, &usageCharge{at: m.Now(), window: m.window, amount: amount})
	return m.charges[len(m.charges)-1]
}

// judge requires that err is the right decision, and returns the charge of a grant.
func (m *usageModel) judge(tokens int64, jobs int, err error) *usageCharge {
	need := max(tokens, 1)
	least, most := m.inSpan()
	fits := m.inWindow()+need <= usageWindowMax && m.inBudget()+need <= usageBudgetMax && len(m.calls)+jobs <= usageJobsMax
	if rig.Granted(m.T, []error{err}) == 0 {
		require.False(m.T, fits && most+need <= usageSlidingMax, "there was room: %v", err)
		return nil
	}
	require.True(m.T, fits && least+need <= usageSlidingMax, "there was no room for %d", tokens)
	m.delay("reserve")
	return m.charge(tokens)
}

func (m *usageModel) reserve() {
	tokens := 4 * m.random.Int64N(5)
	r, err := m.actor.Reserve(context.Background(), rig.AcmeTokens(tokens))
	if charge := m.judge(tokens, 1, err); charge != nil {
		m.calls = append(m.calls, &usageCall{r, []*usageCharge{charge}})
	}
}

func (m *usageModel) spend() {
	tokens := m.random.Int64N(10)
	if m.judge(tokens, 0, m.actor.Spend(context.Background(), rig.AcmeTokens(tokens).NFor("jobs", 0))) != nil {
		m.record(tokens)
	}
}

func (m *usageModel) grow() {
	if len(m.calls) == 0 {
		return
	}
	c, tokens := m.calls[m.random.IntN(len(m.calls))], 1+m.random.Int64N(10)
	if charge := m.judge(tokens, 0, c.GrowFor(context.Background(), "tokens", tokens)); charge != nil {
		c.charges = append(c.charges, charge)
		m.delay("extend")
	}
}

// record leaves some usage out of the table, as if that were written late.
func (m *usageModel) record(used int64) {
	if m.spent[m.today()] += used; m.random.IntN(3) > 0 {
		m.Table.Insert(rig.AcmeTokens(used))
	}
}

func (m *usageModel) end() {
	if len(m.calls) == 0 {
		return
	}
	i := m.random.IntN(len(m.calls))
	c := m.calls[i]
	m.calls = slices.Delete(m.calls, i, i+1)
	end, used := c.Commit, c.estimate()
	if m.random.IntN(3) == 0 {
		end, used = c.Cancel, 0
	}
	if m.random.IntN(4) > 0 {
		used = m.random.Int64N(25)
		require.NoError(m.T, c.Report("tokens", used))
		m.correct(c, used)
	}
	require.NoError(m.T, end(context.Background()))
	m.record(used)
	m.delay("apply")
}

// correct keeps a call's earliest charges, and charges any excess now.
func (m *usageModel) correct(c *usageCall, used int64) {
	before := m.inWindow()
	for _, charge := range c.charges {
		charge.amount = min(charge.amount, used)
		used -= charge.amount
	}
	if used > 0 {
		m.charge(used)
	} else if before > 0 && m.inWindow() == 0 {
		m.opened = time.Time{} // The window has had no use after all.
	}
}

func (m *usageModel) pass() {
	ticks := []int{1, 1, 2, 5, 9, 29, 70}
	if m.Advance(usageTick * time.Duration(ticks[m.random.IntN(len(ticks))])); m.Now().Sub(m.opened) >= time.Hour {
		m.opened = time.Time{}
	}
}

func (m *usageModel) delay(step string) {
	if !m.Local {
		m.delayed = append(m.delayed, m.actor.Last(step))
	}
}

func (m *usageModel) deliver() {
	pick := m.random.IntN(12) // also on the local store, so that a seed has one history
	if len(m.delayed) > 0 {
		m.delayed[max(0, len(m.delayed)-1-pick)]()
	}
}
