package rediscaps

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestHowEachKindOfLimitShowsItsRefusal(t *testing.T) {
	key, global := Key{Namespace: "shop", Limit: "x", Tenant: "acme"}, Key{Namespace: "shop", Limit: "x"}
	end := time.Date(2027, 2, 1, 0, 0, 0, 0, time.FixedZone("Paris", 3600))
	budget := func(key Key) Counter {
		return Counter{Key: key, Max: 10, Used: 8, Reserved: 1, ResetsIn: time.Hour, PeriodStart: end.AddDate(0, -1, 0), PeriodEnd: end}
	}
	running := Counter{Key: key, Max: 2, Reserved: 2, Concurrent: true}
	const tooMany = `{"type": "about:blank", "title": "Too Many Requests", "status": 429, "limit": "x", `
	const pay = `{"type": "about:blank", "title": "Payment Required", "status": 402, "limit": "x", "period_end": "2027-02-01T00:00:00+01:00", `

	for name, test := range map[string]struct {
		refusal LimitError
		text    string
		body    string
		headers [4]string // Retry-After, and RateLimit-Limit, -Remaining and -Reset
	}{
		"sliding": {
			LimitError{Counter{Key: key, Max: 5, Used: 5, Window: time.Minute, ResetsIn: 50 * time.Second}, 1, 4 * time.Second},
			"5 of 5 used per 1m, 1 requested",
			tooMany + `"detail": "The limit \"x\" is reached: 5 of 5 used per 1m, 1 requested.", "max": 5, "used": 5, "requested": 1}`,
			[4]string{"4", "5", "0", "4"},
		},
		"concurrent": {
			LimitError{running, 1, 0},
			"2 of 2 running, 1 requested",
			tooMany + `"detail": "The limit \"x\" is reached: 2 of 2 running, 1 requested.", "max": 2, "used": 2, "requested": 1}`,
			[4]string{},
		},
		"larger than a concurrent limit": {
			LimitError{running, 3, 0},
			"2 of 2 running, 3 requested",
			tooMany + `"detail": "The request is larger than the limit \"x\" allows: 3 requested, and the most is 2 at a time.",
				"max": 2, "used": 2, "requested": 3}`,
			[4]string{},
		},
		"budget": {
			LimitError{budget(key), 2, time.Hour},
			"8 of 10 used per period, 1 reserved, 2 requested; the period ends at 2027-02-01T00:00:00+01:00",
			pay + `"detail": "The limit \"x\" is reached: 8 of 10 used per period, 1 reserved, 2 requested. The period ends at 2027-02-01T00:00:00+01:00.",
				"max": 10, "used": 8, "requested": 2}`,
			[4]string{"3600", "10", "1", "3600"},
		},
		"larger than a budget": {
			LimitError{budget(key), 11, 0},
			"11 requested",
			pay + `"detail": "The request is larger than the limit \"x\" allows: 11 requested, and the most is 10 per period.",
				"max": 10, "used": 8, "requested": 11}`,
			[4]string{"", "10", "1", "3600"},
		},
		"global budget": {
			LimitError{budget(global), 2, time.Hour},
			"8 of 10 used",
			pay + `"detail": "The limit \"x\" is reached. The period ends at 2027-02-01T00:00:00+01:00."}`,
			[4]string{"3600"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			assert.ErrorContains(t, &test.refusal, test.text)

			w := httptest.NewRecorder()
			setRefusalHeaders(w.Header(), &test.refusal)
			WriteError(w, nil, &test.refusal)
			assert.JSONEq(t, test.body, w.Body.String())
			get := w.Header().Get
			assert.Equal(t, test.headers, [4]string{get("Retry-After"), get("RateLimit-Limit"), get("RateLimit-Remaining"), get("RateLimit-Reset")})
		})
	}
}

func TestARefusalThatACallbackGotSetsNoRateLimitHeaders(t *testing.T) {
	header := http.Header{}
	refusal := &LimitError{Counter: Counter{Key: Key{Limit: "x", Tenant: "other"}, Max: 1, Window: time.Minute}}
	setRefusalHeaders(header, errors.Join(ErrUnavailable, refusal))
	assert.Empty(t, header)
}

func TestTheLogHasWhatIsRunningAndWhenAPeriodEnds(t *testing.T) {
	end := time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC)
	assert.Contains(t, logAttrs(Event{Counter: Counter{Max: 2, Reserved: 2, Concurrent: true}}), slog.Int64("running", 2))
	assert.Contains(t, logAttrs(Event{Counter: Counter{Max: 2, PeriodEnd: end}}), slog.Time("period_end", end))
}
