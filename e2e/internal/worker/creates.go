package worker

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// limiter is the library, or the control.
type limiter interface {
	// do runs create if the owner has room, and notes in c what the observer was told. It renews the
	// lease if asked to. Once create has run, it returns create's error.
	do(ctx context.Context, c *history.Create, renew bool, create func(context.Context) error) error
	release(ctx context.Context, owner history.Owner, n int64)
}

var errCreateFailed = errors.New("the create failed")

func (w *worker) create(ctx context.Context) {
	orders, tenants := w.orders.Load(), history.BusyTenants
	if orders.AllTenants {
		tenants = history.Tenants
	}
	c := &history.Create{Call: w.begin(rand.N(tenants)), User: rand.N(history.Users)}
	renew := oneIn(2)
	err := w.limits.do(ctx, c, renew, func(ctx context.Context) error {
		end(&c.Call, nil)
		c.Outcome, c.Row = history.Granted, int64(w.ID)<<32|w.rows.Add(1)
		w.report(Report{Grant: c})
		if orders.Slow && oneIn(12) {
			c.Renewing = renew
			time.Sleep(SlowCreate)
		}
		return w.insert(ctx, c)
	})

	switch {
	case c.Outcome == history.Granted:
		c.Ended = time.Now()
		c.Confirmed = err == nil && !c.Overrun
		c.Renewing = c.Renewing && !w.stalls.since(c.From)
	case errors.Is(err, rediscaps.ErrLimitExceeded):
		c.Outcome = history.Refused
		if refusal, ok := errors.AsType[*rediscaps.LimitError](err); ok {
			c.RefusedBy = refusal.Counter.Key.Limit
		}
	case errors.Is(err, rediscaps.ErrUnavailable):
		c.Outcome = history.Unavailable
	default:
		c.Outcome = history.Unexpected
	}
	if c.Outcome != history.Granted {
		end(&c.Call, err)
	}
	w.report(Report{Create: c})
	if c.Overrun {
		w.undo(ctx, c)
	}
}

// insert pauses on both sides of the write, which is where recounts and faults must fall.
func (w *worker) insert(ctx context.Context, c *history.Create) error {
	time.Sleep(rand.N(50 * time.Millisecond))
	w.reach(BeforeInsert)
	if oneIn(20) {
		return errCreateFailed
	}
	err := w.db.Insert(ctx, c.Owner(), c.Row)
	c.Landed = time.Now()
	w.reach(AfterInsert)
	time.Sleep(rand.N(10 * time.Millisecond))
	if w.Sloppy && oneIn(4) {
		return errCreateFailed
	}
	return err
}

// undo is what a user who needs a hard cap does on ErrOverrun.
func (w *worker) undo(ctx context.Context, c *history.Create) {
	for ctx.Err() == nil {
		if deleted, err := w.db.Delete(ctx, c.Row); err == nil {
			w.release(ctx, deleted)
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// delete frees several slots at once, so that several creates race for them.
func (w *worker) delete(ctx context.Context) {
	if w.orders.Load().NoDeletes {
		return
	}
	deleted, err := w.db.DeleteSome(ctx, rand.N(history.BusyTenants), 1+rand.N(8))
	if err != nil {
		return
	}
	releases := 1
	if w.Sloppy {
		releases = rand.N(4)
	}
	for range releases {
		w.release(ctx, deleted)
	}
}

// release takes the owner of each deleted row.
func (w *worker) release(ctx context.Context, deleted []history.Owner) {
	amounts := make(map[history.Owner]int64)
	for _, owner := range deleted {
		amounts[owner]++
	}
	for owner, n := range amounts {
		w.limits.release(ctx, owner, n)
	}
}
