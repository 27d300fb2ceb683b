package quota

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// inDoubt reports whether a budget may be over its limit.
func inDoubt(s *store.State) bool { return s.LastRecount == 0 || s.Outdated || s.Bound > s.Max }

// doubt handles a cap's part that the store did not keep to the end. If something was
// created, it adds a copy of the part to doubted, for a check. Otherwise it marks the count
// stale: even a create that says it failed may have landed after the last recount.
func (e *Engine) doubt(ctx context.Context, doubted []*store.Part, p *store.Part) []*store.Part {
	if !needsConfirming(*p) {
		_ = e.outbox.markStaleNow(ctx, p.Counter) // What fails stays queued.
	} else if !slices.ContainsFunc(doubted, func(other *store.Part) bool { return other.Is(p.Counter) }) {
		return append(doubted, new(*p))
	}
	return doubted
}

// check finds out, by a recount that begins now, whether there was room for
// work that the store did not see. It returns nil or an ErrOverrun.
func (e *Engine) check(ctx context.Context, start time.Duration, p *store.Part) error {
	var usage store.Usage
	now := []store.Part{{Counter: p.Counter, Amount: p.Amount}}
	if _, err := e.look(ctx, now, forCheck); err == nil {
		usage = now[0].State.Upper()
	} else if usage, err = e.checkWithoutStore(ctx, p.Counter, err); err != nil {
		return e.overrun(ctx, start, p, store.Usage{}, fmt.Errorf("%w: %v could not be recounted: %w", ErrUnavailable, p.Counter, err))
	}
	// A reserves; the key is lost; B takes the last slot; A lands. The count is
	// within the limit, and only B's reservation shows that it will not stay so.
	if usage.Used+usage.Reserved > usage.Max {
		return e.overrun(ctx, start, p, usage, fmt.Errorf("%v: %d used and %d reserved of %d", p.Counter, usage.Used, usage.Reserved, usage.Max))
	}
	return nil
}

// checkWithoutStore follows a check's recount that has failed.
func (e *Engine) checkWithoutStore(ctx context.Context, c store.Counter, failure error) (store.Usage, error) {
	switch {
	case c.Rule.Kind.Periodic: // It has been charged, so the store has missed nothing.
	case !isOutage(failure):
		_ = e.outbox.markStaleNow(ctx, c)
	default:
		if e.outbox.markStale(c); !e.RequireStore {
			return e.countAlone(ctx, c)
		}
	}
	return store.Usage{}, failure
}

func (e *Engine) overrun(ctx context.Context, start time.Duration, p *store.Part, usage store.Usage, cause error) error {
	err := fmt.Errorf("%w: %w", ErrOverrun, cause)
	e.Emit(ctx, Event{Op: OpCommit, Outcome: outcomeOverrun, Start: start, Counter: p.Counter, Amount: p.Amount, Usage: usage, Err: err})
	return err
}
