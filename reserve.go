package rediscaps

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// reserveOp asks lua/reserve.lua for one request's slots on counters that share
// a hash tag.
type reserveOp struct {
	claims   []claim
	detailed bool // the counters' state is wanted even after a grant
	backlog  *backlog

	ticket  ticket // new each time that it is sent
	granted bool
}

// claim is a request's part on one counter.
type claim struct {
	*target
	terms      *rule // the target's rule, or the one that waives it
	freshAfter int64

	seen *snapshot // just after the grant or refusal, unless the reply was allHeld
}

// allHeld is the script's short reply for a group that is granted and reserved.
const allHeld = -1

// holds reports whether a grant has left a reservation in Redis.
func (c *claim) holds() bool { return c.seen == nil || c.seen.max != Unlimited || c.rule.Window > 0 }

var reserveCommand = &link.Command[reserveOp]{
	Script: func(*reserveOp) *link.Script { return reserveScript },
	Weight: func(op *reserveOp) int { return len(op.claims) },
	Write:  writeReserves,
	Read:   readReserves,
	// The caller has gone on without the slots, so its create is not theirs.
	Orphan: func(op *reserveOp) {
		for _, c := range op.claims {
			op.backlog.owe(c.redisKey, debt{endings: []ending{abortion(c.target, op.ticket)}})
		}
	},
}

// sameTerms reports whether two ops ask the same, though maybe of other counters.
func sameTerms(a, b *reserveOp) bool {
	if a.detailed != b.detailed || len(a.claims) != len(b.claims) {
		return false
	}
	for i := range a.claims {
		if x, y := &a.claims[i], &b.claims[i]; x.terms != y.terms || x.amount != y.amount || x.freshAfter != y.freshAfter {
			return false
		}
	}
	return true
}

// nextGroup splits off the first op and those after it that claim the same.
func nextGroup(ops []*reserveOp) (group, rest []*reserveOp) {
	sameKey := func(a, b claim) bool { return a.redisKey == b.redisKey }
	n := 1
	for n < min(len(ops), len(seats)) &&
		slices.EqualFunc(ops[0].claims, ops[n].claims, sameKey) && sameTerms(ops[0], ops[n]) {
		n++
	}
	return ops[:n], ops[n:]
}

func writeReserves(args *link.Args, ops []*reserveOp) {
	slices.SortFunc(ops, func(a, b *reserveOp) int {
		x, y := &a.claims[0], &b.claims[0]
		return cmp.Or(strings.Compare(x.redisKey, y.redisKey), cmp.Compare(x.amount, y.amount))
	})
	var (
		rules    ruleTable
		previous *reserveOp
	)
	input := append(make([]byte, 0, 128), '[')
	for len(ops) > 0 {
		var group []*reserveOp
		group, ops = nextGroup(ops)
		if previous == nil || !sameTerms(previous, group[0]) {
			input = appendTerms(input, group[0], &rules)
		}
		previous = group[0]
		id := newGroupID()
		for position, op := range group {
			op.ticket = ticket{group: id, seat: seats[position]}
		}
		input = previous.ticket.appendJSON(appendNumber(input, int64(len(group))))
		for i := range previous.claims {
			args.Key(previous.claims[i].redisKey)
		}
	}
	args.Add(rules.json(), closeArray(input))
}

func appendTerms(input []byte, op *reserveOp, rules *ruleTable) []byte {
	input = append(strconv.AppendBool(append(input, '['), op.detailed), ',')
	for _, c := range op.claims {
		input = appendNumber(appendNumber(appendNumber(input, rules.number(c.terms)), c.amount), c.freshAfter)
	}
	return append(closeArray(input), ',')
}

func readReserves(cmd *redis.Cmd, ops []*reserveOp) error {
	reply, err := readNumbers(cmd)
	if err != nil {
		return err
	}
	for len(ops) > 0 {
		var group []*reserveOp
		group, ops = nextGroup(ops)
		granted := int(reply.next(1)[0])
		for position, op := range group {
			op.granted = granted == allHeld || position < granted
			op.ticket.alone = len(group) == 1
		}
		for i := range group[0].claims {
			if granted != allHeld {
				shareSnapshot(group, i, granted, reply.snapshot())
				continue
			}
			for _, op := range group {
				op.claims[i].seen = nil // It may be from an earlier round.
			}
		}
	}
	return reply.end()
}

// shareSnapshot gives each op of a group the state of its i-th counter as it
// would have been had the op come alone: without the grants that followed it.
func shareSnapshot(group []*reserveOp, i, granted int, last snapshot) {
	snapshots := make([]snapshot, len(group))
	for position, op := range group {
		c, s := &op.claims[i], &snapshots[position]
		*s, c.seen = last, s
		if c.holds() && position < granted {
			s.bound = max(0, s.bound-int64(granted-1-position)*c.amount)
			s.settled = min(s.settled, s.bound)
		}
	}
}
