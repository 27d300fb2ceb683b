package history

// The text of a breach.

import (
	"fmt"
	"strings"
	"time"
)

// Clock returns t as seconds since Start, as in a schedule of faults.
func (h *History) Clock(t time.Time) string {
	if t.IsZero() {
		return "never"
	}
	return fmt.Sprintf("%.3fs", t.Sub(h.Start).Seconds())
}

// Describe returns an indented line for each create.
func (h *History) Describe(creates ...*Create) string {
	var text strings.Builder
	for _, c := range creates {
		fmt.Fprintf(&text, "\n  %s, user %d, %s: %s", h.DescribeCall(c.Call), c.User, c.Method, strings.TrimSpace(string(c.Outcome)+" "+c.RefusedBy))
		if c.Lead > 0 {
			fmt.Fprintf(&text, ", asked at %s", h.Clock(c.Asked().From))
		}
		if c.Outcome == Granted {
			fmt.Fprintf(&text, ", landed %s, ended %s, confirmed %t, overrun %t", h.Clock(c.Landed), h.Clock(c.Ended), c.Confirmed, c.Overrun)
		}
		if !c.GaveUp.IsZero() {
			fmt.Fprintf(&text, ", gave up %s", h.Clock(c.GaveUp))
		}
	}
	return text.String()
}

// DescribeCall says who made the call, when, and what went wrong.
func (h *History) DescribeCall(c Call) string {
	text := fmt.Sprintf("%s to %s, worker %d, tenant %d", h.Clock(c.From), h.Clock(c.To), c.Worker, c.Tenant)
	if c.Fallback {
		text += ", without Redis"
	}
	if c.Err != "" {
		text += fmt.Sprintf(", error %q", c.Err)
	}
	return text
}
