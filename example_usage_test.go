package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps"
)

// exampleLimiter keeps the given limits in this process.
func exampleLimiter(limits ...rediscaps.Limit) *rediscaps.CountLimiter {
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: limits})
	if err != nil {
		log.Fatal(err)
	}
	return limiter
}

// A service that is one process needs no Redis.
func ExampleNewLocalCountLimiter() {
	rows := int64(2) // It stands in for your database.
	projects, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 3}},
		Counter: func(context.Context, rediscaps.Key) (int64, error) { return rows, nil },
	})
	if err != nil {
		log.Fatal(err)
	}

	for range 2 {
		fmt.Println(projects.Do(context.Background(), rediscaps.For("acme"), func(context.Context) error {
			rows++
			return nil
		}))
	}
	// Output:
	// <nil>
	// rediscaps: limit exceeded: "projects" in "shop" for tenant "acme": 3 of 3 used, 1 requested
}

func ExampleNewLocalSizeLimiter() {
	uploads, err := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "upload", Max: 1024}},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(rediscaps.StatusCode(uploads.Check(context.Background(), rediscaps.For("acme"), 2000)))
	// Output: 413
}

// A plain rate limit: two calls in any minute.
func ExampleCountLimiter_Spend() {
	calls := exampleLimiter(rediscaps.Limit{Namespace: "api", Name: "calls", Max: 2, Window: time.Minute, Sliding: true})
	for range 3 {
		fmt.Println(rediscaps.StatusCode(calls.Spend(context.Background(), rediscaps.For("acme"))))
	}
	// Output:
	// 200
	// 200
	// 429
}

// A call reserves an estimate, and is charged what it really used.
func ExampleCountLimiter_Report() {
	ai := exampleLimiter(rediscaps.Limit{Namespace: "ai", Name: "monthly", Max: 1000, Period: rediscaps.Month, Unit: "tokens"})
	ctx, acme := context.Background(), rediscaps.For("acme")

	call := func(estimate, used int64) {
		err := ai.Do(ctx, acme.NFor("tokens", estimate), func(ctx context.Context) error {
			return ai.Report(ctx, "tokens", used) // With the context that Do gave.
		})
		counters, readErr := ai.Counters(ctx, acme)
		if readErr != nil {
			log.Fatal(readErr)
		}
		fmt.Println(rediscaps.StatusCode(err), "used:", counters[0].Used)
	}

	call(900, 100)
	call(10, 2000) // It has been spent, so it is charged even past the limit.
	call(0, 1)
	// Output:
	// 200 used: 100
	// 200 used: 2100
	// 402 used: 2100
}

// What was reported is charged even if the work then fails.
func ExampleReservation_Report() {
	ai := exampleLimiter(rediscaps.Limit{Namespace: "ai", Name: "monthly", Max: 1000, Period: rediscaps.Month, Unit: "tokens"})
	ctx, acme := context.Background(), rediscaps.For("acme")

	stream, err := ai.Reserve(ctx, acme.NFor("tokens", 500))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(stream.Report("tokens", 40), stream.Cancel(ctx)); err != nil {
		log.Fatal(err)
	}
	fmt.Println(ai.Available(ctx, acme))
	// Output: 960 <nil>
}

// One export runs at a time, and the next waits for its turn.
func ExampleRequest_Wait() {
	exports := exampleLimiter(rediscaps.Limit{Namespace: "shop", Name: "exports", Max: 1, Concurrent: true})
	ctx, acme := context.Background(), rediscaps.For("acme")
	export := func(context.Context) error { return nil }

	running, err := exports.Reserve(ctx, acme)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(exports.Do(ctx, acme, export))

	var next sync.WaitGroup
	next.Go(func() { fmt.Println(exports.Do(ctx, acme.Wait(time.Minute), export)) })
	if err := running.Commit(ctx); err != nil {
		log.Fatal(err)
	}
	next.Wait()
	// Output:
	// rediscaps: limit exceeded: "exports" in "shop" for tenant "acme": 1 of 1 running, 1 requested
	// <nil>
}

// A budget follows the tenant's billing date, and outlives a loss of Redis's data.
func Example_billingMonth() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")
	var recorded int64 // It stands in for your table of usage.

	exports, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "exports", Max: 2, Period: rediscaps.Month}},
		AnchorFunc: func(context.Context, rediscaps.Key) (time.Time, error) {
			return time.Date(2020, time.March, 12, 9, 30, 0, 0, time.UTC), nil // when the subscription began
		},
		SpentFunc: func(_ context.Context, _ rediscaps.Key, _, _ time.Time) (int64, error) {
			return recorded, nil // SELECT count(*) FROM exports WHERE tenant = $1 AND ended >= $2 AND ended < $3
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	export := func(context.Context) error {
		recorded++
		return nil
	}

	fmt.Println(exports.Do(ctx, acme, export), exports.Do(ctx, acme, export))
	rdb.FlushAll(ctx)
	if refusal, ok := errors.AsType[*rediscaps.LimitError](exports.Do(ctx, acme, export)); ok {
		fmt.Println(refusal.Counter.Used, "used until", refusal.Counter.PeriodEnd.Format("day 2, 15:04"))
	}
	// Output:
	// <nil> <nil>
	// 2 used until day 12, 09:30
}

// With Prefetch, a busy tenant's decisions are made in memory. Drain gives back
// what the process has reserved ahead and not used.
func ExampleCountLimiter_Drain() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")
	cfg := rediscaps.CountConfig{
		Limits:   []rediscaps.Limit{{Namespace: "api", Name: "calls", Max: 100_000, Window: time.Hour}},
		Prefetch: time.Second,
		Timeout:  10 * time.Second,
	}
	calls, err := rediscaps.NewCountLimiter(rdb, cfg)
	if err != nil {
		log.Fatal(err)
	}
	for range 1000 {
		if err := calls.Spend(ctx, acme); err != nil {
			log.Fatal(err)
		}
	}
	if err := calls.Drain(ctx); err != nil { // Before the exit, once the requests have ended.
		log.Fatal(err)
	}

	anotherProcess, err := rediscaps.NewCountLimiter(rdb, cfg)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(anotherProcess.Available(ctx, acme))
	// Output: 99000 <nil>
}

// After a change of plan, RefreshTenant reaches the counter of every user.
func ExampleCountLimiter_RefreshTenant() {
	plan := int64(10)
	keys, stop := newExampleService(rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "api-keys", Variables: []string{"user"}}},
		MaxFunc: func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return plan, nil },
	})
	defer stop()
	ctx, ann := context.Background(), rediscaps.For("acme").With("user", "ann")
	fmt.Println(keys.Available(ctx, ann))

	plan = 2
	if err := keys.RefreshTenant(ctx, "acme"); err != nil {
		log.Fatal(err) // Some counters may have the old plan, so call it again.
	}
	fmt.Println(keys.Available(ctx, ann))
	// Output:
	// 10 <nil>
	// 2 <nil>
}
