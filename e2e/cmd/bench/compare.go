package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	targetCallers = 64
	manyTenants   = 10_000
)

// results holds each contender's samples under one load.
type results map[string][]sample

func (r results) median(name string, figure func(sample) float64) float64 {
	var values []float64
	for _, s := range r[name] {
		values = append(values, figure(s))
	}
	return median(values)
}

func median(values []float64) float64 {
	values = slices.Sorted(slices.Values(values))
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func (r results) speed(name string) float64 {
	return r.median(name, func(s sample) float64 { return s.perSecond })
}

// contest is some contenders under one load.
type contest struct {
	load
	contenders []contender
}

// plan returns the contests that the flags ask for.
func (opts options) plan() (plan []contest, err error) {
	if opts.targets != nil {
		return planTargets(opts.targets, opts.contenders)
	}
	chosen := slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return !opts.contenders.MatchString(c.name) })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no contender matches %q: see -list", opts.contenders)
	}
	for _, via := range opts.links {
		for _, callers := range opts.callers {
			for _, tenants := range opts.tenants {
				plan = append(plan, contest{load{via, callers, tenants}, chosen})
			}
		}
	}
	return plan, nil
}

func (c contest) needsPostgres() bool {
	return slices.ContainsFunc(c.contenders, func(c contender) bool { return c.onPostgres })
}

func contenderNamed(name string) (contender, error) {
	i := slices.IndexFunc(contenders, func(c contender) bool { return c.name == name })
	if i < 0 {
		return contender{}, fmt.Errorf("there is no contender %q", name)
	}
	return contenders[i], nil
}

// compare runs the chosen contenders under the chosen loads, and prints the tables.
func compare(ctx context.Context, server *redisproc.Server, opts options) error {
	ctx, closeLinks := context.WithCancel(ctx)
	defer closeLinks()
	plan, err := opts.plan()
	if err != nil {
		return err
	}
	var db *postgres.Server
	if slices.ContainsFunc(plan, contest.needsPostgres) {
		if db, err = postgres.Start(ctx); err != nil {
			return err
		}
		defer db.Stop()
	}
	fmt.Printf("Medians of %s of %v, with pools of %d connections.\n", plural(opts.rounds, "run"), opts.duration, opts.pool)

	all := make(map[load]results)
	var a arena
	for i, c := range plan {
		if i == 0 || c.link != plan[i-1].link {
			if a, err = openArena(ctx, c.link, server, db); err != nil {
				return err
			}
		}
		if all[c.load], err = a.run(ctx, c, opts); err != nil {
			return err
		}
		printResults(c.load, c.contenders, all[c.load])
	}
	printTargets(all, opts.targets)
	if opts.targets != nil && opts.targets.MatchString(storedIDsTarget) {
		if err := printStoredIDs(ctx, server, opts); err != nil {
			return err
		}
	}
	if opts.targets != nil && opts.targets.MatchString(idleTarget) {
		return printIdleMemory(ctx, server)
	}
	return nil
}

// arena is the servers as seen over one link.
type arena struct {
	server                  *redisproc.Server
	redisAddr, postgresAddr string
}

func openArena(ctx context.Context, via link, server *redisproc.Server, db *postgres.Server) (a arena, err error) {
	a.server = server
	if a.redisAddr, err = via.open(ctx, server.Addr); err != nil {
		return a, err
	}
	if db != nil {
		if a.postgresAddr, err = via.open(ctx, db.Addr); err != nil {
			return a, err
		}
	}
	if via != loopback {
		err = via.checkDelay(ctx, server.Addr, a.redisAddr)
	}
	return a, err
}

// run lets the contenders take turns, so that a slow spell of the machine hits them all.
func (a arena) run(ctx context.Context, game contest, opts options) (results, error) {
	tenants := make([]string, game.tenants)
	for i := range tenants {
		tenants[i] = rig.Tenant(i)
	}
	r := make(results)
	for range opts.rounds {
		for i, c := range game.contenders {
			e := &env{addr: a.redisAddr, pool: opts.pool, tenants: tenants}
			if c.observed {
				e.events = new(eventCounter)
			}
			if c.onPostgres {
				e.addr = a.postgresAddr
			}
			opts := opts
			if i > 0 {
				opts.cpuProfile = ""
			}
			s, err := measure(ctx, a.server, c, e, game.load, opts)
			if err != nil {
				return nil, fmt.Errorf("%s, %v: %w", c.name, game.load, err)
			}
			r[c.name] = append(r[c.name], s)
		}
	}
	return r, nil
}

func (l load) String() string {
	return fmt.Sprintf("%s, %s, %s", plural(l.callers, "caller"), plural(l.tenants, "tenant"), l.link)
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

func printResults(l load, chosen []contender, r results) {
	markdown.Heading(l.String(), "contender", "ops/s", "ours / this", "p50 µs", "p99 µs", "allocs/op", "B/op", "Redis µs/op")
	for _, c := range chosen {
		cell := func(format string, figure func(sample) float64) string {
			return fmt.Sprintf(format, r.median(c.name, figure))
		}
		ratio, redisCPU := "", ""
		if _, ran := r[c.rivalOf]; ran {
			ratio = fmt.Sprintf("%.2fx", r.speed(c.rivalOf)/r.speed(c.name))
		}
		if !c.onPostgres {
			redisCPU = cell("%.3f", func(s sample) float64 { return s.redisCPU })
		}
		markdown.Row(c.name, fmt.Sprintf("%.0f", r.speed(c.name)), ratio,
			cell("%.1f", func(s sample) float64 { return s.p50 }),
			cell("%.1f", func(s sample) float64 { return s.p99 }),
			cell("%.1f", func(s sample) float64 { return s.allocs }),
			cell("%.0f", func(s sample) float64 { return s.bytes }),
			redisCPU)
	}
}
