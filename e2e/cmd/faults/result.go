package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
)

var resultColumns = []string{
	"scenario", "creates", "refusals", "unavailable", "granted without Redis", "peak over", "final over", "overruns",
	"off the table", "withheld", "recovery", "cache reads", "stale, excused", "stale", "verdict",
}

// result is what a trial found.
type result struct {
	outcomes            map[history.Outcome]int
	fallbacks, overruns int
	rows                judge.Rows
	reads               int
	cache               judge.Reads
	recovery            time.Duration
	recovered           bool
	breaches            []error
}

func (r *result) judge(t *trial) {
	h := &t.history
	r.outcomes = make(map[history.Outcome]int)
	for _, c := range h.Creates {
		r.outcomes[c.Outcome]++
		if c.Fallback && c.Outcome == history.Granted {
			r.fallbacks++
		}
	}
	for _, notice := range h.Notices {
		if notice.What == history.Overran {
			r.overruns++
		}
	}
	r.rows, r.cache, r.reads = judge.Limits(h), judge.Cache(h, t.healed), len(h.Reads)

	if t.habits.Naive {
		r.expect(r.rows.Unexcused > 0, "the judge did not catch check-then-create")
		r.expect(r.cache.Unexcused > 0, "the judge did not catch the plain cache")
		return
	}
	r.breaches = slices.Concat(r.rows.Breaches, r.cache.Breaches, judge.Answers(h))
	if !t.overlapping {
		r.breaches = append(r.breaches, judge.Outages(h)...)
	}
	if r.rows.Withheld > 0 {
		r.breaches = append(r.breaches, errors.New("the counters at the end:"+t.counters()))
	}
	for _, check := range t.checks {
		if err := check(h); err != nil {
			r.breaches = append(r.breaches, err)
		}
	}
	r.expect(r.recovered, "service did not return")
	if err := judge.Prompt(h, t.healed, t.recoveryAllowed()); err != nil {
		r.breaches = append(r.breaches, err)
	}
}

func (r *result) expect(ok bool, breach string) {
	if !ok {
		r.breaches = append(r.breaches, errors.New(breach))
	}
}

// cells returns the columns between the name and the verdict.
func (r *result) cells() []string {
	if r == nil {
		return make([]string, len(resultColumns)-2)
	}
	recovery := "never"
	if r.recovered {
		recovery = fmt.Sprintf("%.2f s", r.recovery.Seconds())
	}
	return []string{
		strconv.Itoa(r.rows.Created), strconv.Itoa(r.outcomes[history.Refused]), strconv.Itoa(r.outcomes[history.Unavailable]),
		strconv.Itoa(r.fallbacks), strconv.FormatInt(r.rows.PeakOver, 10), strconv.FormatInt(r.rows.FinalOver, 10),
		strconv.Itoa(r.overruns), strconv.FormatInt(r.rows.OffTable, 10), strconv.FormatInt(r.rows.Withheld, 10), recovery,
		strconv.Itoa(r.reads), strconv.Itoa(r.cache.Excused), strconv.Itoa(r.cache.Unexcused),
	}
}
