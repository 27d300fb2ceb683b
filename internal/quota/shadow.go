package quota

import (
	"context"
	"errors"
	"slices"

	"github.com/rediscaps/rediscaps/internal/flight"
	"github.com/rediscaps/rediscaps/internal/store"
)

// A shadow is counted like any other limit, but it must never refuse, fail or hold up
// a request. [store.Rule.Enforced] keeps it from refusing, and this file has the rest.

// maxShadowRecounts is how many recounts a call waits for on a shadow.
const maxShadowRecounts = 3

// binding reports whether the limit may stop a request or its work.
func binding(r *store.Rule) bool { return !r.Shadow }

// FirstEnforced returns the first part that is no shadow's, or nil.
func FirstEnforced(parts []store.Part) *store.Part {
	for i := range parts {
		if binding(parts[i].Rule) {
			return &parts[i]
		}
	}
	return nil
}

// DropShadows removes the shadows' parts, in place.
func DropShadows(parts []store.Part) []store.Part {
	return slices.DeleteFunc(parts, func(p store.Part) bool { return p.Rule.Shadow })
}

// skipShadows lets a call go on without parts that have failed, if all are shadows'.
// Otherwise it returns err.
func skipShadows(ctx context.Context, parts []store.Part, err error) error {
	if FirstEnforced(parts) != nil || store.AsRefusal(err) != nil || errors.Is(err, context.Canceled) && ctx.Err() != nil {
		return err
	}
	for i := range parts {
		parts[i].Clear()
		parts[i].Skipped = true
	}
	return nil
}

// patienceFor bounds a wait for a shadow's callbacks, so that a slow database holds up no request.
func (e *Engine) patienceFor(ctx context.Context, r *store.Rule) (context.Context, context.CancelFunc) {
	if r.Shadow {
		return flight.Briefly(ctx, e.Timeout)
	}
	return ctx, func() {}
}

// poolFor gives shadows a pool of their own, so that a slow one starves no real limit.
func (e *Engine) poolFor(r *store.Rule) *fairPool {
	if r.Shadow {
		return &e.callbacks[1]
	}
	return &e.callbacks[0]
}

// grantOutcome tells whether a shadow would have refused the part that it has granted.
func grantOutcome(p *store.Part) Outcome {
	if p.Rule.Shadow && p.Usage.Used+p.Usage.Reserved+p.Need()-p.Amount > p.Usage.Max {
		return outcomeShadowRefused
	}
	return outcomeGranted
}
