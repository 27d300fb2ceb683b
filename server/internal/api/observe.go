package api

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rediscaps/rediscaps"
)

// metrics have only labels that come from the file or the program, so no client can add a series.
type metrics struct {
	requests, events *prometheus.CounterVec
	seconds          *prometheus.HistogramVec
}

func newMetrics() *metrics {
	return &metrics{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "rediscaps_requests_total", Help: "Requests, by route and HTTP status.",
		}, []string{"route", "status"}),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "rediscaps_request_duration_seconds", Help: "How long requests took.", Buckets: prometheus.ExponentialBuckets(0.00025, 4, 10),
		}, []string{"route"}),
		events: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "rediscaps_events_total", Help: "What the limiters did, such as grants, refusals, fallbacks and overruns.",
		}, []string{"namespace", "limit", "op", "outcome"}),
	}
}

func (m *metrics) begin(route string) (done func(status int)) {
	start := time.Now()
	return func(status int) {
		m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
		m.seconds.WithLabelValues(route).Observe(time.Since(start).Seconds())
	}
}

func (m *metrics) observe(_ context.Context, e rediscaps.Event) {
	m.events.WithLabelValues(string(e.Counter.Key.Namespace), e.Counter.Key.Limit, string(e.Op), string(e.Outcome)).Inc()
}

// logEvery keeps an outage from writing a line for each request. The metrics have the numbers.
const logEvery = 10 * time.Second

// eventLog logs each message at most once in logEvery.
type eventLog struct {
	*slog.Logger
	events func(context.Context, rediscaps.Event)
}

func newEventLog() *eventLog {
	log := slog.New(&sampler{Handler: slog.Default().Handler(), last: map[string]time.Time{}})
	return &eventLog{Logger: log, events: rediscaps.SlogObserver(log)}
}

func (l *eventLog) observe(ctx context.Context, e rediscaps.Event) {
	if !isClientsMistake(e) {
		l.events(ctx, e)
	}
}

// failure logs the errors whose cause the client is not told.
func (l *eventLog) failure(ctx context.Context, route string, err error) {
	if rediscaps.StatusCode(err) >= http.StatusInternalServerError {
		l.ErrorContext(ctx, "a request failed", "route", route, "error", err)
	}
}

// isClientsMistake reports whether the event is one that [call.explain] makes a 400 of.
func isClientsMistake(e rediscaps.Event) bool {
	return errors.Is(e.Err, rediscaps.ErrConfig) && !e.Shadow && e.Op != rediscaps.OpRecount
}

// sampler is for a logger that is never given attributes or groups of its own.
type sampler struct {
	slog.Handler
	mu   sync.Mutex
	last map[string]time.Time // by message
}

func (s *sampler) Handle(ctx context.Context, r slog.Record) error {
	s.mu.Lock()
	due := r.Time.Sub(s.last[r.Message]) >= logEvery
	if due {
		s.last[r.Message] = r.Time
	}
	s.mu.Unlock()
	if !due {
		return nil
	}
	return s.Handler.Handle(ctx, r)
}
