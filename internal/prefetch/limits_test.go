package prefetch_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestSeveralLimitsAreDrawnTogether(t *testing.T) {
	t.Parallel()
	w := newWorld(t, allKinds...)
	p := w.start().takeBlock(acme)
	p.mustDraw(acme, 100)
	p.drain()
	assert.Equal(t, []int64{120, 120, 120}, w.start(noPrefetch).taken(acme))
}

func TestRefusalByOneLimitDrawsFromNoOther(t *testing.T) {
	t.Parallel()
	for i, l := range allKinds {
		t.Run(l.Name, func(t *testing.T) {
			limits := append([]rediscaps.Limit(nil), allKinds...)
			limits[i].Max = warmUp + 5 // too small for blocks
			w := newWorld(t, limits...)
			p := w.start().takeBlock(acme)
			p.mustCreate(acme, 5)
			p.mustRefuse(acme)
			p.mustRefuse(acme)
			p.drain()
			assert.Equal(t, []int64{25, 25, 25}, w.start(noPrefetch).taken(acme))
		})
	}
}

func TestBlockThatEndsWhileAnotherLimitIsAskedIsNotDrawn(t *testing.T) {
	t.Parallel()
	small := calls
	small.Max = warmUp + 5
	w := newWorld(t, projects, small)
	p, other := w.start().takeBlock(acme), w.start(noPrefetch)
	p.store.once(reserve, func(call func()) {
		call()
		w.advance(life + tick/2)
		other.mustCreate(acme.NFor("projects", limit-warmUp).NFor("calls", 0), 1)
	})
	assert.Equal(t, "projects", p.mustRefuse(acme).Counter.Key.Limit)
	assert.Equal(t, []int64{limit, warmUp}, other.taken(acme), "the window's charge is rolled back")
}

func TestEventsDoNotDependOnWhichLimitHasABlock(t *testing.T) {
	t.Parallel()
	unlimited := projects
	unlimited.Max = rediscaps.Unlimited
	small := projects
	small.Max = warmUp + 5
	for name, last := range map[string]rediscaps.Limit{"small": small, "unlimited": unlimited} {
		t.Run(name, func(t *testing.T) {
			p := newWorld(t, calls, last).start()
			p.takeBlock(acme.NFor("projects", 0)).events = nil
			p.mustAsk(acme)
			var got []string
			for _, e := range p.eventsWhere(func(e rediscaps.Event) bool { return e.Op != rediscaps.OpRecount }) {
				got = append(got, string(e.Op)+" "+e.Counter.Key.Limit)
			}
			assert.Equal(t, []string{"reserve calls", "reserve projects", "commit calls"}, got)
		})
	}
}

func TestBudgetsAndConcurrentLimitsTakeNoBlocks(t *testing.T) {
	t.Parallel()
	for _, l := range []rediscaps.Limit{
		{Namespace: "shop", Name: "tokens", Max: limit, Period: rediscaps.Year},
		{Namespace: "shop", Name: "jobs", Max: limit, Concurrent: true},
	} {
		t.Run(l.Name, func(t *testing.T) {
			w := newWorld(t, calls, l)
			p := w.start().takeBlock(acme)
			for range 5 {
				p.mustAsk(acme)
			}
			assert.EqualValues(t, blockSize, p.control.Held(), "only the window has one")
			want := []int64{warmUp + blockSize, warmUp + 5}
			if l.Concurrent {
				want[1] = 0
			}
			assert.Equal(t, want, w.start(noPrefetch).taken(acme))
			p.drain()
			assert.EqualValues(t, warmUp+5, p.taken(acme)[0])
		})
	}
}

func TestEachValueOfAVariableHasItsOwnBlocks(t *testing.T) {
	t.Parallel()
	for _, l := range allKinds {
		t.Run(l.Name, func(t *testing.T) {
			l.Variables = []string{"user"}
			w := newWorld(t, l)
			ann, bob := acme.With("user", "ann"), acme.With("user", "bob")
			p := w.start().takeBlock(ann)
			p.mustAsk(bob.N(limit))
			p.mustRefuse(bob)
			p.mustDraw(ann, 5)
			p.mustFill(ann, limit-warmUp-5)
		})
	}
}

func TestGlobalLimitIsDrawnByAllTenants(t *testing.T) {
	t.Parallel()
	for _, global := range allKinds {
		t.Run(global.Name, func(t *testing.T) {
			global.Name, global.Global = "all", true
			w := newWorld(t, projects, global)
			globex := rediscaps.For("globex")
			p, other := w.start().takeBlock(acme), w.start(noPrefetch)
			p.mustCreate(globex.N(10), 2)
			p.mustDraw(acme, 30)
			p.mustDraw(globex, 30)

			other.store.whileWaiting(p.drain)
			initech := rediscaps.For("initech")
			other.mustFill(initech, limit-100)
			assert.Equal(t, "all", p.mustRefuse(acme).Counter.Key.Limit)
			assert.False(t, p.asksToRefuse(globex))
			p.drain()
			assert.Equal(t, []int64{50, limit}, other.taken(acme))
		})
	}
}

func TestShadowIsDrawnPastItsLimitAndRefusesNobody(t *testing.T) {
	t.Parallel()
	for _, l := range allKinds {
		t.Run(l.Name, func(t *testing.T) {
			l.Max, l.Shadow = 200, true
			w := newWorld(t, l)
			p := w.start()
			p.mustCreate(acme, 2)
			p.mustDraw(acme, 298)
			assert.Len(t, p.eventsWhere(func(e rediscaps.Event) bool { return e.Outcome == rediscaps.OutcomeShadowRefused }), 100)
			p.drain()
			assert.Equal(t, []int64{300}, p.taken(acme))
		})
	}
}

func TestDrawsWithoutALimitCountWhenOneReturns(t *testing.T) {
	forEach(t, allKinds, func(t *testing.T, w *world) {
		plan := newPlan(rediscaps.Unlimited)
		p, other := w.start(plan.use).takeBlock(acme), w.start(plan.use, noPrefetch)
		p.mustDraw(acme, 5)
		plan.Store(limit)
		require.NoError(t, other.Refresh(w.ctx, acme))
		p.mustDraw(acme, 5)
		w.advance(life + tick/2)
		other.mustFill(acme, limit-warmUp-10)
	})
}

func TestPrefetchHasNoEffectOnTheLocalStore(t *testing.T) {
	t.Parallel()
	var ops []rediscaps.Op
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{
		Limits: []rediscaps.Limit{calls}, Prefetch: time.Second,
		Observer: func(_ context.Context, e rediscaps.Event) { ops = append(ops, e.Op) },
	})
	require.NoError(t, err)
	for used := range int64(50) {
		require.NoError(t, limiter.Spend(t.Context(), acme))
		available, err := limiter.Available(t.Context(), acme)
		require.NoError(t, err)
		require.Equal(t, limit-used-1, available)
	}
	require.NoError(t, limiter.Drain(t.Context()))
	assert.NotContains(t, ops, rediscaps.OpPrefetch)
}

func TestPrefetchMustBeAtMostAThirdOfLease(t *testing.T) {
	t.Parallel()
	client := newWorld(t).admin
	for _, c := range []struct {
		lease, prefetch time.Duration
		problem         string
	}{
		{0, 10 * time.Second, ""},
		{0, 10*time.Second + 1, "third of Lease, which is 30s"},
		{3 * time.Second, time.Second, ""},
		{3 * time.Second, 2 * time.Second, "third of Lease, which is 3s"},
		{0, -time.Second, "Prefetch is -1s"},
		{0, 1, "Prefetch is 1ns"},
	} {
		_, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: windows, Lease: c.lease, Prefetch: c.prefetch})
		if c.problem == "" {
			require.NoError(t, err)
		} else {
			require.ErrorIs(t, err, rediscaps.ErrConfig)
			require.ErrorContains(t, err, c.problem)
		}
	}
}
