package cache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/pending"
)

// Up to maxPendingEntries, a failed delete is remembered entry by entry. After
// that it is remembered as a Clear of its tenant, up to maxPendingKeys in all.
const (
	maxPendingEntries = 10_000
	maxPendingKeys    = 20_000
)

var errTooManyPending = fmt.Errorf(
	"%d deletes are already waiting for Redis, so this one will not be retried, and old values may be served until their TTL",
	maxPendingKeys)

// pendingDeletes are the keys, of entries and of generations, that a failed write
// should have changed. They are deleted once Redis answers again.
type pendingDeletes struct {
	adding sync.Mutex            // makes the check of the bound and the add one step
	queue  pending.Queue[string] // of each key's tenant
}

func newPendingDeletes(send func(ctx context.Context, tenant string, keys []string) error) *pendingDeletes {
	return &pendingDeletes{queue: pending.Queue[string]{
		Send:  func(ctx context.Context, key, tenant string) error { return send(ctx, tenant, []string{key}) },
		Merge: func(_, tenant string) string { return tenant },
		Retry: func(tenant string, err error) (string, bool) { return tenant, !errors.Is(err, redis.ErrClosed) },
	}}
}

func (p *pendingDeletes) has(key string) bool {
	return p.queue.Any(key, func(string) bool { return true })
}

// add remembers to delete keys of a tenant, which has the given generation key.
// It reports whether there was room.
func (p *pendingDeletes) add(tenant, generation string, keys []string) bool {
	p.adding.Lock()
	defer p.adding.Unlock()
	// A key that is queued is added again, since its delete may be on its way
	// back from Redis, having run before this write.
	added := len(slices.DeleteFunc(slices.Clone(keys), p.has))
	switch {
	case p.has(generation):
		keys = []string{generation}
	case added == 0 || p.queue.Len()+added <= maxPendingEntries:
	case p.queue.Len() < maxPendingKeys:
		keys = []string{generation}
	default:
		return false
	}
	tenant = strings.Clone(tenant) // It may be a slice of a long text, as may the keys.
	for _, key := range keys {
		p.queue.Add(strings.Clone(key), tenant)
	}
	return true
}

// flush sends the pending deletes among keys. Every use of a key begins with it,
// so that this process neither reads an old value nor loses a new one.
func (p *pendingDeletes) flush(ctx context.Context, keys []string) error {
	if p.queue.Len() == 0 {
		return nil
	}
	due := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !p.has(key) })
	return inChunks(len(due), 1, func(i, _ int) error { return p.queue.Flush(ctx, due[i]) })
}
