package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Reader reads counters, and has them recounted.
type Reader struct {
	cfg       *Config
	recounter *recounter
	fallback  *fallback
	outbox    *outbox
}

// Read returns the counters in the order of the targets, after any recounts that
// the query needs. While the store is down the callbacks answer. It leaves out the
// counters that cannot be read and may be skipped.
func (r *Reader) Read(ctx context.Context, op Op, targets []Target, q Query) ([]Reading, error) {
	var all []Reading
	own, global := splitGlobal(targets, (*Target).global)
	for _, part := range [][]Target{own, global} {
		start := r.cfg.Now()
		readings, err := r.read(ctx, part, q)
		if isOutage(err) {
			readings, err = r.fallback.read(ctx, op, start, part, q.mustCount, err)
		} else if FirstEnforced(part) == nil {
			err = nil
		}
		if err != nil {
			return nil, err
		}
		all = append(all, readings...)
	}
	position := func(r Reading) int {
		return slices.IndexFunc(targets, func(t Target) bool { return t.Rule == r.Target.Rule })
	}
	slices.SortFunc(all, func(a, b Reading) int { return position(a) - position(b) })
	return all, nil
}

// read is Read for counters that share a hash tag, from the store alone.
func (r *Reader) read(ctx context.Context, targets []Target, q Query) (readings []Reading, err error) {
	look := r.look
	if q.patient {
		look = r.outwaitLingering
	}
	attempts, err := look(ctx, targets, q)
	for i := range attempts {
		if a := &attempts[i]; !a.waived {
			readings = append(readings, a.reading())
		}
	}
	return readings, err
}

// look reads and recounts until the query is satisfied.
func (r *Reader) look(ctx context.Context, targets []Target, q Query) ([]attempt, error) {
	if len(targets) == 0 {
		return nil, nil
	}
	if err := r.outbox.flush(ctx, targets); err != nil {
		return nil, err
	}
	attempts, claims := newAttempts(targets), make([]store.Claim, len(targets))
	for i := range targets {
		claims[i] = targets[i].claim()
	}
	for range maxRounds {
		if err := r.cfg.Store.Read(ctx, claims); err != nil {
			return nil, err
		}
		if r.outbox.budgets.seeAll(targets, claims) {
			if err := r.outbox.flush(ctx, targets); err != nil {
				return nil, err
			}
			continue
		}
		for i := range attempts {
			attempts[i].see(claims[i].State)
		}
		again, err := r.recounter.recountAsNeeded(ctx, attempts, q)
		if err != nil {
			return nil, err
		}
		if !again {
			return attempts, nil
		}
	}
	return nil, tooManyRounds(targets, attempts)
}

// peek returns the refusal that counters would give, without taking anything. It
// returns nil if they have room, or if it cannot tell.
func (r *Reader) peek(ctx context.Context, targets []Target, q Query) *Refusal {
	attempts, _ := r.look(ctx, targets, q)
	return firmRefusal(attempts)
}

// Live returns a counter's likely usage, without a recount, if the store has a
// limit and a usage to show for it. key is where it was found. A former key counts
// only until the present one is in use.
func (r *Reader) Live(ctx context.Context, t *Target, key string) (reading Reading, live bool, err error) {
	claims := []store.Claim{{Counter: store.Counter{Rule: t.Rule.listing, Key: key}}}
	if key != t.Key {
		claims = append(claims, store.Claim{Counter: store.Counter{Rule: t.Rule.listing, Key: t.Key}})
	}
	if err := r.cfg.Store.Read(ctx, claims); err != nil || key != t.Key && claims[1].State.LastRecount != 0 {
		return Reading{}, false, err
	}
	s, kind := claims[0].State, t.Rule.Kind
	switch live = s.LastRecount != 0 || t.Rule.Static; {
	case kind.Counted:
		live = s.LastRecount != 0 && s.Max != store.Unlimited
	case kind.Metered:
		live = live && s.ResetsIn > 0
	default:
		live = live && s.Bound > 0
	}
	return Reading{Target: t, Usage: s.Likely(kind), Period: s.Period}, live, nil
}

// Reset forgets a counter's last recount, and what a window or budget has used.
func (r *Reader) Reset(ctx context.Context, t *Target) error {
	if err := r.outbox.flush(ctx, []Target{*t}); err != nil { // What was used before must not come after.
		return err
	}
	if former, ok := t.former(); ok {
		if err := r.cfg.Store.Invalidate(ctx, former.Key, store.AllUsage); err != nil {
			return err
		}
	}
	r.outbox.budgets.forget(t)
	return r.cfg.Store.Invalidate(ctx, t.Key, store.AllUsage)
}

// Refresh returns once each counter has had a recount that began after the call.
// Their rules must be Refreshable. It lets a running recount finish: if each Refresh
// ended one, none might ever finish. The work goes on if the caller leaves.
func (r *Reader) Refresh(ctx context.Context, targets []Target) error {
	var err error
	done := make(chan struct{})
	go func(ctx context.Context) {
		defer close(done)
		own, global := splitGlobal(targets, (*Target).global)
		err = cmp.Or(r.refresh(ctx, own), r.refresh(ctx, global))
	}(detach(ctx))
	if err := flight.Await(ctx, done); err != nil {
		return err
	}
	return err
}

// Expire has the counters recounted before their next use. If the store cannot
// be told now, it is told later, unless the outbox is full. The error then says so.
func (r *Reader) Expire(ctx context.Context, targets []Target) (dropped error) {
	for i := range targets {
		if t := &targets[i]; r.outbox.hasRoomFor(t) {
			r.outbox.markStale(t)
		} else if err := r.cfg.Store.Invalidate(ctx, t.Key, store.LastRecount); err != nil {
			dropped = fmt.Errorf("%w, and %w", err, errOutboxFull)
		}
	}
	return cmp.Or(dropped, r.outbox.flush(ctx, targets))
}

// refresh marks the counters stale if it fails, so that nobody decides by the old numbers.
func (r *Reader) refresh(ctx context.Context, targets []Target) (err error) {
	var recounted []Target
	for i := range targets {
		switch t := &targets[i]; {
		case !t.Rule.Static:
			recounted = append(recounted, *t)
		default: // It is an unlimited cap here, but may not be in other processes.
			err = cmp.Or(err, r.Expire(ctx, targets[i:i+1]))
		}
	}
	_, failure := r.look(ctx, recounted, forRefresh)
	for i := 0; i < len(recounted) && failure == nil; i++ {
		failure = r.cfg.Store.Invalidate(ctx, recounted[i].Key, store.OtherRecount)
	}
	if failure != nil && errors.Is(r.Expire(ctx, recounted), errOutboxFull) {
		failure = fmt.Errorf("%w, and %w", failure, errOutboxFull)
	}
	return cmp.Or(failure, err)
}
