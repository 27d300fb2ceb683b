package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

const (
	library    = "github.com/rediscaps/rediscaps"
	sampleFlag = "sample-of"
)

// compareWithReleased lets two builds of this command take turns, one against the released commit and one
// against this tree. Every run is a new process with a new server, so neither inherits a heap.
func compareWithReleased(ctx context.Context, opts options) error {
	plan, err := opts.plan()
	if err != nil {
		return err
	}
	for i := range plan {
		plan[i].contenders = slices.DeleteFunc(slices.Clone(plan[i].contenders), func(c contender) bool { return !c.inRelease })
	}
	if !slices.ContainsFunc(plan, func(c contest) bool { return len(c.contenders) > 0 }) {
		return errors.New("the released commit has none of the chosen contenders")
	}
	dir, err := os.MkdirTemp("", "bench-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	released, today := filepath.Join(dir, "released"), filepath.Join(dir, "today")
	commit, err := buildBoth(ctx, dir, released, today)
	if err != nil {
		return err
	}
	opts.printMethod()

	markdown.Heading(fmt.Sprintf("Against %.7s", commit), "contender", "load", "now / then", "range of the rounds", "ops/s then, now", "allocs/op", "Redis µs/op")
	for _, game := range plan {
		for _, c := range game.contenders {
			r := make(results)
			var ratios []float64
			turns := []string{released, today}
			for round := range opts.rounds {
				for _, binary := range turns {
					s, err := sampleFrom(ctx, binary, c, game.load, opts)
					if err != nil {
						return fmt.Errorf("%s, %s, %v: %w", filepath.Base(binary), c.name, game.load, err)
					}
					r[binary] = append(r[binary], s)
				}
				ratios = append(ratios, r[today][round].perSecond/r[released][round].perSecond)
				slices.Reverse(turns)
			}
			both := func(format string, figure func(sample) float64) string {
				return fmt.Sprintf(format+", "+format, r.median(released, figure), r.median(today, figure))
			}
			markdown.Row(c.name, game.String(),
				fmt.Sprintf("%.2fx", median(ratios)), fmt.Sprintf("%.2f to %.2f", slices.Min(ratios), slices.Max(ratios)),
				both("%.0f", func(s sample) float64 { return s.perSecond }),
				both("%.1f", func(s sample) float64 { return s.allocs }),
				both("%.2f", func(s sample) float64 { return s.redisCPU }))
		}
	}
	return nil
}

// buildBoth builds the two binaries, and returns the released commit. It needs the checkout and its history.
func buildBoth(ctx context.Context, dir, released, today string) (commit string, err error) {
	checkout, err := exec.CommandContext(ctx, "git", "rev-parse", "--show-toplevel").Output()
	if err != nil {
		return "", fmt.Errorf("-released must run inside the git checkout: %w", err)
	}
	e2e := filepath.Join(strings.TrimSpace(string(checkout)), "e2e")
	named, err := os.ReadFile(filepath.Join(e2e, "../.ci/released"))
	if err != nil {
		return "", err
	}
	commit = strings.TrimSpace(string(named))
	archive, modfile := filepath.Join(dir, "source.tar"), filepath.Join(dir, "go.mod")
	for _, command := range [][]string{
		{"git", "-C", "..", "archive", "--prefix=source/", "-o", archive, commit},
		{"tar", "-x", "-f", archive, "-C", dir},
		{"cp", "go.mod", "go.sum", dir},
		{"go", "mod", "edit", "-replace", library + "=" + filepath.Join(dir, "source"), modfile},
		{"go", "build", "-modfile", modfile, "-mod=mod", "-tags", "released", "-o", released, "./cmd/bench"},
		{"go", "build", "-o", today, "./cmd/bench"},
	} {
		cmd := exec.CommandContext(ctx, command[0], command[1:]...)
		cmd.Dir = e2e
		if output, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, output)
		}
	}
	return commit, nil
}

// sampleFrom has another build of this command run printSample.
func sampleFrom(ctx context.Context, binary string, c contender, l load, opts options) (s sample, err error) {
	cmd := exec.CommandContext(ctx, binary, "-"+sampleFlag, c.name,
		"-links", l.link.String(), "-callers", strconv.Itoa(l.callers), "-tenants", strconv.Itoa(l.tenants),
		"-duration", opts.duration.String(), "-pool", strconv.Itoa(opts.pool), "-no-observer="+strconv.FormatBool(opts.noObserver))
	cmd.Stderr = os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) } // so that it stops its server
	output, err := cmd.Output()
	if err != nil {
		return s, err
	}
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	_, err = fmt.Sscan(lines[len(lines)-1], &s.perSecond, &s.allocs, &s.redisCPU)
	return s, err
}

// printSample runs one contender once. Its last line holds the figures.
func printSample(ctx context.Context, server *redisproc.Server, name string, opts options) error {
	c, err := contenderNamed(name)
	if err != nil {
		return err
	}
	a, err := openArena(ctx, opts.links[0], server, nil)
	if err != nil {
		return err
	}
	opts.rounds = 1
	r, err := a.run(ctx, contest{load{opts.links[0], opts.callers[0], opts.tenants[0]}, []contender{c}}, opts)
	if err != nil {
		return err
	}
	s := r[name][0]
	fmt.Println(s.perSecond, s.allocs, s.redisCPU)
	return nil
}
