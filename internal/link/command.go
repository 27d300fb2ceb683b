package link

import (
	"crypto/sha1" //nolint:gosec // Redis names scripts by SHA-1
	"encoding/hex"
	"time"

	"github.com/redis/go-redis/v9"
)

// Script is a Lua program.
type Script struct{ source, sha string }

// NewScript returns the script with the given source.
func NewScript(source string) *Script {
	sum := sha1.Sum([]byte(source)) //nolint:gosec // as above
	return &Script{source: source, sha: hex.EncodeToString(sum[:])}
}

// SHA returns the name by which Redis knows the script.
func (s *Script) SHA() string { return s.sha }

// Args are the words of one Redis command.
type Args struct {
	// Recovered is when the server's last outage ended, or zero if this link has seen none.
	Recovered time.Time

	words []any
	keys  int
}

// Key adds a key. Keys go before all other arguments.
func (a *Args) Key(key string) {
	a.words = append(a.words, key)
	a.keys++
}

// Add adds arguments.
func (a *Args) Add(words ...any) { a.words = append(a.words, words...) }

// Command says how ops of one type become a Redis command, and how its reply
// goes back to them. Its functions run on the link's goroutines.
type Command[T any] struct {
	// Script returns the script to run for op and any ops merged with it. It
	// is nil for a plain command, which has a Name. While a Cluster moves a slot,
	// a plain command that has only keys, such as MGET, is sent key by key. Its
	// reply may be large, so it gets more time. It must be safe to repeat, and have no Orphan.
	Script func(op *T) *Script
	Name   string

	// Weight is the number of keys that op brings. If it is set, ops are merged
	// into one command, up to a bounded total; otherwise each has its own.
	Weight func(op *T) int

	// Write adds the keys and arguments for ops. It may reorder ops, and Read
	// then gets them in the new order.
	Write func(args *Args, ops []*T)
	Read  func(reply *redis.Cmd, ops []*T) error

	// Orphan, if set, is told of an op that may have run without its caller
	// learning the result.
	Orphan func(op *T)

	// Essential commands finish what another began, and are queued even when
	// the queue is full.
	Essential bool
}

// command is a Command of any type.
type command interface {
	plain() bool
	weight(op any) (n int, merges bool)
	prepare(calls []*call) request
	orphan(op any)
}

func (c *Command[T]) typed(op any) *T {
	return op.(*T) //nolint:forcetypeassert // Do pairs each op with its Command
}

func (c *Command[T]) plain() bool { return c.Script == nil }

func (c *Command[T]) weight(op any) (int, bool) {
	if c.Weight == nil {
		return 1, false
	}
	return c.Weight(c.typed(op)), true
}

func (c *Command[T]) orphan(op any) {
	if c.Orphan != nil {
		c.Orphan(c.typed(op))
	}
}

// request is one command, ready to send any number of times.
type request struct {
	words  []any
	keys   int
	script *Script // or nil
	read   func(*redis.Cmd) error
}

func (c *Command[T]) prepare(calls []*call) request {
	ops := make([]*T, len(calls))
	for i, call := range calls {
		ops[i] = c.typed(call.op)
	}
	r := request{read: func(reply *redis.Cmd) error { return c.Read(reply, ops) }}

	args := Args{Recovered: calls[0].lane.recovery.time(), words: make([]any, 0, 6+len(ops))}
	if c.Script == nil {
		args.Add(c.Name)
		c.Write(&args, ops)
	} else {
		r.script = c.Script(ops[0])
		args.Add("evalsha", r.script.sha, nil)
		c.Write(&args, ops)
		args.words[2] = args.keys
	}
	r.words, r.keys = args.words, args.keys
	return r
}

// sendSource turns EVALSHA into EVAL, for a server that lacks the script. The
// arguments stay, since the request may have run before a failover.
func (r *request) sendSource() {
	r.words = append([]any{"eval", r.script.source}, r.words[2:]...)
	r.script = nil
}

// onlyKeys reports whether it is a plain command with no argument but keys.
func (r *request) onlyKeys() bool { return r.keys == len(r.words)-1 }
