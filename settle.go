package rediscaps

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// maxEndings bounds the work of one call of lua/settle.lua.
const maxEndings = 128

// action is how a reservation ends. lua/settle.lua says what each does.
type action string

const (
	actKeep         action = "keep"
	actCommit       action = "commit"
	actCommitShared action = "commit_shared"
	actAbort        action = "abort"
	actForget       action = "forget"
	actRefund       action = "refund"
)

// ending is the end of one reservation on one counter.
type ending struct {
	redisKey string
	ticket   ticket
	action   action
	amount   int64
}

// mayHaveCreated reports whether the reservation was on a cap and its create ran.
// Even a create that was cancelled may have landed.
func (e ending) mayHaveCreated() bool {
	return e.action == actKeep || e.action == actCommit || e.action == actCommitShared
}

// abortion ends a reservation whose create will never run.
func abortion(t *target, at ticket) ending {
	if t.rule.Window > 0 {
		return ending{redisKey: t.redisKey, ticket: at, action: actRefund}
	}
	return ending{redisKey: t.redisKey, ticket: at, action: actAbort}
}

// settleOp asks lua/settle.lua to end reservations on counters that share a hash tag.
type settleOp struct {
	endings []ending
	lost    []int // the places in endings of those that Redis did not hold

	sent []sentEnding // by the whole command, if this is its first op
}

type sentEnding struct {
	*ending
	op    *settleOp
	place int
}

var settleCommand = &link.Command[settleOp]{
	Essential: true,
	Script:    func(*settleOp) *link.Script { return settleScript },
	Weight:    func(op *settleOp) int { return len(op.endings) },
	Write:     writeEndings,
	Read:      readEndings,
}

// nextEntry splits off the first ending and those that can go with it.
func nextEntry(all []sentEnding) (entry, rest []sentEnding) {
	first, n := all[0], 1
	shares := first.action == actCommitShared || first.action == actForget
	for shares && n < min(len(all), len(seats)) &&
		all[n].ticket.group == first.ticket.group && all[n].redisKey == first.redisKey && all[n].action == first.action {
		n++
	}
	return all[:n], all[n:]
}

func writeEndings(args *link.Args, ops []*settleOp) {
	all := make([]sentEnding, 0, len(ops))
	for _, op := range ops {
		for i := range op.endings {
			all = append(all, sentEnding{ending: &op.endings[i], op: op, place: i})
		}
	}
	slices.SortFunc(all, func(a, b sentEnding) int {
		if a.ticket.group != b.ticket.group {
			return cmp.Compare(a.ticket.group, b.ticket.group)
		}
		return strings.Compare(a.redisKey, b.redisKey)
	})
	ops[0].sent = all

	var previous *ending
	input := append(make([]byte, 0, 128), '[')
	for len(all) > 0 {
		var entry []sentEnding
		entry, all = nextEntry(all)
		first := entry[0].ending
		if previous == nil || previous.action != first.action || previous.amount != first.amount {
			input = appendNumber(append(strconv.AppendQuote(input, string(first.action)), ','), first.amount)
		}
		input = append(first.ticket.appendJSON(input), '"')
		for _, e := range entry {
			input = append(input, e.ticket.seat)
		}
		input = append(input, '"', ',')
		args.Key(first.redisKey)
		previous = first
	}
	args.Add(closeArray(input))
}

func readEndings(cmd *redis.Cmd, ops []*settleOp) error {
	reply, err := readNumbers(cmd)
	if err != nil {
		return err
	}
	for all := ops[0].sent; len(all) > 0; {
		var entry []sentEnding
		entry, all = nextEntry(all)
		lost := reply.next(1)[0]
		for position, e := range entry {
			if lost>>position&1 == 1 {
				e.op.lost = append(e.op.lost, e.place)
			}
		}
	}
	return reply.end()
}

// settle ends reservations on counters that share a hash tag. It returns the
// places in endings of those that Redis did not hold to the end.
func settle(ctx context.Context, l *link.Link, endings []ending) (lost []int, err error) {
	for done := 0; done < len(endings); done += maxEndings {
		op := &settleOp{endings: endings[done:min(done+maxEndings, len(endings))]}
		if err := link.Do(ctx, l, settleCommand, op.endings[0].redisKey, op); err != nil {
			return nil, err
		}
		for _, place := range op.lost {
			lost = append(lost, done+place)
		}
	}
	return lost, nil
}
