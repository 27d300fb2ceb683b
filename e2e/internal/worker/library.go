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
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

var errCounterFailed = errors.New("the count failed")

// libraryLimiter is a limiter with RequireRedis and one without.
type libraryLimiter struct {
	strict, lenient *rediscaps.CountLimiter
	setup           history.Setup
}

func (w *worker) newLimiter(client redis.UniversalClient) (libraryLimiter, error) {
	strict, strictErr := rediscaps.NewCountLimiter(client, w.limiterConfig(true))
	lenient, lenientErr := rediscaps.NewCountLimiter(client, w.limiterConfig(false))
	return libraryLimiter{strict, lenient, w.Setup}, errors.Join(strictErr, lenientErr)
}

func (w *worker) limiterConfig(strict bool) rediscaps.CountConfig {
	limits := slices.Clone(w.Setup.Limits)
	if strict {
		for i := range limits {
			limits[i].Namespace += "-strict" // so that a Global limit has a counter for each mode
			limits[i].FailOpen = false
		}
	}
	cfg := rediscaps.CountConfig{
		Limits:       limits,
		RequireRedis: strict,
		Counter: func(ctx context.Context, key rediscaps.Key) (int64, error) {
			return w.count(ctx, key, strict, w.db.Count)
		},
		MaxFunc: func(ctx context.Context, key rediscaps.Key, _ rediscaps.Limit) (int64, error) {
			return w.db.Max(ctx, key.Limit)
		},
		Lease: history.Lease, RecheckAfter: history.RecheckAfter, Timeout: history.Timeout,
		RefreshEvery: w.Setup.RefreshEvery, CallbackTimeout: w.CallbackTimeout,
		Prefetch: w.Setup.Prefetch, Observer: w.observe,
		AnchorFunc: func(ctx context.Context, _ rediscaps.Key) (time.Time, error) { return w.db.Anchor(ctx) },
	}
	if w.Setup.SpentFunc {
		cfg.SpentFunc = func(ctx context.Context, key rediscaps.Key, start, end time.Time) (int64, error) {
			return w.count(ctx, key, strict, func(ctx context.Context, c history.Counter) (int64, error) {
				return w.db.Spent(ctx, c.Tenant, start, end)
			})
		}
	}
	return cfg
}

// count is Counter or SpentFunc, with the faults that the orders call for.
func (w *worker) count(ctx context.Context, key rediscaps.Key, strict bool, query func(context.Context, history.Counter) (int64, error)) (int64, error) {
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
	n, err := query(ctx, counter)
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

// waitForRoom is how long the requests wait that do.
const waitForRoom = 100 * time.Millisecond

func (l libraryLimiter) do(ctx context.Context, c *history.Create, create work) (err error) {
	ctx, notes := withNotes(ctx)
	limits, request := l.of(c.Owner())
	if l.setup.Has(hasTokens) {
		request = request.NFor(history.Tokens, c.Estimate)
	}
	if c.Waited {
		request = request.Wait(waitForRoom)
	}
	decided := func() {
		own, global := notes.fallback.Load(), notes.globalFallback.Load()
		c.Fallback, c.Counted = own || global, notes.counted.Load()
		// A tenant's limits and the Global ones are taken in two steps, and taken again if that was slow.
		inSteps := l.setup.Has(func(l rediscaps.Limit) bool { return l.Global }) && (own != global || time.Since(c.From) > history.Lease/3)
		c.Mixed = c.Fallback && (inSteps || c.Waited || c.Lead > 0)
	}
	granted := func(ctx context.Context, report func(int64) error) error {
		decided()
		// A call first sends what earlier ones left unsent, and is told of their overruns.
		notes.overrun.Store(false)
		notes.unsettled.Store(false)
		return create(ctx, report)
	}

	switch c.Method {
	case history.Do:
		err = limits.Do(ctx, request, func(ctx context.Context) error {
			return granted(ctx, func(used int64) error { return limits.Report(ctx, history.Tokens, used) })
		})
		c.Overrun, c.Renewing = notes.overrun.Load(), c.Renewing && !notes.renewalFailed.Load()
	case history.Spend:
		if err = limits.Spend(ctx, request); err == nil {
			err = granted(ctx, nil)
		}
	case history.Reserve:
		var reservation *rediscaps.Reservation
		if reservation, err = limits.Reserve(ctx, request); err == nil {
			c.Overrun, err = finish(ctx, reservation, granted)
		}
	}
	if c.Unsettled = notes.unsettled.Load(); c.Outcome != history.Granted {
		decided()
	}
	return err
}

// finish runs create, and commits or cancels its reservation.
func finish(ctx context.Context, reservation *rediscaps.Reservation, create work) (overrun bool, _ error) {
	if err := create(ctx, func(used int64) error { return reservation.Report(history.Tokens, used) }); err != nil {
		return false, errors.Join(err, reservation.Cancel(ctx))
	}
	err := reservation.Commit(ctx)
	if err != nil && !errors.Is(err, rediscaps.ErrOverrun) {
		panic("Commit returned neither nil nor ErrOverrun: " + err.Error())
	}
	return err != nil, nil
}

func (l libraryLimiter) drain(ctx context.Context) error {
	return errors.Join(l.strict.Drain(ctx), l.lenient.Drain(ctx))
}

func (l libraryLimiter) release(ctx context.Context, owner history.Owner, n int64) {
	limits, request := l.of(owner)
	_ = limits.Release(ctx, request.N(n)) // no guarantee rests on it
}

// AdminCall is a call on behalf of one owner, with the limiter of its mode.
type AdminCall func(*rediscaps.CountLimiter, history.Owner, rediscaps.Request) error

// Administer calls do for all owners at once, on limiters of its own, as a billing service would.
func Administer(ctx context.Context, cfg Config, db truth.DB, owners []history.Owner, do AdminCall) error {
	cfg.Setup.Prefetch = 0
	client := cfg.Redis.Connect()
	defer func() { _ = client.Close() }()
	w := &worker{Config: cfg, db: db, reports: gob.NewEncoder(io.Discard)}
	w.orders.Store(&Orders{})
	l, err := w.newLimiter(client)
	if err != nil {
		return err
	}
	return l.each(ctx, owners, do)
}

// each makes the calls side by side. In turn, they would take longer than the faults on a busy machine.
func (l libraryLimiter) each(ctx context.Context, owners []history.Owner, do AdminCall) error {
	return rig.Each(ctx, int(history.Tenants), len(owners), func(_ context.Context, i int) error {
		limits, request := l.of(owners[i])
		return do(limits, owners[i], request)
	})
}

// openLibrary leaves every owner with a counter, so that a fault has one to make stale.
func (w *worker) openLibrary(ctx context.Context, client redis.UniversalClient) (limiter, cache, error) {
	l, err := w.newLimiter(client)
	if err == nil && !w.Replacement {
		err = l.each(ctx, history.Owners(), func(limits *rediscaps.CountLimiter, _ history.Owner, request rediscaps.Request) error {
			return child.Await(time.Minute, func() error {
				_, err := limits.Counters(ctx, request)
				return err
			})
		})
	}
	store, storeErr := rediscaps.NewHashStore[history.Doc](client, rediscaps.HashConfig{
		Namespace: "faults", Name: "docs", TTL: time.Hour,
		Timeout: history.Timeout, CallbackTimeout: w.CallbackTimeout, Observer: w.observe,
	})
	return l, libraryCache{store}, errors.Join(err, storeErr)
}
