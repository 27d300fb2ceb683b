// Package worker is a small service that uses rediscaps. It must also compile
// against the released commit, with the build tag "released".
//
// The workers' source of truth is a few plain keys in the Redis that they share.
package worker

import (
	"context"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

// The source of truth.
const (
	RowsKey = "truth:rows" // how many entities exist
	PlanKey = "truth:plan" // what MaxFunc returns
)

// A test pauses the next Counter or loader, after it has read the source of
// truth, by setting PauseKey. The callback then pushes to the list PausedKey,
// and waits for a push to ResumeKey.
const (
	PauseKey  = "gate:pause"
	PausedKey = "gate:paused"
	ResumeKey = "gate:resume"
)

// Patience is the longest wait for anything, so that a busy machine is no outage.
const Patience = 30 * time.Second

const tenant = "acme"

// None is the argument or reply of a method that needs none.
type None = bool

// Worker is the service. Its exported methods have the form that net/rpc needs.
type Worker struct {
	client  *redis.Client
	limiter *rediscaps.CountLimiter
	cache   *rediscaps.HashStore[string]

	mu   sync.Mutex
	held []*rediscaps.Reservation
}

// New returns a worker on the Redis at addr.
func New(addr string) *Worker {
	return &Worker{client: redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: Patience})}
}

func (w *Worker) pauseIfAsked(ctx context.Context) error {
	if asked, err := w.client.Del(ctx, PauseKey).Result(); asked == 0 {
		return err
	}
	if err := w.client.RPush(ctx, PausedKey, 1).Err(); err != nil {
		return err
	}
	return w.client.BLPop(ctx, Patience, ResumeKey).Err()
}
