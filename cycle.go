package rediscaps

import (
	"context"
	"slices"
	"strings"
	"sync"
)

// A loader may call GetOrLoad, on any store, and so wait for another load. If
// such waits form a circle, none of them ends. So each is recorded, and the one
// that would close a circle is refused.

// loadWaitsMu guards waitsFor in all loads, since a circle can span stores. Only
// calls from inside a loader take it.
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

// wait blocks until l is done, on behalf of a caller who wants the named entry.
func (l *load) wait(ctx context.Context, entry string) error {
	if waiter, ok := ctx.Value(enclosingLoadKey{}).(*load); ok {
		w := &loadWait{load: l, entry: entry}
		if err := waiter.beginWait(w); err != nil {
			return err
		}
		defer waiter.endWait(w)
	}
	return await(ctx, l.done)
}

func (l *load) beginWait(w *loadWait) error {
	loadWaitsMu.Lock()
	defer loadWaitsMu.Unlock()
	if path := w.pathTo(l, make(map[*load]bool)); path != nil {
		return configErrorf("loaders wait for each other in a cycle: the loader of %s asks for %s",
			path[len(path)-1], strings.Join(path, ", whose loader asks for "))
	}
	l.waitsFor = append(l.waitsFor, w)
	return nil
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
