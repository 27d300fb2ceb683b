package tenants

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

// prefix is apart from the library's "rc1:", so neither loads nor purges the other's keys.
const prefix = "rct1:"

// redisTimeout keeps a silent Redis from holding a decision for all of CallbackTimeout.
const redisTimeout = 2 * time.Second

// Store keeps records for good. It is safe for concurrent use, and its own failures are a [rediscaps.ErrUnavailable].
type Store struct{ backend backend }

// A backend has no value for a tenant with no record.
type backend interface {
	get(ctx context.Context, key string) ([]byte, error)
	// swap stores next, or deletes if that is nil, unless the value is no longer old.
	swap(ctx context.Context, key string, old, next []byte) (swapped bool, _ error)
	now(ctx context.Context) (time.Time, error)
}

func keyOf(namespace rediscaps.Namespace, tenant string) string {
	return prefix + "{" + url.QueryEscape(string(namespace)) + ":" + url.QueryEscape(tenant) + "}"
}

// Get returns the tenant's record, which is empty if it has none, as a Global counter's tenant "" has.
func (s *Store) Get(ctx context.Context, namespace rediscaps.Namespace, tenant string) (Record, error) {
	if tenant == "" {
		return Record{}, nil
	}
	stored, err := s.backend.get(ctx, keyOf(namespace, tenant))
	if err != nil {
		return Record{}, unavailable(err)
	}
	return decode(stored)
}

// Update changes the record atomically, and returns it. change is given the store's time,
// and may be called again. Its error is returned as it is, and changes nothing.
func (s *Store) Update(ctx context.Context, namespace rediscaps.Namespace, tenant string, change func(r *Record, now time.Time) error) (Record, error) {
	key := keyOf(namespace, tenant)
	now, err := s.backend.now(ctx)
	if err != nil {
		return Record{}, unavailable(err)
	}
	for ctx.Err() == nil {
		old, err := s.backend.get(ctx, key)
		if err != nil {
			return Record{}, unavailable(err)
		}
		r, err := decode(old)
		if err != nil {
			return Record{}, err
		}
		if err := change(&r, now.UTC().Truncate(time.Millisecond)); err != nil {
			return Record{}, err
		}
		next, err := r.encode()
		if err != nil {
			return Record{}, err
		}
		if swapped, err := s.backend.swap(ctx, key, old, next); err != nil {
			return Record{}, unavailable(err)
		} else if swapped {
			return r, nil
		}
	}
	return Record{}, ctx.Err()
}

func unavailable(err error) error {
	return fmt.Errorf("%w: the tenants' records: %w", rediscaps.ErrUnavailable, err)
}

// OnRedis returns the store that all replicas on a Redis share.
func OnRedis(client *redis.Client) *Store { return &Store{&onRedis{client: client}} }

type onRedis struct {
	client *redis.Client

	// After a read that got no answer, one at a time tries again and the others fail at once.
	// Otherwise every decision in an outage would wait its turn for a timeout.
	down    atomic.Bool
	probing sync.Mutex
}

func (b *onRedis) get(ctx context.Context, key string) ([]byte, error) {
	if b.down.Load() {
		if !b.probing.TryLock() {
			return nil, errors.New("no answer from Redis")
		}
		defer b.probing.Unlock()
	}
	bounded, cancel := context.WithTimeout(ctx, redisTimeout)
	defer cancel()
	value, err := valueOf(b.client.Get(bounded, key))
	if _, answered := errors.AsType[redis.Error](err); ctx.Err() == nil {
		b.down.Store(err != nil && !answered)
	}
	return value, err
}

func valueOf(get *redis.StringCmd) ([]byte, error) {
	if errors.Is(get.Err(), redis.Nil) {
		return nil, nil
	}
	return get.Bytes()
}

func (b *onRedis) swap(ctx context.Context, key string, old, next []byte) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, redisTimeout)
	defer cancel()
	err := b.client.Watch(ctx, func(tx *redis.Tx) error {
		if current, err := valueOf(tx.Get(ctx, key)); err != nil {
			return err
		} else if string(current) != string(old) {
			return redis.TxFailedErr
		}
		_, err := tx.TxPipelined(ctx, func(pipe redis.Pipeliner) error {
			if next == nil {
				return pipe.Del(ctx, key).Err()
			}
			return pipe.Set(ctx, key, next, 0).Err()
		})
		return err
	}, key)
	if errors.Is(err, redis.TxFailedErr) {
		return false, nil
	}
	return err == nil, err
}

// now is Redis's time, by which the counters tell whether a credit has started.
func (b *onRedis) now(ctx context.Context) (time.Time, error) {
	ctx, cancel := context.WithTimeout(ctx, redisTimeout)
	defer cancel()
	return b.client.Time(ctx).Result()
}

// OnJournal loads the records in a journal, which limiters may share, and returns their store.
func OnJournal(journal rediscaps.Journal) (*Store, error) {
	b := &onJournal{journal: journal, values: map[string][]byte{}}
	return &Store{b}, journal.Load(prefix, func(key string, value []byte) error {
		b.values[key] = append([]byte(nil), value...)
		return nil
	})
}

type onJournal struct {
	journal rediscaps.Journal
	writing sync.Mutex // for all of a swap, so that readers don't wait for the disk

	mu     sync.RWMutex
	values map[string][]byte
}

func (b *onJournal) get(_ context.Context, key string) ([]byte, error) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.values[key], nil
}

func (b *onJournal) swap(ctx context.Context, key string, old, next []byte) (bool, error) {
	b.writing.Lock()
	defer b.writing.Unlock()
	if current, err := b.get(ctx, key); string(current) != string(old) {
		return false, err
	}
	if err := b.journal.Write(map[string][]byte{key: next}); err != nil {
		return false, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.values[key] = next; next == nil {
		delete(b.values, key)
	}
	return true, nil
}

func (b *onJournal) now(context.Context) (time.Time, error) { return time.Now(), nil }
