package rediscaps

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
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

	noticed atomic.Bool // the observer has been told that scripts cannot read INFO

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

			slots:       newFairSlots(cfg.MaxCallbacks),
			shadowSlots: newFairSlots(cfg.MaxCallbacks),
		},
	}
	l.fallback.callbacks = l.callbacks
	l.keepalive.lease = cfg.Lease
	l.backlog.link, l.backlog.lease = l.link, cfg.Lease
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
	done := make(chan struct{})
	var failure error
	go func(ctx context.Context) {
		defer close(done)
		own, global := bySlot(targets, (*target).global)
		failure = cmp.Or(l.refreshSlot(ctx, own), l.refreshSlot(ctx, global))
	}(context.WithoutCancel(ctx))
	if err = flight.Await(ctx, done); err == nil {
		err = failure
	}
	if err != nil {
		return l.fail(ctx, start, OpRefresh, req, targets, err)
	}
	l.observer.emit(ctx, start, l.requestEvent(OpRefresh, req, targets))
	return nil
}

// refreshSlot waits for the next recount, and drops the old numbers only if that
// fails. If each Refresh killed the running recount, none might ever finish.
func (l *limiter) refreshSlot(ctx context.Context, targets []target) error {
	recounted := slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return t.rule.certain() })
	_, err := l.read(ctx, recounted, query{need: needWitness, strict: true})
	for i := 0; i < len(targets) && err == nil; i++ {
		what := forgetOthers
		if targets[i].rule.certain() {
			what = forgetCount // It is unlimited here, but maybe not in other processes.
		}
		err = invalidate(ctx, l.link, targets[i].redisKey, what)
	}
	if err == nil {
		return nil
	}

	defer l.backlog.wake()
	for i := range targets {
		if !l.backlog.hasRoom(targets[i].redisKey) {
			return fmt.Errorf("%w, and it will not be retried: %w", err, errBacklogFull)
		}
		l.backlog.note(targets[i].redisKey, debt{stale: true})
	}
	if !isOutage(err) {
		_ = l.backlog.flush(ctx, targets) // What fails stays owed.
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
