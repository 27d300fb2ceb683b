package capsotel

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/rediscaps/rediscaps"
)

// durationBounds run from a round trip on loopback to the default
// CallbackTimeout. The SDK's own bounds are made for milliseconds.
var durationBounds = []float64{.00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10}

type instruments struct {
	decisions, failures, fallbacks, overruns, recounts, drift, lookups metric.Int64Counter

	duplicates, spent, refunded, prefetched metric.Int64Counter

	duration metric.Float64Histogram
}

func newInstruments(meter metric.Meter) (*instruments, error) {
	duration, err := meter.Float64Histogram("rediscaps.operation.duration",
		metric.WithUnit("s"),
		metric.WithDescription("How long operations took. A grant is timed once for each limit charged."),
		metric.WithExplicitBucketBoundaries(durationBounds...))
	counter := func(name, unit, description string) metric.Int64Counter {
		made, failure := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		err = errors.Join(err, failure)
		return made
	}
	all := &instruments{
		duration:  duration,
		decisions: counter("rediscaps.decisions", "{decision}", "Limiters' answers. A grant counts once for each limit charged."),
		failures:  counter("rediscaps.failures", "{operation}", "Operations that failed."),
		fallbacks: counter("rediscaps.fallbacks", "{operation}", "Operations that went on without Redis."),
		overruns:  counter("rediscaps.overruns", "{overrun}", "Commits that may have passed a limit."),
		recounts:  counter("rediscaps.recounts", "{recount}", "Runs of Counter and MaxFunc, to store their results."),
		drift:     counter("rediscaps.recount.drift", "{amount}", "How far recounts were from what Redis expected."),
		lookups:   counter("rediscaps.cache.lookups", "{entry}", "Cache entries that were looked up."),

		spent:      counter("rediscaps.budget.spent", "{amount}", "What budgets were really charged, in each limit's own unit."),
		duplicates: counter("rediscaps.duplicates", "{request}", "Requests whose ID was running or had been charged."),
		refunded:   counter("rediscaps.refunded", "{amount}", "The charges that Refund took back, in each limit's own unit."),
		prefetched: counter("rediscaps.prefetch.reserved", "{amount}", "What Prefetch reserved in blocks, drawn or not."),
	}
	return all, err
}

func (m *instruments) record(ctx context.Context, e rediscaps.Event, attrs []attribute.KeyValue) {
	with := metric.WithAttributeSet(attribute.NewSet(attrs...))
	switch e.Outcome {
	case rediscaps.OutcomeFallback:
		// It may come on top of the operation's own event, which must count once.
		m.fallbacks.Add(ctx, 1, with)
		return
	case rediscaps.OutcomeFailed:
		m.failures.Add(ctx, 1, with)
	case rediscaps.OutcomeOverrun:
		m.overruns.Add(ctx, 1, with)
	case rediscaps.OutcomeDuplicate:
		m.duplicates.Add(ctx, 1, with)
	}

	m.duration.Record(ctx, e.Duration.Seconds(), with)
	switch e.Op {
	case rediscaps.OpReserve, rediscaps.OpCheck:
		m.decisions.Add(ctx, 1, with)
	case rediscaps.OpResume:
		if e.Outcome == rediscaps.OutcomeRefused { // Its grant was counted when it was reserved.
			m.decisions.Add(ctx, 1, with)
		}
	case rediscaps.OpRefund:
		if e.Outcome == rediscaps.OutcomeOK {
			m.refunded.Add(ctx, e.Amount, with)
		}
	case rediscaps.OpGet:
		m.lookups.Add(ctx, e.Amount, with)
	case rediscaps.OpRecount:
		m.recounts.Add(ctx, 1, with)
	case rediscaps.OpSettle:
		if e.Outcome == rediscaps.OutcomeOK { // A failure may be a window's, and was not charged.
			m.spent.Add(ctx, e.Amount, with)
		}
	case rediscaps.OpPrefetch:
		m.prefetched.Add(ctx, e.Amount, with)
	}

	// Two series that only grow, so that drift in opposite directions never cancels out.
	if e.Drift > 0 {
		m.drift.Add(ctx, e.Drift, with, metric.WithAttributes(directionKey.String("more")))
	} else if e.Drift < 0 {
		m.drift.Add(ctx, -e.Drift, with, metric.WithAttributes(directionKey.String("fewer")))
	}
}
