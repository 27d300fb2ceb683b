package capsfile

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/rediscaps/rediscaps"
)

const (
	// The file is read by its path, and compared by its content. Unlike notifications
	// and modification times, that holds through renames, symlinks and network mounts.
	pollEvery = 200 * time.Millisecond

	// settleTime is how long a change must last. Half a YAML file is often valid too.
	settleTime = time.Second
)

// Watch loads the file as [Load] does, calls apply, such as a limiter's SetLimits, and
// returns the error of either. If that is nil, a goroutine goes on to call apply
// after each change, one call at a time, until ctx ends.
//
// A change counts once the file has stayed the same for a second, so a file that is
// briefly missing, empty or half written changes nothing. A writer that may pause for longer
// should write another file and rename it. Watch follows such a rename, and a swap of
// symlinks as in a Kubernetes ConfigMap.
//
// After the first load, a file that is bad, or that apply refuses, is logged once to
// the default [slog.Logger], and changes nothing.
func Watch(ctx context.Context, path string, apply func([]rediscaps.Limit) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := watcher{path: path, apply: apply}
	first := w.read()
	if err := w.load(first); err != nil {
		return err
	}
	go w.follow(ctx, first)
	return nil
}

type watcher struct {
	path  string
	apply func([]rediscaps.Limit) error
}

// version is the file's content at one time, or why it could not be read.
type version struct {
	data string
	err  error
}

func (v version) equal(other version) bool {
	return v.data == other.data && fmt.Sprint(v.err) == fmt.Sprint(other.err)
}

func (w watcher) read() version {
	data, err := read(w.path)
	return version{data: string(data), err: err}
}

func (w watcher) load(v version) error {
	if v.err != nil {
		return v.err
	}
	limits, err := parse(w.path, []byte(v.data))
	if err != nil {
		return err
	}
	if err := w.apply(limits); err != nil {
		return fmt.Errorf("%s: %w", w.path, err)
	}
	return nil
}

func (w watcher) follow(ctx context.Context, loaded version) {
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	latest, since := loaded, time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if current := w.read(); !current.equal(latest) {
			latest, since = current, time.Now()
		}
		if latest.equal(loaded) || time.Since(since) < settleTime || ctx.Err() != nil {
			continue
		}
		loaded = latest
		if err := w.load(loaded); err != nil {
			slog.ErrorContext(ctx, "capsfile: the limits stay as they were", "path", w.path, "error", err)
		}
	}
}
