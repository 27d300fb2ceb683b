package prefetch

import (
	"context"
	"time"

	"github.com/rediscaps/rediscaps/internal/quota"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Layer has the calls of a [quota.Limiter] that prefetching changes.
type Layer interface {
	Admit(ctx context.Context, req quota.Request, holds []quota.Hold) ([]quota.Hold, error)
	Renew(ctx context.Context, holds, later []quota.Hold) ([]quota.Hold, error)

	// End is for the holds of a request that was allowed to draw. It may return
	// before the store knows. EndNow is for the others.
	End(ctx context.Context, op quota.Op, holds []quota.Hold) error
	EndNow(ctx context.Context, op quota.Op, holds []quota.Hold) error

	// Freed says that this process has made room on a counter.
	Freed(t *quota.Target)

	// These hold in this process as soon as they return.
	Refresh(ctx context.Context, targets []quota.Target) error
	Expire(ctx context.Context, targets []quota.Target) error
	Reset(ctx context.Context, t *quota.Target) error

	// Drain tells the store all that this process holds back.
	Drain(ctx context.Context) error
}

// Over returns a layer whose blocks last for at most life. It prefetches nothing
// if that is 0, or if the limiter's store has no blocks.
func Over(limiter *quota.Limiter, life time.Duration) Layer {
	if from, ok := limiter.Store.(store.BlockStore); ok && life > 0 {
		return newLimiter(limiter, from, life)
	}
	return off{limiter}
}

type off struct{ *quota.Limiter }

func (o off) EndNow(ctx context.Context, op quota.Op, holds []quota.Hold) error {
	return o.End(ctx, op, holds)
}

func (o off) Freed(*quota.Target) {}

func (o off) Drain(ctx context.Context) error { return o.Flush(ctx) }
