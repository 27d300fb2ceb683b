// Package limitador is limitador-server: Limitador's command line, HTTP API, gRPC
// services and metrics, on rediscaps.
//
// Each namespace has a limiter of its own, with one fixed window for each limit, named by the
// limit's identity. Package limits decides which apply. A request then carries an attribute for
// each of those, whose value picks the counter. All counters belong to one tenant, so that a
// request is checked and counted on all of them in one atomic step.
package limitador

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/storage"
)

const (
	tenant = "all"

	// longestWindow is the library's, in seconds.
	longestWindow = 10 * 365 * 24 * 60 * 60

	// forgetTimeout is how long a reload may spend on deleting the counters of removed limits.
	forgetTimeout = 10 * time.Second
)

// service makes the decisions. It is safe for concurrent use, but for setLimits with itself.
type service struct {
	options    *options
	store      *storage.Store
	metrics    *metrics
	namespaces atomic.Pointer[map[string]*namespace]
}

// namespace is one version of a namespace's limits. The limiters last from one version to the next.
type namespace struct {
	limits  []*limits.Limit
	windows *rediscaps.CountLimiter
	holds   *rediscaps.CountLimiter // a concurrent limit beside each window, for Reserve
}

func newService(o *options, store *storage.Store) *service {
	s := &service{options: o, store: store}
	s.namespaces.Store(&map[string]*namespace{})
	s.metrics = newMetrics(o, store, func(name string) bool { return s.namespace(name) != nil })
	return s
}

// namespace returns nil for one that has no limits.
func (s *service) namespace(name string) *namespace { return (*s.namespaces.Load())[name] }

// setLimits puts the limits in force. Those that keep their identity keep their counters.
func (s *service) setLimits(ctx context.Context, all []*limits.Limit) error {
	previous, next := *s.namespaces.Load(), map[string]*namespace{}
	for _, limit := range all {
		if next[limit.Namespace] == nil {
			next[limit.Namespace] = new(namespace)
		}
		next[limit.Namespace].limits = append(next[limit.Namespace].limits, limit)
	}
	// Only a new limiter can fail for a reason outside the file, so those come before any change.
	for name, ns := range next {
		if old := previous[name]; old != nil {
			ns.windows, ns.holds = old.windows, old.holds
		} else if err := s.open(ns); err != nil {
			s.retire(ctx, next, previous)
			return fmt.Errorf("namespace %q: %w", name, err)
		}
	}

	forgetting, cancel := context.WithTimeout(ctx, forgetTimeout)
	defer cancel()
	var errs []error
	for name, old := range previous {
		if err := old.forgetRemoved(forgetting, next[name]); err != nil {
			slog.Error("the counters of removed limits stay until their windows end", "namespace", name, "error", err)
		}
		if ns := next[name]; ns != nil {
			errs = append(errs, ns.windows.SetLimits(ns.asWindows()), ns.holds.SetLimits(ns.asHolds()))
		}
	}
	s.namespaces.Store(&next)
	s.retire(forgetting, previous, next)
	return errors.Join(errs...)
}

func (s *service) open(ns *namespace) (err error) {
	prefetch, timeout := s.options.storage.prefetch, s.options.storage.timeout
	ns.windows, err = s.store.NewLimiter(rediscaps.CountConfig{
		Limits: ns.asWindows(), Timeout: timeout, Prefetch: prefetch, Lease: max(30*time.Second, 3*prefetch),
	})
	if err == nil {
		ns.holds, err = s.store.NewLimiter(rediscaps.CountConfig{Limits: ns.asHolds(), Timeout: timeout, RememberIDs: time.Second})
	}
	return err
}

// retire ends the limiters of the namespaces that are not kept.
func (s *service) retire(ctx context.Context, namespaces, kept map[string]*namespace) {
	for name, ns := range namespaces {
		for _, limiter := range []*rediscaps.CountLimiter{ns.windows, ns.holds} {
			if limiter != nil && kept[name] == nil {
				_ = s.store.Retire(ctx, limiter) // What it has left to say is about counters that are gone.
			}
		}
	}
}

// forgetRemoved deletes the counters of the limits that next lacks. next may be nil.
func (ns *namespace) forgetRemoved(ctx context.Context, next *namespace) error {
	if !slices.ContainsFunc(ns.limits, func(l *limits.Limit) bool { return next.limit(l.Identity) == nil }) {
		return nil
	}
	for counter, err := range ns.windows.ListTenant(ctx, tenant) {
		if err == nil && next.limit(counter.Key.Limit) == nil {
			err = ns.windows.Reset(ctx, counter.Key)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// limit returns nil if there is none with that identity, or no namespace.
func (ns *namespace) limit(identity string) *limits.Limit {
	for i := 0; ns != nil && i < len(ns.limits); i++ {
		if ns.limits[i].Identity == identity {
			return ns.limits[i]
		}
	}
	return nil
}

func (ns *namespace) asWindows() []rediscaps.Limit {
	windows := ns.translate("limitador")
	for i, limit := range ns.limits {
		windows[i].Window = max(time.Second, windowOf(limit)) // No request names a limit of 0 seconds.
	}
	return windows
}

func (ns *namespace) asHolds() []rediscaps.Limit {
	holds := ns.translate("limitador-holds")
	for i := range holds {
		holds[i].Concurrent = true
	}
	return holds
}

// translate returns limits that each apply to the requests with an attribute of their name.
func (ns *namespace) translate(prefix string) []rediscaps.Limit {
	name := prefix + "/" + ns.limits[0].Namespace
	if len(name) > rediscaps.MaxNameLength {
		name = fmt.Sprintf("%s#%x", prefix, sha256.Sum256([]byte(name)))
	}
	translated := make([]rediscaps.Limit, len(ns.limits))
	for i, limit := range ns.limits {
		translated[i] = rediscaps.Limit{
			Namespace: rediscaps.Namespace(name), Name: limit.Identity, Max: amountOf(limit.Max),
			Conditions: []rediscaps.Condition{rediscaps.Has(limit.Identity)}, Variables: []string{limit.Identity},
		}
	}
	return translated
}

func windowOf(limit *limits.Limit) time.Duration {
	return time.Duration(min(limit.Seconds, longestWindow)) * time.Second //nolint:gosec // min bounds it
}

// amountOf returns n, or the most that the library counts.
func amountOf(n uint64) int64 { return int64(min(n, uint64(rediscaps.MaxAmount))) } //nolint:gosec // min bounds it

// unsigned converts one of the library's counts.
func unsigned(n int64) uint64 { return uint64(max(0, n)) }
