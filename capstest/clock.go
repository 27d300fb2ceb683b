package capstest

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

// clock is what the server's TIME shows. It runs unless a test stops it, because
// a limiter tells by TIME whether a count is older than a call of SetLimits.
type clock struct {
	mu      sync.Mutex
	ahead   time.Duration // of the real time
	stopped time.Time     // zero while it runs
	moved   bool          // until then the server shows the real time by itself
}

func (c *clock) now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.read()
}

// read needs the lock.
func (c *clock) read() time.Time {
	return cmp.Or(c.stopped, time.Now()).Add(c.ahead)
}

func (c *clock) advance(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ahead, c.moved = c.ahead+d, true
}

func (c *clock) stopAt(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopped, c.ahead, c.moved = now, 0, true
}

// show sets the server's TIME, which then stands still.
func (c *clock) show(server *miniredis.Miniredis) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.moved {
		server.SetTime(c.read())
	}
}

// beforeCommands is a [redis.Hook] that runs before each round trip.
type beforeCommands func()

func (beforeCommands) DialHook(next redis.DialHook) redis.DialHook { return next }

func (before beforeCommands) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		before()
		return next(ctx, cmd)
	}
}

func (before beforeCommands) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		before()
		return next(ctx, cmds)
	}
}
