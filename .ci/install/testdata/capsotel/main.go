// This program has capsotel count a decision.
package main

import (
	"context"
	"log"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsotel"
)

func main() {
	ctx, reader := context.Background(), sdkmetric.NewManualReader()
	observe, err := capsotel.NewObserver(capsotel.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	if err != nil {
		log.Fatal(err)
	}
	observe(ctx, rediscaps.Event{Store: rediscaps.StoreCount, Op: rediscaps.OpReserve, Outcome: rediscaps.OutcomeGranted})

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		log.Fatal(err)
	}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			if sum, ok := m.Data.(metricdata.Sum[int64]); ok && m.Name == "rediscaps.decisions" && sum.DataPoints[0].Value == 1 {
				return
			}
		}
	}
	log.Fatalf("no decision among %+v", collected.ScopeMetrics)
}
