package rediscaps

import (
	"context"
	"sync"
	"time"
)

// A lease is renewed after a third of its length, which leaves time for a
// renewal to fail and be tried again.
const (
	ticksPerLease   = 9
	ticksPerRenewal = 3
)

// keepalive renews the leases of the creates that Do and Middleware are running.
// Nearly all end long before that, so they share one timer, which stops when
// there are none.
type keepalive struct {
	lease time.Duration

	mu      sync.Mutex
	running map[*Reservation]runningCreate // nil while the timer is stopped
}

type runningCreate struct {
	ctx   context.Context //nolint:containedctx // renewals carry the create's values
	ticks int
}

// run keeps the reservation alive while create runs, and then ends it.
func (r *Reservation) run(ctx context.Context, create func() (created bool)) {
	if len(r.holds) == 0 {
		create()
		return
	}
	r.limiter.keepalive.add(ctx, r)
	created := false
	defer func() {
		r.limiter.keepalive.remove(r)
		if created {
			_ = r.Commit(ctx) // The observer is told.
		} else {
			_ = r.Cancel(ctx)
		}
	}()
	created = create()
}

func (k *keepalive) add(ctx context.Context, r *Reservation) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.running == nil {
		k.running = make(map[*Reservation]runningCreate)
		time.AfterFunc(k.lease/ticksPerLease, k.tick)
	}
	k.running[r] = runningCreate{ctx: ctx}
}

func (k *keepalive) remove(r *Reservation) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.running, r)
}

func (k *keepalive) tick() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.running) == 0 {
		k.running = nil
		return
	}
	for r, create := range k.running {
		if create.ticks++; create.ticks%ticksPerRenewal == 0 {
			// If it fails the observer is told, and Commit finds out.
			go func() { _ = r.Extend(context.WithoutCancel(create.ctx)) }()
		}
		k.running[r] = create
	}
	time.AfterFunc(k.lease/ticksPerLease, k.tick)
}
