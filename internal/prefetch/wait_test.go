package prefetch_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestQuietHolderCostsOthersOnlyAWait(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]option{"with Prefetch": prefetchOf(life), "without": noPrefetch} {
		t.Run(name, func(t *testing.T) {
			forEach(t, allKinds, func(t *testing.T, w *world) {
				holder, other := w.start().takeBlock(acme), w.start(setup)
				holder.mustDraw(acme, 5)
				waited := time.Duration(0)
				other.store.whileWaiting(func() {
					w.advance(3 * tick)
					waited += 3 * tick
				})
				other.mustCreate(acme.N(limit-warmUp-5), 1)
				assert.Equal(t, 6*tick, waited)
				other.mustRefuse(acme)
			})
		})
	}
}

func TestTimerGivesAQuietBlockBack(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		holder, other := w.start(prefetchOf(300*time.Millisecond)), w.start(noPrefetch)
		var created int64
		for ; len(holder.eventsOf(rediscaps.OpPrefetch)) == 0; created++ {
			holder.mustCreate(acme, 1)
		}
		other.mustCreate(acme.N(limit-created), 1)
	})
}

func TestRequestThatBlocksDoNotHinderDoesNotWait(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		holder, other := w.start().takeBlock(acme), w.start(noPrefetch)
		assert.Equal(t, 1, other.asks(func() { other.mustRefuse(acme.N(limit - warmUp + 1)) }))
		holder.mustDraw(acme, 2*blockSize) // Nor has it paused the blocks.
	})
}

func TestRefusalThatABlockHasNoPartInLeavesItOpen(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p := w.start().takeBlock(acme)
		p.mustRefuse(acme.N(limit - warmUp + 1))
		p.mustDraw(acme, 1)
	})
}

func TestBusyHolderGetsNoNewBlockWhileARequestWaits(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		holder, other := w.start().takeBlock(acme), w.start(noPrefetch)
		other.store.whileWaiting(func() {
			holder.mustDraw(acme.N(30), 1) // This asks for the next block.
			assert.Len(t, holder.eventsOf(rediscaps.OpPrefetch), 1)
			w.advance(life + tick/2)
		})
		other.mustCreate(acme.N(limit-warmUp-30), 1)
	})
}

func TestWaitForBlocksEndsWithTheContext(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		w.start().takeBlock(acme)
		other := w.start()
		ctx, cancel := context.WithCancel(w.ctx)
		other.store.whileWaiting(cancel)
		require.ErrorIs(t, other.Do(ctx, acme.N(limit-warmUp), w.table.Create(acme)), context.Canceled)
	})
}

// fullWorld has a process that remembers a refusal of 5, with 3 left.
func fullWorld(w *world) (p, other *process) {
	w.t.Helper()
	p, other = w.start(), w.start(noPrefetch)
	other.mustCreate(acme.N(limit-3), 1)
	p.mustRefuse(acme.N(5))
	return p, other
}

// asksToRefuse reports whether req's refusal comes from Redis.
func (p *process) asksToRefuse(req rediscaps.Request) bool {
	p.world.t.Helper()
	return p.asks(func() { p.mustRefuse(req) }) > 0
}

func TestFloodOfRefusalsCostsRedisNothing(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, _ := fullWorld(w)
		first, before := p.lastEvent(rediscaps.OpReserve), p.wire.trips.Load()
		for amount := range int64(100) {
			refusal := p.mustRefuse(acme.N(5 + amount))
			assert.Equal(t, 5+amount, refusal.Requested)
			assert.Equal(t, first.Counter.Used, refusal.Counter.Used)
		}
		assert.Zero(t, p.mustRefuse(acme.N(limit+1)).RetryAfter, "it can never fit")
		assert.Equal(t, before, p.wire.trips.Load())
		assert.Len(t, p.eventsOf(rediscaps.OpReserve), 102)
	})
}

func TestRememberedRefusalAnswersOnlyItsLike(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, _ := fullWorld(w)
		assert.True(t, p.asksToRefuse(acme.N(5).Wait(time.Millisecond)), "Wait")
		assert.NotZero(t, p.asks(func() {
			_, err := p.Reserve(w.ctx, acme.N(5))
			require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)
		}), "Reserve")
		assert.True(t, p.asksToRefuse(acme.N(4)), "a smaller amount")
		assert.False(t, p.asksToRefuse(acme.N(4)), "the same again")
		p.mustCreate(acme.N(3), 1)
		p.mustCreate(rediscaps.For("globex").N(5), 1)
	})
}

func TestRefusalIsRememberedForPrefetchAtMost(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, _ := fullWorld(w)
		w.advance(life - tick/2)
		assert.False(t, p.asksToRefuse(acme.N(5)))
		w.advance(tick)
		assert.True(t, p.asksToRefuse(acme.N(5)))
	})
}

func TestRefusalIsNotRememberedPastItsRetryAfter(t *testing.T) {
	forEach(t, windows, func(t *testing.T, w *world) {
		p, other := fullWorld(w)
		w.advance(other.mustRefuse(acme.N(5)).RetryAfter - 2*tick)
		assert.True(t, p.asksToRefuse(acme.N(5)))
		w.advance(tick)
		assert.LessOrEqual(t, p.mustRefuse(acme.N(5)).RetryAfter, tick)
		w.advance(tick + tick/2)
		p.mustCreate(acme.N(5), 1)
	})
}

func TestReleaseInThisProcessEndsARememberedRefusal(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, _ := fullWorld(w)
	w.table.Delete(acme.N(2))
	require.NoError(t, p.Release(w.ctx, acme.N(2)))
	p.mustCreate(acme.N(5), 1)
}

func TestRefusalThatAReleaseHasOvertakenIsNotRemembered(t *testing.T) {
	t.Parallel()
	w := newWorld(t, projects)
	p, _ := fullWorld(w)
	p.frozen = true // Its counter is old, and is still there.
	w.advance(3 * life)
	p.store.once(reserve, func(call func()) {
		call()
		w.table.Delete(acme.N(2))
		require.NoError(t, p.Release(w.ctx, acme.N(2)))
		p.wake()
	})
	p.mustRefuse(acme.N(5))
	p.mustCreate(acme.N(5), 1)
}

func TestRefusalUnderNewLimitsIsRememberedToo(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		p, _ := fullWorld(w)
		require.NoError(t, p.SetLimits(w.limits))
		assert.True(t, p.asksToRefuse(acme.N(5)))
		assert.False(t, p.asksToRefuse(acme.N(5)))
	})
}

func TestRefusalThatRestsOnRunningWorkIsNotRemembered(t *testing.T) {
	jobs := rediscaps.Limit{Namespace: "shop", Name: "jobs", Max: limit, Concurrent: true}
	forEach(t, []rediscaps.Limit{projects, jobs}, func(t *testing.T, w *world) {
		p := w.start()
		k, err := w.start(noPrefetch).begin(acme.N(limit))
		require.NoError(t, err)
		p.mustRefuse(acme)
		k.end(errFailed)
		p.mustCreate(acme, 1)
	})
}
