package rediscaps_test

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
func startWaiter(ctx context.Context, p *process, req rediscaps.Request, work func()) (result func() error) {
	waiting := make(chan struct{})
	result = background(p.shop.t, func() error {
		return p.Do(waitingContext{ctx, sync.OnceFunc(func() { close(waiting) })}, req, func(context.Context) error {
			work()
			return nil
		})
	})
	receive(p.shop.t, waiting)
	return result
}

// waitedFor returns how long a create took under synctest, and its error.
func waitedFor(p *process, req rediscaps.Request) (time.Duration, error) {
	start := time.Now()
	err := p.create(req)
	return time.Since(start), err
}

func TestAWaitEndsWhenTimeBringsRoom(t *testing.T) {
	t.Parallel()
	daily := tokenBudget(1)
	daily.Period = rediscaps.Day
	for want, limit := range map[time.Duration]rediscaps.Limit{
		time.Hour: hourly(1), time.Hour + slidingBucket: slidingHour(1), 12 * time.Hour: daily,
	} {
		onLocalStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
			p, req := g.start(), acme.NFor(limit.Name, 1)
			p.mustCreate(req, 1)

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
	onLocalStore(t, []rediscaps.Limit{projects(3), jobsAtOnce(2)}, func(t *testing.T, g *gateway) {
		p := g.start()
		waited, err := waitedFor(p, acme.N(3).Wait(time.Hour))
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		assert.Zero(t, waited, "it can never fit")

		p.mustCreate(acme, 3)
		waited, err = waitedFor(p, acme.Wait(time.Hour))
		require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		assert.Zero(t, waited, "the cap is full, with nothing in flight")
	})
}

func TestAWaitHoldsNothingAndEndsWithTheUsualRefusal(t *testing.T) {
	t.Parallel()
	onLocalStore(t, append(tokenLimits(9), projects(9), asGlobal(jobsAtOnce(1))), func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustReserve(acmeTokens(1))
		before := p.taken(acme)
		time.AfterFunc(time.Second+time.Microsecond, func() { assert.Equal(t, before, p.taken(acme)) })

		waited, err := waitedFor(p, acmeTokens(1).Wait(time.Minute))
		assert.Equal(t, time.Minute, waited)
		assert.Equal(t, p.create(acmeTokens(1)), err)
		assert.Len(t, p.events.of(rediscaps.OpReserve, rediscaps.OutcomeRefused), 2, "one for each call")
	})
}

func TestAWaitEndsAtOnceWhenWorkInThisProcessDoes(t *testing.T) {
	t.Parallel()
	for _, limit := range append(tokenLimits(1), projects(1), jobsAtOnce(1)) {
		onLocalStore(t, []rediscaps.Limit{limit}, func(t *testing.T, g *gateway) {
			p, req := g.start(), acme.NFor(limit.Name, 1)
			r := p.mustReserve(req)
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
	onLocalStore(t, []rediscaps.Limit{jobsAtOnce(1)}, func(t *testing.T, g *gateway) {
		p := g.start()
		p.mustReserve(acme)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		for _, err := range together(3, func(int) error { return p.Do(ctx, acme.Wait(time.Minute), g.table.Create(acme)) }) {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, http.StatusTooManyRequests, rediscaps.StatusCode(err))
		}
		assert.Equal(t, midJanuary.Add(time.Second), g.now())
	})
}

func TestAWaiterMovesToTheCounterThatRefusesItNext(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{hourly(2), jobsAtOnce(1)}, func(t *testing.T, g *gateway) {
		p := g.start()
		r := p.mustReserve(acme)
		time.AfterFunc(time.Second, func() {
			assert.NoError(t, errors.Join(p.Spend(t.Context(), acme.NFor("jobs", 0)), r.Commit(t.Context())))
		})
		waited, err := waitedFor(p, acme.Wait(2*time.Hour))
		require.NoError(t, err)
		assert.Equal(t, time.Hour, waited)
	})
}

func TestOnlyTheFirstOfAThousandWaitersAsksRedis(t *testing.T) {
	t.Parallel()
	g := newGateway(t, jobsAtOnce(1))
	p, req := g.start(), acme.Wait(time.Hour)
	running := p.mustReserve(acme)
	p.once("reserve", func(send func() error) error { return send() })
	secondAsk := p.holdBefore("reserve")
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
	secondAsk.await()

	assert.Empty(t, p.during(func() {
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

	secondAsk.open()
	require.ErrorIs(t, p.create(acme.N(2).Wait(time.Hour)), rediscaps.ErrLimitExceeded, "what can never fit does not queue")
	require.NoError(t, running.Commit(t.Context()))
	for _, result := range staying {
		require.NoError(t, result())
	}
	assert.Equal(t, wantOrder, order)
}

func TestWaitersInTwoProcessesAllRunAndNeverTooMany(t *testing.T) {
	t.Parallel()
	g := newGateway(t, jobsAtOnce(3))
	processes := []*process{g.start(), g.start(unobserved)}
	var running atomic.Int32
	errs := together(60, func(i int) error {
		p := processes[i%2]
		return p.Do(t.Context(), acme.Wait(time.Hour), func(ctx context.Context) error {
			defer running.Add(-1)
			assert.LessOrEqual(t, running.Add(1), int32(3))
			return p.client.Ping(ctx).Err() // It takes a while.
		})
	})
	require.NoError(t, errors.Join(errs...))
	assert.EqualValues(t, 3, processes[0].available(acme))
}

func TestWaitersLeaveNoSlotIdle(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{jobsAtOnce(3)}, func(t *testing.T, g *gateway) {
		p := g.start()
		require.NoError(t, errors.Join(together(60, func(int) error {
			return p.Do(t.Context(), acme.Wait(time.Minute), func(context.Context) error {
				time.Sleep(50 * time.Millisecond)
				return nil
			})
		})...))
		assert.Equal(t, time.Second, g.now().Sub(midJanuary))
	})
}

func TestAWaiterBehindALargerOneAsksOnceAtItsDeadline(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{jobsAtOnce(2)}, func(t *testing.T, g *gateway) {
		p := g.start()
		running := p.mustReserve(acme)
		large := background(t, func() error { return p.create(acme.N(2).Wait(time.Hour)) })
		g.advance(time.Second)
		waited, err := waitedFor(p, acme.Wait(time.Minute))
		require.NoError(t, err)
		assert.Equal(t, time.Minute, waited)
		require.NoError(t, errors.Join(running.Commit(t.Context()), large()))
	})
}

func TestSpendsThatWaitArePacedByTheLimit(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{slidingHour(2)}, func(t *testing.T, g *gateway) {
		p := g.start()
		assert.Equal(t, 6, granted(t, together(9, func(int) error { return p.Spend(t.Context(), acme.Wait(3*time.Hour)) })))
		assert.Equal(t, 2*(time.Hour+slidingBucket), g.now().Sub(midJanuary), "the rest are refused once waiting cannot help")
	})
}

func TestWaitersShareRoundTripsOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	const waiters = 200
	for _, limit := range fiveKinds(waiters) {
		t.Run(limit.Name, func(t *testing.T) {
			g := newGateway(t, limit)
			p := g.start(unobserved)
			full := p.mustReserve(acme.NFor(limit.Name, waiters))
			p.once("reserve", func(send func() error) error { return send() })
			secondAsk := p.holdBefore("reserve")
			var results []func() error
			for i := range waiters {
				results = append(results, startWaiter(t.Context(), p, acme.NFor(limit.Name, 1).Wait(2*time.Hour), func() {}))
				if i == 0 {
					secondAsk.await()
					p.client.AddHook(aroundTrips(func(_ []redis.Cmder, send func() error) error {
						time.Sleep(10 * time.Millisecond) // Redis is this far away.
						return send()
					}))
				}
			}

			secondAsk.open()
			trips := p.during(func() {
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
		"tenant": {[]rediscaps.Limit{projects(99), asGlobal(jobsAtOnce(1))}, rediscaps.For("globex"), acme},
		"user":   {[]rediscaps.Limit{splitBy(projects(99), "user"), jobsAtOnce(1)}, acme.With("user", "bo"), acme.With("user", "ann")},
	} {
		t.Run(name, func(t *testing.T) {
			onLocalStore(t, tc.limits, func(t *testing.T, g *gateway) {
				p := g.start()
				running := p.mustReserve(tc.quick)
				wait := func(req rediscaps.Request) func() error {
					defer synctest.Wait()
					return background(t, func() error { return p.create(req.Wait(time.Hour)) })
				}
				results := []func() error{wait(tc.quick)}
				for range 50 {
					results = append(results, wait(tc.slow))
				}
				count := g.holdCount()
				time.AfterFunc(3*time.Second, count.open)
				last := wait(tc.quick)

				require.NoError(t, running.Commit(t.Context()))
				require.NoError(t, last())
				assert.Less(t, g.now().Sub(midJanuary), 100*time.Millisecond)
				count.await()
				for _, result := range results {
					require.NoError(t, result())
				}
			})
		})
	}
}

func TestWaitersBehindASlowCounterKeepTheirOrder(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{projects(99), asGlobal(jobsAtOnce(1))}, func(t *testing.T, g *gateway) {
		p, globex := g.start(), rediscaps.For("globex")
		running := p.mustReserve(acme)
		order := make(chan int, 20)
		for i := range cap(order) {
			req := globex
			if i == 0 {
				req = acme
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
		time.AfterFunc(3*time.Second, g.holdCount().open)
		require.NoError(t, running.Commit(t.Context()))
		for i := range cap(order) {
			assert.Equal(t, i, <-order)
		}
		g.advance(time.Second)
	})
}

// Whatever is in the way lasts for minutes, which is longer than the test's patience.
func TestAWaitBoundsEveryWaitForRoom(t *testing.T) {
	t.Parallel()
	behindBlock := func(g *gateway) (*process, rediscaps.Request) {
		holder := g.start(func(cfg *rediscaps.CountConfig) { cfg.Prefetch = 2 * time.Minute })
		holder.mustCreate(acme, 2)
		eventually(g.t, "a block", func() bool { return len(holder.events.of(rediscaps.OpPrefetch, rediscaps.OutcomeOK)) > 0 })
		return g.start(), acme.N(998)
	}
	for name, tc := range map[string]struct {
		limit  rediscaps.Limit
		hinder func(*gateway) (*process, rediscaps.Request)
	}{
		"a cap's block":    {projects(1000), behindBlock},
		"a window's block": {hourly(1000), behindBlock},
		"an interrupted create": {projects(1), func(g *gateway) (*process, rediscaps.Request) {
			err := g.start().Do(g.t.Context(), acme, func(context.Context) error { return context.DeadlineExceeded })
			require.ErrorIs(g.t, err, context.DeadlineExceeded)
			return g.start(), acme
		}},
		"the turns of an outage": {projects(16), func(g *gateway) (*process, rediscaps.Request) {
			p := g.start()
			p.setDown(true)
			p.mustReserve(acme)
			return p, acme
		}},
	} {
		t.Run(name, func(t *testing.T) {
			p, req := tc.hinder(newGateway(t, tc.limit))
			const wait = 50 * time.Millisecond
			start := time.Now()
			err := background(t, func() error { return p.create(req.Wait(wait)) })()
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
			assert.GreaterOrEqual(t, time.Since(start), wait)

			ctx, cancel := context.WithTimeout(t.Context(), 10*wait)
			defer cancel()
			err = p.Do(ctx, req.Wait(time.Hour), p.shop.table.Create(req))
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		})
	}
}
