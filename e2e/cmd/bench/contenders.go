package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/go-redis/cache/v9"
	"github.com/go-redis/redis_rate/v10"
	"github.com/jackc/pgx/v5"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/ulule/limiter/v3"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"
	"golang.org/x/time/rate"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
)

// roomy is a limit that no run reaches, so that every operation takes the granting path.
const roomy = 1_000_000_000

var errRefused = errors.New("refused below the limit")

type contender struct {
	name       string
	rivalOf    string // the operation of ours that it is compared with
	open       func(context.Context, *env) (operation, error)
	warmUp     time.Duration // if it needs longer than most to reach a steady state
	onPostgres bool
	observed   bool // it is ours, and has an Observer
}

const (
	nameDo              = "Do"
	nameDoBudget        = "Do budget with Report"
	nameDoBudgetID      = "Do budget with Report and ID"
	nameSpendBudget     = "Spend budget"
	nameSpendBudgetID   = "Spend budget with ID"
	nameDoWindow        = "Do window"
	nameDoSliding       = "Do sliding"
	nameDoRefused       = "Do refused"
	nameSpend           = "Spend"
	nameSpendSliding    = "Spend sliding"
	nameSpendBucket     = "Spend token bucket"
	namePrefetch        = "Do Prefetch"
	namePrefetchWindow  = "Do Prefetch window"
	namePrefetchRefused = "Do Prefetch refused"
	nameLocal           = "Do local"
	nameLocalWindow     = "Do local window"
	nameUluleRefused    = "ulule refused"
	nameTimeRate        = "x/time/rate"
	nameNothing         = "empty loop"
	nameRedisRate       = "redis_rate"
	nameUlule           = "ulule"
	nameRueidis         = "rueidis script"
	nameGetOrLoad       = "GetOrLoad"
	nameCacheGet        = "go-redis/cache Get"
	nameCacheOnce       = "go-redis/cache Once"
)

var contenders = slices.Concat(withAndWithoutObserver(ourContenders), rivals)

var ourContenders = []contender{
	{name: nameDo, open: ours{limit: capLimit}.open},
	{name: nameDoBudget, open: ours{limit: budgetLimit, call: doAndReport}.open},
	{name: nameDoBudgetID, open: ours{limit: budgetLimit, call: withID(doAndReport)}.open},
	{name: nameSpendBudget, open: ours{limit: budgetLimit, call: spendTokens}.open},
	{name: nameSpendBudgetID, open: ours{limit: budgetLimit, call: withID(spendTokens)}.open},
	{name: nameDoWindow, open: ours{limit: windowLimit}.open},
	{name: nameDoSliding, open: ours{limit: slidingLimit}.open},
	{name: nameDoRefused, open: flooded(ours{limit: smallWindow}.open)},
	{name: nameSpend, open: ours{limit: windowLimit, call: (*rediscaps.CountLimiter).Spend}.open},
	{name: nameSpendSliding, open: ours{limit: slidingLimit, call: (*rediscaps.CountLimiter).Spend}.open},
	{name: nameSpendBucket, open: ours{limit: bucketLimit, call: (*rediscaps.CountLimiter).Spend}.open},
	{name: namePrefetch, open: ours{limit: capLimit, build: prefetching}.open, warmUp: prefetchWarmUp},
	{name: namePrefetchWindow, open: ours{limit: windowLimit, build: prefetching}.open, warmUp: prefetchWarmUp},
	{name: namePrefetchRefused, open: flooded(ours{limit: smallWindow, build: prefetching}.open), warmUp: prefetchWarmUp},
	{name: nameLocal, open: ours{limit: capLimit, build: inProcess}.open},
	{name: nameLocalWindow, open: ours{limit: windowLimit, build: inProcess}.open},
	{name: nameGetOrLoad, open: openGetOrLoad},
	{name: namePage, open: openPage},
}

var rivals = []contender{
	{name: nameRedisRate, rivalOf: nameDo, open: plain(openRedisRate)},
	{name: nameRedisRate + " AutoPipeline", rivalOf: nameDo, open: autoPipelined(openRedisRate)},
	{name: nameUlule, rivalOf: nameDo, open: plain(ululeOf(roomy))},
	{name: nameUlule + " AutoPipeline", rivalOf: nameDo, open: autoPipelined(ululeOf(roomy))},
	{name: nameRueidis, rivalOf: nameDo, open: openRueidis},
	{name: "PostgreSQL lock and count", rivalOf: nameDo, open: openPostgres, onPostgres: true},
	{name: nameUluleRefused, rivalOf: nameDoRefused, open: flooded(plain(ululeOf(smallMax)))},
	{name: nameTimeRate, open: openTimeRate},
	{name: nameNothing, open: openNothing},
	{name: nameCacheGet, rivalOf: nameGetOrLoad, open: openCacheGet},
	{name: nameCacheOnce, rivalOf: nameGetOrLoad, open: openCacheOnce},
	{name: nameMGet, rivalOf: namePage, open: openMGet},
}

// observed names the twin of one of our contenders that has an Observer.
func observed(name string) string { return name + ", observed" }

func withAndWithoutObserver(ours []contender) (both []contender) {
	for _, c := range ours {
		twin := c
		twin.name, twin.observed = observed(c.name), true
		both = append(both, c, twin)
	}
	return both
}

// env is what a contender gets for one run.
type env struct {
	addr    string // of its server
	pool    int
	tenants []string

	// sourceReads counts calls of Counter and of loaders. A warm run that makes one is void.
	sourceReads atomic.Int64
	events      *eventCounter // nil for no Observer
	closers     []func()
}

func (e *env) goRedis() *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: e.addr, PoolSize: e.pool})
	e.closers = append(e.closers, func() { _ = client.Close() })
	return client
}

func (e *env) close() {
	for _, closer := range slices.Backward(e.closers) {
		closer()
	}
}

type goRedisOpener func(redis.UniversalClient, *env) (operation, error)

func plain(open goRedisOpener) func(context.Context, *env) (operation, error) {
	return func(_ context.Context, e *env) (operation, error) { return open(e.goRedis(), e) }
}

func autoPipelined(open goRedisOpener) func(context.Context, *env) (operation, error) {
	return func(_ context.Context, e *env) (operation, error) {
		client, err := e.goRedis().AutoPipeline()
		if err != nil {
			return nil, err
		}
		return open(client, e)
	}
}

func openRedisRate(client redis.UniversalClient, e *env) (operation, error) {
	limits := redis_rate.NewLimiter(client)
	limit := redis_rate.Limit{Rate: 1, Period: time.Hour, Burst: roomy} // a slow refill keeps the keys warm
	return func(ctx context.Context, tenant int) error {
		result, err := limits.Allow(ctx, e.tenants[tenant], limit)
		if err == nil && result.Allowed != 1 {
			return errRefused
		}
		return err
	}, nil
}

func ululeOf(limit int64) goRedisOpener {
	return func(client redis.UniversalClient, e *env) (operation, error) {
		store, err := ululeredis.NewStore(client)
		limits := limiter.New(store, limiter.Rate{Limit: limit, Period: time.Hour})
		return func(ctx context.Context, tenant int) error {
			result, err := limits.Get(ctx, e.tenants[tenant])
			if err == nil && result.Reached {
				return errRefused
			}
			return err
		}, err
	}
}

// openTimeRate finds each tenant's limiter by name, as a service must. It shares nothing between processes.
func openTimeRate(_ context.Context, e *env) (operation, error) {
	limiters := make(map[string]*rate.Limiter) // never written again, so it needs no lock
	for _, tenant := range e.tenants {
		limiters[tenant] = rate.NewLimiter(rate.Every(time.Hour), roomy)
	}
	return func(_ context.Context, tenant int) error {
		if !limiters[e.tenants[tenant]].Allow() {
			return errRefused
		}
		return nil
	}, nil
}

// openNothing shows what the timing itself costs, which matters for decisions in memory.
func openNothing(context.Context, *env) (operation, error) {
	return func(context.Context, int) error { return nil }, nil
}

// flooded fills every tenant's limit of smallMax, and then times refusals.
func flooded(open func(context.Context, *env) (operation, error)) func(context.Context, *env) (operation, error) {
	return func(ctx context.Context, e *env) (operation, error) {
		op, err := open(ctx, e)
		if err != nil {
			return nil, err
		}
		err = rig.Each(ctx, e.pool, smallMax*len(e.tenants), func(ctx context.Context, i int) error { return op(ctx, i%len(e.tenants)) })
		return func(ctx context.Context, tenant int) error {
			err := op(ctx, tenant)
			switch {
			case err == nil:
				return errors.New("granted past the limit")
			case errors.Is(err, errRefused), errors.Is(err, rediscaps.ErrLimitExceeded):
				return nil
			}
			return err
		}, err
	}
}

const checkAndIncr = `
if tonumber(redis.call('GET', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return 0 end
return redis.call('INCR', KEYS[1])`

// openRueidis leaves rueidis its own few multiplexed connections, since it uses no pool.
func openRueidis(_ context.Context, e *env) (operation, error) {
	client, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{e.addr}, DisableCache: true, ForceSingleClient: true})
	if err != nil {
		return nil, err
	}
	e.closers = append(e.closers, client.Close)
	script, args := rueidis.NewLuaScript(checkAndIncr), []string{strconv.Itoa(roomy)}
	return func(ctx context.Context, tenant int) error {
		n, err := script.Exec(ctx, client, e.tenants[tenant:tenant+1], args).AsInt64()
		if err == nil && n == 0 {
			return errRefused
		}
		return err
	}, nil
}

// openPostgres takes two round trips, between which the insert would go. Each tenant has its own
// lock but all count the same rows, which flatters PostgreSQL's cache.
func openPostgres(ctx context.Context, e *env) (operation, error) {
	const rows = 1000
	db, err := postgres.Connect(ctx, e.addr, e.pool)
	if err != nil {
		return nil, err
	}
	e.closers = append(e.closers, db.Close)
	_, err = db.Exec(ctx, fmt.Sprintf(`CREATE TABLE IF NOT EXISTS projects AS SELECT generate_series(1, %d) AS id`, rows))
	return func(ctx context.Context, tenant int) error {
		conn, err := db.Acquire(ctx)
		if err != nil {
			return err
		}
		defer conn.Release()
		var count int
		var batch pgx.Batch
		batch.Queue(`BEGIN`)
		batch.Queue(`SELECT pg_advisory_xact_lock($1)`, tenant)
		batch.Queue(`SELECT count(*) FROM projects`).QueryRow(func(row pgx.Row) error { return row.Scan(&count) })
		if err := conn.SendBatch(ctx, &batch).Close(); err != nil {
			return err
		}
		if count != rows {
			return fmt.Errorf("counted %d rows of %d", count, rows)
		}
		_, err = conn.Exec(ctx, `COMMIT`)
		return err
	}, err
}

// project is the cached entity. Each cache stores it with its default codec.
type project struct {
	ID    int
	Name  string
	Owner string
	Stars int
}

func (e *env) loadProject(tenant int) project {
	e.sourceReads.Add(1)
	return project{ID: tenant + 1, Name: "a project with a name", Owner: e.tenants[tenant], Stars: 1234}
}

func (p *project) belongsTo(tenant int, err error) error {
	if err == nil && p.ID != tenant+1 {
		return fmt.Errorf("tenant %d got %+v", tenant, *p)
	}
	return err
}

func openGetOrLoad(_ context.Context, e *env) (operation, error) {
	store, err := rediscaps.NewHashStore[project](e.goRedis(), rediscaps.HashConfig{Namespace: "shop", Name: "projects", TTL: time.Hour, Observer: e.events.observer()})
	return func(ctx context.Context, tenant int) error {
		p, err := store.GetOrLoad(ctx, e.tenants[tenant], "1", func(context.Context) (project, error) { return e.loadProject(tenant), nil })
		return p.belongsTo(tenant, err)
	}, err
}

func openCacheGet(_ context.Context, e *env) (operation, error) {
	store := cache.New(&cache.Options{Redis: e.goRedis()})
	return func(ctx context.Context, tenant int) error {
		var p project
		err := store.Get(ctx, e.tenants[tenant], &p)
		if errors.Is(err, cache.ErrCacheMiss) {
			return store.Set(&cache.Item{Ctx: ctx, Key: e.tenants[tenant], Value: e.loadProject(tenant)})
		}
		return p.belongsTo(tenant, err)
	}, nil
}

// openCacheOnce lets concurrent callers of one key share a GET, even one sent before they came.
func openCacheOnce(_ context.Context, e *env) (operation, error) {
	store := cache.New(&cache.Options{Redis: e.goRedis()})
	return func(ctx context.Context, tenant int) error {
		var p project
		err := store.Once(&cache.Item{
			Ctx: ctx, Key: e.tenants[tenant], Value: &p,
			Do: func(*cache.Item) (any, error) { return e.loadProject(tenant), nil },
		})
		return p.belongsTo(tenant, err)
	}, nil
}
