package memstore

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Take implements [store.Store].
func (s *Store) Take(ctx context.Context, step store.Step) (bool, error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	st := s.begin(step.Parts[0].Tenant)
	defer st.mu.Unlock()

	var few [4]*counter
	counters, granted := few[:0], true
	for i := range step.Parts {
		c := st.load(step.Parts[i].Counter)
		counters, granted = append(counters, c), granted && st.fits(c, &step.Parts[i])
	}
	for i, c := range counters {
		if p := &step.Parts[i]; granted {
			st.grant(c, p, step.Spend)
		} else {
			p.State, p.Ticket = c.state(st, p.Rule, p.Amount), store.Ticket{}
		}
	}
	return granted, nil
}

func (st step) fits(c *counter, p *store.Part) bool {
	rule := p.Rule
	last := c.recountFor(st, rule)
	if freshAfter, _ := p.Try(); !rule.Static && (last == nil || last.age(st, rule) >= rule.RefreshEvery && last.serial <= freshAfter) {
		return false
	}
	most := rule.Enforced(limit(rule, last))
	return most == store.Unlimited || max(p.Amount, 1) <= most-c.bound
}

func (st step) grant(c *counter, p *store.Part, spend bool) {
	rule := p.Rule
	last := c.recountFor(st, rule)
	most := limit(rule, last)
	unlimitedCap := rule.Kind.Counted && most == store.Unlimited
	switch {
	case unlimitedCap:
		p.Ticket = store.Ticket{}
		c.grantUnlimited(p.Amount)
	case spend || !rule.Kind.Leased:
		_, found := p.Try()
		p.Ticket = c.kind.charge(st, c, p.Counter, p.Amount, found)
	default:
		p.Ticket = st.hold(c, p)
	}

	p.State = nil
	if unlimitedCap || rule.Kind.Periodic || !rule.Static && last.age(st, rule) >= rule.RefreshAhead() {
		p.State = c.state(st, rule, p.Amount)
		p.Ticket.Found = p.State.Found
	}
	p.Usage = store.Usage{Max: most, Used: c.settled, Reserved: c.bound - c.settled, ResetsIn: c.kind.resetsIn(st, rule)}
	if rule.Kind.Counted {
		p.Usage.Used = max(0, c.settled-c.freed-c.doubled)
	} else {
		p.Usage.Used -= c.overlap
	}
}

func (st step) hold(c *counter, p *store.Part) store.Ticket {
	if c.bound == 0 && p.Rule.Kind.Slots { // This spares the first refusal a sweep.
		c.due = st.now + p.Rule.Lease
	}
	st.lastID++
	st.lease(c, p, st.lastID, reservation{amount: c.raise(p.Amount)})
	return store.Ticket{ID: st.lastID, Leased: true}
}

// lease stores a reservation with a new deadline.
func (st step) lease(c *counter, p *store.Part, id uint64, r reservation) {
	if r.deadline = st.now + p.Rule.Lease; c.expires <= r.deadline {
		st.keep(p.Counter, c, p.Rule.Keep)
	}
	if c.reservations == nil {
		c.reservations = make(map[uint64]reservation)
	}
	c.reservations[id] = r
}

// remove takes a reservation out. Its amount stays in the bound.
func (c *counter) remove(id uint64) (amount int64, held bool) {
	r, held := c.reservations[id]
	delete(c.reservations, id)
	return r.amount, held
}

// Read implements [store.Store].
func (s *Store) Read(ctx context.Context, step store.Step) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	st := s.begin(step.Parts[0].Tenant)
	defer st.mu.Unlock()
	for i := range step.Parts {
		p := &step.Parts[i]
		p.State = st.load(p.Counter).state(st, p.Rule, p.Amount)
	}
	return nil
}
