// Package redisstore is the [store.Store] on Redis. Each step is one of the
// scripts in lua/, and each counter is one hash, which docs/storage.md describes.
//
// Concurrent calls of one step are merged into one script call by package link,
// and requests for the same amounts on the same counters into one group, which
// costs Redis about as much as a single request.
//
// go-redis sends a command again when its reply is lost, and a command that timed
// out may still run later. So every step must be safe to repeat. A reservation is
// its own proof that its step has run. A charge leaves no such trace, so it is
// recorded under its sender: see sender.go.
package redisstore

import (
	"context"
	"errors"
	"io/fs"
	"iter"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Scripts are the limiters' Lua programs.
type Scripts struct {
	reserve, read, settle, apply, sweep, begin, finish, prefetch *link.Script
}

// LoadScripts reads the scripts from the directory lua of files.
func LoadScripts(files fs.FS) *Scripts {
	load := func(name string) *link.Script { return link.NewScript(script.Source(files, name)) }
	return &Scripts{
		reserve: load("reserve"), read: load("read"), settle: load("settle"), apply: load("apply"),
		sweep: load("sweep"), begin: load("begin"), finish: load("finish"), prefetch: load("prefetch"),
	}
}

// Store implements [store.BlockStore].
type Store struct {
	link    *link.Link
	scripts *Scripts
	senders senderPool
}

// New returns a store that borrows client. It does no I/O.
func New(client redis.UniversalClient, scripts *Scripts, timeout time.Duration) *Store {
	return &Store{link: link.New(client, timeout), scripts: scripts}
}

// OnEviction is [link.Link.OnEviction].
func (s *Store) OnEviction(notify func(error)) { s.link.OnEviction(notify) }

// Scan implements [store.Store]. Keys have no glob characters to escape.
func (s *Store) Scan(ctx context.Context, prefix, infix string) iter.Seq2[[]string, error] {
	pattern, near := prefix+"*"+infix+"*", ""
	if strings.Contains(prefix, "}") { // It has a whole hash tag, so one server has all the keys.
		near = prefix
	}
	return func(yield func([]string, error) bool) {
		for page, err := range s.link.Scan(ctx, pattern, near) {
			if !yield(page, classify(err)) {
				return
			}
		}
	}
}

// classified is an error from the link that also matches one of package store's.
type classified struct {
	error
	class error
}

func (e classified) Unwrap() []error { return []error{e.error, e.class} }

func classify(err error) error {
	switch {
	case err == nil:
	case errors.Is(err, link.ErrDown):
		return classified{err, store.ErrDown}
	case errors.Is(err, redis.ErrClosed):
		return classified{err, store.ErrClosed}
	case errors.Is(err, link.ErrHiddenCluster):
		return classified{err, store.ErrCannotScan}
	}
	return err
}
