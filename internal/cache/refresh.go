package cache

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// refusedRefreshPause keeps the readers of a Redis that takes no writes from
// each trying to begin a refresh.
const refusedRefreshPause = 300 * time.Millisecond

// appendMarkers adds the keys of the entries' markers, if the store has markers.
func (c *Cache) appendMarkers(keys []string, tenant string, ids ...string) []string {
	if c.cfg.RefreshAfter == 0 {
		return keys
	}
	return appendKeys(keys, c.markers, tenant, ids)
}

// refreshRetry is the pause after a failed refresh. It leaves room for about four
// tries before the entry expires, or more if RefreshAfter is the shorter.
func (c *Cache) refreshRetry() time.Duration {
	return max(time.Millisecond, min(c.cfg.RefreshAfter, (c.cfg.TTL-c.cfg.RefreshAfter)/4))
}

// startRefresh loads entries again in the background, unless others are doing so.
// If MaxLoads leaves no room it does nothing, and a later reader tries again.
func (c *Cache) startRefresh(ctx context.Context, tenant string, loader Loader, due []item) {
	if due = c.claiming.add(due); len(due) == 0 {
		return
	}
	l := c.newLoad(tenant, loader, newToken())
	l.refresh = true
	if !c.permits.tryAcquire(l) {
		c.claiming.remove(due)
		return
	}
	go func(ctx context.Context) {
		start := c.now()
		err := c.claim(ctx, l, due)
		if len(l.items) == 0 {
			c.permits.release(l)
		}
		if err != nil {
			c.emit(ctx, start, OpLoad, Failed, tenant, len(due), c.cfg.Errors.Unavailable(ctx, fmt.Errorf("beginning a refresh: %w", err)))
			time.Sleep(refusedRefreshPause)
		}
		c.claiming.remove(due) // From here on, the markers keep other readers off.
		if len(l.items) > 0 {
			c.runLoader(ctx, l)
			c.storeResults(ctx, l, c.scripts.finishRefresh)
		}
	}(context.WithoutCancel(ctx))
}

// claim makes the entries whose refresh it wins l's items. After an error it has
// none. The leases are not renewed: nobody waits for a refresh, so they can last
// as long as a load may.
func (c *Cache) claim(ctx context.Context, l *load, due []item) error {
	ttl := c.cfg.LoadTimeout + 2*c.cfg.Timeout
	claims, err := c.runScript(ctx, beginCommand, len(due), func(from, to int) *scriptCall {
		call := c.newCall(c.scripts.beginRefresh, l.tenant, l.holder, ttl.Milliseconds())
		for _, it := range due[from:to] {
			call.add(it.key)
			call.keys = c.appendMarkers(call.keys, l.tenant, it.id)
		}
		return call
	})
	if err != nil {
		return err
	}
	for i, it := range due {
		if it.lease = entry(claims[i]); it.lease != "" {
			l.items = append(l.items, it)
		}
	}
	return nil
}

// keySet holds the entries whose refresh this process is asking for, so that many
// readers of one entry send one request.
type keySet struct{ keys sync.Map }

// add returns the items that were not yet in the set.
func (s *keySet) add(items []item) (added []item) {
	for _, it := range items {
		if _, present := s.keys.LoadOrStore(it.key, struct{}{}); !present {
			added = append(added, it)
		}
	}
	return added
}

func (s *keySet) remove(items []item) {
	for _, it := range items {
		s.keys.Delete(it.key)
	}
}
