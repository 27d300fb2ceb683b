package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Change is something that happened to counters apart from any grant.
type Change func(e *Engine, ctx context.Context, parts []store.Part) error

var (
	// Refresh returns once each counter has had a recount that began after the call. Their
	// rules must be Refreshable. The work goes on if the caller leaves.
	Refresh Change = (*Engine).refresh

	// Expire has the counters recounted before their next use. If the store cannot
	// be told now, it is told later, unless the outbox is full. The error then says so.
	Expire Change = (*Engine).expire

	// Reset forgets the counters' last recounts, and what windows and budgets have used.
	Reset Change = (*Engine).reset
)

// Change makes a change, which holds in this process as soon as it returns.
func (e *Engine) Change(ctx context.Context, change Change, parts []store.Part) error {
	if e.blocks != nil {
		// Before, so that a recount sees what was drawn, and after, since blocks may have come meanwhile.
		e.blocks.Forget(parts)(ctx)
		defer func() { e.blocks.Forget(parts) }()
	}
	err := change(e, ctx, parts)
	for i := range parts {
		e.queues.wake(parts[i].Counter)
	}
	return err
}

func (e *Engine) reset(ctx context.Context, parts []store.Part) error {
	if err := e.outbox.flush(ctx, parts); err != nil { // What was used before must not come after.
		return err
	}
	for _, p := range parts {
		if former := p.Rule.AsFormer; former != nil {
			if err := e.apply(ctx, p.Under(former), store.Reset); err != nil {
				return err
			}
		}
		e.budgets.replace(p.Counter, new(store.State))
		if err := e.apply(ctx, p.Counter, store.Reset); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) expire(ctx context.Context, parts []store.Part) (dropped error) {
	for _, p := range parts {
		if e.outbox.hasRoomFor(p.Counter) {
			e.outbox.markStale(p.Counter)
		} else if err := e.apply(ctx, p.Counter, store.Expire); err != nil {
			dropped = fmt.Errorf("%w, and %w", err, errOutboxFull)
		}
	}
	return cmp.Or(dropped, e.outbox.flush(ctx, parts))
}

// refresh lets a running recount finish: if each Refresh ended one, none might ever finish.
func (e *Engine) refresh(ctx context.Context, parts []store.Part) error {
	var err error
	done := make(chan struct{})
	own, global := split(slices.Clone(parts))
	go func(ctx context.Context) {
		defer close(done)
		err = cmp.Or(e.refreshSome(ctx, own), e.refreshSome(ctx, global))
	}(detach(ctx))
	if err := flight.Await(ctx, done); err != nil {
		return err
	}
	return err
}

// refreshSome marks the counters stale if it fails, so that nobody decides by the old numbers.
func (e *Engine) refreshSome(ctx context.Context, parts []store.Part) (err error) {
	var recounted []store.Part
	for i, p := range parts {
		if p.Rule.Static { // It is an unlimited cap here, but may not be in other processes.
			err = cmp.Or(err, e.expire(ctx, parts[i:i+1]))
		} else {
			recounted = append(recounted, p)
		}
	}
	_, failure := e.look(ctx, recounted, forRefresh)
	if failure == nil {
		failure = e.send(ctx, store.Step{Parts: withAction(recounted, store.ExpireOthers)})
	}
	if failure != nil && errors.Is(e.expire(ctx, recounted), errOutboxFull) {
		failure = fmt.Errorf("%w, and %w", failure, errOutboxFull)
	}
	return cmp.Or(failure, err)
}

func withAction(parts []store.Part, action store.Action) []store.Part {
	for i := range parts {
		parts[i].Action = action
	}
	return parts
}

// Release notes that the parts' amounts were deleted, and tells the observer. It does its
// work even if ctx is cancelled, and returns only an error that is no outage.
func (e *Engine) Release(ctx context.Context, start time.Duration, tenant string, parts []store.Part) error {
	release := func(ctx context.Context) error {
		own, global := split(withAction(parts, store.Release))
		event := RequestEvent(OpRelease, start, tenant, parts)
		if event.Err = cmp.Or(e.send(ctx, store.Step{Parts: own}), e.send(ctx, store.Step{Parts: global})); isOutage(event.Err) {
			event.Outcome = outcomeFallback
		} else if event.Err != nil {
			event.Err = fmt.Errorf("%w: %w", ErrUnavailable, event.Err)
		}
		for _, p := range parts {
			if p.Action != store.None && event.Outcome == outcomeFallback && e.outbox.hasRoomFor(p.Counter) {
				e.outbox.markStale(p.Counter) // Otherwise RecheckAfter makes up for it.
			}
		}
		e.noteFreed(parts)
		if e.Emit(ctx, event); event.Outcome == outcomeFallback {
			return nil
		}
		return event.Err
	}
	if e.mayOutlast(ctx) {
		return e.finish(ctx, nil, release)
	}
	return release(detach(ctx))
}
