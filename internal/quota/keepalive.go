package quota

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// A lease is renewed after a third of its length. That leaves time for a renewal
// to fail, and be tried again at each later tick.
const (
	ticksPerLease   = 9
	ticksPerRenewal = 3
)

// keepalive renews the grants of work that is running. Nearly all work ends long
// before that, so it shares a few timers, each of which stops when it has none.
type keepalive struct {
	tick   time.Duration
	shards [16]keepaliveShard
}

type keepaliveShard struct {
	mu      sync.Mutex
	first   *Grant
	ticking bool
	_       [40]byte // Shards must not share a cache line.
}

// keptAlive is a grant's place in a keepalive.
type keptAlive struct {
	ctx        context.Context //nolint:containedctx // renewals carry the work's values
	shard      *keepaliveShard
	prev, next *Grant
	ticks      int32 // since the last renewal began
	renewing   bool
	touched    bool       // a renewal has begun at some time
	slots      *slotWatch // nil without a concurrent limit
}

// slotWatch cancels work a little before the store may give its slots away.
type slotWatch struct {
	timer  *time.Timer
	cancel context.CancelCauseFunc
}

// KeepAlive renews the grant until it ends. It returns the context for the work, which
// is cancelled with ErrLeaseLost if a concurrent limit's slot cannot be kept. slotsLost,
// if set, is called then too.
func (g *Grant) KeepAlive(ctx context.Context, slotsLost func()) context.Context {
	var leased, slots bool
	for i := range g.parts {
		p := &g.parts[i]
		leased, slots = leased || p.Ticket.Leased && !p.Ticket.Kept, slots || p.Rule.Kind.Slots
	}
	if g.alive.ctx = ctx; slots {
		var cancel context.CancelCauseFunc
		ctx, cancel = context.WithCancelCause(ctx)
		g.alive.slots = &slotWatch{cancel: cancel, timer: time.AfterFunc(g.engine.Lease, func() {
			if cancel(ErrLeaseLost); slotsLost != nil {
				slotsLost()
			}
		})}
		g.alive.watchSlots(g.parts)
	}
	if leased || g.id != nil { // An ID is open for one lease, whatever its parts.
		g.engine.keepalive.add(g)
	}
	return ctx
}

// watchSlots sets the time at which the work must stop unless its slots are renewed.
func (a *keptAlive) watchSlots(parts []store.Part) {
	if a.slots == nil {
		return
	}
	var end time.Time
	for i := range parts {
		p := &parts[i]
		at := p.Extras().Renewed
		if at.IsZero() || p.Rule.FailOpen && !p.Lost {
			continue
		}
		if !p.Lost {
			at = at.Add(p.Rule.Lease - p.Rule.Lease/ticksPerLease)
		}
		if end.IsZero() || at.Before(end) {
			end = at
		}
	}
	if end.IsZero() {
		a.slots.timer.Stop()
	} else {
		a.slots.timer.Reset(time.Until(end))
	}
}

func (k *keepalive) add(g *Grant) {
	s := &k.shards[rand.Uint32()%uint32(len(k.shards))] //nolint:gosec // it only spreads the load
	g.alive.shard = s
	s.mu.Lock()
	if g.alive.next = s.first; s.first != nil {
		s.first.alive.prev = g
	}
	if s.first = g; !s.ticking {
		s.ticking = true
		k.tickLater(s)
	}
	s.mu.Unlock()
}

// stop does nothing to a grant that was never kept alive.
func (a *keptAlive) stop() {
	if a.slots != nil {
		a.slots.timer.Stop()
		a.slots.cancel(nil)
	}
	s := a.shard
	if s == nil {
		return
	}
	s.mu.Lock()
	if a.next != nil {
		a.next.alive.prev = a.prev
	}
	if a.prev != nil {
		a.prev.alive.next = a.next
	} else {
		s.first = a.next
	}
	a.prev, a.next = nil, nil
	s.mu.Unlock()
}

func (k *keepalive) tickLater(s *keepaliveShard) {
	time.AfterFunc(k.tick, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for g := s.first; g != nil; g = g.alive.next {
			a := &g.alive
			if a.ticks++; a.ticks >= ticksPerRenewal && !a.renewing {
				a.ticks, a.renewing, a.touched = 0, true, true
				go g.renewInBackground()
			}
		}
		if s.ticking = s.first != nil; s.ticking {
			k.tickLater(s)
		}
	})
}

func (g *Grant) renewInBackground() {
	a := &g.alive
	err := g.Renew(context.WithoutCancel(a.ctx)) // The observer is told, and End finds out.
	a.shard.mu.Lock()
	defer a.shard.mu.Unlock()
	if a.renewing = false; errors.Is(err, ErrUnavailable) {
		a.ticks = ticksPerRenewal
	}
}
