package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	targetCallers = 64
	manyTenants   = 10_000
)

// target is a ratio of throughputs to reach, with targetCallers on loopback.
type target struct {
	ours         string
	tenants      int
	against      []string // the fastest of them counts
	atLeast, aim float64
}

var targets = []target{
	{nameDo, 1, []string{nameRedisRate, nameUlule}, 2, 3},
	{nameDo, 1, []string{nameRueidis}, 1, 1.5},
	{nameDo, manyTenants, []string{nameRedisRate, nameUlule}, 1, 2},
	{nameGetOrLoad, 1, []string{nameCacheGet}, 2, 3},
	{nameGetOrLoad, manyTenants, []string{nameCacheGet}, 2, 3},
}

// results holds each contender's samples under one load.
type results map[string][]sample

func (r results) median(name string, figure func(sample) float64) float64 {
	var values []float64
	for _, s := range r[name] {
		values = append(values, figure(s))
	}
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func (r results) speed(name string) float64 {
	return r.median(name, func(s sample) float64 { return s.perSecond })
}

// compare runs the chosen contenders under the chosen loads, and prints the tables.
func compare(ctx context.Context, server *redisproc.Server, opts options) error {
	ctx, closeLinks := context.WithCancel(ctx)
	defer closeLinks()
	chosen := slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return !opts.contenders.MatchString(c.name) })
	if len(chosen) == 0 {
		return fmt.Errorf("no contender matches %q", opts.contenders)
	}
	var db *postgres.Server
	if slices.ContainsFunc(chosen, func(c contender) bool { return c.onPostgres }) {
		var err error
		if db, err = postgres.Start(ctx); err != nil {
			return err
		}
		defer db.Stop()
	}
	fmt.Printf("Medians of %d runs of %v, with pools of %d connections.\n", opts.rounds, opts.duration, opts.pool)

	all := make(map[load]results)
	for _, via := range opts.links {
		a, err := openArena(ctx, via, server, db)
		if err != nil {
			return err
		}
		for _, callers := range opts.callers {
			for _, tenants := range opts.tenants {
				l := load{via, callers, tenants}
				if all[l], err = a.contest(ctx, chosen, l, opts); err != nil {
					return err
				}
				printResults(l, chosen, all[l])
			}
		}
	}
	printTargets(all)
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
	if via == delayed {
		err = checkDelay(ctx, server.Addr, a.redisAddr)
	}
	return a, err
}

// contest lets the contenders take turns, so that a slow spell of the machine hits them all.
func (a arena) contest(ctx context.Context, chosen []contender, l load, opts options) (results, error) {
	tenants := make([]string, l.tenants)
	for i := range tenants {
		tenants[i] = rig.Tenant(i)
	}
	r := make(results)
	for range opts.rounds {
		for _, c := range chosen {
			e := &env{addr: a.redisAddr, pool: opts.pool, tenants: tenants}
			if c.onPostgres {
				e.addr = a.postgresAddr
			}
			s, err := measure(ctx, a.server, c, e, l, opts)
			if err != nil {
				return nil, fmt.Errorf("%s, %v: %w", c.name, l, err)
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
			redisCPU = cell("%.2f", func(s sample) float64 { return s.redisCPU })
		}
		markdown.Row(c.name, fmt.Sprintf("%.0f", r.speed(c.name)), ratio,
			cell("%.0f", func(s sample) float64 { return s.p50 }),
			cell("%.0f", func(s sample) float64 { return s.p99 }),
			cell("%.1f", func(s sample) float64 { return s.allocs }),
			cell("%.0f", func(s sample) float64 { return s.bytes }),
			redisCPU)
	}
}

// printTargets passes over the targets for which a contender or the load was left out.
func printTargets(all map[load]results) {
	var rows [][]string
	for _, t := range targets {
		r := all[load{loopback, targetCallers, t.tenants}]
		if r[t.ours] == nil || slices.ContainsFunc(t.against, func(name string) bool { return r[name] == nil }) {
			continue
		}
		var fastest float64
		for _, name := range t.against {
			fastest = max(fastest, r.speed(name))
		}
		ratio, verdict := r.speed(t.ours)/fastest, "missed"
		switch {
		case ratio >= t.aim:
			verdict = "aim met"
		case ratio >= t.atLeast:
			verdict = "met"
		}
		rows = append(rows, []string{
			t.ours + ", " + plural(t.tenants, "tenant"), strings.Join(t.against, " or "),
			fmt.Sprintf("%.2fx", ratio), fmt.Sprintf("%gx", t.atLeast), fmt.Sprintf("%gx", t.aim), verdict,
		})
	}
	if len(rows) > 0 {
		markdown.Heading(fmt.Sprintf("Targets, at %d callers on loopback", targetCallers), "work", "against the faster of", "ratio", "at least", "aim", "verdict")
	}
	for _, row := range rows {
		markdown.Row(row...)
	}
}
