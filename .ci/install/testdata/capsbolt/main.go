// This program has capsbolt keep a window through a restart.
package main

import (
	"context"
	"errors"
	"log"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsbolt"
)

func spend() error {
	journal, err := capsbolt.Open("limits.db")
	if err != nil {
		return err
	}
	defer journal.Close()
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 1, Window: time.Hour}},
		Journal: journal,
	})
	if err != nil {
		return err
	}
	return limiter.Spend(context.Background(), rediscaps.For("acme"))
}

func main() {
	if first, second := spend(), spend(); first != nil || !errors.Is(second, rediscaps.ErrLimitExceeded) {
		log.Fatalf("the first call gave %v, and the second %v", first, second)
	}
}
