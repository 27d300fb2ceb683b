// Bench compares rediscaps with other limiters and caches, on servers that it starts on loopback.
//
//	go run ./cmd/bench                             # every contender under every load
//	go run ./cmd/bench -callers 64 -links loopback # the loads that have targets
//	go run ./cmd/bench -figures                    # cost at scale, longest script, memory
//	go run ./cmd/bench -contenders '^Do$' -callers 64 -tenants 1 -links loopback -cpuprofile cpu.out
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
	callers, tenants []int
	links            []link
	rounds, pool     int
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
	listVar(&opts.callers, "callers", "numbers of concurrent callers", parseCount)
	listVar(&opts.tenants, "tenants", "numbers of tenants", parseCount)
	listVar(&opts.links, "links", "links to the servers", parseLink)
	flag.IntVar(&opts.rounds, "rounds", 3, "runs of each contender under each load; the median counts")
	flag.IntVar(&opts.pool, "pool", 64, "size of every connection pool")
	flag.DurationVar(&opts.duration, "duration", time.Second, "length of one run")
	flag.StringVar(&opts.cpuProfile, "cpuprofile", "", "write the CPU profile of the last timed run to this `file`")
	figures := flag.Bool("figures", false, "measure cost at scale, the longest script call and memory instead")
	proxyTo := flag.String(proxyFlag, "", "internal: serve as the delaying proxy for this `address`")
	flag.Parse()

	rig.Main(func(ctx context.Context) error {
		if *proxyTo != "" {
			return serveProxy(ctx, *proxyTo)
		}
		if opts.rounds < 1 || opts.pool < 1 || opts.duration <= 0 {
			return errors.New("-rounds, -pool and -duration must be positive")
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
		if *figures {
			return printFigures(ctx, server)
		}
		return compare(ctx, server, opts)
	})
}

func listVar[T any](list *[]T, name, usage string, parse func(string) (T, error)) {
	flag.Func(name, fmt.Sprintf("%s, as a `list` with commas (default %v)", usage, *list), func(text string) error {
		*list = nil
		for field := range strings.SplitSeq(text, ",") {
			value, err := parse(field)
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
