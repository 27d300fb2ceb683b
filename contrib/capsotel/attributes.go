package capsotel

import (
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"go.opentelemetry.io/otel/attribute"

	"github.com/rediscaps/rediscaps"
)

const directionKey attribute.Key = "rediscaps.direction"

// statusClientClosedRequest is the status of a caller that hung up.
const statusClientClosedRequest = 499

// attributesOf returns the attributes that have few values, but for the tenant.
func attributesOf(e rediscaps.Event, withTenant bool) []attribute.KeyValue {
	key := e.Counter.Key
	attrs := []attribute.KeyValue{
		attribute.String("rediscaps.store", string(e.Store)),
		attribute.String("rediscaps.namespace", string(key.Namespace)),
		attribute.String("rediscaps.name", key.Limit),
		attribute.String("rediscaps.op", string(e.Op)),
		attribute.String("rediscaps.outcome", string(e.Outcome)),
	}
	if e.Shadow {
		attrs = append(attrs, attribute.Bool("rediscaps.shadow", true))
	}
	if e.Outcome == rediscaps.OutcomeFailed {
		attrs = append(attrs, attribute.String("error.type", errorType(e.Err)))
	}
	// A tenant that was refused for its length may be of any size.
	if withTenant && key.Tenant != "" && len(key.Tenant) <= rediscaps.MaxIDLength {
		attrs = append(attrs, attribute.String("rediscaps.tenant", exportable(key.Tenant)))
	}
	return attrs
}

func spanAttributesOf(e rediscaps.Event) []attribute.KeyValue {
	attrs := append(attributesOf(e, true), attribute.Float64("rediscaps.duration", e.Duration.Seconds()))
	if e.ID != "" {
		attrs = append(attrs, attribute.String("rediscaps.id", exportable(e.ID)))
	}
	if e.Amount != 0 {
		attrs = append(attrs, attribute.Int64("rediscaps.amount", e.Amount))
	}
	if c := e.Counter; c.Max != 0 || c.Used != 0 || e.Outcome == rediscaps.OutcomeRefused {
		attrs = append(attrs, attribute.Int64("rediscaps.max", c.Max),
			attribute.Int64("rediscaps.used", c.Used), attribute.Int64("rediscaps.reserved", c.Reserved))
	}
	if e.Counter.Concurrent {
		attrs = append(attrs, attribute.Bool("rediscaps.concurrent", true))
	}
	if end := e.Counter.PeriodEnd; !end.IsZero() {
		attrs = append(attrs, attribute.String("rediscaps.period_end", end.Format(time.RFC3339Nano)))
	}
	if e.Drift != 0 {
		attrs = append(attrs, attribute.Int64("rediscaps.drift", e.Drift))
	}
	if e.Err != nil {
		attrs = append(attrs, attribute.String("rediscaps.error", exportable(e.Err.Error())))
	}
	return attrs
}

// errorType sorts errors by who has to act on them.
func errorType(err error) string {
	switch status := rediscaps.StatusCode(err); {
	case status == statusClientClosedRequest:
		return "canceled"
	case status < http.StatusInternalServerError:
		return "invalid"
	case errors.Is(err, rediscaps.ErrUnavailable):
		return "unavailable"
	case errors.Is(err, rediscaps.ErrConfig):
		return "config"
	}
	return "other"
}

// exportable returns text as UTF-8, and keeps different texts different.
func exportable(text string) string {
	if utf8.ValidString(text) && !strings.HasPrefix(text, `"`) {
		return text
	}
	return strconv.Quote(text)
}
