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
	reserve, read, settle, adjust, extend, release, invalidate *link.Script
	sweep, begin, prolong, setMax, finish, prefetch, giveBack  *link.Script
}

// LoadScripts reads the scripts from the directory lua of files.
func LoadScripts(files fs.FS) *Scripts {
	load := func(name string) *link.Script { return link.NewScript(script.Source(files, name)) }
	return &Scripts{
		reserve: load("reserve"), read: load("read"), settle: load("settle"), adjust: load("adjust"),
		extend: load("extend"), release: load("release"), invalidate: load("invalidate"), sweep: load("sweep"),
		begin: load("begin"), prolong: load("prolong"), setMax: load("setmax"), finish: load("finish"),
		prefetch: load("prefetch"), giveBack: load("give_back"),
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

// Renew implements [store.Store].
func (s *Store) Renew(ctx context.Context, c store.Counter, ticket store.Ticket, renewal store.Renewal) (bool, error) {
	args := []any{appendRule(nil, c.Rule), appendID(nil, ticket.ID), []byte{ticket.Seat}, renewal.Report, ticket.Found}
	if later := renewal.Later; later != nil {
		args = append(args, appendID(nil, later.ID), []byte{later.Seat})
	}
	reply, err := s.call(ctx, &scriptCall{script: s.scripts.extend, keys: []string{c.Key}, args: args})
	held := reply.number() == 1
	return held, reply.end(err)
}

// Release implements [store.Store].
func (s *Store) Release(ctx context.Context, claims []store.Claim) error {
	call := &scriptCall{script: s.scripts.release}
	for i := range claims {
		call.keys, call.args = append(call.keys, claims[i].Key), append(call.args, claims[i].Amount)
	}
	_, err := s.call(ctx, call)
	if mustSplit(err, len(claims)) {
		return oneByOne(claims, func(one []store.Claim) error { return s.Release(ctx, one) })
	}
	return err
}

// Invalidate implements [store.Store].
func (s *Store) Invalidate(ctx context.Context, key string, scope store.Scope) error {
	_, err := s.call(ctx, &scriptCall{script: s.scripts.invalidate, keys: []string{key}, args: []any{string(scope)}})
	return err
}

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

// scriptCall is one run of a script that is not merged with others. It carries on
// earlier work, so it is queued even when the link's queue is full.
type scriptCall struct {
	script *link.Script
	keys   []string
	args   []any
	reply  reply

	// abandon, if set, is called if the script may have run unseen by the caller.
	abandon func()
}

var scriptCommand = &link.Command[scriptCall]{
	Essential: true,
	Script:    func(call *scriptCall) *link.Script { return call.script },
	Write: func(args *link.Args, calls []*scriptCall) {
		for _, key := range calls[0].keys {
			args.Key(key)
		}
		args.Add(calls[0].args...)
	},
	Read: func(cmd *redis.Cmd, calls []*scriptCall) (err error) {
		calls[0].reply, err = readReply(cmd)
		return err
	},
	Orphan: func(call *scriptCall) {
		if call.abandon != nil {
			call.abandon()
		}
	},
}

// call returns an empty reply along with an error.
func (s *Store) call(ctx context.Context, call *scriptCall) (reply, error) {
	if err := link.Do(ctx, s.link, scriptCommand, call.keys[0], call); err != nil {
		return reply{}, classify(err)
	}
	return call.reply, nil
}
