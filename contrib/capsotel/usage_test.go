package capsotel_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsotel"
)

const spent = "rediscaps_budget_spent_total"

var (
	monthly   = rediscaps.Limit{Namespace: "shop", Name: "monthly", Max: 1000, Period: rediscaps.Month, Unit: "tokens"}
	perMinute = rediscaps.Limit{Namespace: "shop", Name: "minute", Max: 5000, Window: time.Minute, Sliding: true, Unit: "tokens"}
	streams   = rediscaps.Limit{Namespace: "shop", Name: "streams", Max: 1, Concurrent: true}
)

func tokens(n int64) rediscaps.Request { return rediscaps.For("acme").NFor("tokens", n) }

func TestABudgetShowsRealUsageAndNotEstimates(t *testing.T) {
	s := newShop(t, capsotel.Config{}, monthly, perMinute)
	failed := errors.New("the model failed")
	require.NoError(t, s.Do(t.Context(), tokens(900), func(ctx context.Context) error { return s.Report(ctx, "tokens", 100) }))
	require.ErrorIs(t, s.Do(t.Context(), tokens(500), func(context.Context) error { return failed }), failed)
	require.ErrorIs(t, s.Do(t.Context(), tokens(1), func(ctx context.Context) error {
		return errors.Join(failed, s.Report(ctx, "tokens", 20))
	}), failed)
	require.NoError(t, s.Spend(t.Context(), tokens(3)))
	require.ErrorIs(t, s.Spend(t.Context(), tokens(900)), rediscaps.ErrLimitExceeded)

	assert.Equal(t, sums{"monthly": 123}, s.scrape(spent, name))
	assert.Equal(t, sums{"monthly granted": 4, "minute granted": 4, "monthly refused": 1}, s.scrape(decisions, name, outcome))
}

func TestUsageThatWasLostIsAFailureAndIsNotSpent(t *testing.T) {
	s := newShop(t, capsotel.Config{}, monthly)
	s.observer(t.Context(), rediscaps.Event{Op: rediscaps.OpSettle, Outcome: rediscaps.OutcomeFailed, Amount: 7, Err: rediscaps.ErrUnavailable})
	assert.Equal(t, sums{"settle unavailable": 1}, s.scrape("rediscaps_failures_total", op, "error_type"))
	assert.Empty(t, s.scrape(spent))
	assert.Empty(t, s.scrape(decisions))
}

func TestABlockIsNoDecision(t *testing.T) {
	s := newShop(t, capsotel.Config{}, projects)
	calls, err := rediscaps.NewCountLimiter(s.redis.Client, rediscaps.CountConfig{
		Limits:   []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 1_000_000, Window: time.Hour}},
		Prefetch: 10 * time.Second, Timeout: 20 * time.Second, Observer: s.observer,
	})
	require.NoError(t, err)
	for range 500 {
		require.NoError(t, calls.Spend(t.Context(), rediscaps.For("acme")))
	}
	require.NoError(t, calls.Drain(t.Context()))

	assert.Equal(t, sums{"reserve granted": 500}, s.scrape(decisions, op, outcome))
	blocks := s.scrape(durations, op)["prefetch"]
	assert.Positive(t, blocks)
	assert.Greater(t, s.scrape("rediscaps_prefetch_reserved_total", name)["calls"], blocks, "it sums the blocks' sizes")
}

func TestSpansTellTheKindsApart(t *testing.T) {
	s := newShop(t, capsotel.Config{}, monthly, streams)
	recorder := tracetest.NewSpanRecorder()
	ctx, span := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("test").Start(t.Context(), "complete")
	require.NoError(t, s.Do(ctx, tokens(900), func(ctx context.Context) error { return s.Report(ctx, "tokens", 100) }))
	span.End()
	counters, err := s.Counters(t.Context(), tokens(0))
	require.NoError(t, err)

	events := map[string][]attribute.KeyValue{}
	for _, event := range recorder.Ended()[0].Events() {
		events[event.Name] = append(events[event.Name], event.Attributes...)
	}
	assert.Contains(t, events["rediscaps.reserve"], attribute.Bool("rediscaps.concurrent", true))
	assert.Subset(t, events["rediscaps.settle"], []attribute.KeyValue{
		attribute.Int64("rediscaps.amount", 100), attribute.Int64("rediscaps.used", 100),
		attribute.String("rediscaps.period_end", counters[0].PeriodEnd.Format(time.RFC3339)),
	})
}

func TestDuplicatesAndRefundsAreCountedWithNoIDInALabel(t *testing.T) {
	s := newShop(t, capsotel.Config{TenantAttribute: true}, monthly)
	recorder := tracetest.NewSpanRecorder()
	ctx, span := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("test").Start(t.Context(), "bill")
	call, event, job := tokens(30).ID("id-call"), tokens(200).ID("id-event"), tokens(4).ID("id-job")
	require.NoError(t, s.Spend(ctx, call))
	require.ErrorIs(t, s.Spend(ctx, call), rediscaps.ErrDuplicate)
	for range 2 {
		require.NoError(t, s.Record(ctx, event))
		require.NoError(t, s.Refund(ctx, call))
	}
	_, err := s.Reserve(ctx, job)
	require.NoError(t, err)
	held, err := s.Resume(ctx, job)
	require.NoError(t, err)
	require.NoError(t, held.Commit(ctx))
	_, err = s.Resume(ctx, job)
	require.ErrorIs(t, err, rediscaps.ErrDuplicate)
	span.End()

	assert.Equal(t, sums{"reserve": 1, "record": 1, "resume": 1}, s.scrape("rediscaps_duplicates_total", op))
	assert.Equal(t, sums{"monthly": 30}, s.scrape("rediscaps_refunded_total", name))
	assert.Equal(t, sums{"monthly": 234}, s.scrape(spent, name))
	assert.Equal(t, sums{"reserve granted": 2, "reserve duplicate": 1}, s.scrape(decisions, op, outcome))
	assert.Empty(t, s.scrape("rediscaps_failures_total"))
	families, err := s.registry.Gather()
	require.NoError(t, err)
	assert.NotRegexp(t, "id-(call|event|job)", fmt.Sprint(families))
	var attrs []attribute.KeyValue
	for _, e := range recorder.Ended()[0].Events() {
		attrs = append(attrs, e.Attributes...)
	}
	assert.Contains(t, attrs, attribute.String("rediscaps.id", "id-call"))
}
