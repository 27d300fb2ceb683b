// Package link carries commands to Redis on behalf of many goroutines.
//
// It adds three things to a go-redis client. Concurrent calls travel together,
// in one pipeline and where possible in one command. No call waits longer than
// the link's timeout or its own context, which go-redis does not promise. And a
// server that has stopped answering fails later calls at once, until it is back.
//
// A command may run twice, or after its caller has left, so each must be safe
// to repeat. The package knows nothing of what the commands mean.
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

	// oneSlot says that a command may mix keys with different hash tags.
	oneSlot atomic.Bool
}

// New returns a link that borrows client. It does no I/O.
func New(client redis.UniversalClient, timeout time.Duration) *Link {
	l := &Link{client: client, timeout: timeout}
	l.router = newRouter(l)
	_, plain := client.(*redis.Client)
	l.oneSlot.Store(plain)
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
// The error is ctx's, or matches [ErrDown] or [ErrBusy], or is a refusal that
// waiting will not cure, such as a wrong password.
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

// finish leaves a sent call its result. Once claimed, c may be another's.
func (c *call) finish(err error) {
	c.err = err
	if unanswered(err) {
		c.command.orphan(c.op)
		c.claimed.Store(true)
	} else if !c.claimed.CompareAndSwap(false, true) {
		c.command.orphan(c.op)
	}
}

// bounded waits for f no longer than the timeout or ctx allow. f may outlive it.
func bounded[T any](ctx context.Context, l *Link, f func(context.Context) (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	limited, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	done := make(chan result, 1)
	go func() {
		value, err := f(limited)
		done <- result{value, err}
	}()

	var zero T
	select {
	case r := <-done:
		if r.err == nil || ctx.Err() == nil {
			return r.value, l.classify(r.err)
		}
	case <-limited.Done():
	}
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	return zero, l.timedOut()
}
