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

	unleased bool   // it is to be loaded without a lease, and so not stored
	alone    bool   // it must not share a load at all
	recheck  bool   // seen is out of date
	after    uint64 // it must not share a load whose number is from 1 to this

	// The leases of other processes that it has waited for.
	leases    int
	lastLease entry
	leaseEnds time.Time
}

// lookup is one call of GetOrLoad that has missed.
type lookup struct {
	*Cache
	tenant    string
	loader    Loader
	start     time.Time
	misses    []*miss
	poller    flight.Poller
	queueEnds time.Time // of its wait for a permit; zero if it isn't waiting
}

// GetOrLoad hands accept a result for each id, from Redis or from a load. Of an id
// that is repeated and not cached, only the first gets one. It stops at the first
// failure; "not found" is a result.
func (c *Cache) GetOrLoad(ctx context.Context, tenant string, ids []string, loader Loader, accept Accept) error {
	if len(ids) == 0 {
		return nil
	}
	start, loadsBefore := c.now(), c.loads.begun.Load()
	keys := c.appendMarkers(c.keysOf(tenant, ids), tenant, ids...)
	entries, readErr := c.read(ctx, keys)
	if readErr != nil {
		entries = make([]entry, len(ids))
	}
	var (
		misses    []*miss
		due       []item
		decodeErr error
	)
	markers := entries[len(ids):]
	for i, e := range entries[:len(ids)] {
		if hit, err := c.offer(i, e, accept); !hit {
			misses = append(misses, &miss{index: i, id: ids[i], key: keys[1+i], seen: e, after: loadsBefore})
			decodeErr = cmp.Or(decodeErr, err)
		} else if len(markers) > 0 && markers[i] == "" {
			due = append(due, item{id: ids[i], key: keys[1+i]})
		}
	}
	if len(due) > 0 {
		defer c.startRefresh(ctx, tenant, loader, due) // Last, so that the misses don't wait for its permit.
	}
	c.emit(ctx, start, OpGet, Hit, tenant, len(ids)-len(misses), nil)
	if len(misses) == 0 {
		return nil
	}

	look := &lookup{Cache: c, tenant: tenant, loader: loader, start: start, misses: distinct(misses)}
	if readErr == nil {
		c.emit(ctx, start, OpGet, Miss, tenant, len(misses), decodeErr)
	} else if err := look.fallBack(ctx, look.misses, readErr); err != nil {
		return err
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

// resolve takes steps until every miss has a result. It starts its own loads
// before it waits for any other.
func (look *lookup) resolve(ctx context.Context, accept Accept) (err error) {
	for len(look.misses) > 0 && err == nil {
		free, unleased, elsewhere := look.classify()
		switch {
		case len(free) > 0:
			err = look.loadLeased(ctx, free, accept)
		case len(unleased) > 0:
			err = look.loadUnleased(ctx, unleased)
		case len(elsewhere) < len(look.misses):
			err = look.collect(ctx, accept)
		default:
			err = look.poll(ctx, elsewhere, accept)
		}
		look.misses = slices.DeleteFunc(look.misses, func(m *miss) bool { return m.done })
	}
	return err
}

// classify gives each miss the load in this process that holds its lease, if there
// is one. It sorts the other misses by their next step: to take a lease, to load
// without one, or to see how another process's load has ended.
func (look *lookup) classify() (free, unleased, elsewhere []*miss) {
	for _, m := range look.misses {
		leased := m.seen.kind() == kindLease
		if leased && m.load == nil && !m.unleased && !m.recheck {
			// The lease stood after this caller arrived, so no write that the
			// caller must see has revoked its load.
			if m.load = look.loads.holding(m.seen); m.load == nil {
				look.noteForeignLease(m)
			}
		}
		switch {
		case m.load != nil:
		case m.unleased:
			unleased = append(unleased, m)
		case m.recheck, leased && time.Now().Before(m.leaseEnds):
			elsewhere = append(elsewhere, m)
		default:
			free = append(free, m)
		}
	}
	return free, unleased, elsewhere
}

// noteForeignLease bounds m's wait for other processes.
func (look *lookup) noteForeignLease(m *miss) {
	if m.seen == m.lastLease {
		return
	}
	// Redis's clock can stand still, as it does in miniredis, so a lease is also
	// over once no load could still be holding it.
	_, ttl := look.leaseTimes(1)
	m.lastLease, m.leaseEnds = m.seen, time.Now().Add(look.cfg.LoadTimeout+ttl)

	// Leases are not granted in order, so if results are not being cached, this
	// caller's turn may never come.
	m.leases++
	m.unleased = m.leases > leasesToWaitFor
}

// poll pauses, and then looks at the misses' entries again.
func (look *lookup) poll(ctx context.Context, misses []*miss, accept Accept) error {
	if err := look.poller.Wait(ctx); err != nil {
		return look.cfg.Errors.Unavailable(ctx, err)
	}
	for _, m := range misses {
		m.recheck = false
	}
	if look.permits == nil {
		return look.loadLeased(ctx, misses, accept)
	}
	// Asking for the leases would take a permit, so only read.
	keys := look.keysOf(look.tenant, nil)
	for _, m := range misses {
		keys = append(keys, m.key)
	}
	entries, err := look.read(ctx, keys)
	if err != nil {
		return look.fallBack(ctx, misses, err)
	}
	for i, m := range misses {
		look.see(m, entries[i], accept)
	}
	return nil
}

// see records what Redis now holds for m. What does not decode is loaded again.
func (look *lookup) see(m *miss, e entry, accept Accept) {
	m.seen = e
	m.done, _ = look.offer(m.index, e, accept)
}

// loadLeased asks Redis for the misses' leases. Each miss gets a load, a result
// that has been stored meanwhile, or news of who has its lease.
func (look *lookup) loadLeased(ctx context.Context, misses []*miss, accept Accept) (err error) {
	mine := look.newLoad(look.tenant, look.loader, newToken())
	if look.permits != nil {
		if misses, err = look.shareOrQueue(ctx, misses, mine); len(misses) == 0 {
			return err
		}
	}
	requests, now := make([]leaseRequest, len(misses)), time.Now()
	for i, m := range misses {
		requests[i] = leaseRequest{id: m.id, key: m.key}
		// An entry that is of no use may be replaced, as may a lease that is over.
		if m.seen.kind() != kindLease || !now.Before(m.leaseEnds) {
			requests[i].replace = m.seen
		}
	}
	entries, err := look.startLeased(ctx, mine, requests)
	if link.IsSlotMoving(err) { // No lease can be had until the move ends, since the entry's key is missing.
		for _, m := range misses {
			m.unleased = true
		}
		return nil
	}
	if err != nil {
		return look.fallBack(ctx, misses, err)
	}
	for i, m := range misses {
		if look.see(m, entry(entries[i]), accept); m.seen.heldBy(mine.holder) {
			m.load, m.own = mine, true
		}
	}
	return nil
}

// fallBack has misses loaded without Redis, if cause says that Redis is down.
func (look *lookup) fallBack(ctx context.Context, misses []*miss, cause error) error {
	if ctx.Err() != nil {
		return look.cfg.Errors.Unavailable(ctx, ctx.Err())
	}
	// The database should not inherit an overload, nor hide a wrong password.
	if !errors.Is(cause, link.ErrDown) {
		return look.report(ctx, look.start, OpGet, look.tenant, len(misses), look.cfg.Errors.Unavailable(ctx, cause))
	}
	look.emit(ctx, look.start, OpGet, Fallback, look.tenant, len(misses), cause)
	for _, m := range misses {
		// Other processes' writes can't be known now, so any load will do that
		// no write in this process has revoked.
		m.unleased, m.after = true, 0
	}
	return nil
}

// loadUnleased joins or starts loads that have no lease, and so store nothing.
func (look *lookup) loadUnleased(ctx context.Context, misses []*miss) error {
	c, mine := look.Cache, look.newLoad(look.tenant, look.loader, "")
	misses, err := look.shareOrQueue(ctx, misses, mine)
	if len(misses) == 0 {
		return err
	}
	for _, m := range misses {
		m.load, m.own = mine, true
		mine.items = append(mine.items, item{id: m.id, key: m.key})
	}
	go func(ctx context.Context) {
		defer c.loads.remove(mine)
		c.runLoader(ctx, mine)
	}(context.WithoutCancel(ctx))
	return nil
}

// shareOrQueue lets misses join the loads that other callers have listed. If any
// are left, it lists mine for them, waits for a permit, and returns them. The caller
// must then run mine.
func (look *lookup) shareOrQueue(ctx context.Context, misses []*miss, mine *load) ([]*miss, error) {
	if look.queueEnds.IsZero() {
		look.queueEnds = time.Now().Add(look.cfg.LoadTimeout)
	}
	if misses = look.loads.share(misses, mine); len(misses) == 0 {
		return nil, nil
	}
	if outer := enclosingLoad(ctx); outer != nil {
		mine.neededBy(outer)
	}
	if err := look.permits.acquire(ctx, mine, look.queueEnds); err != nil {
		look.loads.remove(mine)
		return nil, look.report(ctx, look.start, OpLoad, look.tenant, len(misses), look.cfg.Errors.Unavailable(ctx, err))
	}
	look.queueEnds = time.Time{}
	return misses, nil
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
		case it == nil:
			// l gave up its wait for a permit, or did not get this lease.
			m.recheck = true
		case m.seen.heldBy(l.holder) && m.seen != it.lease:
			// The lease is not the one that l loaded under. It came from a
			// command that ran a second time, after a write had revoked l.
		case l.err != nil && !m.own && look.isNotFound(l.err):
			// That does not say which id of another caller's batch is missing.
		case look.failed(l, it):
			return cmp.Or(l.err, it.result.Err)
		case it.result.Lossy != nil && !m.own:
			m.unleased, m.alone = true, true
		default:
			if err := accept(m.index, it.result); err != nil {
				return err
			}
			m.done = true
		}
	}
	return nil
}
