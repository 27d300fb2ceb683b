package cache_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/alicebob/miniredis/v2"
	miniserver "github.com/alicebob/miniredis/v2/server"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// restartable returns a server, and snapshot, whose result restarts the server
// with the data that it had then. Without a real one, miniredis fakes INFO.
func restartable(t *testing.T) (s *rig.Server, snapshot func() (restart func())) {
	if rig.RedisBinary() != "" {
		s = rig.OwnServer(t)
		return s, func() func() {
			require.NoError(t, s.Proc.Do("SAVE").Err())
			return func() { require.NoError(t, s.Proc.Restart()) }
		}
	}
	s = rig.NewServer(t)
	identity := new(atomic.Uint32)
	identity.Store(uint32(s.Mini.Server().Addr().Port) << 16)
	answerINFO(s.Mini, func(peer *miniserver.Peer) {
		peer.WriteBulk(fmt.Sprintf("role:master\r\nmaster_replid:%08x%032d\r\n", identity.Load(), 0))
	})
	return s, func() func() {
		saved := make(map[string]string)
		for _, key := range s.Mini.Keys() {
			saved[key], _ = s.Mini.Get(key)
		}
		return func() {
			s.Mini.FlushAll()
			for key, value := range saved {
				require.NoError(t, s.Mini.Set(key, value))
			}
			identity.Add(1)
		}
	}
}

func answerINFO(mini *miniredis.Miniredis, reply func(*miniserver.Peer)) {
	mini.Server().SetPreHook(func(peer *miniserver.Peer, command string, _ ...string) bool {
		if command == "INFO" {
			reply(peer)
		}
		return command == "INFO"
	})
}

// readOnce has a store use Redis, for a tenant that no test writes.
func readOnce(t *testing.T, store *rediscaps.HashStore[string]) {
	rig.Eventually(t, "Redis answers", func() bool {
		_, err := store.Get(t.Context(), "reader", "any")
		return errors.Is(err, rediscaps.ErrMiss)
	})
}

// awaitGone waits until a process that has written nothing finds none of the ids.
func awaitGone(t *testing.T, observer *rediscaps.HashStore[string], ids ...string) {
	t.Helper()
	rig.Eventually(t, "the old values are deleted again", func() bool {
		values, err := observer.GetMany(t.Context(), "acme", ids...)
		return err == nil && len(values) == 0
	})
}

func TestAWriteThatARestartLostIsMadeAgainAsADeleteAfterOneRead(t *testing.T) {
	t.Parallel()
	for name, write := range cacheWrites {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, snapshot := restartable(t)
			p, other := startCache(s), startCache(s)
			other.through("ann", "old")
			_, err := other.GetOrLoad(t.Context(), "globex", "bystander", cacheLoads("kept"))
			require.NoError(t, err)
			restart := snapshot()
			require.NoError(t, write.do(p))

			for range 2 { // The second restart loses the delete that made up for the first.
				restart()
				readOnce(t, p.HashStore)
				awaitGone(t, other.HashStore, "ann")
			}
			kept, err := other.Get(t.Context(), "globex", "bystander")
			require.NoError(t, err)
			assert.Equal(t, "kept", kept)
		})
	}
}

func TestADeleteThatWasRetriedAlsoOutlivesARestart(t *testing.T) {
	t.Parallel()
	s, snapshot := restartable(t)
	p, other := startCache(s), startCache(s)
	other.through("ann", "old")
	restart := snapshot()
	p.SetDown(true)
	require.Error(t, p.Delete(t.Context(), "acme", "ann"))
	p.SetDown(false)
	require.Empty(t, p.cached("ann"))

	restart()
	readOnce(t, p.HashStore)
	awaitGone(t, other.HashStore, "ann")
}

func TestLostWritesAreMadeUpForThoughRedisFailsMeanwhile(t *testing.T) {
	t.Parallel()
	for _, step := range []string{"identify", "unlink"} {
		t.Run(step, func(t *testing.T) {
			t.Parallel()
			s, snapshot := restartable(t)
			p, other := startCache(s), startCache(s)
			other.through("ann", "old")
			restart := snapshot()
			p.mustDelete("ann")
			p.Once(step, func(func() error) error { return rig.ErrSwitchedOff })
			restart()
			readOnce(t, p.HashStore)
			awaitGone(t, other.HashStore, "ann")
		})
	}
}

func TestOnlyTheWritesThatTheOldServerTookAreDeletedAgain(t *testing.T) {
	t.Parallel()
	s, snapshot := restartable(t)
	p, other := startCache(s), startCache(s)
	other.through("ann", "old")
	restart := snapshot()
	p.mustDelete("ann")
	restart()
	rig.Eventually(t, "Redis answers", func() bool { return p.Set(t.Context(), "acme", "bob", "Bob") == nil })
	awaitGone(t, other.HashStore, "ann")

	// A second check begins only after the first has had its time.
	p.through("ann", "new")
	for range 2 {
		checked := p.HoldAfter("identify")
		p.cached("ann")
		checked.Await()
		checked.Open()
	}
	assert.Equal(t, []string{"new", "Bob"}, []string{other.cached("ann"), other.cached("bob")})
}

func TestTheLast10000EntriesWrittenAreRemembered(t *testing.T) {
	t.Parallel()
	s, snapshot := restartable(t)
	p, other := startCache(s), startCache(s)
	other.page(new(rows).load, "forgotten", "written twice", "0", "9998")
	restart := snapshot()
	p.mustDelete("written twice")
	p.mustDelete("forgotten")
	for range 2 { // An entry takes one place, however often it is written.
		p.mustDelete("written twice")
	}
	require.NoError(t, p.Delete(t.Context(), "acme", numberedIDs(9_999)...))

	restart()
	readOnce(t, p.HashStore)
	awaitGone(t, other.HashStore, "written twice", "0", "9998")
	assert.Equal(t, "FORGOTTEN", other.cached("forgotten"))
}

func TestTheLostWritesOfThousandsOfTenantsAreAllMadeUpFor(t *testing.T) {
	t.Parallel()
	if rig.RedisBinary() == "" {
		t.Skip("needs a real server, since miniredis takes too long for so many scripts")
	}
	const tenants = 10_000
	s, snapshot := restartable(t)
	store := cacheOf[string](s)
	require.NoError(t, errors.Join(rig.Together(100, func(i int) (err error) {
		for tenant := i; tenant < tenants && err == nil; tenant += 100 {
			err = store.Set(t.Context(), strconv.Itoa(tenant), "ann", "Ann")
		}
		return err
	})...))
	snapshot()()
	readOnce(t, store)
	rig.Eventually(t, "only the generations are left", func() bool { return s.Admin.DBSize(t.Context()).Val() == tenants })
}

func TestTheRestartOfOneShardSparesTheOthers(t *testing.T) {
	t.Parallel()
	failing, snapshot := restartable(t)
	steady, _ := restartable(t)
	open := func() *rediscaps.HashStore[string] {
		ring := redis.NewRing(&redis.RingOptions{
			Addrs: map[string]string{"a": failing.Addrs[0], "b": steady.Addrs[0]}, HeartbeatFrequency: rig.Patience,
		})
		t.Cleanup(func() { _ = ring.Close() })
		store, err := rediscaps.NewHashStore[string](ring, cacheConfig())
		require.NoError(t, err)
		return store
	}
	store, other, tenants := open(), open(), numberedIDs(20)
	for _, tenant := range tenants {
		_, err := other.GetOrLoad(t.Context(), tenant, "ann", cacheLoads("old"))
		require.NoError(t, err)
	}
	restart := snapshot()
	for _, tenant := range tenants {
		require.NoError(t, store.Set(t.Context(), tenant, "ann", "new"))
	}
	spared := steady.Keys()
	require.NotEmpty(t, spared)
	require.NotEmpty(t, failing.Keys())

	restart()
	readOnce(t, store)
	rig.Eventually(t, "its entries are deleted", func() bool { return !strings.Contains(strings.Join(failing.Keys(), " "), "}:e:") })
	assert.Equal(t, spared, steady.Keys())
}

func TestAServerThatRefusesINFOIsNoticedOnce(t *testing.T) {
	t.Parallel()
	var s *rig.Server
	if rig.RedisBinary() != "" {
		s = rig.OwnServer(t)
		require.NoError(t, s.Proc.Do("ACL", "SETUSER", "default", "-info").Err())
	} else {
		s = rig.NewServer(t)
		p := startCache(s)
		p.mustSet("ann", "Ann")
		assert.Empty(t, p.events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK), "users' tests on miniredis stay quiet")
		answerINFO(s.Mini, func(peer *miniserver.Peer) { peer.WriteError("NOPERM no INFO") })
	}
	p := startCache(s)
	p.mustSet("ann", "Ann")
	p.mustDelete("ann")
	assert.Empty(t, p.cached("ann"))
	notices := p.events.Of(rediscaps.OpNotice, rediscaps.OutcomeOK)
	require.Len(t, notices, 1)
	assert.ErrorContains(t, notices[0].Err, "INFO")
}

// It is serial, since it looks at all goroutines.
func TestAnIdleStoreThatRemembersWritesHasNoGoroutine(t *testing.T) {
	s, _ := restartable(t)
	p := startCache(s)
	checking := p.HoldAfter("identify")
	require.NoError(t, errors.Join(rig.Together(50, func(i int) error { return p.Delete(context.Background(), strconv.Itoa(i), "ann") })...))
	checking.Await()
	checking.Open()

	stacks := make([]byte, 1<<20)
	rig.Eventually(t, "the store's goroutines have ended", func() bool {
		return !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "internal/cache.")
	})
}
