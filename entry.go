package rediscaps

import (
	"context"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// tokenSize is the length of a generation, a holder's id and a nonce.
const tokenSize = 16

// entry is a cache entry as stored: its generation, its kind and its body. It
// is empty if there is none.
type entry string

// entryKind is written as one byte. lua/entry.lua knows leases too.
type entryKind string

const (
	entryValue    entryKind = "v"
	entryNotFound entryKind = "n"
	entryLease    entryKind = "l"
)

func (e entry) kind() entryKind {
	if len(e) <= tokenSize {
		return ""
	}
	return entryKind(e[tokenSize : tokenSize+1])
}

func (e entry) body() string { return string(e[tokenSize+1:]) }

// holder returns the id of whoever took a lease.
func (e entry) holder() string { return e.body()[:min(len(e.body()), tokenSize)] }

// keysOp is one caller's part of an MGET or an UNLINK.
type keysOp struct {
	keys    []string
	entries []entry // for keys[1:], after an MGET
}

func newKeysCommand(name string, read func(*redis.Cmd, []*keysOp) error) *link.Command[keysOp] {
	return &link.Command[keysOp]{
		Name:   name,
		Weight: func(op *keysOp) int { return (len(op.keys) + 3) / 4 }, // They cost far less than a script's.
		Write: func(args *link.Args, ops []*keysOp) {
			for _, op := range ops {
				for _, key := range op.keys {
					args.Key(key)
				}
			}
		},
		Read: read,
	}
}

var (
	unlinkCommand = newKeysCommand("unlink", func(*redis.Cmd, []*keysOp) error { return nil })
	mgetCommand   = newKeysCommand("mget", readEntries)
)

// readEntries takes each op's first key for the generation of the others.
func readEntries(cmd *redis.Cmd, ops []*keysOp) error {
	values, err := cmd.Slice()
	if err != nil {
		return err
	}
	entries := make([]entry, len(values))
	for _, op := range ops {
		n := len(op.keys)
		if n > len(values) {
			return fmt.Errorf("MGET returned %d values too few", n-len(values))
		}
		generation, _ := values[0].(string) // A missing key is nil.
		for i, value := range values[1:n] {
			if stored, _ := value.(string); len(generation) == tokenSize && strings.HasPrefix(stored, generation) {
				entries[i] = entry(stored)
			}
		}
		op.entries, entries, values = entries[:n-1], entries[n:], values[n:]
	}
	return nil
}

// fetch reads entries, given their generation's key and then theirs.
func fetch(ctx context.Context, l *link.Link, keys []string) ([]entry, error) {
	op := &keysOp{keys: keys}
	if err := link.Do(ctx, l, mgetCommand, keys[0], op); err != nil {
		return nil, err
	}
	return op.entries, nil
}

func unlink(ctx context.Context, l *link.Link, keys []string) error {
	return link.Do(ctx, l, unlinkCommand, keys[0], &keysOp{keys: keys})
}
