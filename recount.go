package rediscaps

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// firstBackoff is the pause after a callback's second failure in a row. It
// doubles with each further one, up to RecheckAfter.
const firstBackoff = 100 * time.Millisecond

// recounts are a process's running recounts, and its recently failed ones.
type recounts struct {
	mu     sync.Mutex
	latest map[recountKey]*recount
}

type recountKey struct {
	redisKey  string
	base      int64 // the Limit.Max that MaxFunc is given
	mustCount bool
}

// recount is one attempt to bring a counter up to date, shared by all callers
// in the process who want it. Its errors are set when done is closed.
type recount struct {
	retried time.Time // when it started, if the one before it failed

	done     chan struct{}
	redisErr error
	failure  error // from a callback, here or in other processes

	// These are guarded by recounts.mu.
	running  bool
	failures int // in a row
	retry    backoff
}

// backoff ends at a moment on either clock, so that it also follows a test's.
type backoff struct {
	wall    time.Time
	counter time.Duration
	serial  int64
}

func (b backoff) holds(s *snapshot) bool {
	return s.serial > b.serial && s.now < b.counter && time.Now().Before(b.wall)
}

// startRecount returns the recount for q to wait for: the running one, the
// failed one while its backoff holds, or else a new one.
func (l *limiter) startRecount(ctx context.Context, q *inquiry, how query) *recount {
	key := recountKey{redisKey: q.redisKey, base: q.rule.Max, mustCount: how.mustCount && q.seen.max == Unlimited}
	all := &l.recounts
	all.mu.Lock()
	defer all.mu.Unlock()
	q.joined = false
	flight := &recount{done: make(chan struct{}), running: true}
	if last := all.latest[key]; last != nil {
		q.joined = last.running
		if last.running || !how.strict && last.retry.holds(&q.seen) {
			return last
		}
		flight.failures, flight.retried = last.failures, time.Now()
	}
	if all.latest == nil {
		all.latest = make(map[recountKey]*recount)
	}
	all.latest[key] = flight

	go func(ctx context.Context, t *target, seen snapshot) {
		defer close(flight.done)
		start := l.observer.start()
		event, ran := l.runRecount(ctx, flight, t, seen, key.mustCount)
		l.land(key, flight, seen)
		if ran {
			l.observer.emit(ctx, start, event)
		}
	}(context.WithoutCancel(ctx), q.target, q.seen)
	return flight
}

// land forgets a recount, at once unless a callback failed.
func (l *limiter) land(key recountKey, flight *recount, seen snapshot) {
	all := &l.recounts
	forget := func() {
		if all.latest[key] == flight {
			if delete(all.latest, key); len(all.latest) == 0 {
				all.latest = nil // A map never shrinks.
			}
		}
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	flight.running = false
	if flight.failure == nil || isVerdict(flight.failure) {
		forget()
		return
	}
	var pause time.Duration
	if flight.failures++; flight.failures > 1 {
		pause = min(firstBackoff<<min(flight.failures-2, 20), l.cfg.RecheckAfter)
	}
	flight.retry = backoff{wall: time.Now().Add(pause), counter: flight.retry.counter + pause, serial: seen.serial}
	time.AfterFunc(pause+l.cfg.RecheckAfter, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		forget()
	})
}

// runRecount sets flight's errors, and reports whether this process ran the
// callbacks. It need not, if another process does meanwhile.
func (l *limiter) runRecount(ctx context.Context, flight *recount, t *target, seen snapshot, mustCount bool) (Event, bool) {
	serial, err := l.takeToken(ctx, t, seen.basis, mustCount)
	if errors.Is(err, errTokenBusy) {
		flight.failure = fmt.Errorf("%w: %v: %w", ErrUnavailable, t.key, err)
		return Event{}, false
	}
	if err != nil || serial == 0 {
		flight.redisErr = err
		return Event{}, false
	}

	stopProlonging := l.prolongIfSlow(ctx, t, serial)
	found, failure := l.callbacks.ask(ctx, t, mustCount, func(limit int64) {
		if seen.basis != 0 && limit != seen.max {
			l.storeMax(ctx, t, serial, limit)
		}
	})
	stopProlonging()
	args := []any{appendRule(nil, t.rule), serial}
	if failure == nil {
		if args = append(args, maxToScript(found.max)); found.count != noCount {
			args = append(args, found.count)
		}
	} else if isVerdict(failure) {
		args = append(args, "drop")
	}
	reply, err := (&scriptCall{script: finishScript, keys: []string{t.redisKey}, args: args}).numbers(ctx, l.link, 3)
	if err != nil {
		l.backlog.owe(t.redisKey, debt{stale: true}) // So that nobody waits out the token.
	}

	event := t.event(OpRecount)
	event.Amount = 0
	if failure != nil {
		flight.failure, event.Err = failure, failure
		if err == nil {
			flight.retry.counter = milliseconds(reply[2])
		}
		return event, true
	}
	event.Counter.Max, event.Counter.Used = found.max, max(0, found.count)
	if flight.redisErr = err; err != nil || reply[0] == 0 {
		event.Outcome, event.Err = OutcomeDiscarded, err
	} else {
		event.Drift = reply[1]
	}
	return event, true
}

// storeMax puts a changed limit beside the old count, so that it holds even if
// Counter then fails or hangs.
func (l *limiter) storeMax(ctx context.Context, t *target, serial, limit int64) {
	call := &scriptCall{script: setMaxScript, keys: []string{t.redisKey}, args: []any{appendRule(nil, t.rule), serial, maxToScript(limit)}}
	if _, err := call.numbers(ctx, l.link, 0); err != nil {
		l.backlog.owe(t.redisKey, debt{stale: true})
	}
}
