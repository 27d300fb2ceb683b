package rediscaps

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
)

var errCommitLate = fmt.Errorf("%w: %w: %w", ErrOverrun, ErrUnavailable, context.DeadlineExceeded)

// end commits what created says was created, and cancels the rest.
func (l *limiter) end(ctx context.Context, op Op, holds []hold, created Request) error {
	if !slices.ContainsFunc(holds, func(h hold) bool { return h.inRedis || h.local != nil }) {
		return nil
	}
	if _, ok := ctx.Deadline(); !ok {
		// This spares the hot path a closure.
		return l.endAll(context.WithoutCancel(ctx), op, holds, created, func() {})
	}
	var confirmed atomic.Bool
	confirmed.Store(!needsConfirming(holds, created))
	err := flight.Finish(ctx, errCommitLate, func(ctx context.Context) error {
		return l.endAll(ctx, op, holds, created, func() { confirmed.Store(true) })
	})
	if confirmed.Load() {
		return nil
	}
	return err
}

// needsConfirming reports whether something was created under an enforced cap.
func needsConfirming(holds []hold, created Request) bool {
	return slices.ContainsFunc(holds, func(h hold) bool {
		return h.rule.counted && !h.rule.Shadow && (h.inRedis || h.local != nil) && created.AmountFor(h.rule.Name) > 0
	})
}

// endAll calls confirm as soon as no enforced cap can have been overrun.
func (l *limiter) endAll(ctx context.Context, op Op, holds []hold, created Request, confirm func()) error {
	start := l.observer.start()
	own, global := bySlot(holds, (*hold).global)
	unvouched, stale, outage := l.endSlot(ctx, own, created)
	if len(global) > 0 {
		if len(unvouched) == 0 && !needsConfirming(global, created) {
			confirm()
		}
		moreUnvouched, moreStale, err := l.endSlot(ctx, global, created)
		unvouched, stale, outage = append(unvouched, moreUnvouched...), append(stale, moreStale...), cmp.Or(outage, err)
	}
	l.markStale(stale)

	var overrun error
	for _, t := range unvouched {
		overrun = cmp.Or(overrun, l.vouch(ctx, start, t))
	}
	if overrun == nil {
		confirm()
	}
	if outage == nil {
		_ = l.backlog.flush(ctx, stale) // What fails stays owed.
	}
	if overrun == nil {
		l.reportEnd(ctx, start, op, &holds[0], outage)
	}
	return overrun
}

func (l *limiter) reportEnd(ctx context.Context, start time.Time, op Op, first *hold, outage error) {
	if l.observer.notify != nil {
		e := first.event(op)
		if e.Err = outage; outage != nil {
			e.Outcome = OutcomeFallback
		}
		l.observer.emit(ctx, start, e)
	}
}

// endSlot ends holds that share a hash tag. Of the counters where Redis cannot
// vouch for the reservation, it returns the enforced ones on which something was
// created as unvouched, and the others as stale. err is Redis's.
func (l *limiter) endSlot(ctx context.Context, holds []hold, created Request) (unvouched, stale []target, err error) {
	doubt := func(h *hold) {
		switch {
		case !h.rule.counted:
		case created.AmountFor(h.rule.Name) == 0 || h.rule.Shadow:
			stale = append(stale, *h.target)
		case !slices.ContainsFunc(unvouched, func(t target) bool { return t.redisKey == h.redisKey }):
			unvouched = append(unvouched, *h.target)
		}
	}

	endings := make([]ending, 0, len(holds))
	for i := range holds {
		if h := &holds[i]; h.local != nil {
			h.local.end()
			doubt(h)
		} else if h.inRedis {
			endings = append(endings, h.ending(created, holds[:i]))
		}
	}
	lost, err := settle(ctx, l.link, endings)
	next := 0
	for i := range holds {
		if !holds[i].inRedis {
			continue
		}
		e := endings[next]
		if err != nil {
			l.backlog.owe(e.redisKey, debt{endings: []ending{e}})
		}
		// A cancelled create may have landed, after a recount that dropped its
		// reservation. If the cancel is still owed, the backlog finds that out.
		if slices.Contains(lost, next) || err != nil && e.amount > 0 {
			doubt(&holds[i])
		}
		next++
	}
	return unvouched, stale, err
}

// ending gives the hold its share of what was created, after the earlier holds
// of the same reservation have had theirs.
func (h *hold) ending(created Request, earlier []hold) ending {
	e := ending{redisKey: h.redisKey, ticket: h.ticket, action: actForget}
	if h.rule.Window > 0 {
		return e
	}
	left := created.AmountFor(h.rule.Name)
	for i := range earlier {
		if earlier[i].redisKey == h.redisKey {
			left -= earlier[i].amount
		}
	}
	e.action, e.amount = actKeep, max(0, min(left, h.amount))
	switch {
	case e.amount < h.amount || h.renewed:
	case h.ticket.alone:
		e.action = actCommit
	default:
		e.action = actCommitShared
	}
	return e
}

// vouch checks, by a recount that begins now, that there was room for a create
// that Redis lost sight of. It returns nil or an ErrOverrun.
func (l *limiter) vouch(ctx context.Context, start time.Time, t target) error {
	targets := []target{t}
	readings, err := l.readSlot(ctx, targets, query{need: needWitness, strict: true})
	if err != nil {
		l.markStale(targets)
	}
	if isOutage(err) && !l.cfg.RequireRedis {
		readings, err = l.countAlone(ctx, &t)
	}

	e := t.event(OpCommit)
	switch {
	case err != nil:
		e.Err = fmt.Errorf("%w: %w: %v could not be recounted: %w", ErrOverrun, ErrUnavailable, t.key, err)
	// A reserves; the key is lost; B takes the last slot; A lands. The count is
	// within the limit, and only B's reservation shows that it will not stay so.
	case readings[0].Used+readings[0].Reserved > readings[0].Max:
		c := readings[0].Counter
		e.Counter = c
		e.Err = fmt.Errorf("%w: %v: %d used and %d reserved of %d", ErrOverrun, t.key, c.Used, c.Reserved, c.Max)
	default:
		return nil
	}
	e.Outcome = OutcomeOverrun
	l.observer.emit(ctx, start, e)
	return e.Err
}

// countAlone reads a counter from the callbacks, with nothing added for creates
// in flight: each of this process's is checked when it commits.
func (l *limiter) countAlone(ctx context.Context, t *target) ([]reading, error) {
	share := l.fallback.join(ctx, t, false)
	defer l.fallback.leave([]tally{share})
	if err := l.awaitCensus(ctx, share); err != nil {
		return nil, err
	}
	return []reading{{target: t, Counter: Counter{Key: t.key, Max: share.census.max, Used: max(0, share.census.count)}}}, nil
}
