package recipes

import (
	"context"
	"errors"

	"github.com/rediscaps/rediscaps"
)

func createOrUndo(ctx context.Context, limiter *rediscaps.CountLimiter, req rediscaps.Request, create, undo func(context.Context) error) error {
	slot, err := limiter.Reserve(ctx, req)
	if err != nil {
		return err
	}
	defer func() { _ = slot.Cancel(ctx) }()
	if err := create(ctx); err != nil {
		return err
	}
	if err := slot.Commit(ctx); err != nil { // It is an ErrOverrun.
		ctx := context.WithoutCancel(ctx) // The undo must outlive the caller.
		return errors.Join(err, undo(ctx), limiter.Release(ctx, req))
	}
	return nil
}
