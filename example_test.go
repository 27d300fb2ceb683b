package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// exampleRedis stands in for the Redis of a service.
func exampleRedis() (client *redis.Client, stop func()) {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	client = redis.NewClient(&redis.Options{Addr: server.Addr()})
	return client, func() {
		_ = client.Close()
		server.Close()
	}
}

// exampleProjects returns a cap on projects, and the table that it guards.
func exampleProjects(limit int64) (projects *rediscaps.CountLimiter, table *capstest.Table, stop func()) {
	rdb, stop := exampleRedis()
	table = capstest.NewTable()
	projects, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: limit}},
		Counter: table.Counter,
		Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}
	return projects, table, stop
}

func Example() {
	server, err := miniredis.Run() // It stands in for your Redis.
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer func() { _ = rdb.Close() }()

	// The table stands in for your database, where acme already has 100 projects.
	ctx, table := context.Background(), capstest.NewTable()
	countProjects, insertProject := table.Counter, table.Create(rediscaps.For("acme"))
	table.Insert(rediscaps.For("acme").N(100))

	projects, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 100}},
		Counter: countProjects, // SELECT count(*) FROM projects WHERE tenant = $1
	})
	if err != nil {
		log.Fatal(err)
	}

	err = projects.Do(ctx, rediscaps.For("acme"), insertProject)
	fmt.Println(rediscaps.StatusCode(err), err)
	// Output:
	// 402 rediscaps: limit exceeded: "projects" in "shop" for tenant "acme": 100 of 100 used, 1 requested
}

func ExampleCountLimiter_Do() {
	projects, table, stop := exampleProjects(1)
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")

	// A create that fails gives its slot back.
	fmt.Println(projects.Do(ctx, acme, func(context.Context) error { return errors.New("the name is taken") }))
	fmt.Println(projects.Do(ctx, acme, table.Create(acme)))

	err := projects.Do(ctx, acme, table.Create(acme))
	fmt.Println(errors.Is(err, rediscaps.ErrLimitExceeded))
	fmt.Println(rediscaps.Explain(err))
	// Output:
	// the name is taken
	// <nil>
	// true
	// The limit "projects" is reached: 1 of 1 used, 1 requested.
}

func ExampleCountLimiter_Middleware() {
	projects, table, stop := exampleProjects(1)
	defer stop()
	createProject := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		table.Insert(rediscaps.For(r.PathValue("tenant")))
		w.WriteHeader(http.StatusCreated)
	})
	mux := http.NewServeMux()

	tenantOf := func(r *http.Request) (rediscaps.Request, error) {
		return rediscaps.For(r.PathValue("tenant")), nil
	}
	mux.Handle("POST /{tenant}/projects", projects.Middleware(tenantOf)(createProject))

	for range 2 {
		response := httptest.NewRecorder()
		mux.ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/acme/projects", nil))
		fmt.Println(response.Code)
	}
	// Output:
	// 201
	// 402
}

// A hard cap undoes a create for which the limiter could not confirm that there was room.
func ExampleCountLimiter_Reserve() {
	projects, table, stop := exampleProjects(1)
	defer stop()
	acme := rediscaps.For("acme")

	create := func(ctx context.Context) error {
		slot, err := projects.Reserve(ctx, acme)
		if err != nil {
			return err
		}
		defer slot.Cancel(ctx) // It does nothing after Commit.

		table.Insert(acme) // The whole transaction, with its COMMIT.

		if err := slot.Commit(ctx); err != nil { // It is an ErrOverrun.
			ctx := context.WithoutCancel(ctx) // The undo must outlive the caller.
			table.Delete(acme)
			return errors.Join(err, projects.Release(ctx, acme))
		}
		return nil
	}

	fmt.Println(create(context.Background()))
	fmt.Println(errors.Is(create(context.Background()), rediscaps.ErrLimitExceeded))
	// Output:
	// <nil>
	// true
}

// A batch import reserves for all its rows, and commits those that were new.
func ExampleReservation_CommitN() {
	projects, table, stop := exampleProjects(10)
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")

	batch, err := projects.Reserve(ctx, acme.N(8))
	if err != nil {
		log.Fatal(err)
	}
	table.Insert(acme.N(5)) // The other three were duplicates.
	fmt.Println(batch.CommitN(ctx, 5))
	fmt.Println(projects.Available(ctx, acme))
	// Output:
	// <nil>
	// 5 <nil>
}

func ExampleReservation_Extend() {
	projects, table, stop := exampleProjects(10)
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")

	slot, err := projects.Reserve(ctx, acme)
	if err != nil {
		log.Fatal(err)
	}
	for _, step := range []string{"clone", "build"} {
		fmt.Println(step, slot.Extend(ctx)) // Each step gets a whole Lease.
	}
	table.Insert(acme)
	fmt.Println("commit", slot.Commit(ctx))
	// Output:
	// clone <nil>
	// build <nil>
	// commit <nil>
}

func ExampleCountLimiter_Release() {
	projects, table, stop := exampleProjects(3)
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")
	table.Insert(acme.N(3))
	fmt.Println(projects.Available(ctx, acme))

	table.Delete(acme)
	if err := projects.Release(ctx, rediscaps.For("acme")); err != nil {
		log.Print(err) // The delete stands, and a recount frees its slot.
	}
	fmt.Println(projects.Available(ctx, acme))
	// Output:
	// 0 <nil>
	// 1 <nil>
}

func ExampleCountLimiter_Available() {
	projects, table, stop := exampleProjects(100)
	defer stop()
	table.Insert(rediscaps.For("acme").N(42))

	fmt.Println(projects.Available(context.Background(), rediscaps.For("acme")))
	// Output: 58 <nil>
}

func ExampleCountLimiter_Counters() {
	projects, table, stop := exampleProjects(100)
	defer stop()
	table.Insert(rediscaps.For("acme").N(42))

	counters, err := projects.Counters(context.Background(), rediscaps.For("acme"))
	if err != nil {
		log.Fatal(err)
	}
	for _, c := range counters {
		fmt.Printf("%s: %d of %d\n", c.Key.Limit, c.Used, c.Max)
	}
	// Output: projects: 42 of 100
}

// MaxFunc reads the tenant's plan, and Refresh makes a new plan hold at once.
func ExampleCountLimiter_Refresh() {
	rdb, stop := exampleRedis()
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")
	plans := map[string]int64{}

	projects, err := rediscaps.NewCountLimiter(rdb, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 3}},
		Counter: capstest.NewTable().Counter,
		MaxFunc: func(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
			if allowed, ok := plans[key.Tenant]; ok {
				return allowed, nil
			}
			return limit.Max, nil
		},
		Timeout: 10 * time.Second,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(projects.Available(ctx, acme))

	plans["acme"] = 50
	if err := projects.Refresh(ctx, acme); err != nil {
		log.Fatal(err)
	}
	fmt.Println(projects.Available(ctx, acme))
	// Output:
	// 3 <nil>
	// 50 <nil>
}

// An import of unknown length reserves each chunk before it writes it.
func ExampleReservation_Grow() {
	projects, table, stop := exampleProjects(10)
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")

	batch, err := projects.Reserve(ctx, acme.N(0))
	if err != nil {
		log.Fatal(err)
	}
	for batch.Grow(ctx, 4) == nil {
		table.Insert(acme.N(4))
	}
	fmt.Println(batch.Commit(ctx))
	fmt.Println(projects.Available(ctx, acme))
	// Output:
	// <nil>
	// 2 <nil>
}

// An upload takes one file and some bytes, and only the bytes change.
func ExampleReservation_GrowFor() {
	files, stop := newExampleService(rediscaps.CountConfig{Limits: []rediscaps.Limit{
		{Namespace: "shop", Name: "files", Max: 10},
		{Namespace: "shop", Name: "bytes", Max: 1000},
	}})
	defer stop()
	ctx, acme := context.Background(), rediscaps.For("acme")

	upload, err := files.Reserve(ctx, acme.NFor("bytes", 400))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(upload.GrowFor(ctx, "bytes", 400))
	files.table.Insert(acme.NFor("bytes", 650))
	fmt.Println(upload.CommitFor(ctx, map[string]int64{"bytes": 650}))

	counters, err := files.Counters(ctx, acme)
	if err != nil {
		log.Fatal(err)
	}
	for _, c := range counters {
		fmt.Println(c.Key.Limit, c.Used)
	}
	// Unordered output:
	// <nil>
	// <nil>
	// files 1
	// bytes 650
}

// The client gets the status, but never the error's text.
func ExampleWithStatus() {
	err := rediscaps.WithStatus(errors.New("the token has expired"), http.StatusUnauthorized)

	response := httptest.NewRecorder()
	rediscaps.WriteError(response, httptest.NewRequest(http.MethodPost, "/projects", nil), err)
	fmt.Println(response.Code, response.Body)
	// Output: 401 {"type":"about:blank","title":"Unauthorized","status":401}
}

func ExampleSlogObserver() {
	logger := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.LevelKey || a.Key == slog.MessageKey || a.Key == "tenant" {
				return a
			}
			return slog.Attr{} // The rest is left out, to keep the output short.
		},
	}))
	projects, stop := newExampleService(rediscaps.CountConfig{
		Limits:   []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 0, Shadow: true}},
		Observer: rediscaps.SlogObserver(logger),
	})
	defer stop()

	fmt.Println(projects.create(rediscaps.For("acme")))
	// Output:
	// level=INFO msg="rediscaps: a shadow limit would have refused" tenant=acme
	// <nil>
}
