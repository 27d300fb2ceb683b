package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

const (
	workers      = 3
	initialLimit = 10
	patience     = 20 * time.Second // for anything that should take a few seconds
	moment       = 300 * time.Millisecond
)

// trial is one scenario being run.
type trial struct {
	scenario
	*deployment
	postgres *postgres.Server
	db       truth.DB
	length   time.Duration // of a fault

	workers []*worker.Process
	proxies []*proxy.Proxy // one for each worker, if the scenario is proxied
	lastID  history.Worker
	healed  time.Time

	recording sync.Mutex // guards the calls in history
	history   history.History
}

// run puts the deployment under load, breaks it, lets it recover, and then fills every tenant.
// An error means that the trial could not be carried out.
func (t *trial) run(ctx context.Context) (_ *result, err error) {
	if t.deployment, err = t.deploy(); err != nil {
		return nil, err
	}
	defer t.stop()
	if err := t.postgres.Up(ctx); err != nil {
		return nil, err
	}
	if t.db, err = truth.Open(ctx, t.postgres.Addr); err != nil {
		return nil, err
	}
	defer t.db.Close()
	if err := t.db.Reset(ctx, initialLimit); err != nil {
		return nil, err
	}
	t.history.Plans = []history.Plan{{Max: initialLimit}}

	ctx, killWorkers := context.WithCancel(ctx)
	defer killWorkers()
	for range workers {
		if err := t.addWorker(ctx); err != nil {
			return nil, err
		}
	}
	time.Sleep(2 * moment)
	if err := t.fault(ctx, t); err != nil {
		return nil, err
	}
	if t.healed.IsZero() {
		t.healed = time.Now()
	}

	r := &result{}
	r.recovery, r.recovered = t.awaitRecovery(ctx)
	time.Sleep(moment)
	if err := t.fill(ctx); err != nil {
		return nil, err
	}
	for _, w := range t.workers {
		if err := w.Stop(); err != nil {
			return nil, err
		}
	}
	if t.history.Changes, err = t.db.Changes(ctx); err != nil {
		return nil, err
	}
	r.judge(t)
	return r, nil
}

func (t *trial) addWorker(ctx context.Context) error {
	t.lastID++
	cfg := worker.Config{Habits: t.habits, ID: t.lastID, Redis: t.reach, Postgres: t.postgres.Addr}
	if t.proxied {
		p, err := proxy.Start(ctx, t.server().Addr)
		if err != nil {
			return err
		}
		t.proxies = append(t.proxies, p)
		cfg.Redis.Addrs = []string{p.Addr}
	}
	w, err := worker.Start(ctx, cfg, t.record)
	if err == nil {
		t.workers = append(t.workers, w)
	}
	return err
}

func (t *trial) record(r worker.Report) {
	t.recording.Lock()
	defer t.recording.Unlock()
	switch {
	case r.Create != nil:
		t.history.Creates = append(t.history.Creates, r.Create)
	case r.Read != nil:
		t.history.Reads = append(t.history.Reads, r.Read)
	case r.Invalidation != nil:
		t.history.Invalidations = append(t.history.Invalidations, r.Invalidation)
	}
}

// soFar returns the history as it stands, while the workers go on.
func (t *trial) soFar() *history.History {
	t.recording.Lock()
	defer t.recording.Unlock()
	return new(t.history)
}

func (t *trial) order(orders worker.Orders) error {
	for _, w := range t.workers {
		if err := w.Order(orders); err != nil {
			return fmt.Errorf("worker %d has died: %w", w.ID, err)
		}
	}
	return nil
}

var errNotYet = errors.New("not yet")

func (t *trial) awaitRecovery(ctx context.Context) (took time.Duration, ok bool) {
	var ids []history.Worker
	for _, w := range t.workers {
		ids = append(ids, w.ID)
	}
	for deadline := time.Now().Add(patience); !ok && ctx.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
		took, ok = judge.Recovered(t.soFar(), ids, t.healed)
	}
	return took, ok
}

// fill stops the deletes and lets every tenant take what it can get. A counter that was left too low
// now admits too many, and one that was left too high withholds slots.
func (t *trial) fill(ctx context.Context) error {
	if err := t.order(worker.Orders{NoDeletes: true}); err != nil {
		return err
	}
	// The idle tenants wait until what an outage admitted no longer excuses anything.
	h := t.soFar()
	for _, c := range h.Creates {
		if c.Fallback && c.Outcome == history.Granted && c.Tenant >= history.BusyTenants {
			time.Sleep(time.Until(judge.TellsRedisBy(h, c)))
		}
	}
	if err := t.order(worker.Orders{NoDeletes: true, AllTenants: true}); err != nil {
		return err
	}

	// Whatever is still empty at the deadline is the judge's to report.
	var fullSince time.Time
	_ = child.Await(history.Lease+history.RecheckAfter+history.Recovery+t.habits.CallbackTimeout, func() error {
		if withRoom, err := t.db.TenantsWithRoom(ctx); err != nil || withRoom > 0 || fullSince.IsZero() {
			fullSince = time.Now()
		}
		if time.Since(fullSince) < moment {
			return errNotYet
		}
		return nil
	})
	return t.order(worker.Orders{NoDeletes: true})
}
