package redisstore

import (
	"cmp"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
	"github.com/rediscaps/rediscaps/internal/store"
)

// onlyRemoves reports whether a part's action does no more than remove a reservation.
// A step that has only such parts goes to lua/settle.lua, which is far cheaper.
func onlyRemoves(p *store.Part) bool {
	return p.Ticket.Leased && (p.Action == store.Rollback || p.Action == store.Commit && !p.Rule.Kind.Metered)
}

var settleCommand = &link.Command[op]{
	Essential: true,
	Script:    func(o *op) *link.Script { return o.store.scripts.settle },
	Weight:    (*op).weight,
	Write:     writeSettlements,
	Read:      readSettlements,
}

const commitShared = "commit_shared"

// settleAction names the cheapest function of lua/endings.lua that fits the part.
func settleAction(p *store.Part) string {
	switch {
	case p.Action == store.Rollback || p.Rule.Kind.Slots:
		return "free"
	case p.Used < p.Amount || p.Ticket.Renewed:
		return "keep"
	case p.Ticket.Alone:
		return "commit"
	}
	return commitShared
}

// settlement is one part in a call of the script.
type settlement struct {
	*store.Part
	op     *op
	index  int
	action string
}

// settlements returns the parts of a command in the order in which they are sent.
func settlements(ops []*op) []settlement {
	all := make([]settlement, 0, len(ops))
	for _, o := range ops {
		for i := range o.Parts {
			if p := &o.Parts[i]; p.Action != store.None {
				all = append(all, settlement{p, o, i, settleAction(p)})
			}
		}
	}
	slices.SortFunc(all, func(a, b settlement) int {
		return cmp.Or(cmp.Compare(a.Ticket.ID, b.Ticket.ID), a.Rule.Position-b.Rule.Position)
	})
	return all
}

// nextEntry splits off the first settlement and those that can go with it.
func nextEntry(all []settlement) (entry, rest []settlement) {
	first, n := all[0], 1
	for first.action == commitShared && n < min(len(all), len(seats)) &&
		all[n].Ticket.ID == first.Ticket.ID && all[n].Counter == first.Counter && all[n].action == commitShared {
		n++
	}
	return all[:n], all[n:]
}

func writeSettlements(args *link.Args, ops []*op) {
	all := settlements(ops)
	ops[0].settlements = all

	var previous *settlement
	input := openArray(len(all))
	for len(all) > 0 {
		var entry []settlement
		entry, all = nextEntry(all)
		first := &entry[0]
		if previous == nil || previous.action != first.action || previous.Used != first.Used {
			input = appendNumber(append(append(append(input, '"'), first.action...), '"', ','), first.Used)
		}
		input = append(appendQuotedID(input, first.Ticket.ID), '"')
		for _, s := range entry {
			input = append(input, s.Ticket.Seat)
		}
		input = append(input, '"', ',')
		args.Key(first.op.keyOf(first.index))
		previous = first
	}
	args.Add(closeArray(input))
}

func readSettlements(cmd *redis.Cmd, ops []*op) error {
	reply, err := readReply(cmd)
	for all, place := ops[0].settlements, int64(1); err == nil && len(all) > 0; place++ {
		var (
			entry []settlement
			lost  int64
		)
		if entry, all = nextEntry(all); reply.skip(place) {
			lost = reply.number()
		}
		for position, s := range entry {
			markApplied(s.Part, lost>>position&1 == 1)
		}
	}
	return reply.end(err)
}
