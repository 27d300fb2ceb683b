package redisstore

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// maxEndings bounds the work of one script call.
const maxEndings = 128

// endOp is one call of lua/settle.lua, lua/adjust.lua or lua/give_back.lua.
type endOp struct {
	store    *Store
	endings  []indexedEnding
	one      [1]indexedEnding
	receipts []store.Receipt

	// These describe the whole command, if this is its first op.
	command store.Step
	sent    []sentEnding
}

type indexedEnding struct {
	store.Ending
	index int // among the caller's
}

type sentEnding struct {
	*indexedEnding
	op     *endOp
	action string
}

// Settle implements [store.Store].
func (s *Store) Settle(ctx context.Context, endings []store.Ending) ([]store.Receipt, error) {
	var receipts []store.Receipt
	for i := range endings {
		if e := &endings[i]; e.Sent == nil && commandFor(e) == adjustCommand {
			e.Sent = new(atomic.Pointer[store.Step])
		}
	}
	for _, command := range [...]*link.Command[endOp]{settleCommand, adjustCommand, giveBackCommand} {
		more, err := s.end(ctx, command, endings)
		if mustSplit(err, len(endings)) {
			more, err = s.endOneByOne(ctx, command, endings)
		}
		if err != nil {
			return nil, err
		}
		receipts = append(receipts, more...)
	}
	return receipts, nil
}

func commandFor(e *store.Ending) *link.Command[endOp] {
	switch {
	case e.Action == store.Return:
		return giveBackCommand
	case !e.Ticket.Leased || e.Action == store.Linger || e.Action == store.EndLinger || e.Action == store.Restore || e.Action == store.Commit && e.Rule.Kind.Metered:
		return adjustCommand // It does more than remove a reservation.
	}
	return settleCommand
}

// end sends the endings that are for one command.
func (s *Store) end(ctx context.Context, command *link.Command[endOp], endings []store.Ending) ([]store.Receipt, error) {
	var (
		receipts []store.Receipt
		op       *endOp
	)
	for i := range endings {
		if commandFor(&endings[i]) == command {
			if op == nil {
				op = &endOp{store: s}
				op.endings = op.one[:0]
			}
			op.endings = append(op.endings, indexedEnding{endings[i], i})
		}
		if op != nil && (len(op.endings) == maxEndings || i == len(endings)-1) {
			if err := link.Do(ctx, s.link, command, endings[0].Key, op); err != nil {
				return nil, classify(err)
			}
			receipts, op = append(receipts, op.receipts...), nil
		}
	}
	return receipts, nil
}

var settleCommand = &link.Command[endOp]{
	Essential: true,
	Script:    func(op *endOp) *link.Script { return op.store.scripts.settle },
	Weight:    func(op *endOp) int { return len(op.endings) },
	Write:     writeSettlements,
	Read:      readSettlements,
}

const commitShared = "commit_shared"

// settleAction names the cheapest action of lua/settle.lua that fits the ending.
func settleAction(e *store.Ending) string {
	switch {
	case e.Action == store.Rollback || e.Rule.Kind.Slots:
		return "free"
	case e.Used < e.Amount || e.Ticket.Renewed:
		return "keep"
	case e.Ticket.Alone:
		return "commit"
	}
	return commitShared
}

// nextEntry splits off the first ending and those that can go with it.
func nextEntry(all []sentEnding) (entry, rest []sentEnding) {
	first, n := all[0], 1
	for first.action == commitShared && n < min(len(all), len(seats)) &&
		all[n].Ticket.ID == first.Ticket.ID && all[n].Key == first.Key && all[n].action == commitShared {
		n++
	}
	return all[:n], all[n:]
}

func writeSettlements(args *link.Args, ops []*endOp) {
	all := make([]sentEnding, 0, len(ops))
	for _, op := range ops {
		for i := range op.endings {
			e := &op.endings[i]
			all = append(all, sentEnding{indexedEnding: e, op: op, action: settleAction(&e.Ending)})
		}
	}
	slices.SortFunc(all, func(a, b sentEnding) int {
		if a.Ticket.ID != b.Ticket.ID {
			return cmp.Compare(a.Ticket.ID, b.Ticket.ID)
		}
		return strings.Compare(a.Key, b.Key)
	})
	ops[0].sent = all

	var previous *sentEnding
	input := openArray(len(all))
	for len(all) > 0 {
		var entry []sentEnding
		entry, all = nextEntry(all)
		first := &entry[0]
		if previous == nil || previous.action != first.action || previous.Used != first.Used {
			input = appendNumber(append(append(append(input, '"'), first.action...), '"', ','), first.Used)
		}
		input = append(appendQuotedID(input, first.Ticket.ID), '"')
		for _, e := range entry {
			input = append(input, e.Ticket.Seat)
		}
		input = append(input, '"', ',')
		args.Key(first.Key)
		previous = first
	}
	args.Add(closeArray(input))
}

func readSettlements(cmd *redis.Cmd, ops []*endOp) error {
	reply, err := readReply(cmd)
	for all := ops[0].sent; len(all) > 0; {
		var entry []sentEnding
		entry, all = nextEntry(all)
		lost := reply.number()
		for position, e := range entry {
			if lost>>position&1 == 1 {
				e.op.receipts = append(e.op.receipts, store.Receipt{Index: e.index, Lost: true})
			}
		}
	}
	return reply.end(err)
}
