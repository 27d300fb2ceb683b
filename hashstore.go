package rediscaps

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

const (
	// MaxIDs is the most ids that one call of GetMany or Delete takes.
	MaxIDs = 100_000

	defaultMaxValueSize = 1 << 20
)

// Codec turns a [HashStore]'s values into bytes and back. Marshal is given a
// value of the store's type, and Unmarshal a pointer to one, which for a
// HashStore[*T] is a **T. Both must be safe for concurrent use.
type Codec interface {
	Marshal(value any) ([]byte, error)
	Unmarshal(data []byte, into any) error
}

type jsonCodec struct{}

func (jsonCodec) Marshal(value any) ([]byte, error)     { return json.Marshal(value) }
func (jsonCodec) Unmarshal(data []byte, into any) error { return json.Unmarshal(data, into) }

// HashConfig configures a [HashStore]. A zero setting has its default.
type HashConfig struct {
	// Namespace and Name identify the store. Both are required.
	Namespace Namespace
	Name      string

	// TTL is how long an entry lives, to the millisecond. It is required.
	TTL time.Duration

	// NotFoundTTL is how long a loader's [ErrNotFound] is cached. By default it
	// is not.
	NotFoundTTL time.Duration

	// Codec encodes the values. The default is encoding/json, which stores a
	// []byte as base64 and replaces invalid UTF-8 in a string. A value must
	// survive the codec: in JSON a NaN or a field of an interface type with
	// methods is an error, and a large integer in a map[string]any loses digits.
	Codec Codec

	// MaxValueSize is the most bytes that an encoded value may have. The default
	// is 1 MiB.
	MaxValueSize int

	// Timeout is the longest wait for Redis before it counts as down. The
	// default is 500 ms.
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
// An entry can be stale until its TTL only after Sets that race or that the
// network delays, after a write that Redis lost in a failover, after one that
// failed and that its process did not live to retry or had no room for, or on a client set up to read from replicas or a
// client-side cache, or a Ring whose shards come and go.
//
// A HashStore is safe for concurrent use. It borrows its client, needs no Close,
// and keeps no goroutine while it is idle and Redis is well.
type HashStore[T any] struct {
	cache *cache
}

// cache is the part of a HashStore that deals in bytes.
type cache struct {
	cfg         HashConfig // with its defaults
	link        *link.Link
	observer    observer
	generations keyspace
	entries     keyspace
	loads       loads
	pending     *pendingDeletes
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
		defaultDuration("Timeout", &cfg.Timeout, defaultTimeout),
		defaultDuration("CallbackTimeout", &cfg.CallbackTimeout, defaultCallbackTimeout),
	)
	if err != nil {
		return nil, err
	}
	if cfg.MaxValueSize < 0 {
		return nil, configErrorf("MaxValueSize is %d, and must not be negative", cfg.MaxValueSize)
	}
	cfg.MaxValueSize = cmp.Or(cfg.MaxValueSize, defaultMaxValueSize)
	if cfg.Codec == nil {
		cfg.Codec = jsonCodec{}
	}
	c := &cache{
		cfg:         cfg,
		link:        link.New(client, cfg.Timeout),
		observer:    observer{store: StoreHash, notify: cfg.Observer},
		generations: newKeyspace(cfg.Namespace, kindGeneration, cfg.Name),
		entries:     newKeyspace(cfg.Namespace, kindEntry, cfg.Name),
	}
	c.entries.afterTenant += ":"
	c.pending = newPendingDeletes(c.link)
	return &HashStore[T]{cache: c}, nil
}

// Get returns a cached value. If there is none the error is [ErrMiss], and it
// also matches [ErrNotFound] if that answer is cached. An entry that does not
// decode is no miss, but an [ErrDecode].
func (s *HashStore[T]) Get(ctx context.Context, tenant, id string) (value T, err error) {
	c, start := s.cache, s.cache.observer.start()
	entries, err := c.fetch(ctx, tenant, id)
	if err != nil {
		return value, c.report(ctx, start, OpGet, tenant, 1, unavailable(ctx, err))
	}
	switch entries[0].kind() {
	case entryValue:
		if value, err = s.decode(id, entries[0].body()); err != nil {
			return value, c.report(ctx, start, OpGet, tenant, 1, err)
		}
		c.emit(ctx, start, OpGet, OutcomeHit, tenant, 1, nil)
		return value, nil
	case entryNotFound:
		c.emit(ctx, start, OpGet, OutcomeHit, tenant, 1, nil)
		return value, errCachedNotFound
	default:
		c.emit(ctx, start, OpGet, OutcomeMiss, tenant, 1, nil)
		return value, ErrMiss
	}
}

var errCachedNotFound = fmt.Errorf("%w: %w", ErrMiss, ErrNotFound)

// GetMany returns the cached values among up to [MaxIDs] ids. If entries do not
// decode, it returns the others together with an [ErrDecode] for the first.
//
// The whole reply must arrive within Timeout, or Redis counts as down, so ask
// for large values a few at a time.
func (s *HashStore[T]) GetMany(ctx context.Context, tenant string, ids ...string) (map[string]T, error) {
	c, start := s.cache, s.cache.observer.start()
	entries, err := c.fetch(ctx, tenant, ids...)
	if err != nil {
		return nil, c.report(ctx, start, OpGet, tenant, len(ids), unavailable(ctx, err))
	}
	values := make(map[string]T, len(ids))
	hits, misses := 0, 0
	for i, e := range entries {
		switch e.kind() {
		case entryValue:
			value, failure := s.decode(ids[i], e.body())
			if err = cmp.Or(err, failure); failure == nil {
				values[ids[i]] = value
				hits++
			}
		case entryNotFound:
			hits++
		default:
			misses++
		}
	}
	c.emit(ctx, start, OpGet, OutcomeHit, tenant, hits, nil)
	c.emit(ctx, start, OpGet, OutcomeMiss, tenant, misses, nil)
	c.emit(ctx, start, OpGet, OutcomeFailed, tenant, len(ids)-hits-misses, err)
	return values, err
}

// Set caches a value for the store's TTL, and revokes any load in flight. Of two
// Sets that race either may win, so prefer Delete after a write to the database.
//
// A value over MaxValueSize is a [*SizeError]. A Set that fails for that reason, or
// because of the Codec, Redis or ctx, deletes the old entry as Delete would.
func (s *HashStore[T]) Set(ctx context.Context, tenant, id string, value T) error {
	return s.SetTTL(ctx, tenant, id, value, s.cache.cfg.TTL)
}

// SetTTL is Set with a TTL of its own, from a millisecond to 10 years. Any
// other is an [ErrConfig].
func (s *HashStore[T]) SetTTL(ctx context.Context, tenant, id string, value T, ttl time.Duration) error {
	c, start := s.cache, s.cache.observer.start()
	return c.report(ctx, start, OpSet, tenant, 1, func() error {
		keys, err := c.keys(tenant, id)
		if err != nil {
			return err
		}
		if checkDuration("", ttl) != nil {
			return configErrorf("the TTL %v is not from 1ms to 10 years", ttl)
		}
		body, err := s.encode(value)
		if err == nil {
			err = c.checkSize(tenant, body)
		}
		c.loads.revoke(keys[0], keys[1:])
		if err != nil {
			if failure := c.unlink(ctx, tenant, keys[0], keys[1:]); failure != nil {
				c.emit(ctx, start, OpDelete, OutcomeFailed, tenant, 1, failure)
			}
			return err
		}
		call := &scriptCall{script: setScript, keys: keys, args: []any{newToken(), string(entryValue) + body, ttl.Milliseconds()}}
		if err = c.pending.flush(ctx, keys); err == nil {
			err = link.Do(ctx, c.link, scriptCommand, keys[0], call)
		}
		if err != nil {
			return c.deleteLater(ctx, tenant, keys[0], keys[1:], unavailable(ctx, err))
		}
		return nil
	}())
}

// Delete removes up to [MaxIDs] entries, and revokes their loads in flight. It
// does its work even when ctx is cancelled.
//
// After an [ErrUnavailable] this process no longer serves the entries, and it
// deletes them once Redis is back. It remembers 10,000 entries, then 10,000 whole
// tenants to clear; past that the Observer gets an OpDelete with OutcomeDiscarded.
func (s *HashStore[T]) Delete(ctx context.Context, tenant string, ids ...string) error {
	c, start := s.cache, s.cache.observer.start()
	keys, err := c.keys(tenant, ids...)
	if err == nil && len(ids) > 0 {
		c.loads.revoke(keys[0], keys[1:])
		err = c.unlink(ctx, tenant, keys[0], keys[1:])
	}
	return c.report(ctx, start, OpDelete, tenant, len(ids), err)
}

// Clear is Delete for all of one tenant's entries in this store. It costs the
// same for ten as for a million: they vanish at once, and their memory comes
// free as their TTLs end.
func (s *HashStore[T]) Clear(ctx context.Context, tenant string) error {
	c, start := s.cache, s.cache.observer.start()
	keys, err := c.keys(tenant)
	if err == nil {
		c.loads.revokeAll(keys[0])
		err = c.unlink(ctx, tenant, keys[0], keys)
	}
	return c.report(ctx, start, OpClear, tenant, 1, err)
}

func (s *HashStore[T]) encode(value T) (string, error) {
	var subject any = value
	if _, isDefault := s.cache.cfg.Codec.(jsonCodec); isDefault {
		// encoding/json skips pointer methods on a value that has no address.
		subject = &value
	}
	data, err := s.cache.cfg.Codec.Marshal(subject)
	if err != nil {
		return "", configErrorf("store %q cannot encode a %T: %w", s.cache.cfg.Name, value, err)
	}
	return string(data), nil
}

func (s *HashStore[T]) decode(id, body string) (value T, err error) {
	if err := s.cache.cfg.Codec.Unmarshal([]byte(body), &value); err != nil {
		var zero T
		return zero, fmt.Errorf("%w: id %q in store %q, as a %T: %w", ErrDecode, id, s.cache.cfg.Name, zero, err)
	}
	return value, nil
}

// keys returns the key of the tenant's generation, and then those of the entries.
func (c *cache) keys(tenant string, ids ...string) ([]string, error) {
	if err := checkID("tenant", tenant); err != nil {
		return nil, err
	}
	if len(ids) > MaxIDs {
		return nil, invalidErrorf("there are %d ids, and the most is %d", len(ids), MaxIDs)
	}
	keys := make([]string, 1+len(ids))
	keys[0] = c.generations.key(tenant, "")
	for i, id := range ids {
		if err := checkID("id", id); err != nil {
			return nil, err
		}
		keys[1+i] = c.entries.key(tenant, escape(id))
	}
	return keys, nil
}

func (c *cache) fetch(ctx context.Context, tenant string, ids ...string) ([]entry, error) {
	keys, err := c.keys(tenant, ids...)
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	return c.read(ctx, keys)
}

func (c *cache) read(ctx context.Context, keys []string) ([]entry, error) {
	if err := c.pending.flush(ctx, keys); err != nil {
		return nil, err
	}
	return fetch(ctx, c.link, keys)
}

var errUnlinkLate = fmt.Errorf("%w: %w", ErrUnavailable, context.DeadlineExceeded)

func (c *cache) unlink(ctx context.Context, tenant, generation string, keys []string) error {
	err := finishing(ctx, c.cfg.Timeout, errUnlinkLate, func(ctx context.Context) error {
		return unavailable(ctx, unlink(ctx, c.link, keys))
	})
	if err != nil {
		return c.deleteLater(ctx, tenant, generation, keys, err)
	}
	return nil
}

// deleteLater queues the keys of a write that failed with err, and returns the
// error for its caller.
func (c *cache) deleteLater(ctx context.Context, tenant, generation string, keys []string, err error) error {
	if !c.pending.add(generation, keys) {
		err = fmt.Errorf("%w; %w", err, errTooManyPending)
		c.emit(ctx, c.observer.start(), OpDelete, OutcomeDiscarded, tenant, len(keys), err)
	}
	return err
}

func (c *cache) checkSize(tenant, body string) error {
	if len(body) > c.cfg.MaxValueSize {
		return &SizeError{Key: c.key(tenant), Max: int64(c.cfg.MaxValueSize), Size: int64(len(body))}
	}
	return nil
}

func (c *cache) key(tenant string) Key {
	return Key{Namespace: c.cfg.Namespace, Limit: c.cfg.Name, Tenant: tenant}
}

// emit tells the observer about some entries, if there are any.
func (c *cache) emit(ctx context.Context, start time.Time, op Op, outcome Outcome, tenant string, entries int, err error) {
	if entries > 0 && c.observer.notify != nil {
		c.observer.emit(ctx, start, Event{Op: op, Outcome: outcome, Counter: Counter{Key: c.key(tenant)}, Amount: int64(entries), Err: err})
	}
}

// report tells the observer how an operation ended, and returns its error.
func (c *cache) report(ctx context.Context, start time.Time, op Op, tenant string, entries int, err error) error {
	c.emit(ctx, start, op, "", tenant, entries, err)
	return err
}
