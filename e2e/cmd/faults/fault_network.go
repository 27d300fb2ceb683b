package main

// Faults between the workers and Redis.

import (
	"context"
	"errors"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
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
func disturb(f proxy.Faults) func(context.Context, *trial) error {
	return func(_ context.Context, t *trial) error {
		if err := inOrder(setAll(t.proxies, f), t.hold, setAll(t.proxies, proxy.Faults{})); err != nil {
			return err
		}
		var dropped, repeated int64
		for _, p := range t.proxies {
			dropped += p.Dropped.Load()
			repeated += p.Repeated.Load()
		}
		if f.DropReplies > 0 && dropped == 0 || f.Repeat > 0 && repeated == 0 {
			return errors.New("the proxies dropped or repeated nothing")
		}
		return nil
	}
}

// delayPastTimeout has commands run after their callers gave up, among others that are in time.
func delayPastTimeout(_ context.Context, t *trial) error {
	const jitter = history.Timeout * 3 / 2
	return errors.Join(
		t.suffer(history.Outage{}, setAll(t.proxies, proxy.Faults{Jitter: jitter}), setAll(t.proxies, proxy.Faults{}), pause(jitter)),
		t.require("call that timed out", func(c *history.Create) bool { return c.Fallback }),
	)
}

func cutOffOneWorker(_ context.Context, t *trial) error {
	link := t.proxies[:1]
	return t.suffer(history.Outage{Failure: history.RedisDown, Workers: []history.Worker{t.workers[0].ID}},
		setAll(link, proxy.Faults{BlackHole: true}), setAll(link, proxy.Faults{}))
}
