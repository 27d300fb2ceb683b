package capsotel

import (
	"context"
	"fmt"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rediscaps/rediscaps"
)

const scope = "github.com/rediscaps/rediscaps/contrib/capsotel"

// Config configures [NewObserver]. The zero Config is ready to use.
type Config struct {
	// MeterProvider makes the instruments. The default is the global one, which
	// drops everything until [otel.SetMeterProvider] is called.
	MeterProvider metric.MeterProvider

	// TenantAttribute adds rediscaps.tenant to every metric. That multiplies the
	// series by the number of tenants, so it suits only a few, known ones: see
	// the package's comment on the limit of 2,000 series.
	TenantAttribute bool
}

// NewObserver returns an observer for the Observer field of any number of
// stores. It is safe for concurrent use. To log as well, join it to others with
// [rediscaps.Observers].
//
// The error is the MeterProvider's, if that cannot make an instrument.
func NewObserver(cfg Config) (func(context.Context, rediscaps.Event), error) {
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	metrics, err := newInstruments(cfg.MeterProvider.Meter(scope))
	if err != nil {
		return nil, fmt.Errorf("capsotel: making instruments: %w", err)
	}
	return func(ctx context.Context, e rediscaps.Event) {
		if e.Op != rediscaps.OpNotice {
			metrics.record(ctx, e, attributesOf(e, cfg.TenantAttribute))
		}
		if span := trace.SpanFromContext(ctx); span.IsRecording() {
			span.AddEvent("rediscaps."+string(e.Op), trace.WithAttributes(spanAttributesOf(e)...))
		}
	}, nil
}
