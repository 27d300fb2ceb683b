package cache

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/rediscaps/rediscaps/internal/flight"
)

// A loader may call GetOrLoad, on any store, and so wait for another load. If
// such waits form a cycle, none of them ends. So each is recorded, and the one
// that would close a cycle is refused.

// loadWaitsMu guards waitsFor in all loads and asks in all caches, since a cycle
// can span stores. Only calls from inside a loader take it.
var loadWaitsMu sync.Mutex

// loadWait is a loader's wait for one entry of another load.
type loadWait struct {
	load  *load
	entry string // as an error names it
}

type enclosingLoadKey struct{}

// insideLoad returns the context for l's loader.
func insideLoad(ctx context.Context, l *load) context.Context {
	return context.WithValue(ctx, enclosingLoadKey{}, l)
}

// enclosingLoad returns the load whose loader ctx comes from, or nil.
func enclosingLoad(ctx context.Context) *load {
	l, _ := ctx.Value(enclosingLoadKey{}).(*load)
	return l
}

// await blocks until l is done, on behalf of a caller who wants its result for id.
func (c *Cache) await(ctx context.Context, l *load, id string) error {
	if waiter := enclosingLoad(ctx); waiter != nil {
		l.neededBy(waiter)
		w := &loadWait{load: l, entry: c.describe(id)}
		if cycle := waiter.beginWait(w); cycle != nil {
			return c.cfg.Errors.Misuse("loaders wait for each other in a cycle: the loader of %s asks for %s",
				cycle[len(cycle)-1], strings.Join(cycle, ", whose loader asks for "))
		}
		defer waiter.endWait(w)
	}
	return c.cfg.Errors.Unavailable(ctx, flight.Await(ctx, l.done))
}

// beginWait records w, or else returns the entries of the cycle that it would close.
func (l *load) beginWait(w *loadWait) (cycle []string) {
	loadWaitsMu.Lock()
	defer loadWaitsMu.Unlock()
	if cycle = w.pathTo(l, make(map[*load]bool)); cycle == nil {
		l.waitsFor = append(l.waitsFor, w)
	}
	return cycle
}

func (l *load) endWait(w *loadWait) {
	loadWaitsMu.Lock()
	defer loadWaitsMu.Unlock()
	l.waitsFor = slices.DeleteFunc(l.waitsFor, func(other *loadWait) bool { return other == w })
}

// pathTo returns the entries of the waits that lead from w to target, or nil.
func (w *loadWait) pathTo(target *load, visited map[*load]bool) []string {
	if w.load == target {
		return []string{w.entry}
	}
	if visited[w.load] {
		return nil
	}
	visited[w.load] = true
	for _, next := range w.load.waitsFor {
		if path := next.pathTo(target, visited); path != nil {
			return append([]string{w.entry}, path...)
		}
	}
	return nil
}
