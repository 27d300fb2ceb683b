// Faults breaks Redis, PostgreSQL, the network and the workers under load, and checks the library's
// guarantees against what the database saw. It starts every part itself, on loopback.
//
//	go run ./cmd/faults               # everything
//	go run ./cmd/faults -short        # fewer and shorter faults
//	go run ./cmd/faults -run failover # the scenarios and measurements whose name matches
//	go run ./cmd/faults -run seeded -seed 7 -duration 5m # faults drawn at random, in a row and overlapping
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/e2e/internal/once"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/e2e/internal/stayup"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

type suite struct {
	short    bool
	verbose  bool
	parallel int
	selected regexp.Regexp
	seed     uint64
	duration time.Duration
	failures []error
}

func main() {
	var s suite
	flag.BoolVar(&s.short, "short", false, "run fewer and shorter faults")
	flag.TextVar(&s.selected, "run", regexp.MustCompile(""), "run only what has a name that matches this `regexp`")
	flag.Uint64Var(&s.seed, "seed", 1, "the seed of the first seeded round; each further round has the next")
	flag.DurationVar(&s.duration, "duration", 0, "how long the seeded rounds draw faults for, on each limiter (default 30s, or one round with -short)")
	flag.IntVar(&s.parallel, "parallel", 2, "how many scenarios run at a time")
	flag.BoolVar(&s.verbose, "v", false, "say on standard error when each trial begins a phase")
	isWorker := flag.Bool(worker.Flag, false, "internal: serve as a worker")
	service := flag.String(once.Flag, "", "internal: serve charges with IDs")
	flag.Parse()
	switch {
	case *isWorker:
		rig.Main(worker.Serve)
	case *service != "":
		rig.Main(func(ctx context.Context) error { return once.Serve(ctx, *service) })
	default:
		rig.Main(s.run)
	}
}

func (s *suite) run(ctx context.Context) error {
	if s.duration < 0 || s.duration > longestDuration {
		return fmt.Errorf("-duration is %v, and must be from 0 to %v", s.duration, longestDuration)
	}
	if s.parallel < 1 {
		return fmt.Errorf("-parallel is %d, and must be at least 1", s.parallel)
	}
	duration := 2 * roundLength
	if s.short {
		duration = roundLength
	}
	all := slices.Concat(scenarios, seededRounds(s.seed, cmp.Or(s.duration, duration)))
	chosen := slices.DeleteFunc(all, func(sc scenario) bool { return sc.long && s.short || !s.selected.MatchString(sc.name) })
	checks := slices.DeleteFunc(stayup.Checks(s.short), func(c stayup.Check) bool { return !s.selected.MatchString(c.Name) })
	rounds := slices.DeleteFunc(slices.Clone(idRounds), func(r idRound) bool { return r.long && s.short || !s.selected.MatchString(r.name) })
	if len(chosen)+len(rounds)+len(checks) == 0 {
		return fmt.Errorf("nothing to run matches %q", s.selected.String())
	}
	if err := printSetting(); err != nil {
		return err
	}
	if len(chosen) > 0 {
		if err := s.runScenarios(ctx, chosen); err != nil {
			return err
		}
	}
	if len(rounds) > 0 {
		s.runIDRounds(ctx, rounds)
	}
	if len(checks) > 0 {
		s.runChecks(ctx, checks)
	}
	return errors.Join(append(s.failures, ctx.Err())...)
}

func printSetting() error {
	server, err := redisproc.Start(rig.RedisBinary())
	if err != nil {
		return err
	}
	defer server.Stop()
	setting, err := rig.Setting(server)
	fmt.Println(setting + ".")
	return err
}

// runScenarios runs them in lanes, each with a database of its own, and prints their rows in order.
func (s *suite) runScenarios(ctx context.Context, chosen []scenario) error {
	length := 4 * time.Second
	if s.short {
		length = 1500 * time.Millisecond
	}
	queue := make(chan *queued, len(chosen))
	var all []*queued
	for _, sc := range chosen {
		q := &queued{scenario: sc, done: make(chan struct{})}
		all = append(all, q)
		queue <- q
	}
	close(queue)

	lanes, ctx := errgroup.WithContext(ctx)
	for range min(s.parallel, len(chosen)) {
		lanes.Go(func() error { return runLane(ctx, queue, length, s.verbose) })
	}
	markdown.Heading(fmt.Sprintf("Faults under %d workers: single ones of %v, and schedules", workers, length), resultColumns...)
	for _, q := range all {
		select {
		case <-q.done:
		case <-ctx.Done():
			return lanes.Wait()
		}
		verdict := s.verdict(q.name, q.err)
		if q.habits.Naive && q.err == nil {
			verdict = "caught"
		}
		markdown.Row(slices.Concat([]string{q.name}, q.result.cells(), []string{verdict})...)
	}
	printSummary(all)
	return lanes.Wait()
}

func (s *suite) runChecks(ctx context.Context, checks []stayup.Check) {
	markdown.Heading("Staying up", "check", "figure", "measured", "allowed", "verdict")
	for _, check := range checks {
		figures, err := check.Run(ctx)
		if ctx.Err() != nil {
			return
		}
		for _, f := range figures {
			markdown.Row(check.Name, f.Name, f.Measured, f.Allowed, s.verdict(check.Name, f.Err))
		}
		if err != nil {
			markdown.Row(check.Name, "", "", "", s.verdict(check.Name, err))
		}
	}
}

func (s *suite) verdict(name string, err error) string {
	if err == nil {
		return "ok"
	}
	fmt.Fprintf(os.Stderr, "\nFAIL %s: %v\n\n", name, err) // now, since a run can take hours
	s.failures = append(s.failures, errors.New("FAIL "+name))
	return "**FAIL**"
}
