package limitador

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"
)

const (
	// A change counts once two polls in a row have seen it, so a file that is being written is passed over.
	pollEvery = 200 * time.Millisecond

	// A file that is blank was most likely truncated, and its contents are yet to come.
	blankPolls = int(5 * time.Second / pollEvery)
)

// watchedFile is a file whose contents are applied at the start and after each change. It is
// read by its path each time, which sees a write, a rename and a swap of links alike.
type watchedFile struct {
	path  string
	apply func(context.Context, []byte) error
	last  contents
}

// contents is what one read gave.
type contents struct {
	data []byte
	err  error
}

func (c contents) equal(other contents) bool {
	return bytes.Equal(c.data, other.data) && (c.err == nil) == (other.err == nil)
}

func (f *watchedFile) read() contents {
	data, err := os.ReadFile(f.path) //nolint:gosec // the operator names the file
	return contents{data, err}
}

// load applies c. After an error, what was applied before stays in force.
func (f *watchedFile) load(ctx context.Context, c contents) error {
	if f.last = c; c.err != nil {
		return c.err
	}
	if err := f.apply(ctx, c.data); err != nil {
		return fmt.Errorf("%s: %w", f.path, err)
	}
	return nil
}

// watch loads the file after each change and passes the result to loaded, until ctx ends.
func (f *watchedFile) watch(ctx context.Context, loaded func(error)) {
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	seen, polls := f.last, 0
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if now := f.read(); now.equal(seen) {
			polls++
		} else {
			seen, polls = now, 0
		}
		blank := seen.err == nil && len(bytes.TrimSpace(seen.data)) == 0
		if seen.equal(f.last) || polls == 0 || blank && polls < blankPolls {
			continue
		}
		err := f.load(ctx, seen)
		if loaded(err); err != nil {
			slog.Error("the file was not reloaded, and its last version stays in force", "error", err)
		} else {
			slog.Info("the file was reloaded", "path", f.path)
		}
	}
}

// reloadStatus is the body of /status.
type reloadStatus struct {
	mu                   sync.Mutex
	startedAt, appliedAt time.Time
	version, errorsSince int
}

func newReloadStatus() *reloadStatus {
	now := time.Now()
	return &reloadStatus{startedAt: now, appliedAt: now}
}

func (s *reloadStatus) reloaded(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.errorsSince++
	} else {
		s.appliedAt, s.version, s.errorsSince = time.Now(), s.version+1, 0
	}
}

func (s *reloadStatus) MarshalJSON() ([]byte, error) {
	const layout = "2006-01-02T15:04:05.000000000"
	s.mu.Lock()
	defer s.mu.Unlock()
	return json.Marshal(struct {
		StartedAt   string `json:"started_at"`
		AppliedAt   string `json:"config_applied_at"`
		Version     int    `json:"config_version"`
		ErrorsSince int    `json:"config_err_since"`
	}{s.startedAt.UTC().Format(layout), s.appliedAt.UTC().Format(layout), s.version, s.errorsSince})
}
