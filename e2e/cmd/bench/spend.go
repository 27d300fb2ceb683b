//go:build !released

package main

import "github.com/rediscaps/rediscaps"

const (
	nameSpend        = "Spend"
	nameSpendSliding = "Spend sliding"
	nameDoSliding    = "Do sliding"

	// slidingCost is the most that a sliding limit may cost, in fixed ones.
	slidingCost = 1.5
)

func init() {
	sliding := windowLimit
	sliding.Sliding = true
	spend := (*rediscaps.CountLimiter).Spend
	contenders = append(contenders,
		contender{name: nameSpend, open: ours{limit: windowLimit, call: spend}.open},
		contender{name: nameSpendSliding, open: ours{limit: sliding, call: spend}.open},
		contender{name: nameDoSliding, open: ours{limit: sliding}.open},
	)
	targets = append(targets,
		target{"spend-lone", loneCaller, nameSpend, []string{nameUlule}, 0, 0},
		target{"spend-hot", hotTenant, nameSpend, []string{nameUlule}, 3, 0},
		target{"spend-wide", wideLoad, nameSpend, []string{nameUlule}, 1.3, 0},
		target{"sliding-hot", hotTenant, nameSpendSliding, []string{nameSpend}, 1 / slidingCost, 0},
		target{"sliding-hot", hotTenant, nameDoSliding, []string{nameDoWindow}, 1 / slidingCost, 0},
		target{"sliding-wide", wideLoad, nameSpendSliding, []string{nameSpend}, 1 / slidingCost, 0},
		target{"sliding-wide", wideLoad, nameDoSliding, []string{nameDoWindow}, 1 / slidingCost, 0},
	)
}
