// Package api is the HTTP and gRPC service of the command rediscaps. openapi.json describes its routes.
package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/storage"
	"github.com/rediscaps/rediscaps/server/internal/tenants"
)

// Config configures a [Service].
type Config struct {
	Store *storage.Store // on Redis or on disk

	// Callback, if set, is the URL that counts caps and budgets in the source of truth.
	Callback string

	Access Access
}

// Service decides for the namespaces that [Service.SetLimits] has given it.
type Service struct {
	store     *storage.Store
	records   *tenants.Store
	callback  *callback // or nil
	access    Access
	metrics   *metrics
	log       *eventLog
	unlimited unlimitedIDs

	stopping    context.Context //nolint:containedctx // It outlives all requests.
	stopWaiting context.CancelFunc

	loading sync.Mutex
	// limiters has those of namespaces that have left the file too, since requests may still be using them.
	limiters   map[rediscaps.Namespace]*rediscaps.CountLimiter
	namespaces atomic.Pointer[map[rediscaps.Namespace]*namespace]
}

// New returns a service with no limits yet.
func New(ctx context.Context, cfg Config) (_ *Service, err error) {
	s := &Service{
		store: cfg.Store, access: cfg.Access, metrics: newMetrics(), log: newEventLog(),
		limiters: map[rediscaps.Namespace]*rediscaps.CountLimiter{},
	}
	s.namespaces.Store(new(map[rediscaps.Namespace]*namespace))
	if cfg.Callback != "" {
		if s.callback, err = newCallback(cfg.Callback); err != nil {
			return nil, err
		}
	}
	if s.store.Client() != nil {
		s.records, err = tenants.OnRedis(s.store.Client()), s.checkEviction(ctx)
	} else {
		s.records, err = tenants.OnJournal(s.store.Journal())
	}
	if err != nil {
		return nil, err
	}
	if s.unlimited, err = newUnlimitedIDs(s.store); err != nil {
		return nil, err
	}
	s.stopping, s.stopWaiting = context.WithCancel(context.Background())
	return s, nil
}

// checkEviction refuses a Redis that may drop what nobody else has: the tenants' records,
// which have no TTL, and without a callback the counters too.
func (s *Service) checkEviction(ctx context.Context) error {
	info := s.store.Client().InfoMap(ctx, "memory")
	switch policy := info.Item("Memory", "maxmemory_policy"); {
	case policy == "":
		slog.WarnContext(ctx, "cannot read Redis's maxmemory-policy, which must be noeviction", "error", info.Err())
	case policy == "noeviction", s.callback != nil && strings.HasPrefix(policy, "volatile-"):
	default:
		return fmt.Errorf("the maxmemory-policy of Redis is %q, which may evict what tenants have paid for: set it to noeviction", policy)
	}
	return nil
}

// StopWaiting answers the requests that wait for room, now and from now on, so that they don't hold up a stop.
func (s *Service) StopWaiting() { s.stopWaiting() }

// IsCap reports whether the limit counts what exists, and so needs a callback.
func IsCap(l rediscaps.Limit) bool { return l.Window == 0 && l.Period == "" && !l.Concurrent }

// SetLimits replaces the limits of all namespaces, which capsfile has checked. After an error they are as they were.
func (s *Service) SetLimits(limits []rediscaps.Limit) error {
	next := map[rediscaps.Namespace]*namespace{}
	for _, l := range limits {
		switch {
		case IsCap(l) && s.callback == nil:
			return fmt.Errorf("the limit %q in %q is a cap, which needs --callback to count what exists: "+
				"or give it a window or a period", l.Name, l.Namespace)
		case l.Namespace == unlimitedNamespace:
			return fmt.Errorf("the namespace %q is the server's own", l.Namespace)
		case next[l.Namespace] == nil:
			next[l.Namespace] = &namespace{name: l.Namespace}
		}
		if err := next[l.Namespace].add(l); err != nil {
			return err
		}
	}

	s.loading.Lock()
	defer s.loading.Unlock()
	// Making a limiter can fail on the disk, so all are made before any changes.
	for name, n := range next {
		if s.limiters[name] == nil {
			limiter, err := s.newLimiter(n.limits)
			if err != nil {
				return err
			}
			s.limiters[name] = limiter
		}
		n.limiter = s.limiters[name]
	}
	var err error
	for _, n := range next {
		err = errors.Join(err, n.limiter.SetLimits(n.limits))
	}
	s.namespaces.Store(&next)
	return err
}

func (s *Service) newLimiter(limits []rediscaps.Limit) (*rediscaps.CountLimiter, error) {
	cfg := rediscaps.CountConfig{Limits: limits, Observer: rediscaps.Observers(s.metrics.observe, s.log.observe)}
	if s.records.Feed(&cfg); s.callback != nil {
		cfg.Counter, cfg.SpentFunc = s.callback.count, s.callback.spent
	}
	return s.store.NewLimiter(cfg)
}

// namespace is one namespace's limits, as one version of the file has them.
type namespace struct {
	name       rediscaps.Namespace
	limiter    *rediscaps.CountLimiter
	limits     []rediscaps.Limit
	attributes []string // that any limit names
}

func (s *Service) namespace(name string) (*namespace, error) {
	if n := (*s.namespaces.Load())[rediscaps.Namespace(name)]; n != nil {
		return n, nil
	} else if name == "" {
		return nil, invalidf("the namespace is missing")
	}
	return nil, problemf(http.StatusNotFound, "There is no namespace %s in the file of limits.", quote(name))
}

func (n *namespace) add(l rediscaps.Limit) error {
	// A condition shows its attribute only in its JSON.
	var conditions []struct{ Attr string }
	data, err := json.Marshal(l.Conditions)
	if err = cmp.Or(err, json.Unmarshal(data, &conditions)); err != nil {
		return err
	}
	n.limits, n.attributes = append(n.limits, l), append(n.attributes, l.Variables...)
	for _, c := range conditions {
		n.attributes = append(n.attributes, c.Attr)
	}
	slices.Sort(n.attributes)
	n.attributes = slices.Compact(n.attributes)
	return nil
}

func (n *namespace) limit(name string) (rediscaps.Limit, error) {
	var names []string
	for _, l := range n.limits {
		if names = append(names, l.Name); l.Name == name {
			return l, nil
		}
	}
	return rediscaps.Limit{}, invalidf("there is no limit %s in %q, whose limits are %q", quote(name), n.name, names)
}

func (n *namespace) checkPlan(plan string) error {
	var plans []string
	for _, l := range n.limits {
		for name := range l.Plans {
			plans = append(plans, name)
		}
	}
	if slices.Sort(plans); plan == "" || slices.Contains(plans, plan) {
		return nil
	}
	return invalidf("there is no plan %s in %q, whose plans are %q", quote(plan), n.name, slices.Compact(plans))
}

// checkUnit returns an error unless a limit has that name or that unit.
func (n *namespace) checkUnit(name string) error {
	if slices.ContainsFunc(n.limits, func(l rediscaps.Limit) bool { return l.Name == name || l.Unit == name && name != "" }) {
		return nil
	}
	return invalidf("no limit in %q has the name or the unit %s", n.name, quote(name))
}
