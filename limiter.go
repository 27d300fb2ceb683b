package rediscaps

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/memstore"
	"github.com/rediscaps/rediscaps/internal/purge"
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

	engine *quota.Engine

	// erase deletes the keys that begin with prefix. tenant is that of their hash tag.
	erase func(ctx context.Context, tenant, prefix string) error

	unknownPlans unknownPlans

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
		Settings:        store.Settings{Lease: cfg.Lease, RefreshEvery: cfg.RefreshEvery, RecheckAfter: cfg.RecheckAfter, Timeout: cfg.Timeout},
		CallbackTimeout: cfg.CallbackTimeout, MaxCallbacks: cfg.MaxCallbacks, RequireStore: cfg.RequireRedis, Prefetch: cfg.Prefetch,
		RememberIDs: cfg.RememberIDs,
		IsAnswer:    isPermanent, Observer: l.observe, Verbose: cfg.Observer != nil,
	}
	if kind == StoreSize {
		l.keyKind, settings.Lease = keys.Size, 0 // Nothing is reserved.
	}
	switch {
	case cfg.Journal != nil:
		durable, err := openJournal(cfg.Journal)
		if err != nil {
			return nil, err
		}
		settings.Store, settings.Durable, l.erase = durable, true, durable.Purge
	case client == nil:
		memory := memstore.New()
		settings.Store, l.erase = memory, memory.Purge
	default:
		l.erase = func(ctx context.Context, _, prefix string) error { return purge.Prefix(ctx, client, luaFiles, prefix) }
		onRedis := redisstore.New(client, limiterScripts(), cfg.Timeout)
		if kind != StoreSize { // An evicted size limit is only read again.
			onRedis.OnEviction(func(err error) {
				l.observe(context.Background(), quota.Event{Op: quota.OpNotice, Start: l.engine.Now(), Err: err})
			})
		}
		settings.Store, settings.LongestCall = onRedis, link.LongestWait(cfg.Timeout)
	}
	l.engine = quota.New(settings)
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
	var names []string
	for i, limit := range limits {
		limit = limit.clone()
		r := l.newRule(limit)
		if r.Position = i; previous != nil {
			r.Added = time.Now()
			if old := previous.Named(r.Name); old != nil && old.Keys == r.Keys && old.Global == r.Global {
				r.Added = old.Added
			}
		}
		l.engine.Prepare(r)
		next.rules, next.defined = append(next.rules, r), append(next.defined, limit)
		names, next.globals = append(names, r.Name), next.globals || r.Global
	}
	next.owners = store.NameList(names)
	next.quick = len(limits) == 1 && limits[0].Unit == "" && l.engine.HasQuickPath(next.rules[0])
	l.rules.Store(next)
	return nil
}

// checkKinds checks that this limiter can enforce the limits.
func (l *limiter) checkKinds(limits []Limit) error {
	for i, limit := range limits {
		if len(limit.Plans) > 0 && l.cfg.PlanFunc == nil {
			return configErrorf("PlanFunc is nil, and limit %q needs it because it has Plans", limit.Name)
		}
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

// match appends req's parts to into. A shadow that cannot be matched is reported to the observer.
func (l *limiter) match(ctx context.Context, rules *ruleSet, op Op, req *Request, which selection, into []store.Part) ([]store.Part, error) {
	return rules.parts(req, which, into, func(r *store.Rule, err error) {
		l.observe(ctx, quota.Event{Op: quota.Op(op), Start: l.engine.Now(), Counter: counterFor(r, req.tenant, ""), Err: err})
	})
}

func (l *limiter) refresh(ctx context.Context, req Request) error {
	start := l.engine.Now()
	parts, err := l.match(ctx, l.rules.Load(), OpRefresh, &req, known, nil)
	if err == nil {
		parts = slices.DeleteFunc(parts, func(p store.Part) bool { return !p.Rule.Refreshable() })
		err = l.engine.Change(ctx, quota.Refresh, parts)
	}
	return l.finish(ctx, start, OpRefresh, req.tenant, parts, err)
}

// read returns req's counters, with the shadows only if all that are known are wanted.
func (l *limiter) read(ctx context.Context, req Request, which selection, q quota.Query) (read []store.Part, err error) {
	start := l.engine.Now()
	parts, err := l.match(ctx, l.rules.Load(), OpRead, &req, which, nil)
	if which != known {
		parts = quota.DropShadows(parts)
	}
	if err == nil {
		read, err = l.engine.Read(ctx, quota.Op(OpRead), parts, q)
	}
	if err != nil {
		return nil, l.finish(ctx, start, OpRead, req.tenant, parts, err)
	}
	return read, nil
}

// finish tells the observer how a call has ended, and returns the error for its caller.
func (l *limiter) finish(ctx context.Context, start time.Duration, op Op, tenant string, parts []store.Part, err error) error {
	e := quota.RequestEvent(quota.Op(op), start, tenant, parts)
	if refusal := store.AsRefusal(err); refusal != nil {
		refused := &LimitError{Counter: counterOf(&refusal.Part), Requested: refusal.Amount, RetryAfter: refusal.RetryAfter}
		if e.Err = refused; refusal.Cause != nil {
			e.Err = fmt.Errorf("%w, and the wait was cut short: %w", refused, refusal.Cause)
		}
		e.Outcome, e.Counter, e.Usage, e.Period, e.Amount = quota.Outcome(OutcomeRefused), refusal.Counter, refusal.Usage, refusal.Period(), refusal.Amount
		e.Credit = refusal.Credit()
	} else if errors.Is(err, ErrLeaseLost) && !errors.Is(err, ErrUnavailable) {
		e.Err = err
	} else if e.Err = unavailable(ctx, idError(l.engine.IDOf(ctx), err)); errors.Is(e.Err, ErrDuplicate) {
		e.Outcome = quota.Outcome(OutcomeDuplicate)
	}
	l.observe(ctx, e)
	return e.Err
}

// observe passes an event of package quota on to the observer.
func (l *limiter) observe(ctx context.Context, e quota.Event) {
	var event Event // It is large, and a literal would be built elsewhere and copied.
	event.Op, event.Outcome, event.Amount, event.Drift, event.Err, event.rise = Op(e.Op), Outcome(e.Outcome), e.Amount, e.Drift, e.Err, e.Rise
	event.ID = l.engine.IDOf(ctx)
	if e.Counter.Rule == nil {
		event.Counter.Key = Key{Namespace: l.rules.Load().namespace, Tenant: e.Counter.Tenant}
	} else {
		event.Counter.set(e.Counter, e.Usage, e.Period, e.Credit)
		event.Shadow = e.Counter.Rule.Shadow
	}
	if e.Start != quota.InMemory {
		event.Duration = l.engine.Now() - e.Start
	}
	if l.observer.complete(ctx, &event) {
		defer containPanic(ctx, event.Op)
		l.observer.notify(ctx, event)
	}
}

func keyOf(c store.Counter) Key {
	return Key{Namespace: Namespace(c.Rule.Namespace), Limit: c.Rule.Name, Tenant: c.Tenant, values: c.Values}
}

func counterOf(p *store.Part) (c Counter) {
	c.set(p.Counter, p.Usage, p.Period(), p.Credit())
	return c
}

// grantedCounters returns the counters on which a grant took something, in the order of the limits.
func grantedCounters(parts []store.Part) []Counter {
	held := make([]*store.Part, 0, 8)
	for i := range parts {
		if p := &parts[i]; p.Rule != nil && (p.Ticket.Held() || p.Usage.Max != store.Unlimited) {
			held = append(held, p)
		}
	}
	slices.SortFunc(held, func(a, b *store.Part) int { return a.Rule.Position - b.Rule.Position })
	counters := make([]Counter, len(held))
	for i, p := range held {
		counters[i] = counterOf(p)
	}
	return counters
}

func (c *Counter) set(of store.Counter, u store.Usage, period store.Period, credit int64) {
	c.Key.Namespace, c.Key.Limit, c.Key.Tenant, c.Key.values = Namespace(of.Rule.Namespace), of.Rule.Name, of.Tenant, of.Values
	c.Max, c.Used, c.Reserved, c.ResetsIn, c.Concurrent = u.Max, u.Used, u.Reserved, u.ResetsIn, of.Rule.Kind.Slots
	switch c.Credit = credit; {
	case !of.Rule.Kind.Periodic:
		c.Window = of.Rule.Window
	case of.Rule.Calendar.Lifetime:
		c.ResetsIn = 0
	case period.End != 0:
		c.PeriodStart, c.PeriodEnd = time.UnixMilli(period.Start).UTC(), time.UnixMilli(period.End).UTC()
	}
}
