package worker

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
)

const (
	namespace = "faults"
	docID     = "doc"
)

// notes is what the observer learns about one call, which finds it in the call's context.
type notes struct{ fallback, overrun atomic.Bool }

type notesKey struct{}

func withNotes(ctx context.Context) (context.Context, *notes) {
	n := new(notes)
	return context.WithValue(ctx, notesKey{}, n), n
}

func observe(ctx context.Context, e rediscaps.Event) {
	switch n, ok := ctx.Value(notesKey{}).(*notes); {
	case !ok:
	case e.Outcome == rediscaps.OutcomeOverrun:
		n.overrun.Store(true)
	case e.Outcome == rediscaps.OutcomeFallback && (e.Op == rediscaps.OpReserve || e.Op == rediscaps.OpGet):
		n.fallback.Store(true)
	}
}

// libraryLimiter is a limiter with RequireRedis and one without.
type libraryLimiter struct{ strict, lenient *rediscaps.CountLimiter }

// newLimiter calls counted between a Counter's query and its return.
func newLimiter(client redis.UniversalClient, db truth.DB, habits Habits, counted func()) (libraryLimiter, error) {
	cfg := rediscaps.CountConfig{
		Limits: []rediscaps.Limit{{Namespace: namespace, Name: "projects"}},
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			defer counted()
			return ask(ctx, key, db.Count)
		},
		MaxFunc: func(ctx context.Context, key rediscaps.Key, _ rediscaps.Limit) (int64, error) {
			return ask(ctx, key, db.Max)
		},
		Lease: history.Lease, RecheckAfter: history.RecheckAfter, Timeout: history.Timeout, CallbackTimeout: habits.CallbackTimeout,
		RefreshEvery: time.Hour, // so that age mends nothing
		Observer:     observe,
	}
	lenient, lenientErr := rediscaps.NewCountLimiter(client, cfg)
	cfg.RequireRedis = true
	strict, strictErr := rediscaps.NewCountLimiter(client, cfg)
	return libraryLimiter{strict, lenient}, errors.Join(lenientErr, strictErr)
}

func ask(ctx context.Context, key rediscaps.Key, query func(context.Context, history.Tenant) (int64, error)) (int64, error) {
	tenant, err := history.ParseTenant(key.Tenant)
	if err != nil {
		return 0, err
	}
	return query(ctx, tenant)
}

func (l libraryLimiter) of(tenant history.Tenant) (*rediscaps.CountLimiter, rediscaps.Request) {
	if tenant.Strict() {
		return l.strict, rediscaps.For(tenant.Name())
	}
	return l.lenient, rediscaps.For(tenant.Name())
}

func (l libraryLimiter) do(ctx context.Context, c *history.Create, renew bool, create func(context.Context) error) error {
	ctx, notes := withNotes(ctx)
	defer func() { c.Fallback = notes.fallback.Load() }()
	limits, request := l.of(c.Tenant)
	if renew {
		err := limits.Do(ctx, request, create)
		c.Overrun = notes.overrun.Load()
		return err
	}

	reservation, err := limits.Reserve(ctx, request)
	if err != nil {
		return err
	}
	if err := create(ctx); err != nil {
		return errors.Join(err, reservation.Cancel(ctx))
	}
	err = reservation.Commit(ctx)
	if c.Overrun = errors.Is(err, rediscaps.ErrOverrun); err != nil && !c.Overrun {
		panic("Commit returned neither nil nor ErrOverrun: " + err.Error())
	}
	return nil
}

func (l libraryLimiter) release(ctx context.Context, tenant history.Tenant, n int64) {
	limits, request := l.of(tenant)
	_ = limits.Release(ctx, request.N(n)) // no guarantee rests on it
}

// Refresh has all workers read every tenant's limit again, as a billing service would.
func Refresh(ctx context.Context, reach Redis, db truth.DB) error {
	client := reach.Connect()
	defer func() { _ = client.Close() }()
	l, err := newLimiter(client, db, Habits{}, func() {})
	for tenant := history.Tenant(0); tenant < history.Tenants && err == nil; tenant++ {
		limits, request := l.of(tenant)
		err = limits.Refresh(ctx, request)
	}
	return err
}

type libraryCache struct {
	store *rediscaps.HashStore[history.Doc]
}

func (c libraryCache) getOrLoad(ctx context.Context, call *history.Call, load func(context.Context) (history.Doc, error)) (history.Doc, error) {
	ctx, notes := withNotes(ctx)
	defer func() { call.Fallback = notes.fallback.Load() }()
	return c.store.GetOrLoad(ctx, call.Tenant.Name(), docID, load)
}

func (c libraryCache) invalidate(ctx context.Context, tenant history.Tenant) error {
	if oneIn(5) {
		return c.store.Clear(ctx, tenant.Name())
	}
	return c.store.Delete(ctx, tenant.Name(), docID)
}

// openLibrary leaves every tenant with a counter, so that a fault has one to make stale.
func (w *worker) openLibrary(ctx context.Context, client redis.UniversalClient) (limiter, cache, error) {
	l, err := newLimiter(client, w.db, w.Habits, func() {
		w.reach(InRecount)
		if oneIn(4) {
			time.Sleep(20 * time.Millisecond) // time for creates to land behind the count's back
		}
	})
	for tenant := history.Tenant(0); tenant < history.Tenants && err == nil; tenant++ {
		limits, request := l.of(tenant)
		_, err = limits.Counters(ctx, request)
	}
	store, storeErr := rediscaps.NewHashStore[history.Doc](client, rediscaps.HashConfig{
		Namespace: namespace, Name: "docs", TTL: time.Hour,
		Timeout: history.Timeout, CallbackTimeout: w.CallbackTimeout, Observer: observe,
	})
	return l, libraryCache{store}, errors.Join(err, storeErr)
}
