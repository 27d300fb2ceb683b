package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/link"
)

// Loader reads ids from the source of truth. It returns a result for each, in
// their order, or an error for all of them.
type Loader func(ctx context.Context, ids []string) ([]Result, error)

// load is one call of a loader. It has its own goroutine, and belongs to no
// caller. Callers read items, byKey and err only after done is closed.
type load struct {
	cache   *Cache
	tenant  string
	loader  Loader
	holder  string // the id in its leases; empty if it takes none
	refresh bool   // its entries are being served, and its leases are in their markers
	done    chan struct{}

	number atomic.Uint64 // from 1, in the order in which loaders begin; 0 until then
	listed []string      // the keys under which the registry lists it

	hasPermit bool
	nested    signal // another loader waits for it

	items []item
	byKey map[string]*item
	err   error // the loader's, for all the items

	waitsFor []*loadWait // what its loader is waiting for
}

// item is one entry of a load.
type item struct {
	id, key string
	lease   entry // in a refresh, followed by the version of the entry
	result  Result
}

func (c *Cache) newLoad(tenant string, loader Loader, holder string) *load {
	return &load{cache: c, tenant: tenant, loader: loader, holder: holder, done: make(chan struct{}), nested: newSignal()}
}

// runLoader sets the load's results.
func (c *Cache) runLoader(ctx context.Context, l *load) {
	start := c.now()
	ids := make([]string, len(l.items))
	for i := range l.items {
		ids[i] = l.items[i].id
	}
	limited, cancel := context.WithTimeout(insideLoad(ctx, l), c.cfg.LoadTimeout)
	defer cancel()
	l.number.Store(c.loads.begun.Add(1))
	results, err := flight.Guard(limited, func(ctx context.Context) ([]Result, error) {
		defer c.permits.release(l) // A loader that outlasts its deadline still burdens the database.
		return l.loader(ctx, ids)
	})

	l.err, l.byKey = err, make(map[string]*item, len(l.items))
	failures, notFound := 0, error(nil)
	for i := range l.items {
		it := &l.items[i]
		l.byKey[it.key] = it
		if l.err == nil {
			it.result = results[i]
		}
		if c.failed(l, it) {
			failures++
			err = cmp.Or(err, it.result.Err)
		} else {
			notFound = cmp.Or(notFound, it.result.Err)
		}
	}
	c.emit(ctx, start, OpLoad, OK, l.tenant, len(ids)-failures, notFound)
	c.emit(ctx, start, OpLoad, Failed, l.tenant, failures, err)
}

func (c *Cache) isNotFound(err error) bool { return errors.Is(err, c.cfg.Errors.NotFound) }

// failed reports whether the load has learned nothing about an item.
func (c *Cache) failed(l *load, it *item) bool {
	return l.err != nil || it.result.Err != nil && !c.isNotFound(it.result.Err)
}

// replacement is what takes the place of an item's lease. An empty body leaves
// nothing cached.
type replacement struct {
	body string // with its kind
	ttl  time.Duration
}

// replacementFor returns what to store for a loaded item. The error says that its
// value cannot be stored.
func (c *Cache) replacementFor(l *load, it *item) (replacement, error) {
	switch {
	case c.failed(l, it) && l.refresh:
		return replacement{string(kindFresh), c.refreshRetry()}, nil
	case c.failed(l, it):
	case it.result.Err == nil:
		if err := c.checkStorable(l.tenant, it.result); err != nil {
			return replacement{}, err
		}
		return replacement{it.result.stored(), c.jittered(c.cfg.TTL)}, nil
	case c.cfg.NotFoundTTL > 0:
		return replacement{string(kindNotFound), c.jittered(c.cfg.NotFoundTTL)}, nil
	}
	return replacement{}, nil
}

// jittered takes up to a tenth off ttl, so that entries that were loaded together do not
// expire together. A refresh keeps at least half of its time.
func (c *Cache) jittered(ttl time.Duration) time.Duration {
	most := ttl / 10
	if ttl > c.cfg.RefreshAfter {
		most = min(most, (ttl-c.cfg.RefreshAfter)/2)
	}
	return ttl - rand.N(most+1).Truncate(time.Millisecond) //nolint:gosec // it need not be secret
}

// storeResults puts a finished load's results in place of its leases.
func (c *Cache) storeResults(ctx context.Context, l *load, script *link.Script) {
	start := c.now()
	replacements := make([]replacement, len(l.items))
	for i := range l.items {
		var unstorable error
		if replacements[i], unstorable = c.replacementFor(l, &l.items[i]); unstorable != nil {
			c.emit(ctx, start, OpFill, Discarded, l.tenant, 1, unstorable)
		}
	}
	stood, err := c.fill(ctx, l, script, replacements)
	stored, discarded := 0, 0
	for i, r := range replacements {
		switch {
		case r.body == "" || c.failed(l, &l.items[i]):
		case stood[i]:
			stored++
		default:
			discarded++
		}
	}
	c.emit(ctx, start, OpFill, OK, l.tenant, stored, nil)
	c.emit(ctx, start, OpFill, Discarded, l.tenant, discarded, err)
}

// describe names an entry in an error.
func (c *Cache) describe(id string) string { return fmt.Sprintf("id %q in store %q", id, c.cfg.Name) }
