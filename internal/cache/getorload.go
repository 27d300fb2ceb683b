package cache

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/link"
)

// leasesToWaitFor is how many leases of other processes a caller sees end
// without a value before it stops waiting for its turn.
const leasesToWaitFor = 2

// miss is an id for which a caller has no result yet.
type miss struct {
	index   int // among the caller's ids
	id, key string
	seen    entry // what Redis held at the last look
	load    *load // the load in this process to wait for, or nil
	own     bool  // whether this caller started that load
	done    bool

	// The leases of other processes that it has waited for.
	leases    int
	lastLease entry
	leaseEnds time.Time
}

// lookup is one call of GetOrLoad that has missed.
type lookup struct {
	*Cache
	tenant string
	loader Loader
	start  time.Time
	misses []*miss
	poller flight.Poller

	// A load without leases whose number is not above this began before the call.
	arrived uint64
}

// GetOrLoad hands accept a result for each id, from Redis or from a load. Of an id
// that is repeated and not cached, only the first gets one. It stops at the first
// failure; "not found" is a result.
func (c *Cache) GetOrLoad(ctx context.Context, tenant string, ids []string, loader Loader, accept Accept) error {
	if len(ids) == 0 {
		return nil
	}
	start, keys := c.now(), c.keysOf(tenant, ids)
	entries, readErr := c.read(ctx, keys)
	if readErr != nil {
		entries = make([]entry, len(ids))
	}
	var (
		misses    []*miss
		decodeErr error
	)
	for i, e := range entries {
		if hit, err := c.offer(i, e, accept); !hit {
			misses = append(misses, &miss{index: i, id: ids[i], key: keys[1+i], seen: e})
			decodeErr = cmp.Or(decodeErr, err)
		}
	}
	c.emit(ctx, start, OpGet, Hit, tenant, len(ids)-len(misses), nil)
	if len(misses) == 0 {
		return nil
	}

	if readErr == nil {
		c.emit(ctx, start, OpGet, Miss, tenant, len(misses), decodeErr)
	}
	look := &lookup{Cache: c, tenant: tenant, loader: loader, start: start, misses: distinct(misses), arrived: c.loads.lastUnleased()}
	if readErr != nil {
		if err := look.fallBack(ctx, look.misses, readErr); err != nil {
			return err
		}
	}
	return look.resolve(ctx, accept)
}

func distinct(misses []*miss) []*miss {
	seen := make(map[string]bool, len(misses))
	return slices.DeleteFunc(misses, func(m *miss) bool {
		repeated := seen[m.id]
		seen[m.id] = true
		return repeated
	})
}

// resolve takes steps until every miss has a result. It starts its own load
// before it waits for any other.
func (look *lookup) resolve(ctx context.Context, accept Accept) (err error) {
	for len(look.misses) > 0 && err == nil {
		free, heldElsewhere := look.joinLoads(ctx)
		switch {
		case len(free) > 0:
			err = look.tryLeases(ctx, free, accept)
		case len(heldElsewhere) < len(look.misses):
			err = look.collect(ctx, accept)
		default:
			if err = look.cfg.Errors.Unavailable(ctx, look.poller.Wait(ctx)); err == nil {
				err = look.tryLeases(ctx, heldElsewhere, accept)
			}
		}
		look.misses = slices.DeleteFunc(look.misses, func(m *miss) bool { return m.done })
	}
	return err
}

// joinLoads gives a load in this process to each miss that can have one. Of the
// rest, it returns those that nobody is loading and those that another process is.
func (look *lookup) joinLoads(ctx context.Context) (free, heldElsewhere []*miss) {
	var starved []*miss
	for _, m := range look.misses {
		if m.load != nil {
			continue
		}
		if m.seen.kind() != kindLease {
			free = append(free, m)
			continue
		}
		// The lease stood after this caller arrived, so no write that the caller
		// must see has revoked its load.
		if m.load = look.loads.holding(m.seen); m.load != nil {
			continue
		}
		if m.seen != m.lastLease {
			_, ttl := look.leaseTimes(1)
			m.leases++
			m.lastLease, m.leaseEnds = m.seen, time.Now().Add(look.cfg.LoadTimeout+ttl)
		}
		// Leases are not granted in order, so if results are not being cached,
		// this caller's turn may never come.
		if m.leases > leasesToWaitFor {
			starved = append(starved, m)
		} else {
			heldElsewhere = append(heldElsewhere, m)
		}
	}
	if len(starved) > 0 {
		look.loadUnleased(ctx, starved, look.arrived)
	}
	return free, heldElsewhere
}

// tryLeases asks Redis for the misses' leases. Each miss gets a new load, a result
// that has been stored meanwhile, or news of who has its lease.
func (look *lookup) tryLeases(ctx context.Context, misses []*miss, accept Accept) error {
	requests, now := make([]leaseRequest, len(misses)), time.Now()
	for i, m := range misses {
		requests[i] = leaseRequest{id: m.id, key: m.key}
		// An entry that is of no use may be replaced. So may a lease that no load
		// could still hold: Redis's clock can stand still, as it does in miniredis.
		if m.seen.kind() != kindLease || !now.Before(m.leaseEnds) {
			requests[i].replace = m.seen
		}
	}
	mine := newLoad(look.tenant, look.loader)
	entries, err := look.startLeased(ctx, mine, requests)
	if err != nil {
		return look.fallBack(ctx, misses, err)
	}
	for i, m := range misses {
		if m.seen = entry(entries[i]); m.seen.kind() == kindLease && m.seen.holder() == mine.holder {
			m.load, m.own = mine, true
		} else {
			m.done, _ = look.offer(m.index, m.seen, accept) // What does not decode is loaded again.
		}
	}
	return nil
}

// fallBack loads misses without Redis, if cause says that Redis is down.
func (look *lookup) fallBack(ctx context.Context, misses []*miss, cause error) error {
	if ctx.Err() != nil {
		return look.cfg.Errors.Unavailable(ctx, ctx.Err())
	}
	// The database should not inherit an overload, nor hide a wrong password.
	if !errors.Is(cause, link.ErrDown) {
		return look.report(ctx, look.start, OpGet, look.tenant, len(misses), look.cfg.Errors.Unavailable(ctx, cause))
	}
	look.emit(ctx, look.start, OpGet, Fallback, look.tenant, len(misses), cause)
	look.loadUnleased(ctx, misses, 0)
	return nil
}

// loadUnleased joins or starts loads that have no lease, and so store nothing.
// Another process's write cannot revoke those, so a caller who must see such
// writes joins only the loads whose number is above after.
func (look *lookup) loadUnleased(ctx context.Context, misses []*miss, after uint64) {
	c, fresh := look.Cache, newLoad(look.tenant, look.loader)
	c.loads.joinUnleased(misses, after, fresh)
	for _, m := range misses {
		m.own = m.load == fresh
	}
	if len(fresh.items) > 0 {
		go func(ctx context.Context) {
			defer c.loads.remove(fresh)
			c.runLoader(ctx, fresh)
		}(context.WithoutCancel(ctx))
	}
}

// collect waits for the loads that misses have, and takes their results.
func (look *lookup) collect(ctx context.Context, accept Accept) error {
	var finished *load
	for _, m := range look.misses {
		l := m.load
		if l == nil {
			continue
		}
		if l != finished {
			if err := look.await(ctx, l, m.id); err != nil {
				return err
			}
			finished = l
		}
		m.load = nil
		it := l.byKey[m.key]
		switch {
		case it == nil || l.holder != "" && it.lease != m.seen:
			// The lease is not the one that l loaded under. It came from a
			// command that ran a second time, after a write had revoked l.
		case l.err != nil && !m.own && look.isNotFound(l.err):
			// That does not say which id of another caller's batch is missing.
		case l.err != nil:
			return l.err
		case it.result.Err != nil && !look.isNotFound(it.result.Err):
			return it.result.Err
		default:
			if err := accept(m.index, it.result); err != nil {
				return err
			}
			m.done = true
		}
	}
	return nil
}
