package judge_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
)

func at(ms int) time.Time { return time.Unix(1e9, 0).Add(time.Duration(ms) * time.Millisecond) }

func span(from, to int) history.Span { return history.Span{From: at(from), To: at(to)} }

func capOf(most int64) history.Setup {
	return history.Setup{Limits: []rediscaps.Limit{{Name: "projects", Max: most}}, RefreshEvery: time.Hour}
}

// row is a create that is granted at once and ends as it lands.
type row struct {
	worker                        history.Worker
	asked, landed                 int
	fallback, renewing, confirmed bool
}

func TestASecondRowOverALimitOfOneNeedsAnExcuse(t *testing.T) {
	loss, outage := []history.Span{span(10, 11)}, []history.Outage{{Span: span(0, 100)}}
	down := []history.Outage{{Span: span(0, 100), Failure: history.RedisDown}}
	for name, c := range map[string]struct {
		first, second row
		history.History
		breach bool
	}{
		"no fault":                   {first: row{landed: 20}, second: row{asked: 15, landed: 25}, breach: true},
		"in flight at a loss":        {first: row{landed: 20}, second: row{asked: 15, landed: 25}, History: history.History{Losses: loss}},
		"landed before a loss":       {first: row{landed: 5}, second: row{asked: 15, landed: 25}, History: history.History{Losses: loss}, breach: true},
		"both granted before it":     {first: row{landed: 20}, second: row{asked: 5, landed: 25}, History: history.History{Losses: loss}, breach: true},
		"both confirmed, after it":   {first: row{landed: 20, confirmed: true}, second: row{asked: 15, landed: 25, confirmed: true}, History: history.History{Losses: loss}, breach: true},
		"lease outlived":             {first: row{landed: 3000}, second: row{asked: 2500, landed: 3001}},
		"lease outlived under Do":    {first: row{landed: 3000, renewing: true}, second: row{asked: 2500, landed: 3001}, breach: true},
		"outage, another process":    {first: row{landed: 20, fallback: true}, second: row{worker: 1, asked: 15, landed: 25, fallback: true}},
		"outage, the same process":   {first: row{landed: 20, fallback: true}, second: row{asked: 15, landed: 25, fallback: true}, History: history.History{Outages: down}, breach: true},
		"outage, already landed":     {first: row{landed: 5, fallback: true}, second: row{worker: 1, asked: 15, landed: 25, fallback: true}, breach: true},
		"just after an outage":       {first: row{landed: 5, fallback: true}, second: row{worker: 1, asked: 850, landed: 860}, History: history.History{Outages: outage}},
		"long after an outage":       {first: row{landed: 5, fallback: true}, second: row{worker: 1, asked: 2150, landed: 2160}, History: history.History{Outages: outage}, breach: true},
		"after it, the same process": {first: row{landed: 5, fallback: true}, second: row{asked: 850, landed: 860}, History: history.History{Outages: outage}, breach: true},
	} {
		t.Run(name, func(t *testing.T) {
			h := c.History
			h.Setup = capOf(1)
			for tenant := range history.Tenants {
				for ms := 200; ms < 3000; ms += 250 { // The first process reaches Redis again.
					h.Creates = append(h.Creates, &history.Create{Call: history.Call{Tenant: tenant, Span: span(ms, ms+1)}, Outcome: history.Refused})
				}
				for i, r := range []row{c.first, c.second} {
					id := int64(tenant)*2 + int64(i)
					h.Creates = append(h.Creates, &history.Create{
						Call:    history.Call{Worker: r.worker, Tenant: tenant, Span: span(r.asked, r.asked), Fallback: r.fallback},
						Outcome: history.Granted, Row: id, Landed: at(r.landed), Ended: at(r.landed), Renewing: r.renewing, Confirmed: r.confirmed,
					})
					h.Changes = append(h.Changes, history.Change{Owner: history.Owner{Tenant: tenant}, Row: id, Inserted: true, At: at(r.landed)})
				}
			}
			verdict := judge.Limits(&h)
			require.EqualValues(t, 1, verdict.PeakOver)
			require.Equal(t, c.breach, len(verdict.Breaches) > 0, "%v", verdict.Breaches)
		})
	}
}

// inserted adds a create under a cap, which ends as it lands.
func (s *story) inserted(worker history.Worker, asked, landed int) *story {
	s.ran(asked, landed, 0).last(func(c *history.Create) { c.Worker, c.Landed = worker, at(landed) })
	s.Changes = append(s.Changes, history.Change{Row: int64(len(s.Creates)), Inserted: true, At: at(landed)})
	return s
}

func TestACapThroughInterruptionsAndOutages(t *testing.T) {
	const over, share = "more than the guarantee allows", "whose share is"
	capped := func(most int64) *story { return under(rediscaps.Limit{Max: most}) }
	gaveUp := func(c *history.Create) { c.GaveUp, c.Ended = at(10), at(11) }
	confirmed := func(c *history.Create) { c.Confirmed = true }
	// The first process is never heard of again.
	unseen := func() *story { return capped(1).down(0, 1000).inserted(1, 10, 20).last(fellBack) }
	elsewhere := func(c *history.Create) { c.Tenant, c.Fallback = 2, true }
	two := func(most int64, second int) *story {
		return capped(most).inserted(0, 10, 500).last(fellBack).inserted(0, second, 510).last(fellBack)
	}
	for name, c := range map[string]struct {
		*story
		breach string
	}{
		"an insert lands while its slot is kept": {capped(1).inserted(0, 0, 150).last(gaveUp).inserted(1, 300, 310), over},
		"its slot is taken early":                {capped(1).inserted(1, 100, 110).inserted(0, 0, 400).last(gaveUp), over},
		"it lands after that":                    {capped(1).inserted(1, 300, 310).inserted(0, 0, 400).last(gaveUp), ""},

		"an old count, with no outage seen": {unseen().inserted(0, 1100, 1110), ""},
		"an old count after an outage":      {unseen().refused(500).last(elsewhere).inserted(0, 1100, 1110), over},
		"the outage was seen before":        {unseen().refused(5).last(elsewhere).inserted(0, 1100, 1110), ""},

		"two in flight":             {two(31, 20).down(0, 1000), share},
		"two are a sixteenth":       {two(32, 20).down(0, 1000), ""},
		"the first turn ran out":    {two(31, 210).down(0, 1000), ""},
		"Redis is back at its turn": {two(31, 20).down(0, 15), ""},

		"passed in an outage, and told": {unseen().inserted(0, 15, 25).last(fellBack), ""},
		"passed, and confirmed":         {unseen().inserted(0, 15, 25).last(fellBack).last(confirmed), "without Redis was confirmed"},
	} {
		t.Run(name, func(t *testing.T) {
			// The other tenants' slots are empty.
			breaches := slices.DeleteFunc(judge.Limits(&c.History).Breaches, func(err error) bool { return strings.Contains(err.Error(), "withheld") })
			requireBreach(t, c.breach, errors.Join(breaches...))
		})
	}
}

func TestEmptySlotsAtTheEndAreABreach(t *testing.T) {
	verdict := judge.Limits(&history.History{Setup: capOf(2)})
	require.EqualValues(t, 2*history.Tenants, verdict.Withheld)
	require.NotEmpty(t, verdict.Breaches)
}

func TestAReadOlderThanADeleteNeedsAnExcuse(t *testing.T) {
	for name, c := range map[string]struct {
		read, deletion     history.Call
		rollbacks          []history.Span
		excused, unexcused int
	}{
		"after the Delete":        {read: history.Call{Span: span(30, 40)}, unexcused: 1},
		"during the Delete":       {read: history.Call{Span: span(15, 40)}},
		"another's Delete failed": {read: history.Call{Span: span(30, 40)}, deletion: history.Call{Worker: 1, Err: "down"}},
		"its own Delete failed":   {read: history.Call{Span: span(30, 40)}, deletion: history.Call{Err: "down"}, unexcused: 1},
		"the Delete was lost":     {read: history.Call{Span: span(30, 40)}, rollbacks: []history.Span{span(5, 25)}, excused: 1},
		"later writes were":       {read: history.Call{Span: span(30, 40)}, rollbacks: []history.Span{span(22, 25)}, unexcused: 1},
		"cut off":                 {read: history.Call{Span: span(30, 40), Fallback: true}, deletion: history.Call{Worker: 1}, excused: 1},
		"cut off, own Delete":     {read: history.Call{Span: span(30, 40), Fallback: true}, unexcused: 1},
		"cut off, load is over":   {read: history.Call{Span: span(900, 910), Fallback: true}, deletion: history.Call{Worker: 1}, unexcused: 1},
	} {
		t.Run(name, func(t *testing.T) {
			c.deletion.Span = span(10, 20)
			verdict := judge.Cache(&history.History{
				Reads:         []*history.Read{{Call: c.read, Doc: history.Doc{Version: 1, Load: span(0, 35)}}},
				Invalidations: []*history.Invalidation{{Call: c.deletion, Version: 2}},
				Rollbacks:     c.rollbacks,
			}, at(0))
			require.Equal(t, c.excused, verdict.Excused)
			require.Equal(t, c.unexcused, verdict.Unexcused)
		})
	}
}

func TestAFailedReadNeedsAnExcuse(t *testing.T) {
	const slow = "unavailable: the call could not wait for redis: it answers on a new connection"
	for name, c := range map[string]struct {
		read    history.Call
		outages []history.Outage
		breach  bool
	}{
		"Redis was slow":        {read: history.Call{Span: span(1000, 1600), Err: slow}},
		"it gave up too soon":   {read: history.Call{Span: span(1000, 1200), Err: slow}, breach: true},
		"another error":         {read: history.Call{Span: span(1000, 1600), Err: "redis is down"}, breach: true},
		"Redis was really down": {read: history.Call{Span: span(1000, 1600), Err: slow}, outages: []history.Outage{{Span: span(0, 2000), Failure: history.RedisDown}}, breach: true},
	} {
		t.Run(name, func(t *testing.T) {
			hit := &history.Read{Call: history.Call{Span: span(30, 40)}, Doc: history.Doc{Loader: 1, Load: span(10, 20)}}
			verdict := judge.Cache(&history.History{Reads: []*history.Read{hit, {Call: c.read}}, Outages: c.outages}, at(0))
			require.Equal(t, c.breach, len(verdict.Breaches) > 0, "%v", verdict.Breaches)
		})
	}
}
