package quota

import (
	"math/rand/v2"
	"sync"
	"time"
)

// A lease is renewed after a third of its length. That leaves time for a renewal
// to fail, and be tried again at each later tick.
const (
	ticksPerLease   = 9
	ticksPerRenewal = 3
)

// Keepalive renews the leases of work that is running. Nearly all work ends long
// before that, so it shares a few timers, each of which stops when it has none.
type Keepalive struct {
	Lease  time.Duration
	shards [16]keepaliveShard
}

type keepaliveShard struct {
	mu      sync.Mutex
	first   *Work
	ticking bool
	_       [40]byte // Shards must not share a cache line.
}

// Renewer is work with leases.
type Renewer interface {
	// Renew returns false if it should be tried again soon.
	Renew() (done bool)
}

// Work is a place in a Keepalive, for the caller to embed.
type Work struct {
	renewer    Renewer
	shard      *keepaliveShard
	prev, next *Work
	ticks      int32 // since the last renewal began
	renewing   bool
}

// Start renews until the work's Stop.
func (k *Keepalive) Start(w *Work, renewer Renewer) {
	s := &k.shards[rand.Uint32()%uint32(len(k.shards))] //nolint:gosec // it only spreads the load
	w.renewer, w.shard = renewer, s
	s.mu.Lock()
	if w.next = s.first; w.next != nil {
		w.next.prev = w
	}
	s.first = w
	if !s.ticking {
		s.ticking = true
		k.tickLater(s)
	}
	s.mu.Unlock()
}

// Stop does nothing to work that was never started.
func (w *Work) Stop() {
	s := w.shard
	if s == nil {
		return
	}
	s.mu.Lock()
	if w.next != nil {
		w.next.prev = w.prev
	}
	if w.prev != nil {
		w.prev.next = w.next
	} else {
		s.first = w.next
	}
	w.prev, w.next = nil, nil
	s.mu.Unlock()
}

func (k *Keepalive) tickLater(s *keepaliveShard) {
	time.AfterFunc(k.Lease/ticksPerLease, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for w := s.first; w != nil; w = w.next {
			if w.ticks++; w.ticks >= ticksPerRenewal && !w.renewing {
				w.ticks, w.renewing = 0, true
				go w.renew()
			}
		}
		if s.ticking = s.first != nil; s.ticking {
			k.tickLater(s)
		}
	})
}

func (w *Work) renew() {
	done := w.renewer.Renew()
	w.shard.mu.Lock()
	defer w.shard.mu.Unlock()
	if w.renewing = false; !done {
		w.ticks = ticksPerRenewal
	}
}
