package cache

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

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

// keysPerCommand keeps an MGET or an UNLINK under the 3,999 arguments that some
// managed services allow.
const keysPerCommand = 3900

// inChunks calls send for each range of up to size among n items, and returns the
// first error. The calls run at once, so that none waits for another's reply.
func inChunks(n, size int, send func(from, to int) error) error {
	if 0 < n && n <= size {
		return send(0, n)
	}
	errs := make([]error, (n+size-1)/size)
	var all sync.WaitGroup
	for i := range errs {
		all.Go(func() { errs[i] = send(i*size, min((i+1)*size, n)) })
	}
	all.Wait()
	return cmp.Or(errs...)
}

// fetch reads entries, given their generation's key and then theirs.
func fetch(ctx context.Context, l *link.Link, keys []string) ([]entry, error) {
	if len(keys) <= 1+keysPerCommand {
		op := &keysOp{keys: keys}
		if err := link.Do(ctx, l, mgetCommand, keys[0], op); err != nil {
			return nil, err
		}
		return op.entries, nil
	}
	entries := make([]entry, len(keys)-1)
	return entries, inChunks(len(entries), keysPerCommand, func(from, to int) error {
		some, err := fetch(ctx, l, slices.Concat(keys[:1], keys[1+from:1+to]))
		copy(entries[from:], some)
		return err
	})
}

func unlink(ctx context.Context, l *link.Link, keys []string) error {
	return inChunks(len(keys), keysPerCommand, func(from, to int) error {
		return link.Do(ctx, l, unlinkCommand, keys[0], &keysOp{keys: keys[from:to]})
	})
}
