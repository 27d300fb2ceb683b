package flight

import (
	"context"
	"time"
)

// Await waits until done is closed or ctx ends.
func Await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
	}
	select {
	case <-done: // If both are ready, prefer the result.
		return nil
	default:
		return ctx.Err()
	}
}

// Sleep waits until d has passed or ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Briefly bounds a wait that the call can do without. It leaves the caller at
// least half of its own time.
func Briefly(ctx context.Context, longest time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		longest = min(longest, time.Until(deadline)/2)
	}
	return context.WithTimeout(ctx, longest)
}

// Poller paces the checks on work that another process is doing. Its pauses grow
// from 1 ms to 50 ms. The zero Poller is ready to use.
type Poller struct{ pause time.Duration }

// Pause returns the next pause.
func (p *Poller) Pause() time.Duration {
	p.pause = min(p.pause+p.pause/2+time.Millisecond, 50*time.Millisecond)
	return p.pause
}

// Wait sleeps for the next pause.
func (p *Poller) Wait(ctx context.Context) error { return Sleep(ctx, p.Pause()) }

// grace is the least that Finish waits, so that a caller whose deadline has
// passed, or nearly, still hears from a healthy Redis.
const grace = 50 * time.Millisecond

// Finish runs work that must be done even if ctx is cancelled. If ctx has a
// deadline and the work outlasts it, the caller gets late and the work goes on.
func Finish(ctx context.Context, late error, work func(context.Context) error) error {
	detached := context.WithoutCancel(ctx)
	deadline, ok := ctx.Deadline()
	if !ok {
		return work(detached)
	}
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
