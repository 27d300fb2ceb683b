package memstore

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Take implements [store.Store].
func (s *Store) Take(ctx context.Context, step store.Step) (bool, error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	st := s.begin(step.Parts[0].Tenant)
	defer st.mu.Unlock()
	if !st.passes(step.Record) {
		return false, nil
	}
	if step.At != 0 && step.At > st.wallTime()+store.MostAhead.Milliseconds() {
		return false, store.ErrAhead
	}

	var few [4]*counter
	counters, granted := few[:0], true
	for i := range step.Parts {
		c := st.load(step.Parts[i].Counter)
		counters, granted = append(counters, c), granted && st.fits(c, &step.Parts[i], step.Force)
	}
	for i, c := range counters {
		if p := &step.Parts[i]; granted {
			st.grant(c, p, &step)
		} else {
			p.State, p.Ticket = c.state(st, p.Rule, p.Amount), store.Ticket{}
		}
	}
	if granted && step.Record != nil {
		stamps := make([]store.Stamp, len(counters))
		for i, c := range counters {
			stamps[i] = stampOf(c, step.Parts[i].Ticket)
		}
		st.saveRecord(step.Record, stamps)
	}
	return granted, nil
}

// TakeQuickly implements [store.QuickSource]. It leaves to Take a cap that is unlimited, or due for a recount.
func (s *Store) TakeQuickly(_ context.Context, id store.Counter, amount int64) (q store.Quick, usage store.Usage) {
	st := s.begin(id.Tenant)
	defer st.mu.Unlock()
	c := st.load(id)
	last := c.recountFor(st, id.Rule)
	most := limit(id.Rule, last)
	if last == nil || last.age(st, id.Rule) >= id.Rule.RefreshAhead() || most == store.Unlimited || amount > most-c.bound {
		return q, usage
	}
	r := st.reserve(c, id, amount, id.Rule.Lease)
	if r.deadline = never; id.Rule.Observed {
		usage = c.usage(id.Rule, most)
	}
	return store.Quick{Source: r, ID: r.id}, usage
}

func (st step) fits(c *counter, p *store.Part, force bool) bool {
	rule := p.Rule
	last := c.recountFor(st, rule)
	if freshAfter, _ := p.Try(); !rule.Static && (last == nil || last.age(st, rule) >= rule.RefreshEvery && last.serial <= freshAfter) {
		return false
	}
	most := rule.Enforced(limit(rule, last))
	return most == store.Unlimited || force || max(p.Amount, 1) <= most-c.bound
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
	case how.Force:
		p.Ticket = st.chargePast(c, p, how.At)
	case how.Spend || !rule.Kind.Leased:
		_, found := p.Try()
		p.Ticket = c.kind.charge(st, c, p.Counter, p.Amount, found)
	default:
		st.hold(c, p, how)
	}

	p.State = nil
	if unlimitedCap || rule.Kind.Periodic || !rule.Static && last.age(st, rule) >= rule.RefreshAhead() {
		p.State = c.state(st, rule, p.Amount)
		p.Ticket.Found = p.State.Found
	}
	p.Usage = c.usage(rule, most)
	p.Usage.ResetsIn = c.kind.resetsIn(st, rule)
}

// usage is the likely one, under the given limit.
func (c *counter) usage(rule *store.Rule, most int64) store.Usage {
	used := c.likely()
	if rule.Kind.Counted {
		used = max(0, c.settled-c.freed-c.doubled)
	}
	return store.Usage{Max: most, Used: used, Reserved: c.bound - c.settled}
}

// pastCharger is a kind that tells by itself where usage of a given age belongs. The
// ticket is zero if that is over. The age is negative if it is not known.
type pastCharger interface {
	chargePast(st step, c *counter, id store.Counter, amount int64, age time.Duration) store.Ticket
}

// chargePast charges usage that happened at the given time, or if that is 0 by now.
func (st step) chargePast(c *counter, p *store.Part, at int64) store.Ticket {
	age := time.Duration(-1)
	if at != 0 {
		age = time.Duration(max(0, st.wallTime()-at)) * time.Millisecond
	}
	if kind, ok := c.kind.(pastCharger); ok {
		return kind.chargePast(st, c, p.Counter, p.Amount, age)
	} else if age >= p.Rule.Window {
		return store.Ticket{}
	}
	return c.kind.charge(st, c, p.Counter, p.Amount, store.Now)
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
