// Package link carries commands to Redis on behalf of many goroutines, and is
// the only judge of whether Redis is down. It knows nothing of what the commands
// mean.
//
// Batching. Each server has a lane, which is a queue of batches and a few
// goroutines that send them. Concurrent calls travel together, in one pipeline
// and where possible in one command.
//
// Waiting. go-redis does not bound a wait, so the link does. A caller's context
// always holds. A batch that is not answered quickly goes to the lane's
// watchdog, which probes the server and gives the batch up:
//
//   - after one timeout, if the client gets no reply at all;
//   - after 4, if the server answers others (20 for a plain command, whose reply
//     can be large);
//   - after 20 in any case. Until then, time for which the process was too busy
//     to read a reply does not count.
//
// Outages. Callers give up exactness on [ErrDown], so it needs evidence about
// Redis and not about this process or its client. The evidence is one of:
//
//   - a reply by which the server says that it cannot work, such as LOADING;
//   - a new connection that is refused, or breaks as the last one did;
//   - a timeout of silence, on the client's connections and on a new one.
//
// Every other error names its cause and is no outage. During an outage a breaker
// fails calls at once, until a probe is answered.
//
// A command may run twice, or after its caller has left, so each must be safe
// to repeat.
package link

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// Link is safe for concurrent use, and has no goroutine while it is idle and
// Redis is well.
type Link struct {
	client  redis.UniversalClient
	timeout time.Duration
	router  *router

	plainClient bool           // it is a *redis.Client itself
	options     *redis.Options // nil if the client is sharded, or hides them

	// reached says that some server has answered, once.
	reached atomic.Bool

	// oneSlot says that a command may mix keys with different hash tags.
	oneSlot atomic.Bool
}

// New returns a link that borrows client. It does no I/O.
func New(client redis.UniversalClient, timeout time.Duration) *Link {
	l := &Link{client: client, timeout: timeout, options: optionsOf(client)}
	_, l.plainClient = client.(*redis.Client)
	l.oneSlot.Store(l.plainClient)
	l.router = newRouter(l)
	return l
}

// call is one caller's place in a queue.
type call struct {
	ctx     context.Context //nolint:containedctx // a call sent alone lends its values to the command
	command command
	key     string
	op      any

	// claimed is won either by the sender, which has set err, or by the caller,
	// who then leaves.
	claimed atomic.Bool
	err     error
}

var calls = sync.Pool{New: func() any { return new(call) }}

// Do runs op as part of a cmd on the server that holds key. All of op's keys
// must have key's hash tag.
//
// After an error op may still be in use, so the caller must not touch it again.
// The error is ctx's, or matches [ErrDown] or [ErrBusy], or names another cause,
// such as a wrong password.
func Do[T any](ctx context.Context, l *Link, cmd *Command[T], key string, op *T) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	lane, err := l.router.lane(ctx, key)
	if err != nil {
		return err
	}
	c := calls.Get().(*call) //nolint:forcetypeassert // the pool makes nothing else
	c.ctx, c.command, c.key, c.op = ctx, cmd, key, op
	b, err := lane.enqueue(c, cmd.Essential)
	if err != nil {
		c.recycle()
		return err
	}

	// A result that is already there counts, whatever ended the wait.
	if err := b.await(ctx); err != nil && c.claimed.CompareAndSwap(false, true) {
		return err
	}
	err = c.err
	c.recycle()
	return err
}

func (c *call) recycle() {
	c.ctx, c.command, c.key, c.op, c.err = nil, nil, "", nil, nil
	c.claimed.Store(false)
	calls.Put(c)
}

// finish leaves a sent call its result. Once claimed, c may be reused.
func (c *call) finish(err error, mayHaveRun bool) {
	c.err = err
	if err != nil && mayHaveRun {
		c.command.orphan(c.op)
		c.claimed.Store(true)
	} else if !c.claimed.CompareAndSwap(false, true) {
		c.command.orphan(c.op)
	}
}
