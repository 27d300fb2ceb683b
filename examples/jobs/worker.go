package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/rediscaps/rediscaps"
)

type worker struct {
	limiter *rediscaps.CountLimiter
	dieAt   string
}

// runWorker works until the queue is empty.
func runWorker(ctx context.Context, url string, q queue, dieAt string) error {
	limiter, rdb, err := connect(url)
	if err != nil {
		return err
	}
	defer func() { _ = rdb.Close() }()
	w := worker{limiter, dieAt}
	for {
		j, found, err := q.next()
		if !found {
			return err
		}
		if err := w.do(ctx, j); err != nil {
			return err // The job stays in the queue.
		}
		if err := q.acknowledge(j); err != nil {
			return err
		}
	}
}

// do returns nil once Redis has the job's charge, from this worker or from an earlier one.
func (w worker) do(ctx context.Context, j job) error {
	held, err := w.limiter.Resume(ctx, j.request())
	if errors.Is(err, rediscaps.ErrNotFound) { // An earlier try has failed, and cancelled.
		held, err = w.limiter.Reserve(ctx, j.request())
	}
	if duplicate, ok := errors.AsType[*rediscaps.DuplicateError](err); ok && !duplicate.Running {
		w.reach(j, "already charged")
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = held.Cancel(ctx) }() // After a Commit it does nothing.

	// An Extend would store the report so far, and the next try would add to that.
	for page := range j.Pages {
		if err := held.Use(ctx, "tokens", usedPerPage); err != nil {
			return err
		}
		w.reach(j, fmt.Sprint("page ", page+1))
	}
	// Commit is nil even if Redis is down and will be told later. Drain is not.
	if err := errors.Join(held.Commit(ctx), w.limiter.Drain(ctx)); err != nil {
		return err
	}
	w.reach(j, "committed")
	return nil
}

// reach prints a step, and kills this process if it is to die there.
func (w worker) reach(j job, step string) {
	step = j.ID + ": " + step
	if fmt.Println("  " + step); step != w.dieAt {
		return
	}
	if self, err := os.FindProcess(os.Getpid()); err == nil && self.Kill() == nil {
		select {}
	}
}
