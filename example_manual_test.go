package rediscaps_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// Each tenant may have as many projects as its plan allows.
func Example_capByPlan() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, table, acme := context.Background(), capstest.NewTable(), rediscaps.For("acme")
	insertProject := table.Create(acme)
	countProjects := func(ctx context.Context, tenant string) (int64, error) {
		return table.Counter(ctx, rediscaps.Key{Tenant: tenant})
	}
	planOf := func(context.Context, string) (string, error) { return "free", nil }

	projects, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 3}},
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			return countProjects(ctx, key.Tenant) // SELECT count(*) FROM projects WHERE tenant = $1
		},
		MaxFunc: func(ctx context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
			plan, err := planOf(ctx, key.Tenant)
			if plan == "pro" {
				return 100, err
			}
			return limit.Max, err
		},
	})
	if err != nil {
		log.Fatal(err)
	}

	for range 4 {
		err = projects.Do(ctx, rediscaps.For("acme"), insertProject)
		fmt.Println(rediscaps.StatusCode(err))
	}
	// Output:
	// 200
	// 200
	// 200
	// 402
}

// A call reserves an estimate, and is charged what it really used.
func Example_meteredCalls() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx := context.Background()
	sumTokens := func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return 0, nil }
	callModel := func(context.Context) (tokens int64, err error) { return 1200, nil }

	ai, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "ai", Name: "requests", Max: 60, Window: time.Minute, Sliding: true},
			{Namespace: "ai", Name: "streams", Max: 3, Concurrent: true},
			{Namespace: "ai", Name: "monthly", Max: 1_000_000, Period: rediscaps.Month, Unit: "tokens"},
		},
		SpentFunc: sumTokens, // SELECT coalesce(sum(tokens), 0) FROM usage WHERE tenant = $1 AND at >= $2 AND at < $3
	})
	if err != nil {
		log.Fatal(err)
	}

	req := rediscaps.For("acme").NFor("tokens", 4000).Wait(5 * time.Second)
	err = ai.Do(ctx, req, func(ctx context.Context) error {
		tokens, err := callModel(ctx)
		if err != nil {
			return err
		}
		return ai.Report(ctx, "tokens", tokens)
	})
	if err != nil {
		log.Fatal(err)
	}

	counters, err := ai.Counters(ctx, rediscaps.For("acme"))
	if err != nil {
		log.Fatal(err)
	}
	for _, c := range counters {
		fmt.Println(c.Key.Limit, c.Used, "of", c.Max)
	}
	// Output:
	// requests 1 of 60
	// streams 0 of 3
	// monthly 1200 of 1000000
}

// A service that is one process needs no Redis.
func Example_withoutRedis() {
	ctx := context.Background()

	api, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "api", Name: "requests", Max: 2, Window: time.Minute, Sliding: true}},
	})
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		err := api.Spend(ctx, rediscaps.For("acme"))
		fmt.Println(rediscaps.StatusCode(err))
	}
	// Output:
	// 200
	// 200
	// 429
}
