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
)

// restartable returns a server, and snapshot, whose result restarts the server
// with the data that it had then. Without a real one, miniredis fakes INFO.
func restartable(t *testing.T) (s *server, snapshot func() (restart func())) {
	if redisBinary() != "" {
		s = ownServer(t)
		return s, func() func() {
			require.NoError(t, s.proc.Do("SAVE").Err())
			return func() { require.NoError(t, s.proc.Restart()) }
		}
	}
	s = newServer(t)
	identity := new(atomic.Uint32)
	identity.Store(uint32(s.mini.Server().Addr().Port) << 16)
	answerINFO(s.mini, func(peer *miniserver.Peer) {
		peer.WriteBulk(fmt.Sprintf("role:master\r\nmaster_replid:%08x%032d\r\n", identity.Load(), 0))
	})
	return s, func() func() {
		saved := make(map[string]string)
		for _, key := range s.mini.Keys() {
			saved[key], _ = s.mini.Get(key)
		}
		return func() {
			s.mini.FlushAll()
			for key, value := range saved {
				require.NoError(t, s.mini.Set(key, value))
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
	eventually(t, "Redis answers", func() bool {
		_, err := store.Get(t.Context(), "reader", "any")
		return errors.Is(err, rediscaps.ErrMiss)
	})
}

// awaitGone waits until a process that has written nothing finds none of the ids.
func awaitGone(t *testing.T, observer *rediscaps.HashStore[string], ids ...string) {
	t.Helper()
	eventually(t, "the old values are deleted again", func() bool {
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
	p.setDown(true)
	require.Error(t, p.Delete(t.Context(), "acme", "ann"))
	p.setDown(false)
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
			p.once(step, func(func() error) error { return errSwitchedOff })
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
	eventually(t, "Redis answers", func() bool { return p.Set(t.Context(), "acme", "bob", "Bob") == nil })
	awaitGone(t, other.HashStore, "ann")

	// A second check begins only after the first has had its time.
	p.through("ann", "new")
	for range 2 {
		checked := p.holdAfter("identify")
		p.cached("ann")
		checked.await()
		checked.open()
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
	if redisBinary() == "" {
		t.Skip("needs a real server, since miniredis takes too long for so many scripts")
	}
	const tenants = 10_000
	s, snapshot := restartable(t)
	store := cacheOf[string](s)
	require.NoError(t, errors.Join(together(100, func(i int) (err error) {
		for tenant := i; tenant < tenants && err == nil; tenant += 100 {
			err = store.Set(t.Context(), strconv.Itoa(tenant), "ann", "Ann")
		}
		return err
	})...))
	snapshot()()
	readOnce(t, store)
	eventually(t, "only the generations are left", func() bool { return s.admin.DBSize(t.Context()).Val() == tenants })
}

func TestTheRestartOfOneShardSparesTheOthers(t *testing.T) {
	t.Parallel()
	failing, snapshot := restartable(t)
	steady, _ := restartable(t)
	open := func() *rediscaps.HashStore[string] {
		ring := redis.NewRing(&redis.RingOptions{
			Addrs: map[string]string{"a": failing.addrs[0], "b": steady.addrs[0]}, HeartbeatFrequency: patience,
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
	spared := steady.keys()
	require.NotEmpty(t, spared)
	require.NotEmpty(t, failing.keys())

	restart()
	readOnce(t, store)
	eventually(t, "its entries are deleted", func() bool { return !strings.Contains(strings.Join(failing.keys(), " "), "}:e:") })
	assert.Equal(t, spared, steady.keys())
}

func TestAServerThatRefusesINFOIsNoticedOnce(t *testing.T) {
	t.Parallel()
	var s *server
	if redisBinary() != "" {
		s = ownServer(t)
		require.NoError(t, s.proc.Do("ACL", "SETUSER", "default", "-info").Err())
	} else {
		s = newServer(t)
		p := startCache(s)
		p.mustSet("ann", "Ann")
		assert.Empty(t, p.events.of(rediscaps.OpNotice, rediscaps.OutcomeOK), "users' tests on miniredis stay quiet")
		answerINFO(s.mini, func(peer *miniserver.Peer) { peer.WriteError("NOPERM no INFO") })
	}
	p := startCache(s)
	p.mustSet("ann", "Ann")
	p.mustDelete("ann")
	assert.Empty(t, p.cached("ann"))
	notices := p.events.of(rediscaps.OpNotice, rediscaps.OutcomeOK)
	require.Len(t, notices, 1)
	assert.ErrorContains(t, notices[0].Err, "INFO")
}

// It is serial, since it looks at all goroutines.
func TestAnIdleStoreThatRemembersWritesHasNoGoroutine(t *testing.T) {
	s, _ := restartable(t)
	p := startCache(s)
	checking := p.holdAfter("identify")
	require.NoError(t, errors.Join(together(50, func(i int) error { return p.Delete(context.Background(), strconv.Itoa(i), "ann") })...))
	checking.await()
	checking.open()

	stacks := make([]byte, 1<<20)
	eventually(t, "the store's goroutines have ended", func() bool {
		return !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "internal/cache.")
	})
}
