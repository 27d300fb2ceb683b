package flight

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
)

// Guard runs a user's function. It returns when ctx ends even if f does not,
// and turns a panic into an error.
func Guard[T any](ctx context.Context, f func(context.Context) (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errors.New("the callback ended its goroutine")}
		defer func() {
			if cause := recover(); cause != nil {
				r.err = fmt.Errorf("the callback panicked: %v\n%s", cause, debug.Stack())
			}
			done <- r
		}()
		r.value, r.err = f(ctx)
	}()

	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		var zero T
		return zero, fmt.Errorf("the callback outlasted CallbackTimeout: %w", ctx.Err())
	}
}
