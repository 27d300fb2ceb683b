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
	probing sync.Mutex
}

func (j *watchedJournal) Write(changes map[string][]byte) error {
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
	j.probing.Lock()
	defer j.probing.Unlock()
	size := j.failed.Load()
	if size == 0 {
		return nil
	}
	err := cmp.Or(j.file.Write(map[string][]byte{probeKey: make([]byte, size)}), j.file.Write(map[string][]byte{probeKey: nil}))
	if err == nil {
		j.failed.CompareAndSwap(size, 0)
	}
	return err
}
