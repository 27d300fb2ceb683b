package main

import (
	"context"
	"errors"
	"log"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/judge"
	"github.com/rediscaps/rediscaps/e2e/internal/postgres"
	"github.com/rediscaps/rediscaps/e2e/internal/proxy"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
	"github.com/rediscaps/rediscaps/e2e/internal/worker"
)

const (
	initialLimit = 10
	patience     = time.Minute // for anything that should take a few seconds
	moment       = 300 * time.Millisecond
)

// trial is one scenario being run.
type trial struct {
	scenario
	*deployment
	postgres *postgres.Server
	db       truth.DB
	length   time.Duration // of a fault
	verbose  bool

	proxies []*proxy.Proxy // one for each worker, if the scenario is proxied
	story   string         // what happened, to print with a failure

	ordering sync.Mutex // guards the next two
	workers  [workers]*worker.Process
	orders   worker.Orders

	recording  sync.Mutex // guards the rest, while workers or overlapping faults add to it
	history    history.History
	unfinished map[int64]*history.Create // granted, by row
	healed     time.Time
}

// run puts the deployment under load, breaks it, lets it recover, and then fills every tenant.
// An error means that the trial could not be carried out.
func (t *trial) run(ctx context.Context) (_ *result, err error) {
	t.announce("start")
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
	if t.history.Setup = t.setup; t.setup.Limits == nil {
		t.history.Setup = oneCap
	}
	if err := t.db.Reset(ctx, t.history.Limits); err != nil {
		return nil, err
	}
	t.unfinished = make(map[int64]*history.Create)

	ctx, killWorkers := context.WithCancel(ctx)
	defer killWorkers()
	if err := t.startWorkers(ctx); err != nil {
		return nil, err
	}
	time.Sleep(2 * moment)
	t.note(func(h *history.History) { h.Start = time.Now() })
	t.announce("fault")
	if err := t.fault(ctx, t); err != nil {
		return nil, err
	}
	if t.healed.IsZero() {
		t.healed = time.Now()
	}

	t.announce("recovery")
	r := &result{}
	r.recovery, r.recovered = t.awaitRecovery(ctx)
	time.Sleep(moment)
	t.announce("fill")
	if err := t.fill(ctx); err != nil {
		return nil, err
	}
	t.announce("judge")
	for _, w := range t.workers {
		if err := w.Stop(); err != nil {
			return nil, err
		}
	}
	t.history.Creates = slices.AppendSeq(t.history.Creates, maps.Values(t.unfinished))
	if t.history.Changes, err = t.db.Changes(ctx); err != nil {
		return nil, err
	}
	if t.history.Runs, err = t.db.Runs(ctx); err != nil {
		return nil, err
	}
	if err := t.readFinalNumbers(ctx); err != nil {
		return nil, err
	}
	r.judge(t)
	return r, nil
}

func (t *trial) announce(phase string) {
	if t.verbose {
		log.Printf("%s: %s", t.name, phase)
	}
}

// note adds to the history.
func (t *trial) note(add func(*history.History)) {
	t.recording.Lock()
	defer t.recording.Unlock()
	add(&t.history)
}

// soFar returns the history as it stands, while the workers go on.
func (t *trial) soFar() *history.History {
	t.recording.Lock()
	defer t.recording.Unlock()
	return new(t.history)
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

// recoveryAllowed is how long service may take to return. Where a fault orphans a recount, callers wait
// until its time is up. After faults that overlap, they may first have waited for one that failed.
func (t *trial) recoveryAllowed() time.Duration {
	if t.overlapping {
		return history.Recovery + 2*t.habits.CallbackTimeout + history.RecheckAfter
	}
	return history.Recovery + t.habits.CallbackTimeout
}

// fill stops the deletes and lets every tenant take what it can get. A counter that was left too low
// now admits too many, and one that was left too high withholds slots.
func (t *trial) fill(ctx context.Context) error {
	if !t.history.Has(func(l rediscaps.Limit) bool { return (history.IsCap(l) || history.IsSum(l)) && l.Max < history.Roomy }) {
		return nil
	}
	if err := t.order(worker.Orders{NoDeletes: true}); err != nil {
		return err
	}
	// The idle tenants wait until what an outage admitted no longer excuses anything. If a worker
	// never reaches Redis again, the judge reports that.
	_ = await(func() error {
		h := t.soFar()
		deliveries := judge.NewDeliveries(h)
		if slices.ContainsFunc(h.Creates, func(c *history.Create) bool {
			alive := t.worker(int(c.Worker-1)%workers).ID == c.Worker
			return c.Fallback && c.Outcome == history.Granted && c.Tenant >= history.BusyTenants && alive && deliveries.OfCreate(c).After(time.Now())
		}) {
			time.Sleep(moment)
			return errNotYet
		}
		return nil
	})
	if err := t.order(worker.Orders{NoDeletes: true, AllTenants: true}); err != nil {
		return err
	}

	t.awaitFull(ctx)
	return t.order(worker.Orders{NoDeletes: true})
}

// awaitFull waits until every owner has asked often enough to take what room there is. It counts
// refusals, so it waits for a slow machine. Whatever is still empty then is the judge's to report.
func (t *trial) awaitFull(ctx context.Context) {
	var room int64
	since := time.Now()
	for deadline := since.Add(3 * patience); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(moment / 3) {
		rows, err := t.db.Owners(ctx)
		h := t.soFar()
		if now := judge.Room(h, rows); err != nil || now != room {
			room, since = now, time.Now()
		}
		due := since
		if room > 0 {
			due = since.Add(history.Lease + history.RecheckAfter + t.recoveryAllowed())
		}
		if judge.Exhausted(h, due) {
			return
		}
	}
}
