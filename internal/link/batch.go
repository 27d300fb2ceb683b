package link

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// maxWeight bounds the keys of a merged command, and so how long one script
// call keeps Redis from its other clients.
const maxWeight = 128

// batch is calls that go to a server together. They share one timer, which
// starts with the first of them.
type batch struct {
	calls     []*call // of one command
	closed    bool    // to further calls
	essential bool
	sent      atomic.Pointer[time.Time]
	watchdog  *time.Timer
	waiting   sync.WaitGroup // its callers, until they have woken

	done    chan struct{} // closed when its callers should stop waiting
	failure error         // nil if each has its result
}

func (ln *lane) newBatch() *batch {
	b := &batch{calls: make([]*call, 0, ln.lastSize), done: make(chan struct{})}
	opened := time.Now()
	b.watchdog = time.AfterFunc(ln.link.timeout, func() {
		// A server that has answered others meanwhile is not to blame for the
		// time that the batch spent in the queue.
		sent, replied := b.sent.Load(), ln.lastReply.Load()
		if (sent == nil || sent.Sub(opened) > ln.link.timeout/4) && replied != nil && replied.After(opened) {
			ln.mu.Lock()
			b.closed = true
			ln.mu.Unlock()
			b.end(ErrBusy)
			return
		}
		cause := ln.link.timedOut()
		ln.breaker.trip(cause) // First, so that these callers' next calls don't wait.
		b.end(cause)
	})
	return b
}

// end is for the watchdog, or for whoever has stopped it.
func (b *batch) end(failure error) {
	b.failure = failure
	close(b.done)
}

// await returns nil once every call has its result, or else why it gave up.
func (b *batch) await(ctx context.Context) error {
	defer b.waiting.Done()
	cancelled := ctx.Done()
	if cancelled == nil {
		<-b.done // As for every commit, and much cheaper than a select.
		return b.failure
	}
	select {
	case <-b.done:
		return b.failure
	case <-cancelled:
		return ctx.Err()
	}
}

// part is the calls that share one Redis command.
type part struct {
	calls []*call
	request
	cmd *redis.Cmd
}

// merge puts calls that can share a command into the same part.
func (l *Link) merge(calls []*call) []*part {
	oneSlot := l.oneSlot.Load()
	if !oneSlot {
		slices.SortFunc(calls, func(a, b *call) int { return strings.Compare(hashTag(a.key), hashTag(b.key)) })
	}
	var parts []*part
	start, total := 0, 0
	for i, c := range calls {
		weight, merges := c.command.weight(c.op)
		if i == 0 || !merges || total+weight > maxWeight || !oneSlot && hashTag(c.key) != hashTag(calls[start].key) {
			parts = append(parts, new(part))
			start, total = i, 0
		}
		parts[len(parts)-1].calls = calls[start : i+1]
		total += weight
	}
	return parts
}

func hashTag(key string) string {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		return tag
	}
	return key
}

// send runs a batch in one round trip, or more if a part must be sent again,
// and finishes every call. Its callers wake together after the last, which is
// cheaper than waking each, and a part is seldom sent again.
func (ln *lane) send(b *batch) {
	b.sent.Store(new(time.Now()))
	calls := slices.DeleteFunc(b.calls, func(c *call) bool { return c.claimed.Load() })
	values := context.Background()
	if len(calls) == 1 {
		values = context.WithoutCancel(calls[0].ctx)
	}
	// The deadline ends go-redis's retries, though not a read.
	ctx, cancel := context.WithTimeout(values, ln.link.timeout)
	defer cancel()

	for parts := ln.link.merge(calls); len(parts) > 0; {
		ln.roundTrip(ctx, parts)
		if parts[0].cmd.Err() == nil {
			ln.lastReply.Store(new(time.Now()))
		}
		var again []*part
		for _, p := range parts {
			again = append(again, ln.conclude(p)...)
		}
		parts = again
	}
	if b.watchdog.Stop() {
		b.end(nil)
	}
}

func (ln *lane) roundTrip(ctx context.Context, parts []*part) {
	for _, p := range parts {
		if p.words == nil {
			p.request = p.calls[0].command.prepare(p.calls)
		}
		p.cmd = redis.NewCmd(ctx, p.words...)
	}
	client := ln.client()
	var err error
	if len(parts) == 1 {
		err = client.Process(ctx, parts[0].cmd)
	} else {
		pipe := client.Pipeline()
		for _, p := range parts {
			_ = pipe.Process(ctx, p.cmd) // Only queues it.
		}
		_, err = pipe.Exec(ctx)
	}
	// A hook can fail a pipeline without failing its commands.
	for _, p := range parts {
		if err != nil && p.cmd.Err() == nil && p.cmd.Val() == nil {
			p.cmd.SetErr(err)
		}
	}
}

// conclude finishes p's calls, or returns the parts to send in its place.
func (ln *lane) conclude(p *part) []*part {
	err := p.cmd.Err()
	switch {
	case err == nil:
		if err = p.read(p.cmd); err != nil {
			err = fmt.Errorf("unexpected reply from redis: %w", err)
		}
	case redis.HasErrorPrefix(err, "NOSCRIPT") && p.script != nil:
		p.sendSource()
		return []*part{p}
	case isReply(err) && !serverWide(err) && len(p.calls) > 1:
		// The cause may be one caller's key, so each tries alone.
		if redis.HasErrorPrefix(err, "CROSSSLOT") {
			ln.link.oneSlot.Store(false)
		}
		alone := make([]*part, len(p.calls))
		for i, c := range p.calls {
			c.command.orphan(c.op) // Part of the command may have run.
			alone[i] = &part{calls: p.calls[i : i+1]}
		}
		return alone
	default:
		err = ln.link.classify(err)
		ln.failed(err)
	}
	for _, c := range p.calls {
		c.finish(err)
	}
	return nil
}
