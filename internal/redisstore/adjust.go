package redisstore

import (
	"fmt"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// The replies of lua/adjust.lua and lua/give_back.lua.
const (
	adjustDone = iota
	adjustLost
	adjustWithState
	adjustLostWithState
)

var adjustActions = [...]string{
	store.Commit: "report", store.Rollback: "roll_back", store.Revoke: "revoke",
	store.Linger: "linger", store.EndLinger: "end_linger", store.Restore: "restore",
}

var adjustCommand = &link.Command[endOp]{
	Essential: true,
	Script:    func(op *endOp) *link.Script { return op.store.scripts.adjust },
	Weight:    func(op *endOp) int { return len(op.endings) },
	Write:     writeAdjustments,
	Read:      readAdjustments,
}

func sentAs(step store.Step) *atomic.Pointer[store.Step] {
	sent := new(atomic.Pointer[store.Step])
	sent.Store(&step)
	return sent
}

func writeAdjustments(args *link.Args, ops []*endOp) {
	var rules ruleTable
	step := ops[0].store.senders.take()
	ops[0].command = step
	input := appendNumber(openArray(6*len(ops)), newNonce())
	for _, op := range ops {
		for i := range op.endings {
			e := &op.endings[i].Ending
			// An ending that was sent before keeps that step, whose record says if it ran.
			step.Number++
			e.Sent.CompareAndSwap(nil, new(step))
			args.Key(e.Key)
			input = appendAdjustment(input, e, rules.number(e.Rule))
		}
	}
	args.Add(rules.json(args.Recovered), closeArray(input))
}

func appendAdjustment(input []byte, e *store.Ending, rule int64) []byte {
	input = fmt.Appendf(input, `{"action":%q,"rule":%d,"amount":%d,"used":%d,`, adjustActions[e.Action], rule, e.Amount, e.Used)
	if e.Ticket.ID != 0 {
		input = appendQuotedID(append(input, `"id":`...), e.Ticket.ID)
	}
	if e.Ticket.Leased {
		input = fmt.Appendf(input, `"seat":"%c",`, e.Ticket.Seat)
	}
	if e.Ended != 0 {
		input = fmt.Appendf(input, `"ended":%d,`, e.Ended)
	}
	if e.Action == store.Restore {
		input = fmt.Appendf(input, `"server":%d,"start":%d,"ends":%d,`, e.Server, e.Period.Start, e.Period.End)
	}
	step := e.Sent.Load()
	input = appendSender(append(input, `"sender":`...), step.Sender)
	return fmt.Appendf(input, `"command":%d,"step":%d,"epoch":%d,"at":%d,"found":%d},`,
		step.Command, step.Number, e.Ticket.Epoch, e.Ticket.At.Milliseconds(), e.Ticket.Found)
}

func readAdjustments(cmd *redis.Cmd, ops []*endOp) error {
	err := readReceipts(cmd, ops)
	if err == nil {
		ops[0].store.senders.answered(ops[0].command)
	}
	return err
}

func readReceipts(cmd *redis.Cmd, ops []*endOp) error {
	reply, err := readReply(cmd)
	for _, op := range ops {
		for i := range op.endings {
			receipt := store.Receipt{Index: op.endings[i].index}
			switch code := reply.number(); code {
			case adjustDone:
				continue
			case adjustLost:
				receipt.Lost = true
			case adjustWithState, adjustLostWithState:
				receipt.Lost = code == adjustLostWithState
				receipt.State, _ = reply.state()
			}
			op.receipts = append(op.receipts, receipt)
		}
	}
	return reply.end(err)
}
