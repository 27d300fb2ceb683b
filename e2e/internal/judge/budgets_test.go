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

func budgetOfTen() *story {
	return under(rediscaps.Limit{Max: 10, Period: rediscaps.Day, Unit: history.Tokens})
}

// exact adds a call that uses its estimate.
func (s *story) exact(from, to int, used int64) *story {
	return s.ran(from, to, used).last(func(c *history.Create) { c.Estimate = used })
}

// streamed adds a call that has had its report so far stored when its worker is killed.
func (s *story) streamed(soFar int64) *story {
	return s.ran(0, 0, 0).last(func(c *history.Create) {
		c.Estimate, c.Progress, c.Stored, c.Reported, c.Ended = 9, soFar, true, false, time.Time{}
	}).killed(1500)
}

func (s *story) down(from, to int) *story {
	s.Outages = append(s.Outages, history.Outage{Span: span(from, to), Failure: history.RedisDown})
	return s
}

func (s *story) recounted(ms int) *story {
	s.Recounts = append(s.Recounts, history.Recount{Span: span(ms, ms)})
	return s
}

func (s *story) endsRefreshedWith(used int64) *story {
	s.endsWith(used, 0)
	s.Readings[len(s.Readings)-1].Refreshed = true
	return s
}

func fellBack(c *history.Create)  { c.Fallback = true }
func overran(c *history.Create)   { c.Overrun = true }
func unsettled(c *history.Create) { c.Unsettled = true }
func spent(c *history.Create)     { c.Method, c.Reported = history.Spend, false }

func TestNothingOverABudgetGoesUntold(t *testing.T) {
	const untold = "12 of 10 used by calls that were told of no overrun"
	first := func() *story { return budgetOfTen().reseeded().exact(100, 200, 6) }
	for name, c := range map[string]struct {
		*story
		breach string
	}{
		"within the limit":             {first().exact(0, 2500, 4), ""},
		"a lapsed lease":               {first().exact(0, 2500, 6), untold},
		"with ErrOverrun":              {first().exact(0, 2500, 6).last(overran), ""},
		"another call's overrun":       {first().exact(0, 2500, 6).noticed(history.Overran, 2600), untold},
		"a loss is no excuse":          {first().exact(0, 300, 6).lost(50), untold},
		"an estimate that was too low": {first().ran(0, 300, 6), ""},
		"a plan that had room":         {first().planned(12, 50).exact(0, 300, 6), ""},
		"a plan that came later":       {first().planned(12, 400).exact(0, 300, 6), untold},
		"in an outage":                 {first().exact(0, 300, 6).last(fellBack), untold},
		"the observer hears after it":  {first().exact(0, 300, 6).last(fellBack).noticed(history.Overran, 4000), ""},
		"it had only heard before":     {first().exact(0, 300, 6).last(fellBack).noticed(history.Overran, 250), untold},
		"killed before Redis is back":  {first().exact(0, 300, 6).last(fellBack).killed(400), ""},
		"killed after its Commit":      {first().exact(0, 300, 6).killed(400), untold},
		"a Spend":                      {first().exact(0, 300, 6).last(spent), untold},
		"a Spend that Redis lost":      {first().exact(0, 300, 6).last(spent).lost(50), ""},
		"a Spend that a count forgave": {first().exact(0, 300, 6).last(spent).recounted(0), ""},
		"a count before a Spend's row": {first().exact(0, 300, 6).last(spent).recounted(250), ""},
		"a count after a Spend's row":  {first().exact(0, 300, 6).last(spent).recounted(400), untold},
		"a count during a Do":          {first().exact(0, 300, 6).recounted(250), untold},
	} {
		t.Run(name, func(t *testing.T) { requireBreach(t, c.breach, errors.Join(judge.Limits(&c.History).Breaches...)) })
	}
}

func TestABudgetEndsWithWhatWasUsed(t *testing.T) {
	seven := func() *story { return budgetOfTen().reseeded().exact(0, 10, 7) }
	for name, c := range map[string]struct {
		*story
		breach string
	}{
		"the table's sum":                 {seven().lost(9).endsWith(7, 0).endsRefreshedWith(7), ""},
		"twice across a loss":             {seven().lost(9).endsRefreshedWith(14), "allows 7 to 7"},
		"short until a Refresh":           {seven().lost(20).endsWith(0, 0).endsRefreshedWith(7), "had 0 used"},
		"twice after an outage":           {seven().last(fellBack).down(-900, 3000).endsRefreshedWith(14), "allows 7 to 7"},
		"a reply lost as an outage began": {seven().last(unsettled).down(10, 3000).endsRefreshedWith(14), ""},
		"a Commit later in the outage":    {seven().last(unsettled).down(-900, 3000).endsRefreshedWith(14), "allows 7 to 7"},
		"a kill is no excuse":             {seven().killed(20).endsRefreshedWith(8), "allows 7 to 7"},
		"a row of a killed call":          {seven().last(func(c *history.Create) { c.Ended = time.Time{} }).killed(11).endsWith(0, 0).endsRefreshedWith(0), "allows 7 to 7"},
		"a stream's report has no row":    {seven().streamed(2).endsRefreshedWith(9), ""},
		"more than that report":           {seven().streamed(2).endsRefreshedWith(10), "allows 7 to 9"},

		"no table, a stream is charged":    {budgetOfTen().streamed(3).endsRefreshedWith(3), ""},
		"no table, a stream is lost":       {budgetOfTen().streamed(2).endsRefreshedWith(0), "allows 2 to 2"},
		"no table, its estimate is kept":   {budgetOfTen().streamed(2).endsRefreshedWith(9), "allows 2 to 2"},
		"no table, dropped in an outage":   {budgetOfTen().exact(0, 10, 7).last(fellBack).down(-900, 5000).endsWith(0, 0), "allows 7 to 7"},
		"no table, died with its process":  {budgetOfTen().exact(0, 10, 7).last(fellBack).down(-900, 5000).killed(20).endsWith(0, 0), ""},
		"no table, a Commit was not tried": {budgetOfTen().exact(0, 10, 7).last(unsettled).endsWith(0, 0), "allows 7 to 7"},
	} {
		t.Run(name, func(t *testing.T) { requireBreach(t, c.breach, errors.Join(judge.Limits(&c.History).Breaches...)) })
	}
}

func TestTheDistanceFromTheTableIsReportedEvenIfExcused(t *testing.T) {
	require.EqualValues(t, 2, judge.Limits(&budgetOfTen().reseeded().exact(0, 10, 7).streamed(2).endsRefreshedWith(9).History).OffTable)
}
