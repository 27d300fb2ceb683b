package redisstore

import (
	"context"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// readOp is one call of lua/read.lua.
type readOp struct {
	script *link.Script
	claims []store.Claim // a copy, as in reserveOp
}

// Read implements [store.Store].
func (s *Store) Read(ctx context.Context, claims []store.Claim) error {
	op := &readOp{script: s.scripts.read, claims: slices.Clone(claims)}
	if err := link.Do(ctx, s.link, readCommand, claims[0].Key, op); mustSplit(err, len(claims)) {
		return oneByOne(claims, func(one []store.Claim) error { return s.Read(ctx, one) })
	} else if err != nil {
		return classify(err)
	}
	copy(claims, op.claims)
	return nil
}

var readCommand = &link.Command[readOp]{
	Script: func(op *readOp) *link.Script { return op.script },
	Weight: func(op *readOp) int { return len(op.claims) },
	Write: func(args *link.Args, ops []*readOp) {
		var rules ruleTable
		input := openArray(len(ops))
		for _, op := range ops {
			for i := range op.claims {
				c := &op.claims[i]
				args.Key(c.Key)
				input = appendNumber(appendNumber(input, rules.number(c.Rule)), min(c.Amount, store.MaxAmount))
			}
		}
		args.Add(rules.json(args.Recovered), closeArray(input))
	},
	Read: func(cmd *redis.Cmd, ops []*readOp) error {
		reply, err := readReply(cmd)
		for _, op := range ops {
			for i := range op.claims {
				op.claims[i].State, _ = reply.state()
			}
		}
		return reply.end(err)
	},
}
