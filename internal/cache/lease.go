package cache

import (
	"context"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/link"
)

// A holder renews its leases every leaseRenewal. They expire after leaseSilence
// and a Timeout without a renewal.
const (
	leaseRenewal = 300 * time.Millisecond
	leaseSilence = time.Second
)

// leaseTimes returns how often a load of n entries renews its leases, and their
// TTL. Both grow for a very large batch, whose renewals would keep Redis busy.
func (c *Cache) leaseTimes(n int) (renewal, ttl time.Duration) {
	trips := time.Duration(1 + (n-1)/entriesPerTrip)
	return trips * leaseRenewal, trips*leaseSilence + c.cfg.Timeout
}

// leaseRequest asks for one entry's lease.
type leaseRequest struct {
	id, key string
	replace entry // may be overwritten, though it is in the way
}

// startLeased tries for the leases, and runs l for those that it gets. It returns
// the entries as they now are, some of which are l's leases.
func (c *Cache) startLeased(ctx context.Context, l *load, requests []leaseRequest) ([]string, error) {
	c.loads.addLeased(l) // First, so that whoever sees a lease can find l.

	var (
		entries []string
		err     error
		decided = make(chan struct{})
	)
	// A caller who leaves must not leave leases that nobody will fill.
	go func(ctx context.Context) {
		defer c.loads.remove(l)
		entries, err = c.takeLeases(ctx, l, requests)
		close(decided)
		if len(l.items) == 0 {
			c.permits.release(l)
			return
		}
		loading, stopRenewing := context.WithCancel(ctx)
		go c.renewLeases(loading, l)
		c.runLoader(ctx, l)
		stopRenewing()
		c.storeResults(ctx, l, c.scripts.fill)
	}(context.WithoutCancel(ctx))

	if err := flight.Await(ctx, decided); err != nil {
		return nil, err
	}
	return entries, err
}

// takeLeases makes the entries that it wins l's items. After an error it has
// none, and any lease that Redis did grant expires unrenewed.
func (c *Cache) takeLeases(ctx context.Context, l *load, requests []leaseRequest) ([]string, error) {
	_, ttl := c.leaseTimes(len(requests))
	entries, err := c.runScript(ctx, beginCommand, len(requests), func(from, to int) *scriptCall {
		call := c.newCall(c.scripts.lease, l.tenant, l.holder, ttl.Milliseconds())
		for _, r := range requests[from:to] {
			call.add(r.key, r.replace.digest())
		}
		return call
	})
	if err != nil {
		return nil, err
	}
	for i, r := range requests {
		if e := entry(entries[i]); e.heldBy(l.holder) {
			l.items = append(l.items, item{id: r.id, key: r.key, lease: e})
		}
	}
	return entries, nil
}

// renewLeases shows that l is alive, until ctx ends or all its leases are lost.
func (c *Cache) renewLeases(ctx context.Context, l *load) {
	every, ttl := c.leaseTimes(len(l.items))
	ticker := time.NewTicker(every)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		same := make([]replacement, len(l.items))
		for i := range same {
			same[i] = replacement{string(l.items[i].lease[tokenSize:]), ttl}
		}
		if stood, err := c.fill(ctx, l, c.scripts.fill, same); err == nil && !slices.Contains(stood, true) {
			return
		}
	}
}

// fill replaces each of l's leases that still stands, and reports which did.
func (c *Cache) fill(ctx context.Context, l *load, script *link.Script, replacements []replacement) ([]bool, error) {
	replies, err := c.runScript(ctx, finishCommand, len(l.items), func(from, to int) *scriptCall {
		call := c.newCall(script, l.tenant, c.cfg.RefreshAfter.Milliseconds())
		for i := from; i < to; i++ {
			call.add(l.items[i].key, string(l.items[i].lease), replacements[i].body, replacements[i].ttl.Milliseconds())
			call.keys = c.appendMarkers(call.keys, l.tenant, l.items[i].id)
		}
		return call
	})
	stood := make([]bool, len(replies))
	for i, reply := range replies {
		stood[i] = reply == "stood"
	}
	return stood, err
}
