// Bench compares rediscaps with other limiters and caches, on servers that it starts on loopback.
//
//	go run ./cmd/bench                     # every contender under every load
//	go run ./cmd/bench -targets main       # the ratios that have a target, and the idle heap
//	go run ./cmd/bench -targets .          # all the ratios; -list names them
//	go run ./cmd/bench -targets main-hot -rounds 1 -cpuprofile cpu.out
//	go run ./cmd/bench -contenders '^Do$' -callers 64 -tenants 1 -links loopback
//	go run ./cmd/bench -regions            # one limit in three regions
//	go run ./cmd/bench -figures            # cost at scale, longest script, memory
//	go run ./cmd/bench -purge              # RefreshTenant and PurgeTenant among a million keys
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

type options struct {
	contenders       *regexp.Regexp
	targets          *regexp.Regexp // nil unless the targets choose the contenders and loads
	callers, tenants []int
	links            []link
	rounds, pool     int
	storedIDs        int
	duration         time.Duration
	cpuProfile       string
}

func main() {
	opts := options{
		contenders: regexp.MustCompile(""),
		callers:    []int{1, targetCallers, 512},
		tenants:    []int{1, manyTenants},
		links:      []link{loopback, delayed},
	}
	flag.TextVar(opts.contenders, "contenders", regexp.MustCompile(""), "run only the contenders whose name matches this `regexp`")
	flag.Func("targets", "run the targets whose name matches this `regexp`, each with its own contenders and load", func(text string) (err error) {
		opts.targets, err = regexp.Compile(text)
		return err
	})
	listVar(&opts.callers, "callers", "numbers of concurrent callers", parseCount)
	listVar(&opts.tenants, "tenants", "numbers of tenants", parseCount)
	listVar(&opts.links, "links", "links to the servers, each loopback or a delay", parseLink)
	flag.IntVar(&opts.rounds, "rounds", 3, "runs of each contender under each load; the median counts")
	flag.IntVar(&opts.pool, "pool", 64, "size of every connection pool")
	flag.IntVar(&opts.storedIDs, "ids", 1_000_000, "how many IDs the tenant of "+storedIDsTarget+" has")
	flag.DurationVar(&opts.duration, "duration", time.Second, "length of one run")
	flag.StringVar(&opts.cpuProfile, "cpuprofile", "", "write the CPU profile of the first contender's last timed run to this `file`")
	figures := flag.Bool("figures", false, "measure cost at scale, the longest script call and memory instead")
	regions := flag.Bool("regions", false, "share one limit among three regions instead")
	purge := flag.Bool("purge", false, "measure RefreshTenant and PurgeTenant among a million keys instead")
	list := flag.Bool("list", false, "name the targets and contenders instead")
	proxyTo := flag.String(proxyFlag, "", "internal: serve as the proxy of the first link to this `address`")
	flag.Parse()

	rig.Main(func(ctx context.Context) error {
		switch {
		case flag.NArg() > 0:
			return fmt.Errorf("%q is not a flag: see -help", flag.Arg(0))
		case *list:
			printNames()
			return nil
		case *proxyTo != "":
			return opts.links[0].serveProxy(ctx, *proxyTo)
		}
		if opts.rounds < 1 || opts.pool < 1 || opts.storedIDs < 1 || opts.duration <= 0 {
			return errors.New("-rounds, -pool, -ids and -duration must be positive")
		}
		server, err := redisproc.Start(rig.RedisBinary())
		if err != nil {
			return err
		}
		defer server.Stop()
		setting, err := rig.Setting(server)
		if err != nil {
			return err
		}
		fmt.Println(setting + ".")
		switch {
		case *figures:
			return printFigures(ctx, server)
		case *purge:
			return printPurge(ctx, server)
		case *regions:
			return printRegions(ctx, server, opts)
		}
		return compare(ctx, server, opts)
	})
}

func listVar[T any](list *[]T, name, usage string, parse func(string) (T, error)) {
	flag.Func(name, fmt.Sprintf("%s, as a `list` with commas (default %v)", usage, *list), func(text string) error {
		*list = nil
		for field := range strings.SplitSeq(text, ",") {
			value, err := parse(strings.TrimSpace(field))
			if err != nil {
				return err
			}
			*list = append(*list, value)
		}
		return nil
	})
}

func parseCount(text string) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		return 0, fmt.Errorf("%q is not a positive number", text)
	}
	return n, nil
}
