package main

// The worker processes of a trial.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// workers is how many processes run at a time. A replacement takes over the place, and with it the
// proxy, of the one that was killed. Its id is that one's plus workers.
const workers = 3

func (t *trial) workerConfig() worker.Config {
	return worker.Config{Habits: t.habits, Setup: t.history.Setup, Redis: t.reach, Postgres: t.postgres.Addr}
}

func (t *trial) startWorkers(ctx context.Context) error {
	for place := range workers {
		if t.proxied {
			p, err := proxy.Start(ctx, t.server().Addr)
			if err != nil {
				return err
			}
			t.proxies = append(t.proxies, p)
		}
		if err := t.startWorker(ctx, place, history.Worker(place+1)); err != nil {
			return err
		}
	}
	return nil
}

func (t *trial) startWorker(ctx context.Context, place int, id history.Worker) error {
	cfg := t.workerConfig()
	cfg.ID, cfg.Replacement, cfg.FirstOrders = id, id > workers, t.orders
	cfg.NoPrefetch = place == workers-1
	if t.proxied {
		cfg.Redis.Addrs = []string{t.proxies[place].Addr}
	}
	w, err := worker.Start(ctx, cfg, t.record)
	if err == nil {
		t.workers[place] = w
	}
	return err
}

// replaceWorker has kill end the worker in a place, and starts another.
func (t *trial) replaceWorker(ctx context.Context, place int, kill func(*worker.Process) error) error {
	t.ordering.Lock()
	defer t.ordering.Unlock()
	victim := t.workers[place]
	death, err := span(func() error { return kill(victim) })
	if err != nil {
		return err
	}
	t.note(func(h *history.History) {
		h.Kills, h.Killed, t.healed = append(h.Kills, death), append(h.Killed, victim.ID), time.Now()
	})
	return errors.Join(victim.Stop(), t.startWorker(ctx, place, victim.ID+workers))
}

// worker returns the process that is now in a place.
func (t *trial) worker(place int) *worker.Process {
	t.ordering.Lock()
	defer t.ordering.Unlock()
	return t.workers[place]
}

// order replaces all workers' orders.
func (t *trial) order(orders worker.Orders) error {
	return t.amendOrders(func(o *worker.Orders) { *o = orders })
}

// amendOrders changes a part of them, and leaves the rest to other faults.
func (t *trial) amendOrders(change func(*worker.Orders)) error {
	t.ordering.Lock()
	defer t.ordering.Unlock()
	change(&t.orders)
	for _, w := range t.workers {
		if err := w.Order(t.orders); err != nil {
			return fmt.Errorf("worker %d has died: %w", w.ID, err)
		}
	}
	return nil
}

func (t *trial) record(r worker.Report) {
	t.note(func(h *history.History) {
		switch {
		case r.Grant != nil:
			t.unfinished[r.Grant.Row] = r.Grant
		case r.Create != nil:
			delete(t.unfinished, r.Create.Row)
			h.Creates = append(h.Creates, r.Create)
		case r.Read != nil:
			h.Reads = append(h.Reads, r.Read)
		case r.Invalidation != nil:
			h.Invalidations = append(h.Invalidations, r.Invalidation)
		case r.CallbackFailure != nil:
			h.CallbackFailures = append(h.CallbackFailures, *r.CallbackFailure)
		case r.Notice != nil:
			h.Notices = append(h.Notices, *r.Notice)
		case r.Recount != nil:
			h.Recounts = append(h.Recounts, *r.Recount)
		case r.Stall != nil:
			h.Stalls = append(h.Stalls, *r.Stall)
		}
	})
}
