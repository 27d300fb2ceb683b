// Package link carries commands to Redis on behalf of many goroutines, and is
// the only judge of whether Redis is down. It knows nothing of what the commands
// mean.
//
// # Batching
//
// Each server has a lane: a queue of batches, and up to eight goroutines, the
// senders, that send them. Concurrent calls of one [Command] join the same batch,
// which is one round trip. Calls that can share a Redis command are merged into
// a part, so a batch is one command or a pipeline of parts. On a Cluster the
// router picks the lane by key, so a slow shard delays no other. Keys with different
// hash tags share a command only once the server has proved to be a single one.
//
// # Waiting
//
// go-redis does not bound a wait, so the link does. A caller's context always
// holds. A batch that is not answered in a quarter of the timeout goes to the
// lane's watchdog, which probes the server and gives the batch up:
//
//   - after one timeout, if the client gets no reply at all. A distant server also
//     gets the time that a new connection to it takes;
//   - after 4, if the server answers others. The reply to a plain command can be
//     large, so its callers each send theirs again alone, and go on waiting;
//   - after 20 in any case. Until then, time for which the process was too busy
//     to read a reply does not count.
//
// # Outages
//
// Callers give up exactness on [ErrDown], so it needs evidence about Redis and
// not about this process or its client. The evidence is one of:
//
//   - a reply by which the server says that it cannot work, such as LOADING;
//   - a new connection that is refused, or breaks as the last one did;
//   - a timeout of silence, on the client's connections and on a new one. The
//     new one is needed because the application may hold the client's whole pool.
//
// Every other error names its cause and is no outage. During an outage the lane's
// breaker fails calls at once, until a probe is answered. If a replica has taken
// over and the cluster client has not noticed, the lane takes a detour: it sends
// straight to that replica.
//
// A command may run twice, or after its caller has left, so each must be safe
// to repeat.
package link

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// Link is safe for concurrent use, and has no goroutine while it is idle and
// Redis is well.
type Link struct {
	outageChanged atomic.Pointer[time.Time] // see recovery

	client  redis.UniversalClient
	timeout time.Duration
	router  *router
	yield   func() (keepsUp bool) // a test replaces it to play a busy process

	plainClient bool           // it is a *redis.Client itself
	options     *redis.Options // nil if the client is sharded, or hides them

	// reached says that some server has answered at least once.
	reached atomic.Bool

	single singleServer
	ring   *downRing // nil unless the client is a Ring

	onEviction    func(error) // or nil
	evictionFound atomic.Bool
}

// New returns a link that borrows client. It does no I/O.
func New(client redis.UniversalClient, timeout time.Duration) *Link {
	l := &Link{client: client, timeout: timeout, yield: yield, options: optionsOf(client)}
	_, l.plainClient = client.(*redis.Client)
	if ring := layerOf[*redis.Ring](client); ring != nil {
		l.ring = newDownRing(l, ring.Options())
	}
	l.router = newRouter(l)
	return l
}

// LongestWait is the longest that a call of [Do] takes.
func LongestWait(timeout time.Duration) time.Duration { return longestWait * timeout }

// call is one caller's place in a queue.
type call struct {
	ctx     context.Context //nolint:containedctx // a call sent alone lends its values to the command
	command command
	key     string
	op      any
	lane    *lane

	// claimed is set by whichever comes first: the sender, once it has set err, or
	// the caller, who gives up and leaves without a result.
	claimed atomic.Bool
	err     error
}

var calls = sync.Pool{New: func() any { return new(call) }}

// Do runs op as part of a cmd on the server that holds key. All of op's keys
// must have key's hash tag. Merged commands stay under 3,999 arguments, but one op
// is never split, so the caller must keep each under that.
//
// After an error op may still be in use, so the caller must not touch it again.
// The error is ctx's, or matches [ErrDown] or [ErrBusy], or names another cause,
// such as a wrong password.
func Do[T any](ctx context.Context, l *Link, cmd *Command[T], key string, op *T) error {
	err := l.do(ctx, cmd, cmd.Essential, key, op)
	if l.ring != nil && knownToHaveFailed(err) {
		return cmp.Or(l.ring.mistake(ctx), err)
	}
	return err
}

func (l *Link) do(ctx context.Context, cmd command, essential bool, key string, op any) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	lane, err := l.router.lane(ctx, key)
	if err != nil {
		return err
	}
	wasDown := lane.recovery.down.Load()
	defer func() { lane.recovery.note(wasDown, err) }()
	c := newCall(ctx, cmd, key, op)
	b, err := lane.enqueue(c, essential)
	if err != nil {
		c.recycle()
		return err
	}
	if err := c.await(b); !errors.Is(err, errSendAlone) {
		return err
	}

	c = newCall(ctx, cmd, key, op)
	if b, err = lane.enqueueAlone(c, b.opened); err != nil {
		return err
	}
	return c.await(b)
}

func newCall(ctx context.Context, cmd command, key string, op any) *call {
	c := calls.Get().(*call) //nolint:forcetypeassert // the pool makes nothing else
	c.ctx, c.command, c.key, c.op = ctx, cmd, key, op
	return c
}

// await returns c's result, after which c must not be used. A result that is
// already there counts, whatever ended the wait.
func (c *call) await(b *batch) error {
	if err := b.await(c.ctx); err != nil && c.claimed.CompareAndSwap(false, true) {
		return err
	}
	err := c.err
	c.recycle()
	return err
}

func (c *call) recycle() {
	c.ctx, c.command, c.key, c.op, c.lane, c.err = nil, nil, "", nil, nil, nil
	c.claimed.Store(false)
	calls.Put(c)
}

// finish gives a sent call its result. Once claimed, c may be reused.
func (c *call) finish(err error, mayHaveRun bool) {
	c.err = err
	if err != nil && mayHaveRun {
		c.command.orphan(c.op)
		c.claimed.Store(true)
	} else if !c.claimed.CompareAndSwap(false, true) {
		c.command.orphan(c.op)
	}
}
