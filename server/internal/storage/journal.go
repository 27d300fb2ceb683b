package storage

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/rediscaps/rediscaps"
)

// probeKey is outside the prefixes of the limiters and of the tenants' records.
const probeKey = "probe"

type file interface {
	rediscaps.Journal
	Close() error
}

// watchedJournal remembers whether its last write failed.
type watchedJournal struct {
	file
	failed  atomic.Int64 // the size of that write, or 0
	writing sync.Mutex   // A Journal takes one write at a time.
}

func (j *watchedJournal) Write(changes map[string][]byte) error {
	j.writing.Lock()
	defer j.writing.Unlock()
	err, size := j.file.Write(changes), 0
	if err != nil {
		size = 1
		for key, value := range changes {
			size += len(key) + len(value)
		}
	}
	j.failed.Store(int64(size))
	return err
}

// ready tries a write of its own after a failure, since a server that is not ready gets no
// requests that would. It is as large as the failed one: a full file may have room for less.
func (j *watchedJournal) ready() error {
	size := j.failed.Load()
	if size == 0 {
		return nil
	}
	j.writing.Lock()
	defer j.writing.Unlock()
	written := j.file.Write(map[string][]byte{probeKey: make([]byte, size)})
	deleted := j.file.Write(map[string][]byte{probeKey: nil})
	if err := cmp.Or(written, deleted); err != nil {
		return err
	}
	j.failed.Store(0)
	return nil
}
