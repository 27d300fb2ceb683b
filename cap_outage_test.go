package rediscaps_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// startWithRealLease returns a process, and the time for which it keeps an interrupted
// create's slot. That is short where it passes in real time.
func (g *gateway) startWithRealLease() (*process, time.Duration) {
	kept := lease / 10
	if !g.local {
		kept /= 10
	}
	return g.start(leaseOf(10 * kept)), kept
}

// timeOut runs a create that gives up waiting for its database.
func (p *process) timeOut(req rediscaps.Request) {
	p.shop.t.Helper()
	err := p.Do(context.Background(), req, func(context.Context) error { return context.DeadlineExceeded })
	require.ErrorIs(p.shop.t, err, context.DeadlineExceeded)
}

func TestAnInterruptedCreateKeepsItsSlotUntilItsWriteHasLanded(t *testing.T) {
	t.Parallel()
	failWith := func(failure error) func(*process, func()) error {
		return func(p *process, send func()) error {
			return p.Do(context.Background(), acme, func(context.Context) error { send(); return failure })
		}
	}
	for name, create := range map[string]func(p *process, send func()) error{
		"a context error": failWith(fmt.Errorf("insert: %w", context.Canceled)),
		"a timeout":       failWith(&net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}),
		"a hang-up": func(p *process, send func()) error {
			return p.hangUp(acme, func(context.Context) error { send(); return errDatabase })
		},
		"Cancel with a context that has ended": func(p *process, send func()) error {
			r, err := p.Reserve(context.Background(), acme)
			if err != nil {
				return err
			}
			send()
			return r.Cancel(endedContext())
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, []rediscaps.Limit{projects(1)}, func(t *testing.T, g *gateway) {
				p, kept := g.startWithRealLease()
				var (
					inserts sync.WaitGroup
					err     error
				)
				for range 5 {
					err = create(p, func() { inserts.Go(func() { time.Sleep(kept / 10); g.table.Insert(acme) }) })
				}
				inserts.Wait()
				require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
				assert.EqualValues(t, 1, g.table.Total("acme"))
			})
		})
	}
}

func TestARequestThatLacksOnlyAnInterruptedCreatesSlotWaitsForIt(t *testing.T) {
	t.Parallel()
	for name, limits := range map[string][]rediscaps.Limit{
		"alone":                   {projects(1)},
		"Global and among others": {hourly(9), jobsAtOnce(1), capNamed("all", 1), asGlobal(projects(1))},
	} {
		t.Run(name, func(t *testing.T) {
			eachStore(t, limits, func(t *testing.T, g *gateway) {
				p, kept := g.startWithRealLease()
				other := p
				if !g.local {
					other, _ = g.startWithRealLease()
				}
				for _, ask := range []func(){
					func() { assert.EqualValues(t, 1, other.available(acme)) },
					func() { other.mustCreate(acme, 1) },
				} {
					start := time.Now()
					p.timeOut(acme)
					ask()
					assert.GreaterOrEqual(t, time.Since(start), kept-2*time.Millisecond) // Redis rounds.
				}
			})
		})
	}
}

func TestAnInterruptedCreateHoldsUpNobodyElse(t *testing.T) {
	t.Parallel()
	onLocalStore(t, []rediscaps.Limit{projects(3), jobsAtOnce(4)}, func(t *testing.T, g *gateway) {
		p, kept := g.startWithRealLease()
		start := time.Now()
		require.ErrorIs(t, p.Do(t.Context(), acme.N(3), func(context.Context) error { return errDatabase }), errDatabase)
		p.timeOut(acme)
		p.mustCreate(acme.N(2).NFor("jobs", 4), 1)
		p.mustRefuse(acme.N(2))
		assert.Zero(t, time.Since(start))

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, p.Do(ctx, acme, g.table.Create(acme)), context.DeadlineExceeded)
		assert.Equal(t, time.Second, time.Since(start))
		p.mustCreate(acme, 1)
		assert.InDelta(t, kept, time.Since(start), float64(kept/10))
	})
}

func TestAnInterruptedCreateKeepsItsSlotInAnOutageAndWithPrefetch(t *testing.T) {
	t.Parallel()
	for name, prefetch := range map[string]time.Duration{"in an outage": 0, "with Prefetch": time.Second} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, projects(200))
			p := s.start(leaseOf(lease/10), func(cfg *rediscaps.CountConfig) { cfg.Prefetch = prefetch })
			p.setDown(prefetch == 0)
			p.mustCreate(acme, 50)
			p.timeOut(acme)
			landed := time.AfterFunc(lease/300, func() { s.table.Insert(acme) })
			defer landed.Stop()
			p.mustRefuse(acme.N(150))
			p.mustCreate(acme.N(149), 1)
		})
	}
}

func TestAnInterruptedCreatesSlotComesFreeThoughItsProcessHasGone(t *testing.T) {
	t.Parallel()
	g := newGateway(t, projects(1))
	gone, p := g.start(), g.start()
	gone.timeOut(acme)
	gone.setDown(true)
	require.ErrorIs(t, p.create(acme.Wait(time.Millisecond)), rediscaps.ErrLimitExceeded)
	g.advance(gatewayLease / 10)
	p.mustCreate(acme, 1)
}

func TestAnInterruptedCreatesSlotComesFreeUnderAStillClock(t *testing.T) {
	t.Parallel()
	const kept = 300 * time.Millisecond
	rdb, table := capstest.NewRedis(t), capstest.NewTable()
	rdb.SetTime(midJanuary)
	start := func() *process {
		limiter, err := rediscaps.NewCountLimiter(rdb.Client, rediscaps.CountConfig{
			Limits: []rediscaps.Limit{projects(1)}, Counter: table.Counter, Lease: 10 * kept, Timeout: patience,
		})
		require.NoError(t, err)
		return &process{CountLimiter: limiter, shop: &shop{server: &server{t: t}, table: table}}
	}
	p, other := start(), start()
	for _, ask := range []func(){
		func() { assert.EqualValues(t, 1, other.available(acme)) },
		func() { assert.EqualValues(t, 1, p.available(acme)) },
		func() { other.mustCreate(acme, 1) },
	} {
		var failed time.Time
		require.Error(t, p.Do(t.Context(), acme, func(context.Context) error {
			failed = time.Now()
			return context.DeadlineExceeded
		}))
		ask()
		assert.GreaterOrEqual(t, time.Since(failed), kept)
	}
	p.mustRefuse(acme)
}

func TestAProcessThatHasSeenAnOutageTrustsNoCountFromBeforeItsEnd(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{
		"a cap":               splitBy(projects(100), "kind"),
		"a Global cap":        asGlobal(splitBy(projects(100), "kind")),
		"a budget that opens": asFailOpen(splitBy(rediscaps.Limit{Namespace: "shop", Name: "budget", Max: 100, Period: rediscaps.Year}, "kind")),
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, limit)
			withTable := func(cfg *rediscaps.CountConfig) { cfg.SpentFunc = s.table.Spent }
			exits, p := s.start(withTable), s.start(withTable)
			var requests []rediscaps.Request // On a Cluster some are on another server than the one that p missed.
			for i := range 6 {
				requests = append(requests, rediscaps.For(fmt.Sprint("tenant ", i)).With("kind", fmt.Sprint(i)))
				assert.EqualValues(t, 100, p.available(requests[i]))
			}
			exits.setDown(true)
			p.setDown(true)
			p.mustCreate(acme.With("kind", "another"), 1)
			for _, req := range requests {
				exits.mustCreate(req.N(50), 2)
			}
			p.setDown(false)

			for i, req := range requests {
				if i%2 == 0 {
					assert.Zero(t, p.available(req))
				}
				p.mustRefuse(req)
			}
			eventually(t, "a new count is trusted", func() bool {
				calls := s.table.Calls()
				return p.create(requests[0]) != nil && s.table.Calls() == calls
			})
		})
	}
}

func TestACountFromBeforeAnOutageDoesNotStandInForACounterThatFails(t *testing.T) {
	t.Parallel()
	s := newShop(t, projects(100))
	exits, p := s.start(), s.start()
	assert.EqualValues(t, 100, p.available(acme))
	exits.setDown(true)
	p.setDown(true)
	exits.mustCreate(acme.N(100), 1)
	p.available(acme) // A read is enough to see the outage.
	p.setDown(false)
	s.table.SetError(errDatabase)
	require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable)
}

// crowd is creates that stay in flight until its gate opens.
type crowd struct {
	*gate
	wait func() error

	mu            sync.Mutex
	running, most int
	errs          []error
}

// startCrowd returns once each of n creates has met the outage, and the given number are running.
func (p *process) startCrowd(n, running int) *crowd {
	t, c := p.shop.t, &crowd{gate: newGate(p.shop.t)}
	t.Helper()
	add := func(n int) int {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.running += n
		c.most = max(c.most, c.running)
		return c.running
	}
	c.wait = background(t, func() error {
		c.errs = together(n, func(int) error {
			return p.Do(context.Background(), acme, func(context.Context) error {
				add(1)
				defer add(-1)
				c.pass()
				p.shop.table.Insert(acme)
				return nil
			})
		})
		return errors.Join(c.errs...)
	})
	eventually(t, "the crowd has come", func() bool {
		return len(p.events.of(rediscaps.OpReserve, rediscaps.OutcomeFallback)) >= n && add(0) >= running
	})
	return c
}

func TestInAnOutageAProcessHasASixteenthOfTheRoomInFlight(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		limits       []rediscaps.Limit
		rows, atOnce int
	}{
		"a cap":          {[]rediscaps.Limit{projects(160)}, 0, 10},
		"what is left":   {[]rediscaps.Limit{projects(1000)}, 920, 5},
		"a Global cap":   {[]rediscaps.Limit{capNamed("all", 1e6), asGlobal(projects(160))}, 0, 10},
		"the tighter":    {[]rediscaps.Limit{capNamed("all", 320), projects(64), asShadow(capNamed("trial", 1))}, 0, 4},
		"never below 1":  {[]rediscaps.Limit{projects(15)}, 0, 1},
		"never too many": {[]rediscaps.Limit{projects(32)}, 0, 2},
	} {
		t.Run(name, func(t *testing.T) {
			g := newGateway(t, c.limits...)
			g.table.Insert(acme.N(int64(c.rows)))
			p := g.start()
			room := p.available(acme)
			p.setDown(true)
			crowd := p.startCrowd(50, c.atOnce)
			crowd.open()
			_ = crowd.wait()
			assert.Equal(t, c.atOnce, crowd.most)
			assert.EqualValues(t, min(50, room), granted(t, crowd.errs), "the others take their turn")
			assert.Empty(t, p.overruns())
		})
	}
}

func TestInAnOutageANestedCreateGetsItsTurnAfterATenthOfTheLease(t *testing.T) {
	t.Parallel()
	const turn = 100 * time.Millisecond
	s := newShop(t, projects(160))
	p := s.start(leaseOf(10 * turn))
	p.setDown(true)
	start := time.Now()
	require.NoError(t, background(t, func() error {
		return p.Do(t.Context(), acme.N(50), func(context.Context) error { // One request may be more than the share.
			s.table.Insert(acme.N(50))
			return p.create(acme)
		})
	})())
	assert.GreaterOrEqual(t, time.Since(start), turn)
}

func TestAWaitForATurnEndsWithItsContextOrWithTheTurnBeforeIt(t *testing.T) {
	t.Parallel()
	g := newGateway(t, projects(10))
	p := g.start()
	p.setDown(true)
	first := p.mustReserve(acme)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := p.Reserve(ctx, acme)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	p.mustCreate(rediscaps.For("other"), 1)

	next := background(t, func() error { return p.create(acme) })
	require.NoError(t, first.Cancel(t.Context()))
	require.NoError(t, next())
}

func TestProcessesInAnOutagePassACapByLittleAndTellOfEachCreate(t *testing.T) {
	t.Parallel()
	g := newGateway(t, projects(32))
	g.table.Insert(acme.N(30))
	var (
		processes []*process
		crowds    []*crowd
	)
	for range 4 {
		p := g.start()
		p.setDown(true)
		processes, crowds = append(processes, p), append(crowds, p.startCrowd(10, 1))
	}
	g.table.Insert(acme.N(2)) // A fifth process takes the rest.
	told := 0
	for i, c := range crowds {
		c.open()
		require.ErrorIs(t, c.wait(), rediscaps.ErrLimitExceeded)
		told += len(processes[i].overruns())
	}
	assert.EqualValues(t, 32+4, g.table.Total("acme"))
	assert.Equal(t, 4, told)
}

func TestReleaseIsAMistakeWhereThereCanBeNoCap(t *testing.T) {
	t.Parallel()
	eachStore(t, append(tokenLimits(9), jobsAtOnce(9)), func(t *testing.T, g *gateway) {
		err := g.start(withCounter(nil)).Release(t.Context(), acme)
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, "Counter")
		assert.NoError(t, g.start().Release(t.Context(), acme), "SetLimits may give this one a cap")
	})
}
