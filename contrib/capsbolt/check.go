package capsbolt

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

var (
	errDamaged  = errors.New("the file is damaged")
	errChecksum = fmt.Errorf("%w: a checksum is wrong", errDamaged)
)

// check reads all of the file, if there is one, without writing to it.
func check(path string) error {
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return errors.New("it is not a regular file")
	case info.Size() == 0:
		return nil
	}
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, Timeout: lockWait})
	if _, ofSystem := errors.AsType[syscall.Errno](err); ofSystem || errors.Is(err, bolterrors.ErrTimeout) {
		return err
	} else if err != nil {
		return fmt.Errorf("%w, or is not a journal: %w", errDamaged, err)
	}
	defer db.Close() //nolint:errcheck // It is only read.
	return checkLocked(db)
}

func checkLocked(db *bbolt.DB) (err error) {
	file, err := os.Open(db.Path())
	if err != nil {
		return err
	}
	defer file.Close() //nolint:errcheck // It is only read.
	info, err := file.Stat()
	if err != nil {
		return err
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", errDamaged, cause)
		}
	}()
	if err := checkPages(file, uint64(info.Size()), uint64(db.Info().PageSize)); err != nil { //nolint:gosec // Neither is negative.
		return err
	}
	return db.View(checkBuckets)
}

func checkBuckets(tx *bbolt.Tx) error {
	const firstWrite = 2 // bbolt's id for it. It creates the bucket.
	if name, _ := tx.Cursor().First(); name == nil && tx.ID() >= firstWrite {
		return fmt.Errorf("%w, or is not a journal: it has no bucket", errDamaged)
	}
	return tx.ForEach(func(name []byte, bucket *bbolt.Bucket) error {
		switch name := string(name); {
		case name == bucketName && bucket != nil:
			return checkEntries(bucket)
		case strings.HasPrefix(name, bucketFamily) && bucket != nil:
			return fmt.Errorf("the file was written by a later version of capsbolt: it has the format %.40q", name)
		default:
			return fmt.Errorf("%w, or is not a journal: it has a bucket %.40q", errDamaged, name)
		}
	})
}

func checkEntries(bucket *bbolt.Bucket) error {
	var (
		sum      uint64
		previous []byte
		seeker   = bucket.Cursor()
	)
	err := bucket.ForEach(func(key, value []byte) error {
		e := entry{key, value}
		if !e.intact() {
			return errChecksum
		}
		if found, _ := seeker.Seek(key); !bytes.Equal(found, key) || bytes.Compare(previous, key) >= 0 {
			return fmt.Errorf("%w: its keys are out of order", errDamaged)
		}
		sum, previous = sum+e.checksum(), key
		return nil
	})
	if err == nil && sum != bucket.Sequence() {
		return fmt.Errorf("%w: entries are missing", errDamaged)
	}
	return err
}
