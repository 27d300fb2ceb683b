package rediscaps

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"sync"

	"github.com/rediscaps/rediscaps/internal/link"
)

// List yields the counters of the limiter's limits that are live in Redis, for
// all tenants and in no order. It stops after yielding an error.
//
// It walks Redis with SCAN, on every primary of a cluster, so it takes constant
// memory, and time in proportion to all the keys there. As with SCAN, a counter
// can come twice if Redis shrinks its tables meanwhile.
//
// It calls no callback and writes nothing, so its numbers are Redis's best
// knowledge; [CountLimiter.Counters] is the exact one. A counter stays live for
// about ten times RefreshEvery after its last recount, and a windowed one until
// its window ends. Unlimited caps are not kept count of, and are left out.
func (l *CountLimiter) List(ctx context.Context) iter.Seq2[Counter, error] {
	return func(yield func(Counter, error) bool) {
		rules := l.core.rules.Load()
		l.core.list(ctx, rules, countersPattern(rules.namespace, "*"), "", yield)
	}
}

// ListTenant is [CountLimiter.List] for one tenant, with all values of the
// limits' variables and without the Global counters.
func (l *CountLimiter) ListTenant(ctx context.Context, tenant string) iter.Seq2[Counter, error] {
	return func(yield func(Counter, error) bool) {
		if err := checkID("tenant", tenant); err != nil {
			yield(Counter{}, err)
			return
		}
		rules := l.core.rules.Load()
		pattern := countersPattern(rules.namespace, escape(tenant))
		l.core.list(ctx, rules, pattern, pattern, yield) // The pattern has the tenant's hash tag.
	}
}

func (l *limiter) list(ctx context.Context, rules *ruleSet, pattern, near string, yield func(Counter, error) bool) {
	const readsAtOnce = 128
	for page, err := range l.link.Scan(ctx, pattern, near) {
		if errors.Is(err, link.ErrHiddenCluster) {
			err = configErrorf("%w", err)
		}
		if err != nil {
			yield(Counter{}, unavailable(ctx, err))
			return
		}
		for keys := range slices.Chunk(page, readsAtOnce) {
			counters, err := l.liveCounters(ctx, rules, keys)
			if err != nil {
				yield(Counter{}, unavailable(ctx, err))
				return
			}
			for _, counter := range counters {
				if !yield(counter, nil) {
					return
				}
			}
		}
	}
}

// liveCounters reads the keys concurrently, which lets the link batch them. It
// passes over those of other limits, or of an earlier meaning of one of these.
func (l *limiter) liveCounters(ctx context.Context, rules *ruleSet, keys []string) ([]Counter, error) {
	counters := make([]Counter, len(keys))
	errs := make([]error, len(keys))
	var reads sync.WaitGroup
	for i, stored := range keys {
		key, ok := decodeCounterKey(stored)
		if !ok {
			continue
		}
		t, err := rules.targetOf(key)
		if err != nil || t.redisKey != stored {
			continue
		}
		reads.Go(func() {
			var snapshots []snapshot
			if snapshots, errs[i] = l.snapshots(ctx, []target{t}); errs[i] == nil && snapshots[0].live(t.rule) {
				counters[i] = snapshots[0].estimate(&t)
			}
		})
	}
	reads.Wait()
	return slices.DeleteFunc(counters, func(c Counter) bool { return c == Counter{} }), cmp.Or(errs...)
}

// live reports whether the snapshot has a limit and a usage to show.
func (s *snapshot) live(r *rule) bool {
	if r.Window > 0 {
		return s.resets > 0 && (s.basis != 0 || r.certain())
	}
	return s.basis != 0 && s.max != Unlimited
}

// Reset starts one counter afresh, for support. A window ends, so its whole
// amount is available again. A cap forgets its count and limit, and reads them
// again at its next use; it keeps its reservations, so a Reset never lets a
// tenant pass a cap. A key that fits none of the limits is an [ErrInvalid].
func (l *CountLimiter) Reset(ctx context.Context, key Key) error {
	t, err := l.core.rules.Load().targetOf(key)
	if err != nil {
		return err
	}
	return unavailable(ctx, invalidate(ctx, l.core.link, t.redisKey, forgetWindow))
}
