package worker

import (
	"context"
	"encoding/gob"
	"encoding/json"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/truth"
)

type worker struct {
	Config
	db     truth.DB
	limits limiter
	cache  cache
	orders atomic.Pointer[Orders]
	rows   atomic.Int64
	stalls stallWatch

	bulkDeletes bool

	reporting sync.Mutex
	reports   *gob.Encoder
}

// Serve is the worker's side: it works until its standard input is closed.
func Serve(ctx context.Context) (err error) {
	w := &worker{reports: gob.NewEncoder(os.Stdout)}
	input := json.NewDecoder(os.Stdin)
	if err := input.Decode(&w.Config); err != nil {
		return err
	}
	w.orders.Store(&w.FirstOrders)
	if w.bulkDeletes = w.Setup.Prefetch > 0; w.NoPrefetch {
		w.Setup.Prefetch = 0
	}
	if w.db, err = truth.Open(ctx, w.Postgres); err != nil {
		return err
	}
	client := w.Redis.Connect()
	if w.Naive {
		w.limits, w.cache = naiveLimiter{w.db, w.Setup.Limits[0]}, naiveCache{client}
	} else if w.limits, w.cache, err = w.openLibrary(ctx, client); err != nil {
		return err
	}
	w.report(Report{})

	var stopped atomic.Bool
	var loops sync.WaitGroup
	for _, job := range []struct {
		callers int
		pause   time.Duration
		do      func(context.Context)
	}{
		{history.Callers, 10 * time.Millisecond, w.create},
		{1, 50 * time.Millisecond, w.delete},
		{3, 8 * time.Millisecond, w.read},
		{1, 30 * time.Millisecond, w.write},
		{1, 10 * time.Millisecond, w.noteStall},
	} {
		for range job.callers {
			loops.Go(func() {
				for !stopped.Load() {
					job.do(ctx)
					time.Sleep(rand.N(2 * job.pause))
				}
			})
		}
	}
	for orders := new(Orders); input.Decode(orders) == nil; orders = new(Orders) {
		w.orders.Store(orders)
	}
	stopped.Store(true)
	loops.Wait()
	return w.limits.drain(ctx)
}

// report is unbuffered, so that a killed worker loses only the calls that it had not finished.
func (w *worker) report(r Report) {
	w.reporting.Lock()
	defer w.reporting.Unlock()
	if err := w.reports.Encode(r); err != nil {
		panic(err)
	}
}

func (w *worker) reach(step Step) {
	if w.orders.Load().DieAt == step {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}

func (w *worker) begin(tenant history.Tenant) history.Call {
	return history.Call{Worker: w.ID, Tenant: tenant, Span: history.Span{From: time.Now()}}
}

func end(call *history.Call, err error) {
	call.To = time.Now()
	if err != nil {
		call.Err = err.Error()
	}
}

func oneIn(n int) bool { return rand.N(n) == 0 }
