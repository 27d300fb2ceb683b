package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// quickRecount is how long a recount's lock covers the callbacks at first, so
// that a process that dies or loses Redis holds the others up only briefly.
// Halfway through, it is prolonged once. Steady renewals would turn a hung
// database into a flood of calls to Redis.
const quickRecount = time.Second

func (e *Engine) firstLockLife() time.Duration {
	return min(quickRecount, e.CallbackTimeout) + e.Timeout
}

func (e *Engine) longestLockLife() time.Duration { return e.CallbackTimeout + e.Timeout }

// recount takes the counter's lock, runs the callbacks and stores their results. It returns
// an event only if this process ran them. It need not, if another process does meanwhile.
func (e *Engine) recount(ctx context.Context, c store.Counter, seen *store.State, q Query) (recountResult, Event) {
	event := Event{Op: OpRecount, Start: e.Now(), Counter: c}
	if err := e.takeOverFormer(ctx, c); err != nil {
		return recountResult{storeErr: err}, Event{}
	}
	lock, err := e.takeLock(ctx, c, store.LockAttempt{
		Seen: seen.LastRecount, MustCount: q.mustCount, Hurried: q.hurried, Abandon: func() { e.outbox.markStale(c) },
	})
	if errors.Is(err, errLockBusy) {
		return recountResult{failure: fmt.Errorf("%w: %v: %w", ErrUnavailable, c, err)}, Event{}
	}
	if err != nil || lock.Status != store.Started {
		return recountResult{storeErr: err}, Event{}
	}
	if lock.Blind {
		e.recounts.blind.Store(true)
	}

	stopProlonging := e.prolongIfSlow(ctx, c, lock.Serial)
	found, failure := e.runCallbacks(ctx, question{
		Counter: c, mustCount: q.mustCount, now: lock.Now, underWay: lock.Period, credits: lock.Credits, locked: true,
		beforeCount: func(limit int64) {
			if seen.LastRecount == 0 || limit == seen.Max {
				return
			}
			if _, err := e.Store.Finish(ctx, c, lock.Serial, store.Findings{Outcome: store.MaxKnown, Max: limit}); err != nil {
				e.outbox.markStale(c)
			}
		},
	})
	stopProlonging()
	found.From = lock.Period.Start
	stored, err := e.Store.Finish(ctx, c, lock.Serial, found)
	if err != nil {
		e.outbox.markStale(c) // So that nobody waits out the lock.
	}
	if failure != nil {
		event.Err = failure
		return recountResult{failure: failure, failedAt: stored.State.Now}, event
	}

	event.Usage, event.Period = store.Usage{Max: found.Max, Used: max(0, found.Count)}, found.Period
	switch event.Drift = stored.Drift; {
	case err != nil || !stored.OK:
		event.Outcome, event.Err = outcomeDiscarded, err
	case c.Rule.Kind.Periodic:
		if terms := found.Credits; terms != nil && terms.Ledger != "" {
			event.Credit = terms.Credit
		}
		event.Usage = stored.State.Likely(c.Rule.Kind)
		event.Usage.Max, event.Rise = found.Max, Rise{Known: true, From: stored.State.Peak, To: event.Usage.Used}
	}
	return recountResult{storeErr: err}, event
}

var errLockBusy = errors.New("other processes' recounts keep failing")

// takeLock waits for the counter's recount lock. The result is Started, or
// NotNeeded if a recount has finished elsewhere since the one that the caller saw.
func (e *Engine) takeLock(ctx context.Context, c store.Counter, attempt store.LockAttempt) (store.Lock, error) {
	longest := e.longestLockLife()
	giveUp := time.Now().Add(2 * longest)
	attempt.Owner, attempt.Lifetime = rand.Uint64(), e.firstLockLife() //nolint:gosec // it must be unique, not secret
	var (
		poll       flight.Poller
		holder     store.Lock
		holderEnds time.Time
	)
	for {
		lock, err := e.Store.Lock(ctx, c, attempt)
		if err != nil || lock.Status != store.Busy {
			return lock, err
		}
		// The counter's clock can stand still, as it does in miniredis, so a
		// holder's time is also up when it is on ours.
		if prolonged := lock.Left > holder.Left; prolonged || lock.Serial != holder.Serial {
			holderEnds = time.Now().Add(min(lock.Left, longest))
		} else if time.Now().After(holderEnds) {
			attempt.Overrule = holder.Serial
		}
		if holder, err = lock, poll.Wait(ctx); err == nil && time.Now().After(giveUp) {
			err = errLockBusy
		}
		if err != nil {
			return lock, err
		}
	}
}

// prolongIfSlow gives the lock its longest life, unless stop comes soon.
func (e *Engine) prolongIfSlow(ctx context.Context, c store.Counter, serial int64) (stop func()) {
	var stopped atomic.Bool
	timer := time.AfterFunc(quickRecount/2, func() {
		for !stopped.Load() {
			if _, err := e.Store.Finish(ctx, c, serial, store.Findings{Outcome: store.Slow, Lifetime: e.longestLockLife()}); err == nil {
				return
			}
			time.Sleep(quickRecount / 5)
		}
	})
	return func() {
		stopped.Store(true)
		timer.Stop()
	}
}

// takeOverFormer raises a budget to the usage that is stored under its former key,
// and reserves what is reserved there.
func (e *Engine) takeOverFormer(ctx context.Context, c store.Counter) error {
	if c.Rule.AsFormer == nil {
		return nil
	}
	former := store.Step{Parts: []store.Part{{Counter: c.Under(c.Rule.AsFormer)}}}
	err := e.Store.Read(ctx, former)
	if s := former.Parts[0].State; err == nil && s.Reserved() > s.Freed {
		err = cmp.Or(e.apply(ctx, former.Parts[0].Counter, store.Sweep), e.Store.Read(ctx, former))
	}
	s := former.Parts[0].State
	if err != nil || s.Period.End == 0 {
		return err
	}
	// The usage is dated by its key's last recount, so that a Reset since then stands.
	return e.send(ctx, store.Step{Parts: []store.Part{{
		Counter: c, Action: store.Restore, Used: s.Settled, Extra: &store.Extra{Ended: time.UnixMicro(s.Serial).UnixMilli(), Period: s.Period},
		Amount: max(0, s.Reserved()-s.Freed), Ticket: store.Ticket{ID: 1, Seat: 'a', Leased: true, At: max(0, s.Due-s.Now)},
	}}})
}

var errBlind = errors.New("rediscaps: scripts cannot read INFO on this server, so a restart or failover that " +
	"loses writes goes unnoticed, and a tenant can pass a cap until RefreshEvery")

func (e *Engine) noticeBlindness(ctx context.Context) {
	if e.recounts.blind.Load() && !e.recounts.noticed.Swap(true) {
		e.Emit(ctx, Event{Op: OpNotice, Start: e.Now(), Err: errBlind})
	}
}
