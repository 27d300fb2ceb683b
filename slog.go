package rediscaps

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// SlogObserver returns an observer that logs the rare events:
//
//	Error  overruns, usage or deletes that did not reach Redis, values too large to
//	       Set, and failures other than bad requests, ErrNotFound and cancelled callers
//	Warn   fallbacks while Redis is down, recounts that found drift, loaded values
//	       that cannot be cached, and notices
//	Info   shadow refusals, refunds, and real usage that takes a budget past its limit
//	Debug  duplicates, discarded recounts and cache fills, and blocks taken for Prefetch
//
// During an outage that is a line for each request, so give it a handler that
// samples if that is too many. A nil logger means [slog.Default].
func SlogObserver(logger *slog.Logger) func(context.Context, Event) {
	if logger == nil {
		logger = slog.Default()
	}
	return func(ctx context.Context, e Event) {
		if level, message := describe(e); message != "" && logger.Enabled(ctx, level) {
			logger.LogAttrs(ctx, level, "rediscaps: "+message, logAttrs(e)...)
		}
	}
}

// Observers returns an observer that calls each of the given ones in turn,
// skipping any that are nil. A panic in one does not skip the others.
func Observers(observers ...func(context.Context, Event)) func(context.Context, Event) {
	observers = slices.DeleteFunc(slices.Clone(observers), func(o func(context.Context, Event)) bool { return o == nil })
	return func(ctx context.Context, e Event) {
		for _, observe := range observers {
			callObserver(ctx, observe, &e)
		}
	}
}

// defaultLog logs the warnings and errors of a store that has no Observer. Each kind
// has its own line a minute, so that a flood of one hides no other.
type defaultLog struct {
	mu     sync.Mutex
	recent map[logKind]*unlogged // the kinds that had a line in the last minute
}

type logKind struct {
	level   slog.Level
	message string
	notice  string // its text: a store has only a few
	misuse  bool   // an ErrConfig, which an outage must not hide
}

// unlogged are the events of one kind since its last line.
type unlogged struct {
	count int
	last  Event
}

func (l *defaultLog) add(ctx context.Context, e *Event) {
	var kind logKind
	if kind.level, kind.message = describe(*e); kind.level < slog.LevelWarn {
		return
	}
	if kind.misuse = errors.Is(e.Err, ErrConfig); e.Op == OpNotice {
		kind.notice = e.Err.Error()
	}
	l.mu.Lock()
	if since := l.recent[kind]; since != nil {
		since.count, since.last = since.count+1, *e
		l.mu.Unlock()
		return
	}
	if l.recent == nil {
		l.recent = make(map[logKind]*unlogged)
	}
	l.recent[kind] = new(unlogged)
	l.mu.Unlock()
	l.write(ctx, kind, unlogged{count: 1, last: *e})
}

// write logs one line, and a minute later the next, unless nothing has happened by then.
func (l *defaultLog) write(ctx context.Context, kind logKind, events unlogged) {
	callObserver(ctx, func(ctx context.Context, e Event) {
		slog.LogAttrs(ctx, kind.level, "rediscaps: "+kind.message, append(logAttrs(e), slog.Int("count", events.count))...)
	}, &events.last)
	time.AfterFunc(time.Minute, func() {
		l.mu.Lock()
		since := *l.recent[kind]
		if *l.recent[kind] = (unlogged{}); since.count == 0 {
			delete(l.recent, kind)
		}
		l.mu.Unlock()
		if since.count > 0 {
			l.write(context.Background(), kind, since)
		}
	})
}

// describe returns no message for an event that is routine.
func describe(e Event) (slog.Level, string) {
	switch {
	case e.Op == OpNotice && e.Counter.Key.Limit != "":
		return slog.LevelWarn, "check a tenant's plan or credits"
	case e.Op == OpNotice:
		return slog.LevelWarn, "a protection is off"
	case e.Outcome == OutcomeOverrun:
		return slog.LevelError, "a tenant may be over its limit"
	case e.Op == OpSettle && e.Outcome == OutcomeFailed:
		return slog.LevelError, "usage may not have been charged"
	case e.Op == OpDelete && e.Outcome == OutcomeDiscarded:
		return slog.LevelError, "deleted entries may still be served"
	case e.Outcome == OutcomeFailed && needsAttention(e):
		return slog.LevelError, string(e.Op) + " failed"
	case e.Outcome == OutcomeFallback:
		return slog.LevelWarn, "going on without Redis"
	case e.Op == OpFill && e.Err != nil && !errors.Is(e.Err, context.Canceled):
		return slog.LevelWarn, "a loaded value was not cached"
	case e.Drift != 0:
		return slog.LevelWarn, "a recount found drift"
	case e.Outcome == OutcomeShadowRefused:
		return slog.LevelInfo, "a shadow limit would have refused"
	case e.Op == OpSettle && e.rise.From <= e.Counter.Max && e.Counter.Max < e.rise.To:
		return slog.LevelInfo, "a budget was overspent"
	case e.Op == OpRefund && e.Outcome == OutcomeOK:
		return slog.LevelInfo, "a charge was refunded"
	case e.Outcome == OutcomeDuplicate:
		return slog.LevelDebug, "a request was a duplicate"
	case e.Outcome == OutcomeDiscarded:
		return slog.LevelDebug, string(e.Op) + " discarded"
	case e.Op == OpPrefetch:
		return slog.LevelDebug, "a block was taken"
	}
	return 0, ""
}

// needsAttention reports whether a failure is the service's and not its client's.
func needsAttention(e Event) bool {
	if e.Op == OpSet && errors.Is(e.Err, ErrTooLarge) {
		return true // Nothing is cached, so every read goes to the database.
	}
	return StatusCode(e.Err) >= 500 && !errors.Is(e.Err, context.Canceled)
}

func logAttrs(e Event) []slog.Attr {
	key := e.Counter.Key
	attrs := []slog.Attr{
		slog.String("store", string(e.Store)),
		slog.String("op", string(e.Op)),
		slog.String("namespace", string(key.Namespace)),
		slog.String("name", key.Limit),
		slog.String("tenant", clip(key.Tenant)),
	}
	if e.ID != "" {
		attrs = append(attrs, slog.String("id", e.ID))
	}
	values := key.Values()
	var variables []slog.Attr
	for _, variable := range slices.Sorted(maps.Keys(values)) {
		variables = append(variables, slog.String(variable, values[variable]))
	}
	attrs = append(attrs, slog.GroupAttrs("variables", variables...))
	if e.Counter.Max != 0 || e.Counter.Used != 0 {
		attrs = append(attrs, slog.Int64("max", e.Counter.Max), slog.Int64("used", e.Counter.Used))
	}
	if e.Counter.Concurrent {
		attrs = append(attrs, slog.Int64("running", e.Counter.Reserved))
	}
	if !e.Counter.PeriodEnd.IsZero() {
		attrs = append(attrs, slog.Time("period_end", e.Counter.PeriodEnd))
	}
	if e.Amount != 0 {
		attrs = append(attrs, slog.Int64("amount", e.Amount))
	}
	if e.Drift != 0 {
		attrs = append(attrs, slog.Int64("drift", e.Drift))
	}
	if e.Err != nil {
		attrs = append(attrs, slog.String("error", e.Err.Error()))
	}
	return attrs
}
