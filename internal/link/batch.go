package link

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// batch is calls that go to a server together. They share one timer, which
// starts with the first of them.
type batch struct {
	calls     []*call // of one command
	closed    bool    // to further calls
	essential bool
	timer     *time.Timer    // hands the batch to the watchdog
	waiting   sync.WaitGroup // its callers, until they have woken

	stopSending atomic.Pointer[context.CancelFunc]

	ended   atomic.Bool
	done    chan struct{} // closed when its callers should stop waiting
	failure error         // nil if each has its result
}

func (ln *lane) newBatch(cmd command) *batch {
	b := &batch{calls: make([]*call, 0, ln.lastSize), done: make(chan struct{})}
	opened := time.Now()
	b.timer = time.AfterFunc(ln.watchdog.firstCheck(), func() {
		timeouts := slowWait
		if cmd.plain() {
			timeouts = longestWait // Its reply can be megabytes long.
		}
		if cause := ln.watchdog.watch(b.done, opened, timeouts); cause != nil {
			ln.giveUp(b, cause)
		}
	})
	return b
}

// end wakes the batch's callers, and reports whether it was the first to.
func (b *batch) end(failure error) bool {
	if !b.ended.CompareAndSwap(false, true) {
		return false
	}
	b.failure = failure
	close(b.done)
	if stop := b.stopSending.Load(); stop != nil {
		(*stop)()
	}
	return true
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
