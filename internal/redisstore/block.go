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
	store   *Store
	claim   store.Claim
	id      uint64
	longest time.Duration
	abandon func(store.Ending)

	command store.Step
	block   store.Block
}

// TakeBlock implements [store.BlockStore].
func (s *Store) TakeBlock(ctx context.Context, claim *store.Claim, life time.Duration, abandon func(store.Ending)) (store.Block, error) {
	op := &blockOp{store: s, claim: *claim, longest: life, abandon: abandon}
	if err := link.Do(ctx, s.link, blockCommand, claim.Key, op); err != nil {
		return store.Block{}, classify(err)
	}
	*claim = op.claim
	return op.block, nil
}

var blockCommand = &link.Command[blockOp]{
	Script: func(op *blockOp) *link.Script { return op.store.scripts.prefetch },
	Weight: func(*blockOp) int { return 1 },
	Write: func(args *link.Args, ops []*blockOp) {
		var rules ruleTable
		ops[0].command = ops[0].store.senders.take()
		input := appendCommand(openArray(2*len(ops)), ops[0].command)
		for _, op := range ops {
			op.id = newID() // If it was sent before, that block is being given back.
			args.Key(op.claim.Key)
			input = appendNumber(appendNumber(input, rules.number(op.claim.Rule)), op.claim.Amount)
			input = appendQuotedID(appendNumber(input, op.longest.Milliseconds()), op.id)
		}
		args.Add(rules.json(args.Recovered), closeArray(input))
	},
	Read: func(cmd *redis.Cmd, ops []*blockOp) error {
		reply, err := readReply(cmd)
		for _, op := range ops {
			op.read(&reply)
		}
		if err = reply.end(err); err == nil {
			ops[0].store.senders.answered(ops[0].command)
		}
		return err
	},
	Orphan: func(op *blockOp) {
		op.abandon(store.Ending{Counter: op.claim.Counter, Ticket: store.Ticket{ID: op.id}, Action: store.Return})
	},
}

func (op *blockOp) read(reply *reply) {
	if op.block = (store.Block{Amount: reply.number()}); op.block.Amount == 0 {
		return
	}
	// The script's time is rounded down, so its millisecond may be nearly over.
	op.block.Life = reply.duration() - time.Millisecond
	c, kind := &op.claim, op.claim.Rule.Kind
	if reply.number() == blockBrief {
		c.Usage, c.Ticket = reply.brief(c.Rule)
	} else {
		c.State, c.Ticket = reply.state()
		c.Usage = c.State.Likely(kind)
	}
	if !kind.Counted || c.Usage.Max != store.Unlimited {
		c.Ticket.ID, c.Ticket.Leased, c.Ticket.Charged = op.id, kind.Leased, !kind.Leased
	}
}

var giveBackCommand = &link.Command[endOp]{
	Essential: true,
	Script:    func(op *endOp) *link.Script { return op.store.scripts.giveBack },
	Weight:    func(op *endOp) int { return len(op.endings) },
	Write:     writeGiveBacks,
	Read:      readReceipts,
}

func writeGiveBacks(args *link.Args, ops []*endOp) {
	var rules ruleTable
	input := appendNumber(openArray(2*len(ops)), newNonce())
	for _, op := range ops {
		for i := range op.endings {
			e := &op.endings[i].Ending
			args.Key(e.Key)
			if input = appendNumber(input, rules.number(e.Rule)); e.Ticket.ID == 0 {
				input = append(input, "false,"...)
			} else {
				input = appendQuotedID(input, e.Ticket.ID)
			}
			input = appendNumber(appendNumber(appendNumber(input, e.Used), e.Running), e.Failed)
		}
	}
	args.Add(rules.json(args.Recovered), closeArray(input))
}
