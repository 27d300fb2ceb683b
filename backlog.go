package rediscaps

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/link"
)

const (
	backlogPause   = 100 * time.Millisecond
	backlogWorkers = 64
	keysPerPass    = 8192

	// maxFailuresInARow ends a worker's pass over a server that keeps refusing.
	maxFailuresInARow = 8

	// maxOwedEndings bounds one counter's debt. The rest wait out their leases.
	maxOwedEndings = 4096

	// maxOwedCounters bounds the backlog. Only work that is already under way
	// adds to a full one.
	maxOwedCounters = 250_000
)

var errBacklogFull = fmt.Errorf("%d counters already have changes that Redis has not been told of", maxOwedCounters)

// debt is what a process has yet to tell Redis about one counter.
type debt struct {
	endings []ending
	stale   bool // something happened that the count in Redis does not know of
}

// backlog delivers debts as soon as Redis answers, even if the process is idle
// by then. It has a goroutine only while it has debts.
type backlog struct {
	link *link.Link

	// lease is how long endings are kept. A stale mark is kept until it is sent,
	// since an old count stays in force for as long as Counter fails.
	lease time.Duration

	size     atomic.Int64
	mu       sync.Mutex
	accounts map[string]*account // by key in Redis
	running  bool
}

type account struct {
	debt
	expires time.Time
	paying  chan struct{} // closed when the payment under way ends
}

// owe records a debt, to be paid in the background.
func (b *backlog) owe(key string, d debt) {
	b.note(key, d)
	b.wake()
}

// note records a debt that the caller is about to flush. It must then call wake.
func (b *backlog) note(key string, d debt) {
	b.mu.Lock()
	defer b.mu.Unlock()
	a := b.accounts[key]
	if a == nil {
		if b.accounts == nil {
			b.accounts = make(map[string]*account)
		}
		a = new(account)
		b.accounts[key] = a
		b.size.Add(1)
	}
	a.add(d)
	a.expires = time.Now().Add(b.lease)
}

func (d *debt) add(more debt) {
	fit := min(len(more.endings), maxOwedEndings-len(d.endings))
	d.stale = d.stale || more.stale || slices.ContainsFunc(more.endings[fit:], ending.mayHaveCreated)
	d.endings = append(d.endings, more.endings[:fit]...)
}

// hasRoom reports whether a debt on key keeps the backlog within its bound.
func (b *backlog) hasRoom(key string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.accounts) < maxOwedCounters || b.accounts[key] != nil
}

func (b *backlog) wake() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.accounts) > 0 && !b.running {
		b.running = true
		go b.run()
	}
}

// flush pays what is owed on the given counters, so that a process never acts
// on a count that it knows to be stale.
func (b *backlog) flush(ctx context.Context, targets []target) error {
	if b.size.Load() == 0 {
		return nil
	}
	for i := range targets {
		if err := b.pay(ctx, targets[i].redisKey); err != nil {
			return err
		}
	}
	return nil
}

func (b *backlog) run() {
	for keys := b.due(); len(keys) > 0; keys = b.due() {
		var workers sync.WaitGroup
		for share := range slices.Chunk(keys, len(keys)/backlogWorkers+1) {
			workers.Go(func() {
				b.paySome(share)
			})
		}
		workers.Wait()
		if b.size.Load() > 0 {
			time.Sleep(backlogPause)
		}
	}
}

// paySome leaves owed what it cannot pay. The next pass has another order.
func (b *backlog) paySome(keys []string) {
	failures := 0
	for _, key := range keys {
		if b.pay(context.Background(), key) == nil {
			failures = 0
		} else if failures++; failures == maxFailuresInARow {
			return
		}
	}
}

// due returns some keys with debts. If there are none, the goroutine has retired.
func (b *backlog) due() (keys []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running = len(b.accounts) > 0
	if !b.running {
		b.accounts = nil // A map never shrinks.
	}
	for key := range b.accounts {
		if keys = append(keys, key); len(keys) == keysPerPass {
			break
		}
	}
	return keys
}

func (b *backlog) pay(ctx context.Context, key string) error {
	b.mu.Lock()
	a := b.accounts[key]
	for a != nil && a.paying != nil {
		paying := a.paying
		b.mu.Unlock()
		if err := flight.Await(ctx, paying); err != nil {
			return err
		}
		b.mu.Lock()
		a = b.accounts[key]
	}
	if a == nil {
		b.mu.Unlock()
		return nil
	}
	owed := a.debt
	a.debt, a.paying = debt{}, make(chan struct{})
	b.mu.Unlock()

	err := b.send(ctx, key, owed)

	b.mu.Lock()
	defer b.mu.Unlock()
	close(a.paying)
	a.paying = nil
	if err != nil && !errors.Is(err, redis.ErrClosed) {
		if time.Now().After(a.expires) {
			owed = debt{stale: owed.stale || slices.ContainsFunc(owed.endings, ending.mayHaveCreated)}
		}
		owed.add(a.debt)
		a.debt = owed
	}
	if !a.stale && len(a.endings) == 0 {
		delete(b.accounts, key)
		b.size.Add(-1)
	}
	return err
}

func (b *backlog) send(ctx context.Context, key string, d debt) error {
	lost, err := settle(ctx, b.link, d.endings)
	if err != nil {
		return err
	}
	if !d.stale && !slices.ContainsFunc(lost, func(i int) bool { return d.endings[i].mayHaveCreated() }) {
		return nil
	}
	return invalidate(ctx, b.link, key, forgetCount)
}

// scope is how much of a counter lua/invalidate.lua forgets.
type scope string

const (
	forgetCount  scope = "count"
	forgetWindow scope = "window"
	forgetOthers scope = "others"
)

func invalidate(ctx context.Context, l *link.Link, key string, what scope) error {
	_, err := (&scriptCall{script: invalidateScript, keys: []string{key}, args: []any{string(what)}}).numbers(ctx, l, 0)
	return err
}
