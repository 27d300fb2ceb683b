//go:build !released

package main

import (
	"context"
	"log"
	"time"

	"github.com/rediscaps/rediscaps"
)

const (
	namePrefetch        = "Do Prefetch"
	namePrefetchWindow  = "Do Prefetch window"
	namePrefetchRefused = "Do Prefetch refused"

	prefetch = time.Second

	// Blocks grow with the demand seen, so the first ones must have ended before the timing.
	prefetchWarmUp = 2 * prefetch
)

func init() {
	contenders = append(contenders,
		contender{name: namePrefetch, open: ours{limit: capLimit, build: prefetching}.open, warmUp: prefetchWarmUp},
		contender{name: namePrefetchWindow, open: ours{limit: windowLimit, build: prefetching}.open, warmUp: prefetchWarmUp},
		contender{name: namePrefetchRefused, open: flooded(ours{limit: smallWindow, build: prefetching}.open), warmUp: prefetchWarmUp},
	)
	for _, t := range []target{
		{"prefetch-hot", hotTenant, namePrefetch, []string{nameRueidis}, 10, 30},
		{"prefetch-lone", loneCaller, namePrefetch, []string{nameUlule}, 20, 100},
		{"prefetch-1000", load{loopback, targetCallers, 1000}, namePrefetch, []string{nameUlule}, 3, 10},
		{"prefetch-wide", wideLoad, namePrefetch, []string{nameUlule}, 1.5, 5},
	} {
		onWindow := t
		onWindow.name, onWindow.ours = t.name+"-window", namePrefetchWindow
		targets = append(targets, t, target{t.name, t.load, t.ours, []string{nameTimeRate}, 0, 0}, onWindow)
	}
	targets = append(targets, target{"prefetch-refused", hotTenant, namePrefetchRefused, []string{nameUluleRefused}, 20, 100})
	regionSetups = append(regionSetups, regionSetup{namePrefetch, prefetching})
}

func prefetching(e *env, cfg rediscaps.CountConfig) (*rediscaps.CountLimiter, error) {
	cfg.Prefetch = prefetch
	limits, err := onRedis(e, cfg)
	if err != nil {
		return nil, err
	}
	// Otherwise the blocks would be given back during the next contender's run.
	e.closers = append(e.closers, func() {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		if err := limits.Drain(ctx); err != nil {
			log.Println("after the run:", err)
		}
	})
	return limits, nil
}
