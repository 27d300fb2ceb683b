package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// exampleService is a limiter in front of a table.
type exampleService struct {
	*rediscaps.CountLimiter
	table *capstest.Table
}

func newExampleService(cfg rediscaps.CountConfig) (service exampleService, stop func()) {
	rdb, stop := exampleRedis()
	table := capstest.NewTable(cfg.Limits...)
	cfg.Counter, cfg.Timeout = table.Counter, time.Minute
	limiter, err := rediscaps.NewCountLimiter(rdb, cfg)
	if err != nil {
		log.Fatal(err)
	}
	return exampleService{limiter, table}, stop
}

func (s exampleService) create(req rediscaps.Request) error {
	return s.Do(context.Background(), req, s.table.Create(req))
}

// A plan is several limits. A request is charged to all that apply, or to none.
func Example_severalLimits() {
	service, stop := newExampleService(rediscaps.CountConfig{Limits: []rediscaps.Limit{
		{Namespace: "shop", Name: "projects", Max: 100},
		{Namespace: "shop", Name: "per-user", Max: 10, Variables: []string{"user"}},
		{Namespace: "shop", Name: "gpus", Max: 3, Conditions: []rediscaps.Condition{rediscaps.Equals("kind", "gpu")}},
		{Namespace: "shop", Name: "creates", Max: 15, Window: time.Hour},
		{Namespace: "shop", Name: "system", Max: 10_000, Global: true},
	}})
	defer stop()

	ann, bob := rediscaps.For("acme").With("user", "ann"), rediscaps.For("acme").With("user", "bob")
	for _, req := range []rediscaps.Request{
		ann.With("kind", "gpu").N(3),
		bob.With("kind", "gpu"),
		ann.With("kind", "cpu").N(7),
		ann.With("kind", "cpu"),
		bob.With("kind", "cpu").N(6),
	} {
		err := service.create(req)
		if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok {
			fmt.Println(rediscaps.StatusCode(err), refusal.Counter.Key.Limit)
		} else {
			fmt.Println(rediscaps.StatusCode(err))
		}
	}
	// Output:
	// 200
	// 402 gpus
	// 200
	// 402 per-user
	// 429 creates
}

// A limit in shadow shows whom it would refuse, before it refuses anyone.
func Example_shadow() {
	limit := rediscaps.Limit{Namespace: "shop", Name: "projects", Max: 2, Shadow: true}
	service, stop := newExampleService(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{limit},
		Observer: func(_ context.Context, e rediscaps.Event) {
			if e.Outcome == rediscaps.OutcomeShadowRefused {
				fmt.Println("would refuse:", e.Counter.Key)
			}
		},
	})
	defer stop()
	fmt.Println(service.create(rediscaps.For("acme").N(3)))

	limit.Shadow = false
	if err := service.SetLimits([]rediscaps.Limit{limit}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(service.create(rediscaps.For("acme")))
	// Output:
	// would refuse: "projects" in "shop" for tenant "acme"
	// <nil>
	// rediscaps: limit exceeded: "projects" in "shop" for tenant "acme": 3 of 2 used, 1 requested
}

// A config file is reloaded while the limiter serves. A bad one changes nothing.
func ExampleParseLimits() {
	projects, _, stop := exampleProjects(10)
	defer stop()
	reload := func(file string) error {
		limits, err := rediscaps.ParseLimits([]byte(file))
		if err != nil {
			return err
		}
		return projects.SetLimits(limits)
	}

	fmt.Println(reload(`[{"namespace": "shop", "name": "projects", "max": 50}]`))
	fmt.Println(reload(`[{"namespace": "shop", "name": "projects"}]`))
	fmt.Println(projects.Available(context.Background(), rediscaps.For("acme")))
	// Output:
	// <nil>
	// rediscaps: misconfigured: Limits[0]: "projects": field "max" is missing
	// 50 <nil>
}

// exampleTenants has three tenants, with 9, 2 and 5 of 10 projects.
func exampleTenants() (service exampleService, stop func()) {
	service, stop = newExampleService(rediscaps.CountConfig{Limits: []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 10}}})
	for tenant, n := range map[string]int64{"acme": 9, "bolt": 2, "cobalt": 5} {
		if err := service.create(rediscaps.For(tenant).N(n)); err != nil {
			log.Fatal(err)
		}
	}
	return service, stop
}

func ExampleCountLimiter_List() {
	projects, stop := exampleTenants()
	defer stop()

	var halfFull []string
	for counter, err := range projects.List(context.Background()) {
		if err != nil {
			log.Fatal(err)
		}
		if counter.Used >= counter.Available() {
			halfFull = append(halfFull, counter.Key.Tenant)
		}
	}
	slices.Sort(halfFull)
	fmt.Println(halfFull)
	// Output:
	// [acme cobalt]
}

func ExampleCountLimiter_AdminHandler() {
	projects, stop := exampleTenants()
	defer stop()
	operators := http.NewServeMux() // Serve it only where operators can reach it.
	operators.Handle("/caps/", projects.AdminHandler())

	response := httptest.NewRecorder()
	operators.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/caps/counters?tenant=acme", nil))
	fmt.Print(response.Body)
	// Output:
	// {"counters":[{"key":{"namespace":"shop","limit":"projects","tenant":"acme"},"max":10,"used":9,"reserved":0,"available":1}]}
}

// Support gives one user the day's invitations back.
func ExampleCountLimiter_Reset() {
	invites, stop := newExampleService(rediscaps.CountConfig{Limits: []rediscaps.Limit{
		{Namespace: "shop", Name: "invites", Max: 5, Window: 24 * time.Hour, Variables: []string{"user"}},
	}})
	defer stop()
	ann := rediscaps.For("acme").With("user", "ann")
	fmt.Println(rediscaps.StatusCode(invites.create(ann.N(5))), rediscaps.StatusCode(invites.create(ann)))

	key := rediscaps.Key{Namespace: "shop", Limit: "invites", Tenant: "acme"}.With("user", "ann")
	if err := invites.Reset(context.Background(), key); err != nil {
		log.Fatal(err)
	}
	fmt.Println(rediscaps.StatusCode(invites.create(ann)))
	// Output:
	// 200 429
	// 200
}

func ExampleEvent_Crossed() {
	service, stop := newExampleService(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 10}},
		Observer: func(_ context.Context, e rediscaps.Event) {
			if c := e.Counter; e.Crossed(0.8) && !e.Shadow {
				fmt.Printf("mail to %s: %d of %d %s used\n", c.Key.Tenant, c.Used+c.Reserved, c.Max, c.Key.Limit)
			}
		},
	})
	defer stop()
	for range 10 {
		if err := service.create(rediscaps.For("acme")); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// mail to acme: 8 of 10 projects used
}
