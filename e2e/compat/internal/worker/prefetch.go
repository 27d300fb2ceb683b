//go:build !released

package worker

import "context"

// Drain gives back the limiter's blocks.
func (w *Worker) Drain(None, *None) error { return w.limiter.Drain(context.Background()) }
