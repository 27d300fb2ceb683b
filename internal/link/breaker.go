package link

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	probeEvery = 25 * time.Millisecond
	maxProbes  = 32 // left behind on a server that does not answer

	// forgetAfter ends an outage that nobody asks about, and with it the
	// probing. The next call finds out for itself.
	forgetAfter = 5 * time.Second
)

// breaker remembers that a server does not answer, so that only probes wait
// for it.
type breaker struct {
	timeout time.Duration
	probe   func(context.Context) error
	onTrip  func(cause error)

	outage atomic.Pointer[outage]
	probes atomic.Int32
}

type outage struct {
	cause error
	asked atomic.Bool
}

// check returns the cause of the current outage, if there is one.
func (b *breaker) check() error {
	o := b.outage.Load()
	if o == nil {
		return nil
	}
	o.asked.Store(true)
	return o.cause
}

func (b *breaker) trip(cause error) {
	o := &outage{cause: cause}
	if !b.outage.CompareAndSwap(nil, o) {
		return
	}
	if b.onTrip != nil {
		b.onTrip(cause)
	}
	go b.watch(o)
}

// watch probes until the server answers or the outage is forgotten.
func (b *breaker) watch(o *outage) {
	defer b.outage.Store(nil)

	// A probe that is answered late still counts: a frozen server answers all
	// of them the moment it resumes.
	results := make(chan error, maxProbes+1)
	next := time.NewTimer(0)
	defer next.Stop()
	for lastAsked := time.Now(); time.Since(lastAsked) < forgetAfter; {
		select {
		case <-next.C:
			b.launch(results)
			next.Reset(min(b.timeout, time.Second/2))
		case err := <-results:
			if !unanswered(err) && !takesNoWrites(err) || errors.Is(err, redis.ErrClosed) {
				return
			}
			next.Reset(probeEvery)
		}
		if o.asked.Swap(false) {
			lastAsked = time.Now()
		}
	}
}

func (b *breaker) launch(results chan<- error) {
	if b.probes.Load() >= maxProbes {
		return
	}
	b.probes.Add(1)
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), b.timeout)
		defer cancel()
		results <- b.probe(ctx)
		b.probes.Add(-1)
	}()
}
