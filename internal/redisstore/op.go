package redisstore

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// op is one step on its way to a script. It works on a copy of the parts, since the link
// may use it after the caller has left.
type op struct {
	store.Step
	store *Store
	key   string // of the first part
	one   [1]store.Part

	// These are set when it is sent.
	delivery store.Delivery
	id       uint64
	seat     byte

	settlements []settlement // of the whole command, if this is its first op

	answered, granted bool
	err               error // of this op alone
}

// spareOps holds those that have succeeded. After an error the link may still use one.
var spareOps = sync.Pool{New: func() any { return new(op) }}

func (o *op) recycle() {
	*o = op{key: o.key} // The next step is often on the same counter.
	spareOps.Put(o)
}

// run sends a step, and copies its results back.
func (s *Store) run(ctx context.Context, command *link.Command[op], step store.Step) (granted bool, err error) {
	o := spareOps.Get().(*op) //nolint:forcetypeassert // the pool makes nothing else
	o.Step, o.store = step, s
	if step.Record != nil {
		o.Record = new(*step.Record)
	}
	if len(step.Parts) == 0 {
		o.key = step.Record.Key
	} else if key := step.Parts[0].AppendKey(make([]byte, 0, store.KeySize)); string(key) != o.key {
		o.key = string(key)
	}
	o.Parts = append(o.one[:0], step.Parts...)
	if err := link.Do(ctx, s.link, command, o.key, o); err != nil {
		return false, classify(err)
	}
	defer o.recycle()
	if copy(step.Parts, o.Parts); step.Record != nil {
		step.Record.Found = o.Record.Found
	}
	return o.granted, o.err
}

func (o *op) weight() int {
	if o.Record != nil {
		return len(o.Parts) + 1
	}
	return len(o.Parts)
}

func (o *op) keyOf(part int) string {
	if part == 0 {
		return o.key
	}
	return o.Parts[part].Key()
}

// Read implements [store.Store].
func (s *Store) Read(ctx context.Context, step store.Step) error {
	_, err := s.run(ctx, readCommand, step)
	if mustSplit(err, step) {
		return oneByOne(ctx, step, s.Read)
	}
	return err
}

var readCommand = &link.Command[op]{
	Script: func(o *op) *link.Script { return o.store.scripts.read },
	Weight: (*op).weight,
	Write: func(args *link.Args, ops []*op) {
		var rules ruleTable
		input := openArray(len(ops))
		for _, o := range ops {
			for i := range o.Parts {
				p := &o.Parts[i]
				args.Key(o.keyOf(i))
				input = appendNumber(appendNumber(input, rules.number(p.Rule)), min(p.Amount, store.MaxAmount))
			}
		}
		args.Add(rules.json(args.Recovered), closeArray(input))
	},
	Read: func(cmd *redis.Cmd, ops []*op) error {
		reply, err := readReply(cmd)
		for _, o := range ops {
			for i := range o.Parts {
				o.Parts[i].State, _ = reply.state()
			}
		}
		return reply.end(err)
	},
}
