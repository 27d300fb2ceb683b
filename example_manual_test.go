package rediscaps_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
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
	planOf := func(context.Context, string) (string, error) { return "", nil }

	projects, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 3, Plans: map[string]int64{"pro": 100}}},
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			return countProjects(ctx, key.Tenant) // SELECT count(*) FROM projects WHERE tenant = $1
		},
		PlanFunc: planOf, // SELECT plan FROM tenants WHERE name = $1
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

// A request takes 1 from every limit, so one that is for a single cap starts from N(0).
func Example_severalKindsOfCap() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, projects, members := context.Background(), capstest.NewTable(), capstest.NewTable()
	countProjects, insertProject := projects.Counter, projects.Create(rediscaps.For("acme"))
	countMembers, insertMember := members.Counter, members.Create(rediscaps.For("acme"))

	plan, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "shop", Name: "projects", Max: 3},
			{Namespace: "shop", Name: "seats", Max: 1},
		},
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			if key.Limit == "seats" {
				return countMembers(ctx, key)
			}
			return countProjects(ctx, key)
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	project := rediscaps.For("acme").N(0).NFor("projects", 1)
	seat := rediscaps.For("acme").N(0).NFor("seats", 1)

	fmt.Println(plan.Do(ctx, seat, insertMember))
	fmt.Println(plan.Do(ctx, project, insertProject)) // It needs no seat.

	// Without N(0), the project asks for a seat too.
	fmt.Println(plan.Do(ctx, rediscaps.For("acme").NFor("projects", 1), insertProject))
	// Output:
	// <nil>
	// <nil>
	// rediscaps: limit exceeded: "seats" in "shop" for tenant "acme": 1 of 1 used, 1 requested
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

// A body of more than 10 MiB never reaches the handler.
func Example_uploadSize() {
	rdb, stop := exampleRedis()
	defer stop()
	mux := http.NewServeMux()
	tenantOf := func(r *http.Request) (rediscaps.Request, error) { return rediscaps.For(r.PathValue("tenant")), nil }
	storeFile := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) })

	fileSize, err := rediscaps.NewSizeLimiter(rdb, rediscaps.SizeConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "file", Max: 10 << 20}},
	})
	if err != nil {
		log.Fatal(err)
	}
	mux.Handle("POST /{tenant}/files", fileSize.Middleware(tenantOf)(storeFile))

	for _, size := range []int{10 << 20, 10<<20 + 1} {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/acme/files", strings.NewReader(strings.Repeat("x", size))))
		fmt.Println(w.Code)
	}
	// Output:
	// 201
	// 413
}

// Read through the cache, and delete the entry after each write to the database.
func Example_cache() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, row := context.Background(), User{Name: "Ann"}
	readUser := func(context.Context) (User, error) { return row, nil }
	renameUser := func() { row.Name = "Anna" }

	users, err := rediscaps.NewHashStore[User](rdb, rediscaps.HashConfig{Namespace: "shop", Name: "users", TTL: time.Hour})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(users.GetOrLoad(ctx, "acme", "1", readUser)) // readUser returns rediscaps.ErrNotFound if there is none.

	renameUser()
	fmt.Println(users.Delete(ctx, "acme", "1"))

	fmt.Println(users.GetOrLoad(ctx, "acme", "1", readUser))
	// Output:
	// {Ann} <nil>
	// <nil>
	// {Anna} <nil>
}
