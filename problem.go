package rediscaps

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"
)

// problem is an RFC 9457 problem, with members of our own for a refusal.
type problem struct {
	Type   string `json:"type"`
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail,omitempty"`

	Limit     string `json:"limit,omitempty"`
	Max       *int64 `json:"max,omitempty"`
	Used      *int64 `json:"used,omitempty"`
	Requested *int64 `json:"requested,omitempty"`
	PeriodEnd string `json:"period_end,omitempty"`
	Running   *bool  `json:"running,omitempty"`
}

// WriteError answers a request with [StatusCode] of err, an RFC 9457
// application/problem+json body, and Retry-After if waiting can help.
//
// The body explains a refusal or a bad request of this package's, with the
// members "limit", "max", "used", "requested", "period_end" and "running" where they apply.
// For a concurrent limit, "used" is what is running. The body never has the text
// of any other error, nor the usage of a Global limit.
func WriteError(w http.ResponseWriter, _ *http.Request, err error) {
	p := problem{Type: "about:blank", Status: StatusCode(err)}
	if wait := p.explain(err); wait > 0 {
		w.Header().Set("Retry-After", wholeSeconds(wait))
	}
	p.write(w)
}

// Explain returns a sentence about err that is fit to show to a client: the
// "detail" that [WriteError] writes. It is "" unless err is a refusal or a bad
// request of this package's.
func Explain(err error) string {
	var p problem
	p.explain(err)
	return p.Detail
}

func (p *problem) explain(err error) (retryAfter time.Duration) {
	if errors.Is(err, ErrUnavailable) {
		return 0 // What it wraps is not the client's business.
	}
	if refusal, ok := errors.AsType[*LimitError](err); ok {
		c := refusal.Counter
		p.Limit, p.Detail, p.PeriodEnd = c.Key.Limit, refusal.sentence(), refusal.periodEnd()
		if c.Concurrent {
			c.Used = c.Reserved
		}
		if c.Key.Tenant != "" {
			p.Max, p.Used, p.Requested = &c.Max, &c.Used, &refusal.Requested
		}
		return refusal.RetryAfter
	}
	if refusal, ok := errors.AsType[*SizeError](err); ok {
		p.Limit, p.Max = refusal.Key.Limit, &refusal.Max
		p.Detail = fmt.Sprintf("The limit %q allows at most %d bytes.", p.Limit, refusal.Max)
	} else if duplicate, ok := errors.AsType[*DuplicateError](err); ok {
		p.Running, p.Detail = &duplicate.Running, "A request with this ID "+duplicate.state()+"."
	} else if invalid, ok := errors.AsType[*invalidError](err); ok {
		p.Detail = "Invalid request: " + invalid.cause + "."
	}
	return 0
}

// sentence explains the refusal to a client. It has no numbers for a Global
// limit, since they would reveal other tenants' usage.
func (e *LimitError) sentence() string {
	c := e.Counter
	text, numbers := fmt.Sprintf("The limit %q is reached", c.Key.Limit), e.numbers()
	if e.Requested > c.Max {
		text = fmt.Sprintf("The request is larger than the limit %q allows", c.Key.Limit)
		numbers = fmt.Sprintf("%d requested, and the most is %d%s", e.Requested, c.Max, e.scope())
	}
	if c.Key.Tenant != "" {
		text += ": " + numbers
	}
	if end := e.periodEnd(); end != "" && e.Requested <= c.Max { // The next period is no help to a larger request.
		text += ". The period ends at " + end
	}
	return text + "."
}

func (p *problem) write(w http.ResponseWriter) {
	p.Title = http.StatusText(p.Status)
	if p.Status == statusClientClosedRequest {
		p.Title = "Client Closed Request"
	}
	writeJSON(w, p.Status, "application/problem+json", p)
}

func writeJSON(w http.ResponseWriter, status int, contentType string, body any) {
	header := w.Header()
	header.Del("Content-Length")
	header.Set("Content-Type", contentType)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only when the client has gone.
}

// wholeSeconds rounds up, so that a client who waits that long is not early.
func wholeSeconds(d time.Duration) string {
	return strconv.FormatInt(int64((d+time.Second-1)/time.Second), 10)
}
