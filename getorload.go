package rediscaps

import (
	"context"
	"fmt"
	"time"
)

// leasesToWaitFor is how many leases of other processes a caller sees end
// without a value before it stops waiting for its turn.
const leasesToWaitFor = 2

// GetOrLoad returns the cached value, or else the one that load returns, which
// it caches. An entry that does not decode is loaded again, and a value over
// MaxValueSize is returned but not cached. load's error is returned as it is, and
// an [ErrNotFound] is cached for NotFoundTTL. A cached one comes back as the bare
// ErrNotFound, without the text or status that load wrapped it in.
//
// Callers in all processes who miss together cause one load, and each gets its
// own copy of the value, by way of the Codec. So load gets the first caller's
// context values but not its cancellation, and CallbackTimeout as its deadline.
// A panic in it becomes an error for all who wait. A caller who has seen two
// loads of other processes end with nothing cached waits no longer: it loads,
// and stores nothing.
//
// A load that began before a Set, Delete or Clear never stores its value, and a
// caller who arrives afterwards never gets it. While Redis is down GetOrLoad
// loads, one load for each id and process at a time, and then knows only of this
// process's writes.
//
// load may call GetOrLoad with its context, on any store. A call that would wait
// for its own loader, directly or through others in this process, is an
// [ErrConfig] that names the cycle.
//
// A Redis that refuses the client or has too many calls waiting is an
// [ErrUnavailable], and so is a deadline of ctx that ends a wait.
func (s *HashStore[T]) GetOrLoad(ctx context.Context, tenant, id string, load func(context.Context) (T, error)) (value T, err error) {
	c, start := s.cache, s.cache.observer.start()
	if load == nil {
		return value, configErrorf("GetOrLoad's load function is nil")
	}
	keys, err := c.keys(tenant, id)
	if err != nil {
		return value, c.report(ctx, start, OpGet, tenant, 1, err)
	}
	entries, err := c.read(ctx, keys)
	if err != nil {
		return s.loadWithoutRedis(ctx, start, s.newLookup(tenant, id, keys, load), err)
	}
	value, found, err := s.answer(id, entries[0])
	if found {
		c.emit(ctx, start, OpGet, OutcomeHit, tenant, 1, nil)
		return value, err
	}
	c.emit(ctx, start, OpGet, OutcomeMiss, tenant, 1, err)
	return s.miss(ctx, start, s.newLookup(tenant, id, keys, load), entries[0])
}

func (s *HashStore[T]) newLookup(tenant, id string, keys []string, load func(context.Context) (T, error)) *lookup {
	return &lookup{tenant: tenant, id: id, keys: keys, load: func(ctx context.Context) (string, error) {
		value, err := load(ctx)
		if err != nil {
			return "", err
		}
		return s.encode(value)
	}}
}

// answer returns what an entry says, if it says anything. If it does not decode,
// found is false and err tells why.
func (s *HashStore[T]) answer(id string, e entry) (value T, found bool, err error) {
	switch e.kind() {
	case entryValue:
		value, err = s.decode(id, e.body())
		return value, err == nil, err
	case entryNotFound:
		return value, true, ErrNotFound
	default:
		return value, false, nil
	}
}

// miss loads, or waits for whoever does, starting from the entry last seen.
func (s *HashStore[T]) miss(ctx context.Context, start time.Time, look *lookup, seen entry) (value T, err error) {
	c := s.cache
	var (
		poll      poller
		lastLease entry
		leaseEnds time.Time
		leases    int // of other processes
		arrived   = c.loads.count()
	)
	for {
		replace := seen
		if seen.kind() == entryLease {
			// The lease stood after this caller arrived, so nothing has revoked
			// its load for this caller.
			if running := c.loads.holding(look, seen.holder()); running != nil {
				if err := running.wait(ctx, s.describe(look)); err != nil {
					return value, unavailable(ctx, err)
				}
				if running.lease == seen {
					return s.share(look, running)
				}
			}
			if seen != lastLease {
				// Leases are not granted in order, so if results are not being
				// cached, this caller's turn may never come.
				if leases++; leases > leasesToWaitFor {
					return s.await(ctx, look, c.loadUnleased(ctx, look, arrived))
				}
				lastLease, leaseEnds = seen, time.Now().Add(c.cfg.CallbackTimeout+c.leaseTTL())
			}
			// Redis's clock can stand still, as it does in miniredis, so a lease
			// is also over once, on ours, no load could have lasted so long.
			if time.Now().Before(leaseEnds) {
				replace = ""
			}
			if err := poll.wait(ctx); err != nil {
				return value, unavailable(ctx, err)
			}
		}

		var mine *load
		if mine, seen, err = c.acquire(ctx, look, replace); err != nil {
			return s.loadWithoutRedis(ctx, start, look, err)
		}
		if mine != nil {
			return s.await(ctx, look, mine)
		}
		if value, found, err := s.answer(look.id, seen); found {
			return value, err
		}
	}
}

func (s *HashStore[T]) loadWithoutRedis(ctx context.Context, start time.Time, look *lookup, cause error) (value T, err error) {
	c := s.cache
	if ctx.Err() != nil {
		return value, unavailable(ctx, ctx.Err())
	}
	// The database should not inherit an overload, nor hide a wrong password.
	if !isOutage(cause) {
		return value, c.report(ctx, start, OpGet, look.tenant, 1, unavailable(ctx, cause))
	}
	c.emit(ctx, start, OpGet, OutcomeFallback, look.tenant, 1, cause)
	return s.await(ctx, look, c.loadUnleased(ctx, look, 0))
}

func (s *HashStore[T]) await(ctx context.Context, look *lookup, running *load) (value T, err error) {
	if err := running.wait(ctx, s.describe(look)); err != nil {
		return value, unavailable(ctx, err)
	}
	return s.share(look, running)
}

func (s *HashStore[T]) describe(look *lookup) string {
	return fmt.Sprintf("id %q in store %q", look.id, s.cache.cfg.Name)
}

// share gives one caller its own copy of a finished load's value.
func (s *HashStore[T]) share(look *lookup, finished *load) (value T, err error) {
	if finished.err != nil {
		return value, finished.err
	}
	return s.decode(look.id, finished.body)
}
