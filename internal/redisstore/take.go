package redisstore

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// seats name the requests of a group, as in lua/reserve.lua. With no more than
// these, a field stays under the 64 bytes that Redis stores compactly.
const seats = "abcdefghijklmnopqrstuvwxyzABCDEF"

// The script's replies for a group that are no count.
const (
	allGranted = -1
	ahead      = -2
)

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
	for i := 0; i < len(o.Parts) && o.Record == nil; i++ {
		p := &o.Parts[i]
		undo := store.Part{Counter: p.Counter, Ticket: p.Ticket, Action: store.Rollback, Amount: p.Amount}
		switch {
		case o.leases(p):
			undo.Ticket = store.Ticket{ID: o.id, Seat: o.seat, Leased: true}
		case !o.answered:
			undo.Action, undo.Sent = store.Revoke, new(atomic.Pointer[store.Delivery])
			if undo.Sent.Store(new(o.delivery)); p.Rule.Kind.Buckets || p.Rule.Kind.Periodic {
				undo.Extra = &store.Extra{Ended: o.At}
			}
		case !o.granted:
			continue
		}
		o.Abandon(undo)
	}
}

// sameTerms reports whether two ops ask the same, though maybe of other counters.
func sameTerms(a, b *op) bool {
	if a.Spend != b.Spend || a.Force != b.Force || a.At != b.At || a.Lease != b.Lease ||
		(a.Record == nil) != (b.Record == nil) || len(a.Parts) != len(b.Parts) {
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

// sharesRecord keeps two requests with one ID out of one group, where both would pass their guards.
func sharesRecord(group []*op, next *op) bool {
	return next.Record != nil && slices.ContainsFunc(group, func(o *op) bool { return o.Record.Key == next.Record.Key })
}

func writeReserves(args *link.Args, ops []*op) {
	slices.SortFunc(ops, func(a, b *op) int {
		return cmp.Or(strings.Compare(a.key, b.key), cmp.Compare(a.Parts[0].Amount, b.Parts[0].Amount))
	})
	var (
		rules    ruleTable
		previous *op
		guards   []any
	)
	delivery := ops[0].store.senders.take()
	input := appendCommand(openArray(len(ops)), delivery)
	for delivery.Number = 1; len(ops) > 0; {
		first, size := ops[0], 1
		for size < min(len(ops), len(seats)) && sameRequest(first, ops[size]) && !sharesRecord(ops[:size], ops[size]) {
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
		for delivery.Number += len(first.Parts); first.Record != nil && size > 0; size-- {
			args.Key(ops[0].Record.Key)
			guards, ops = append(guards, guard(ops[0].Record)), ops[1:]
			delivery.Number++
		}
		previous, ops = first, ops[size:]
	}
	args.Add(rules.json(args.Recovered), closeArray(input))
	args.Add(guards...)
}

func appendOptions(input []byte, o *op) []byte {
	if !o.Spend && o.Lease == 0 && o.Record == nil {
		return append(input, "false,"...)
	}
	if input = append(input, '{'); o.At != 0 {
		input = appendNumber(append(input, `"at":`...), o.At)
	}
	if o.Lease != 0 {
		input = appendNumber(append(input, `"lease":`...), o.Lease.Milliseconds())
	}
	return fmt.Appendf(input, `"spend":%t,"force":%t,"guarded":%t},`, o.Spend, o.Force, o.Record != nil)
}

func appendTerms(input []byte, o *op, rules *ruleTable) []byte {
	input = appendOptions(append(input, '['), o)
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
	for rest, usual := ops, reply.number(); len(rest) > 0; usual-- {
		size := 1
		for size < len(rest) && rest[size].id == rest[0].id {
			size++
		}
		readGroup(&reply, rest[:size], usual > 0)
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
// alone: without the grants that followed it in its group. A usual group
// was granted by the script's short path.
func readGroup(reply *reply, group []*op, usual bool) {
	if group[0].Record != nil {
		if group = slices.DeleteFunc(slices.Clone(group), func(o *op) bool { return !o.readGuard(reply) }); len(group) == 0 {
			return
		}
	}
	granted := allGranted
	if !usual {
		granted = int(reply.number())
	}
	if granted == ahead {
		for _, o := range group {
			o.err = store.ErrAhead
		}
		return
	}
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
		holdsNothing := !brief && rule.Kind.Counted && state.Max == store.Unlimited || group[0].Force && ticket.Epoch == 0
		for position, o := range group {
			p := &o.Parts[i]
			o.granted = position < granted
			p.State, p.Usage, p.Ticket = state, usage, store.Ticket{}
			switch {
			case !o.granted || holdsNothing:
			case o.leases(p):
				p.Ticket = store.Ticket{ID: o.id, Seat: seats[position], Leased: true, Alone: len(group) == 1}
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
