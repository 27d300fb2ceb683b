package quota_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// waitingContext tells when a request has begun to wait on it.
type waitingContext struct {
	context.Context //nolint:containedctx // it is a context
	waits           func()
}

func (c waitingContext) Done() <-chan struct{} {
	c.waits()
	return c.Context.Done()
}

// startWaiter returns once Do is waiting for something.
func startWaiter(ctx context.Context, p *rig.Process, req rediscaps.Request, work func()) (result func() error) {
	waiting := make(chan struct{})
	result = rig.Background(p.Shop.T, func() error {
		return p.Do(waitingContext{ctx, sync.OnceFunc(func() { close(waiting) })}, req, func(context.Context) error {
			work()
			return nil
		})
	})
	rig.Receive(p.Shop.T, waiting)
	return result
}

// waitedFor returns how long a create took under synctest, and its error.
func waitedFor(p *rig.Process, req rediscaps.Request) (time.Duration, error) {
	start := time.Now()
	err := p.Create(req)
	return time.Since(start), err
}

func TestAWaitEndsWhenTimeBringsRoom(t *testing.T) {
	t.Parallel()
	daily := rig.TokenBudget(1)
	daily.Period = rediscaps.Day
	for want, limit := range map[time.Duration]rediscaps.Limit{
		time.Hour: rig.Hourly(1), time.Hour + slidingBucket: rig.SlidingHour(1), 12 * time.Hour: daily,
	} {
		rig.OnLocalStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
			p, req := g.Start(), rig.Acme.NFor(limit.Name, 1)
			p.MustCreate(req, 1)

			waited, err := waitedFor(p, req.Wait(want-time.Second))
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
			assert.Zero(t, waited, "waiting cannot help")

			waited, err = waitedFor(p, req.Wait(want))
			require.NoError(t, err, limit.Name)
			assert.Equal(t, want, waited)
		})
	}
}

func TestAWaitThatCannotHelpIsRefusedAtOnce(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.Projects(3), rig.JobsAtOnce(2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		waited, err := waitedFor(p, rig.Acme.N(3).Wait(time.Hour))
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		assert.Zero(t, waited, "it can never fit")

		p.MustCreate(rig.Acme, 3)
		waited, err = waitedFor(p, rig.Acme.Wait(time.Hour))
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		assert.Zero(t, waited, "the cap is full, with nothing in flight")
	})
}

func TestAWaitHoldsNothingAndEndsWithTheUsualRefusal(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, append(rig.TokenLimits(9), rig.Projects(9), rig.AsGlobal(rig.JobsAtOnce(1))), func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustReserve(rig.AcmeTokens(1))
		before := p.Taken(rig.Acme)
		time.AfterFunc(time.Second+time.Microsecond, func() { assert.Equal(t, before, p.Taken(rig.Acme)) })

		waited, err := waitedFor(p, rig.AcmeTokens(1).Wait(time.Minute))
		assert.Equal(t, time.Minute, waited)
		assert.Equal(t, p.Create(rig.AcmeTokens(1)), err)
		assert.Len(t, p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeRefused), 2, "one for each call")
	})
}

func TestAWaitEndsAtOnceWhenWorkInThisProcessDoes(t *testing.T) {
	t.Parallel()
	for _, limit := range append(rig.TokenLimits(1), rig.Projects(1), rig.JobsAtOnce(1)) {
		rig.OnLocalStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *rig.Gateway) {
			p, req := g.Start(), rig.Acme.NFor(limit.Name, 1)
			r := p.MustReserve(req)
			time.AfterFunc(1234*time.Millisecond, func() {
				assert.NoError(t, errors.Join(r.Report(limit.Name, 0), r.Cancel(t.Context())))
			})
			waited, err := waitedFor(p, req.Wait(2*time.Hour))
			require.NoError(t, err)
			assert.Equal(t, 1234*time.Millisecond, waited, limit.Name)
		})
	}
}

func TestAWaitEndsWithItsContext(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.JobsAtOnce(1)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		p.MustReserve(rig.Acme)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		for _, err := range rig.Together(3, func(int) error { return p.Do(ctx, rig.Acme.Wait(time.Minute), g.Table.Create(rig.Acme)) }) {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(err))
		}
		assert.Equal(t, rig.MidJanuary.Add(time.Second), g.Now())
	})
}

func TestAWaiterMovesToTheCounterThatRefusesItNext(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.Hourly(2), rig.JobsAtOnce(1)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		r := p.MustReserve(rig.Acme)
		time.AfterFunc(time.Second, func() {
			assert.NoError(t, errors.Join(p.Spend(t.Context(), rig.Acme.NFor("jobs", 0)), r.Commit(t.Context())))
		})
		waited, err := waitedFor(p, rig.Acme.Wait(2*time.Hour))
		require.NoError(t, err)
		assert.Equal(t, time.Hour, waited)
	})
}

func TestOnlyTheFirstOfAThousandWaitersAsksRedis(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.JobsAtOnce(1))
	p, req := g.Start(), rig.Acme.Wait(time.Hour)
	running := p.MustReserve(rig.Acme)
	p.Once("reserve", func(send func() error) error { return send() })
	secondAsk := p.HoldBefore("reserve")
	var order, wantOrder []int
	var mu sync.Mutex
	note := func(i int) func() {
		return func() {
			mu.Lock()
			defer mu.Unlock()
			order = append(order, i)
		}
	}
	staying := []func() error{startWaiter(t.Context(), p, req, func() {})}
	secondAsk.Await()

	assert.Empty(t, p.During(func() {
		ctx, leave := context.WithCancel(t.Context())
		var leaving []func() error
		for i := range 1000 {
			if i%20 == 0 {
				staying, wantOrder = append(staying, startWaiter(t.Context(), p, req, note(i))), append(wantOrder, i)
			} else {
				leaving = append(leaving, startWaiter(ctx, p, req, note(i)))
			}
		}
		leave()
		for _, result := range leaving {
			require.ErrorIs(t, result(), context.Canceled)
		}
	}))

	secondAsk.Open()
	require.ErrorIs(t, p.Create(rig.Acme.N(2).Wait(time.Hour)), rediscaps.ErrLimitExceeded, "what can never fit does not queue")
	require.NoError(t, running.Commit(t.Context()))
	for _, result := range staying {
		require.NoError(t, result())
	}
	assert.Equal(t, wantOrder, order)
}

func TestWaitersInTwoProcessesAllRunAndNeverTooMany(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.JobsAtOnce(3))
	processes := []*rig.Process{g.Start(), g.Start(rig.Unobserved)}
	var running atomic.Int32
	errs := rig.Together(60, func(i int) error {
		p := processes[i%2]
		return p.Do(t.Context(), rig.Acme.Wait(time.Hour), func(ctx context.Context) error {
			defer running.Add(-1)
			assert.LessOrEqual(t, running.Add(1), int32(3))
			return p.Client.Ping(ctx).Err() // It takes a while.
		})
	})
	require.NoError(t, errors.Join(errs...))
	assert.EqualValues(t, 3, processes[0].MustAvailable(rig.Acme))
}

func TestWaitersLeaveNoSlotIdle(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.JobsAtOnce(3)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		require.NoError(t, errors.Join(rig.Together(60, func(int) error {
			return p.Do(t.Context(), rig.Acme.Wait(time.Minute), func(context.Context) error {
				time.Sleep(50 * time.Millisecond)
				return nil
			})
		})...))
		assert.Equal(t, time.Second, g.Now().Sub(rig.MidJanuary))
	})
}

func TestAWaiterBehindALargerOneAsksOnceAtItsDeadline(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.JobsAtOnce(2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		running := p.MustReserve(rig.Acme)
		large := rig.Background(t, func() error { return p.Create(rig.Acme.N(2).Wait(time.Hour)) })
		g.Advance(time.Second)
		waited, err := waitedFor(p, rig.Acme.Wait(time.Minute))
		require.NoError(t, err)
		assert.Equal(t, time.Minute, waited)
		require.NoError(t, errors.Join(running.Commit(t.Context()), large()))
	})
}

func TestSpendsThatWaitArePacedByTheLimit(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.SlidingHour(2)}, func(t *testing.T, g *rig.Gateway) {
		p := g.Start()
		assert.Equal(t, 6, rig.Granted(t, rig.Together(9, func(int) error { return p.Spend(t.Context(), rig.Acme.Wait(3*time.Hour)) })))
		assert.Equal(t, 2*(time.Hour+slidingBucket), g.Now().Sub(rig.MidJanuary), "the rest are refused once waiting cannot help")
	})
}

func TestWaitersShareRoundTripsOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	const waiters = 200
	for _, limit := range rig.FiveKinds(waiters) {
		t.Run(limit.Name, func(t *testing.T) {
			g := rig.NewGateway(t, limit)
			p := g.Start(rig.Unobserved)
			full := p.MustReserve(rig.Acme.NFor(limit.Name, waiters))
			p.Once("reserve", func(send func() error) error { return send() })
			secondAsk := p.HoldBefore("reserve")
			var results []func() error
			for i := range waiters {
				results = append(results, startWaiter(t.Context(), p, rig.Acme.NFor(limit.Name, 1).Wait(2*time.Hour), func() {}))
				if i == 0 {
					secondAsk.Await()
					p.Client.AddHook(rig.AroundTrips(func(_ []redis.Cmder, send func() error) error {
						time.Sleep(10 * time.Millisecond) // Redis is this far away.
						return send()
					}))
				}
			}

			secondAsk.Open()
			trips := p.During(func() {
				if !limit.Concurrent {
					require.NoError(t, full.Report(limit.Name, 0))
				}
				require.NoError(t, full.Cancel(t.Context()))
				for _, result := range results {
					require.NoError(t, result())
				}
			})
			assert.Less(t, len(slices.DeleteFunc(trips, func(steps []string) bool { return !slices.Contains(steps, "reserve") })), waiters/2)
		})
	}
}

func TestAWaiterIsNotHeldUpByTheSlowCounterOfAnother(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		limits      []rediscaps.Limit
		slow, quick rediscaps.Request
	}{
		"tenant": {[]rediscaps.Limit{rig.Projects(99), rig.AsGlobal(rig.JobsAtOnce(1))}, rediscaps.For("globex"), rig.Acme},
		"user":   {[]rediscaps.Limit{rig.SplitBy(rig.Projects(99), "user"), rig.JobsAtOnce(1)}, rig.Acme.With("user", "bo"), rig.Acme.With("user", "ann")},
	} {
		t.Run(name, func(t *testing.T) {
			rig.OnLocalStore(t, tc.limits, func(t *testing.T, g *rig.Gateway) {
				p := g.Start()
				running := p.MustReserve(tc.quick)
				wait := func(req rediscaps.Request) func() error {
					defer synctest.Wait()
					return rig.Background(t, func() error { return p.Create(req.Wait(time.Hour)) })
				}
				results := []func() error{wait(tc.quick)}
				for range 50 {
					results = append(results, wait(tc.slow))
				}
				count := g.HoldCount()
				time.AfterFunc(3*time.Second, count.Open)
				last := wait(tc.quick)

				require.NoError(t, running.Commit(t.Context()))
				require.NoError(t, last())
				assert.Less(t, g.Now().Sub(rig.MidJanuary), 100*time.Millisecond)
				count.Await()
				for _, result := range results {
					require.NoError(t, result())
				}
			})
		})
	}
}

func TestWaitersBehindASlowCounterKeepTheirOrder(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.Projects(99), rig.AsGlobal(rig.JobsAtOnce(1))}, func(t *testing.T, g *rig.Gateway) {
		p, globex := g.Start(), rediscaps.For("globex")
		running := p.MustReserve(rig.Acme)
		order := make(chan int, 20)
		for i := range cap(order) {
			req := globex
			if i == 0 {
				req = rig.Acme
			}
			go func() {
				assert.NoError(t, p.Do(t.Context(), req.Wait(time.Hour), func(context.Context) error {
					order <- i
					time.Sleep(time.Millisecond)
					return nil
				}))
			}()
			synctest.Wait()
		}
		time.AfterFunc(3*time.Second, g.HoldCount().Open)
		require.NoError(t, running.Commit(t.Context()))
		for i := range cap(order) {
			assert.Equal(t, i, <-order)
		}
		g.Advance(time.Second)
	})
}

// Whatever is in the way lasts for minutes, which is longer than the test's patience.
func TestAWaitBoundsEveryWaitForRoom(t *testing.T) {
	t.Parallel()
	behindBlock := func(g *rig.Gateway) (*rig.Process, rediscaps.Request) {
		holder := g.Start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = 2 * time.Minute })
		holder.MustCreate(rig.Acme, 2)
		rig.Eventually(g.T, "a block", func() bool { return len(holder.Events.Of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })
		return g.Start(), rig.Acme.N(998)
	}
	for name, tc := range map[string]struct {
		limit  rediscaps.Limit
		hinder func(*rig.Gateway) (*rig.Process, rediscaps.Request)
	}{
		"a cap's block":    {rig.Projects(1000), behindBlock},
		"a window's block": {rig.Hourly(1000), behindBlock},
		"an interrupted create": {rig.Projects(1), func(g *rig.Gateway) (*rig.Process, rediscaps.Request) {
			err := g.Start().Do(g.T.Context(), rig.Acme, func(context.Context) error { return context.DeadlineExceeded })
			require.ErrorIs(g.T, err, context.DeadlineExceeded)
			return g.Start(), rig.Acme
		}},
		"the turns of an outage": {rig.Projects(16), func(g *rig.Gateway) (*rig.Process, rediscaps.Request) {
			p := g.Start()
			p.SetDown(true)
			p.MustReserve(rig.Acme)
			return p, rig.Acme
		}},
	} {
		t.Run(name, func(t *testing.T) {
			p, req := tc.hinder(rig.NewGateway(t, tc.limit))
			const wait = 50 * time.Millisecond
			start := time.Now()
			err := rig.Background(t, func() error { return p.Create(req.Wait(wait)) })()
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
			assert.GreaterOrEqual(t, time.Since(start), wait)

			// On a busy machine a deadline can pass before the first answer.
			for _, left := range []time.Duration{4 * wait, time.Second, 5 * time.Second} {
				ctx, cancel := context.WithTimeout(t.Context(), left)
				err = p.Do(ctx, req.Wait(time.Hour), p.Shop.Table.Create(req))
				cancel()
				require.ErrorIs(t, err, context.DeadlineExceeded)
				if errors.Is(err, rediscaps.ErrLimitExceeded) {
					break
				}
			}
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		})
	}
}
