package rediscaps

import (
	"cmp"
	"context"
	"embed"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/memstore"
	"github.com/rediscaps/rediscaps/internal/prefetch"
	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/redisstore"
	"github.com/rediscaps/rediscaps/internal/store"
)

//go:embed lua/*.lua
var luaFiles embed.FS

var limiterScripts = sync.OnceValue(func() *redisstore.Scripts { return redisstore.LoadScripts(luaFiles) })

// limiter is what CountLimiter and SizeLimiter share. It turns a Request into
// the counters that it concerns, and what package quota makes of those into
// errors and events.
type limiter struct {
	keyKind  keys.Kind
	cfg      CountConfig // with its defaults
	observer observer

	quota    *quota.Limiter
	prefetch prefetch.Layer

	replacing sync.Mutex
	rules     atomic.Pointer[ruleSet]
}

// newLimiter keeps its counters on client's Redis, or with a nil client in this process.
func newLimiter(client redis.UniversalClient, kind Store, cfg CountConfig) (*limiter, error) {
	if err := cfg.applyDefaults(); err != nil {
		return nil, err
	}
	l := &limiter{keyKind: keys.Count, cfg: cfg, observer: observer{store: kind, notify: cfg.Observer}}
	settings := quota.Config{
		Lease: cfg.Lease, RefreshEvery: cfg.RefreshEvery, RecheckAfter: cfg.RecheckAfter, Timeout: cfg.Timeout,
		CallbackTimeout: cfg.CallbackTimeout, MaxCallbacks: cfg.MaxCallbacks, RequireStore: cfg.RequireRedis,
		IsAnswer: isPermanent, Observer: l.observe, Verbose: cfg.Observer != nil,
	}
	if kind == StoreSize {
		l.keyKind, settings.Lease = keys.Size, 0 // Nothing is reserved.
	}
	if client == nil {
		settings.Store = memstore.New()
	} else {
		onRedis := redisstore.New(client, limiterScripts(), cfg.Timeout)
		if kind != StoreSize { // An evicted size limit is only read again.
			onRedis.OnEviction(func(err error) {
				l.observe(context.Background(), quota.Event{Op: quota.OpNotice, Start: l.quota.Now(), Err: err})
			})
		}
		settings.Store, settings.LongestCall = onRedis, link.LongestWait(cfg.Timeout)
	}
	l.quota = quota.New(settings)
	l.prefetch = prefetch.Over(l.quota, cfg.Prefetch)
	if err := l.setLimits(cfg.Limits); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *limiter) setLimits(limits []Limit) error {
	if err := cmp.Or(validateLimits(limits), l.checkKinds(limits)); err != nil {
		return err
	}
	l.replacing.Lock()
	defer l.replacing.Unlock()
	previous := l.rules.Load()
	next := &ruleSet{namespace: limits[0].Namespace}
	for _, limit := range limits {
		r := newRule(limit, l.keyKind, &l.cfg)
		if previous != nil {
			r.quota.Added = time.Now()
			if old := previous.named(r.Name); old != nil && old.space == r.space && old.Global == r.Global {
				r.quota.Added = old.quota.Added
			}
		}
		l.quota.Prepare(&r.quota)
		next.rules = append(next.rules, r)
	}
	l.rules.Store(next)
	return nil
}

// checkKinds checks that this limiter can enforce the limits.
func (l *limiter) checkKinds(limits []Limit) error {
	for i, limit := range limits {
		if l.keyKind == keys.Size {
			if field := limit.countField(); field != "" {
				return configErrorf("Limits[%d].%s makes no sense for a size", i, field)
			}
		} else if limit.kind() == store.Cap && l.cfg.Counter == nil {
			return configErrorf("Counter is nil, and limit %q needs it because it has no Window, Period or Concurrent", limit.Name)
		}
	}
	return nil
}

// targets appends req's counters under the given limits to into.
func (l *limiter) targets(ctx context.Context, rules *ruleSet, op Op, req *Request, which selection, into []quota.Target) ([]quota.Target, error) {
	return rules.targets(req, which, into, func(r *rule, err error) {
		l.observe(ctx, quota.Event{Op: quota.Op(op), Start: l.quota.Now(), Target: new(r.target(req.tenant, "")), Err: err})
	})
}

// refresh makes every process read req's limits and counts again.
func (l *limiter) refresh(ctx context.Context, req Request) error {
	start := l.quota.Now()
	targets, err := l.targets(ctx, l.rules.Load(), OpRefresh, &req, known, nil)
	if err == nil {
		targets = slices.DeleteFunc(targets, func(t quota.Target) bool { return !t.Rule.Refreshable() })
		err = l.prefetch.Refresh(ctx, targets)
	}
	return l.finish(ctx, start, OpRefresh, req.tenant, targets, err)
}

// finish tells the observer how a whole request went, and returns its error for the caller.
func (l *limiter) finish(ctx context.Context, start time.Time, op Op, tenant string, targets []quota.Target, err error) error {
	e := quota.RequestEvent(quota.Op(op), start, tenant, targets)
	e.Err = unavailable(ctx, err)
	l.observe(ctx, e)
	return e.Err
}

// observe passes an event of package quota on to the observer.
func (l *limiter) observe(ctx context.Context, e quota.Event) {
	if l.observer.notify == nil && e.Err == nil && e.Drift == 0 {
		return
	}
	event := Event{Op: Op(e.Op), Outcome: Outcome(e.Outcome), Amount: e.Amount, Drift: e.Drift, Err: e.Err, rise: e.Rise}
	if e.Target == nil {
		event.Counter.Key = Key{Namespace: l.rules.Load().namespace, Tenant: e.Tenant}
	} else {
		event.Counter, event.Shadow = counterOf(e.Target, e.Usage, e.Period), e.Target.Rule.Shadow
	}
	l.observer.emit(ctx, e.Start, &event)
}

func keyOf(t *quota.Target) Key {
	return Key{Namespace: Namespace(t.Rule.Namespace), Limit: t.Rule.Name, Tenant: t.Tenant, values: t.Values}
}

func counterOf(t *quota.Target, u store.Usage, period store.Period) Counter {
	c := Counter{Key: keyOf(t), Max: u.Max, Used: u.Used, Reserved: u.Reserved, ResetsIn: u.ResetsIn, Concurrent: t.Rule.Kind.Slots}
	if !t.Rule.Kind.Periodic {
		c.Window = t.Rule.Window
	} else if period.End != 0 {
		c.PeriodStart, c.PeriodEnd = time.UnixMilli(period.Start).UTC(), time.UnixMilli(period.End).UTC()
	}
	return c
}
