// Package storage opens the place where a server keeps its counters, and makes limiters on it.
package storage

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsbolt"
)

const (
	connectTimeout = 5 * time.Second
	pingTimeout    = time.Second
)

// Store is memory, a file or Redis. It is safe for concurrent use.
type Store struct {
	client  *redis.Client   // nil unless it is Redis
	journal *watchedJournal // nil unless it is a file

	mu       sync.Mutex
	limiters map[*rediscaps.CountLimiter]bool
}

// Memory returns a store whose counters end with the process.
func Memory() *Store { return &Store{limiters: map[*rediscaps.CountLimiter]bool{}} }

// Disk opens or creates a file. It fails if another process has it, or if it is damaged.
func Disk(path string) (*Store, error) {
	file, err := capsbolt.Open(path)
	if err != nil {
		return nil, err
	}
	s := Memory()
	s.journal = &watchedJournal{file: file}
	return s, nil
}

// Redis connects to a redis://, rediss:// or unix:// URL, and fails if the server does not
// answer. The fragment #insecure skips the check of its certificate. No error has the password.
func Redis(ctx context.Context, rawURL string) (*Store, error) {
	options, err := parseRedisURL(rawURL)
	if err != nil {
		return nil, fmt.Errorf("the Redis URL is not valid: %w", err)
	}
	s := Memory()
	s.client = redis.NewClient(options)
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if err := s.client.Ping(ctx).Err(); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot use Redis at %s: %w", options.Addr, err), s.client.Close())
	}
	return s, nil
}

func parseRedisURL(rawURL string) (*redis.Options, error) {
	rawURL, insecure := strings.CutSuffix(rawURL, "#insecure")
	options, err := redis.ParseURL(rawURL)
	if _, quotesURL := errors.AsType[*url.Error](err); quotesURL {
		return nil, errors.New("write it as redis://user:password@host:port, and percent-encode the password")
	} else if err != nil {
		return nil, err
	}
	if insecure && options.TLSConfig != nil {
		options.TLSConfig.InsecureSkipVerify = true
	}
	options.ContextTimeoutEnabled = true
	return options, nil
}

// LogRedisTo sends go-redis's own messages, for the whole process, to log at the debug level.
// The limiters report an outage, and go-redis would add a line for each failed dial.
func LogRedisTo(log *slog.Logger) { redis.SetLogger(redisLog{log}) }

type redisLog struct{ *slog.Logger }

func (l redisLog) Printf(ctx context.Context, format string, args ...any) {
	l.DebugContext(ctx, fmt.Sprintf(format, args...))
}

// Client returns the client of a Redis store, and otherwise nil.
func (s *Store) Client() *redis.Client { return s.client }

// Journal returns the journal of a store on disk, and otherwise nil.
func (s *Store) Journal() rediscaps.Journal {
	if s.journal == nil {
		return nil
	}
	return s.journal
}

// NewLimiter returns a limiter on the store. Close drains it.
func (s *Store) NewLimiter(cfg rediscaps.CountConfig) (limiter *rediscaps.CountLimiter, err error) {
	if cfg.Journal = s.Journal(); s.client != nil {
		limiter, err = rediscaps.NewCountLimiter(s.client, cfg)
	} else {
		limiter, err = rediscaps.NewLocalCountLimiter(cfg)
	}
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limiters[limiter] = true
	return limiter, nil
}

// Retire drains a limiter that is no longer used, and forgets it.
func (s *Store) Retire(ctx context.Context, limiter *rediscaps.CountLimiter) error {
	s.mu.Lock()
	delete(s.limiters, limiter)
	s.mu.Unlock()
	return limiter.Drain(ctx)
}

// Ready returns an error if the store is a Redis that does not answer within about a second,
// or a file that cannot be written.
func (s *Store) Ready(ctx context.Context) error {
	if s.journal != nil {
		return s.journal.ready()
	}
	if s.client == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	if err := s.client.Ping(ctx).Err(); err != nil {
		return fmt.Errorf("no answer from Redis: %w", err)
	}
	return nil
}

// Close drains the limiters until ctx ends, and then closes the store. Call it once the requests have ended.
func (s *Store) Close(ctx context.Context) error {
	s.mu.Lock()
	limiters := slices.Collect(maps.Keys(s.limiters))
	s.mu.Unlock()
	var errs []error
	for _, limiter := range limiters {
		errs = append(errs, s.Retire(ctx, limiter))
	}
	if s.client != nil {
		errs = append(errs, s.client.Close())
	}
	if s.journal != nil {
		errs = append(errs, s.journal.Close())
	}
	return errors.Join(errs...)
}
