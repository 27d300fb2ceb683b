package rediscaps

import (
	"fmt"
	"reflect"

	"github.com/rediscaps/rediscaps/internal/memstore"
)

// Journal keeps the state of local limiters across restarts: counters, open reservations
// and IDs. Package contrib/capsbolt has one in a file.
//
// The limiter still decides in memory. A call returns once its change is durable, even if
// its context ends first, and concurrent calls share one Write. A refusal writes nothing.
// Time goes on while the process is down, so windows end and leases run out. Caps are recounted.
//
// A failed Write is an [ErrUnavailable]. It admits and charges nobody, also under FailOpen.
// A Commit or Cancel that gives this error is retried in the background, as is the end of
// Do's work, and [CountLimiter.Drain] tells when all of those are written.
//
// Several limiters of one process may share a Journal, which must then be the same value. They
// share their counters and IDs as limiters on one Redis do.
type Journal interface {
	// Load calls each for every key that begins with prefix, in any order, and returns its
	// first error. The value need only be valid during that call.
	Load(prefix string, each func(key string, value []byte) error) error

	// Write makes all the changes or none, and they are durable when it returns nil. A nil
	// value deletes. Calls come one at a time.
	//
	// If a Write that has failed may still have been made, all later ones must fail too. An
	// error that matches [io/fs.ErrClosed] says that retrying is of no use.
	Write(changes map[string][]byte) error
}

func openJournal(journal Journal) (*memstore.Durable, error) {
	if value := reflect.ValueOf(journal); !value.Comparable() {
		return nil, configErrorf("Journal is a %T, and limiters could not tell that they share it: pass a pointer", journal)
	} else if value.Kind() == reflect.Pointer && value.IsNil() {
		return nil, configErrorf("Journal is a nil %T", journal)
	}
	durable, err := memstore.Open(journal)
	if err != nil {
		return nil, fmt.Errorf("%w: the Journal cannot be loaded: %w", ErrUnavailable, err)
	}
	return durable, nil
}
