package main

// Faults of the service itself: its processes, its plans and its database.

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

// killAt has a worker die at each of the steps, and replaces it.
func killAt(steps ...worker.Step) fault {
	return func(ctx context.Context, t *trial) error {
		killed := 0
		return t.repeatedly(t.length/2, func() error {
			for _, step := range steps {
				if err := t.replaceWorker(ctx, killed%workers, func(victim *worker.Process) error { return dieAt(victim, step) }); err != nil {
					return err
				}
				killed++
			}
			return nil
		})
	}
}

func dieAt(victim *worker.Process, step worker.Step) error {
	if err := victim.Order(worker.Orders{DieAt: step, AllTenants: true, Slow: step == worker.MidStream}); err != nil {
		return err
	}
	select {
	case <-victim.Exited():
		return nil
	case <-time.After(patience):
		return errors.New("the worker never came to the step at which it was to die")
	}
}

// killWorker kills one wherever it is. With so many calls running, some are at each step.
func killWorker(place int) heldFault {
	return func(ctx context.Context, t *trial, _ func() error) error {
		return t.replaceWorker(ctx, place, func(victim *worker.Process) error {
			victim.Kill()
			return nil
		})
	}
}

// untilLateInserts makes sure that some INSERT landed after its create had given up, in time to be counted.
func untilLateInserts(_ context.Context, t *trial) error {
	return t.holdUntil(worker.Orders{}, t.some("late insert", func(c *history.Create) bool {
		return !c.GaveUp.IsZero() && c.Landed.After(c.Ended) && c.Landed.Sub(c.GaveUp) < history.Linger
	}))
}

func outliveLeases(_ context.Context, t *trial) error {
	slow := t.some("create that outlived its lease", func(c *history.Create) bool {
		return !c.Renewing && c.Landed.Sub(c.From) > history.Lease
	})
	renewed := t.some("slow create whose lease was renewed", func(c *history.Create) bool { return c.Renewing && !c.Landed.IsZero() })
	return inOrder(
		func() error {
			return t.holdUntil(worker.Orders{Slow: true}, func() error { return errors.Join(slow(), renewed()) })
		},
		pause(worker.SlowCreate),
	)
}

// freezeWorker is a pause of one process, in which even Do cannot renew its leases.
func freezeWorker(place int) heldFault {
	return func(_ context.Context, t *trial, hold func() error) error {
		victim := t.worker(place)
		return t.outage(history.Outage{Failure: history.WorkerFrozen, Workers: []history.Worker{victim.ID}}, victim.Freeze, hold, victim.Thaw)
	}
}

func freezePastLease(ctx context.Context, t *trial) error {
	return freezeWorker(0)(ctx, t, pause(history.Lease+t.length/2))
}

func lowerLimit(ctx context.Context, t *trial) error {
	return inOrder(t.changePlan(ctx, projects, t.history.Limits[0].Max/2), t.hold)
}

func introduceLimit(ctx context.Context, t *trial) error {
	return inOrder(t.changePlan(ctx, projects, rediscaps.Unlimited), pause(moment/2), t.changePlan(ctx, projects, 2*initialLimit), t.hold)
}

// changePlan changes a plan and calls Refresh, which must succeed.
func (t *trial) changePlan(ctx context.Context, limit string, most int64) func() error {
	return func() error {
		return t.setPlan(ctx, history.Plan{Limit: limit, Max: most}, func() error { return t.refresh(ctx, limit, history.Owners()) })
	}
}

// setPlan waits for the database if it is down, writes the plan, and returns the error of refresh.
func (t *trial) setPlan(ctx context.Context, plan history.Plan, refresh func() error) (err error) {
	plan.Change, err = span(func() error { return await(func() error { return t.db.SetMax(ctx, plan.Limit, plan.Max) }) })
	if err == nil {
		if err = refresh(); err == nil {
			plan.Refreshed, plan.Change.To = true, time.Now()
		}
	}
	t.note(func(h *history.History) { h.Plans = append(h.Plans, plan) })
	return err
}

var errNoRefresh = errors.New("no Refresh")

// tryPlan changes a plan among other faults. If Refresh is left out or fails, it holds after RefreshEvery.
func tryPlan(limit string, most int64, withRefresh bool) heldFault {
	return func(ctx context.Context, t *trial, _ func() error) error {
		err := t.setPlan(ctx, history.Plan{Limit: limit, Max: most}, func() error {
			if !withRefresh || t.refresh(ctx, limit, history.Owners()) != nil {
				return errNoRefresh
			}
			return nil
		})
		if errors.Is(err, errNoRefresh) {
			return nil
		}
		return err
	}
}

// refresh leaves the other limits' counters alone, or it would mend what the faults did to them.
func (t *trial) refresh(ctx context.Context, limit string, owners []history.Owner) error {
	began := time.Now()
	defer t.note(func(h *history.History) {
		h.Recounts = append(h.Recounts, history.Recount{Span: history.Span{From: began, To: time.Now()}, Tenant: history.All})
	})
	return t.administer(ctx, limit, owners, func(limits *rediscaps.CountLimiter, _ history.Owner, request rediscaps.Request) error {
		return limits.Refresh(ctx, request)
	})
}

// administer calls do once for each of the owners' counters, side by side, from a process that is no worker
// and knows only the one limit.
func (t *trial) administer(ctx context.Context, limit string, owners []history.Owner, do worker.AdminCall) error {
	cfg := t.workerConfig()
	cfg.Setup.Limits = slices.DeleteFunc(slices.Clone(cfg.Setup.Limits), func(l rediscaps.Limit) bool { return l.Name != limit })
	byCounter := make(map[history.Counter]history.Owner)
	for _, owner := range owners {
		byCounter[owner.Counter(cfg.Setup.Limits[0])] = owner
	}
	return worker.Administer(ctx, cfg, t.db, slices.Collect(maps.Values(byCounter)), do)
}

// following has the workers follow an order for a while. Setting it to its zero value takes it back.
func following[T any](field func(*worker.Orders) *T, value T) heldFault {
	return func(_ context.Context, t *trial, hold func() error) error {
		set := func(value T) func() error {
			return func() error { return t.amendOrders(func(o *worker.Orders) { *field(o) = value }) }
		}
		return inOrder(set(value), hold, set(*new(T)))
	}
}

func breakCounter(how worker.CounterFault) heldFault {
	broken := following(func(o *worker.Orders) *worker.CounterFault { return &o.Counter }, how)
	return func(ctx context.Context, t *trial, hold func() error) error {
		return t.outage(history.Outage{Failure: history.CounterDown}, func() error { return broken(ctx, t, hold) })
	}
}

// emptyIdleTenants leaves them with counters that say so, which a later fault can make too low.
func emptyIdleTenants(ctx context.Context, t *trial, _ func() error) error {
	// Other faults may make any of this fail, and no guarantee rests on it.
	for tenant := history.BusyTenants; tenant < history.Tenants; tenant++ {
		_, _ = t.db.DeleteSome(ctx, tenant, math.MaxInt32)
	}
	for _, limit := range t.history.Limits {
		if history.IsCap(limit) && !limit.Global {
			_ = t.refresh(ctx, limit.Name, history.IdleOwners())
		}
	}
	return nil
}

func stopPostgres(ctx context.Context, t *trial, hold func() error) error {
	return t.sufferFor(hold, history.Outage{Failure: history.DatabaseDown}, t.databaseDown, t.databaseUp(ctx))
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
