package prefetch_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

var seeds = flag.Int("seeds", 3, "how many seeds the model test runs for each kind of limit")

const (
	modelLimit = 600
	modelSteps = 150
)

// Three processes with Prefetch and one without take random steps on one counter.
// The model knows the truth, and checks every answer against it: no grant passes
// the limit, and no request is refused while there is room.
func TestModel(t *testing.T) {
	t.Parallel()
	for _, l := range allKinds {
		t.Run(l.Name, func(t *testing.T) {
			t.Parallel()
			l.Max = modelLimit
			seen := map[string]int{}
			for seed := range uint64(*seeds) {
				t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
					m := &model{world: newWorld(t, l), random: rand.New(rand.NewPCG(seed, 13)), seen: seen}
					m.run()
				})
			}
			t.Log(seen)
			for _, what := range []string{"draw", "wait", "refusal", "remembered", "late wake", "replay", "exact fit"} {
				assert.NotZero(t, seen[what], "no step led to: %s", what)
			}
		})
	}
}

type model struct {
	*world
	random *rand.Rand
	seen   map[string]int
	log    []string

	now      time.Duration
	live     []*process // also the frozen ones
	running  []*grant
	grants   []*grant      // that a window counts
	opened   time.Duration // when the fixed window began
	frozenAt map[*process]time.Duration
	withheld []withheld
	refusals []pastRefusal
	commands []pastCommand
}

type grant struct {
	*work
	at     time.Duration
	amount int64
	landed bool // its row is in the table
}

// withheld is room that a frozen or dead process may keep from the others.
type withheld struct {
	by           *process
	amount       int64
	since, until time.Duration
}

type pastRefusal struct {
	in     *process
	at     time.Duration
	amount int64
}

type pastCommand struct {
	words []any
	at    time.Duration
}

func (m *model) note(format string, args ...any) {
	m.log = append(m.log, fmt.Sprintf("%v: %s", m.now, fmt.Sprintf(format, args...)))
}

func (m *model) name(p *process) int { return slices.Index(m.processes, p) }

func (m *model) run() {
	defer func() {
		for i := max(0, len(m.log)-60); m.t.Failed() && i < len(m.log); i++ {
			m.t.Log(m.log[i])
		}
	}()
	m.frozenAt = map[*process]time.Duration{}
	m.live = []*process{m.start(noPrefetch), m.start(), m.start(), m.start()}
	for range modelSteps {
		p := m.live[m.random.IntN(len(m.live))]
		if p.frozen {
			m.maybeWake(p)
			continue
		}
		p.wire.twice.Store(m.random.IntN(5) == 0)
		m.step(p)
		m.keepCommands()
	}

	for _, p := range m.live {
		p.wake()
	}
	m.advance(lease + span + 4*bucket/tick*tick)
	require.Empty(m.t, m.withheld)
	m.probe(m.live[0])
}

func (m *model) step(p *process) {
	switch n := m.random.IntN(100); {
	case n < 42:
		m.burst(p)
	case n < 48:
		if i := slices.IndexFunc(m.running, func(g *grant) bool { return g.process == p }); i >= 0 {
			m.end(m.running[i])
		}
	case n < 58:
		m.probe(p)
	case n < 70:
		m.advance(tick * time.Duration(1+m.random.IntN(6)))
	case n < 73:
		m.advance(tick * time.Duration(40+m.random.IntN(20)))
	case n < 79:
		m.deleteRows(p)
	case n < 85:
		m.note("%d refreshes", m.name(p))
		require.NoError(m.t, p.Refresh(m.ctx, acme))
	case n < 87:
		m.note("%d drains", m.name(p))
		p.drain()
	case n < 94:
		m.replay()
	case p != m.live[0]:
		m.burst(p) // So that it is likely to hold a block.
		m.freeze(p, n == 99)
	}
}

// burst makes a few small requests, and leaves some of them running.
func (m *model) burst(p *process) {
	for range 2 + m.random.IntN(5) {
		if g := m.request(p, 1+m.random.Int64N(5)); g != nil && m.random.IntN(6) > 0 {
			m.end(g)
		}
	}
}

// usage returns the least that is taken of the limit, and the most that a healthy
// limiter may take to be.
func (m *model) usage() (least, most int64) {
	if m.isCap() {
		least = m.table.Total("acme")
		most = least // A create that has landed and not yet ended can count twice.
		for _, g := range m.running {
			if most += g.amount; !g.landed {
				least += g.amount
			}
		}
	}
	for _, g := range m.grants {
		counts, mayCount := m.now < g.at+span, m.now < g.at+span+bucket
		if !m.limits[0].Sliding {
			counts = g.at >= m.opened && m.now < m.opened+span
			mayCount = counts
		}
		if counts {
			least += g.amount
		}
		if mayCount {
			most += g.amount
		}
	}
	for _, w := range m.withheld {
		most += w.amount
	}
	return least, most
}

// request begins a Do and checks the answer. It returns nil after a refusal.
func (m *model) request(p *process, amount int64) *grant {
	p.store.whileWaiting(func() {
		m.seen["wait"]++
		m.advance(life + timeout + tick/2)
	})
	var (
		k   *work
		err error
	)
	asked := p.asks(func() { k, err = p.begin(acme.N(amount)) }) > 0
	least, most := m.usage()
	m.note("%d wants %d with %d to %d taken, asks Redis %t: %v", m.name(p), amount, least, most, asked, err)
	if err != nil {
		require.ErrorIs(m.t, err, rediscaps.ErrLimitExceeded)
		if asked {
			require.Greater(m.t, most+amount, int64(modelLimit), "it was refused with room left")
			m.refusals = append(m.refusals, pastRefusal{in: p, at: m.now, amount: amount})
			m.seen["refusal"]++
		} else {
			require.True(m.t, slices.ContainsFunc(m.refusals, func(r pastRefusal) bool {
				return r.in == p && r.amount <= amount && m.now < r.at+life
			}), "it was refused from memory, with no refusal to remember")
			m.seen["remembered"]++
		}
		return nil
	}

	require.LessOrEqual(m.t, least+amount, int64(modelLimit), "it was granted over the limit")
	if !asked {
		m.seen["draw"]++
	}
	if least+amount == modelLimit {
		m.seen["exact fit"]++
	}
	g := &grant{work: k, at: m.now, amount: amount}
	if m.running = append(m.running, g); !m.isCap() {
		if m.grants == nil || m.now >= m.opened+span {
			m.opened = m.now
		}
		m.grants = append(m.grants, g)
	} else if amount <= 5 && m.random.IntN(2) == 0 {
		m.land(g)
	}
	return g
}

func (m *model) land(g *grant) {
	if m.isCap() && !g.landed {
		m.table.Insert(acme.N(g.amount))
		g.landed = true
	}
}

// end commits work, or sometimes has it use less than it was granted.
func (m *model) end(g *grant) { m.endUsing(g, g.landed || m.random.IntN(3) > 0) }

func (m *model) endUsing(g *grant, all bool) {
	m.note("%d ends its %d from %v, using all: %t", m.name(g.process), g.amount, g.at, all)
	m.running = slices.DeleteFunc(m.running, func(other *grant) bool { return other == g })
	switch {
	case all:
		m.land(g)
		g.end(nil)
	case m.isCap():
		g.end(errFailed)
	default:
		g.amount = 1
		g.endWithReport(1)
	}
}

// probe asks for one more than the room, twice, and then for just the room.
func (m *model) probe(p *process) {
	for _, extra := range []int64{1, 1, 0} {
		least, most := m.usage()
		amount := modelLimit - least + extra
		if extra == 0 {
			amount = modelLimit - most
		}
		if g := m.request(p, max(1, amount)); g != nil {
			m.endUsing(g, g.landed)
		}
	}
}

func (m *model) advance(d time.Duration) {
	// Renewals run on the real clock, so work ends before it would need one.
	for _, g := range slices.Clone(m.running) {
		if !g.process.frozen && m.now+d-g.at > lease/3 {
			m.end(g)
		}
	}
	m.keepCommands()
	m.world.advance(d)
	m.keepCommands()
	m.now += d
	m.note("time has passed")
	m.withheld = slices.DeleteFunc(m.withheld, func(w withheld) bool { return m.now > w.until })
}

func (m *model) deleteRows(p *process) {
	if rows := m.table.Total("acme"); rows > 0 {
		req := acme.N(1 + m.random.Int64N(rows))
		m.note("%d deletes %d", m.name(p), req.Amount())
		m.table.Delete(req)
		require.NoError(m.t, p.Release(m.ctx, req))
		m.refusals = slices.DeleteFunc(m.refusals, func(r pastRefusal) bool { return r.in == p })
	}
}

func (m *model) keepCommands() {
	for _, p := range m.processes {
		for _, words := range p.wire.takeSent() {
			m.commands = append(m.commands, pastCommand{words: words, at: m.now})
		}
	}
	m.commands = slices.DeleteFunc(m.commands, func(c pastCommand) bool { return m.now-c.at > lease })
}

// replay delivers some of the last lease's fetches and give-backs again.
func (m *model) replay() {
	for range min(len(m.commands), 5) {
		command := m.commands[m.random.IntN(len(m.commands))]
		m.note("a replay from %v: %v", command.at, command.words[len(command.words)-1])
		require.NoError(m.t, m.admin.Do(m.ctx, command.words...).Err())
		m.seen["replay"]++
	}
}

// freeze stops a process, or if it dies, starts another in its place.
func (m *model) freeze(p *process, dies bool) {
	m.note("%d freezes, for good: %t", m.name(p), dies)
	p.frozen, m.frozenAt[p] = true, m.now
	kept := withheld{by: p, amount: p.control.Held(), since: m.now, until: m.now + span + 2*bucket}
	m.running = slices.DeleteFunc(m.running, func(g *grant) bool {
		if g.process != p {
			return false
		}
		m.land(g) // A row that lands after its lease is an overrun, with or without Prefetch.
		if dies && m.isCap() {
			kept.amount += g.amount
		}
		return dies
	})
	if m.isCap() {
		kept.until = m.now + lease
	}
	if m.withheld = append(m.withheld, kept); dies {
		m.live[slices.Index(m.live, p)] = m.start()
	}
}

// maybeWake has a frozen process serve a request before its timers have fired.
func (m *model) maybeWake(p *process) {
	if m.random.IntN(2) == 0 {
		m.advance(tick * time.Duration(1+m.random.IntN(12)))
		return
	}
	m.note("%d wakes", m.name(p))
	if p.control.Held() > 0 && m.now > m.frozenAt[p]+life {
		m.seen["late wake"]++
	}
	if g := m.request(p, 1); g != nil {
		m.end(g)
	}
	p.wake()
	// A window's block that is a lease overdue may count as spent.
	m.withheld = slices.DeleteFunc(m.withheld, func(w withheld) bool {
		return w.by == p && (m.isCap() || m.now-w.since < lease)
	})
}
