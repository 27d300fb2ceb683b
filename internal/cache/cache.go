package cache

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/link"
)

// Config is a HashConfig that has been checked and given its defaults.
type Config struct {
	Namespace, Name      string
	TTL, NotFoundTTL     time.Duration
	Timeout, LoadTimeout time.Duration
	RefreshAfter         time.Duration // 0: never
	MaxValueSize         int
	MaxLoads             int // 0: no bound

	Lua     fs.FS // holds lua/*.lua
	Errors  Errors
	Observe func(context.Context, Event)

	// ErrorsOnly keeps from Observe the events that carry no error, and leaves Start
	// zero in the others, so that a hit pays nothing for them.
	ErrorsOnly bool
}

// Errors lets the cache return the errors of the public package.
type Errors struct {
	NotFound    error
	Unavailable func(ctx context.Context, cause error) error
	TooLarge    func(tenant string, size int) error
	Misuse      func(format string, args ...any) error
}

// Result is what is known of one id: its encoded value, or why it has none.
type Result struct {
	Body  string
	Shape string // the fields that its writer had, in a text with no space; or empty
	Err   error

	// Lossy is set in place of Body for a value that the codec would change.
	Lossy *Lossy
}

// Lossy is a value that is never stored. Nothing can copy it, so it goes only to
// the caller who loaded it.
type Lossy struct {
	Value any
	Cause error
}

// stored returns a value as an entry holds it after the generation.
func (r Result) stored() string {
	if r.Shape == "" {
		return string(kindValue) + r.Body
	}
	return string(kindShaped) + r.Shape + " " + r.Body
}

// Accept hands the caller the result for its i-th id, on its own goroutine. It
// returns an error if the body does not decode, or is of no use to it.
type Accept func(i int, result Result) error

// Cache is one named store. It is safe for concurrent use.
type Cache struct {
	cfg                  Config
	link                 *link.Link
	scripts              scripts
	generations, entries keys.Space
	markers              keys.Space
	loads                registry
	permits              *permits // nil without MaxLoads
	claiming             keySet
	asks                 []*Cache // the stores that its loaders have waited for
	pending              *pendingDeletes
	journal              journal
}

// New returns a cache that borrows client. It does no I/O.
func New(client redis.UniversalClient, cfg Config) *Cache {
	c := &Cache{
		cfg:         cfg,
		link:        link.New(client, cfg.Timeout),
		scripts:     loadScripts(cfg.Lua),
		generations: keys.NewSpace(cfg.Namespace, keys.Generation, cfg.Name, ""),
		entries:     keys.NewSpace(cfg.Namespace, keys.Entry, cfg.Name, ":"),
		markers:     keys.NewSpace(cfg.Namespace, keys.Marker, cfg.Name, ":"),
		permits:     newPermits(cfg.MaxLoads),
	}
	c.pending = newPendingDeletes(c.deleteKeys)
	return c
}

// keysOf returns the key of the tenant's generation, and then those of the
// entries. Every list of keys in this package has that order unless it says not.
func (c *Cache) keysOf(tenant string, ids []string) []string {
	all := append(make([]string, 0, 1+len(ids)), c.generations.Key(tenant, ""))
	return appendKeys(all, c.entries, tenant, ids)
}

// appendKeys adds a key for each id. Several share one allocation.
func appendKeys(all []string, space keys.Space, tenant string, ids []string) []string {
	if len(ids) == 1 {
		return append(all, space.Key(tenant, keys.Escape(ids[0])))
	}
	prefix, size := space.Key(tenant, ""), 0
	for _, id := range ids {
		size += len(prefix) + len(id)
	}
	var text strings.Builder
	text.Grow(size)
	for _, id := range ids {
		from := text.Len()
		text.WriteString(prefix)
		text.WriteString(keys.Escape(id))
		all = append(all, text.String()[from:])
	}
	return all
}

// Get hands accept the ids that are cached, as a value or as not found. It goes
// on after an error from accept, and returns the first.
func (c *Cache) Get(ctx context.Context, tenant string, ids []string, accept Accept) error {
	if len(ids) == 0 {
		return nil
	}
	start := c.now()
	entries, err := c.read(ctx, c.keysOf(tenant, ids))
	if err != nil {
		return c.report(ctx, start, OpGet, tenant, len(ids), c.cfg.Errors.Unavailable(ctx, err))
	}
	hits, failures := 0, 0
	for i, e := range entries {
		if hit, failure := c.offer(i, e, accept); hit {
			hits++
		} else if failure != nil {
			failures++
			err = cmp.Or(err, failure)
		}
	}
	c.emit(ctx, start, OpGet, Hit, tenant, hits, nil)
	c.emit(ctx, start, OpGet, Miss, tenant, len(ids)-hits-failures, nil)
	c.emit(ctx, start, OpGet, Failed, tenant, failures, err)
	return err
}

// offer hands an entry to accept if it has an answer, and reports whether the
// answer was taken.
func (c *Cache) offer(i int, e entry, accept Accept) (hit bool, err error) {
	switch e.kind() {
	case kindValue:
		err = accept(i, Result{Body: e.body()})
	case kindShaped:
		shape, body, ok := strings.Cut(e.body(), " ")
		if !ok {
			return false, nil
		}
		err = accept(i, Result{Body: body, Shape: shape})
	case kindNotFound:
		err = accept(i, Result{Err: c.cfg.Errors.NotFound})
	default:
		return false, nil
	}
	return err == nil, err
}

func (c *Cache) read(ctx context.Context, keys []string) ([]entry, error) {
	if err := c.pending.flush(ctx, keys); err != nil {
		return nil, err
	}
	entries, err := fetch(ctx, c.link, keys)
	if err == nil {
		c.noteUse()
	}
	return entries, err
}

// Set stores a value. If it can't, or if the value did not encode, it deletes the
// entry, since the caller knows that to be out of date.
func (c *Cache) Set(ctx context.Context, tenant, id string, value Result, ttl time.Duration) error {
	start, keys := c.now(), c.keysOf(tenant, []string{id})
	c.loads.revoke(keys[1:])
	if err := cmp.Or(value.Err, c.checkStorable(tenant, value)); err != nil {
		if failure := c.remove(ctx, tenant, keys[1:]); failure != nil {
			c.emit(ctx, start, OpDelete, Failed, tenant, 1, failure)
		}
		return c.report(ctx, start, OpSet, tenant, 1, err)
	}

	err := c.pending.flush(ctx, keys)
	if err == nil {
		call := c.newCall(c.scripts.set, tenant, c.cfg.RefreshAfter.Milliseconds())
		call.add(keys[1], newToken(), value.stored(), ttl.Milliseconds())
		call.keys = c.appendMarkers(call.keys, tenant, id)
		if err = link.Do(ctx, c.link, beginCommand, keys[0], call); err == nil {
			c.noteWrite(tenant, keys[1], call.server())
			c.noticeMissingServerID(ctx, tenant)
		}
	}
	if err != nil {
		err = c.removeLater(ctx, tenant, keys[1:], err)
	}
	return c.report(ctx, start, OpSet, tenant, 1, err)
}

func (c *Cache) checkStorable(tenant string, value Result) error {
	if value.Lossy != nil {
		return value.Lossy.Cause
	}
	if len(value.Body) > c.cfg.MaxValueSize {
		return c.cfg.Errors.TooLarge(tenant, len(value.Body))
	}
	return nil
}

// Delete removes entries, even if ctx is cancelled.
func (c *Cache) Delete(ctx context.Context, tenant string, ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	start, keys := c.now(), c.keysOf(tenant, ids)
	c.loads.revoke(keys[1:])
	return c.report(ctx, start, OpDelete, tenant, len(ids), c.remove(ctx, tenant, keys[1:]))
}

// Clear removes all of a tenant's entries, even if ctx is cancelled.
func (c *Cache) Clear(ctx context.Context, tenant string) error {
	start, generation := c.now(), c.generations.Key(tenant, "")
	c.loads.revokeTenant(tenant)
	return c.report(ctx, start, OpClear, tenant, 1, c.remove(ctx, tenant, []string{generation}))
}

// remove deletes the doomed keys now, or else later.
func (c *Cache) remove(ctx context.Context, tenant string, doomed []string) error {
	err := flight.Finish(ctx, context.DeadlineExceeded, func(ctx context.Context) error { return c.deleteKeys(ctx, tenant, doomed) })
	if err != nil {
		return c.removeLater(ctx, tenant, doomed, err)
	}
	c.noticeMissingServerID(ctx, tenant)
	return nil
}

// deleteKeys deletes keys, and remembers them in case Redis loses that.
func (c *Cache) deleteKeys(ctx context.Context, tenant string, keys []string) error {
	servers, err := c.unlink(ctx, keys)
	for i := max(0, len(keys)-journalSize); i < len(keys); i++ {
		c.noteWrite(tenant, keys[i], servers[i])
	}
	return err
}

// removeLater queues the keys of a write that failed, and returns the error for
// the write's caller.
func (c *Cache) removeLater(ctx context.Context, tenant string, doomed []string, cause error) error {
	err := c.cfg.Errors.Unavailable(ctx, cause)
	if !c.pending.add(tenant, c.generations.Key(tenant, ""), doomed) {
		err = fmt.Errorf("%w; %w", err, errTooManyPending)
		c.emit(ctx, c.now(), OpDelete, Discarded, tenant, len(doomed), err)
	}
	return err
}
