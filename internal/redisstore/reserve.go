package redisstore

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// seats name the requests of a group, as in lua/reserve.lua. With no more than
// these, a field stays under the 64 bytes that Redis stores compactly.
const seats = "abcdefghijklmnopqrstuvwxyzABCDEF"

// allGranted is the script's short reply for a group.
const allGranted = -1

// reserveOp is one request's call of lua/reserve.lua.
type reserveOp struct {
	store   *Store
	claims  []store.Claim // a copy, since the link may use it after the caller has left
	one     [1]store.Claim
	options store.ReserveOptions

	step     store.Step
	id       uint64
	seat     byte
	answered bool
	granted  bool
}

// Reserve implements [store.Store].
func (s *Store) Reserve(ctx context.Context, claims []store.Claim, options store.ReserveOptions) (bool, error) {
	op := &reserveOp{store: s, options: options}
	op.claims = append(op.one[:0], claims...)
	if err := link.Do(ctx, s.link, reserveCommand, claims[0].Key, op); mustSplit(err, len(claims)) {
		return s.reserveOneByOne(ctx, claims, options)
	} else if err != nil {
		return false, classify(err)
	}
	copy(claims, op.claims)
	return op.granted, nil
}

var reserveCommand = &link.Command[reserveOp]{
	Script: func(op *reserveOp) *link.Script { return op.store.scripts.reserve },
	Weight: func(op *reserveOp) int { return len(op.claims) },
	Write:  writeReserves,
	Read:   readReserves,
	Orphan: (*reserveOp).rollBack,
}

// leases reports whether a grant on the claim is a reservation, and not a charge.
func (op *reserveOp) leases(c *store.Claim) bool { return c.Rule.Kind.Leased && !op.options.Spend }

// rollBack is for a grant that the caller never saw.
func (op *reserveOp) rollBack() {
	for i := range op.claims {
		c := &op.claims[i]
		e := store.Ending{Counter: c.Counter, Ticket: c.Ticket, Action: store.Rollback, Amount: c.Amount}
		switch {
		case op.leases(c):
			e.Ticket = store.Ticket{ID: op.id, Seat: op.seat, Leased: true}
		case !op.answered:
			e.Action, e.Sent = store.Revoke, sentAs(op.step)
		case !op.granted:
			continue
		}
		op.options.Abandon(e)
	}
}

// sameTerms reports whether two ops ask the same, though maybe of other counters.
func sameTerms(a, b *reserveOp) bool {
	if a.options.Spend != b.options.Spend || len(a.claims) != len(b.claims) {
		return false
	}
	for i := range a.claims {
		if x, y := &a.claims[i], &b.claims[i]; x.Rule != y.Rule || x.Amount != y.Amount || x.FreshAfter != y.FreshAfter || x.Found != y.Found {
			return false
		}
	}
	return true
}

func sameClaims(a, b *reserveOp) bool {
	for i := range min(len(a.claims), len(b.claims)) {
		if a.claims[i].Key != b.claims[i].Key {
			return false
		}
	}
	return sameTerms(a, b)
}

func writeReserves(args *link.Args, ops []*reserveOp) {
	slices.SortFunc(ops, func(a, b *reserveOp) int {
		x, y := &a.claims[0], &b.claims[0]
		if order := strings.Compare(x.Key, y.Key); order != 0 {
			return order
		}
		return cmp.Compare(x.Amount, y.Amount)
	})
	var (
		rules    ruleTable
		previous *reserveOp
	)
	step := ops[0].store.senders.take()
	input := appendCommand(openArray(len(ops)), step)
	for step.Number = 1; len(ops) > 0; step.Number += len(previous.claims) {
		first, size := ops[0], 1
		for size < min(len(ops), len(seats)) && sameClaims(first, ops[size]) {
			size++
		}
		if previous == nil || !sameTerms(previous, first) {
			input = appendTerms(input, first, &rules)
		}
		id := newID()
		for position, op := range ops[:size] {
			op.step, op.id, op.seat = step, id, seats[position]
		}
		input = appendQuotedID(appendNumber(input, int64(size)), id)
		for i := range first.claims {
			args.Key(first.claims[i].Key)
		}
		previous, ops = first, ops[size:]
	}
	args.Add(rules.json(args.Recovered), closeArray(input))
}

func appendTerms(input []byte, op *reserveOp, rules *ruleTable) []byte {
	input = append(strconv.AppendBool(append(input, '['), op.options.Spend), ',')
	for i := range op.claims {
		c := &op.claims[i]
		input = appendNumber(appendNumber(appendNumber(input, rules.number(c.Rule)), c.Amount), c.FreshAfter)
		input = appendNumber(input, c.Found)
	}
	return append(closeArray(input), ',')
}

func readReserves(cmd *redis.Cmd, ops []*reserveOp) error {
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
	for _, op := range ops {
		op.answered = true
	}
	ops[0].store.senders.answered(ops[0].step)
	return nil
}

// readGroup gives each request the numbers that it would have had if it had come
// alone: without the grants that followed it in its group.
func readGroup(reply *reply, group []*reserveOp) {
	granted := int(reply.number())
	brief := granted == allGranted
	if brief {
		granted = len(group)
	}
	for i := range group[0].claims {
		var (
			rule   = group[0].claims[i].Rule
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
		for position, op := range group {
			c := &op.claims[i]
			op.granted = position < granted
			c.State, c.Usage, c.Ticket = state, usage, store.Ticket{}
			switch {
			case !op.granted || holdsNothing:
			case op.leases(c):
				c.Ticket = store.Ticket{ID: op.id, Seat: op.seat, Leased: true, Alone: len(group) == 1}
			default:
				c.Ticket = store.Ticket{Charged: true, Epoch: ticket.Epoch, At: ticket.At}
			}
			leaveOut(c, int64(granted-1-position)*c.Amount)
		}
	}
}

// leaveOut takes the amount of later grants out of a claim's results.
func leaveOut(c *store.Claim, later int64) {
	switch {
	case !c.Ticket.Held():
	case c.State != nil:
		state := *c.State
		state.Bound = max(0, state.Bound-later)
		if c.Ticket.Charged {
			state.Settled = max(0, state.Settled-later)
			state.Peak = max(state.Peak, state.Settled-state.Overlap-c.Amount)
		}
		state.Settled = min(state.Settled, state.Bound)
		c.State, c.Ticket.Found = &state, state.Found
	case c.Ticket.Charged:
		c.Usage.Used = max(0, c.Usage.Used-later)
	default:
		c.Usage.Reserved = max(0, c.Usage.Reserved-later)
	}
	if c.State != nil {
		c.Usage = c.State.Likely(c.Rule.Kind)
	}
}
