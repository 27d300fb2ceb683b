package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	manyInFlight = 10_000
	mostTenants  = 100_000
	probes       = 2000
)

// lab measures the figures that must not grow with scale.
type lab struct {
	server *redisproc.Server
	admin  *redis.Client
	env    *env
}

func printFigures(ctx context.Context, server *redisproc.Server) error {
	l := lab{server: server, env: &env{addr: server.Addr, pool: targetCallers, events: new(eventCounter)}}
	defer l.env.close()
	l.admin = l.env.goRedis()
	for _, figure := range []func(context.Context) error{l.printReserveCost, l.printLongestScript} {
		if err := figure(ctx); err != nil {
			return err
		}
	}
	return printIdleMemory(ctx, server)
}

// population is a state of Redis: each tenant has a warm counter with some reservations in flight.
type population struct {
	tenants, inFlight int
	room              int64 // slots left on each counter
	lease             time.Duration
}

func (l lab) populate(ctx context.Context, p population) (*rediscaps.CountLimiter, error) {
	// The long ages keep recounts out of the figures, however long it takes to get here.
	cfg := rediscaps.CountConfig{Lease: cmp.Or(p.lease, time.Hour), RefreshEvery: time.Hour, RecheckAfter: time.Hour, RequireRedis: true}
	limits, err := l.env.countLimiter(cfg, int64(p.inFlight)+p.room)
	if err := errors.Join(err, l.admin.FlushAll(ctx).Err()); err != nil {
		return nil, err
	}
	if err := warmCounters(ctx, limits, p.tenants); err != nil {
		return nil, err
	}
	return limits, rig.Each(ctx, targetCallers, p.tenants*p.inFlight, func(ctx context.Context, i int) error {
		_, err := limits.Reserve(ctx, rediscaps.For(rig.Tenant(i%p.tenants)))
		return err
	})
}

func warmCounters(ctx context.Context, limits *rediscaps.CountLimiter, tenants int) error {
	return rig.Each(ctx, targetCallers, tenants, func(ctx context.Context, i int) error {
		return limits.Do(ctx, rediscaps.For(rig.Tenant(i)), createNothing)
	})
}

func (l lab) printReserveCost(ctx context.Context) error {
	markdown.Heading("One caller's Reserve, medians in µs", "tenants", "in flight on each", "granted", "of it in Lua", "refused", "of it in Lua")
	for _, p := range []population{{tenants: 1, inFlight: 10}, {tenants: 1, inFlight: manyInFlight}, {tenants: 1000}, {tenants: mostTenants}} {
		p.room = roomy
		limits, err := l.populate(ctx, p)
		if err != nil {
			return err
		}
		l.env.sourceReads.Store(0)
		row := []string{strconv.Itoa(p.tenants), strconv.Itoa(p.inFlight)}
		for _, probe := range []struct {
			amount int64
			want   error
		}{
			{1, nil},
			{roomy + 1, rediscaps.ErrLimitExceeded}, // one more than is left
		} {
			total, lua, err := l.reserveCost(ctx, limits, p.tenants, probe.amount, probe.want)
			if err != nil {
				return err
			}
			row = append(row, fmt.Sprintf("%.0f", micros(total)), fmt.Sprintf("%.0f", micros(lua)))
		}
		if n := l.env.sourceReads.Load(); n > 0 {
			return fmt.Errorf("%d warm Reserves called Counter", n)
		}
		markdown.Row(row...)
	}
	return nil
}

func (l lab) reserveCost(ctx context.Context, limits *rediscaps.CountLimiter, tenants int, amount int64, want error) (total, lua time.Duration, err error) {
	var totals, luas histogram
	for range probes {
		request := rediscaps.For(rig.Tenant(rand.IntN(tenants))).N(amount)
		if err := l.admin.ConfigResetStat(ctx).Err(); err != nil {
			return 0, 0, err
		}
		start := time.Now()
		reservation, err := limits.Reserve(ctx, request)
		totals.add(time.Since(start))
		if !errors.Is(err, want) {
			return 0, 0, errors.Join(fmt.Errorf("reserving %d had the wrong outcome", amount), err)
		}
		inLua, err := l.scriptTime(ctx)
		if err == nil && want == nil {
			err = reservation.Commit(ctx)
		}
		if err != nil {
			return 0, 0, err
		}
		luas.add(inLua)
	}
	return totals.quantile(0.5), luas.quantile(0.5), nil
}

var scriptStats = regexp.MustCompile(`cmdstat_evalsha:calls=\d+,usec=(\d+)`)

// scriptTime returns the time that Redis has spent in scripts since its statistics were reset.
func (l lab) scriptTime(ctx context.Context) (time.Duration, error) {
	stats, err := l.admin.Info(ctx, "commandstats").Result()
	match := scriptStats.FindStringSubmatch(stats)
	if match == nil {
		return 0, errors.Join(errors.New("no script ran"), err)
	}
	return time.ParseDuration(match[1] + "us")
}

func (l lab) printLongestScript(ctx context.Context) error {
	const shortLease = 2 * time.Second
	type work func(context.Context, *rediscaps.CountLimiter) error
	first := rediscaps.For(rig.Tenant(0))
	flood := func(tenants int) work {
		return func(ctx context.Context, limits *rediscaps.CountLimiter) error {
			_, err := drive(ctx, func(ctx context.Context, tenant int) error {
				return limits.Do(ctx, rediscaps.For(rig.Tenant(tenant)), createNothing)
			}, load{callers: 512, tenants: tenants}, time.Second)
			return err
		}
	}
	recountAfter := func(wait time.Duration) work {
		return func(ctx context.Context, limits *rediscaps.CountLimiter) error {
			time.Sleep(wait)
			if err := limits.Refresh(ctx, first); err != nil {
				return err
			}
			_, err := limits.Counters(ctx, first)
			return err
		}
	}

	// The slow log counts wall time, so the tenth longest shows whether the longest was only preempted.
	markdown.Heading("Longest script calls by SLOWLOG, in µs", "work", "longest", "tenth longest")
	for _, c := range []struct {
		name string
		on   population
		work work
	}{
		{"Do, 512 callers, 1 tenant", population{tenants: 1}, flood(1)},
		{"Do, 512 callers, 10,000 tenants", population{tenants: manyTenants}, flood(manyTenants)},
		{"Do, 512 callers, 10,000 in flight", population{tenants: 1, inFlight: manyInFlight}, flood(1)},
		{"recount, 10,000 in flight", population{tenants: 1, inFlight: manyInFlight}, recountAfter(0)},
		{"recount, 10,000 expired", population{tenants: 1, inFlight: manyInFlight, lease: shortLease}, recountAfter(shortLease)},
	} {
		c.on.room = roomy
		limits, err := l.populate(ctx, c.on)
		if err != nil {
			return err
		}
		calls, err := l.slowScripts(ctx, func() error { return c.work(ctx, limits) })
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		row := []string{c.name}
		for _, rank := range []int{1, 10} {
			cell := "below " + slowLogFrom
			if len(calls) >= rank {
				cell = fmt.Sprintf("%.0f", micros(calls[len(calls)-rank]))
			}
			row = append(row, cell)
		}
		markdown.Row(row...)
	}
	return nil
}

const slowLogFrom = "100" // µs

// slowScripts returns the sorted durations of the script calls that work gets into the slow log.
func (l lab) slowScripts(ctx context.Context, work func() error) (calls []time.Duration, err error) {
	const capacity = 100_000
	if err := errors.Join(
		l.admin.ConfigSet(ctx, "slowlog-log-slower-than", slowLogFrom).Err(),
		l.admin.ConfigSet(ctx, "slowlog-max-len", strconv.Itoa(capacity)).Err(),
		l.admin.SlowLogReset(ctx).Err(),
		work(),
	); err != nil {
		return nil, err
	}
	entries, err := l.admin.SlowLogGet(ctx, capacity).Result()
	for _, entry := range entries {
		if entry.Args[0] == "evalsha" || entry.Args[0] == "eval" {
			calls = append(calls, entry.Duration)
		}
	}
	slices.Sort(calls)
	// The log would count as memory in the next figure.
	return calls, errors.Join(err, l.admin.ConfigSet(ctx, "slowlog-log-slower-than", "-1").Err(), l.admin.SlowLogReset(ctx).Err())
}
