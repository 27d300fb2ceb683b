package capsotel_test

import (
	"context"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/contrib/capsotel"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

var projects = rediscaps.Limit{Namespace: "shop", Name: "projects", Max: 2}

// shop is a real limiter whose events go to a Prometheus registry.
type shop struct {
	*rediscaps.CountLimiter
	t        *testing.T
	redis    *redistest.Redis
	table    capstest.Table
	observer func(context.Context, rediscaps.Event)
	registry *prometheus.Registry
}

func newShop(t *testing.T, cfg capsotel.Config, limits ...rediscaps.Limit) *shop {
	t.Helper()
	s := &shop{t: t, redis: redistest.New(t), registry: prometheus.NewRegistry()}
	reader, err := exporter.New(exporter.WithRegisterer(s.registry))
	require.NoError(t, err)
	cfg.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	s.observer, err = capsotel.NewObserver(cfg)
	require.NoError(t, err)
	s.CountLimiter, err = rediscaps.NewCountLimiter(s.redis.Client, rediscaps.CountConfig{
		Limits: limits, Counter: s.table.Counter, Observer: s.observer,
	})
	require.NoError(t, err)
	return s
}

func (s *shop) create(ctx context.Context, tenant string) error {
	req := rediscaps.For(tenant)
	return s.Do(ctx, req, s.table.Create(req))
}

// scrape sums a metric by the values of the given labels, joined by spaces. For
// a histogram it sums the numbers of samples.
func (s *shop) scrape(name string, by ...string) map[string]float64 {
	s.t.Helper()
	families, err := s.registry.Gather()
	require.NoError(s.t, err)
	sums := map[string]float64{}
	for _, family := range families {
		if family.GetName() != name {
			continue
		}
		for _, series := range family.GetMetric() {
			labels := map[string]string{}
			for _, label := range series.GetLabel() {
				labels[label.GetName()] = label.GetValue()
			}
			var values []string
			for _, label := range by {
				values = append(values, labels[label])
			}
			sum := series.GetCounter().GetValue() + float64(series.GetHistogram().GetSampleCount())
			sums[strings.TrimSpace(strings.Join(values, " "))] += sum
		}
	}
	return sums
}
