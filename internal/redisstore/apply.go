package redisstore

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// maxActions bounds the work of one script call.
const maxActions = 128

// The bits of lua/apply.lua's reply for an entry.
const (
	replyLost = 1 << iota
	replyWithState
)

// actionNames are those of lua/apply.lua.
var actionNames = [...]string{
	store.Commit: "commit", store.Rollback: "roll_back", store.Revoke: "revoke", store.Refund: "refund", store.Redate: "redate",
	store.Renew: "renew", store.Return: "give_back", store.Linger: "linger", store.EndLinger: "end_linger", store.Restore: "restore",
	store.Release: "release", store.Expire: "expire", store.ExpireOthers: "expire_others", store.Reset: "reset",
}

// Apply implements [store.Store].
func (s *Store) Apply(ctx context.Context, step store.Step) error {
	if len(step.Parts) > maxActions && step.Record == nil {
		for some := range slices.Chunk(step.Parts, maxActions) {
			if err := s.Apply(ctx, store.Step{Parts: some, Lease: step.Lease}); err != nil {
				return err
			}
		}
		return nil
	}
	var command *link.Command[op]
	if step.Record != nil {
		command = applyCommand
	}
	for i := range step.Parts {
		switch p := &step.Parts[i]; {
		case p.Action == store.None:
		case p.Action == store.Sweep:
			if err := s.sweep(ctx, p.Counter, true); err != nil {
				return err
			}
			p.Action = store.None
		case !onlyRemoves(p):
			if command = applyCommand; p.Sent == nil {
				p.Sent = new(atomic.Pointer[store.Delivery])
			}
		case command == nil:
			command = settleCommand
		}
	}
	if command == nil {
		return nil
	}
	_, err := s.run(ctx, command, step)
	if mustSplit(err, step) {
		return oneByOne(ctx, step, s.Apply)
	}
	return err
}

var applyCommand = &link.Command[op]{
	Essential: true,
	Script:    func(o *op) *link.Script { return o.store.scripts.apply },
	Weight:    (*op).weight,
	Write:     writeActions,
	Read:      readActions,
}

func writeActions(args *link.Args, ops []*op) {
	var (
		rules  ruleTable
		guards []any
	)
	delivery := ops[0].store.senders.take()
	ops[0].delivery = delivery
	input := appendNumber(openArray(6*len(ops)), newNonce())
	for _, o := range ops {
		if o.Record != nil {
			args.Key(o.Record.Key)
			guards, input = append(guards, guard(o.Record)), fmt.Appendf(input, `{"guards":%d},`, o.actions())
		}
		for i := range o.Parts {
			p := &o.Parts[i]
			if p.Action == store.None {
				continue
			}
			// A part that was sent before keeps that delivery, whose record says if it ran.
			if delivery.Number++; p.Sent != nil {
				p.Sent.CompareAndSwap(nil, new(delivery))
			}
			args.Key(o.keyOf(i))
			input = appendAction(input, p, rules.number(p.Rule), o.Lease)
		}
	}
	args.Add(rules.json(args.Recovered), closeArray(input))
	args.Add(guards...)
}

func (o *op) actions() (n int) {
	for i := range o.Parts {
		if o.Parts[i].Action != store.None {
			n++
		}
	}
	return n
}

func appendAction(input []byte, p *store.Part, rule int64, lease time.Duration) []byte {
	ticket, extra, amount := &p.Ticket, p.Extras(), p.Amount
	if p.Action == store.Commit {
		amount = p.Taken()
	}
	if input = append(input, '{'); ticket.ID != 0 {
		input = appendQuotedID(append(input, `"id":`...), ticket.ID)
	}
	if ticket.Seat != 0 {
		input = append(append(input, `"seat":"`...), ticket.Seat, '"', ',')
	}
	if onlyRemoves(p) {
		return fmt.Appendf(input, `"action":"remove","how":%q,"rule":%d,"used":%d},`, settleAction(p), rule, p.Used)
	}
	if extra.Later != nil {
		input = fmt.Appendf(appendQuotedID(append(input, `"later_id":`...), extra.Later.Ticket.ID), `"later_seat":"%c",`, extra.Later.Ticket.Seat)
	}
	if extra.Ended != 0 {
		input = fmt.Appendf(input, `"ended":%d,`, extra.Ended)
	}
	switch {
	case p.Action == store.Restore:
		input = fmt.Appendf(input, `"server":%d,"start":%d,"ends":%d,`, extra.Server, extra.Period.Start, extra.Period.End)
	case p.Action == store.Return:
		input = fmt.Appendf(input, `"running":%d,"failed":%d,`, extra.Running, extra.Failed)
	case p.Action == store.Refund:
		input = fmt.Appendf(input, `"reset":%d,`, extra.Reset)
	case p.Action == store.Renew && lease != 0:
		input = fmt.Appendf(input, `"lease":%d,`, lease.Milliseconds())
	}
	sent := p.Sent.Load()
	return fmt.Appendf(appendSender(append(input, `"sender":`...), sent.Sender),
		`"command":%d,"step":%d,"action":%q,"rule":%d,"amount":%d,"used":%d,"epoch":%d,"at":%d,"found":%d},`,
		sent.Command, sent.Number, actionNames[p.Action], rule, amount, p.Used, ticket.Epoch, ticket.At.Milliseconds(), ticket.Found)
}

func readActions(cmd *redis.Cmd, ops []*op) error {
	reply, err := readReply(cmd)
	if err != nil {
		return err
	}
	for _, o := range ops {
		if o.Record != nil && !o.readGuard(&reply) {
			continue
		}
		for i := range o.Parts {
			if p := &o.Parts[i]; p.Action != store.None {
				code := reply.number()
				if markApplied(p, code&replyLost != 0); code&replyWithState != 0 {
					p.State, _ = reply.state()
				}
			}
		}
	}
	if err = reply.end(nil); err == nil {
		ops[0].store.senders.answered(ops[0].delivery)
	}
	return err
}

func markApplied(p *store.Part, lost bool) {
	p.Action, p.Lost, p.State, p.Sent = store.None, p.Lost || lost, nil, nil
}
