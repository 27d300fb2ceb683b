package once

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

const (
	clients  = 48
	patience = time.Minute
)

// Round is the clients and the processes, while faults are run on them.
type Round struct {
	cfg       Config
	processes [3]atomic.Pointer[process]
	kills     int
	ids       atomic.Int64
	calm      atomic.Bool // the faults are over, and clients only finish their calls

	mu     sync.Mutex
	sums   [tenants]int64
	unsure [tenants]int64 // of the calls that failed, which may or may not be charged
	result Result
}

// Result is what a round found.
type Result struct {
	Charges, Resumed                             int64 // IDs, and jobs among them that a worker ended
	Duplicates, Unavailable, CutOff, LostReplies int64
	Sum                                          int64 // the clients' own
	Off                                          int64 // between that and Used, over all the counters
}

// Run has clients charge while faults runs. Replies are lost for all that time.
func Run(ctx context.Context, cfg Config, faults func(*Round) error) (_ Result, err error) {
	cfg.Anchor = time.Now().Add(-time.Hour).UTC()
	r := &Round{cfg: cfg}
	for i := range r.processes {
		p, err := startProcess(ctx, cfg)
		if err != nil {
			return Result{}, err
		}
		r.processes[i].Store(p)
		defer func() { _ = r.processes[i].Load().kill() }()
	}
	calls, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	var load errgroup.Group
	for range clients {
		load.Go(func() (err error) {
			for err == nil && !r.calm.Load() {
				err = r.charge(calls)
			}
			return err
		})
	}
	err = faults(r)
	r.calm.Store(true)
	defer time.AfterFunc(patience, func() { giveUp(errors.New("it was never completed")) }).Stop()
	// The sums are judged even after a failure, since a broken check of IDs also leaves clients stuck.
	if err = errors.Join(err, load.Wait()); ctx.Err() == nil {
		err = errors.Join(r.judge(ctx), err)
	}
	return r.result, err
}

// KillOne kills the next process wherever it is, and replaces it.
func (r *Round) KillOne(ctx context.Context) error {
	p, err := startProcess(ctx, r.cfg)
	if err != nil {
		return err
	}
	r.kills++
	return r.processes[r.kills%len(r.processes)].Swap(p).kill()
}

// SoFar returns the counts as they stand.
func (r *Round) SoFar() Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.result
}

// judge reads the budgets from a limiter of its own, once the processes have sent all that they owe.
func (r *Round) judge(ctx context.Context) error {
	for i := range r.processes {
		if err := child.Await(patience, func() error {
			answer, err := r.processes[i].Load().call(ctx, Call{Method: methodDrain})
			if err == nil && answer.Outcome != done {
				return fmt.Errorf("the answer to Drain is %q", answer.Outcome)
			}
			return err
		}); err != nil {
			return err
		}
	}
	reader, err := openService(ctx, r.cfg)
	if err != nil {
		return err
	}
	defer reader.close()
	for _, sum := range r.sums {
		r.result.Sum += sum
	}
	// The quiet moment: leases run out, and a recount finds the rows that nobody has reported.
	err = child.Await(10*Lease, func() error { return r.compare(ctx, reader.limits) })
	if c := r.result; min(c.Resumed, c.Duplicates, c.Unavailable, c.CutOff, c.LostReplies) == 0 {
		return errors.Join(err, fmt.Errorf("a fault left no trace: %+v", c))
	}
	return err
}

func (r *Round) compare(ctx context.Context, limits *rediscaps.CountLimiter) (breaches error) {
	r.result.Off = 0
	var allUnsure int64
	for _, unsure := range r.unsure {
		allUnsure += unsure
	}
	for tenant, sum := range r.sums {
		req := rediscaps.For(history.Tenant(tenant).Name())
		if err := limits.Refresh(ctx, req); err != nil {
			return err
		}
		counters, err := limits.Counters(ctx, req)
		if err != nil || len(counters) != 2 {
			return errors.Join(fmt.Errorf("read %d of 2 counters", len(counters)), err)
		}
		for _, c := range counters {
			want, unsure := sum, r.unsure[tenant]
			if c.Key.Limit == sumLimit {
				if want, unsure = r.result.Sum, allUnsure; tenant > 0 {
					continue
				}
			}
			off := max(0, c.Used-unsure-want, want-c.Used)
			if r.result.Off += off; off != 0 || c.Reserved != 0 && unsure == 0 {
				breaches = errors.Join(breaches, fmt.Errorf("%v has %d used and %d reserved, and the clients' sum is %d", c.Key, c.Used, c.Reserved, want))
			}
		}
	}
	return breaches
}
