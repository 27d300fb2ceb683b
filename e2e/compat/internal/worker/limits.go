package worker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/rediscaps/rediscaps"
)

var request = rediscaps.For(tenant).With("region", "eu west")

// LimiterSetup is the argument of StartLimiter.
type LimiterSetup struct {
	Config  []byte // the plain fields of a CountConfig, as JSON
	MaxFunc bool   // the limit is that in PlanKey
}

// StartLimiter makes the limiter. A setting that this release lacks is an error.
func (w *Worker) StartLimiter(setup LimiterSetup, _ *None) (err error) {
	cfg := rediscaps.CountConfig{Counter: w.countRows, Timeout: Patience, CallbackTimeout: Patience}
	decoder := json.NewDecoder(bytes.NewReader(setup.Config))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&cfg); err != nil {
		return err
	}
	if setup.MaxFunc {
		cfg.MaxFunc = func(ctx context.Context, _ rediscaps.Key, _ rediscaps.Limit) (int64, error) {
			return w.client.Get(ctx, PlanKey).Int64()
		}
	}
	w.limiter, err = rediscaps.NewCountLimiter(w.client, cfg)
	return err
}

func (w *Worker) countRows(ctx context.Context, _ rediscaps.Key) (int64, error) {
	rows, err := w.client.Get(ctx, RowsKey).Int64()
	return rows, errors.Join(err, w.pauseIfAsked(ctx))
}

func (w *Worker) insertRow(ctx context.Context) error { return w.client.Incr(ctx, RowsKey).Err() }

// race runs try n times at once, and counts the runs that were not refused.
func race(n int, try func(context.Context) error) (granted int, err error) {
	var all sync.WaitGroup
	var refused atomic.Int64
	errs := make([]error, n)
	for i := range n {
		all.Go(func() {
			if err := try(context.Background()); errors.Is(err, rediscaps.ErrLimitExceeded) {
				refused.Add(1)
			} else {
				errs[i] = err
			}
		})
	}
	all.Wait()
	return n - int(refused.Load()), errors.Join(errs...)
}

// Create tries n creates at once.
func (w *Worker) Create(n int, granted *int) (err error) {
	*granted, err = race(n, func(ctx context.Context) error { return w.limiter.Do(ctx, request, w.insertRow) })
	return err
}

// Reserve tries n reservations at once, and holds those that it gets.
func (w *Worker) Reserve(n int, granted *int) (err error) {
	*granted, err = race(n, func(ctx context.Context) error {
		reservation, err := w.limiter.Reserve(ctx, request)
		if err == nil {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.held = append(w.held, reservation)
		}
		return err
	})
	return err
}

func (w *Worker) eachHeld(step func(*rediscaps.Reservation, context.Context) error) (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, reservation := range w.held {
		err = errors.Join(err, step(reservation, context.Background()))
	}
	return err
}

// Extend renews the leases of the held reservations.
func (w *Worker) Extend(None, *None) error { return w.eachHeld((*rediscaps.Reservation).Extend) }

// Cancel cancels the held reservations.
func (w *Worker) Cancel(None, *None) error { return w.eachHeld((*rediscaps.Reservation).Cancel) }

// Commit inserts a row for each held reservation, and commits it.
func (w *Worker) Commit(None, *None) error {
	return w.eachHeld(func(reservation *rediscaps.Reservation, ctx context.Context) error {
		return errors.Join(w.insertRow(ctx), reservation.Commit(ctx))
	})
}

// Release deletes n rows, and tells the limiter.
func (w *Worker) Release(n int64, _ *None) error {
	ctx := context.Background()
	return errors.Join(w.client.DecrBy(ctx, RowsKey, n).Err(), w.limiter.Release(ctx, request.N(n)))
}

// Refresh recounts.
func (w *Worker) Refresh(None, *None) error { return w.limiter.Refresh(context.Background(), request) }

// Usage is the reply of Read and List.
type Usage struct{ Max, Used, Reserved int64 }

// Read returns the numbers of each counter.
func (w *Worker) Read(_ None, usage *[]Usage) error {
	counters, err := w.limiter.Counters(context.Background(), request)
	for _, c := range counters {
		*usage = append(*usage, Usage{Max: c.Max, Used: c.Used, Reserved: c.Reserved})
	}
	return err
}

// List returns the numbers of each counter that the limiter finds in Redis.
func (w *Worker) List(_ None, usage *[]Usage) error {
	for c, err := range w.limiter.List(context.Background()) {
		if err != nil {
			return err
		}
		*usage = append(*usage, Usage{Max: c.Max, Used: c.Used, Reserved: c.Reserved})
	}
	return nil
}

// Reset resets the counter of a limit that has no variables.
func (w *Worker) Reset(limit string, _ *None) error {
	return w.limiter.Reset(context.Background(), rediscaps.Key{Namespace: "shop", Limit: limit, Tenant: tenant})
}
