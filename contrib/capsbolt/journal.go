package capsbolt

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// lockWait lets a process that is exiting let go of the file.
const lockWait = time.Second

// Journal is a rediscaps.Journal in a file. It is safe for concurrent use.
type Journal struct {
	db   *bbolt.DB
	path string

	writing sync.Mutex
	broken  error // why no further write is safe
}

// Open opens the file, or creates it for its owner alone. It reads and checks all of it.
//
// A file that another process has held for a second, that is damaged or of a later
// version, or that is no journal, is an error that says so, and is left as it is.
func Open(path string) (*Journal, error) {
	j := &Journal{path: path}
	err := check(path)
	if err == nil {
		j.db, err = bbolt.Open(path, 0o600, &bbolt.Options{Timeout: lockWait, FreelistType: bbolt.FreelistMapType, NoStatistics: true})
	}
	if err != nil {
		return nil, j.describe(err)
	}
	if err := j.createBucket(); err != nil {
		return nil, j.describe(errors.Join(err, j.db.Close()))
	}
	return j, nil
}

func (j *Journal) createBucket() error {
	tx, err := j.db.Begin(true)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // It fails only after Commit.
	if tx.Bucket([]byte(bucketName)) != nil {
		return nil
	}
	if _, err := tx.CreateBucket([]byte(bucketName)); err != nil {
		return err
	}
	// The new file's name must outlast a loss of power too. Not every system can sync a directory.
	if dir, err := os.Open(filepath.Dir(j.path)); err == nil {
		_, _ = dir.Sync(), dir.Close()
	}
	return tx.Commit()
}

// Load calls each for every key that begins with prefix, and stops at its first error.
// each must not call the journal.
func (j *Journal) Load(prefix string, each func(key string, value []byte) error) error {
	return j.describe(j.db.View(func(tx *bbolt.Tx) error {
		cursor, start := tx.Bucket([]byte(bucketName)).Cursor(), head(prefix)
		var e entry
		for e.key, e.value = cursor.Seek(start); e.key != nil && bytes.HasPrefix(e.key, start); e.key, e.value = cursor.Next() {
			if !e.intact() {
				return errChecksum
			}
			if key, value := e.content(); strings.HasPrefix(key, prefix) {
				if err := each(key, bytes.Clone(value)); err != nil {
					return err
				}
			}
		}
		return nil
	}))
}

// Write makes all the changes or none, and has synced them when it returns nil. A nil value deletes.
//
// After an error such as a full disk, later writes can succeed. But if the very last sync
// fails, nobody knows what the disk has, so all writes fail until the file is opened again.
func (j *Journal) Write(changes map[string][]byte) error {
	j.writing.Lock()
	defer j.writing.Unlock()
	if j.broken != nil {
		return j.broken
	}
	var id int
	err := j.db.Update(func(tx *bbolt.Tx) error {
		id = tx.ID()
		return put(tx.Bucket([]byte(bucketName)), changes)
	})
	if err != nil && id != 0 && !j.isBefore(id) {
		j.broken = j.describe(fmt.Errorf("a write may or may not be on the disk, so the file must be opened again: %w", err))
		return j.broken
	}
	return j.describe(err)
}

func put(bucket *bbolt.Bucket, changes map[string][]byte) (err error) {
	sum := bucket.Sequence()
	for _, key := range slices.Sorted(maps.Keys(changes)) { // bbolt is slow to add many keys out of order.
		e := newEntry(key, changes[key])
		if sum += e.checksum() - (entry{value: bucket.Get(e.key)}).checksum(); e.value == nil {
			err = bucket.Delete(e.key)
		} else {
			err = bucket.Put(e.key, e.value)
		}
		if err != nil {
			return err
		}
	}
	return bucket.SetSequence(sum)
}

// isBefore reports whether the file is known to lack the transaction.
func (j *Journal) isBefore(id int) (before bool) {
	_ = j.db.View(func(tx *bbolt.Tx) error {
		before = tx.ID() < id
		return nil
	})
	return before
}

// Close waits for a write that is running, and lets go of the file. Every write is already
// on the disk. The journal's limiters then admit nobody.
func (j *Journal) Close() error {
	j.writing.Lock()
	defer j.writing.Unlock()
	j.broken = j.describe(fs.ErrClosed)
	return j.describe(j.db.Close())
}

func (j *Journal) describe(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, bolterrors.ErrTimeout):
		err = errors.New("the file is in use by another process, or is already open in this one")
	case errors.Is(err, bolterrors.ErrDatabaseNotOpen):
		err = fs.ErrClosed
	}
	return fmt.Errorf("capsbolt: %s: %w", j.path, err)
}
