package cache

import (
	"context"
	"time"
)

// Event is one thing that the cache did to some entries of a tenant.
type Event struct {
	Start   time.Time
	Op      Op
	Outcome Outcome
	Tenant  string
	Entries int
	Err     error
}

// Op has the values of rediscaps.Op.
type Op string

// The operations.
const (
	OpGet    Op = "get"
	OpLoad   Op = "load"
	OpFill   Op = "fill"
	OpSet    Op = "set"
	OpDelete Op = "delete"
	OpClear  Op = "clear"
	OpNotice Op = "notice"
)

// Outcome has the values of rediscaps.Outcome.
type Outcome string

// The outcomes.
const (
	OK        Outcome = "ok"
	Failed    Outcome = "failed"
	Fallback  Outcome = "fallback"
	Hit       Outcome = "hit"
	Miss      Outcome = "miss"
	Discarded Outcome = "discarded"
)

// now returns the time to measure from. It reads the clock only if someone measures.
func (c *Cache) now() time.Time {
	if c.cfg.ErrorsOnly {
		return time.Time{}
	}
	return time.Now()
}

// emit tells the observer about some entries, if there are any.
func (c *Cache) emit(ctx context.Context, start time.Time, op Op, outcome Outcome, tenant string, entries int, err error) {
	if entries > 0 && (err != nil || !c.cfg.ErrorsOnly) {
		c.cfg.Observe(ctx, Event{Start: start, Op: op, Outcome: outcome, Tenant: tenant, Entries: entries, Err: err})
	}
}

// report tells the observer whether an operation succeeded, and returns its error.
func (c *Cache) report(ctx context.Context, start time.Time, op Op, tenant string, entries int, err error) error {
	outcome := OK
	if err != nil {
		outcome = Failed
	}
	c.emit(ctx, start, op, outcome, tenant, entries, err)
	return err
}

// Reject tells the observer of a call that had bad input, and returns err.
func (c *Cache) Reject(ctx context.Context, op Op, tenant string, entries int, err error) error {
	return c.report(ctx, c.now(), op, tenant, entries, err)
}
