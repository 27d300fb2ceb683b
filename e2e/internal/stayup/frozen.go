package stayup

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/internal/history"
	"github.com/rediscaps/rediscaps/e2e/internal/rig"
	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/child"
)

const (
	callerDeadline = 50 * time.Millisecond
	callersPerUse  = 16
)

// waits collects how long calls take around a freeze.
type waits struct {
	known                   atomic.Bool // Redis has been frozen for longer than the timeout
	any, withDeadline, late peak[time.Duration]
	lateCalls, failures     atomic.Int64

	stall      peak[time.Duration] // how late the machine woke a sleeper, which no library can help
	goroutines peak[int]
}

func frozenFor(length time.Duration) func(context.Context, *redisproc.Server, *redis.Client) ([]Figure, error) {
	return func(ctx context.Context, server *redisproc.Server, client *redis.Client) ([]Figure, error) {
		s, err := openStores(client, time.Minute)
		if err != nil {
			return nil, err
		}
		strict, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: limits("strict"), Counter: countNothing, RequireRedis: true})
		if err != nil {
			return nil, err
		}
		write := func(ctx context.Context, tenant string) error { return s.cache.Set(ctx, tenant, "other", tenant) }
		needRedis := []use{stores{counts: strict}.create, write}

		var w waits
		var callers sync.WaitGroup
		running, stop := context.WithCancel(ctx)
		defer callers.Wait()
		defer stop()
		callers.Go(func() { w.watch(running) })
		for i := range callersPerUse {
			for _, u := range []use{s.create, s.checkSize, s.read} {
				callers.Go(func() { w.call(running, u, i%4 == 0, false) })
			}
			for _, u := range needRedis {
				callers.Go(func() { w.call(running, u, i%4 == 0, true) })
			}
		}
		time.Sleep(time.Second)

		heap, goroutines := rig.LiveHeap(), runtime.NumGoroutine()
		if err := server.Freeze(); err != nil {
			return nil, err
		}
		time.Sleep(2 * history.Timeout)
		w.known.Store(true)
		time.Sleep(length - 2*history.Timeout)
		w.known.Store(false)
		heap = rig.LiveHeap() - heap
		if w.lateCalls.Load() == 0 {
			return nil, errors.New("no call was made during the freeze")
		}

		slack := 100*time.Millisecond + 2*w.stall.get()
		figures := []Figure{
			atMost("longest call", w.any.get(), history.Timeout+slack),
			atMost(fmt.Sprintf("longest call with a deadline of %v", callerDeadline), w.withDeadline.get(), callerDeadline+slack),
			atMost(fmt.Sprintf("longest of the %d later calls in %v", w.lateCalls.Load(), length), w.late.get(), slack),
			atMost("calls that failed though they can do without Redis", w.failures.Load(), 0),
			atMost("goroutines added", w.goroutines.get()-goroutines, 300),
			atMost("heap added, KiB", heap>>10, 8<<10),
		}
		back, err := thaw(ctx, server, needRedis)
		return append(figures, atMost("return of service", back, history.Recovery)), err
	}
}

// call uses a store until running ends.
func (w *waits) call(running context.Context, u use, hurried, needsRedis bool) {
	timeout, longest := time.Hour, &w.any
	if hurried {
		timeout, longest = callerDeadline, &w.withDeadline
	}
	for running.Err() == nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(running), timeout)
		late, start := w.known.Load(), time.Now()
		err := u(ctx, rig.Tenant(rand.N(1000)))
		took := time.Since(start)
		cancel()

		longest.observe(took)
		if late {
			w.late.observe(took)
			w.lateCalls.Add(1)
		}
		if err != nil && !hurried && !needsRedis {
			w.failures.Add(1)
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (w *waits) watch(running context.Context) {
	for running.Err() == nil {
		start := time.Now()
		time.Sleep(time.Millisecond)
		w.stall.observe(time.Since(start))
		w.goroutines.observe(runtime.NumGoroutine())
	}
}

// thaw resumes the server and returns the time until each of the uses has succeeded.
func thaw(ctx context.Context, server *redisproc.Server, uses []use) (time.Duration, error) {
	start := time.Now()
	err := server.Thaw()
	for _, u := range uses {
		err = errors.Join(err, child.Await(time.Minute, func() error { return u(ctx, rig.Tenant(0)) }))
	}
	return time.Since(start), err
}
