package main

import (
	"context"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsotel"
)

// newMetrics returns an observer, and the page where Prometheus reads what it saw.
func newMetrics() (func(context.Context, rediscaps.Event), http.Handler, error) {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		return nil, nil, err
	}
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	observer, err := capsotel.NewObserver(capsotel.Config{MeterProvider: provider})
	return observer, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), err
}
