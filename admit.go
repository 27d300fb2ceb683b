package rediscaps

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/link"
)

// hold is what a grant has on one counter.
type hold struct {
	*target
	ticket ticket
	amount int64 // the target's, plus what Grow has folded in

	inRedis bool
	renewed bool       // so it may have moved in Redis, and grown
	local   *localHold // if it was granted while Redis was down

	state *Counter // just after the grant, if it is known
}

// admit charges req to all the limits that apply, or to none.
func (l *limiter) admit(ctx context.Context, req Request) ([]hold, error) {
	start := l.observer.start()
	targets, err := l.targets(ctx, OpReserve, req, charged)
	if err != nil {
		return nil, l.fail(ctx, start, OpReserve, req, nil, err)
	}
	holds, err := l.takeAll(ctx, start, targets)
	if refusal, ok := err.(*LimitError); ok { //nolint:errorlint // ours is never wrapped
		l.observer.emit(ctx, start, Event{
			Op: OpReserve, Outcome: OutcomeRefused, Counter: refusal.Counter, Amount: refusal.Requested, Err: err,
		})
		return nil, err
	}
	if err != nil {
		return nil, l.fail(ctx, start, OpReserve, req, targets, err)
	}
	if l.observer.notify != nil {
		l.reportGrant(ctx, start, req, holds)
	}
	return holds, nil
}

func (l *limiter) reportGrant(ctx context.Context, start time.Time, req Request, holds []hold) {
	if len(holds) == 0 {
		e := l.requestEvent(OpReserve, req, nil)
		e.Outcome = OutcomeGranted
		l.observer.emit(ctx, start, e)
	}
	for _, h := range holds {
		e := h.event(OpReserve)
		e.Outcome, e.Counter.Max = OutcomeGranted, Unlimited
		if h.state != nil {
			e.Counter = *h.state
		}
		if e.Shadow && e.Counter.Used+e.Counter.Reserved > e.Counter.Max {
			e.Outcome = OutcomeShadowRefused
		}
		l.observer.emit(ctx, start, e)
	}
}

// takeAll takes the tenant's own counters and then the global ones.
func (l *limiter) takeAll(ctx context.Context, start time.Time, targets []target) ([]hold, error) {
	own, global := bySlot(targets, (*target).global)
	holds, err := l.take(ctx, start, own, global)
	if len(global) == 0 {
		return holds, err
	}
	if refusal, ok := err.(*LimitError); ok && refusal.RetryAfter > 0 { //nolint:errorlint // ours is never wrapped
		// Don't ask the client to wait for what a global limit would refuse then.
		// If that can't be told, the first refusal still stands.
		globalRefusal, _ := l.peek(ctx, global, skipCold)
		return nil, harder(refusal, globalRefusal)
	}
	if err != nil {
		return nil, err
	}

	granted := time.Now()
	more, err := l.take(ctx, start, global, nil)
	// A slow global recount may have used up the first step's lease.
	if err == nil && time.Since(granted) > l.cfg.Lease/3 {
		if holds, err = l.retake(ctx, start, own, holds); err == nil {
			more, err = l.retake(ctx, start, global, more) // That may have been slow too.
		}
	}
	if holds = append(holds, more...); err != nil {
		l.abort(ctx, holds)
		return nil, err
	}
	return holds, nil
}

// retake renews holds, or if that fails gives them back and takes them anew.
func (l *limiter) retake(ctx context.Context, start time.Time, targets []target, holds []hold) ([]hold, error) {
	holds, err := l.renew(ctx, holds, nil)
	if err == nil {
		return holds, nil
	}
	l.abort(ctx, holds)
	return l.take(ctx, start, targets, nil)
}

// peek returns the refusal that targets would give, if any, and takes nothing.
func (l *limiter) peek(ctx context.Context, targets []target, cold coldPolicy) (refusal *LimitError, err error) {
	enforced := slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return t.rule.Shadow })
	readings, err := l.read(ctx, enforced, query{need: needRoom, cold: cold})
	for i := range readings {
		refusal = harder(refusal, readings[i].refusal())
	}
	return refusal, err
}

// take reserves on counters that share a hash tag. Before it counts a cold one,
// it checks that the request's later counters have room.
func (l *limiter) take(ctx context.Context, start time.Time, targets, later []target) ([]hold, error) {
	if len(targets) == 0 {
		return nil, nil
	}
	holds, err := l.takeInRedis(ctx, targets, later)
	switch {
	case err == nil:
		return holds, nil
	case isOutage(err):
		return l.takeLocally(ctx, start, targets, err)
	case isCancellation(ctx, err):
		return nil, err
	}
	if _, refused := err.(*LimitError); refused { //nolint:errorlint // ours is never wrapped
		return nil, err // Even if targets are all shadows, it may be from a later counter.
	}
	return nil, optionalError(targets, err)
}

func (l *limiter) takeInRedis(ctx context.Context, targets, later []target) ([]hold, error) {
	if err := l.backlog.flush(ctx, targets); err != nil {
		return nil, err
	}
	op := &reserveOp{claims: make([]claim, len(targets)), backlog: &l.backlog, detailed: l.observer.notify != nil}
	for i := range targets {
		t := &targets[i]
		op.claims[i] = claim{target: t, terms: t.rule, freshAfter: MaxAmount}
		op.detailed = op.detailed || t.rule.Window > 0 // For the RateLimit headers.
	}

	var inquiries []inquiry
	for range maxRounds {
		if err := link.Do(ctx, l.link, reserveCommand, targets[0].redisKey, op); err != nil {
			return nil, err
		}
		if op.granted {
			return op.holds(), nil
		}

		if inquiries == nil {
			inquiries = newInquiries(targets)
		}
		for i := range inquiries {
			inquiries[i].see(*op.claims[i].seen)
		}
		refusal := l.firmRefusal(inquiries)
		if refusal != nil && refusal.RetryAfter == 0 {
			return nil, refusal // No recount of the others could change that.
		}
		how := query{need: needRoom, cold: countColdIfRoom}
		if len(later) > 0 && !how.skipsCold(inquiries) && slices.ContainsFunc(inquiries, func(q inquiry) bool { return q.cold() }) {
			// A callback's failure would end the later step too. If Redis fails, that step has the fallback.
			if refused, err := l.peek(ctx, later, countColdIfRoom); refused != nil {
				return nil, refused
			} else if errors.Is(err, ErrUnavailable) && anyEnforced(targets) {
				return nil, err
			}
			later = nil
		}
		again, err := l.recountAsNeeded(ctx, inquiries, how)
		if err != nil {
			return nil, err
		}
		if !again && refusal != nil {
			return nil, refusal
		}
		for i := range inquiries {
			q, c := &inquiries[i], &op.claims[i]
			if c.freshAfter = q.freshAfter(); q.waived {
				c.terms = q.rule.waived
			}
		}
	}
	return nil, unsettled(inquiries)
}

// firmRefusal returns the hardest refusal among the counters that have had the
// recounts they need, or nil.
func (l *limiter) firmRefusal(inquiries []inquiry) (refusal *LimitError) {
	for i := range inquiries {
		q := &inquiries[i]
		if why := needRoom(&l.cfg, q); why == noNeed || why == needAged && q.failure != nil {
			r := q.seen.reading(q.target)
			refusal = harder(refusal, r.refusal())
		}
	}
	return refusal
}

func (op *reserveOp) holds() []hold {
	holds := make([]hold, len(op.claims))
	for i, c := range op.claims {
		holds[i] = hold{target: c.target, ticket: op.ticket, amount: c.amount, inRedis: c.holds()}
		if c.seen != nil && c.holds() {
			holds[i].state = new(c.seen.estimate(c.target))
		}
	}
	return holds
}

// abort gives back what was taken for a create that will never run.
func (l *limiter) abort(ctx context.Context, holds []hold) {
	defer l.backlog.wake()
	var targets []target
	for _, h := range holds {
		if h.local != nil {
			h.local.abort()
		} else if h.inRedis {
			l.backlog.note(h.redisKey, debt{endings: []ending{abortion(h.target, h.ticket)}})
			targets = append(targets, *h.target)
		}
	}
	_ = l.backlog.flush(ctx, targets) // What fails stays owed.
}
