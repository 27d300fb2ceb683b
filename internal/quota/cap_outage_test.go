package quota_test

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
	"github.com/rediscaps/rediscaps/internal/rig"
)

// timeToLand is how long a slot is kept where a write must land meanwhile, in real
// time and on a busy machine.
const timeToLand = 2 * time.Second

// startKeeping returns a process that keeps an interrupted create's slot for the given time.
func startKeeping(g *rig.Gateway, kept time.Duration) *rig.Process {
	return g.Start(rig.LeaseOf(10 * kept))
}

// timeOut runs a create that gives up waiting for its database.
func timeOut(p *rig.Process, req rediscaps.Request) {
	p.Shop.T.Helper()
	err := p.Do(context.Background(), req, func(context.Context) error { return context.DeadlineExceeded })
	require.ErrorIs(p.Shop.T, err, context.DeadlineExceeded)
}

func TestAnInterruptedCreateKeepsItsSlotUntilItsWriteHasLanded(t *testing.T) {
	t.Parallel()
	failWith := func(failure error) func(*rig.Process, func()) error {
		return func(p *rig.Process, send func()) error {
			return p.Do(context.Background(), rig.Acme, func(context.Context) error { send(); return failure })
		}
	}
	for name, create := range map[string]func(p *rig.Process, send func()) error{
		"a context error": failWith(fmt.Errorf("insert: %w", context.Canceled)),
		"a timeout":       failWith(&net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}),
		"a hang-up": func(p *rig.Process, send func()) error {
			return hangUp(p, rig.Acme, func(context.Context) error { send(); return rig.ErrDatabase })
		},
		"Cancel with a context that has ended": func(p *rig.Process, send func()) error {
			r, err := p.Reserve(context.Background(), rig.Acme)
			if err != nil {
				return err
			}
			send()
			return r.Cancel(endedContext())
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			rig.EachStore(t, []rediscaps.Limit{rig.Projects(1)}, func(t *testing.T, g *rig.Gateway) {
				p := startKeeping(g, timeToLand)
				var (
					inserts sync.WaitGroup
					err     error
				)
				for range 5 {
					err = create(p, func() { inserts.Go(func() { time.Sleep(timeToLand / 10); g.Table.Insert(rig.Acme) }) })
				}
				inserts.Wait()
				require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
				assert.EqualValues(t, 1, g.Table.Total("acme"))
			})
		})
	}
}

func TestARequestThatLacksOnlyAnInterruptedCreatesSlotWaitsForIt(t *testing.T) {
	t.Parallel()
	for name, limits := range map[string][]rediscaps.Limit{
		"alone":                   {rig.Projects(1)},
		"Global and among others": {rig.Hourly(9), rig.JobsAtOnce(1), rig.CapNamed("all", 1), rig.AsGlobal(rig.Projects(1))},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachStore(t, limits, func(t *testing.T, g *rig.Gateway) {
				const kept = 300 * time.Millisecond
				p := startKeeping(g, kept)
				other := p
				if !g.Local {
					other = startKeeping(g, kept)
				}
				for _, ask := range []func(){
					func() { assert.EqualValues(t, 1, other.MustAvailable(rig.Acme)) },
					func() { other.MustCreate(rig.Acme, 1) },
				} {
					start := time.Now()
					timeOut(p, rig.Acme)
					ask()
					assert.GreaterOrEqual(t, time.Since(start), kept-2*time.Millisecond) // Redis rounds.
				}
			})
		})
	}
}

func TestAnInterruptedCreateHoldsUpNobodyElse(t *testing.T) {
	t.Parallel()
	rig.OnLocalStore(t, []rediscaps.Limit{rig.Projects(3), rig.JobsAtOnce(4)}, func(t *testing.T, g *rig.Gateway) {
		const kept = rig.Lease / 10
		p := startKeeping(g, kept)
		start := time.Now()
		require.ErrorIs(t, p.Do(t.Context(), rig.Acme.N(3), func(context.Context) error { return rig.ErrDatabase }), rig.ErrDatabase)
		timeOut(p, rig.Acme)
		p.MustCreate(rig.Acme.N(2).NFor("jobs", 4), 1)
		p.MustRefuse(rig.Acme.N(2))
		assert.Zero(t, time.Since(start))

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, p.Do(ctx, rig.Acme, g.Table.Create(rig.Acme)), context.DeadlineExceeded)
		assert.Equal(t, time.Second, time.Since(start))
		p.MustCreate(rig.Acme, 1)
		assert.InDelta(t, kept, time.Since(start), float64(kept/10))
	})
}

func TestAnInterruptedCreateKeepsItsSlotInAnOutageAndWithPrefetch(t *testing.T) {
	t.Parallel()
	for name, prefetch := range map[string]time.Duration{"in an outage": 0, "with Prefetch": time.Second} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := rig.NewShop(t, rig.Projects(200))
			p := s.Start(rig.LeaseOf(10*timeToLand), func(cfg *rediscaps.CountConfig) { cfg.Prefetch = prefetch })
			p.SetDown(prefetch == 0)
			p.MustCreate(rig.Acme, 50)
			timeOut(p, rig.Acme)
			landed := time.AfterFunc(timeToLand/10, func() { s.Table.Insert(rig.Acme) })
			defer landed.Stop()
			p.MustRefuse(rig.Acme.N(150))
			p.MustCreate(rig.Acme.N(149), 1)
		})
	}
}

func TestAnInterruptedCreatesSlotComesFreeThoughItsProcessHasGone(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.Projects(1))
	gone, p := g.Start(), g.Start()
	timeOut(gone, rig.Acme)
	gone.SetDown(true)
	require.ErrorIs(t, p.Create(rig.Acme.Wait(time.Millisecond)), rediscaps.ErrLimitExceeded)
	g.Advance(rig.GatewayLease / 10)
	p.MustCreate(rig.Acme, 1)
}

func TestAnInterruptedCreatesSlotComesFreeUnderAStillClock(t *testing.T) {
	t.Parallel()
	const kept = 300 * time.Millisecond
	rdb, table := capstest.NewRedis(t), capstest.NewTable()
	rdb.SetTime(rig.MidJanuary)
	start := func() *rig.Process {
		limiter, err := rediscaps.NewCountLimiter(rdb.Client, rediscaps.CountConfig{
			Limits: []rediscaps.Limit{rig.Projects(1)}, Counter: table.Counter, Lease: 10 * kept, Timeout: rig.Patience,
		})
		require.NoError(t, err)
		return &rig.Process{CountLimiter: limiter, Shop: &rig.Shop{Server: &rig.Server{T: t}, Table: table}}
	}
	p, other := start(), start()
	for _, ask := range []func(){
		func() { assert.EqualValues(t, 1, other.MustAvailable(rig.Acme)) },
		func() { assert.EqualValues(t, 1, p.MustAvailable(rig.Acme)) },
		func() { other.MustCreate(rig.Acme, 1) },
	} {
		var failed time.Time
		require.Error(t, p.Do(t.Context(), rig.Acme, func(context.Context) error {
			failed = time.Now()
			return context.DeadlineExceeded
		}))
		ask()
		assert.GreaterOrEqual(t, time.Since(failed), kept)
	}
	p.MustRefuse(rig.Acme)
}

func TestAProcessThatHasSeenAnOutageTrustsNoCountFromBeforeItsEnd(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{
		"a cap":               rig.SplitBy(rig.Projects(100), "kind"),
		"a Global cap":        rig.AsGlobal(rig.SplitBy(rig.Projects(100), "kind")),
		"a budget that opens": rig.AsFailOpen(rig.SplitBy(rediscaps.Limit{Namespace: "shop", Name: "budget", Max: 100, Period: rediscaps.Year}, "kind")),
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, limit)
			withTable := func(cfg *rediscaps.CountConfig) { cfg.SpentFunc = s.Table.Spent }
			exits, p := s.Start(withTable), s.Start(withTable)
			var requests []rediscaps.Request // On a Cluster some are on another server than the one that p missed.
			for i := range 6 {
				requests = append(requests, rediscaps.For(fmt.Sprint("tenant ", i)).With("kind", fmt.Sprint(i)))
				assert.EqualValues(t, 100, p.MustAvailable(requests[i]))
			}
			exits.SetDown(true)
			p.SetDown(true)
			p.MustCreate(rig.Acme.With("kind", "another"), 1)
			for _, req := range requests {
				exits.MustCreate(req.N(50), 2)
			}
			p.SetDown(false)

			for i, req := range requests {
				if i%2 == 0 {
					assert.Zero(t, p.MustAvailable(req))
				}
				p.MustRefuse(req)
			}
			rig.Eventually(t, "a new count is trusted", func() bool {
				calls := s.Table.Calls()
				return p.Create(requests[0]) != nil && s.Table.Calls() == calls
			})
		})
	}
}

func TestACountFromBeforeAnOutageDoesNotStandInForACounterThatFails(t *testing.T) {
	t.Parallel()
	s := rig.NewShop(t, rig.Projects(100))
	exits, p := s.Start(), s.Start()
	assert.EqualValues(t, 100, p.MustAvailable(rig.Acme))
	exits.SetDown(true)
	p.SetDown(true)
	exits.MustCreate(rig.Acme.N(100), 1)
	p.MustAvailable(rig.Acme) // A read is enough to see the outage.
	p.SetDown(false)
	s.Table.SetError(rig.ErrDatabase)
	require.ErrorIs(t, p.Create(rig.Acme), rediscaps.ErrUnavailable)
}

// crowd is creates that stay in flight until its gate opens.
type crowd struct {
	*rig.Gate
	wait func() error

	mu            sync.Mutex
	running, most int
	errs          []error
}

// startCrowd returns once each of n creates has met the outage, and the given number are running.
func startCrowd(p *rig.Process, n, running int) *crowd {
	t, c := p.Shop.T, &crowd{Gate: rig.NewGate(p.Shop.T)}
	t.Helper()
	add := func(n int) int {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.running += n
		c.most = max(c.most, c.running)
		return c.running
	}
	c.wait = rig.Background(t, func() error {
		c.errs = rig.Together(n, func(int) error {
			return p.Do(context.Background(), rig.Acme, func(context.Context) error {
				add(1)
				defer add(-1)
				c.Pass()
				p.Shop.Table.Insert(rig.Acme)
				return nil
			})
		})
		return errors.Join(c.errs...)
	})
	rig.Eventually(t, "the crowd has come", func() bool {
		return len(p.Events.Of(rediscaps.OpReserve, rediscaps.OutcomeFallback)) >= n && add(0) >= running
	})
	return c
}

func TestInAnOutageAProcessHasASixteenthOfTheRoomInFlight(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		limits       []rediscaps.Limit
		rows, atOnce int
	}{
		"a cap":          {[]rediscaps.Limit{rig.Projects(160)}, 0, 10},
		"what is left":   {[]rediscaps.Limit{rig.Projects(1000)}, 920, 5},
		"a Global cap":   {[]rediscaps.Limit{rig.CapNamed("all", 1e6), rig.AsGlobal(rig.Projects(160))}, 0, 10},
		"the tighter":    {[]rediscaps.Limit{rig.CapNamed("all", 320), rig.Projects(64), rig.AsShadow(rig.CapNamed("trial", 1))}, 0, 4},
		"never below 1":  {[]rediscaps.Limit{rig.Projects(15)}, 0, 1},
		"never too many": {[]rediscaps.Limit{rig.Projects(32)}, 0, 2},
	} {
		t.Run(name, func(t *testing.T) {
			g := rig.NewGateway(t, c.limits...)
			g.Table.Insert(rig.Acme.N(int64(c.rows)))
			p := g.Start()
			room := p.MustAvailable(rig.Acme)
			p.SetDown(true)
			crowd := startCrowd(p, 50, c.atOnce)
			crowd.Open()
			_ = crowd.wait()
			assert.Equal(t, c.atOnce, crowd.most)
			assert.EqualValues(t, min(50, room), rig.Granted(t, crowd.errs), "the others take their turn")
			assert.Empty(t, p.Overruns())
		})
	}
}

func TestInAnOutageANestedCreateGetsItsTurnAfterATenthOfTheLease(t *testing.T) {
	t.Parallel()
	const turn = 100 * time.Millisecond
	s := rig.NewShop(t, rig.Projects(160))
	p := s.Start(rig.LeaseOf(10 * turn))
	p.SetDown(true)
	start := time.Now()
	require.NoError(t, rig.Background(t, func() error {
		return p.Do(t.Context(), rig.Acme.N(50), func(context.Context) error { // One request may be more than the share.
			s.Table.Insert(rig.Acme.N(50))
			return p.Create(rig.Acme)
		})
	})())
	assert.GreaterOrEqual(t, time.Since(start), turn)
}

func TestAWaitForATurnEndsWithItsContextOrWithTheTurnBeforeIt(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.Projects(10))
	p := g.Start()
	p.SetDown(true)
	first := p.MustReserve(rig.Acme)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := p.Reserve(ctx, rig.Acme)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	p.MustCreate(rediscaps.For("other"), 1)

	next := rig.Background(t, func() error { return p.Create(rig.Acme) })
	require.NoError(t, first.Cancel(t.Context()))
	require.NoError(t, next())
}

func TestProcessesInAnOutagePassACapByLittleAndTellOfEachCreate(t *testing.T) {
	t.Parallel()
	g := rig.NewGateway(t, rig.Projects(32))
	g.Table.Insert(rig.Acme.N(30))
	var (
		processes []*rig.Process
		crowds    []*crowd
	)
	for range 4 {
		p := g.Start()
		p.SetDown(true)
		processes, crowds = append(processes, p), append(crowds, startCrowd(p, 10, 1))
	}
	g.Table.Insert(rig.Acme.N(2)) // A fifth process takes the rest.
	told := 0
	for i, c := range crowds {
		c.Open()
		require.ErrorIs(t, c.wait(), rediscaps.ErrLimitExceeded)
		told += len(processes[i].Overruns())
	}
	assert.EqualValues(t, 32+4, g.Table.Total("acme"))
	assert.Equal(t, 4, told)
}

func TestReleaseIsAMistakeWhereThereCanBeNoCap(t *testing.T) {
	t.Parallel()
	rig.EachStore(t, append(rig.TokenLimits(9), rig.JobsAtOnce(9)), func(t *testing.T, g *rig.Gateway) {
		err := g.Start(rig.WithCounter(nil)).Release(t.Context(), rig.Acme)
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, "Counter")
		assert.NoError(t, g.Start().Release(t.Context(), rig.Acme), "SetLimits may give this one a cap")
	})
}
