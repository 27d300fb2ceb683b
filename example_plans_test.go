package rediscaps_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// A monthly allowance for each plan, and a top-up that lasts a year.
func ExampleCreditFunc() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, acme, usage := context.Background(), rediscaps.For("acme"), capstest.NewTable()
	var topUps []rediscaps.Credit
	planOf := func(context.Context, string) (string, error) { return "pro", nil }
	topUpsOf := func(context.Context, rediscaps.Key) ([]rediscaps.Credit, error) { return topUps, nil }
	saveTopUp := func(c rediscaps.Credit) { topUps = append(topUps, c) }
	sumExports := usage.Spent

	exports, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{
			Namespace: "shop", Name: "exports", Period: rediscaps.Month,
			Max: 5, Plans: map[string]int64{"pro": 500},
		}},
		PlanFunc:   planOf,     // SELECT plan FROM tenants WHERE name = $1
		CreditFunc: topUpsOf,   // SELECT id, amount, starts, expires FROM top_ups WHERE tenant = $1
		SpentFunc:  sumExports, // SELECT count(*) FROM exports WHERE tenant = $1 AND at >= $2 AND at < $3
	})
	if err != nil {
		log.Fatal(err)
	}

	now := time.Now()
	saveTopUp(rediscaps.Credit{ID: "payment-1", Amount: 100, Starts: now, Expires: now.AddDate(1, 0, 0)})
	if err := exports.Refresh(ctx, acme); err != nil {
		log.Print(err) // It still holds within RefreshEvery.
	}

	if err := exports.Do(ctx, acme.N(530), usage.Create(acme.N(530))); err != nil {
		log.Fatal(err)
	}
	rdb.FlushAll(ctx) // The tables have all that the balance needs.

	counters, err := exports.Counters(ctx, acme)
	if err != nil {
		log.Fatal(err)
	}
	c := counters[0]
	fmt.Printf("%d of %d used (plan %d, top-ups %d), %d left\n", c.Used, c.Max, c.Max-c.Credit, c.Credit, c.Available())
	// Output:
	// 530 of 600 used (plan 500, top-ups 100), 70 left
}

// A trial of 2 exports in all, which a paid plan lifts.
func Example_trial() {
	ctx, acme, plan := context.Background(), rediscaps.For("acme"), ""
	planOf := func(context.Context, string) (string, error) { return plan, nil }
	sumExports := capstest.NewTable().Spent

	exports, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{
			Namespace: "shop", Name: "trial", Period: rediscaps.Lifetime,
			Max: 2, Plans: map[string]int64{"pro": rediscaps.Unlimited},
		}},
		PlanFunc:  planOf,
		SpentFunc: sumExports, // Without it, a flush gives everybody a new trial.
	})
	if err != nil {
		log.Fatal(err)
	}

	fmt.Println(rediscaps.StatusCode(exports.Spend(ctx, acme.N(2))))
	fmt.Println(rediscaps.StatusCode(exports.Spend(ctx, acme)))
	plan = "pro"
	if err := exports.Refresh(ctx, acme); err != nil {
		log.Fatal(err)
	}
	fmt.Println(rediscaps.StatusCode(exports.Spend(ctx, acme)))
	// Output:
	// 200
	// 402
	// 200
}

// What is left of last month's allowance can be used in this one.
func Example_rollover() {
	const allowance = 100
	allowanceIn := func(string, time.Time) int64 { return allowance }
	signedUp := time.Now().AddDate(-1, 0, 0)
	sumExports := func(_ context.Context, _ rediscaps.Key, _, end time.Time) (int64, error) { //nolint:unparam // it is a SpentFunc
		if end.After(time.Now()) {
			return 0, nil
		}
		return 70, nil // in an earlier month
	}

	rollover := func(ctx context.Context, key rediscaps.Key) ([]rediscaps.Credit, error) {
		year, month, _ := time.Now().UTC().Date()
		start := time.Date(year, month, 1, 0, 0, 0, 0, time.UTC)
		if !signedUp.Before(start) {
			return nil, nil
		}
		lastMonth := start.AddDate(0, -1, 0)
		used, err := sumExports(ctx, key, lastMonth, start)
		return []rediscaps.Credit{{
			ID: start.Format("rollover-2006-01"), Amount: max(0, allowanceIn(key.Tenant, lastMonth)-used),
			Starts: start, Expires: start.AddDate(0, 1, 0),
		}}, err
	}

	exports, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits:    []rediscaps.Limit{{Namespace: "shop", Name: "exports", Max: allowance, Period: rediscaps.Month}},
		SpentFunc: sumExports, CreditFunc: rollover,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(exports.Available(context.Background(), rediscaps.For("acme")))
	// Output:
	// 130 <nil>
}

// 1,000 tokens are included, and up to 4,000 more are billed.
func Example_paidOverage() {
	ctx, acme := context.Background(), rediscaps.For("acme")
	ai, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "ai", Name: "included", Max: 1000, Period: rediscaps.Month, Unit: "tokens", Shadow: true},
			{Namespace: "ai", Name: "ceiling", Max: 5000, Period: rediscaps.Month, Unit: "tokens"},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		fmt.Println(rediscaps.StatusCode(ai.Spend(ctx, acme.NFor("tokens", 2000))))
	}
	counters, err := ai.Counters(ctx, acme)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("overage:", max(0, counters[0].Used-counters[0].Max))
	// Output:
	// 200
	// 200
	// 402
	// overage: 3000
}
