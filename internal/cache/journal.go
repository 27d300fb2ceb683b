package cache

import (
	"container/list"
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

const (
	// journalSize is how many written keys a store remembers. They don't expire,
	// since SetTTL in any process may have given the old value a far longer life.
	journalSize = 10_000

	// A use of Redis is followed by a check of its servers, checkDelay later. The
	// uses in between share that check. One that fails is tried checkTries times.
	checkDelay = 500 * time.Millisecond
	checkTries = 4
)

// serverID changes when a server restarts or a replica takes over, which may lose
// writes. See lua/server_id.lua.
type serverID string

const (
	noServerID      serverID = ""
	refusedServerID serverID = "-"
)

func (id serverID) known() bool { return id != noServerID && id != refusedServerID }

var errNoServerID = errors.New("rediscaps: scripts cannot read INFO on this server, so after a restart or failover " +
	"that loses writes, a deleted cache entry can be served until its TTL")

// journal holds the keys that this process last wrote, and which server took each
// write. It is safe for concurrent use.
type journal struct {
	inUse    atomic.Bool // it has a write
	checkDue atomic.Bool // a timer will run a check
	refused  atomic.Bool // a server has refused to give its id
	noticed  atomic.Bool // the observer has been told so

	mu    sync.Mutex
	order list.List // of *write, the oldest first
	byKey map[string]*list.Element
}

// write is the last Set, Delete or Clear of a key.
type write struct {
	tenant, key string
	server      serverID // none while it is being made again
}

func writeAt(e *list.Element) *write {
	return e.Value.(*write) //nolint:forcetypeassert // the list holds nothing else
}

func (j *journal) add(tenant, key string, server serverID) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if e := j.byKey[key]; e != nil {
		writeAt(e).server = server
		j.order.MoveToBack(e)
		return
	}
	switch len(j.byKey) {
	case 0:
		j.byKey = make(map[string]*list.Element)
		j.inUse.Store(true)
	case journalSize:
		delete(j.byKey, writeAt(j.order.Front()).key)
		j.order.Remove(j.order.Front())
	}
	w := &write{tenant: strings.Clone(tenant), key: strings.Clone(key), server: server} // They may be slices of long texts.
	j.byKey[w.key] = j.order.PushBack(w)
}

// samples returns, for each server, the last key that it took.
func (j *journal) samples() map[serverID]string {
	j.mu.Lock()
	defer j.mu.Unlock()
	samples := make(map[serverID]string)
	for e := j.order.Front(); e != nil; e = e.Next() {
		if w := writeAt(e); w.server.known() {
			samples[w.server] = w.key
		}
	}
	return samples
}

// takeLost returns, by tenant, the keys whose writes a server took, and marks them
// as being made again.
func (j *journal) takeLost(server serverID) map[string][]string {
	j.mu.Lock()
	defer j.mu.Unlock()
	lost := make(map[string][]string)
	for e := j.order.Front(); e != nil; e = e.Next() {
		if w := writeAt(e); w.server == server {
			w.server, lost[w.tenant] = noServerID, append(lost[w.tenant], w.key)
		}
	}
	return lost
}

// noteRedone says which servers have deleted lost keys again. They keep their age.
func (j *journal) noteRedone(keys []string, servers []serverID) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for i, key := range keys {
		if e := j.byKey[key]; e != nil && writeAt(e).server == noServerID {
			writeAt(e).server = servers[i]
		}
	}
}

// noteWrite remembers that a server has set or deleted a key.
func (c *Cache) noteWrite(tenant, key string, server serverID) {
	if server.known() {
		c.journal.add(tenant, key, server)
	} else if server == refusedServerID {
		c.journal.refused.Store(true)
	}
	c.noteUse()
}

// noticeMissingServerID tells the observer, once, that lost writes go unnoticed.
func (c *Cache) noticeMissingServerID(ctx context.Context, tenant string) {
	if c.journal.refused.Load() && !c.journal.noticed.Swap(true) {
		c.emit(ctx, c.now(), OpNotice, OK, tenant, 1, errNoServerID)
	}
}

// noteUse makes sure that a check follows. For most calls that is two atomic reads.
func (c *Cache) noteUse() {
	if j := &c.journal; j.inUse.Load() && !j.checkDue.Load() && !j.checkDue.Swap(true) {
		time.AfterFunc(checkDelay, func() {
			j.checkDue.Store(false) // First, since a later use may meet a later server.
			for server, key := range j.samples() {
				go c.checkServer(server, key, checkTries)
			}
		})
	}
}

// checkServer asks who now holds a key that server took. If it is another, all
// that server took is deleted again.
func (c *Cache) checkServer(server serverID, key string, tries int) {
	ctx, call := context.Background(), &scriptCall{script: c.scripts.identify, keys: []string{key}}
	if err := link.Do(ctx, c.link, finishCommand, key, call); err != nil {
		if tries > 1 && !errors.Is(err, redis.ErrClosed) {
			time.AfterFunc(checkDelay, func() { c.checkServer(server, key, tries-1) })
		}
		return
	}
	if call.server() == server {
		return
	}
	for tenant, keys := range c.journal.takeLost(server) {
		go func() { // All at once, so that the link can batch them.
			start := c.now()
			servers, err := c.unlink(ctx, keys)
			c.journal.noteRedone(keys, servers)
			if err != nil {
				c.emit(ctx, start, OpDelete, Failed, tenant, len(keys), c.removeLater(ctx, tenant, keys, err))
			}
		}()
	}
}
