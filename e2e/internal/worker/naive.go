package worker

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
)

// naiveLimiter is the control: it checks and then creates. A judge that passes it is blind.
type naiveLimiter struct {
	db    truth.DB
	limit rediscaps.Limit
}

func (l naiveLimiter) do(ctx context.Context, c *history.Create, create work) error {
	limit, maxErr := l.db.Max(ctx, l.limit.Name)
	count, countErr := l.db.Count(ctx, c.Owner().Counter(l.limit))
	if err := errors.Join(maxErr, countErr); err != nil {
		return err
	}
	if count >= limit {
		return rediscaps.ErrLimitExceeded
	}
	return create(ctx, nil)
}

func (naiveLimiter) release(context.Context, history.Owner, int64) {}

func (naiveLimiter) drain(context.Context) error { return nil }

// naiveCache is the cache's control: a slow load can store its value after a delete.
type naiveCache struct{ client redis.UniversalClient }

func (c naiveCache) getOrLoad(ctx context.Context, call *history.Call, load func(context.Context) (history.Doc, error)) (doc history.Doc, err error) {
	data, err := c.client.Get(ctx, call.Tenant.Name()).Bytes()
	if err == nil {
		err = json.Unmarshal(data, &doc)
		return doc, err
	}
	if doc, err = load(ctx); err != nil {
		return doc, err
	}
	if data, err = json.Marshal(doc); err != nil {
		return doc, err
	}
	return doc, c.client.Set(ctx, call.Tenant.Name(), data, time.Minute).Err()
}

func (c naiveCache) invalidate(ctx context.Context, tenant history.Tenant) error {
	return c.client.Del(ctx, tenant.Name()).Err()
}
