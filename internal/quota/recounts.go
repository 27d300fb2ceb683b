package quota

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// firstBackoff is the pause after a callback's second failure in a row. It
// doubles with each further one, up to RecheckAfter.
const firstBackoff = 100 * time.Millisecond

// recounts shares each recount among all the callers in the process who want
// it, and pauses after those that fail.
type recounts struct {
	running flight.Group[recountKey, recountResult]

	// blind says that the store cannot tell when it has lost writes, and noticed
	// that the observer has been told so.
	blind, noticed atomic.Bool

	mu     sync.Mutex
	failed map[recountKey]*failures
}

type recountKey struct {
	key       string
	base      store.Base
	mustCount bool
}

type recountResult struct {
	storeErr error
	failure  error         // of a callback, here or in other processes
	failedAt time.Duration // on the counter's clock
}

// failures are a counter's recent failed recounts. They are immutable.
type failures struct {
	inARow  int
	last    error
	retried time.Time // when the recount that is running began, if one is

	// The pause ends on either clock, so that it also follows a test's.
	until        time.Time
	untilCounter time.Duration
	serial       int64
}

func (f *failures) pausing(s *store.State) bool {
	return s.Serial > f.serial && s.Now < f.untilCounter && time.Now().Before(f.until)
}

// awaited is a recount for a call to wait for. It has no run during a pause.
type awaited struct {
	run    *flight.Run[recountResult]
	joined bool      // it was already running
	before *failures // or nil
}

// recountAsNeeded runs the recounts that the last look calls for, all at once,
// and reports whether the call should look again.
func (e *Engine) recountAsNeeded(ctx context.Context, attempts []attempt, q Query) (again bool, err error) {
	recounts := make([]awaited, len(attempts))
	for i := range attempts {
		a := &attempts[i]
		why := q.need(a)
		switch {
		case a.waived || why == noNeed || why == needAged && a.failure != nil:
		case !binding(a.Rule) && !q.strict && (a.failure != nil || a.recounts == maxShadowRecounts):
			a.waived, again = true, true
		case a.failure != nil:
			return false, a.failure
		default:
			if a.fresh() {
				a.retried, a.baseline = true, a.State.Serial
			}
			a.recounts++
			a.optional = why == needAged
			recounts[i], again = e.startRecount(ctx, a.Counter, a.State, q), true
		}
	}
	for i, recount := range recounts {
		if recount == (awaited{}) {
			continue
		}
		err = cmp.Or(err, e.awaitRecount(ctx, &attempts[i], recount, q))
		// A strict call waits for all, so that its caller's next call joins none that has failed.
		if err != nil && !q.strict {
			break
		}
	}
	return again && err == nil, err
}

// recountAhead starts a recount for which nobody waits, if the last is getting old.
func (e *Engine) recountAhead(ctx context.Context, p *store.Part) {
	if s := p.State; s != nil && !p.Rule.Static && s.LastRecount != 0 && s.Age >= p.Rule.RefreshAhead() {
		e.startRecount(ctx, p.Counter, s, Query{})
	}
}

func (e *Engine) awaitRecount(ctx context.Context, a *attempt, recount awaited, q Query) error {
	if recount.run == nil {
		a.failure = recount.before.last
		return nil
	}
	skippable := !binding(a.Rule) && !q.strict
	limited, cancel := ctx, func() {}
	if skippable {
		limited, cancel = e.patienceFor(ctx, a.Rule)
	} else if a.optional && recount.before != nil {
		// A database that has hung before must not hold up a request that has an old count to go by.
		limited, cancel = flight.Briefly(ctx, e.Timeout-time.Since(recount.before.retried))
	}
	defer cancel()

	q.waiter.noteDelay(a.Counter)
	result, err := recount.run.Wait(limited)
	switch {
	case err != nil && ctx.Err() != nil:
		return err
	case err != nil:
		a.failure = fmt.Errorf("%w: %v: the recount is slow", ErrUnavailable, a.Counter)
	case result.storeErr != nil || result.failure == nil:
		return result.storeErr
	case q.strict && recount.joined && a.recounts == 1: // It began before the call, which gets one of its own.
	case !skippable && (q.strict || e.IsAnswer(result.failure)):
		return result.failure
	default:
		a.failure = result.failure
	}
	return nil
}

// startRecount joins the counter's running recount, or starts one unless a pause holds.
func (e *Engine) startRecount(ctx context.Context, c store.Counter, seen *store.State, q Query) awaited {
	q.mustCount = q.mustCount && c.Rule.Kind.Counted && seen.Max == store.Unlimited
	r, key := &e.recounts, recountKey{key: c.Key(), base: c.Rule.Base(), mustCount: q.mustCount}
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.failed[key]
	if run := r.running.Current(key); run != nil || before != nil && !q.strict && before.pausing(seen) {
		return awaited{run: run, joined: true, before: before}
	}
	if before != nil {
		before = &failures{inARow: before.inARow, retried: time.Now()}
		r.failed[key] = before
	}
	ctx = detach(ctx)
	return awaited{before: before, run: r.running.Join(key, func() recountResult {
		result, event := e.recount(ctx, c, seen, q)
		r.noteResult(key, result, seen.Serial, &e.Config)
		e.noticeBlindness(ctx)
		e.emitNotices(ctx)
		if event.Op != "" {
			e.Emit(ctx, event)
		}
		return result
	})}
}

func (r *recounts) noteResult(key recountKey, result recountResult, serial int64, cfg *Config) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.running.Forget(key) // The observer may call the limiter, and must not wait for itself.
	before := r.failed[key]
	if result.failure == nil || cfg.IsAnswer(result.failure) {
		r.forget(key, before)
		return
	}
	f := &failures{inARow: 1, last: result.failure, serial: serial}
	var pause time.Duration
	if before != nil {
		f.inARow += before.inARow
		pause = min(firstBackoff<<min(f.inARow-2, 20), cfg.RecheckAfter)
	}
	f.until, f.untilCounter = time.Now().Add(pause), result.failedAt+pause
	if r.failed == nil {
		r.failed = make(map[recountKey]*failures)
	}
	r.failed[key] = f
	time.AfterFunc(pause+cfg.RecheckAfter, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.forget(key, f)
	})
}

func (r *recounts) forget(key recountKey, f *failures) {
	if r.failed[key] == f {
		if delete(r.failed, key); len(r.failed) == 0 {
			r.failed = nil // A map never shrinks.
		}
	}
}
