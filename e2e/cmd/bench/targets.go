package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
)

// target is a ratio of throughputs to reach. Without atLeast it is only reported.
type target struct {
	name         string // Targets that belong together share one.
	load         load
	ours         string
	against      []string // the fastest of them counts
	atLeast, aim float64
}

var (
	loneCaller = load{loopback, 1, 1}
	hotTenant  = load{loopback, targetCallers, 1}
	wideLoad   = load{loopback, targetCallers, manyTenants}
)

var targets = []target{
	{"do-hot", hotTenant, nameDo, []string{nameRedisRate, nameUlule}, 2, 3},
	{"do-hot", hotTenant, nameDo, []string{nameRueidis}, 1, 1.5},
	{"do-wide", wideLoad, nameDo, []string{nameRedisRate, nameUlule}, 1, 2},
	{"do-lone", loneCaller, nameDo, []string{nameUlule}, 0, 0},
	{"do-lone", loneCaller, nameDoWindow, []string{nameUlule}, 0, 0},
	{"do-refused", hotTenant, nameDoRefused, []string{nameUluleRefused}, 0, 0},
	{"cache-hot", hotTenant, nameGetOrLoad, []string{nameCacheGet}, 2, 3},
	{"cache-wide", wideLoad, nameGetOrLoad, []string{nameCacheGet}, 2, 3},
}

func (t target) contenders() []string { return append([]string{t.ours}, t.against...) }

// planTargets returns the contests that the matching targets need, with only the matching contenders.
func planTargets(wanted, wantedContenders *regexp.Regexp) (plan []contest, err error) {
	for _, t := range targets {
		for _, name := range t.contenders() {
			if !wanted.MatchString(t.name) || !wantedContenders.MatchString(name) {
				continue
			}
			c, err := contenderNamed(name)
			if err != nil {
				return nil, err
			}
			i := slices.IndexFunc(plan, func(c contest) bool { return c.load == t.load })
			if i < 0 {
				plan = append(plan, contest{t.load, []contender{c}})
			} else if !slices.ContainsFunc(plan[i].contenders, func(c contender) bool { return c.name == name }) {
				plan[i].contenders = append(plan[i].contenders, c)
			}
		}
	}
	if len(plan) == 0 {
		return nil, fmt.Errorf("no target matches %q with a contender that matches %q: see -list", wanted, wantedContenders)
	}
	return plan, nil
}

// printTargets passes over the targets for which a contender or the load was left out. wanted may be nil.
func printTargets(all map[load]results, wanted *regexp.Regexp) {
	var rows [][]string
	for _, t := range targets {
		r := all[t.load]
		if wanted != nil && !wanted.MatchString(t.name) || slices.ContainsFunc(t.contenders(), func(name string) bool { return r[name] == nil }) {
			continue
		}
		var fastest float64
		for _, name := range t.against {
			fastest = max(fastest, r.speed(name))
		}
		ratio := r.speed(t.ours) / fastest
		rows = append(rows, []string{
			t.ours, t.load.String(), strings.Join(t.against, " or "), fmt.Sprintf("%.2fx", ratio), times(t.atLeast), times(t.aim), t.verdict(ratio),
		})
	}
	if len(rows) > 0 {
		markdown.Heading("Targets", "ours", "load", "against the faster of", "ratio", "at least", "aim", "verdict")
	}
	for _, row := range rows {
		markdown.Row(row...)
	}
}

func (t target) verdict(ratio float64) string {
	switch {
	case t.atLeast == 0:
		return ""
	case ratio < t.atLeast:
		return "missed"
	case t.aim > 0 && ratio >= t.aim:
		return "aim met"
	}
	return "met"
}

func times(ratio float64) string {
	if ratio == 0 {
		return ""
	}
	return fmt.Sprintf("%.3gx", ratio)
}

func printNames() {
	markdown.Heading("For -targets", "name", "ours", "load", "against")
	for _, t := range targets {
		markdown.Row(t.name, t.ours, t.load.String(), strings.Join(t.against, " or "))
	}
	markdown.Heading("For -contenders", "name")
	for _, c := range contenders {
		markdown.Row(c.name)
	}
}
