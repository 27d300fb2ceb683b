package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const warmUp = 100 * time.Millisecond

type load struct {
	link             link
	callers, tenants int
}

// operation is the work that is timed. It returns an error unless it did all of it.
type operation func(ctx context.Context, tenant int) error

// sample holds the figures of one run. Times are in microseconds, and costs are per operation.
type sample struct {
	perSecond, p50, p99, allocs, bytes, redisCPU float64
}

// measure runs one contender on an empty server, after it has warmed its keys and connections.
func measure(ctx context.Context, server *redisproc.Server, c contender, e *env, l load, opts options) (sample, error) {
	defer e.close()
	if err := server.Do("FLUSHALL").Err(); err != nil {
		return sample{}, err
	}
	op, err := c.open(ctx, e)
	if err != nil {
		return sample{}, err
	}
	keys := l.tenants
	if c.onPostgres {
		keys = 0
	}
	if err := rig.Each(ctx, opts.pool, max(keys, opts.pool), func(ctx context.Context, i int) error { return op(ctx, i%l.tenants) }); err != nil {
		return sample{}, fmt.Errorf("warming: %w", err)
	}
	if _, err := drive(ctx, op, l, max(warmUp, c.warmUp)); err != nil {
		return sample{}, fmt.Errorf("warming: %w", err)
	}
	e.sourceReads.Store(0)
	runtime.GC()

	if opts.cpuProfile != "" {
		file, err := os.Create(opts.cpuProfile)
		if err != nil {
			return sample{}, err
		}
		defer func() { _ = file.Close() }()
		if err := pprof.StartCPUProfile(file); err != nil {
			return sample{}, err
		}
		defer pprof.StopCPUProfile()
	}
	s, err := timed(ctx, server, op, l, opts.duration)
	if n := e.sourceReads.Load(); n > 0 {
		err = errors.Join(err, fmt.Errorf("%d calls went to the source of truth instead of Redis", n))
	}
	return s, errors.Join(err, e.events.check())
}

func timed(ctx context.Context, server *redisproc.Server, op operation, l load, d time.Duration) (sample, error) {
	var before, after runtime.MemStats
	cpuBefore, err := redisCPU(server)
	if err != nil {
		return sample{}, err
	}
	latencies := make([]histogram, l.callers)
	runtime.ReadMemStats(&before)
	took, err := driveInto(ctx, latencies, op, l.tenants, d)
	runtime.ReadMemStats(&after)
	if err != nil {
		return sample{}, err
	}
	cpuAfter, err := redisCPU(server)
	all := merged(latencies)
	ops := float64(all.count)
	return sample{
		perSecond: ops / took.Seconds(),
		p50:       micros(all.quantile(0.5)),
		p99:       micros(all.quantile(0.99)),
		allocs:    float64(after.Mallocs-before.Mallocs) / ops,
		bytes:     float64(after.TotalAlloc-before.TotalAlloc) / ops,
		redisCPU:  (cpuAfter - cpuBefore) * 1e6 / ops,
	}, err
}

// drive has each caller of the load call op back to back, on random tenants, for about d.
func drive(ctx context.Context, op operation, l load, d time.Duration) (*histogram, error) {
	latencies := make([]histogram, l.callers)
	_, err := driveInto(ctx, latencies, op, l.tenants, d)
	return merged(latencies), err
}

func driveInto(ctx context.Context, latencies []histogram, op operation, tenants int, d time.Duration) (time.Duration, error) {
	start := time.Now()
	err := rig.Each(ctx, len(latencies), len(latencies), func(ctx context.Context, caller int) error {
		// A context of its own, as a request has: callers who select on a shared one contend for its lock.
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		for began := time.Since(start); ; {
			if err := op(ctx, rand.IntN(tenants)); err != nil {
				return err
			}
			ended := time.Since(start)
			latencies[caller].add(ended - began)
			if began = ended; ended >= d {
				return nil
			}
		}
	})
	return time.Since(start), err
}

func merged(parts []histogram) *histogram {
	all := new(histogram)
	for i := range parts {
		all.merge(&parts[i])
	}
	return all
}

// redisCPU returns the seconds of CPU that the server has used.
func redisCPU(server *redisproc.Server) (float64, error) {
	return infoSum(server, "used_cpu_sys", "used_cpu_user")
}

func infoSum(server *redisproc.Server, fields ...string) (sum float64, err error) {
	info, err := server.Info()
	if err != nil {
		return 0, err
	}
	for _, field := range fields {
		value, err := strconv.ParseFloat(info[field], 64)
		if err != nil {
			return 0, fmt.Errorf("INFO field %s: %w", field, err)
		}
		sum += value
	}
	return sum, nil
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
