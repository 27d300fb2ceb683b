package worker

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// limiter is the library, or the control.
type limiter interface {
	// do runs create if the owner has room, and notes in c what the observer was told. Once create has
	// run, it returns create's error.
	do(ctx context.Context, c *history.Create, create work) error
	release(ctx context.Context, owner history.Owner, n int64)
	drain(ctx context.Context) error
}

// work is a granted create. It may report the tokens that it used.
type work func(ctx context.Context, report func(used int64) error) error

var errCreateFailed = errors.New("the create failed")

// newCreate draws whom the next create is for, and how it asks.
func (w *worker) newCreate() *history.Create {
	tenants := history.BusyTenants
	if w.orders.Load().AllTenants {
		tenants = history.Tenants
	}
	c := &history.Create{
		Call: w.begin(rand.N(tenants)), User: rand.N(history.Users), Method: history.Do,
		Waited: w.Setup.Waits && oneIn(4), Estimate: 1 + rand.Int64N(history.MostTokens),
	}
	needsDo := w.Setup.Has(func(l rediscaps.Limit) bool { return history.IsCap(l) || l.Concurrent })
	if !needsDo && !w.NeverSpends && oneIn(3) {
		c.Method = history.Spend
	} else if !w.NeverReserves && oneIn(2) {
		c.Method = history.Reserve
	}
	if c.Method != history.Reserve {
		c.Lead = w.Setup.Prefetch
		c.From = c.From.Add(-c.Lead)
	}
	return c
}

func (w *worker) create(ctx context.Context) {
	c := w.newCreate()
	var lateInsert sync.WaitGroup
	err := w.limits.do(ctx, c, func(ctx context.Context, report func(int64) error) error {
		end(&c.Call, nil)
		c.Outcome, c.Row = history.Granted, int64(w.ID)<<32|w.rows.Add(1)
		w.report(Report{Grant: c})
		defer func() { c.LeaseLost = errors.Is(context.Cause(ctx), rediscaps.ErrLeaseLost) }()
		pause := rand.N(50 * time.Millisecond)
		if w.orders.Load().Slow && oneIn(12) {
			pause, c.Renewing = SlowCreate, c.Method == history.Do
		}
		switch {
		case w.Setup.Has(func(l rediscaps.Limit) bool { return l.Sliding || l.Concurrent || l.Unit != "" }):
			return w.recordRun(ctx, c, pause, report)
		case w.GivesUp && c.Method == history.Do && oneIn(3):
			c.GaveUp = time.Now()
			lateInsert.Go(func() { _ = w.insert(context.WithoutCancel(ctx), c, rand.N(history.Linger/2)) })
			return context.DeadlineExceeded
		}
		return w.insert(ctx, c, pause)
	})

	switch {
	case c.Outcome == history.Granted:
		c.Ended = time.Now()
		c.Confirmed = err == nil && !c.Overrun && c.Lead == 0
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
	lateInsert.Wait()
	w.report(Report{Create: c})
	if c.Overrun {
		w.undo(ctx, c)
	}
}

// recordRun has the database time the create. It records the usage and then reports it, as a service
// with a usage table does.
func (w *worker) recordRun(ctx context.Context, c *history.Create, pause time.Duration, report func(int64) error) error {
	uncancelled := context.WithoutCancel(ctx)
	if err := w.db.BeginRun(uncancelled, c.Tenant, c.Row); err != nil {
		return err
	}
	used, reports := min(rand.Int64N(history.MostTokens+1), c.Estimate), true
	if c.Tenant.Underestimates() {
		used = rand.Int64N(history.MostTokens + 1)
	}
	if c.Renewing && used > 0 && w.Setup.Has(hasTokens) {
		pause /= 2
		w.stream(ctx, c, 1+rand.Int64N(used), pause, report)
	}
	err := w.insert(ctx, c, pause)
	if c.Method == history.Spend {
		used, reports = c.Estimate, false
	} else if err != nil && c.Progress == 0 && oneIn(2) {
		used, reports = 0, false
	}
	if err := w.db.EndRun(uncancelled, c.Row, used); err != nil {
		return err
	}
	w.reach(BeforeReport)
	if c.Reported = reports && w.Setup.Has(hasTokens); c.Reported {
		mustReport(report, used)
	}
	return err
}

// stream reports the usage so far, which is in no row yet, and goes on for long enough to be renewed.
func (w *worker) stream(ctx context.Context, c *history.Create, soFar int64, length time.Duration, report func(int64) error) {
	c.Progress = soFar
	w.report(Report{Grant: c})
	mustReport(report, soFar)
	reported := time.Now()
	if c.Stored = sleep(ctx, length) && !c.Fallback && renewedSince(ctx, reported); c.Stored {
		w.report(Report{Grant: c})
		w.reach(MidStream)
	}
}

func mustReport(report func(int64) error, used int64) {
	if err := report(used); err != nil {
		panic("Report failed: " + err.Error())
	}
}

// sleep reports whether ctx has lasted for d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func hasTokens(l rediscaps.Limit) bool { return l.Unit == history.Tokens }

// insert pauses on both sides of the write, which is where recounts and faults must fall.
func (w *worker) insert(ctx context.Context, c *history.Create, pause time.Duration) error {
	if !sleep(ctx, pause) {
		return errCreateFailed
	}
	w.reach(BeforeInsert)
	if oneIn(20) {
		return errCreateFailed
	}
	err := w.db.Insert(context.WithoutCancel(ctx), c.Owner(), c.Row) // A cancelled write might land later.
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
	n := 1 + rand.N(8)
	if w.bulkDeletes { // A counter gives blocks only while it is far from its limit.
		if n = math.MaxInt32; !oneIn(30) {
			return
		}
	}
	deleted, err := w.db.DeleteSome(ctx, rand.N(history.BusyTenants), n)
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
