package quota

import (
	"cmp"
	"context"
	"errors"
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

// recounter shares each recount among all the callers in the process who want
// it, and pauses after those that fail.
type recounter struct {
	cfg       *Config
	callbacks *callbacks
	outbox    *outbox

	running flight.Group[recountKey, recountResult]

	// blind says that the store cannot tell when it has lost writes, and noticed
	// that the observer has been told so.
	blind, noticed atomic.Bool

	mu     sync.Mutex
	failed map[recountKey]*failures
}

type recountKey struct {
	key       string
	base      int64 // the Limit.Max that MaxFunc is given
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
func (r *recounter) recountAsNeeded(ctx context.Context, attempts []attempt, q Query) (again bool, err error) {
	recounts := make([]awaited, len(attempts))
	for i := range attempts {
		a := &attempts[i]
		why := q.need(a)
		switch {
		case a.waived || why == noNeed || why == needAged && a.failure != nil:
		case a.Rule.Shadow && !q.strict && (a.failure != nil || a.recounts == maxShadowRecounts):
			a.waived, again = true, true
		case a.failure != nil:
			return false, a.failure
		default:
			if a.fresh() {
				a.retried, a.baseline = true, a.state.Serial
			}
			a.recounts++
			a.optional = why == needAged
			recounts[i], again = r.start(ctx, a.Target, a.state, q), true
		}
	}
	for i, recount := range recounts {
		if recount == (awaited{}) {
			continue
		}
		if err := r.await(ctx, &attempts[i], recount, q); err != nil {
			return false, err
		}
	}
	return again, nil
}

// recountAhead starts a recount for which nobody waits, if the last is getting old.
func (r *recounter) recountAhead(ctx context.Context, t *Target, s *store.State) {
	if !t.Rule.Static && s.LastRecount != 0 && s.Age >= t.Rule.RefreshAhead() {
		r.start(ctx, t, s, Query{})
	}
}

func (r *recounter) await(ctx context.Context, a *attempt, recount awaited, q Query) error {
	if recount.run == nil {
		a.failure = recount.before.last
		return nil
	}
	skippable := a.Rule.Shadow && !q.strict
	limited, cancel := ctx, func() {}
	if skippable {
		// A slow database must not hold up a request for the sake of a shadow.
		limited, cancel = flight.Briefly(ctx, r.cfg.Timeout)
	} else if a.optional && recount.before != nil {
		// Nor must one that has hung before, when there is an old count to go by.
		limited, cancel = flight.Briefly(ctx, r.cfg.Timeout-time.Since(recount.before.retried))
	}
	defer cancel()

	a.noteDelay()
	result, err := recount.run.Wait(limited)
	switch {
	case err != nil && ctx.Err() != nil:
		return err
	case err != nil:
		a.failure = fmt.Errorf("%w: %v: the recount is slow", ErrUnavailable, a.Target)
	case result.storeErr != nil || result.failure == nil:
		return result.storeErr
	case q.strict && recount.joined && a.recounts == 1: // It began before the call, which gets one of its own.
	case !skippable && (q.strict || r.cfg.IsAnswer(result.failure)):
		return result.failure
	default:
		a.failure = result.failure
	}
	return nil
}

// start joins the counter's running recount, or starts one unless a pause holds.
func (r *recounter) start(ctx context.Context, t *Target, seen *store.State, q Query) awaited {
	q.mustCount = q.mustCount && t.Rule.Kind.Counted && seen.Max == store.Unlimited
	key := recountKey{key: t.Key, base: t.Rule.Max, mustCount: q.mustCount}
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
		result, event := r.recount(ctx, t, seen, q)
		r.noteResult(key, result, seen.Serial)
		r.noticeBlindness(ctx)
		if event.Op != "" {
			r.cfg.emit(ctx, event)
		}
		return result
	})}
}

func (r *recounter) noteResult(key recountKey, result recountResult, serial int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.running.Forget(key) // The observer may call the limiter, and must not wait for itself.
	before := r.failed[key]
	if result.failure == nil || r.cfg.IsAnswer(result.failure) {
		r.forget(key, before)
		return
	}
	f := &failures{inARow: 1, last: result.failure, serial: serial}
	var pause time.Duration
	if before != nil {
		f.inARow += before.inARow
		pause = min(firstBackoff<<min(f.inARow-2, 20), r.cfg.RecheckAfter)
	}
	f.until, f.untilCounter = time.Now().Add(pause), result.failedAt+pause
	if r.failed == nil {
		r.failed = make(map[recountKey]*failures)
	}
	r.failed[key] = f
	time.AfterFunc(pause+r.cfg.RecheckAfter, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.forget(key, f)
	})
}

func (r *recounter) forget(key recountKey, f *failures) {
	if r.failed[key] == f {
		if delete(r.failed, key); len(r.failed) == 0 {
			r.failed = nil // A map never shrinks.
		}
	}
}

// recount returns an event only if this process ran the callbacks. It need not,
// if another process does meanwhile.
func (r *recounter) recount(ctx context.Context, t *Target, seen *store.State, q Query) (recountResult, Event) {
	event := Event{Op: OpRecount, Start: r.cfg.Now(), Target: t}
	if err := r.takeOverFormer(ctx, t); err != nil {
		return recountResult{storeErr: err}, Event{}
	}
	lock, err := takeLock(ctx, r.cfg, t.counter(), store.LockAttempt{
		Seen: seen.LastRecount, MustCount: q.mustCount, Abandon: func() { r.outbox.markStale(t) },
	}, q.hurried)
	if errors.Is(err, errLockBusy) {
		return recountResult{failure: fmt.Errorf("%w: %v: %w", ErrUnavailable, t, err)}, Event{}
	}
	if err != nil || lock.Status != store.Started {
		return recountResult{storeErr: err}, Event{}
	}
	if lock.Blind {
		r.blind.Store(true)
	}

	stopProlonging := prolongIfSlow(ctx, r.cfg, t.counter(), lock.Serial)
	found, failure := r.callbacks.ask(ctx, question{
		Target: t, mustCount: q.mustCount, now: lock.Now, underWay: lock.Period,
		beforeCount: func(limit int64) {
			if seen.LastRecount != 0 && limit != seen.Max && r.cfg.Store.SetMax(ctx, t.counter(), lock.Serial, limit) != nil {
				r.outbox.markStale(t)
			}
		},
	})
	stopProlonging()
	found.From = lock.Period.Start
	stored, err := r.cfg.Store.FinishRecount(ctx, t.counter(), lock.Serial, found)
	if err != nil {
		r.outbox.markStale(t) // So that nobody waits out the lock.
	}
	if failure != nil {
		event.Err = failure
		return recountResult{failure: failure, failedAt: stored.State.Now}, event
	}

	event.Usage, event.Period = store.Usage{Max: found.Max, Used: max(0, found.Count)}, found.Period
	switch event.Drift = stored.Drift; {
	case err != nil || !stored.OK:
		event.Outcome, event.Err = outcomeDiscarded, err
	case t.Rule.Kind.Periodic:
		event.Usage = stored.State.Likely(t.Rule.Kind)
		event.Usage.Max, event.Rise = found.Max, Rise{Known: true, From: stored.State.Peak, To: event.Usage.Used}
	}
	return recountResult{storeErr: err}, event
}

// takeOverFormer raises a budget to the usage that is stored under its former key,
// and reserves what is reserved there.
func (r *recounter) takeOverFormer(ctx context.Context, t *Target) error {
	former, ok := t.former()
	if !ok {
		return nil
	}
	claims := []store.Claim{former.claim()}
	err := r.cfg.Store.Read(ctx, claims)
	if err == nil && claims[0].State.Reserved() > claims[0].State.Freed {
		err = cmp.Or(r.cfg.Store.Sweep(ctx, former.counter(), true), r.cfg.Store.Read(ctx, claims))
	}
	s := claims[0].State
	if err != nil || s.Period.End == 0 {
		return err
	}
	// The usage is dated by its key's last recount, so that a Reset since then stands.
	_, err = r.cfg.Store.Settle(ctx, []store.Ending{{
		Counter: t.counter(), Action: store.Restore, Used: s.Settled, Ended: time.UnixMicro(s.Serial).UnixMilli(), Period: s.Period,
		Amount: max(0, s.Reserved()-s.Freed), Ticket: store.Ticket{ID: 1, Seat: 'a', Leased: true, At: max(0, s.Due-s.Now)},
	}})
	return err
}

var errBlind = errors.New("rediscaps: scripts cannot read INFO on this server, so a restart or failover that " +
	"loses writes goes unnoticed, and a tenant can pass a cap until RefreshEvery")

func (r *recounter) noticeBlindness(ctx context.Context) {
	if r.blind.Load() && !r.noticed.Swap(true) {
		r.cfg.emit(ctx, Event{Op: OpNotice, Start: r.cfg.Now(), Err: errBlind})
	}
}
