package prefetch_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// race has four processes, one of them without Prefetch, create until each of their
// callers is refused. It runs on the real clock.
func race(t *testing.T, l rediscaps.Limit, prepare func(*process)) (created int64, blocks int) {
	t.Helper()
	w := newWorld(t, l)
	var (
		rows, fetched atomic.Int64
		callers       sync.WaitGroup
	)
	for i := range 4 {
		p := w.start(func(cfg *rediscaps.CountConfig) {
			cfg.Prefetch = time.Duration(min(i, 1)) * 200 * time.Millisecond
			cfg.RecheckAfter = 100 * time.Millisecond
			cfg.Counter = func(context.Context, rediscaps.Key) (int64, error) { return rows.Load(), nil }
			cfg.Observer = func(_ context.Context, e rediscaps.Event) {
				if e.Op == rediscaps.OpPrefetch {
					fetched.Add(1)
				}
			}
		})
		prepare(p)
		for range 8 {
			callers.Go(func() {
				var err error
				for err == nil {
					err = p.Do(w.ctx, acme, func(context.Context) error {
						rows.Add(1)
						return nil
					})
				}
				assert.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
			})
		}
	}
	callers.Wait()
	for _, p := range w.processes {
		p.drain()
	}
	return rows.Load(), int(fetched.Load())
}

func TestFourProcessesCreateExactlyTheLimit(t *testing.T) {
	t.Parallel()
	for _, l := range allKinds {
		for _, l.Max = range []int64{7, 500, 30_000} {
			t.Run(fmt.Sprint(l.Name, " of ", l.Max), func(t *testing.T) {
				if l.Max > 500 && !onRealServer() {
					t.Skip("too slow on miniredis")
				}
				created, blocks := race(t, l, func(*process) {})
				assert.Equal(t, l.Max, created)
				assert.Equal(t, l.Max > 7, blocks > 0, "%d blocks", blocks)
			})
		}
	}
}

func TestNobodyPassesTheLimitWhenEveryCommandRunsTwice(t *testing.T) {
	t.Parallel()
	for _, l := range allKinds {
		t.Run(l.Name, func(t *testing.T) {
			l.Max = 300
			created, blocks := race(t, l, func(p *process) { p.wire.twice.Store(true) })
			assert.Equal(t, l.Max, created)
			assert.NotZero(t, blocks)
		})
	}
}

func TestBlockWhoseReplyWasLostGoesBack(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start()
		p.wire.loseBlock.Store(true)
		p.mustCreate(acme.N(10), 2)
		require.False(t, p.wire.loseBlock.Load())
		require.Zero(t, p.control.Held())
		w.start(noPrefetch).mustFill(acme, limit-20)
	})
}

func TestDeadProcessesBlock(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		dead, other := w.start().takeBlock(acme), w.start(noPrefetch)
		dead.mustDraw(acme, 5)
		dead.frozen = true

		// The wait is until the block's end plus Timeout.
		waited, want := time.Duration(0), 7*tick
		if w.limits[0].Sliding {
			want = 5 * tick
		}
		other.store.whileWaiting(func() {
			w.advance(tick)
			waited += tick
		})
		other.mustFill(acme, limit-warmUp-blockSize)
		assert.Equal(t, want, waited)

		w.advance(lease - waited - tick)
		other.mustRefuse(acme)
		w.advance(2 * tick)
		if w.isCap() {
			other.mustFill(acme, blockSize-5)
		} else {
			other.mustRefuse(acme)
		}
	})
}

// plan is a MaxFunc that a test can change.
type plan struct{ atomic.Int64 }

func newPlan(limit int64) *plan {
	p := new(plan)
	p.Store(limit)
	return p
}

func (p *plan) use(cfg *rediscaps.CountConfig) {
	cfg.MaxFunc = func(context.Context, rediscaps.Key, rediscaps.Limit) (int64, error) { return p.Load(), nil }
}

func TestNewPlanHoldsHereAtOnceAndElsewhereWithinPrefetch(t *testing.T) {
	t.Parallel()
	for name, refresh := range map[string]func(*process) error{
		"Refresh":       func(p *process) error { return p.Refresh(p.world.ctx, acme) },
		"RefreshTenant": func(p *process) error { return p.RefreshTenant(p.world.ctx, "acme") },
	} {
		t.Run(name, func(t *testing.T) {
			forEach(t, allKinds, func(t *testing.T, w *world) {
				plan := newPlan(limit)
				here, elsewhere := w.start(plan.use).takeBlock(acme), w.start(plan.use).takeBlock(acme)
				plan.Store(10)
				require.NoError(t, refresh(here))
				here.mustRefuse(acme)
				elsewhere.mustDraw(acme.N(blockSize-10), 1) // It gets no further block.
				elsewhere.mustRefuse(acme.N(11))
				w.advance(life + tick/2)
				elsewhere.mustRefuse(acme)
				here.mustRefuse(acme)

				plan.Store(limit)
				require.NoError(t, refresh(here))
				here.mustCreate(acme, 1)
				w.advance(life + tick/2)
				elsewhere.mustCreate(acme, 1)
			})
		})
	}
}

func TestResetHoldsHereAtOnceAndElsewhereWithinPrefetch(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		holder := w.start().takeBlock(acme)
		here, elsewhere := w.start().takeBlock(acme), w.start()
		key := here.mustRefuse(acme.N(limit)).Counter.Key
		elsewhere.mustRefuse(acme.N(limit))

		require.NoError(t, here.Reset(w.ctx, key))
		assert.Zero(t, here.control.Held())
		here.mustCreate(acme.N(limit), 1)
		holder.drain() // Its block is of the old window, and frees nothing.
		here.mustRefuse(acme)

		require.NoError(t, here.Reset(w.ctx, key))
		w.advance(life + tick/2)
		elsewhere.mustCreate(acme.N(limit), 1)
	})
}

func TestSetLimitsHoldsAtOnce(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, changed := w.start().takeBlock(acme), w.limits[0]
		changed.Max = warmUp + 1
		require.NoError(t, p.SetLimits([]rediscaps.Limit{changed}))
		p.mustCreate(acme, 1)
		p.mustRefuse(acme)
		require.NoError(t, p.SetLimits(w.limits))
		p.mustCreate(acme, 1)
	})
}

func TestReleaseElsewhereHoldsWithinPrefetch(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, other := fullWorld(w)
	w.table.Delete(acme.N(2))
	require.NoError(t, other.Release(w.ctx, acme.N(2)))
	w.advance(life + tick/2)
	p.mustCreate(acme.N(5), 1)
}

func TestCountersAreExactWithinPrefetchOrAfterDrain(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, other := w.start(), w.start(noPrefetch)
		for round, end := range []func(){p.drain, func() { w.advance(life + tick/2) }, p.drain} {
			p.takeBlock(acme).mustDraw(acme, 5) // It is still usable.
			end()
			counters, err := other.Counters(w.ctx, acme)
			require.NoError(t, err)
			assert.Equal(t, [2]int64{int64(round+1) * (warmUp + 5), 0}, [2]int64{counters[0].Used, counters[0].Reserved})
			p.control.Skip(2 * life) // Its demand is forgotten.
		}
	})
}

func TestDrainGivesBackABlockThatIsOnItsWay(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start()
		p.mustCreate(acme.N(10), 1)
		arrived, release := p.store.hold(fetch)
		require.NoError(t, p.Do(w.ctx, acme.N(10), w.table.Create(acme.N(10))))
		<-arrived
		ended, cancel := context.WithCancel(w.ctx)
		cancel()
		require.ErrorIs(t, p.Drain(ended), context.Canceled)
		release()
		p.rest()
		assert.Equal(t, []int64{20}, w.start(noPrefetch).taken(acme))
	})
}

func TestCrossedFiresOnPassingEachMark(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		processes := []*process{w.start(), w.start()}
		crossed := func(mark float64) (n int) {
			for _, p := range processes {
				n += len(p.eventsWhere(func(e rediscaps.Event) bool { return e.Crossed(mark) }))
			}
			return n
		}
		const amount = 5
		for used := int64(amount); used <= limit*9/10; used += amount {
			processes[used/amount%2].mustCreate(acme.N(amount), 1)
			held := processes[0].control.Held() + processes[1].control.Held()
			require.NotZero(t, crossed(float64(used)/limit), "at %d", used)
			require.Zero(t, crossed(float64(used+held+1)/limit), "early by more than the blocks, at %d", used)
		}
	})
}

func TestLossOfDataOverrunsByAtMostTheBlockAndIsReported(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, other := w.start().takeBlock(acme), w.start(noPrefetch)
	w.loseData()
	other.mustFill(acme, limit-warmUp)
	p.mustDraw(acme, blockSize)
	p.mustRefuse(acme)

	overruns := p.eventsWhere(func(e rediscaps.Event) bool { return e.Outcome == rediscaps.OutcomeOverrun })
	require.Len(t, overruns, 1)
	require.ErrorIs(t, overruns[0].Err, rediscaps.ErrOverrun)
	assert.Equal(t, [2]int64{blockSize, limit + blockSize}, [2]int64{overruns[0].Amount, overruns[0].Counter.Used})
}

func TestCreatesFromALostBlockAreCounted(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, other := w.start().takeBlock(acme), w.start(noPrefetch)
	w.loseData()
	other.mustCreate(acme, 1)
	p.mustDraw(acme, 5)
	p.drain()
	other.mustFill(acme, limit-warmUp-6)
	assert.Empty(t, p.eventsWhere(func(e rediscaps.Event) bool { return e.Outcome == rediscaps.OutcomeOverrun }))
}

func TestInAnOutageBlocksServeUntilTheyEnd(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start(func(cfg *rediscaps.CountConfig) { cfg.Timeout = 5 * time.Second }).takeBlock(acme)
		p.wire.down.Store(true)
		p.mustDraw(acme, 30)
		w.advance(life + tick/2)
		created := int64(warmUp + 30)
		if w.isCap() { // Counter decides.
			p.mustRefuse(acme.N(limit - created + 1))
			p.mustCreate(acme, 1)
			created++
		} else {
			require.ErrorIs(t, p.create(acme), rediscaps.ErrUnavailable)
		}
		require.ErrorIs(t, p.Drain(w.ctx), rediscaps.ErrUnavailable)

		p.wire.down.Store(false)
		require.Eventually(t, func() bool { return p.Drain(w.ctx) == nil }, patience, 10*time.Millisecond)
		w.start(noPrefetch).mustFill(acme, limit-created)
	})
}

func TestInAnOutageABlockAndCounterDoNotGiveTheSameRoom(t *testing.T) {
	t.Parallel()
	for name, drawnDuringCount := range map[string]int64{"later": 0, "during the count": 5} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, projects)
			var p *process
			var counting atomic.Bool
			p = w.start(func(cfg *rediscaps.CountConfig) {
				cfg.Timeout = 5 * time.Second
				cfg.Counter = func(ctx context.Context, key rediscaps.Key) (int64, error) {
					count, err := w.table.Counter(ctx, key)
					if req := acme.N(drawnDuringCount); counting.Swap(false) {
						assert.NoError(t, p.Do(ctx, req, w.table.Create(req)))
					}
					return count, err
				}
			}).takeBlock(acme)
			p.wire.down.Store(true)
			if drawnDuringCount > 0 {
				counting.Store(true)
				p.mustRefuse(acme.N(limit - warmUp))
			}
			p.mustCreate(acme.N(limit-warmUp-drawnDuringCount), 1)
			p.mustRefuse(acme)
		})
	}
}
