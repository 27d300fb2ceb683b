package quota

import (
	"context"
	"slices"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Read returns the parts with their State and Usage, in the order of the limits, after
// any recounts that the query needs. While the store is down the callbacks answer. It
// leaves out the counters that cannot be read and may be skipped.
func (e *Engine) Read(ctx context.Context, op Op, parts []store.Part, q Query) ([]store.Part, error) {
	look := e.look
	if q.patient {
		look = e.outwaitLingering
	}
	own, global := split(parts)
	for _, some := range [][]store.Part{own, global} {
		start := e.Now()
		attempts, err := look(ctx, some, q)
		for _, a := range attempts {
			a.Skipped = a.waived
		}
		if isOutage(err) {
			err = e.readInOutage(ctx, op, start, some, q.mustCount, err)
		} else if err != nil {
			err = skipShadows(ctx, some, err)
		}
		if err != nil {
			return nil, err
		}
	}
	parts = dropSkipped(parts)
	for i := range parts {
		parts[i].Usage = parts[i].State.Upper()
	}
	slices.SortFunc(parts, func(a, b store.Part) int { return a.Rule.Position - b.Rule.Position })
	return parts, nil
}

// look reads parts that fit in one step, and recounts until the query is satisfied.
func (e *Engine) look(ctx context.Context, parts []store.Part, q Query) (attempts []attempt, _ error) {
	if len(parts) == 0 {
		return nil, nil
	}
	for range maxRounds {
		if err := e.outbox.flush(ctx, parts); err != nil {
			return nil, err
		}
		if err := e.Store.Read(ctx, store.Step{Parts: parts}); err != nil {
			return nil, err
		}
		if e.budgets.seeAll(parts) {
			continue
		}
		attempts = see(attempts, parts, false)
		if again, err := e.recountAsNeeded(ctx, attempts, q); err != nil {
			return nil, err
		} else if !again {
			return attempts, nil
		}
	}
	return nil, tooManyRounds(parts, attempts)
}

// peek returns the refusal that the parts would get, without taking anything. It
// returns nil if they have room, or if it cannot tell.
func (e *Engine) peek(ctx context.Context, req *Request, parts []store.Part, q Query) *store.Refusal {
	q.waiter = req.waiter
	attempts, _ := e.look(ctx, parts, q)
	return firmRefusal(attempts)
}

// Live returns a counter with its likely Usage, without a recount, if the store has a
// limit and a usage to show for it. key is where it was found. A former key counts
// only until the present one is in use.
func (e *Engine) Live(ctx context.Context, c store.Counter, key string) (_ store.Part, live bool, _ error) {
	parts := []store.Part{{Counter: c.Under(c.Rule.AsListing)}}
	if key != c.Key() {
		parts = append([]store.Part{{Counter: c.Under(c.Rule.AsFormer)}}, parts[0])
	}
	if err := e.Store.Read(ctx, store.Step{Parts: parts}); err != nil || len(parts) > 1 && parts[1].State.LastRecount != 0 {
		return store.Part{}, false, err
	}
	s, kind := parts[0].State, c.Rule.Kind
	switch live = s.LastRecount != 0 || c.Rule.Static; {
	case kind.Counted:
		live = s.LastRecount != 0 && s.Max != store.Unlimited
	case kind.Metered:
		live = live && s.ResetsIn > 0
	default:
		live = live && s.Bound > 0
	}
	return store.Part{Counter: c, Usage: s.Likely(kind), State: s}, live, nil
}
