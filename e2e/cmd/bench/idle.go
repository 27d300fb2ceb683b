package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	idleTarget   = "main-idle"
	idleTenants  = 20_000
	mostIdleHeap = 300 // bytes for each tenant
)

// printIdleMemory prints what a tenant costs that has made one Do on a cap, and nothing since.
func printIdleMemory(ctx context.Context, server *redisproc.Server) error {
	markdown.Heading(fmt.Sprintf("Bytes for an idle tenant, over %d", idleTenants), "limiter", "in Redis", "of Go heap", "target")
	for _, c := range []struct {
		name  string
		build limiterBuilder
	}{{nameDo, onRedis}, {namePrefetch, prefetching}, {nameLocal, inProcess}} {
		inRedis, inHeap, err := idleMemory(ctx, server, c.build)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		verdict := "met"
		if inHeap > mostIdleHeap {
			verdict = "missed"
		}
		markdown.Row(c.name, fmt.Sprintf("%.0f", inRedis), fmt.Sprintf("%.0f", inHeap), fmt.Sprintf("%d, %s", mostIdleHeap, verdict))
	}
	return nil
}

func idleMemory(ctx context.Context, server *redisproc.Server, build limiterBuilder) (inRedis, inHeap float64, err error) {
	e := &env{addr: server.Addr, pool: targetCallers}
	limits, err := build(e, e.complete(rediscaps.CountConfig{}, capLimit))
	if err := errors.Join(err, server.Do("FLUSHALL").Err()); err != nil {
		return 0, 0, err
	}
	redisBefore, beforeErr := infoSum(server, "used_memory")
	heapBefore := rig.LiveHeap()
	warmErr := warmCounters(ctx, limits, idleTenants)
	time.Sleep(prefetchWarmUp) // Until then, Prefetch waits to see whether a tenant is busy.
	e.close()                  // The connections' buffers are no part of a tenant.
	heapAfter := rig.LiveHeap()
	redisAfter, afterErr := infoSum(server, "used_memory")
	runtime.KeepAlive(limits)
	if counted := e.sourceReads.Load(); counted != idleTenants {
		err = fmt.Errorf("%d counts were taken for %d tenants", counted, idleTenants)
	}
	return (redisAfter - redisBefore) / idleTenants, float64(heapAfter-heapBefore) / idleTenants, errors.Join(beforeErr, warmErr, afterErr, err)
}
