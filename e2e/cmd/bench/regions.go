package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	busyRate     = 1000 // requests a second in each region
	regionWarmUp = 2 * time.Second

	sharedMax     = 10_000
	regionCallers = 32
	createTime    = 10 * time.Millisecond // Without it the nearest region takes all before the others have a reply.
)

var regionLinks = [...]link{link(time.Millisecond), link(40 * time.Millisecond), link(80 * time.Millisecond)}

// regionSetup is a way to build each region's limiter.
type regionSetup struct {
	name  string
	build limiterBuilder
}

var regionSetups = []regionSetup{{nameDo, onRedis}, {namePrefetch, prefetching}}

// world is one Redis, and the address at which each region reaches it.
type world struct {
	server *redisproc.Server
	addrs  [len(regionLinks)]string
	opts   options
}

// printRegions shows what one tenant gets in regions at several distances from the one Redis that they share.
func printRegions(ctx context.Context, server *redisproc.Server, opts options) error {
	ctx, closeLinks := context.WithCancel(ctx)
	defer closeLinks()
	var setups []regionSetup
	for _, setup := range regionSetups {
		if opts.contenders.MatchString(setup.name) {
			setups = append(setups, setup)
		}
	}
	if len(setups) == 0 {
		return fmt.Errorf("no contender of the regions matches %q", opts.contenders)
	}
	w := world{server: server, opts: opts}
	columns := []string{"contender", "limit", "max", "created"}
	for i, via := range regionLinks {
		var err error
		if w.addrs[i], err = via.open(ctx, server.Addr); err != nil {
			return err
		}
		columns = append(columns, "at "+via.String())
	}

	markdown.Heading(fmt.Sprintf("One tenant with %d requests a second in each region, for %v, in ms", busyRate, opts.duration),
		"contender", "limit", "region", "PING", "p50", "p99", "longest")
	if err := w.each(ctx, setups, roomy, w.printLatency); err != nil {
		return err
	}
	markdown.Heading(fmt.Sprintf("%d callers in each region, each until its first refusal", regionCallers), columns...)
	return w.each(ctx, setups, sharedMax, w.printShares)
}

// deployment is a limiter in each region, and the rows that they have created.
type deployment struct {
	labels   []string
	limiters [len(regionLinks)]*rediscaps.CountLimiter
	rows     atomic.Int64
}

// each measures every setup on a cap and on a window.
func (w world) each(ctx context.Context, setups []regionSetup, room int64, measure func(context.Context, *deployment) error) error {
	for _, setup := range setups {
		for _, kind := range []struct {
			name  string
			limit rediscaps.Limit
		}{{"cap", capLimit}, {"window", windowLimit}} {
			kind.limit.Max = room
			if err := w.deploy(ctx, &deployment{labels: []string{setup.name, kind.name}}, setup.build, kind.limit, measure); err != nil {
				return fmt.Errorf("%s on a %s: %w", setup.name, kind.name, err)
			}
		}
	}
	return nil
}

func (w world) deploy(ctx context.Context, d *deployment, build limiterBuilder, limit rediscaps.Limit, measure func(context.Context, *deployment) error) error {
	if err := w.server.Do("FLUSHALL").Err(); err != nil {
		return err
	}
	e := &env{pool: w.opts.pool, events: new(eventCounter)}
	defer e.close()
	cfg := e.complete(rediscaps.CountConfig{RequireRedis: true}, limit)
	cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) { return d.rows.Load(), nil }
	for i, addr := range w.addrs {
		e.addr = addr
		var err error
		if d.limiters[i], err = build(e, cfg); err != nil {
			return err
		}
		// Connect, so that the far regions are not still doing so when the near one is done.
		if _, err := d.limiters[i].Counters(ctx, rediscaps.For(rig.Tenant(1))); err != nil {
			return err
		}
	}
	return errors.Join(measure(ctx, d), e.events.check())
}

func (d *deployment) create(ctx context.Context, region int, takes time.Duration) error {
	return d.limiters[region].Do(ctx, rediscaps.For(rig.Tenant(0)), func(context.Context) error {
		time.Sleep(takes)
		d.rows.Add(1)
		return nil
	})
}

func (d *deployment) printRow(cells ...string) { markdown.Row(slices.Concat(d.labels, cells)...) }

// printLatency starts requests on a schedule. Callers that waited for their last answer
// would send fewer during a stall, and so hide it from the percentiles.
func (w world) printLatency(ctx context.Context, d *deployment) error {
	var (
		mu        sync.Mutex
		latencies [len(regionLinks)]histogram
	)
	requests, running := errgroup.WithContext(ctx)
	start := time.Now()
	for due := time.Duration(0); due < regionWarmUp+w.opts.duration && running.Err() == nil; due += time.Second / busyRate {
		time.Sleep(due - time.Since(start))
		for region := range regionLinks {
			requests.Go(func() error {
				began := time.Now()
				err := d.create(running, region, 0)
				if took := time.Since(began); due >= regionWarmUp {
					mu.Lock()
					defer mu.Unlock()
					latencies[region].add(took)
				}
				return err
			})
		}
	}
	if err := errors.Join(requests.Wait(), ctx.Err()); err != nil {
		return err
	}
	millis := func(d time.Duration) string { return fmt.Sprintf("%.3f", d.Seconds()*1e3) }
	for region, via := range regionLinks {
		ping, err := pingTime(ctx, w.addrs[region])
		if err != nil {
			return err
		}
		h := &latencies[region]
		d.printRow(via.String(), millis(ping), millis(h.quantile(0.5)), millis(h.quantile(0.99)), millis(h.quantile(1)))
	}
	return nil
}

// printShares fails unless the regions together create exactly the limit.
func (world) printShares(ctx context.Context, d *deployment) error {
	const callers = regionCallers * len(regionLinks)
	var shares [len(regionLinks)]atomic.Int64
	err := rig.Each(ctx, callers, callers, func(ctx context.Context, caller int) error {
		region := caller % len(regionLinks)
		for d.rows.Load() <= sharedMax { // A limiter that never refuses must not run for ever.
			err := d.create(ctx, region, createTime)
			if errors.Is(err, rediscaps.ErrLimitExceeded) {
				break
			}
			if err != nil {
				return err
			}
			shares[region].Add(1)
		}
		return nil
	})
	if err != nil {
		return err
	}
	created := d.rows.Load()
	cells := []string{strconv.Itoa(sharedMax), strconv.FormatInt(created, 10)}
	for region := range shares {
		cells = append(cells, strconv.FormatInt(shares[region].Load(), 10))
	}
	d.printRow(cells...)
	if created != sharedMax {
		return fmt.Errorf("the regions created %d under a limit of %d", created, sharedMax)
	}
	return nil
}
