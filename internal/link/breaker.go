package link

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	probeEvery = 25 * time.Millisecond

	// forgetAfter ends an outage that nobody asks about, and with it the
	// probing. The next call finds out for itself.
	forgetAfter = 5 * time.Second
)

// breaker remembers that a server is down, so that only probes wait for it.
type breaker struct {
	timeout   time.Duration
	recovered func(context.Context) bool
	onTrip    func(cause error)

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
	go b.awaitRecovery(o)
}

// awaitRecovery probes until the server answers or the outage is forgotten.
func (b *breaker) awaitRecovery(o *outage) {
	defer b.outage.Store(nil)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	// A probe that is answered late still counts: a frozen server answers all
	// of them the moment it resumes.
	results := make(chan bool)
	next := time.NewTimer(0)
	defer next.Stop()
	for lastAsked := time.Now(); time.Since(lastAsked) < forgetAfter; {
		select {
		case <-next.C:
			b.launchProbe(ctx, results)
			next.Reset(min(b.timeout, time.Second/2))
		case recovered := <-results:
			if recovered {
				return
			}
			next.Reset(probeEvery)
		}
		if o.asked.Swap(false) {
			lastAsked = time.Now()
		}
	}
}

func (b *breaker) launchProbe(ctx context.Context, results chan<- bool) {
	if b.probes.Load() >= maxProbes {
		return
	}
	b.probes.Add(1)
	go func() {
		defer b.probes.Add(-1)
		select {
		case results <- b.recovered(ctx):
		case <-ctx.Done():
		}
	}()
}
