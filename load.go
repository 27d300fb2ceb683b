package rediscaps

import (
	"context"
	"crypto/sha1" //nolint:gosec // the only digest that Redis's Lua has
	"encoding/hex"
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/internal/link"
)

const (
	// A holder renews its lease this often, and the lease expires after
	// leaseSilence and a Timeout without a renewal.
	leaseRenewal = 300 * time.Millisecond
	leaseSilence = time.Second
)

// lookup is one call of GetOrLoad that has missed.
type lookup struct {
	tenant, id string
	keys       []string // of the generation and the entry
	load       func(context.Context) (body string, err error)
}

// load is one run of a loader. Its results are set when done is closed.
type load struct {
	number uint64 // from 1, in the order in which a process's loads begin
	done   chan struct{}
	lease  entry // empty if it had none
	body   string
	err    error

	waitsFor []*loadWait // of its loader
}

// loads are a process's running loads.
type loads struct {
	mu      sync.Mutex
	begun   uint64
	running map[loadKey]*load
}

type loadKey struct {
	generation, entry string
	holder            string // of the lease; empty for a load that has none
}

func (look *lookup) loadKey(holder string) loadKey {
	return loadKey{generation: look.keys[0], entry: look.keys[1], holder: holder}
}

// count returns how many loads have begun.
func (all *loads) count() uint64 {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.begun
}

// add returns the load under key, and whether it is new. A new one takes the
// place of any whose number is not above after.
func (all *loads) add(key loadKey, after uint64) (*load, bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if running := all.running[key]; running != nil && running.number > after {
		return running, false
	}
	if all.running == nil {
		all.running = make(map[loadKey]*load)
	}
	all.begun++
	all.running[key] = &load{number: all.begun, done: make(chan struct{})}
	return all.running[key], true
}

func (all *loads) remove(key loadKey, l *load) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.running[key] == l {
		delete(all.running, key)
	}
	if len(all.running) == 0 {
		all.running = nil // A map never shrinks.
	}
}

// holding returns this process's load for a lease's holder, or nil.
func (all *loads) holding(look *lookup, holder string) *load {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.running[look.loadKey(holder)]
}

// revoke keeps later callers from joining the loads that have no lease to lose.
func (all *loads) revoke(generation string, entries []string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, entry := range entries {
		delete(all.running, loadKey{generation: generation, entry: entry})
	}
}

func (all *loads) revokeAll(generation string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	maps.DeleteFunc(all.running, func(key loadKey, _ *load) bool { return key.generation == generation && key.holder == "" })
}

func (c *cache) leaseTTL() time.Duration {
	return leaseSilence + c.cfg.Timeout
}

// acquire tries for the entry's lease, in place of replace if that is not empty.
// It returns the load that it has started, or else the entry that is in the way.
func (c *cache) acquire(ctx context.Context, look *lookup, replace entry) (*load, entry, error) {
	holder, digest := newToken(), ""
	if replace != "" {
		sum := sha1.Sum([]byte(replace)) //nolint:gosec // as above
		digest = hex.EncodeToString(sum[:])
	}
	// It is listed first, so that whoever sees the lease can find it.
	key := look.loadKey(holder)
	mine, _ := c.loads.add(key, 0)

	var (
		seen    entry
		err     error
		decided = make(chan struct{})
	)
	// A caller who leaves must not leave a lease that nobody will fill.
	go func(ctx context.Context) {
		defer close(mine.done)
		defer c.loads.remove(key, mine)
		if seen, err = c.takeLease(ctx, look, holder, digest); seen.kind() == entryLease && seen.holder() == holder {
			mine.lease = seen
		}
		close(decided)
		if mine.lease != "" {
			c.loadLeased(ctx, look, mine)
		}
	}(context.WithoutCancel(ctx))

	if err := await(ctx, decided); err != nil {
		return nil, "", err
	}
	if mine.lease == "" {
		return nil, seen, err
	}
	return mine, "", nil
}

func (c *cache) takeLease(ctx context.Context, look *lookup, holder, replace string) (entry, error) {
	call := &scriptCall{script: leaseScript, keys: look.keys, args: []any{holder, c.leaseTTL().Milliseconds(), replace}}
	if err := link.Do(ctx, c.link, scriptCommand, look.keys[0], call); err != nil {
		return "", err
	}
	seen, err := call.reply.Text()
	return entry(seen), err
}

// fill puts body in the lease's place, and reports whether the lease stood.
func (c *cache) fill(ctx context.Context, look *lookup, lease entry, body string, ttl time.Duration) (bool, error) {
	if err := c.pending.flush(ctx, look.keys); err != nil {
		return false, err
	}
	call := &scriptCall{script: fillScript, keys: look.keys, args: []any{string(lease), body, ttl.Milliseconds()}}
	reply, err := call.numbers(ctx, c.link, 1)
	return err == nil && reply[0] == 1, err
}

func (c *cache) loadLeased(ctx context.Context, look *lookup, l *load) {
	loading, stop := context.WithCancel(ctx)
	go c.keepLease(loading, look, l.lease)
	c.runLoader(ctx, look, l)
	stop()

	start := c.observer.start()
	var (
		body    string // If it stays empty, the lease is given up.
		ttl     time.Duration
		tooLong error
	)
	if l.err == nil {
		if tooLong = c.checkSize(look.tenant, l.body); tooLong == nil {
			body, ttl = string(entryValue)+l.body, c.cfg.TTL
		}
	} else if errors.Is(l.err, ErrNotFound) && c.cfg.NotFoundTTL > 0 {
		body, ttl = string(entryNotFound), c.cfg.NotFoundTTL
	}
	stood, err := c.fill(ctx, look, l.lease, body, ttl)
	switch {
	case tooLong != nil:
		c.emit(ctx, start, OpFill, OutcomeDiscarded, look.tenant, 1, tooLong)
	case body != "" && !stood:
		c.emit(ctx, start, OpFill, OutcomeDiscarded, look.tenant, 1, err)
	case body != "":
		c.emit(ctx, start, OpFill, OutcomeOK, look.tenant, 1, nil)
	}
}

// keepLease shows that the holder is alive, until ctx ends or the lease is lost.
func (c *cache) keepLease(ctx context.Context, look *lookup, lease entry) {
	ticker := time.NewTicker(leaseRenewal)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			if stood, err := c.fill(ctx, look, lease, string(lease[tokenSize:]), c.leaseTTL()); !stood && err == nil {
				return
			}
		}
	}
}

// loadUnleased starts or joins this process's load of an entry, without Redis.
// Another process's write cannot revoke such a load, so a caller who must see
// those writes gives as after the count of loads when it arrived.
func (c *cache) loadUnleased(ctx context.Context, look *lookup, after uint64) *load {
	key := look.loadKey("")
	l, isNew := c.loads.add(key, after)
	if isNew {
		go func(ctx context.Context) {
			defer close(l.done)
			defer c.loads.remove(key, l)
			c.runLoader(ctx, look, l)
		}(context.WithoutCancel(ctx))
	}
	return l
}

func (c *cache) runLoader(ctx context.Context, look *lookup, l *load) {
	start := c.observer.start()
	limited, cancel := context.WithTimeout(ctx, c.cfg.CallbackTimeout)
	defer cancel()
	l.body, l.err = guarded(insideLoad(limited, l), look.load)
	if errors.Is(l.err, ErrNotFound) {
		c.emit(ctx, start, OpLoad, OutcomeOK, look.tenant, 1, l.err)
	} else {
		c.emit(ctx, start, OpLoad, "", look.tenant, 1, l.err)
	}
}
