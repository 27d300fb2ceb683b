package rediscaps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// List yields the counters of the limiter's limits that are live in Redis, for
// all tenants and in no order. It stops after yielding an error.
//
// It walks Redis with SCAN, on every primary of a cluster, so it takes constant
// memory, and time in proportion to all the keys there. As with SCAN, a counter
// can come twice if Redis shrinks its tables meanwhile.
//
// It calls no callback and writes nothing, so its numbers are Redis's best
// knowledge; [CountLimiter.Counters] is the exact one. A cap stays live for about
// ten times RefreshEvery after its last recount, a window or a budget until it
// ends, and a concurrent limit while work runs. Unlimited caps are not kept count
// of, and are left out.
func (l *CountLimiter) List(ctx context.Context) iter.Seq2[Counter, error] {
	return func(yield func(Counter, error) bool) { l.core.list(ctx, "", yield) }
}

// ListTenant is [CountLimiter.List] for one tenant, with all values of the
// limits' variables and without the Global counters.
func (l *CountLimiter) ListTenant(ctx context.Context, tenant string) iter.Seq2[Counter, error] {
	return func(yield func(Counter, error) bool) {
		if err := checkID("tenant", tenant); err != nil {
			yield(Counter{}, err)
			return
		}
		l.core.list(ctx, tenant, yield)
	}
}

// Reset starts one counter afresh, for support. A window's whole amount is
// available again. A budget starts again from SpentFunc, or without one from 0. A
// cap forgets its count and limit, and reads them again at its next use.
// Reservations are kept, so a Reset never lets a tenant pass a cap or a concurrent
// limit. A key that fits none of the limits is an [ErrInvalid].
func (l *CountLimiter) Reset(ctx context.Context, key Key) error {
	c, err := l.core.rules.Load().counterNamed(key)
	if err != nil {
		return err
	}
	return unavailable(ctx, l.core.engine.Change(ctx, quota.Reset, []store.Part{{Counter: c}}))
}

// RefreshTenant is [CountLimiter.Refresh] for every counter that the tenant has
// in Redis, whatever its variables, also the unlimited ones. It leaves the Global
// counters alone. Call it after a change of plan.
//
// It finds the counters with SCAN, so it takes time in proportion to all the keys
// on the tenant's server, and then runs the callbacks for each. It stops when ctx
// ends. An error says that the work is incomplete, and the call is safe to repeat.
// A callback's [ErrNotFound], as for a user who has left, is no error here, and
// neither is one with a status below 500. That counter asks again at its next use.
//
// With Prefetch, other processes follow the old plan for up to that long.
func (l *CountLimiter) RefreshTenant(ctx context.Context, tenant string) error {
	return l.core.refreshTenant(ctx, tenant)
}

// RefreshTenant reads all the tenant's limits again, as [CountLimiter.RefreshTenant] does.
func (l *SizeLimiter) RefreshTenant(ctx context.Context, tenant string) error {
	return l.core.refreshTenant(ctx, tenant)
}

// storedBatch is some counters, and the key at which each was found.
type storedBatch struct {
	parts []store.Part
	keys  []string
}

// scan yields the stored counters of one tenant, or with "" of all, in batches
// of at most the given size. It stops after an error.
func (l *limiter) scan(ctx context.Context, tenant string, size int) iter.Seq2[storedBatch, error] {
	rules := l.rules.Load()
	prefix, infix := keys.OfKind(string(rules.namespace), tenant, l.keyKind)
	return func(yield func(storedBatch, error) bool) {
		for page, err := range l.engine.Store.Scan(ctx, prefix, infix) {
			if errors.Is(err, store.ErrCannotScan) {
				err = configErrorf("%w", err)
			}
			if err != nil {
				yield(storedBatch{}, err)
				return
			}
			for some := range slices.Chunk(page, size) {
				if parts, keys := rules.partsAt(some); len(parts) > 0 && !yield(storedBatch{parts, keys}, nil) {
					return
				}
			}
		}
	}
}

func (l *limiter) list(ctx context.Context, tenant string, yield func(Counter, error) bool) {
	const readsAtOnce = 128
	for batch, err := range l.scan(ctx, tenant, readsAtOnce) {
		parts := batch.parts
		// Concurrent reads share round trips, though they are of different tenants.
		counters, errs := make([]Counter, len(parts)), make([]error, len(parts))
		var reads sync.WaitGroup
		for i := range parts {
			reads.Go(func() {
				p, live, err := l.engine.Live(ctx, parts[i].Counter, batch.keys[i])
				if errs[i] = err; live {
					counters[i] = counterOf(&p)
				}
			})
		}
		reads.Wait()
		if err := cmp.Or(err, cmp.Or(errs...)); err != nil {
			yield(Counter{}, unavailable(ctx, err))
			return
		}
		for _, counter := range counters {
			if counter.Key.Limit != "" && !yield(counter, nil) {
				return
			}
		}
	}
}

func (l *limiter) refreshTenant(ctx context.Context, tenant string) error {
	start := l.engine.Now()
	if err := checkID("tenant", tenant); err != nil {
		return l.finish(ctx, start, OpRefresh, tenant, nil, err)
	}
	// No more than the tenant's share of MaxCallbacks, so that none waits out CallbackTimeout.
	atOnce := min(l.cfg.MaxCallbacks/3+1, 32)
	var failure error
	for batch, err := range l.scan(ctx, tenant, atOnce) {
		parts := slices.DeleteFunc(batch.parts, func(p store.Part) bool { return !p.Rule.Refreshable() })
		if failure == nil && err == nil {
			failure = l.refreshBatch(ctx, parts)
		} else if err == nil {
			// Don't ask a failing database again for each batch, but let no old plan stand.
			err = l.engine.Change(ctx, quota.Expire, parts)
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			failure = cmp.Or(failure, err)
			break
		}
	}
	if failure != nil {
		failure = fmt.Errorf("RefreshTenant is incomplete, so call it again: %w", unavailable(ctx, failure))
	}
	return l.finish(ctx, start, OpRefresh, tenant, nil, failure)
}

// refreshBatch takes a callback's "no such user" for an answer. As an error it
// would come again at each repeat, for as long as that user's counter lives.
func (l *limiter) refreshBatch(ctx context.Context, parts []store.Part) error {
	err := l.engine.Change(ctx, quota.Refresh, parts)
	if isPermanent(err) && !errors.Is(err, ErrConfig) {
		return l.engine.Change(ctx, quota.Expire, parts) // The answer may hide another counter's failure.
	}
	return err
}
