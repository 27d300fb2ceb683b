package redisstore

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// blockBrief marks the short reply for a block.
const blockBrief = 0

// blockOp is one call of lua/prefetch.lua.
type blockOp struct {
	store    *Store
	part     store.Part
	life     time.Duration // the longest, until the reply has come
	abandon  func(store.Part)
	id       uint64
	delivery store.Delivery
}

// TakeBlock implements [store.BlockStore].
func (s *Store) TakeBlock(ctx context.Context, step store.Step, longest time.Duration) (time.Duration, error) {
	o := &blockOp{store: s, part: step.Parts[0], life: longest, abandon: step.Abandon}
	if err := link.Do(ctx, s.link, blockCommand, o.part.Key(), o); err != nil {
		return 0, classify(err)
	}
	step.Parts[0] = o.part
	return o.life, nil
}

var blockCommand = &link.Command[blockOp]{
	Script: func(o *blockOp) *link.Script { return o.store.scripts.prefetch },
	Weight: func(*blockOp) int { return 1 },
	Write: func(args *link.Args, ops []*blockOp) {
		var rules ruleTable
		ops[0].delivery = ops[0].store.senders.take()
		input := appendCommand(openArray(2*len(ops)), ops[0].delivery)
		for _, o := range ops {
			o.id = newID() // If it was sent before, that block is being given back.
			args.Key(o.part.Key())
			input = appendNumber(appendNumber(input, rules.number(o.part.Rule)), o.part.Amount)
			input = appendQuotedID(appendNumber(input, o.life.Milliseconds()), o.id)
		}
		args.Add(rules.json(args.Recovered), closeArray(input))
	},
	Read: func(cmd *redis.Cmd, ops []*blockOp) error {
		reply, err := readReply(cmd)
		for i := 0; err == nil && i < len(ops); i++ {
			ops[i].read(&reply)
		}
		if err = reply.end(err); err == nil {
			ops[0].store.senders.answered(ops[0].delivery)
		}
		return err
	},
	Orphan: func(o *blockOp) {
		o.abandon(store.Part{Counter: o.part.Counter, Ticket: store.Ticket{ID: o.id}, Action: store.Return})
	},
}

func (o *blockOp) read(reply *reply) {
	p, kind := &o.part, o.part.Rule.Kind
	if p.Amount = reply.number(); p.Amount == 0 {
		return
	}
	// The script's time is rounded down, so its millisecond may be nearly over.
	if o.life = reply.duration() - time.Millisecond; reply.number() == blockBrief {
		p.Usage, p.Ticket = reply.brief(p.Rule)
	} else {
		p.State, p.Ticket = reply.state()
		p.Usage = p.State.Likely(kind)
	}
	if !kind.Counted || p.Usage.Max != store.Unlimited {
		p.Ticket.ID, p.Ticket.Leased, p.Ticket.Charged = o.id, kind.Leased, !kind.Leased
	}
}
