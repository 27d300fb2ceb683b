package once

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// charge draws a call, sees it through, and adds it to the clients' sum.
func (r *Round) charge(ctx context.Context) (err error) {
	c := Call{
		Method: []Method{methodSpend, methodDo, methodRecord, methodReserve}[rand.N(4)],
		Tenant: rand.N(tenants), ID: r.ids.Add(1), At: time.Now(),
		Estimate: 1 + rand.Int64N(history.MostTokens), Used: 1 + rand.Int64N(history.MostTokens),
		Lease: []time.Duration{20 * time.Millisecond, Lease, time.Hour}[rand.N(3)],
	}
	defer func(used int64) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if err != nil {
			r.unsure[c.Tenant] += used
		} else {
			r.sums[c.Tenant] += c.Used
			r.result.Charges++
		}
	}(c.Used)
	// Some are sent twice at once, as by a client that lost patience, or a queue that delivers again.
	// Two Spends could both find no row, with a loss of Redis's data between them.
	var copies errgroup.Group
	copies.Go(func() error { return r.complete(ctx, c) })
	if rand.N(4) == 0 && (c.Method != methodSpend || r.cfg.Postgres == "") {
		copies.Go(func() error { return r.complete(ctx, c) })
	}
	if err := copies.Wait(); err != nil {
		return err
	}
	// A refund needs the ID's record, which the rounds with a table lose.
	if rand.N(8) == 0 && r.cfg.Postgres == "" {
		c.Method, c.Used = methodRefund, 0
		_, err = r.retry(ctx, c, done)
	}
	return err
}

// complete returns once the call has been charged. A job is reserved by one process, and run by any.
func (r *Round) complete(ctx context.Context, c Call) error {
	if c.Method != methodReserve {
		_, err := r.retry(ctx, c, done, duplicate)
		return err
	}
	job := c
	job.Method = methodResume
	for {
		if _, err := r.retry(ctx, c, done, duplicate, running); err != nil {
			return err
		}
		time.Sleep(rand.N(30 * time.Millisecond)) // in the queue
		if outcome, err := r.retry(ctx, job, done, duplicate, notFound); outcome != notFound {
			return err
		}
	}
}

// retry sends the call to one process after another, until it has one of the outcomes.
func (r *Round) retry(ctx context.Context, c Call, until ...Outcome) (Outcome, error) {
	for last := Outcome("none"); ; time.Sleep(rand.N(40 * time.Millisecond)) {
		c.LoseReplies = !r.calm.Load()
		answer, err := r.processes[rand.N(len(r.processes))].Load().call(ctx, c)
		if err != nil {
			return "", fmt.Errorf("%s of ID %d, whose last answer was %q: %w", c.Method, c.ID, last, err)
		}
		last = answer.Outcome
		r.count(c, answer)
		if lost := rand.N(10) == 0; !lost && slices.Contains(until, last) { // on its way to the client
			return last, nil
		}
	}
}

func (r *Round) count(c Call, answer Answer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.result.LostReplies += answer.LostReplies
	switch answer.Outcome {
	case duplicate, running:
		r.result.Duplicates++
	case unavailable:
		r.result.Unavailable++
	case cutOff:
		r.result.CutOff++
	case done:
		if c.Method == methodResume {
			r.result.Resumed++
		}
	case notFound, workFailed:
	}
}
