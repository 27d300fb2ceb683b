package memstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"runtime"
	"slices"
	"sync"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/store"
)

// Durable is a [Store] whose steps return only once a journal has them.
//
// A step runs in memory, joins the open batch, and waits. One goroutine writes the batches in
// turn, while there are any. If a write fails, its batch is undone, with the open one, whose
// steps have built on it. So a step that returns an error has not run.
type Durable struct {
	memory  *Store
	journal Journal

	// mu is held for each step, so that a batch never has half of one. It comes before a shard's.
	mu      sync.Mutex
	lastID  uint64 // for all shards, since a restart spreads the tenants over them anew
	open    *batch // or nil
	writing *batch // or nil
	running bool   // the goroutine that writes

	expired []string // keys that a failed write has left in the journal
}

// batch is the steps that share one write.
type batch struct {
	before map[string][]byte // the image of each key that they have changed
	stale  []string          // keys to write even if they have not changed
	done   chan struct{}
	err    error
}

// run does a step on some of a tenant's keys. The step reports whether it has changed more than the
// passing of time would. If not, it waits only for the changes that it may have seen.
func (d *Durable) run(tenant string, touched []string, step func() (changed bool)) error {
	d.mu.Lock()
	awaited := d.join(tenant, touched, step)
	d.mu.Unlock()
	return awaited.wait()
}

// join is run under the lock. It returns the batch to wait for, or nil.
func (d *Durable) join(tenant string, touched []string, step func() bool) *batch {
	before := make([][]byte, len(touched))
	st := d.memory.begin(tenant)
	for i, key := range touched {
		if !d.open.has(key) {
			before[i] = st.image(key)
		}
	}
	st.lastID = d.lastID
	st.mu.Unlock()

	if !step() {
		return d.unwritten(touched)
	}
	d.lastID = st.lastID
	b := d.openBatch()
	for i, key := range touched {
		if !b.has(key) {
			b.before[key] = before[i]
		}
	}
	return b
}

// unwritten returns the last batch that has changed any of the keys, or nil.
func (d *Durable) unwritten(touched []string) *batch {
	for _, b := range []*batch{d.open, d.writing} {
		if slices.ContainsFunc(touched, b.has) {
			return b
		}
	}
	return nil
}

func (b *batch) has(key string) (ok bool) {
	if b != nil {
		_, ok = b.before[key]
	}
	return ok
}

func (b *batch) wait() error {
	if b == nil {
		return nil
	}
	<-b.done
	return b.err
}

func (d *Durable) openBatch() *batch {
	if d.open == nil {
		d.open = &batch{before: make(map[string][]byte), done: make(chan struct{})}
	}
	if !d.running {
		d.running = true
		go d.writeBatches()
	}
	return d.open
}

func (d *Durable) writeBatches() {
	for {
		runtime.Gosched() // Those whom the last write has woken may have their next steps ready.
		changes, ok := d.closeBatch()
		if !ok {
			return
		}
		var err error
		if len(changes) > 0 {
			err = d.journal.Write(changes)
		}
		d.endWrite(err)
	}
}

// closeBatch makes the open batch the one that is being written, and returns its changes.
func (d *Durable) closeBatch() (changes map[string][]byte, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	b := d.open
	if d.open, d.writing, d.running = nil, b, b != nil; b == nil {
		return nil, false
	}
	changes = make(map[string][]byte, len(b.before)+len(b.stale)+1)
	for key, before := range b.before {
		if after := d.image(key); !bytes.Equal(before, after) {
			changes[key] = after
		}
	}
	for _, key := range b.stale {
		changes[key] = d.image(key)
	}
	if m := d.memory; len(changes) > 0 {
		h := header{version: formatVersion, now: m.elapsed(), wallNano: m.wall().UnixNano(), lastID: d.lastID, serial: m.serial.Load()}
		changes[headerKey] = encode(func(c *coder) { c.header(&h) })
	}
	return changes, true
}

func (d *Durable) endWrite(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		close(d.writing.done)
		d.writing = nil
		return
	}
	if err = fmt.Errorf("%w: %w", store.ErrUnwritten, err); errors.Is(err, fs.ErrClosed) {
		err = fmt.Errorf("%w: %w", store.ErrClosed, err)
	}
	for _, b := range []*batch{d.open, d.writing} { // The older images come last.
		if b == nil {
			continue
		}
		for key, image := range b.before {
			if live, _ := d.restore(key, image); !live && image != nil { // This process has encoded it.
				d.expired = append(d.expired, key)
			}
		}
		b.err, d.expired = err, append(d.expired, b.stale...)
		close(b.done)
	}
	d.open, d.writing = nil, nil
}

func (d *Durable) image(key string) []byte {
	tenant, _ := keys.Split(key)
	st := d.memory.begin(tenant)
	defer st.mu.Unlock()
	return st.image(key)
}

func (d *Durable) restore(key string, image []byte) (live bool, err error) {
	tenant, kind := keys.Split(key)
	st := d.memory.begin(tenant)
	defer st.mu.Unlock()
	return st.restore(key, kind, image)
}

// runStep is run for a step with parts. After an error they are as they were.
func (d *Durable) runStep(step *store.Step, do func() (changed bool)) error {
	touched := make([]string, len(step.Parts), len(step.Parts)+1)
	for i := range step.Parts {
		touched[i] = step.Parts[i].Key()
	}
	if step.Record != nil {
		touched = append(touched, step.Record.Key)
	}
	before := slices.Clone(step.Parts)
	err := d.run(step.Tenant(), touched, do)
	if err != nil {
		if copy(step.Parts, before); step.Record != nil {
			step.Record.Found = nil
		}
	}
	return err
}

// Take implements [store.Store].
func (d *Durable) Take(ctx context.Context, step store.Step) (granted bool, err error) {
	step.Watched = false // The reservation must end through Apply, and lapse if the process dies.
	if err := d.runStep(&step, func() bool {
		granted, err = d.memory.Take(ctx, step)
		return granted
	}); err != nil {
		return false, err
	}
	return granted, err
}

// Apply implements [store.Store].
func (d *Durable) Apply(ctx context.Context, step store.Step) error {
	return d.runStep(&step, func() bool {
		_ = d.memory.Apply(ctx, step) // It never fails.
		return step.Record == nil || step.Record.Found == nil
	})
}

// Read implements [store.Store].
func (d *Durable) Read(ctx context.Context, step store.Step) (err error) {
	if err := d.runStep(&step, func() bool {
		err = d.memory.Read(ctx, step)
		return false
	}); err != nil {
		return err
	}
	return err
}

// Lock implements [store.Store].
func (d *Durable) Lock(ctx context.Context, c store.Counter, attempt store.LockAttempt) (lock store.Lock, err error) {
	err = d.run(c.Tenant, []string{c.Key()}, func() bool {
		lock, _ = d.memory.Lock(ctx, c, attempt) // It never fails.
		return lock.Status == store.Started
	})
	return lock, err
}

// Finish implements [store.Store].
func (d *Durable) Finish(ctx context.Context, c store.Counter, serial int64, found store.Findings) (stored store.Stored, err error) {
	err = d.run(c.Tenant, []string{c.Key()}, func() bool {
		stored, _ = d.memory.Finish(ctx, c, serial, found) // It never fails.
		return true
	})
	return stored, err
}

// Purge is [Store.Purge].
func (d *Durable) Purge(ctx context.Context, tenant, prefix string) error {
	d.mu.Lock()
	st := d.memory.begin(tenant)
	doomed := st.withPrefix(prefix)
	st.mu.Unlock()
	// It joins a batch even if nothing is left, since an earlier purge may yet be undone.
	b := d.join(tenant, doomed, func() bool { return d.memory.Purge(ctx, tenant, prefix) == nil })
	d.mu.Unlock()
	return b.wait()
}

// Prepare implements [store.Store].
func (d *Durable) Prepare(rule *store.Rule) { d.memory.Prepare(rule) }

// Scan implements [store.Store].
func (d *Durable) Scan(ctx context.Context, prefix, infix string) iter.Seq2[[]string, error] {
	return d.memory.Scan(ctx, prefix, infix)
}
