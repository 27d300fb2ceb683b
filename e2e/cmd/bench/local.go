//go:build !released

package main

import "github.com/rediscaps/rediscaps"

const (
	nameLocal       = "Do local"
	nameLocalWindow = "Do local window"
)

func init() {
	contenders = append(contenders,
		contender{name: nameLocal, open: ours{limit: capLimit, build: inProcess}.open},
		contender{name: nameLocalWindow, open: ours{limit: windowLimit, build: inProcess}.open},
	)
	for _, name := range []string{nameLocal, nameLocalWindow} {
		targets = append(targets,
			target{"local-lone", loneCaller, name, []string{nameTimeRate}, 0, 0},
			target{"local-hot", hotTenant, name, []string{nameTimeRate}, 0, 0},
			target{"local-wide", wideLoad, name, []string{nameTimeRate}, 0, 0},
		)
	}
}

func inProcess(_ *env, cfg rediscaps.CountConfig) (*rediscaps.CountLimiter, error) {
	return rediscaps.NewLocalCountLimiter(cfg)
}
