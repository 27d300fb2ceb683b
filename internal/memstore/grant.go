package memstore

import (
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Reserve implements [store.Store].
func (s *Store) Reserve(ctx context.Context, claims []store.Claim, options store.ReserveOptions) (bool, error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	st := s.begin(claims[0].Key)
	defer st.mu.Unlock()

	var few [4]*counter
	counters, granted := few[:0], true
	for i := range claims {
		c := st.load(claims[i].Counter)
		counters, granted = append(counters, c), granted && st.fits(c, &claims[i])
	}
	for i, c := range counters {
		if claim := &claims[i]; granted {
			st.grant(c, claim, options.Spend)
		} else {
			claim.State, claim.Ticket = c.state(st, claim.Rule, claim.Amount), store.Ticket{}
		}
	}
	return granted, nil
}

func (st step) fits(c *counter, claim *store.Claim) bool {
	rule := claim.Rule
	last := c.recountFor(rule)
	if !rule.Static && (last == nil || last.age(st, rule) >= rule.RefreshEvery && last.serial <= claim.FreshAfter) {
		return false
	}
	most := limit(rule, last)
	return most == store.Unlimited || rule.Shadow || max(claim.Amount, 1) <= most-c.bound
}

func (st step) grant(c *counter, claim *store.Claim, spend bool) {
	rule := claim.Rule
	last := c.recountFor(rule)
	most := limit(rule, last)
	unlimitedCap := rule.Kind.Counted && most == store.Unlimited
	switch {
	case unlimitedCap:
		claim.Ticket = store.Ticket{}
		c.grantUnlimited(claim.Amount)
	case spend || !rule.Kind.Leased:
		claim.Ticket = c.kind.charge(st, c, claim.Counter, claim.Amount, claim.Found)
	default:
		claim.Ticket = st.hold(c, claim)
	}

	claim.State = nil
	if unlimitedCap || rule.Kind.Periodic || !rule.Static && last.age(st, rule) >= rule.RefreshAhead() {
		claim.State = c.state(st, rule, claim.Amount)
		claim.Ticket.Found = claim.State.Found
	}
	claim.Usage = store.Usage{Max: most, Used: c.settled, Reserved: c.bound - c.settled, ResetsIn: c.kind.resetsIn(st, rule)}
	if rule.Kind.Counted {
		claim.Usage.Used = max(0, c.settled-c.freed-c.doubled)
	} else {
		claim.Usage.Used -= c.overlap
	}
}

func (st step) hold(c *counter, claim *store.Claim) store.Ticket {
	deadline := st.now + claim.Rule.Lease
	if c.expires <= deadline {
		st.keep(claim.Key, c, claim.Rule.Keep)
	}
	if c.reservations == nil {
		c.reservations = make(map[uint64]reservation)
	}
	if c.bound == 0 && claim.Rule.Kind.Slots { // This spares the first refusal a sweep.
		c.due = deadline
	}
	st.lastID++
	c.reservations[st.lastID] = reservation{amount: c.raise(claim.Amount), deadline: deadline}
	return store.Ticket{ID: st.lastID, Leased: true}
}

// remove takes a reservation out. Its amount stays in the bound.
func (c *counter) remove(id uint64) (amount int64, held bool) {
	r, held := c.reservations[id]
	delete(c.reservations, id)
	return r.amount, held
}

// Read implements [store.Store].
func (s *Store) Read(ctx context.Context, claims []store.Claim) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	st := s.begin(claims[0].Key)
	defer st.mu.Unlock()
	for i := range claims {
		claim := &claims[i]
		claim.State = st.load(claim.Counter).state(st, claim.Rule, claim.Amount)
	}
	return nil
}

// Renew implements [store.Store].
func (s *Store) Renew(_ context.Context, id store.Counter, ticket store.Ticket, renewal store.Renewal) (bool, error) {
	st := s.begin(id.Key)
	defer st.mu.Unlock()
	c := st.load(id)
	amount, held := c.remove(ticket.ID)
	if !held {
		return false, nil
	}
	if later := renewal.Later; later != nil {
		more, _ := c.remove(later.ID)
		amount += more
	}
	deadline := st.now + id.Rule.Lease
	// It will cost at least its report, so others must not have that.
	r := reservation{amount: amount + c.raise(max(0, renewal.Report-amount)), deadline: deadline}
	if renewal.Report != store.NoCount {
		r.progress = &progress{used: renewal.Report, at: st.wallTime(), found: ticket.Found}
	}
	c.reservations[ticket.ID] = r
	if c.expires <= deadline {
		st.keep(id.Key, c, id.Rule.Keep)
	}
	return true, nil
}

// Settle implements [store.Store].
func (s *Store) Settle(_ context.Context, endings []store.Ending) (receipts []store.Receipt, _ error) {
	st := s.begin(endings[0].Key)
	defer st.mu.Unlock()
	for i := range endings {
		e := &endings[i]
		c := st.load(e.Counter)
		lost := st.end(c, e)
		switch {
		case e.Rule.Kind.Periodic && e.Action == store.Commit && c.expires != 0:
			receipts = append(receipts, store.Receipt{Index: i, Lost: lost, State: c.state(st, e.Rule, 0)})
		case lost && (!e.Rule.Kind.Metered || e.Action == store.Rollback):
			receipts = append(receipts, store.Receipt{Index: i, Lost: true})
		}
	}
	return receipts, nil
}

func (st step) end(c *counter, e *store.Ending) (lost bool) {
	switch e.Action { //nolint:exhaustive // the others end a grant
	case store.Linger:
		c.linger(st, e, e.Amount)
		return false
	case store.EndLinger:
		c.linger(st, e, -e.Amount)
		return false
	}
	if !e.Ticket.Leased {
		if e.Used > e.Amount {
			c.kind.charge(st, c, e.Counter, e.Used-e.Amount, e.Ticket.Found)
		} else {
			c.kind.refund(c, e.Rule, e.Amount-e.Used, e.Ticket)
		}
		if e.Action == store.Rollback && c.bound == 0 && e.Rule.Static { // Refusals must fill no memory.
			delete(st.counters, e.Key)
		}
		return false
	}
	amount, held := c.remove(e.Ticket.ID)
	if e.Action == store.Rollback {
		c.bound -= amount
		return !held
	}
	c.kind.commit(st, c, e, amount)
	return !held
}

// Release implements [store.Store].
func (s *Store) Release(_ context.Context, claims []store.Claim) error {
	st := s.begin(claims[0].Key)
	defer st.mu.Unlock()
	for i := range claims {
		if c := st.find(claims[i].Key); c != nil {
			c.freed = min(c.freed+claims[i].Amount, store.MaxAmount)
		}
	}
	return nil
}
