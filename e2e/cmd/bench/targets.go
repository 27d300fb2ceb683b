package main

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/rediscaps/rediscaps/e2e/internal/markdown"
)

// target is a ratio of throughputs to reach. Without reach it is only reported.
type target struct {
	name          string // Targets that belong together share one.
	load          load
	ours, against string
	reach         float64
	observerCost  float64 // the share of reach that an Observer may cost
}

const (
	costOnRedis  = 1.0 / 10
	costInMemory = 1.0 / 3
)

var (
	loneCaller = load{loopback, 1, 1}
	hotTenant  = load{loopback, targetCallers, 1}
	wideLoad   = load{loopback, targetCallers, manyTenants}
)

var targets = []target{
	{"main-hot", hotTenant, nameDo, nameUlule, 2.4, costOnRedis},
	{"main-wide", wideLoad, nameDo, nameUlule, 1.2, costOnRedis},
	{"main-lone", loneCaller, nameDo, nameUlule, 0.25, costOnRedis},
	{"main-block", loneCaller, namePrefetch, nameTimeRate, 0.45, costInMemory},
	{"main-local", wideLoad, nameLocal, nameTimeRate, 0.35, costInMemory},
	{"bucket-hot", hotTenant, nameSpendBucket, nameRedisRate, 2, costOnRedis},
	{"bucket-wide", wideLoad, nameSpendBucket, nameRedisRate, 1.1, costOnRedis},
	reported("budget", hotTenant, nameDoBudget, nameUlule),
	reported("budget", wideLoad, nameDoBudget, nameUlule),
	reported("budget", loneCaller, nameDoBudget, nameUlule),
	{"ids-speed", hotTenant, nameDoBudgetID, nameDoBudget, 0.6, costOnRedis},
	{"ids-speed", wideLoad, nameDoBudgetID, nameDoBudget, 0.6, costOnRedis},
	{"ids-speed", hotTenant, nameSpendBudgetID, nameSpendBudget, 0.6, costOnRedis},
	{"ids-speed", wideLoad, nameSpendBudgetID, nameSpendBudget, 0.6, costOnRedis},

	reported("do-hot", hotTenant, nameDo, nameRueidis),
	reported("do-window", loneCaller, nameDoWindow, nameUlule),
	reported("do-refused", hotTenant, nameDoRefused, nameUluleRefused),
	reported("spend", loneCaller, nameSpend, nameUlule),
	reported("spend", hotTenant, nameSpend, nameUlule),
	reported("spend", wideLoad, nameSpend, nameUlule),
	reported("sliding", hotTenant, nameSpendSliding, nameSpend),
	reported("sliding", wideLoad, nameSpendSliding, nameSpend),
	reported("prefetch-hot", hotTenant, namePrefetch, nameRueidis),
	reported("prefetch-lone", loneCaller, namePrefetch, nameUlule),
	reported("prefetch-1000", load{loopback, targetCallers, 1000}, namePrefetch, nameUlule),
	reported("prefetch-wide", wideLoad, namePrefetch, nameUlule),
	reported("prefetch-window", hotTenant, namePrefetchWindow, nameRueidis),
	reported("prefetch-refused", hotTenant, namePrefetchRefused, nameUluleRefused),
	reported("local-lone", loneCaller, nameLocal, nameTimeRate),
	reported("local-lone", loneCaller, nameLocalWindow, nameTimeRate),
	reported("cache-hot", hotTenant, nameGetOrLoad, nameCacheGet),
	reported("cache-wide", wideLoad, nameGetOrLoad, nameCacheGet),
	reported("cache-page", loneCaller, namePage, nameMGet),
	reported("cache-page", load{loopback, targetCallers, pageTenants}, namePage, nameMGet),
}

func reported(name string, l load, ours, against string) target {
	return target{name: name, load: l, ours: ours, against: against}
}

func (t target) contenders() []string { return []string{t.ours, observed(t.ours), t.against} }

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
	if len(plan) == 0 && !wanted.MatchString(idleTarget) && !wanted.MatchString(storedIDsTarget) {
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
		rows = append(rows, t.row(r))
	}
	if len(rows) > 0 {
		markdown.Heading("Targets", "ours", "load", "against", "ratio", "target", "with an Observer", "target")
	}
	for _, row := range rows {
		markdown.Row(row...)
	}
}

func (t target) row(r results) []string {
	plain, withObserver := r.speed(t.ours)/r.speed(t.against), r.speed(observed(t.ours))/r.speed(t.against)
	return []string{
		t.ours, t.load.String(), t.against,
		fmt.Sprintf("%.3fx", plain), verdict(plain, t.reach),
		fmt.Sprintf("%.3fx", withObserver), verdict(withObserver, t.reach*(1-t.observerCost)),
	}
}

func verdict(ratio, reach float64) string {
	switch {
	case reach == 0:
		return ""
	case ratio < reach:
		return fmt.Sprintf("%.3gx, missed", reach)
	}
	return fmt.Sprintf("%.3gx, met", reach)
}

func printNames() {
	markdown.Heading("For -targets", "name", "ours", "load", "against")
	for _, t := range targets {
		markdown.Row(t.name, t.ours, t.load.String(), t.against)
	}
	markdown.Row(idleTarget, "the memory of an idle tenant", "", "")
	markdown.Row(storedIDsTarget, "the bytes of an ID, and a tenant that has many", "", "")
	markdown.Heading("For -contenders", "name")
	for _, c := range contenders {
		markdown.Row(c.name)
	}
}
