package worker

import (
	"context"
	"encoding/gob"
	"errors"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

var errCounterFailed = errors.New("the count failed")

// libraryLimiter is a limiter with RequireRedis and one without.
type libraryLimiter struct {
	strict, lenient *rediscaps.CountLimiter
	hasGlobal       bool
}

func (w *worker) newLimiter(client redis.UniversalClient) (libraryLimiter, error) {
	strict, strictErr := rediscaps.NewCountLimiter(client, w.limiterConfig(true))
	lenient, lenientErr := rediscaps.NewCountLimiter(client, w.limiterConfig(false))
	hasGlobal := slices.ContainsFunc(w.Setup.Limits, func(l rediscaps.Limit) bool { return l.Global })
	return libraryLimiter{strict, lenient, hasGlobal}, errors.Join(strictErr, lenientErr)
}

func (w *worker) limiterConfig(strict bool) rediscaps.CountConfig {
	limits := slices.Clone(w.Setup.Limits)
	if strict {
		for i := range limits {
			limits[i].Namespace += "-strict" // so that a Global limit has a counter for each mode
			limits[i].FailOpen = false
		}
	}
	return rediscaps.CountConfig{
		Limits:       limits,
		RequireRedis: strict,
		Counter:      func(ctx context.Context, key rediscaps.Key) (int64, error) { return w.count(ctx, key, strict) },
		MaxFunc: func(ctx context.Context, key rediscaps.Key, _ rediscaps.Limit) (int64, error) {
			return w.db.Max(ctx, key.Limit)
		},
		Lease: history.Lease, RecheckAfter: history.RecheckAfter, Timeout: history.Timeout,
		RefreshEvery: w.Setup.RefreshEvery, CallbackTimeout: w.CallbackTimeout,
		Observer: w.observe,
	}
}

// count is the Counter callback.
func (w *worker) count(ctx context.Context, key rediscaps.Key, strict bool) (int64, error) {
	switch w.orders.Load().Counter {
	case CounterFails:
		return 0, errCounterFailed
	case CounterHangs:
		<-ctx.Done()
		return 0, errCounterFailed
	}
	counter, err := parseCounter(key, strict)
	if err != nil {
		return 0, err
	}
	n, err := w.db.Count(ctx, counter)
	w.reach(InRecount)
	if oneIn(4) {
		time.Sleep(20 * time.Millisecond) // time for creates to land behind the count's back
	}
	return n, err
}

func parseCounter(key rediscaps.Key, strict bool) (c history.Counter, err error) {
	c = history.Counter{Strict: strict, Tenant: history.All, User: history.All}
	if key.Tenant != "" {
		if c.Tenant, err = history.ParseTenant(key.Tenant); err != nil {
			return c, err
		}
	}
	if name := key.Value(history.UserVariable); name != "" {
		user, err := strconv.Atoi(name)
		c.User = history.User(user)
		return c, err
	}
	return c, nil
}

func (l libraryLimiter) of(owner history.Owner) (*rediscaps.CountLimiter, rediscaps.Request) {
	request := rediscaps.For(owner.Tenant.Name()).With(history.UserVariable, strconv.Itoa(int(owner.User)))
	if owner.Tenant.Strict() {
		return l.strict, request
	}
	return l.lenient, request
}

func (l libraryLimiter) do(ctx context.Context, c *history.Create, renew bool, create func(context.Context) error) error {
	ctx, notes := withNotes(ctx)
	decided := func() {
		own, global := notes.fallback.Load(), notes.globalFallback.Load()
		c.Fallback = own || global
		// A tenant's limits and the Global ones are taken in two steps, and taken again if that was slow.
		c.Mixed = c.Fallback && l.hasGlobal && (own != global || time.Since(c.From) > history.Lease/3)
	}
	limits, request := l.of(c.Owner())
	if renew {
		err := limits.Do(ctx, request, func(ctx context.Context) error {
			decided()
			return create(ctx)
		})
		if c.Outcome != history.Granted {
			decided()
		}
		c.Overrun, c.Renewing = notes.overrun.Load(), c.Renewing && !notes.renewalFailed.Load()
		return err
	}

	reservation, err := limits.Reserve(ctx, request)
	decided()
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

func (l libraryLimiter) release(ctx context.Context, owner history.Owner, n int64) {
	limits, request := l.of(owner)
	_ = limits.Release(ctx, request.N(n)) // no guarantee rests on it
}

// AdminCall is a call on behalf of one owner, with the limiter of its mode.
type AdminCall func(*rediscaps.CountLimiter, history.Owner, rediscaps.Request) error

// Administer calls do for each owner, on limiters of its own, as a billing service would.
func Administer(cfg Config, db truth.DB, owners []history.Owner, do AdminCall) error {
	client := cfg.Redis.Connect()
	defer func() { _ = client.Close() }()
	w := &worker{Config: cfg, db: db, reports: gob.NewEncoder(io.Discard)}
	w.orders.Store(&Orders{})
	l, err := w.newLimiter(client)
	if err != nil {
		return err
	}
	for _, owner := range owners {
		limits, request := l.of(owner)
		if err := do(limits, owner, request); err != nil {
			return err
		}
	}
	return nil
}

// openLibrary leaves every owner with a counter, so that a fault has one to make stale.
func (w *worker) openLibrary(ctx context.Context, client redis.UniversalClient) (limiter, cache, error) {
	l, err := w.newLimiter(client)
	for _, owner := range history.Owners() {
		if err == nil && !w.Replacement {
			limits, request := l.of(owner)
			err = child.Await(time.Minute, func() error {
				_, err := limits.Counters(ctx, request)
				return err
			})
		}
	}
	store, storeErr := rediscaps.NewHashStore[history.Doc](client, rediscaps.HashConfig{
		Namespace: "faults", Name: "docs", TTL: time.Hour,
		Timeout: history.Timeout, CallbackTimeout: w.CallbackTimeout, Observer: w.observe,
	})
	return l, libraryCache{store}, errors.Join(err, storeErr)
}
