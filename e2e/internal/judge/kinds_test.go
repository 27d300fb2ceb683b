package judge_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
)

// story builds the history of one counter.
type story struct{ history.History }

func under(limit rediscaps.Limit) *story {
	limit.Name = "limit"
	return &story{history.History{Setup: history.Setup{Limits: []rediscaps.Limit{limit}, RefreshEvery: time.Hour}}}
}

// ran adds a call that is granted at once, runs until to, and reports what it used.
func (s *story) ran(from, to int, used int64) *story {
	row := int64(len(s.Creates) + 1)
	s.Creates = append(s.Creates, &history.Create{
		Call: history.Call{Span: span(from, from)}, Method: history.Do, Outcome: history.Granted,
		Row: row, Ended: at(to), Estimate: 1, Reported: true, Counted: history.Roomy,
	})
	s.Runs = append(s.Runs, history.Run{Row: row, Span: span(from, to), Used: used})
	return s
}

func (s *story) refused(ms int) *story {
	s.Creates = append(s.Creates, &history.Create{Call: history.Call{Span: span(ms, ms)}, Outcome: history.Refused, RefusedBy: "limit"})
	return s
}

// last changes the call that was added last.
func (s *story) last(change func(*history.Create)) *story {
	change(s.Creates[len(s.Creates)-1])
	return s
}

func (s *story) lost(ms int) *story {
	s.Losses = append(s.Losses, span(ms, ms))
	return s
}

func (s *story) repeated(from, to int) *story {
	s.Repeats = append(s.Repeats, span(from, to))
	return s
}

func (s *story) killed(ms int) *story {
	s.Kills, s.Killed = append(s.Kills, span(ms, ms)), append(s.Killed, 0)
	return s
}

func (s *story) endsWith(used, reserved int64) *story {
	s.Readings = append(s.Readings, history.Reading{Span: span(9000, 9001), Limit: "limit", Used: used, Reserved: reserved, Final: true})
	return s
}

func (s *story) reseeded() *story {
	s.SpentFunc = true
	return s
}

func (s *story) prefetched() *story {
	s.Prefetch = 600 * time.Millisecond
	return s
}

func (s *story) noticed(what history.NoticeKind, ms int) *story {
	s.Notices = append(s.Notices, history.Notice{What: what, Limit: "limit", At: at(ms)})
	return s
}

func (s *story) planned(most int64, ms int) *story {
	s.Plans = append(s.Plans, history.Plan{Limit: "limit", Max: most, Change: span(ms, ms)})
	return s
}

func drawn(c *history.Create) {
	c.Lead = 600 * time.Millisecond
	c.From, c.Landed = c.From.Add(-c.Lead), c.Ended
}

func requireBreach(t *testing.T, want string, err error) {
	t.Helper()
	if want == "" {
		require.NoError(t, err)
	} else {
		require.ErrorContains(t, err, want)
	}
}

func TestEachKindIsHeldToItsGuarantees(t *testing.T) {
	var (
		fixed      = rediscaps.Limit{Max: 1, Window: time.Second}
		endless    = rediscaps.Limit{Max: 2, Window: history.Endless}
		sliding    = rediscaps.Limit{Max: 1, Window: time.Second, Sliding: true}
		concurrent = rediscaps.Limit{Max: 1, Concurrent: true}
		budget     = rediscaps.Limit{Max: 10, Period: rediscaps.Day, Unit: history.Tokens}
	)
	for name, c := range map[string]struct {
		*story
		breach string
	}{
		"fixed, two around a boundary":        {under(fixed).ran(0, 1, 0).ran(10, 11, 0), ""},
		"fixed, three":                        {under(fixed).ran(0, 1, 0).ran(10, 11, 0).ran(20, 21, 0), "admitted 3"},
		"fixed, refused with room":            {under(fixed).ran(0, 1, 0).refused(1100), "refused after only 0"},
		"endless, one too many":               {under(endless).ran(0, 1, 0).ran(10, 11, 0).ran(20, 21, 0), "admitted 3"},
		"endless, a block was not given back": {under(endless).prefetched().ran(0, 1, 0).endsWith(2, 0), "allows 1 to 1"},
		"endless, a killed worker's block":    {under(endless).prefetched().ran(0, 1, 0).killed(5).endsWith(2, 0), ""},

		"sliding, a window apart":     {under(sliding).ran(0, 1, 0).ran(1000, 1001, 0), ""},
		"sliding, within one":         {under(sliding).ran(0, 1, 0).ran(990, 991, 0), "admitted 2"},
		"sliding, drawn within one":   {under(sliding).prefetched().ran(0, 1, 0).last(drawn).ran(990, 991, 0), "admitted 2"},
		"sliding, across a loss":      {under(sliding).ran(0, 1, 0).lost(500).ran(990, 991, 0), ""},
		"sliding, room a bucket late": {under(sliding).ran(0, 1, 0).refused(1030), ""},
		"sliding, room too late":      {under(sliding).ran(0, 1, 0).refused(1100), "refused after only 0"},

		"concurrent, in turn":                 {under(concurrent).ran(0, 10, 0).refused(5).ran(11, 20, 0), ""},
		"concurrent, at once":                 {under(concurrent).ran(0, 10, 0).ran(9, 20, 0), "had 2 running"},
		"concurrent, a lost slot":             {under(concurrent).ran(0, 10, 0).lost(5).ran(9, 20, 0), ""},
		"concurrent, a lease outlived":        {under(concurrent).ran(0, 2500, 0).ran(2100, 2200, 0), ""},
		"concurrent, a lease renewed":         {under(concurrent).ran(0, 2500, 0).last(func(c *history.Create) { c.Renewing = true }).ran(2100, 2200, 0), "had 2 running"},
		"concurrent, not freed by Commit":     {under(concurrent).ran(0, 10, 0).refused(11), "refused with only 0"},
		"concurrent, a grant ran again":       {under(concurrent).repeated(0, 20).ran(0, 10, 0).refused(100), "refused with only 0"},
		"concurrent, a refusal ran again":     {under(concurrent).repeated(0, 20).ran(0, 10, 0).refused(5).refused(100), ""},
		"concurrent, held by the dead":        {under(concurrent).killed(0).refused(1900), ""},
		"concurrent, held by them past Lease": {under(concurrent).killed(0).refused(2600), "refused with only 0"},

		"budget, passed by reports in flight": {under(budget).ran(0, 10, 9).ran(5, 15, 9).endsWith(18, 0), ""},
		"budget, granted when spent":          {under(budget).ran(0, 10, 10).ran(11, 15, 0), "with 10 of 10 spent"},
		"budget, a report not counted":        {under(budget).ran(0, 10, 5).ran(11, 15, 0).last(func(c *history.Create) { c.Counted = 4 }), "counted 4 with 5"},
		"budget, from 0 after a loss":         {under(budget).ran(0, 10, 10).lost(20).ran(30, 35, 0), ""},
		"budget, the same with SpentFunc":     {under(budget).reseeded().ran(0, 10, 10).lost(20).ran(30, 35, 0), "with 10 of 10 spent"},
		"budget, a report lost":               {under(budget).ran(0, 10, 7).endsWith(1, 0), "allows 7 to 7"},
		"budget, a report counted twice":      {under(budget).reseeded().ran(0, 10, 7).endsWith(14, 0), "allows 7 to 7"},
		"budget, an estimate left behind":     {under(budget).ran(0, 10, 7).endsWith(7, 1), "had 1 reserved"},
	} {
		t.Run(name, func(t *testing.T) { requireBreach(t, c.breach, errors.Join(judge.Limits(&c.History).Breaches...)) })
	}
}

func TestThePromisesOfSingleScenarios(t *testing.T) {
	capOfTwo, budget := rediscaps.Limit{Max: 2}, rediscaps.Limit{Max: 10, Period: rediscaps.Day}
	overdrawn := func() *story { return under(capOfTwo).prefetched().planned(0, 10).lost(20).ran(30, 40, 0).last(drawn) }
	for name, c := range map[string]struct {
		check func(*history.History) error
		*story
		breach string
	}{
		"refused when full":      {judge.NoEarlyRefusal, under(capOfTwo).ran(0, 1, 0).ran(2, 3, 0).refused(5), ""},
		"refused with room":      {judge.NoEarlyRefusal, under(capOfTwo).ran(0, 1, 0).refused(5), "only 1 of 2"},
		"a mark never crossed":   {judge.MarkCrossed, under(capOfTwo).ran(0, 1, 0), "true 0 times"},
		"a cap's mark, twice":    {judge.MarkCrossed, under(capOfTwo).ran(0, 1, 0).noticed(history.CrossedMark, 1).noticed(history.CrossedMark, 2), ""},
		"a budget's mark, twice": {judge.MarkCrossed, under(budget).ran(0, 1, 0).noticed(history.CrossedMark, 1).noticed(history.CrossedMark, 2), "true 2 times"},
		"a lost block, told":     {judge.OverrunTold, overdrawn().noticed(history.Overran, 700), ""},
		"a lost block, untold":   {judge.OverrunTold, overdrawn().noticed(history.Overran, 5), "was not told"},
	} {
		t.Run(name, func(t *testing.T) { requireBreach(t, c.breach, c.check(&c.History)) })
	}
}

func TestRecoveryIsJudgedByTheCallsThatBeginLate(t *testing.T) {
	stalled := under(rediscaps.Limit{}).refused(2100).last(fellBack)
	stalled.Stalls = []history.Stall{{Span: span(100, 900)}}
	for name, c := range map[string]struct {
		*story
		breach string
	}{
		"a slow answer":          {under(rediscaps.Limit{}).refused(1900).last(func(c *history.Create) { c.To = at(9000) }), ""},
		"an early fallback":      {under(rediscaps.Limit{}).refused(1900).last(fellBack), ""},
		"a late fallback":        {under(rediscaps.Limit{}).refused(2100).last(fellBack), "did not return"},
		"the same after a stall": {stalled, ""},
	} {
		t.Run(name, func(t *testing.T) { requireBreach(t, c.breach, judge.Prompt(&c.History, at(0), history.Recovery)) })
	}
}
