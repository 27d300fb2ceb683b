package cache_test

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func cacheMaxLoads(n int) func(*rediscaps.HashConfig) {
	return func(cfg *rediscaps.HashConfig) { cfg.MaxLoads = n }
}

func TestMaxLoadsBoundsTheLoadersOfAnEmptyCache(t *testing.T) {
	t.Parallel()
	for _, outcome := range []rediscaps.Outcome{rediscaps.OutcomeMiss, rediscaps.OutcomeFallback} {
		p, g := startCache(rig.NewServer(t), cacheMaxLoads(3)), rig.NewGate(t)
		p.SetDown(outcome == rediscaps.OutcomeFallback)
		var running atomic.Int64
		wait := rig.Background(t, func() error {
			return errors.Join(rig.Together(40, func(i int) error {
				_, err := p.GetOrLoad(t.Context(), "acme", strconv.Itoa(i), func(context.Context) (string, error) {
					assert.LessOrEqual(t, running.Add(1), int64(3))
					defer running.Add(-1)
					g.Pass()
					return "x", nil
				})
				return err
			})...)
		})
		rig.Eventually(t, "all have missed", func() bool { return running.Load() >= 3 && len(p.events.Of(rediscaps.OpGet, outcome)) == 40 })
		assert.LessOrEqual(t, len(p.Server.Keys()), 4, "a load that waits has no lease")
		g.Open()
		require.NoError(t, wait())
	}
}

func TestCallersWhoWaitForAPermitShareOneLoad(t *testing.T) {
	t.Parallel()
	for _, down := range []bool{false, true} {
		p := startCache(rig.NewServer(t), cacheMaxLoads(1))
		p.SetDown(down)
		finish := p.slowLoad("bob", "Bob")
		first := p.join(t.Context(), func(context.Context) (string, error) { return "", rig.ErrDatabase })
		second := p.join(t.Context(), cacheLoads("a second load"))
		finish()
		assert.Equal(t, rig.ErrDatabase, first.wait())
		assert.Equal(t, rig.ErrDatabase, second.wait())
	}
}

func TestACallerWhoLeavesTheQueueLoadsNothingAndFailsNobody(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t), cacheMaxLoads(1))
	finish := p.slowLoad("bob", "Bob")
	ctx, cancel := context.WithCancel(t.Context())
	first := p.join(ctx, cacheLoads("nobody wants this"))
	second := p.join(t.Context(), cacheLoads("Ann"))
	cancel()
	assert.Equal(t, context.Canceled, first.wait())
	finish()
	assert.Equal(t, "Ann", second.value())
}

func TestAFullStoreStillServesHitsAndOtherProcessesLoads(t *testing.T) {
	t.Parallel()
	p := dueCache(t, cacheMaxLoads(1))
	other := startCache(p.Server)
	finish := p.slowLoad("bob", "Bob")
	assert.Equal(t, "old", p.through("ann", "no room to refresh"))

	other.mustDelete("ann")
	finishOther := other.slowLoad("ann", "Ann")
	waiter := p.join(t.Context(), cacheLoads("a second load"))
	finishOther()
	assert.Equal(t, "Ann", waiter.value())
	finish()
	assert.False(t, p.HasSent("refresh_begin"))
}

func TestAQueuedLoadTakesTheValueThatWasStoredMeanwhile(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t), cacheMaxLoads(1))
	finish := p.slowLoad("bob", "Bob")
	first, second := p.join(t.Context(), cacheLoads("a second load")), p.join(t.Context(), cacheLoads("a third load"))
	startCache(p.Server).through("ann", "Ann")
	finish()
	assert.Equal(t, []string{"Ann", "Ann"}, []string{first.value(), second.value()})
	assert.Equal(t, "Cy", p.through("cy", "Cy"), "the permit is free again")
}

func TestAHungLoaderKeepsItsPermitAndTheWaitForItIsBounded(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t), cacheMaxLoads(1), func(cfg *rediscaps.HashConfig) { cfg.CallbackTimeout = 50 * time.Millisecond })
	call, hung := p.hold(t.Context(), "bob", cacheLoads("Bob"))
	require.ErrorIs(t, call.wait(), context.DeadlineExceeded)

	err := p.ask(t.Context(), "ann", cacheLoads("Ann")).wait()
	assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
	assert.ErrorContains(t, err, "MaxLoads is 1")
	hung.Open()
	rig.Eventually(t, "the permit is free", func() bool { return p.ask(t.Context(), "ann", cacheLoads("Ann")).wait() == nil })
}

func TestALoaderThatWaitsForAQueuedLoadDoesNotDeadlock(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t), cacheMaxLoads(1))
	assert.Equal(t, "Di", p.ask(t.Context(), "cy", p.asking("di", cacheLoads("Di"))).value())

	outer, g := p.hold(t.Context(), "bob", p.asking("ann", cacheLoads("a second load")))
	queued := p.join(t.Context(), cacheLoads("Ann"))
	g.Open()
	assert.Equal(t, []string{"Ann", "Ann"}, []string{outer.value(), queued.value()})
}

func namedOrgs(cfg *rediscaps.HashConfig) { cfg.Name = "orgs" }

func TestFullStoresWhoseLoadersCallEachOtherDoNotDeadlock(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	users, orgs := startCache(s, cacheMaxLoads(1)), startCache(s, cacheMaxLoads(1), namedOrgs)
	user, userGate := users.hold(t.Context(), "ann", orgs.asking("sales", cacheLoads("Sales")))
	org, orgGate := orgs.hold(t.Context(), "support", users.asking("bob", cacheLoads("Bob")))
	userGate.Open()
	orgGate.Open()
	assert.Equal(t, []string{"Sales", "Bob"}, []string{user.value(), org.value()})
}

func TestMaxLoadsHoldsForTheLoadersOfAnotherStore(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	users, orgs := startCache(s), startCache(s, cacheMaxLoads(1), namedOrgs)
	orgs.slowLoad("support", "Support")
	err := users.ask(t.Context(), "ann", func(ctx context.Context) (string, error) {
		ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
		defer cancel()
		return orgs.GetOrLoad(ctx, "acme", "sales", cacheLoads("Sales"))
	}).wait()
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}
