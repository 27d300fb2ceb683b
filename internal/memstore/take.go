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
			st.grant(c, p, &step)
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

func (st step) grant(c *counter, p *store.Part, how *store.Step) {
	rule := p.Rule
	last := c.recountFor(st, rule)
	most := limit(rule, last)
	unlimitedCap := rule.Kind.Counted && most == store.Unlimited
	switch {
	case unlimitedCap:
		p.Ticket = store.Ticket{}
		c.grantUnlimited(p.Amount)
	case how.Spend || !rule.Kind.Leased:
		_, found := p.Try()
		p.Ticket = c.kind.charge(st, c, p.Counter, p.Amount, found)
	default:
		st.hold(c, p, how.Watched)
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
