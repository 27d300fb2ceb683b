package main

// Faults of the service itself: its processes, its plans and its database.

import (
	"context"
	"errors"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// killAt has a worker die at each of the steps, and replaces it.
func killAt(steps ...worker.Step) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		return t.repeatedly(t.length/2, func() error {
			for _, step := range steps {
				victim := t.workers[0]
				t.workers = t.workers[1:]
				if err := victim.Order(worker.Orders{DieAt: step}); err != nil {
					return err
				}
				select {
				case <-victim.Exited():
					t.healed = time.Now()
				case <-time.After(patience):
					return errors.New("the worker never came to the step at which it was to die")
				}
				if err := errors.Join(victim.Stop(), t.addWorker(ctx)); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

func outliveLeases(_ context.Context, t *trial) error {
	if err := t.holdWith(t.length, worker.Orders{Slow: true}); err != nil {
		return err
	}
	time.Sleep(worker.SlowCreate)
	for _, renewing := range []bool{true, false} {
		if err := t.require("create that took longer than a lease", func(c *history.Create) bool {
			return c.Renewing == renewing && c.Landed.Sub(c.From) > history.Lease
		}); err != nil {
			return err
		}
	}
	return nil
}

// freezeWorker is a pause of one process, in which even Do cannot renew its leases.
func freezeWorker(_ context.Context, t *trial) error {
	victim := t.workers[0]
	return t.outage(history.Outage{Failure: history.WorkerFrozen, Workers: []history.Worker{victim.ID}},
		victim.Freeze, pause(history.Lease+t.length/2), victim.Thaw)
}

func lowerLimit(ctx context.Context, t *trial) error {
	return inOrder(t.changePlan(ctx, initialLimit/2), t.hold)
}

// introduceLimit notes a loss, since unlimited creates hold no reservation.
func introduceLimit(ctx context.Context, t *trial) error {
	if err := inOrder(t.changePlan(ctx, rediscaps.Unlimited), pause(moment/2)); err != nil {
		return err
	}
	return errors.Join(t.lose(t.changePlan(ctx, 2*initialLimit)), t.hold())
}

func (t *trial) changePlan(ctx context.Context, limit int64) func() error {
	return func() error {
		change, err := span(
			func() error { return t.db.SetMax(ctx, limit) },
			func() error { return worker.Refresh(ctx, t.reach, t.db) },
		)
		t.history.Plans = append(t.history.Plans, history.Plan{Max: limit, Change: change})
		return err
	}
}

func stopPostgres(ctx context.Context, t *trial) error {
	return t.suffer(history.Outage{Failure: history.DatabaseDown}, t.databaseDown, t.databaseUp(ctx))
}

func stopBoth(ctx context.Context, t *trial) error {
	return t.suffer(history.Outage{Failure: history.BothDown},
		func() error { return inOrder(t.kill(t.server()), t.databaseDown) },
		t.databaseUp(ctx), t.server().Restart)
}

// databaseDown notes the shutdown too, since queries fail as soon as it begins.
func (t *trial) databaseDown() error {
	return t.outage(history.Outage{}, func() error {
		t.postgres.Down()
		return nil
	})
}

func (t *trial) databaseUp(ctx context.Context) func() error {
	return func() error {
		t.db.Reconnect()
		return t.postgres.Up(ctx)
	}
}
