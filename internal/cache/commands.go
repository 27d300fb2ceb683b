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

// readOp is one caller's part of an MGET.
type readOp struct {
	keys    []string
	entries []entry // for keys[1:]
	err     error   // from a proxy, in place of one of the values
}

// keysWeight is what keys weigh in a merged command. They cost far less than a
// counter's script.
func keysWeight(keys []string) int { return (len(keys) + 3) / 4 }

var mgetCommand = &link.Command[readOp]{
	Name:   "mget",
	Weight: func(op *readOp) int { return keysWeight(op.keys) },
	Write: func(args *link.Args, ops []*readOp) {
		for _, op := range ops {
			for _, key := range op.keys {
				args.Key(key)
			}
		}
	},
	Read: readEntries,
}

// unlinkCommand runs lua/unlink.lua for many callers at once.
var unlinkCommand = &link.Command[scriptCall]{
	Script: func(call *scriptCall) *link.Script { return call.script },
	Weight: func(call *scriptCall) int { return keysWeight(call.keys) },
	Write: func(args *link.Args, calls []*scriptCall) {
		for _, call := range calls {
			for _, key := range call.keys {
				args.Key(key)
			}
		}
	},
	Read: func(cmd *redis.Cmd, calls []*scriptCall) error {
		reply, err := cmd.StringSlice()
		for _, call := range calls {
			call.reply = reply
		}
		return err
	},
}

// readEntries takes each op's first key for the generation of the others.
func readEntries(cmd *redis.Cmd, ops []*readOp) error {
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
		generation := op.text(values[0])
		for i, value := range values[1:n] {
			if stored := op.text(value); len(generation) == tokenSize && strings.HasPrefix(stored, generation) {
				entries[i] = entry(stored)
			}
		}
		op.entries, entries, values = entries[:n-1], entries[n:], values[n:]
	}
	return nil
}

// text returns one value of the reply, or "" if it has none. Envoy's proxy sends a
// GET for each key, and puts each one's error in the place of its value.
func (op *readOp) text(value any) string {
	text, ok := value.(string)
	if ok || value == nil || op.err != nil {
		return text
	}
	failure, _ := value.(error)
	switch {
	case failure == nil, redis.HasErrorPrefix(failure, "WRONGTYPE"): // Redis's own MGET takes that for a missing key.
	default:
		op.err = link.ElementError(failure)
	}
	return ""
}

// keysPerCommand keeps a read or a delete under the 3,999 arguments that some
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
		op := &readOp{keys: keys}
		if err := link.Do(ctx, l, mgetCommand, keys[0], op); err != nil {
			return nil, err
		}
		return op.entries, op.err
	}
	entries := make([]entry, len(keys)-1)
	return entries, inChunks(len(entries), keysPerCommand, func(from, to int) error {
		some, err := fetch(ctx, l, slices.Concat(keys[:1], keys[1+from:1+to]))
		copy(entries[from:], some)
		return err
	})
}

// unlink deletes one tenant's keys. Even with an error it returns, for each key,
// the server that has deleted it, if any.
func (c *Cache) unlink(ctx context.Context, keys []string) ([]serverID, error) {
	servers := make([]serverID, len(keys))
	send := func(command *link.Command[scriptCall], from, to int) error {
		call := &scriptCall{script: c.scripts.unlink, keys: keys[from:to]}
		if err := link.Do(ctx, c.link, command, keys[from], call); err != nil {
			return err
		}
		for i := from; i < to; i++ {
			servers[i] = call.server()
		}
		return nil
	}
	return servers, inChunks(len(keys), keysPerCommand, func(from, to int) error {
		if err := send(unlinkCommand, from, to); !link.IsSlotMoving(err) {
			return err
		}
		// While a slot moves, only a script with one key is sure to run.
		return inChunks(to-from, 1, func(i, _ int) error { return send(beginCommand, from+i, from+i+1) })
	})
}
