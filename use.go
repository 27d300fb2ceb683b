package rediscaps

import (
	"cmp"
	"context"

	"github.com/rediscaps/rediscaps/internal/store"
)

// Use asks for n more of the limits with the given Unit or Name before the work uses it, and
// adds it to the report, so that a stream stops at the limit. It is called as
// [CountLimiter.Report] is.
//
// It takes what the reservation lacks as [Reservation.GrowFor] does, in steps that grow with
// the stream and shrink near the limit, so most calls do no I/O. A refusal is a
// [*LimitError]. After any error nothing has been added.
func (l *CountLimiter) Use(ctx context.Context, unit string, n int64) error {
	r, err := l.reservationOf(ctx, "Use")
	if err != nil {
		return err
	}
	return r.Use(ctx, unit, n)
}

// Use is [CountLimiter.Use] for the work of this reservation.
func (r *Reservation) Use(ctx context.Context, unit string, n int64) error {
	if r == nil || r.limiter == nil {
		return nil
	}
	if err := cmp.Or(r.checkUnit("Use", unit), checkAmount(n)); err != nil {
		return err
	}
	r.using.Lock()
	defer r.using.Unlock()
	if r.grant.Ended() {
		return errAfterEnd("Use")
	}
	total, lacking, step := r.planUse(unit, n)
	err := checkAmount(total)
	which := func() (string, error) { return unit, nil }
	if err == nil && lacking > 0 && step > lacking {
		if err = r.grow(ctx, step, true, which); err == nil {
			lacking = 0
		} else if refusal := store.AsRefusal(err); refusal != nil {
			r.mu.Lock()
			r.noteRoom([]store.Part{refusal.Part})
			r.mu.Unlock()
			err = nil
		}
	}
	if err == nil && lacking > 0 {
		err = r.grow(ctx, lacking, false, which)
	}
	if err != nil {
		return err
	}
	return r.Report(unit, total)
}

// A step is half of what has been used, at least leastStep, and at most a share of the room left.
const (
	leastStep = 64
	stepShare = 8
)

// planUse returns the report after n more, how much of that is not reserved, and the step to take if any is not.
func (r *Reservation) planUse(unit string, n int64) (total, lacking, step int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	metered := true
	for _, rule := range r.rules.rules {
		if isCalled(rule, unit) {
			own, _ := r.grant.Reported(rule)
			total = max(total, own+n)
		}
	}
	for _, rule := range r.rules.rules {
		if !isCalled(rule, unit) {
			continue
		}
		if c, _ := r.rules.match(rule, &r.req, true); c.Rule != nil {
			_, earlier := r.grant.Reported(rule)
			reserved, _ := r.req.amountOf(rule)
			lacking, metered = max(lacking, earlier+total-reserved), metered && rule.Kind.Metered
		}
	}
	if !metered { // What a cap or a concurrent limit holds in advance, others lack.
		return total, lacking, 0
	}
	if step = min(max(total/2, leastStep), MaxAmount-total); r.room > 0 {
		step = min(step, (r.room-1)/stepShare)
	}
	return total, lacking, step
}

// noteRoom takes the parts of the last growth. It needs mu.
func (r *Reservation) noteRoom(parts []store.Part) {
	r.room = 0
	for i := range parts {
		if p := &parts[i]; p.Rule != nil && p.Rule.Enforced(p.Usage.Max) != Unlimited && (r.room == 0 || p.Usage.Available() < r.room) {
			r.room = p.Usage.Available() + 1
		}
	}
}
