package link

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// batch is calls that go to a server together. They share one timer, which
// starts with the first of them.
type batch struct {
	opened  time.Time
	plain   bool           // its command is no script
	timer   *time.Timer    // hands the batch to the watchdog
	waiting sync.WaitGroup // its callers, until they have woken

	// The lane's mutex guards these.
	calls     []*call // of one command
	closed    bool    // to further calls
	essential bool
	sent      time.Time

	stopSending atomic.Pointer[context.CancelFunc]

	// Once the batch is split its ops belong to other batches, so a late reply
	// must not be read into them.
	reading sync.Mutex
	split   bool

	ended   atomic.Bool
	done    chan struct{} // closed when its callers should stop waiting
	failure error         // nil if each has its result
}

func (ln *lane) newBatch(cmd command, opened time.Time, size int) *batch {
	b := &batch{opened: opened, plain: cmd.plain(), calls: make([]*call, 0, size), done: make(chan struct{})}
	b.timer = time.AfterFunc(ln.watchdog.firstCheck(), func() { ln.watch(b) })
	return b
}

// watch waits for a batch whose reply is late, and gives it up when the watchdog says so.
func (ln *lane) watch(b *batch) {
	ln.mu.Lock()
	ln.addSender() // b may be queued behind large replies, with no new call to start a sender.
	ln.mu.Unlock()

	if cause := ln.watchdog.watch(b.done, b.opened, func() error { return ln.whenSlow(b) }); cause != nil {
		ln.giveUp(b, cause)
	}
}

// whenSlow returns the reason to give up a batch that is slow while the server
// answers others, or nil to go on waiting.
func (ln *lane) whenSlow(b *batch) error {
	// Time in the queue does not count: in a burst, the queue is long but moving.
	ln.mu.Lock()
	slow, alone := !b.sent.IsZero() && time.Since(b.sent)/slowWait >= ln.link.timeout, len(b.calls) == 1
	ln.mu.Unlock()
	switch {
	case slow && !b.plain:
		return errSlowReply
	case !slow || alone:
		return nil
	}
	// One caller's reply can be megabytes long, and must not fail the others.
	b.reading.Lock()
	defer b.reading.Unlock()
	b.split = true
	return errSendAlone
}

// read hands the reply to p's ops.
func (b *batch) read(p *part) error {
	b.reading.Lock()
	defer b.reading.Unlock()
	if b.split {
		return errSendAlone
	}
	if err := p.read(p.cmd); err != nil {
		p.mayHaveRun = true
		return fmt.Errorf("unexpected reply from redis: %w", err)
	}
	return nil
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
