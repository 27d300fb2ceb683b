package cache_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// With cacheConfig's TTL of an hour, a failed refresh is tried again after 5 minutes.
const cacheRefreshAfter = 40 * time.Minute

func cacheRefreshes(cfg *rediscaps.HashConfig) { cfg.RefreshAfter = cacheRefreshAfter }

// dueCache returns a process whose entry for "ann" is "old", and due for a refresh.
func dueCache(t *testing.T, options ...func(*rediscaps.HashConfig)) *cacheProcess {
	p := startCache(rig.NewServer(t), append(options, cacheRefreshes)...)
	p.through("ann", "old")
	p.Server.Advance(cacheRefreshAfter)
	return p
}

// holdRefresh reads "ann" until that starts a refresh, and returns once it is
// loading. finish returns once Redis has its result.
func (p *cacheProcess) holdRefresh(load cacheLoader) (finish func()) {
	p.t.Helper()
	loading := rig.NewGate(p.t)
	rig.Eventually(p.t, "a refresh begins", func() bool {
		_, _ = p.GetOrLoad(p.t.Context(), "acme", "ann", func(ctx context.Context) (string, error) {
			loading.Pass()
			return load(ctx)
		})
		select {
		case <-loading.Reached:
			return true
		case <-time.After(time.Second): // The last refresh had not quite ended.
			return false
		}
	})
	return func() {
		p.t.Helper()
		finished := make(chan struct{})
		var trap func(send func() error) error
		trap = func(send func() error) error {
			err := send()
			if err != nil { // NOSCRIPT
				p.Once("refresh_finish", trap)
			} else {
				close(finished)
			}
			return err
		}
		p.Once("refresh_finish", trap)
		loading.Open()
		rig.Receive(p.t, finished)
	}
}

// isDue reports whether a reader of the only entry would begin a refresh.
func isDue(s *rig.Server) bool { return !strings.Contains(strings.Join(s.Keys(), " "), "}:f:") }

func TestAnEntryIsDueAfterRefreshAfterHoweverItWasStored(t *testing.T) {
	t.Parallel()
	for name, store := range map[string]func(*cacheProcess){
		"GetOrLoad": func(p *cacheProcess) { p.through("ann", "old") },
		"Set":       func(p *cacheProcess) { p.mustSet("ann", "old") },
		"SetTTL":    func(p *cacheProcess) { require.NoError(t, p.SetTTL(t.Context(), "acme", "ann", "old", 9*time.Hour)) },
	} {
		p := startCache(rig.NewServer(t), cacheRefreshes)
		store(p)
		p.Server.Advance(cacheRefreshAfter - time.Minute)
		assert.False(t, isDue(p.Server), name)
		assert.Equal(t, [][]string{{"mget"}}, p.During(func() { p.through("ann", "too early") }), name)
		p.Server.Advance(time.Minute)
		assert.Equal(t, "old", p.through("ann", "new"), name)
		rig.Eventually(t, name, func() bool { return p.cached("ann") == "new" })
	}
}

func TestReadersNeverWaitForARefreshAndOneProcessRunsIt(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	other := startCache(p.Server, cacheRefreshes)
	claiming := other.HoldBefore("refresh_begin")
	assert.Equal(t, "old", other.through("ann", "a second load"))
	claiming.Await()
	assert.Equal(t, [][]string{{"mget"}}, other.During(func() { other.through("ann", "a third load") }), "it is asking already")

	finish := p.holdRefresh(cacheLoads("new"))
	claiming.Open()
	assert.Equal(t, "old", other.through("ann", "a fourth load"))
	assert.Equal(t, "old", startCache(p.Server).cached("ann"), "a store without RefreshAfter reads it too")

	finish()
	assert.Equal(t, "new", other.cached("ann"))
	assert.Empty(t, other.events.Of(rediscaps.OpLoad, rediscaps.OutcomeOK))
	p.Server.Advance(cacheRefreshAfter - time.Minute)
	assert.Equal(t, "new", p.cached("ann"), "it has a new TTL")
	assert.False(t, isDue(p.Server))
}

func TestARefreshedEntryIsStoredInVersion1OfTheFormat(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	p.holdRefresh(cacheLoads("new"))()
	const prefix = "rc1:{shop:acme}:"
	keys := []string{prefix + "e:users:ann", prefix + "f:users:ann", prefix + "g:users"}
	require.Equal(t, keys, p.Server.Keys())
	generation := p.Server.Admin.Get(t.Context(), keys[2]).Val()
	assert.Equal(t, []any{generation + `v"new"`, generation + "f", generation}, p.Server.Admin.MGet(t.Context(), keys...).Val())
}

func TestManyReadersInSeveralProcessesCauseOneRefresh(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	processes := []*cacheProcess{p, startCache(p.Server, cacheRefreshes), startCache(p.Server, cacheRefreshes)}
	var loads atomic.Int64
	require.NoError(t, errors.Join(rig.Together(90, func(i int) error {
		_, err := processes[i%3].GetOrLoad(t.Context(), "acme", "ann", func(context.Context) (string, error) {
			loads.Add(1)
			return "new", nil
		})
		return err
	})...))
	rig.Eventually(t, "it is refreshed", func() bool { return p.cached("ann") == "new" })
	assert.EqualValues(t, 1, loads.Load())
}

func TestAFailedRefreshKeepsTheEntryUntilItsTTLAndPauses(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	for _, load := range []cacheLoader{
		func(context.Context) (string, error) { return "", rig.ErrDatabase },
		func(context.Context) (string, error) { panic("oops") },
	} {
		p.holdRefresh(load)()
		p.Server.Advance(4 * time.Minute)
		assert.False(t, isDue(p.Server))
		assert.Equal(t, "old", p.through("ann", "too early"))
		p.Server.Advance(time.Minute)
	}
	assert.Len(t, p.events.Of(rediscaps.OpLoad, rediscaps.OutcomeFailed), 2)
	p.Server.Advance(10 * time.Minute)
	assert.Empty(t, p.cached("ann"))
}

func TestAWriteDuringARefreshHoldsAtOnceAndForGood(t *testing.T) {
	t.Parallel()
	for writer, setting := range map[string]func(*rediscaps.HashConfig){"with": cacheRefreshes, "without": func(*rediscaps.HashConfig) {}} {
		for name, write := range cacheWrites {
			t.Run(name+" "+writer+" RefreshAfter", func(t *testing.T) {
				p := dueCache(t)
				finish := p.holdRefresh(cacheLoads("stale"))
				require.NoError(t, write.do(startCache(p.Server, setting)))
				assert.Equal(t, write.leaves, p.cached("ann"))
				finish()
				assert.Equal(t, write.leaves, p.cached("ann"))
			})
		}
	}
}

// The row changes and changes back, and the refresh reads it in between.
func TestARefreshIsRevokedEvenIfTheSameBytesAreStoredAgain(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p, plain := startCache(s, cacheRefreshes), startCache(s)
	plain.through("ann", "old") // It has no marker, so it is due.
	finish := p.holdRefresh(cacheLoads("in between"))
	plain.mustDelete("ann")
	plain.through("ann", "old")
	finish()
	assert.Equal(t, "old", p.cached("ann"))
}

func TestARefreshDropsAnEntryThatCanNoLongerBeCached(t *testing.T) {
	t.Parallel()
	gone := func(context.Context) (string, error) { return "", rediscaps.ErrNotFound }
	for _, load := range []cacheLoader{gone, cacheLoads("far too long to be cached")} {
		p := dueCache(t, func(cfg *rediscaps.HashConfig) { cfg.MaxValueSize = 10 })
		p.holdRefresh(load)()
		assert.Empty(t, p.cached("ann"))
	}

	p := dueCache(t, cacheNotFoundFor(time.Hour))
	p.holdRefresh(gone)()
	_, err := p.Get(t.Context(), "acme", "ann")
	assert.ErrorIs(t, err, rediscaps.ErrNotFound)
	p.Server.Advance(cacheRefreshAfter)
	p.holdRefresh(cacheLoads("back"))()
	assert.Equal(t, "back", p.cached("ann"))
}

func TestTheRefreshOfADeadProcessIsTakenOver(t *testing.T) {
	t.Parallel()
	dead := dueCache(t)
	finishLate := dead.holdRefresh(cacheLoads("late"))
	dead.Server.Advance(3 * time.Minute) // CallbackTimeout and two Timeouts
	finish := startCache(dead.Server, cacheRefreshes).holdRefresh(cacheLoads("new"))
	finishLate()
	assert.Equal(t, "old", dead.cached("ann"))
	finish()
	assert.Equal(t, "new", dead.cached("ann"))
}

func TestRefreshCommandsThatRunTwiceChangeNothing(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	p.holdRefresh(cacheLoads("warm"))()
	p.Server.Advance(cacheRefreshAfter)
	p.Once("refresh_begin", func(send func() error) error {
		assert.NoError(t, send())
		return send()
	})
	p.holdRefresh(cacheLoads("new"))()
	assert.Equal(t, "new", p.cached("ann"))

	beginAgain, finishAgain := p.Last("refresh_begin"), p.Last("refresh_finish")
	p.mustDelete("ann")
	startCache(p.Server).mustSet("ann", "warm")
	p.Server.Advance(cacheRefreshAfter)
	beginAgain()
	finishAgain()
	assert.Equal(t, "warm", p.cached("ann"))
}

func TestAPageRefreshesItsDueEntriesInOneLoad(t *testing.T) {
	t.Parallel()
	p, db := dueCache(t), new(rows)
	startCache(p.Server).mustSet("bob", "old")
	p.mustSet("cy", "fresh")
	assert.Equal(t, map[string]string{"ann": "old", "bob": "old", "cy": "fresh", "di": "DI"}, p.page(db.load, "ann", "bob", "cy", "di", "ann"))
	rig.Eventually(t, "both are refreshed", func() bool { return p.cached("ann") == "ANN" && p.cached("bob") == "BOB" })
	assert.Equal(t, [][]string{{"di"}, {"ann", "bob"}}, db.queries)
}

func TestARefreshOutlivesItsCallersContext(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	claiming := p.HoldBefore("refresh_begin")
	ctx, cancel := context.WithCancel(t.Context())
	p.ask(ctx, "ann", func(ctx context.Context) (string, error) { return "new", ctx.Err() }).value()
	cancel()
	claiming.Open()
	rig.Eventually(t, "it is refreshed", func() bool { return p.cached("ann") == "new" })
}

func TestARefreshThatRedisRefusesIsReportedAndTriedAgain(t *testing.T) {
	t.Parallel()
	p := dueCache(t, cacheMaxLoads(1))
	p.Once("refresh_begin", func(func() error) error { return rig.ReplyError("NOPERM no scripts") })
	p.holdRefresh(cacheLoads("new"))()
	assert.Equal(t, "new", p.cached("ann"))
	failures := p.events.Of(rediscaps.OpLoad, rediscaps.OutcomeFailed)
	require.Len(t, failures, 1)
	assert.ErrorContains(t, failures[0].Err, "NOPERM")
}
