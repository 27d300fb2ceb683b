package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
)

// families are the first words of scenarios' names. A scenario with none of them is on caps.
var families = []string{"caps", "sliding", "concurrent", "budget", "reports", "prefetch", "seeded"}

func familyOf(name string) string {
	if first, _, _ := strings.Cut(name, "-"); slices.Contains(families, first) {
		return first
	}
	return families[0]
}

// printSummary prints the table of docs/fault-suite.md. It leaves out the control, which is not the library.
func printSummary(all []*queued) {
	markdown.Heading("Summary", "scenarios", "passed", "creates", "peak over", "overruns", "off the table", "slowest recovery")
	for _, family := range families {
		var (
			ran, passed, creates, overruns int
			peakOver, offTable             int64
			recovery                       time.Duration
		)
		for _, q := range all {
			if q.habits.Naive || familyOf(q.name) != family {
				continue
			}
			if ran++; q.err == nil {
				passed++
			}
			if r := q.result; r != nil {
				creates, overruns, offTable = creates+r.rows.Created, overruns+r.overruns, offTable+r.rows.OffTable
				peakOver, recovery = max(peakOver, r.rows.PeakOver), max(recovery, r.recovery)
			}
		}
		if ran > 0 {
			markdown.Row(family, fmt.Sprintf("%d of %d", passed, ran), strconv.Itoa(creates), strconv.FormatInt(peakOver, 10),
				strconv.Itoa(overruns), strconv.FormatInt(offTable, 10), fmt.Sprintf("%.2f s", recovery.Seconds()))
		}
	}
}
