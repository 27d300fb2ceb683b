package capsotel_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/alicebob/miniredis/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsotel"
)

func ExampleNewObserver() {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		log.Fatal(err)
	}
	observer, err := capsotel.NewObserver(capsotel.Config{
		MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)),
	})
	if err != nil {
		log.Fatal(err)
	}
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})

	embedded, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	defer embedded.Close()
	uploads, err := rediscaps.NewSizeLimiter(redis.NewClient(&redis.Options{Addr: embedded.Addr()}), rediscaps.SizeConfig{
		Limits:   []rediscaps.Limit{{Namespace: "shop", Name: "upload", Max: 1024}},
		Observer: observer,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(rediscaps.StatusCode(uploads.Check(context.Background(), rediscaps.For("acme"), 2000)))

	scrape := httptest.NewRecorder()
	metrics.ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(scrape.Body.String()) {
		if strings.HasPrefix(line, "rediscaps_decisions_total") {
			fmt.Print(line)
		}
	}
	// Output:
	// 413
	// rediscaps_decisions_total{rediscaps_name="upload",rediscaps_namespace="shop",rediscaps_op="check",rediscaps_outcome="refused",rediscaps_store="size"} 1
}
