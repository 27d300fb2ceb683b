package main

// Faults between the workers and Redis.

import (
	"context"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// The faults that the library must absorb.
var (
	droppedReplies   = proxy.Faults{DropReplies: 0.03}
	delayedCommands  = proxy.Faults{Jitter: 60 * time.Millisecond}
	repeatedCommands = proxy.Faults{Jitter: 5 * time.Millisecond, Repeat: 0.4, RepeatWithin: moment / 2}
)

func setAll(proxies []*proxy.Proxy, f proxy.Faults) func() error {
	return func() error {
		for _, p := range proxies {
			p.Set(f)
		}
		return nil
	}
}

// disturb notes no outage: these faults must be absorbed.
func disturb(f proxy.Faults) heldFault {
	return func(_ context.Context, t *trial, hold func() error) error {
		disturbed, err := span(setAll(t.proxies, f), hold, setAll(t.proxies, proxy.Faults{}))
		if f.Repeat > 0 {
			t.note(func(h *history.History) { h.Repeats = append(h.Repeats, disturbed.Plus(f.RepeatWithin)) })
		}
		return err
	}
}

// disturbSurely fails if the fault left no trace.
func disturbSurely(f proxy.Faults) fault {
	return func(ctx context.Context, t *trial) error {
		return disturb(f)(ctx, t, func() error {
			return t.holdUntil(worker.Orders{}, func() error {
				var dropped, repeated int64
				for _, p := range t.proxies {
					dropped += p.Dropped.Load()
					repeated += p.Repeated.Load()
				}
				if f.DropReplies > 0 && dropped == 0 || f.Repeat > 0 && repeated == 0 {
					return errors.New("the proxies dropped or repeated nothing")
				}
				return nil
			})
		})
	}
}

// delayPastTimeout has commands run after their callers gave up, among others that are in time.
func delayPastTimeout(_ context.Context, t *trial, hold func() error) error {
	const jitter = 4 * history.Timeout // With less, some probe is always in time, and the callers wait on.
	return t.sufferFor(hold, history.Outage{}, setAll(t.proxies, proxy.Faults{Jitter: jitter}), setAll(t.proxies, proxy.Faults{}), pause(jitter))
}

func timeOutSurely(ctx context.Context, t *trial) error {
	return delayPastTimeout(ctx, t, func() error {
		return t.holdUntil(worker.Orders{}, t.some("call that timed out", func(c *history.Create) bool { return c.Fallback }))
	})
}

// cutOff drops all packets of the workers in the first n places, and of any that replace them meanwhile.
func cutOff(n int) heldFault {
	return func(_ context.Context, t *trial, hold func() error) error {
		const generations = 100 // more than a trial has time for
		outage := history.Outage{Failure: history.RedisDown}
		for i := range workers * generations {
			if n < workers && i%workers < n {
				outage.Workers = append(outage.Workers, history.Worker(i+1))
			}
		}
		return t.sufferFor(hold, outage, setAll(t.proxies[:n], proxy.Faults{BlackHole: true}), setAll(t.proxies[:n], proxy.Faults{}))
	}
}
