package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps"
)

// Problem is an error of the server's own, in the form of the library's problem bodies.
type Problem struct {
	Type   string `json:"type"`
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail,omitempty"`
}

func (p *Problem) Error() string { return p.Detail }

// HTTPStatus is for [rediscaps.StatusCode].
func (p *Problem) HTTPStatus() int { return p.Status }

func problemf(status int, format string, args ...any) error {
	return &Problem{Type: "about:blank", Title: http.StatusText(status), Status: status, Detail: fmt.Sprintf(format, args...)}
}

func invalidf(format string, args ...any) error {
	return problemf(http.StatusBadRequest, "Invalid request: %s.", fmt.Sprintf(format, args...))
}

// quote is for a client's text, which may be huge.
func quote(text string) string {
	const shown = 100 // characters
	if short := fmt.Sprintf("%.*s", shown, text); len(short) < len(text) {
		return strconv.Quote(short) + "..."
	}
	return strconv.Quote(text)
}

func writeError(w http.ResponseWriter, r *http.Request, err error) {
	if errors.Is(err, rediscaps.ErrUnavailable) {
		err = problemf(http.StatusServiceUnavailable, "The store or the callback does not answer, so try again. The server's log has the cause.")
	}
	if p, ok := errors.AsType[*Problem](err); ok {
		writeJSON(w, p.Status, "application/problem+json", p)
		return
	}
	if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok {
		setRefusalHeaders(w.Header(), refusal)
	}
	rediscaps.WriteError(w, r, err)
}

func writeJSON[T any](w http.ResponseWriter, status int, contentType string, body T) {
	w.Header().Set("Content-Type", contentType)
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only when the client has gone.
}

func writeOK[T any](w http.ResponseWriter, body T) error {
	writeJSON(w, http.StatusOK, "application/json", body)
	return nil
}

func setRefusalHeaders(header http.Header, refusal *rediscaps.LimitError) {
	c := refusal.Counter
	if refusal.RetryAfter > 0 {
		c.ResetsIn = refusal.RetryAfter // The two headers must agree.
		header.Set("Retry-After", wholeSeconds(refusal.RetryAfter))
	}
	setRateLimitHeaders(header, c)
}

// setRateLimitHeaders describes the counter with the least left, as the library's middleware does. It passes
// over those that don't reset with time, and Global ones, whose numbers would reveal other tenants' usage.
func setRateLimitHeaders(header http.Header, counters ...rediscaps.Counter) {
	var tightest *rediscaps.Counter
	for i := range counters {
		switch c := &counters[i]; {
		case c.Window == 0 && c.PeriodEnd.IsZero(), c.Max == rediscaps.Unlimited, c.Key.Tenant == "":
		case tightest == nil, c.Available() < tightest.Available(), c.Available() == tightest.Available() && c.ResetsIn > tightest.ResetsIn:
			tightest = c
		}
	}
	if tightest != nil {
		header.Set("RateLimit-Limit", strconv.FormatInt(tightest.Max, 10))
		header.Set("RateLimit-Remaining", strconv.FormatInt(tightest.Available(), 10))
		header.Set("RateLimit-Reset", wholeSeconds(tightest.ResetsIn))
	}
}

// wholeSeconds rounds up, so that a client who waits that long is not early.
func wholeSeconds(d time.Duration) string {
	return strconv.FormatInt(int64((d+time.Second-1)/time.Second), 10)
}
