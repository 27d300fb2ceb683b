package quota

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

var errLockBusy = errors.New("other processes' recounts keep failing")

// takeLock waits for the counter's recount lock. The result is Started, or
// NotNeeded if a recount has finished elsewhere since the one that the caller saw.
func takeLock(ctx context.Context, cfg *Config, c store.Counter, attempt store.LockAttempt, hurried bool) (store.Lock, error) {
	longest := cfg.longestLockLife()
	giveUp := time.Now().Add(2 * longest)
	attempt.Owner, attempt.Lifetime = rand.Uint64(), cfg.firstLockLife() //nolint:gosec // it must be unique, not secret
	var (
		poll       flight.Poller
		holder     store.Lock
		holderEnds time.Time
	)
	for {
		lock, err := cfg.Store.BeginRecount(ctx, c, attempt)
		switch {
		case err != nil || lock.Status == store.Started || lock.Status == store.NotNeeded:
			return lock, err
		case lock.Status == store.SweepFirst:
			attempt.Swept, err = true, cfg.Store.Sweep(ctx, c, !hurried)
		default:
			// The counter's clock can stand still, as it does in miniredis, so a
			// holder's time is also up when it is on ours.
			if prolonged := lock.Left > holder.Left; prolonged || lock.Serial != holder.Serial {
				holderEnds = time.Now().Add(min(lock.Left, longest))
			} else if time.Now().After(holderEnds) {
				attempt.Overrule = holder.Serial
			}
			holder, err = lock, poll.Wait(ctx)
		}
		if err == nil && time.Now().After(giveUp) {
			err = errLockBusy
		}
		if err != nil {
			return lock, err
		}
	}
}

// prolongIfSlow gives the lock its longest life, unless stop comes soon.
func prolongIfSlow(ctx context.Context, cfg *Config, c store.Counter, serial int64) (stop func()) {
	var stopped atomic.Bool
	timer := time.AfterFunc(quickRecount/2, func() {
		for !stopped.Load() && cfg.Store.ProlongRecount(ctx, c, serial, cfg.longestLockLife()) != nil {
			time.Sleep(quickRecount / 5)
		}
	})
	return func() {
		stopped.Store(true)
		timer.Stop()
	}
}
