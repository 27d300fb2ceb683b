package cache

import (
	"context"
	"fmt"
	"io/fs"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/script"
)

const (
	// entriesPerScript keeps a script call to a few milliseconds, and under the
	// limit on arguments.
	entriesPerScript = 500

	// entriesPerTrip bounds the work that one batch queues in Redis at a time,
	// so that it and other callers are answered within their timeout.
	entriesPerTrip = 10 * entriesPerScript
)

type scripts struct{ set, unlink, identify, lease, fill, beginRefresh, finishRefresh *link.Script }

func loadScripts(files fs.FS) scripts {
	load := func(name string) *link.Script { return link.NewScript(script.Source(files, name)) }
	return scripts{
		set: load("set"), unlink: load("unlink"), identify: load("identify"), lease: load("lease"), fill: load("fill"),
		beginRefresh: load("refresh_begin"), finishRefresh: load("refresh_finish"),
	}
}

// scriptCall is one run of a script.
type scriptCall struct {
	script *link.Script
	keys   []string
	args   []any
	reply  []string
}

// newCall begins a call about a tenant's entries, with the arguments that they share.
func (c *Cache) newCall(script *link.Script, tenant string, args ...any) *scriptCall {
	return &scriptCall{script: script, keys: []string{c.generations.Key(tenant, "")}, args: args}
}

// add adds one entry and its own arguments.
func (call *scriptCall) add(key string, args ...any) {
	call.keys, call.args = append(call.keys, key), append(call.args, args...)
}

// server returns the reply of a script that names its server.
func (call *scriptCall) server() serverID {
	if len(call.reply) == 0 {
		return noServerID
	}
	return serverID(call.reply[0])
}

var (
	beginCommand  = newScriptCommand(false)
	finishCommand = newScriptCommand(true) // is sent even when the link's queue is full
)

func newScriptCommand(essential bool) *link.Command[scriptCall] {
	return &link.Command[scriptCall]{
		Essential: essential,
		Script:    func(call *scriptCall) *link.Script { return call.script },
		Write: func(args *link.Args, calls []*scriptCall) {
			for _, key := range calls[0].keys {
				args.Key(key)
			}
			args.Add(calls[0].args...)
		},
		Read: func(reply *redis.Cmd, calls []*scriptCall) (err error) {
			calls[0].reply, err = reply.StringSlice()
			return err
		},
	}
}

// runScript runs a script that replies with one string for each of n entries, in
// as many calls as that takes. build makes the call for a range of the entries.
// After an error, the replies that did not come are empty.
func (c *Cache) runScript(
	ctx context.Context, command *link.Command[scriptCall], n int, build func(from, to int) *scriptCall,
) ([]string, error) {
	replies := make([]string, n)
	for done := 0; done < n; done += entriesPerTrip {
		err := inChunks(min(n-done, entriesPerTrip), entriesPerScript, func(from, to int) error {
			call := build(done+from, done+to)
			if err := c.pending.flush(ctx, call.keys); err != nil {
				return err
			}
			if err := link.Do(ctx, c.link, command, call.keys[0], call); err != nil {
				return err
			}
			if len(call.reply) != to-from {
				return fmt.Errorf("a script answered for %d entries of %d", len(call.reply), to-from)
			}
			copy(replies[done+from:], call.reply)
			return nil
		})
		if err != nil {
			return replies, err
		}
	}
	return replies, nil
}
