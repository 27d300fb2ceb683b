package rediscaps

import (
	"context"
	"time"
)

// await waits until done is closed or ctx ends.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
	}
	select {
	case <-done: // Of the two, a result is the better news.
		return nil
	default:
		return ctx.Err()
	}
}

// briefly bounds a wait that the call can do without, and leaves the caller at
// least half of its own time.
func briefly(ctx context.Context, patience time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	return context.WithTimeout(ctx, patience)
}

// poller paces the looks at work that another process is doing.
type poller struct{ pause time.Duration }

func (p *poller) wait(ctx context.Context) error {
	p.pause = min(p.pause+p.pause/2+time.Millisecond, 50*time.Millisecond)
	timer := time.NewTimer(p.pause)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// finishing runs work that must be done even if ctx is cancelled, and that waits
// up to timeout for Redis. If ctx's deadline comes sooner, the caller gets late
// then, and the work goes on.
func finishing(ctx context.Context, timeout time.Duration, late error, work func(context.Context) error) error {
	detached := context.WithoutCancel(ctx)
	if !endsWithin(ctx, timeout) {
		return work(detached)
	}

	// A deadline that is all but over still leaves a healthy Redis time to answer.
	const grace = 50 * time.Millisecond
	deadline, _ := ctx.Deadline()
	timer := time.NewTimer(max(time.Until(deadline), grace))
	defer timer.Stop()
	done := make(chan error, 1)
	go func() { done <- work(detached) }()
	select {
	case err := <-done:
		return err
	case <-timer.C:
		return late
	}
}

// endsWithin reports whether ctx is live and has a deadline sooner than timeout.
func endsWithin(ctx context.Context, timeout time.Duration) bool {
	deadline, ok := ctx.Deadline()
	return ok && ctx.Err() == nil && time.Until(deadline) < timeout
}
