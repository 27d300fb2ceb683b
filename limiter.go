package rediscaps

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// limiter is what CountLimiter and SizeLimiter share: a set of limits, and
// counters in Redis that callbacks keep up to date. To it a size limit is a
// counter that has a limit and never a count.
type limiter struct {
	kind      keyKind
	cfg       CountConfig // with its defaults
	link      *link.Link
	observer  observer
	callbacks *callbacks
	recounts  recounts
	fallback  fallback
	backlog   backlog
	keepalive keepalive

	replacing sync.Mutex
	rules     atomic.Pointer[ruleSet]
}

func newLimiter(client redis.UniversalClient, store Store, kind keyKind, cfg CountConfig) (*limiter, error) {
	err := cmp.Or(
		checkLimiterClient(client),
		defaultDuration("Lease", &cfg.Lease, defaultLease),
		defaultDuration("RefreshEvery", &cfg.RefreshEvery, defaultRefreshEvery),
		defaultDuration("RecheckAfter", &cfg.RecheckAfter, defaultRecheckAfter),
		defaultDuration("Timeout", &cfg.Timeout, defaultTimeout),
		defaultDuration("CallbackTimeout", &cfg.CallbackTimeout, defaultCallbackTimeout),
	)
	if err != nil {
		return nil, err
	}
	if kind == kindSize {
		cfg.Lease = 0 // Nothing is reserved.
	}
	if cfg.MaxCallbacks < 0 {
		return nil, configErrorf("MaxCallbacks is %d, and must not be negative", cfg.MaxCallbacks)
	}
	cfg.MaxCallbacks = cmp.Or(cfg.MaxCallbacks, defaultMaxCallbacks)
	if cfg.ErrorHandler == nil {
		cfg.ErrorHandler = WriteError
	}

	l := &limiter{
		kind:     kind,
		cfg:      cfg,
		link:     link.New(client, cfg.Timeout),
		observer: observer{store: store, notify: cfg.Observer},
		callbacks: &callbacks{
			counter: cfg.Counter,
			max:     cfg.MaxFunc,
			timeout: cfg.CallbackTimeout,

			slots:       make(chan struct{}, cfg.MaxCallbacks),
			shadowSlots: make(chan struct{}, cfg.MaxCallbacks),
		},
	}
	l.fallback.callbacks = l.callbacks
	l.keepalive.lease = cfg.Lease
	l.backlog.link, l.backlog.patience = l.link, max(cfg.RefreshEvery, cfg.Lease)
	if err := l.setLimits(cfg.Limits); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *limiter) setLimits(limits []Limit) error {
	if err := validateLimits(limits); err != nil {
		return err
	}
	l.replacing.Lock()
	defer l.replacing.Unlock()
	previous := l.rules.Load()
	next := &ruleSet{namespace: limits[0].Namespace}
	for i, limit := range limits {
		r := l.newRule(limit)
		if l.kind == kindSize && limit.Window != 0 {
			return configErrorf("Limits[%d].Window makes no sense for a size", i)
		}
		if r.counted && l.cfg.Counter == nil {
			return configErrorf("Counter is nil, and limit %q needs it because it has no Window", limit.Name)
		}
		if previous != nil {
			r.added = time.Now()
			if old := previous.named(r.Name); old != nil && old.space == r.space && old.Global == r.Global {
				r.added = old.added
			}
		}
		next.rules = append(next.rules, r)
	}
	l.rules.Store(next)
	return nil
}

func (l *limiter) newRule(limit Limit) *rule {
	r := &rule{
		Limit:     limit.clone(),
		space:     counterKeyspace(l.kind, limit),
		variables: slices.Sorted(slices.Values(limit.Variables)),
		counted:   l.kind == kindCount && limit.Window == 0,
		dynamic:   l.cfg.MaxFunc != nil,

		refreshEvery: l.cfg.RefreshEvery,
	}
	if r.Shadow {
		waived := *r
		waived.Max, waived.dynamic = Unlimited, false
		waived.encoded = encodeRule(&waived, &l.cfg)
		r.waived = &waived
	}
	r.encoded = encodeRule(r, &l.cfg)
	return r
}

// targets returns req's counters under the current limits.
func (l *limiter) targets(ctx context.Context, op Op, req Request, which selection) ([]target, error) {
	return l.rules.Load().targets(req, which, func(r *rule, err error) {
		t := r.target(req.tenant, "")
		e := t.event(op)
		e.Err = err
		l.observer.emit(ctx, l.observer.start(), e)
	})
}

// requestEvent starts an event about a whole request, under its first counter.
func (l *limiter) requestEvent(op Op, req Request, targets []target) Event {
	for i := range targets {
		if !targets[i].rule.Shadow {
			return targets[i].event(op)
		}
	}
	return Event{Op: op, Counter: Counter{Key: Key{Namespace: l.rules.Load().namespace, Tenant: req.tenant}}}
}

// fail tells the observer of a request's error, and returns it for the caller.
func (l *limiter) fail(ctx context.Context, start time.Time, op Op, req Request, targets []target, err error) error {
	e := l.requestEvent(op, req, targets)
	e.Err = unavailable(ctx, err)
	l.observer.emit(ctx, start, e)
	return e.Err
}

// refresh makes every process read req's limits and counts again.
func (l *limiter) refresh(ctx context.Context, req Request) error {
	start := l.observer.start()
	targets, err := l.targets(ctx, OpRefresh, req, known)
	if err != nil {
		return l.fail(ctx, start, OpRefresh, req, nil, err)
	}
	targets = slices.DeleteFunc(targets, func(t target) bool { return t.rule.certain() && !t.rule.counted })
	// Through the backlog, it holds even if Redis is down or the caller leaves.
	own, global := bySlot(targets, func(t *target) bool { return t.rule.Global && !t.rule.certain() })
	for i := range own {
		l.backlog.note(own[i].redisKey, debt{stale: true})
	}
	defer l.backlog.wake()
	if _, err = l.read(ctx, own, query{need: needBasis, strict: true}); err == nil {
		err = l.refreshGlobal(ctx, global)
	}
	if err != nil {
		for i := range global {
			l.backlog.note(global[i].redisKey, debt{stale: true})
		}
		return l.fail(ctx, start, OpRefresh, req, targets, err)
	}
	l.observer.emit(ctx, start, l.requestEvent(OpRefresh, req, targets))
	return nil
}

// refreshGlobal waits for the next recount. Any tenant's Refresh reaches a global
// counter, and if each killed the running one, none might ever finish.
func (l *limiter) refreshGlobal(ctx context.Context, global []target) error {
	_, err := l.read(ctx, global, query{need: needWitness, strict: true})
	for i := 0; i < len(global) && err == nil; i++ {
		err = invalidate(ctx, l.link, global[i].redisKey, forgetOthers)
	}
	return err
}

// requestOf returns r's Request, or else answers r itself.
func (l *limiter) requestOf(w http.ResponseWriter, r *http.Request, of RequestFunc) (Request, bool) {
	if of == nil {
		l.cfg.ErrorHandler(w, r, configErrorf("Middleware's RequestFunc is nil"))
		return Request{}, false
	}
	op, start := OpReserve, l.observer.start()
	if l.kind == kindSize {
		op = OpCheck
	}
	req, err := of(r)
	if err != nil {
		e := l.requestEvent(op, Request{}, nil)
		e.Err = err
		l.observer.emit(r.Context(), start, e)
		l.cfg.ErrorHandler(w, r, err)
	}
	return req, err == nil
}
