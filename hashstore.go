package rediscaps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/cache"
	"github.com/rediscaps/rediscaps/internal/codec"
)

const (
	// MaxIDs is the most ids that one call of GetMany, GetOrLoadMany or Delete takes.
	MaxIDs = 100_000

	defaultMaxValueSize = 1 << 20
)

// HashConfig configures a [HashStore]. A zero setting has its default.
type HashConfig struct {
	// Namespace and Name identify the store. Both are required.
	Namespace Namespace
	Name      string

	// TTL is how long an entry lives, to the millisecond. It is required. An entry
	// that a loader fills gets up to a tenth less, at random, of this or of NotFoundTTL,
	// so that entries that are loaded together do not expire together.
	TTL time.Duration

	// NotFoundTTL is how long a loader's [ErrNotFound] is cached. By default it
	// is not.
	NotFoundTTL time.Duration

	// RefreshAfter, if set, must be less than TTL. When GetOrLoad or
	// GetOrLoadMany finds an entry this old, it returns the entry, and one process
	// loads it again in the background. So a loader may run after the call that
	// it was given to has returned. If that load fails, the entry is served until
	// its TTL ends. Each entry costs a second, small key.
	RefreshAfter time.Duration

	// MaxLoads is the most loaders that this store runs at once. Further loads
	// wait in order, and are an [ErrUnavailable] after CallbackTimeout. If the
	// store's loaders call the store again, directly or through other stores,
	// a load that a loader waits for may exceed the bound, since it could
	// otherwise wait for ever. By default there is no bound.
	MaxLoads int

	// Codec encodes the values. The default is encoding/json, which stores a
	// []byte as base64. A value must survive the codec: in JSON a NaN or a field
	// of an interface type with methods is an error. JSON would change text that is
	// not UTF-8, and an integer past 2^53 in an interface. Set refuses such a value,
	// and GetOrLoad returns it uncached.
	Codec Codec

	// MaxValueSize is the most bytes that an encoded value may have. The default
	// is 1 MiB.
	MaxValueSize int

	// Timeout is how long Redis may be silent before it counts as down, as in
	// [CountConfig]. The default is 500 ms.
	Timeout time.Duration

	// CallbackTimeout is the deadline for a loader. The default is 10 s.
	CallbackTimeout time.Duration

	// Observer, if set, is told of every [Event].
	Observer func(context.Context, Event)
}

// HashStore caches entities of type T, by tenant and id.
//
// Read through [HashStore.GetOrLoad], and call [HashStore.Delete] after each
// write to the database: a load that began before the Delete then never stores
// its value. A hit takes one round trip, as do Set, Clear, and GetMany and
// Delete of many ids. Concurrent calls share theirs.
//
// An entry can be stale until its TTL only:
//
//   - after Sets that race, or that the network delays;
//   - after a write that Redis lost in a restart or failover, unless its process
//     makes up for it. Where scripts may read INFO, a store remembers the last
//     10,000 entries that it set, deleted or cleared. Within 2 s of its next use
//     of a server that has been replaced, it deletes those that the old one took;
//   - after a failed write that its process did not live, or have room, to retry;
//   - on a client that reads from replicas or a client-side cache, or a Ring whose
//     shards come and go.
//
// A HashStore is safe for concurrent use. It borrows its client, needs no Close,
// and keeps no goroutine while it is idle and Redis is well.
type HashStore[T any] struct {
	cfg   *HashConfig // with its defaults; a pointer keeps the type comparable
	shape *codec.Shape
	cache *cache.Cache
}

// NewHashStore checks cfg and returns a store. It does no I/O. The error is an
// [ErrConfig] that names the bad field.
func NewHashStore[T any](client redis.UniversalClient, cfg HashConfig) (*HashStore[T], error) {
	err := cmp.Or(
		checkClient(client),
		checkName("Namespace", string(cfg.Namespace)),
		checkName("Name", cfg.Name),
		checkDuration("TTL", cfg.TTL),
		defaultDuration("NotFoundTTL", &cfg.NotFoundTTL, 0),
		defaultDuration("RefreshAfter", &cfg.RefreshAfter, 0),
		defaultDuration("Timeout", &cfg.Timeout, defaultTimeout),
		defaultDuration("CallbackTimeout", &cfg.CallbackTimeout, defaultCallbackTimeout),
	)
	if err != nil {
		return nil, err
	}
	if cfg.MaxValueSize < 0 {
		return nil, configErrorf("MaxValueSize is %d, and must not be negative", cfg.MaxValueSize)
	}
	if cfg.MaxLoads < 0 {
		return nil, configErrorf("MaxLoads is %d, and must not be negative", cfg.MaxLoads)
	}
	if cfg.RefreshAfter.Milliseconds() >= cfg.TTL.Milliseconds() {
		return nil, configErrorf("RefreshAfter is %v, and must be less than TTL, which is %v", cfg.RefreshAfter, cfg.TTL)
	}
	cfg.MaxValueSize = cmp.Or(cfg.MaxValueSize, defaultMaxValueSize)
	if cfg.Codec == nil {
		cfg.Codec = jsonCodec{}
	}
	shape := codec.ShapeOf(reflect.TypeFor[T](), cfg.usesJSON())
	return &HashStore[T]{cfg: &cfg, shape: shape, cache: cache.New(client, cfg.internal())}, nil
}

func (cfg HashConfig) internal() cache.Config {
	key := func(tenant string) Key { return Key{Namespace: cfg.Namespace, Limit: cfg.Name, Tenant: tenant} }
	o := observer{store: StoreHash, notify: cfg.Observer}
	return cache.Config{
		Namespace: string(cfg.Namespace), Name: cfg.Name, TTL: cfg.TTL, NotFoundTTL: cfg.NotFoundTTL,
		Timeout: cfg.Timeout, LoadTimeout: cfg.CallbackTimeout, MaxValueSize: cfg.MaxValueSize,
		RefreshAfter: cfg.RefreshAfter, MaxLoads: cfg.MaxLoads, Lua: luaFiles,
		Errors: cache.Errors{
			NotFound: ErrNotFound, Unavailable: unavailable, Misuse: configErrorf,
			TooLarge: func(tenant string, size int) error {
				return &SizeError{Key: key(tenant), Max: int64(cfg.MaxValueSize), Size: int64(size)}
			},
		},
		ErrorsOnly: cfg.Observer == nil,
		Observe: func(ctx context.Context, e cache.Event) {
			o.emit(ctx, &Event{
				Op: Op(e.Op), Outcome: Outcome(e.Outcome), Counter: Counter{Key: key(e.Tenant)}, Amount: int64(e.Entries), Err: e.Err,
				Duration: time.Since(e.Start),
			})
		},
	}
}

// Get returns a cached value. If there is none the error is [ErrMiss], and it
// also matches [ErrNotFound] if that answer is cached. An entry that does not
// decode is no miss, but an [ErrDecode]. A field that the entry's writer lacked is
// zero, as it is in GetMany: only GetOrLoad and GetOrLoadMany can load it.
func (s *HashStore[T]) Get(ctx context.Context, tenant, id string) (value T, err error) {
	if err := checkIDs(tenant, id); err != nil {
		return value, s.cache.Reject(ctx, cache.OpGet, tenant, 1, err)
	}
	missing := ErrMiss
	err = s.cache.Get(ctx, tenant, []string{id}, func(_ int, r cache.Result) (err error) {
		if r.Err != nil {
			missing = errCachedNotFound
			return nil //nolint:nilerr // a cached "not found" is no failure
		}
		missing = nil
		value, err = decodeOne(id, r, s.decode)
		return err
	})
	return value, cmp.Or(err, missing)
}

var errCachedNotFound = fmt.Errorf("%w: %w", ErrMiss, ErrNotFound)

// GetMany returns the cached values among up to [MaxIDs] ids. If entries do not
// decode, it returns the others together with an [ErrDecode] for the first.
//
// A reply that takes 20 times Timeout is an [ErrUnavailable], so ask for large
// values a few at a time.
func (s *HashStore[T]) GetMany(ctx context.Context, tenant string, ids ...string) (map[string]T, error) {
	if err := checkIDs(tenant, ids...); err != nil {
		return nil, s.cache.Reject(ctx, cache.OpGet, tenant, len(ids), err)
	}
	page := newPage(ids, s.decode)
	err := s.cache.Get(ctx, tenant, ids, page.add)
	if err != nil && !errors.Is(err, ErrDecode) {
		return nil, err
	}
	return page.values, err
}

// GetOrLoad returns the cached value, or else the one that load returns, which
// it caches. load's error is returned as it is, and an [ErrNotFound] is cached for
// NotFoundTTL. A cached one comes back as the bare ErrNotFound, without the text or
// status that load wrapped it in.
//
// An entry is loaded again if it does not decode, or if its writer lacked a field
// of T or of a struct inside T, as after a deploy. A value over MaxValueSize is
// returned but not cached. So is one that the default Codec would change, which
// each caller loads for itself.
//
// Callers in all processes who miss together cause one load, and each gets its
// own copy of the value, by way of the Codec. So load gets the first caller's
// context values but not its cancellation, and CallbackTimeout as its deadline.
// A panic in it becomes an error for all who wait. A caller who has seen two
// loads of other processes end with nothing cached waits no longer: it loads,
// and stores nothing.
//
// A load that began before a Set, Delete or Clear never stores its value, and a
// caller who arrives afterwards never gets it. While Redis is down GetOrLoad
// loads, one load for each id and process at a time, and then knows only of this
// process's writes.
//
// load may call GetOrLoad with its context, on any store. A call that would wait
// for its own loader, directly or through others in this process, is an
// [ErrConfig] that names the cycle.
//
// A Redis that refuses the client or has too many calls waiting is an
// [ErrUnavailable], and so is a deadline of ctx that ends a wait.
func (s *HashStore[T]) GetOrLoad(ctx context.Context, tenant, id string, load func(context.Context) (T, error)) (value T, err error) {
	if load == nil {
		return value, configErrorf("GetOrLoad's load function is nil")
	}
	if err := checkIDs(tenant, id); err != nil {
		return value, s.cache.Reject(ctx, cache.OpGet, tenant, 1, err)
	}
	loader := func(ctx context.Context, _ []string) ([]cache.Result, error) {
		value, err := load(ctx)
		if err != nil {
			return []cache.Result{{Err: err}}, nil //nolint:nilerr // it is the id's result
		}
		return []cache.Result{s.encode(value)}, nil
	}
	var notFound error
	err = s.cache.GetOrLoad(ctx, tenant, []string{id}, loader, func(_ int, r cache.Result) (err error) {
		if notFound = r.Err; notFound == nil {
			value, err = decodeOne(id, r, s.decodeWhole)
		}
		return err
	})
	return value, cmp.Or(err, notFound)
}

// GetOrLoadMany is [HashStore.GetOrLoad] for up to [MaxIDs] ids, and keeps all its
// promises for each. It calls load once, with the ids that are neither cached nor
// being loaded by another caller, and then waits for the other callers' loads.
// load is called again only for ids that those leave without a result, and for
// RefreshAfter.
//
// An id that load leaves out of its map is not found: it is left out of the result,
// and that is cached for NotFoundTTL. Ids that load was not asked for are ignored.
// If a load fails, even with ErrNotFound, the result is nil and the error.
//
// It takes one round trip if all ids hit, and three to load up to 5,000.
func (s *HashStore[T]) GetOrLoadMany(
	ctx context.Context, tenant string, ids []string, load func(ctx context.Context, missing []string) (map[string]T, error),
) (map[string]T, error) {
	if load == nil {
		return nil, configErrorf("GetOrLoadMany's load function is nil")
	}
	if err := checkIDs(tenant, ids...); err != nil {
		return nil, s.cache.Reject(ctx, cache.OpGet, tenant, len(ids), err)
	}
	loader := func(ctx context.Context, missing []string) ([]cache.Result, error) {
		loaded, err := load(ctx, slices.Clone(missing)) // It may sort them.
		if err != nil {
			return nil, err
		}
		results := make([]cache.Result, len(missing))
		for i, id := range missing {
			if value, found := loaded[id]; found {
				results[i] = s.encode(value)
			} else {
				results[i].Err = ErrNotFound
			}
		}
		return results, nil
	}
	page := newPage(ids, s.decodeWhole)
	err := s.cache.GetOrLoad(ctx, tenant, ids, loader, page.add)
	if err != nil {
		return nil, err
	}
	return page.values, nil
}

// Set caches a value for the store's TTL, and revokes any load in flight. Of two
// Sets that race either may win, so prefer Delete after a write to the database.
//
// A value over MaxValueSize is a [*SizeError]. A Set that fails for that reason, or
// because of the Codec, Redis or ctx, deletes the old entry as Delete would.
func (s *HashStore[T]) Set(ctx context.Context, tenant, id string, value T) error {
	return s.SetTTL(ctx, tenant, id, value, s.cfg.TTL)
}

// SetTTL is Set with a TTL of its own, from a millisecond to 10 years. Any
// other is an [ErrConfig].
func (s *HashStore[T]) SetTTL(ctx context.Context, tenant, id string, value T, ttl time.Duration) error {
	err := checkIDs(tenant, id)
	if err == nil && checkDuration("", ttl) != nil {
		err = configErrorf("the TTL %v is not from 1ms to 10 years", ttl)
	}
	if err != nil {
		return s.cache.Reject(ctx, cache.OpSet, tenant, 1, err)
	}
	return s.cache.Set(ctx, tenant, id, s.encode(value), ttl)
}

// Delete removes up to [MaxIDs] entries, and revokes their loads in flight. It
// does its work even when ctx is cancelled.
//
// After an [ErrUnavailable] this process no longer serves the entries, and it
// deletes them once Redis is back. It remembers 10,000 entries, then 10,000 whole
// tenants to clear; past that the Observer gets an OpDelete with OutcomeDiscarded.
func (s *HashStore[T]) Delete(ctx context.Context, tenant string, ids ...string) error {
	if err := checkIDs(tenant, ids...); err != nil {
		return s.cache.Reject(ctx, cache.OpDelete, tenant, len(ids), err)
	}
	return s.cache.Delete(ctx, tenant, ids)
}

// Clear is Delete for all of one tenant's entries in this store. It costs the
// same for ten as for a million: they vanish at once, and their memory comes
// free as their TTLs end.
func (s *HashStore[T]) Clear(ctx context.Context, tenant string) error {
	if err := checkIDs(tenant); err != nil {
		return s.cache.Reject(ctx, cache.OpClear, tenant, 1, err)
	}
	return s.cache.Clear(ctx, tenant)
}

func checkIDs(tenant string, ids ...string) error {
	if err := checkID("tenant", tenant); err != nil {
		return err
	}
	if len(ids) > MaxIDs {
		return invalidErrorf("there are %d ids, and the most is %d", len(ids), MaxIDs)
	}
	for _, id := range ids {
		if err := checkID("id", id); err != nil {
			return err
		}
	}
	return nil
}
