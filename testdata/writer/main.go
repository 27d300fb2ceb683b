// Command writer leaves every kind of key in a redis-server of its own, and
// prints them as a sample for the format tests. Run it in a checkout of a release:
//
//	go run ./testdata/writer > testdata/format-COMMIT.json
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"regexp"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc"
)

// All durations are long, so that nothing ends while a slow machine reads the sample.
const (
	long = time.Hour
	day  = 24 * time.Hour
)

var (
	ctx    = context.Background()
	anchor = time.Now().Add(-3 * day).Truncate(time.Second)
	acme   = rediscaps.For("acme")
	// A callback that is to be caught running signals here, and never returns.
	running = make(chan struct{})
)

func main() {
	server := must(redisproc.Start("redis-server"))
	defer server.Stop()
	client := redis.NewClient(&redis.Options{Addr: server.Addr})
	writeCounters(client)
	writeBlocks(client)
	writeIDs(client)
	writeCredits(client)
	writeBucket(client)
	writeSizes(client)
	writeCache(client)
	dump(client)
}

func hang() {
	running <- struct{}{}
	select {}
}

func maxFunc(_ context.Context, key rediscaps.Key, limit rediscaps.Limit) (int64, error) {
	if key.Tenant == "vip" {
		return rediscaps.Unlimited, nil
	}
	return 2 * limit.Max, nil
}

func config(limits ...rediscaps.Limit) rediscaps.CountConfig {
	return rediscaps.CountConfig{
		Limits: limits, Lease: long, RefreshEvery: 2 * long, RecheckAfter: long, Timeout: long / 6, CallbackTimeout: long / 6,
		Counter: func(context.Context, rediscaps.Key) (int64, error) { return 2, nil },
	}
}

func work(context.Context) error { return nil }

func writeCounters(client *redis.Client) {
	cfg := config(
		rediscaps.Limit{Namespace: "shop", Name: "projects", Max: 10},
		rediscaps.Limit{Namespace: "shop", Name: "jobs", Max: 5, Concurrent: true},
	)
	cfg.MaxFunc = maxFunc
	shop := must(rediscaps.NewCountLimiter(client, cfg))
	check(shop.Do(ctx, acme.N(3), work))
	check(shop.Release(ctx, acme))
	must(shop.Reserve(ctx, acme.N(2)))
	check(must(shop.Reserve(ctx, acme.N(4))).Extend(ctx))
	must(shop.Reserve(ctx, rediscaps.For("vip")))

	busy := rediscaps.For("{büsy}")
	check(shop.Do(ctx, busy, work))
	cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) { hang(); return 0, nil }
	cfg.Limits = cfg.Limits[:1]
	go must(rediscaps.NewCountLimiter(client, cfg)).Refresh(ctx, busy)
	<-running

	api := must(rediscaps.NewCountLimiter(client, config(
		rediscaps.Limit{Namespace: "api", Name: "daily", Max: 60, Window: day, Variables: []string{"user"}},
		rediscaps.Limit{Namespace: "api", Name: "sliding", Max: 50, Window: day, Sliding: true},
		rediscaps.Limit{Namespace: "api", Name: "everyone", Max: 900, Window: day, Global: true},
	)))
	check(api.Spend(ctx, acme.With("user", "a:n n").N(7)))
	check(api.Spend(ctx, acme.With("user", "a:n n").N(4)))

	plain := must(rediscaps.NewCountLimiter(client, config(
		rediscaps.Limit{Namespace: "ai", Name: "tokens", Max: 1000, Period: rediscaps.Month},
		rediscaps.Limit{
			Namespace: "ai", Name: "large models", Max: 500, Period: rediscaps.Month, Variables: []string{"user"},
			Conditions: []rediscaps.Condition{rediscaps.OneOf("model", "large", "huge")},
		},
	)))
	call := acme.With("user", "ann").With("model", "large")
	check(plain.Spend(ctx, call.With("model", "small").N(100)))
	check(must(plain.Reserve(ctx, call.N(80))).CommitN(ctx, 60))
	must(plain.Reserve(ctx, call.N(10)))
	check(must(plain.Reserve(ctx, call.N(20))).Grow(ctx, 5))

	var table int64
	cfg = config(rediscaps.Limit{Namespace: "billed", Name: "tokens", Max: 1000, Period: rediscaps.Week})
	cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return table, nil }
	cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) { return anchor, nil }
	billed := must(rediscaps.NewCountLimiter(client, cfg))
	check(billed.Spend(ctx, acme.N(50)))
	table = 350 // Of which the limiter has missed 300.
	check(billed.Refresh(ctx, acme))
}

func writeBlocks(client *redis.Client) {
	cfg := config(
		rediscaps.Limit{Namespace: "busy", Name: "rows", Max: 800},
		rediscaps.Limit{Namespace: "busy", Name: "daily", Max: 800, Window: day},
		rediscaps.Limit{Namespace: "busy", Name: "sliding", Max: 800, Window: day, Sliding: true},
	)
	cfg.Prefetch = long / 3
	limiter := must(rediscaps.NewCountLimiter(client, cfg))
	for range 3 {
		check(limiter.Do(ctx, acme, work))
		time.Sleep(200 * time.Millisecond) // Blocks are fetched in the background.
	}
}

func writeIDs(client *redis.Client) {
	named := must(rediscaps.NewCountLimiter(client, config(
		rediscaps.Limit{Namespace: "named", Name: "tokens", Max: 1000, Period: rediscaps.Month},
		rediscaps.Limit{Namespace: "named", Name: "everyone", Max: 9000, Window: day, Global: true},
	)))
	check(named.Spend(ctx, acme.ID("spent:1").N(300)))
	check(named.Record(ctx, acme.ID("recorded").N(7)))
	check(named.Do(ctx, acme.ID("refunded").N(100), work))
	check(named.Refund(ctx, acme.ID("refunded")))
	open := must(named.Reserve(ctx, acme.ID("open").N(50).Lease(day)))
	check(open.Report("tokens", 20))
	check(open.Extend(ctx))
}

func writeCredits(client *redis.Client) {
	now := time.Now()
	credits := []rediscaps.Credit{
		{ID: "ended", Amount: 30, Starts: anchor, Expires: now.Add(2 * time.Second)},
		{ID: "year", Amount: 50, Starts: anchor, Expires: anchor.AddDate(1, 0, 0)},
		{ID: "for ever", Amount: 70, Starts: anchor},
	}
	cfg := config(rediscaps.Limit{Namespace: "credited", Name: "tokens", Max: 100, Period: rediscaps.Month})
	cfg.AnchorFunc = func(context.Context, rediscaps.Key) (time.Time, error) { return anchor, nil }
	cfg.CreditFunc = func(context.Context, rediscaps.Key) ([]rediscaps.Credit, error) { return credits, nil }
	credited, late := must(rediscaps.NewCountLimiter(client, cfg)), rediscaps.For("late")
	check(credited.Spend(ctx, acme.N(110)))
	check(credited.Spend(ctx, late.N(110)))
	held := must(credited.Reserve(ctx, late.N(15)))
	time.Sleep(time.Until(credits[0].Expires.Add(100 * time.Millisecond)))
	check(held.Commit(ctx)) // No recount follows, so it is in the field "closed".
	check(credited.Spend(ctx, acme.N(60)))
	check(credited.Refresh(ctx, acme))
	check(credited.Spend(ctx, acme.N(5)))

	// This ledger comes from the table, and begins after a credit.
	cfg.SpentFunc = func(context.Context, rediscaps.Key, time.Time, time.Time) (int64, error) { return 0, nil }
	credits = []rediscaps.Credit{{ID: "old", Amount: 40, Starts: anchor.AddDate(-1, 0, 0), Expires: anchor.AddDate(0, -6, 0)}}
	check(must(rediscaps.NewCountLimiter(client, cfg)).Spend(ctx, rediscaps.For("replayed")))
}

func writeBucket(client *redis.Client) {
	bucket := must(rediscaps.NewCountLimiter(client, config(
		rediscaps.Limit{Namespace: "bucket", Name: "calls", Max: 86400, Window: day, Refill: true}, // A token a second.
	)))
	check(bucket.Spend(ctx, acme.ID("first").N(500)))
	time.Sleep(2500 * time.Millisecond)
	check(bucket.Spend(ctx, acme.N(1000)))
}

func writeSizes(client *redis.Client) {
	// The second default makes the first one's result the field "other".
	for _, size := range []int64{1000, 3000} {
		sizes := must(rediscaps.NewSizeLimiter(client, rediscaps.SizeConfig{
			Limits: []rediscaps.Limit{{Namespace: "shop", Name: "upload", Max: size}}, MaxFunc: maxFunc, RefreshEvery: 2 * long,
		}))
		check(sizes.Check(ctx, acme, 1))
	}
}

type user struct {
	Name string
	Age  int
}

func writeCache(client *redis.Client) {
	cfg := rediscaps.HashConfig{
		Namespace: "shop", Name: "users", TTL: day, NotFoundTTL: day, Timeout: long / 6, CallbackTimeout: long / 6,
	}
	plain := must(rediscaps.NewHashStore[user](client, cfg))
	cfg.RefreshAfter = 2 * long
	refreshed := must(rediscaps.NewHashStore[user](client, cfg))

	check(refreshed.Set(ctx, "acme", "id/1", user{"Ann", 41}))
	check(plain.Set(ctx, "acme", "due", user{"Bob", 52}))
	check(plain.Set(ctx, "acme", "refreshing", user{"Cy", 63}))
	_, _ = refreshed.GetOrLoad(ctx, "acme", "gone", func(context.Context) (user, error) { return user{}, rediscaps.ErrNotFound })
	for _, id := range []string{"refreshing", "loading"} {
		go refreshed.GetOrLoad(ctx, "acme", id, func(context.Context) (user, error) { hang(); return user{}, nil })
		<-running
	}
}

func dump(client *redis.Client) {
	type key struct {
		TTL    int64             `json:"ttl_ms"`
		Fields map[string]string `json:"fields,omitempty"`
		Value  string            `json:"value,omitempty"`
	}
	sample := struct {
		Server  string         `json:"server"`
		SavedAt time.Time      `json:"saved_at"`
		Anchor  time.Time      `json:"anchor"`
		Keys    map[string]key `json:"keys"`
	}{
		Server:  regexp.MustCompile(`master_replid:(.{8})`).FindStringSubmatch(must(client.Info(ctx, "replication").Result()))[1],
		SavedAt: time.Now().Truncate(time.Second), Anchor: anchor, Keys: make(map[string]key),
	}
	for _, name := range must(client.Keys(ctx, "*").Result()) {
		sample.Keys[name] = key{client.PTTL(ctx, name).Val().Milliseconds(), client.HGetAll(ctx, name).Val(), client.Get(ctx, name).Val()}
	}
	out := json.NewEncoder(os.Stdout)
	out.SetIndent("", "  ")
	check(out.Encode(sample))
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
