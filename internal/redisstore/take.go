package redisstore

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// seats name the requests of a group, as in lua/reserve.lua. With no more than
// these, a field stays under the 64 bytes that Redis stores compactly.
const seats = "abcdefghijklmnopqrstuvwxyzABCDEF"

// allGranted is the script's short reply for a group.
const allGranted = -1

// Take implements [store.Store].
func (s *Store) Take(ctx context.Context, step store.Step) (bool, error) {
	granted, err := s.run(ctx, reserveCommand, step)
	if mustSplit(err, step) {
		return s.takeOneByOne(ctx, step)
	}
	return granted, err
}

var reserveCommand = &link.Command[op]{
	Script: func(o *op) *link.Script { return o.store.scripts.reserve },
	Weight: (*op).weight,
	Write:  writeReserves,
	Read:   readReserves,
	Orphan: (*op).rollBack,
}

// leases reports whether a grant of the part is a reservation, and not a charge.
func (o *op) leases(p *store.Part) bool { return p.Rule.Kind.Leased && !o.Spend }

// rollBack is for a grant that the caller never saw.
func (o *op) rollBack() {
	for i := range o.Parts {
		p := &o.Parts[i]
		undo := store.Part{Counter: p.Counter, Ticket: p.Ticket, Action: store.Rollback, Amount: p.Amount}
		switch {
		case o.leases(p):
			undo.Ticket = store.Ticket{ID: o.id, Seat: o.seat, Leased: true}
		case !o.answered:
			undo.Action, undo.Sent = store.Revoke, new(atomic.Pointer[store.Delivery])
			undo.Sent.Store(new(o.delivery))
		case !o.granted:
			continue
		}
		o.Abandon(undo)
	}
}

// sameTerms reports whether two ops ask the same, though maybe of other counters.
func sameTerms(a, b *op) bool {
	if a.Spend != b.Spend || len(a.Parts) != len(b.Parts) {
		return false
	}
	for i := range a.Parts {
		if x, y := &a.Parts[i], &b.Parts[i]; x.Rule != y.Rule || x.Amount != y.Amount || x.Extra != y.Extra && x.Extras() != y.Extras() {
			return false
		}
	}
	return true
}

func sameRequest(a, b *op) bool {
	for i := range min(len(a.Parts), len(b.Parts)) {
		if a.Parts[i].Counter != b.Parts[i].Counter {
			return false
		}
	}
	return sameTerms(a, b)
}

func writeReserves(args *link.Args, ops []*op) {
	slices.SortFunc(ops, func(a, b *op) int {
		return cmp.Or(strings.Compare(a.key, b.key), cmp.Compare(a.Parts[0].Amount, b.Parts[0].Amount))
	})
	var (
		rules    ruleTable
		previous *op
	)
	delivery := ops[0].store.senders.take()
	input := appendCommand(openArray(len(ops)), delivery)
	for delivery.Number = 1; len(ops) > 0; delivery.Number += len(previous.Parts) {
		first, size := ops[0], 1
		for size < min(len(ops), len(seats)) && sameRequest(first, ops[size]) {
			size++
		}
		if previous == nil || !sameTerms(previous, first) {
			input = appendTerms(input, first, &rules)
		}
		id := newID()
		for position, o := range ops[:size] {
			o.delivery, o.id, o.seat = delivery, id, seats[position]
		}
		input = appendQuotedID(appendNumber(input, int64(size)), id)
		for i := range first.Parts {
			args.Key(first.keyOf(i))
		}
		previous, ops = first, ops[size:]
	}
	args.Add(rules.json(args.Recovered), closeArray(input))
}

func appendTerms(input []byte, o *op, rules *ruleTable) []byte {
	input = append(strconv.AppendBool(append(input, '['), o.Spend), ',')
	for i := range o.Parts {
		p := &o.Parts[i]
		freshAfter, found := p.Try()
		input = appendNumber(appendNumber(input, rules.number(p.Rule)), p.Amount)
		input = appendNumber(appendNumber(input, freshAfter), found)
	}
	return append(closeArray(input), ',')
}

func readReserves(cmd *redis.Cmd, ops []*op) error {
	reply, err := readReply(cmd)
	if err != nil {
		return err
	}
	for rest := ops; len(rest) > 0; {
		size := 1
		for size < len(rest) && rest[size].id == rest[0].id {
			size++
		}
		readGroup(&reply, rest[:size])
		rest = rest[size:]
	}
	if err := reply.end(nil); err != nil {
		return err
	}
	for _, o := range ops {
		o.answered = true
	}
	ops[0].store.senders.answered(ops[0].delivery)
	return nil
}

// readGroup gives each request the numbers that it would have had if it had come
// alone: without the grants that followed it in its group.
func readGroup(reply *reply, group []*op) {
	granted := int(reply.number())
	brief := granted == allGranted
	if brief {
		granted = len(group)
	}
	for i := range group[0].Parts {
		var (
			rule   = group[0].Parts[i].Rule
			state  *store.State
			usage  store.Usage
			ticket store.Ticket
		)
		if brief {
			usage, ticket = reply.brief(rule)
		} else {
			state, ticket = reply.state()
		}
		holdsNothing := !brief && rule.Kind.Counted && state.Max == store.Unlimited
		for position, o := range group {
			p := &o.Parts[i]
			o.granted = position < granted
			p.State, p.Usage, p.Ticket = state, usage, store.Ticket{}
			switch {
			case !o.granted || holdsNothing:
			case o.leases(p):
				p.Ticket = store.Ticket{ID: o.id, Seat: o.seat, Leased: true, Alone: len(group) == 1}
			default:
				p.Ticket = store.Ticket{Charged: true, Epoch: ticket.Epoch, At: ticket.At}
			}
			leaveOut(p, int64(granted-1-position)*p.Amount)
		}
	}
}

// leaveOut takes the amount of later grants out of a part's results.
func leaveOut(p *store.Part, later int64) {
	switch {
	case !p.Ticket.Held():
	case p.State != nil:
		state := *p.State
		state.Bound = max(0, state.Bound-later)
		if p.Ticket.Charged {
			state.Settled = max(0, state.Settled-later)
			state.Peak = max(state.Peak, state.Settled-state.Overlap-p.Amount)
		}
		state.Settled = min(state.Settled, state.Bound)
		p.State, p.Ticket.Found = &state, state.Found
	case p.Ticket.Charged:
		p.Usage.Used = max(0, p.Usage.Used-later)
	default:
		p.Usage.Reserved = max(0, p.Usage.Reserved-later)
	}
	if p.State != nil {
		p.Usage = p.State.Likely(p.Rule.Kind)
	}
}
