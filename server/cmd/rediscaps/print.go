package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/api"
	"github.com/rediscaps/rediscaps/server/internal/tenants"
)

// shown quotes a name unless it is one plain word, so that it can't steer the terminal or pass for another column.
func shown(name string) string {
	if quoted := strconv.Quote(name); name == "" || strings.ContainsAny(name, " =(") || quoted != `"`+name+`"` {
		return quoted
	}
	return name
}

// printable escapes what a terminal would not show as it is, as JSON does.
func printable(line string) string {
	var text strings.Builder
	for _, r := range line {
		if strconv.IsPrint(r) || r == '\t' {
			text.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&text, `\u%04x`, unit)
		}
	}
	return text.String()
}

func printJSON[T any](w io.Writer, value T) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	p := newPage(w)
	for line := range strings.SplitSeq(string(data), "\n") {
		p.row(printable(line))
	}
	return p.Flush()
}

// page lines up the cells of neighbouring rows. Flush returns the error of any write.
type page struct{ *tabwriter.Writer }

func newPage(w io.Writer) page { return page{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (p page) row(cells ...string) {
	_, _ = io.WriteString(p, strings.TrimRight(strings.Join(cells, "\t"), "\t")+"\n")
}

func number(n int64) string {
	text := tenants.Max(n).String()
	for i := len(text) - 3; i > 0 && n != rediscaps.Unlimited; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

// span leaves out the units that are 0, and rounds a long time to its two largest.
func span(d time.Duration) string {
	const day = 24 * time.Hour
	if d < time.Second {
		return d.Round(time.Millisecond).String()
	}
	var parts []string
	d = (d + time.Second - 1).Truncate(time.Second)
	for i, unit := range []time.Duration{day, time.Hour, time.Minute, time.Second} {
		if n := int64(d / unit); n > 0 && len(parts) < 2 {
			parts, d = append(parts, fmt.Sprintf("%d%c", n, "dhms"[i])), d%unit
		}
	}
	return strings.Join(parts, "")
}

func moment(t time.Time) string { return t.Truncate(time.Second).Format(time.RFC3339) }

// bar is # for what is used and + for what is reserved. It is full only if the counter is.
func bar(c rediscaps.Counter) string {
	const width = 20
	cells := func(n int64) int {
		if n >= c.Max {
			return width
		} else if n == 0 || c.Max == rediscaps.Unlimited {
			return 0
		}
		return min(max(1, int(width*float64(n)/float64(c.Max))), width-1)
	}
	used, taken := cells(c.Used), cells(c.Used+c.Reserved)
	return "[" + strings.Repeat("#", used) + strings.Repeat("+", taken-used) + strings.Repeat(".", width-taken) + "]"
}

func taken(c rediscaps.Counter) string {
	switch {
	case c.Concurrent:
		return number(c.Reserved) + " of " + number(c.Max)
	case c.Reserved > 0:
		return number(c.Used) + " + " + number(c.Reserved) + " reserved of " + number(c.Max)
	}
	return number(c.Used) + " of " + number(c.Max)
}

func resets(c rediscaps.Counter) string {
	if c.ResetsIn <= 0 {
		return "-"
	}
	return "in " + span(c.ResetsIn)
}

func counterName(limit string, variables map[string]string) string {
	words := []string{shown(limit)}
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		words = append(words, shown(name)+"="+shown(variables[name]))
	}
	return strings.Join(words, " ")
}

func tenantName(tenant string) string {
	if tenant == "" {
		return "(all tenants)"
	}
	return shown(tenant)
}

// meaning is the words that follow a limit's max.
func meaning(l rediscaps.Limit) string {
	var words []string
	add := func(holds bool, word string) {
		if holds {
			words = append(words, word)
		}
	}
	add(l.Unit != "", shown(l.Unit))
	add(l.Window > 0 && !l.Sliding, "per "+span(l.Window))
	add(l.Refill, "(token bucket)")
	add(l.Sliding, "in any "+span(l.Window))
	add(l.Period != "" && l.Period != rediscaps.Lifetime, "per "+string(l.Period))
	add(l.Period == rediscaps.Lifetime, "in all")
	add(l.Concurrent, "at a time")
	add(api.IsCap(l), "in existence")
	add(l.Global, "for all tenants")
	add(l.Shadow, "(shadow)")
	return strings.Join(words, " ")
}

func printLimits(w io.Writer, limits []rediscaps.Limit) error {
	p := newPage(w)
	p.row("NAMESPACE", "LIMIT", "ALLOWS")
	for _, l := range limits {
		allows := []string{number(l.Max) + " " + meaning(l)}
		for _, variable := range l.Variables {
			allows = append(allows, "for each "+shown(variable))
		}
		if len(l.Conditions) > 0 {
			allows = append(allows, "on conditions")
		}
		for _, plan := range slices.Sorted(maps.Keys(l.Plans)) {
			allows = append(allows, number(l.Plans[plan])+" on the plan "+shown(plan))
		}
		if api.IsCap(l) {
			allows = append(allows, "and needs --callback")
		}
		p.row(shown(string(l.Namespace)), shown(l.Name), strings.Join(allows, ", "))
	}
	p.row("\nThe file is valid.")
	return p.Flush()
}

func printTop(w io.Writer, counters []rediscaps.Counter) error {
	p := newPage(w)
	if len(counters) == 0 {
		p.row("No tenant has used anything.")
	} else {
		p.row("TENANT", "LIMIT", "", "USED", "LEFT", "RESETS")
	}
	for _, c := range counters {
		p.row(tenantName(c.Key.Tenant), counterName(c.Key.Limit, c.Key.Values()), bar(c), taken(c), number(c.Available()), resets(c))
	}
	return p.Flush()
}

func (p page) heading(namespace, tenant string, r tenants.Record) {
	line := shown(tenant) + " in " + shown(namespace) + " is on no plan"
	if r.Plan != "" {
		line = shown(tenant) + " in " + shown(namespace) + " is on the plan " + shown(r.Plan)
	}
	if !r.Anchor.IsZero() {
		line += ", with periods from " + moment(r.Anchor)
	}
	p.row(line + ".")
}

func (p page) credits(r tenants.Record) {
	if len(r.Credits) > 0 {
		p.row()
		p.row("CREDIT", "LIMIT", "AMOUNT", "STARTS", "EXPIRES")
	}
	byStart := func(a, b string) int {
		return cmp.Or(r.Credits[a].Starts.Compare(r.Credits[b].Starts), cmp.Compare(a, b))
	}
	for _, id := range slices.SortedFunc(maps.Keys(r.Credits), byStart) {
		credit, expires := r.Credits[id], "never"
		if credit.Expired(time.Now()) {
			expires = moment(credit.Expires) + " (expired)"
		} else if !credit.Expires.IsZero() {
			expires = moment(credit.Expires)
		}
		p.row(shown(id), shown(credit.Limit), number(credit.Amount), moment(credit.Starts), expires)
	}
}

func printRecord(w io.Writer, namespace, tenant string, r tenants.Record) error {
	p := newPage(w)
	p.heading(namespace, tenant, r)
	for _, limit := range slices.Sorted(maps.Keys(r.Max)) {
		p.row("By exception, its max for " + shown(limit) + " is " + number(int64(r.Max[limit])) + ".")
	}
	p.credits(r)
	return p.Flush()
}

// origin says what a tenant's max is, and where it comes from.
func origin(l rediscaps.Limit, r tenants.Record) string {
	allowance, from := l.Max, "default"
	if exception, ok := r.Max[l.Name]; ok && !l.Global {
		allowance, from = int64(exception), "exception"
	} else if onPlan, ok := l.Plans[r.Plan]; ok {
		allowance, from = onPlan, "plan "+shown(r.Plan)
	}
	return from + ": " + number(allowance) + " " + meaning(l)
}

// verdict says why a full counter refuses, and until when.
func verdict(l rediscaps.Limit, c rediscaps.Counter) string {
	text := "REFUSED by " + counterName(l.Name, c.Key.Values()) + ": "
	switch {
	case c.Max == 0:
		return text + "its max is 0."
	case c.Used < c.Max:
		return text + taken(c) + ", until work in flight ends."
	case l.Refill:
		return text + "its bucket is empty, and refills evenly in " + span(l.Window) + "."
	case c.ResetsIn > 0:
		return text + taken(c) + " used, for another " + span(c.ResetsIn) + "."
	}
	return text + taken(c) + " used, and waiting will not help."
}

func printUsage(w io.Writer, namespace, tenant string, usage api.Usage) error {
	p, full := newPage(w), false
	p.heading(namespace, tenant, usage.Record)
	for _, u := range usage.Limits {
		for _, c := range u.Counters {
			if c.Available() == 0 && !u.Limit.Shadow {
				full = true
				p.row(verdict(u.Limit, c))
			}
		}
	}
	if !full {
		p.row("No counter is full. A request for more than is left is still refused.")
	}
	p.row()
	p.row("LIMIT", "", "USED", "LEFT", "RESETS", "MAX FROM")
	for _, u := range usage.Limits {
		from := origin(u.Limit, usage.Record)
		if len(u.Counters) == 0 {
			p.row(shown(u.Limit.Name), "not in use", "-", "-", "-", from)
		}
		for _, c := range u.Counters {
			credits := ""
			if c.Credit > 0 {
				credits = " + " + number(c.Credit) + " of credits"
			}
			p.row(counterName(u.Limit.Name, c.Key.Values()), bar(c), taken(c), number(c.Available()), resets(c), from+credits)
		}
		if u.More > 0 {
			p.row(shown(u.Limit.Name), fmt.Sprintf("and %d more", u.More), "-", "-", "-", from)
		}
	}
	p.credits(usage.Record)
	return p.Flush()
}
