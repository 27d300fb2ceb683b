package capsotel_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsotel"
)

const (
	decisions = "rediscaps_decisions_total"
	durations = "rediscaps_operation_duration_seconds"
	name      = "rediscaps_name"
	op        = "rediscaps_op"
	outcome   = "rediscaps_outcome"
)

type sums = map[string]float64

func TestGrantsCountForEachLimitAndRefusalsOnce(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects,
		rediscaps.Limit{Namespace: "shop", Name: "trial", Max: 1, Shadow: true})
	require.NoError(t, s.create(t.Context(), "acme"))
	require.NoError(t, s.create(t.Context(), "acme"))
	require.ErrorIs(t, s.create(t.Context(), "acme"), rediscaps.ErrLimitExceeded)

	assert.Equal(t, sums{"projects granted": 2, "projects refused": 1, "trial granted true": 1, "trial shadow_refused true": 1},
		s.scrape(decisions, name, outcome, "rediscaps_shadow"))
	assert.Equal(t, sums{"count shop": 5}, s.scrape(decisions, "rediscaps_store", "rediscaps_namespace", "rediscaps_tenant"))
	assert.Subset(t, s.scrape(durations, name, op), sums{"projects reserve": 3, "projects commit": 2})
	assert.Empty(t, s.scrape("rediscaps_failures_total"), "a refusal is no failure")
}

func TestSizeChecksAreDecisions(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	sizes, err := rediscaps.NewSizeLimiter(s.redis.Client, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "upload", Max: 100}}, Observer: s.observer,
	})
	require.NoError(t, err)
	require.NoError(t, sizes.Check(t.Context(), rediscaps.For("acme"), 100))
	require.ErrorIs(t, sizes.Check(t.Context(), rediscaps.For("acme"), 101), rediscaps.ErrTooLarge)
	assert.Equal(t, sums{"size granted": 1, "size refused": 1}, s.scrape(decisions, "rediscaps_store", outcome))
}

func TestFallbackIsNotASecondDecision(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	s.redis.SetDown(true)
	require.NoError(t, s.create(t.Context(), "acme"))

	assert.Equal(t, sums{"granted": 1}, s.scrape(decisions, outcome))
	assert.Subset(t, s.scrape(durations, op), sums{"reserve": 1})
	assert.Subset(t, s.scrape("rediscaps_fallbacks_total", op), sums{"reserve": 1})
}

func TestNoticeIsInNoMetric(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	s.observer(t.Context(), rediscaps.Event{Op: rediscaps.OpNotice, Outcome: rediscaps.OutcomeOK, Err: errors.New("no INFO")})
	for _, metric := range []string{decisions, durations, "rediscaps_failures_total", "rediscaps_fallbacks_total"} {
		assert.Empty(t, s.scrape(metric), metric)
	}
}

func TestFailuresSayWhoMustAct(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	require.ErrorIs(t, s.create(t.Context(), ""), rediscaps.ErrInvalid)
	_, err := s.Reserve(t.Context(), rediscaps.For("acme").NFor("misspelt", 1))
	require.ErrorIs(t, err, rediscaps.ErrConfig)
	s.redis.SetDown(true)
	s.table.SetError(errors.New("the database is down"))
	require.ErrorIs(t, s.create(t.Context(), "acme"), rediscaps.ErrUnavailable)
	s.observer(t.Context(), rediscaps.Event{Op: rediscaps.OpRead, Outcome: rediscaps.OutcomeFailed, Err: context.Canceled})
	s.observer(t.Context(), rediscaps.Event{Op: rediscaps.OpLoad, Outcome: rediscaps.OutcomeFailed, Err: errors.New("no")})

	assert.Equal(t, sums{"reserve invalid": 1, "reserve config": 1, "reserve unavailable": 1, "read canceled": 1, "load other": 1},
		s.scrape("rediscaps_failures_total", op, "error_type"))
	assert.Equal(t, sums{"failed": 3}, s.scrape(decisions, outcome))
}

func TestDriftInOppositeDirectionsDoesNotCancelOut(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	acme := rediscaps.For("acme")
	require.NoError(t, s.create(t.Context(), "acme"))
	s.table.Insert(acme.N(3))
	require.NoError(t, s.Refresh(t.Context(), acme))
	s.table.Delete(acme.N(2))
	require.NoError(t, s.Refresh(t.Context(), acme))

	assert.Equal(t, sums{"more": 3, "fewer": 2}, s.scrape("rediscaps_recount_drift_total", "rediscaps_direction"))
	assert.Equal(t, sums{"ok": float64(s.table.Calls())}, s.scrape("rediscaps_recounts_total", outcome))
}

func TestOverrunIsCounted(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	acme := rediscaps.For("acme")
	slow, err := s.Reserve(t.Context(), acme)
	require.NoError(t, err)
	s.redis.Flush()
	require.NoError(t, s.create(t.Context(), "acme"))
	require.NoError(t, s.create(t.Context(), "acme"))
	s.table.Insert(acme)
	require.ErrorIs(t, slow.Commit(t.Context()), rediscaps.ErrOverrun)

	assert.Equal(t, sums{"projects": 1}, s.scrape("rediscaps_overruns_total", name))
}

func TestCacheLookupsCountEntries(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	cache, err := rediscaps.NewHashStore[int](s.redis.Client, rediscaps.HashConfig{
		Namespace: "shop", Name: "prices", TTL: time.Minute, Observer: s.observer,
	})
	require.NoError(t, err)
	require.NoError(t, cache.Set(t.Context(), "acme", "a", 1))
	require.NoError(t, cache.Set(t.Context(), "acme", "b", 2))
	_, err = cache.GetMany(t.Context(), "acme", "a", "b", "c", "d", "e")
	require.NoError(t, err)

	assert.Equal(t, sums{"prices hit": 2, "prices miss": 3}, s.scrape("rediscaps_cache_lookups_total", name, outcome))
	assert.Empty(t, s.scrape(decisions))
}

func TestTenantsOfAnyBytesAreDistinctLabelsWhenAskedFor(t *testing.T) {
	s := newShop(t, capsotel.Config{TenantAttribute: true}, projects)
	for _, tenant := range []string{"café\n", "\xff", "\xfe", `"\xff"`} {
		require.NoError(t, s.create(t.Context(), tenant))
	}
	require.ErrorIs(t, s.create(t.Context(), strings.Repeat("x", 1<<20)), rediscaps.ErrInvalid)

	assert.Equal(t, sums{"café\n granted": 1, `"\xff" granted`: 1, `"\xfe" granted`: 1, `"\"\\xff\"" granted`: 1, "failed": 1},
		s.scrape(decisions, "rediscaps_tenant", outcome))
}

func TestSeriesPastTheSDKsLimitLoseTheirAttributes(t *testing.T) {
	s := newShop(t, capsotel.Config{TenantAttribute: true}, projects)
	for tenant := range 2500 {
		key := rediscaps.Key{Limit: "projects", Tenant: strconv.Itoa(tenant)}
		s.observer(t.Context(), rediscaps.Event{Op: rediscaps.OpReserve, Outcome: rediscaps.OutcomeRefused, Counter: rediscaps.Counter{Key: key}})
	}
	assert.Equal(t, sums{"refused": 1999, "true": 501}, s.scrape(decisions, outcome, "otel_metric_overflow"))
}

func TestEventsGoToTheCallersSpan(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	s.table.Insert(rediscaps.For("a\xff").N(2))
	recorder := tracetest.NewSpanRecorder()
	ctx, span := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("test").Start(t.Context(), "create")
	refusal := s.create(ctx, "a\xff")
	require.ErrorIs(t, refusal, rediscaps.ErrLimitExceeded)
	span.End()

	ended := recorder.Ended()[0]
	events := map[string][]attribute.KeyValue{}
	for _, event := range ended.Events() {
		events[event.Name] = event.Attributes
	}
	assert.Contains(t, events, "rediscaps.recount")
	assert.Subset(t, events["rediscaps.reserve"], []attribute.KeyValue{
		attribute.String("rediscaps.outcome", "refused"), attribute.String("rediscaps.tenant", `"a\xff"`),
		attribute.Int64("rediscaps.amount", 1), attribute.Int64("rediscaps.max", 2), attribute.Int64("rediscaps.used", 2),
		attribute.String("rediscaps.error", refusal.Error()),
	})
	assert.Equal(t, codes.Unset, ended.Status().Code)
}

func TestGlobalProviderGetsDurationsInSeconds(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	observer, err := capsotel.NewObserver(capsotel.Config{})
	require.NoError(t, err)
	observer(t.Context(), rediscaps.Event{Op: "from-a-later-version", Outcome: "new", Duration: 250 * time.Millisecond})

	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	require.Len(t, collected.ScopeMetrics, 1)
	histogram, ok := collected.ScopeMetrics[0].Metrics[0].Data.(metricdata.Histogram[float64])
	require.True(t, ok)
	assert.InDelta(t, 0.25, histogram.DataPoints[0].Sum, 1e-9)
	assert.Less(t, histogram.DataPoints[0].Bounds[0], 0.001)
}

var errNoCounters = errors.New("no counters here")

type brokenProvider struct{ noop.MeterProvider }

func (brokenProvider) Meter(string, ...metric.MeterOption) metric.Meter { return brokenMeter{} }

type brokenMeter struct{ noop.Meter }

func (brokenMeter) Int64Counter(string, ...metric.Int64CounterOption) (metric.Int64Counter, error) {
	return nil, errNoCounters
}

func TestProvidersErrorIsReturned(t *testing.T) {
	_, err := capsotel.NewObserver(capsotel.Config{MeterProvider: brokenProvider{}})
	assert.ErrorIs(t, err, errNoCounters)
}
