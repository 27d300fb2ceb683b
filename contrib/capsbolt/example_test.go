package capsbolt_test

import (
	"context"
	"log"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsbolt"
)

func ExampleOpen() {
	journal, err := capsbolt.Open("rediscaps.db")
	if err != nil {
		log.Fatal(err)
	}
	defer journal.Close() //nolint:errcheck // Every write is already on the disk.

	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "exports", Max: 100, Period: rediscaps.Month}},
		Journal: journal,
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := limiter.Spend(context.Background(), rediscaps.For("acme")); err != nil {
		log.Print(err)
	}
}
