package main

// What another process sees of the workers' counters.

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
)

// read returns what Counters says of one limit for each of the owners' counters.
func (t *trial) read(ctx context.Context, limit string, owners []history.Owner, final bool) (readings []history.Reading, err error) {
	var mu sync.Mutex
	err = t.administer(ctx, limit, owners, func(limits *rediscaps.CountLimiter, owner history.Owner, request rediscaps.Request) error {
		from := time.Now()
		counters, err := limits.Counters(ctx, request)
		mu.Lock()
		defer mu.Unlock()
		for _, c := range counters {
			readings = append(readings, history.Reading{
				Span: history.Span{From: from, To: time.Now()}, Owner: owner, Limit: limit, Used: c.Used, Reserved: c.Reserved, Final: final,
			})
		}
		return err
	})
	return readings, err
}

// readFinalNumbers reads every counter once the workers have exited.
func (t *trial) readFinalNumbers(ctx context.Context) error {
	if t.habits.Naive {
		return nil
	}
	for _, limit := range t.history.Limits {
		if !history.IsSum(limit) && !limit.Concurrent && t.history.Prefetch == 0 {
			continue
		}
		if err := await(func() error {
			readings, err := t.read(ctx, limit.Name, history.Owners(), true)
			t.history.Readings = append(t.history.Readings, readings...)
			return err
		}); err != nil {
			return err
		}
		if history.IsBudget(limit) {
			if err := await(func() error { return t.readRefreshed(ctx, limit.Name) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// readRefreshed reads a budget after a recount, which finds the rows that dead processes never reported.
// It fails until their estimates have left, which takes Lease.
func (t *trial) readRefreshed(ctx context.Context, limit string) error {
	if err := t.refresh(ctx, limit, history.Owners()); err != nil {
		return err
	}
	readings, err := t.read(ctx, limit, history.Owners(), true)
	if i := slices.IndexFunc(readings, func(r history.Reading) bool { return r.Reserved > 0 }); i >= 0 {
		return fmt.Errorf("an estimate never came back: %+v", readings[i])
	}
	for _, r := range readings {
		r.Refreshed = true
		t.history.Readings = append(t.history.Readings, r)
	}
	return err
}
