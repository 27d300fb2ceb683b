// This program needs the root module's embedded scripts, and its capstest.
package main

import (
	"context"
	"errors"
	"log"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

func main() {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	table := capstest.NewTable()
	projects, err := rediscaps.NewCountLimiter(redis.NewClient(&redis.Options{Addr: server.Addr()}), rediscaps.CountConfig{
		Limits:       []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 1}},
		Counter:      table.Counter,
		RequireRedis: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	acme := rediscaps.For("acme")
	for _, want := range []error{nil, rediscaps.ErrLimitExceeded} {
		if err := projects.Do(context.Background(), acme, table.Create(acme)); !errors.Is(err, want) {
			log.Fatalf("got %v, want %v", err, want)
		}
	}
}
