package cache_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// awaitCachePoll returns once a waiter in p has asked for the lease again, and
// has been turned away.
func awaitCachePoll(p *cacheProcess) {
	p.t.Helper()
	for range 2 { // Only a caller who did not get it asks a second time.
		asked := p.HoldAfter("lease")
		asked.Await()
		asked.Open()
	}
}

func TestTheLeaseOfADeadLoaderIsTakenOver(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	dead, heir := startCache(s), startCache(s)
	dead.Once("fill", func(func() error) error {
		dead.SetDown(true)
		return rig.ErrSwitchedOff
	})
	finish := dead.slowLoad("ann", "old")
	rig.Eventually(t, "it has fallen silent", func() bool { return dead.HasSent("fill") })
	waiter := heir.join(t.Context(), cacheLoads("new"))
	awaitCachePoll(heir)

	asking := heir.HoldBefore("lease") // A real server's keys age one at a time.
	asking.Await()
	s.Advance(cacheLease)
	asking.Open()
	assert.Equal(t, "new", waiter.value())

	dead.SetDown(false)
	finish()
	assert.Equal(t, "new", heir.cached("ann"), "it came back too late")
}

func TestASlowLoadKeepsItsLease(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	holder := startCache(s)
	// Its other settings must not make it take the holder for dead.
	other := startCache(s, func(cfg *rediscaps.HashConfig) { cfg.CallbackTimeout = time.Hour })
	finish := holder.slowLoad("ann", "slow")
	waiter := other.join(t.Context(), cacheLoads("a second load"))
	generation, entry := cacheKeys(s)
	renewed := func(key string) bool { return s.Admin.PTTL(t.Context(), key).Val() > cacheLease*3/4 }
	for range 3 {
		s.Advance(cacheLease / 2)
		rig.Eventually(t, "the lease is renewed", func() bool { return renewed(generation) && renewed(entry) })
	}
	awaitCachePoll(other)

	finish()
	assert.Equal(t, "slow", waiter.value())
}

func TestALeaseEndsEvenIfTheClockOfRedisStandsStill(t *testing.T) {
	t.Parallel() // It takes real seconds, on a Redis of its own.
	mini := capstest.NewRedis(t).Server
	s := &rig.Server{T: t, Addrs: []string{mini.Addr()}}
	startCache(s).slowLoad("ann", "never")
	heir := startCache(s, func(cfg *rediscaps.HashConfig) { cfg.Timeout, cfg.CallbackTimeout = time.Second, 2*time.Second })
	assert.Equal(t, "Ann", heir.through("ann", "Ann"))
}

func TestACallerWhoLeavesWhileTakingTheLeaseLeavesNoLock(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	p.through("warm", "x")
	leased := p.HoldAfter("lease")
	ctx, cancel := context.WithCancel(t.Context())
	call := p.ask(ctx, "ann", cacheLoads("Ann"))
	leased.Await()
	cancel()
	assert.Equal(t, context.Canceled, call.wait())

	leased.Open()
	assert.Equal(t, "Ann", startCache(s).through("ann", "a second load"))
}

func TestCacheCommandsThatRunTwiceChangeNothing(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	p.through("warm", "x")
	for _, step := range []string{"lease", "fill"} {
		p.Once(step, func(send func() error) error {
			assert.NoError(t, send())
			return send()
		})
	}
	assert.Equal(t, "Ann", p.through("ann", "Ann"))
	assert.Equal(t, "Ann", p.cached("ann"))

	p.Last("lease")()
	p.Last("fill")()
	assert.Equal(t, "Ann", p.cached("ann"))
}

func TestALateLeaseAndFillCannotBringAnOldValueBack(t *testing.T) {
	t.Parallel()
	eachCacheWrite(t, func(t *testing.T, p *cacheProcess, write func(), leaves string) {
		p.through("ann", "old")
		leaseAgain, fillAgain := p.Last("lease"), p.Last("fill")
		write()
		fillAgain()
		assert.Equal(t, leaves, p.cached("ann"))
		leaseAgain()
		fillAgain()
		assert.Equal(t, leaves, p.cached("ann"))

		p.Server.Advance(cacheLease)
		assert.Equal(t, "new", p.through("ann", "new"), "a lease that nobody holds runs out")
	})
}

func TestALateLeaseDoesNotReviveARevokedLoad(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	finish := p.slowLoad("ann", "old")
	p.mustDelete("ann")
	p.Last("lease")() // The entry names the old load's holder again.
	late := p.join(t.Context(), cacheLoads("new"))
	finish()
	assert.Empty(t, p.cached("ann"))

	s.Advance(cacheLease)
	assert.Equal(t, "new", late.value())
}

func TestALateRenewalDoesNotReplaceTheValue(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	finish := p.slowLoad("ann", "Ann")
	rig.Eventually(t, "the lease is renewed", func() bool { return p.HasSent("fill") })
	renewAgain := p.Last("fill")
	finish()
	renewAgain()
	assert.Equal(t, "Ann", p.cached("ann"))
}

func TestALateSetDoesNotUndoAClearOfOtherEntries(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	p.mustSet("ann", "Ann") // This one makes the generation.
	setAgain := p.Last("set")
	p.mustSet("bob", "Bob")
	require.NoError(t, p.Clear(t.Context(), "acme"))
	setAgain()
	assert.Empty(t, p.cached("bob"))
}

func TestEveryCacheKeyHasATTL(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s, cacheNotFoundFor(time.Hour))
	p.mustSet("set", "x")
	p.through("loaded", "x")
	require.Error(t, p.ask(t.Context(), "absent", func(context.Context) (string, error) { return "", rediscaps.ErrNotFound }).wait())
	p.slowLoad("leased", "x")

	keys := s.Keys()
	assert.Len(t, keys, 5)
	for _, key := range keys {
		assert.Positive(t, s.Admin.PTTL(t.Context(), key).Val(), key)
	}
}

// outwait shows a caller in p two leases of busy that end without a value, and
// then a third.
func outwait(busy, p *cacheProcess, load cacheLoader) *cacheCall {
	ctx := busy.t.Context()
	notFound := func(context.Context) (string, error) { return "", rediscaps.ErrNotFound }
	holder, loading := busy.hold(ctx, "ann", notFound)
	told := p.HoldAfter("lease")
	call := p.ask(ctx, "ann", load)
	told.Await()
	for range 2 {
		loading.Open()
		require.ErrorIs(busy.t, holder.wait(), rediscaps.ErrNotFound)
		holder, loading = busy.hold(ctx, "ann", notFound)
		next := p.HoldAfter("lease")
		told.Open()
		next.Await()
		told = next
	}
	told.Open()
	return call
}

func TestResultsThatAreNotCachedStarveNoWaiter(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	call := outwait(startCache(s), p, cacheLoads("Ann"))
	assert.Equal(t, "Ann", call.value())
	assert.Empty(t, p.cached("ann"), "it had no lease")
}

func TestAWaiterWhoGivesUpNeverSharesALoadFromBeforeItArrived(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p, busy, early := startCache(s), startCache(s), rig.NewGate(t)
	first := outwait(busy, p, func(context.Context) (string, error) {
		early.Pass()
		return "old", nil
	})
	early.Await()
	busy.mustDelete("ann")

	second := outwait(busy, p, cacheLoads("new"))
	assert.Equal(t, "new", second.value())
	early.Open()
	assert.Equal(t, "old", first.value())
}
