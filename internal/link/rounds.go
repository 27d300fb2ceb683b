package link

import (
	"runtime"
	"runtime/metrics"
	"time"
)

const (
	roundsPerTimeout = 16

	// maxRunnable is how many goroutines may be waiting for each processor in a
	// process that keeps up with its work.
	maxRunnable = 16
)

// rounds measures a wait by the chances that the process has had to read a reply.
// A round is a sixteenth of the timeout and then one pass through the scheduler.
// In an idle process, rounds and time agree. In an overloaded one a timer fires
// long before the goroutine that would read a reply gets to run.
type rounds struct {
	ticker *time.Ticker
	yield  func() (keepsUp bool)
}

func (l *Link) newRounds() rounds {
	return rounds{time.NewTicker(l.timeout / roundsPerTimeout), l.yield}
}

func (r rounds) stop() { r.ticker.Stop() }

// next waits out one round. It reports whether the round counts, and whether done
// is still open.
func (r rounds) next(done <-chan struct{}) (counts, open bool) {
	select {
	case <-done:
		return false, false
	case <-r.ticker.C:
		return r.yield(), true
	}
}

// yield lets other goroutines run, and reports whether the process keeps up.
// Gosched alone does not show that: it comes back through the global queue, and
// so overtakes the goroutines in a processor's own queue if that is long.
func yield() (keepsUp bool) {
	runtime.Gosched()
	samples := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}, {Name: "/sched/gomaxprocs:threads"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() <= maxRunnable*samples[1].Value.Uint64()
}
