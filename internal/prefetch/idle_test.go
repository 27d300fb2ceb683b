package prefetch_test

import (
	"context"
	"flag"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// These tests look at the whole process, so they don't run in parallel.

var tenants = flag.Int("tenants", 1000, "how many tenants come once")

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // The first leaves what pools hold.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestTenantsThatComeOnceLeaveNothing(t *testing.T) {
	w := newWorld(t, calls)
	p := w.start(unobserved, prefetchOf(time.Second))
	before := liveHeap()
	const callers = 256
	var all sync.WaitGroup
	for first := range callers {
		all.Go(func() {
			for i := first; i < *tenants; i += callers {
				assert.NoError(t, p.Do(t.Context(), rediscaps.For(strconv.Itoa(i)), func(context.Context) error { return nil }))
			}
		})
	}
	all.Wait()
	remains, busy := p.control.Remains(), liveHeap()
	assert.NotZero(t, remains)
	assert.Zero(t, p.store.count(fetch))

	require.Eventually(t, func() bool { return p.control.Remains() == 0 }, patience, 10*time.Millisecond)
	require.NoError(t, p.client.Close()) // Its connections' buffers are larger than all the rest.
	after := liveHeap()
	t.Logf("%d tenants; live heap in KiB: %d before, %d at the end, %d when idle", *tenants, before>>10, busy>>10, after>>10)
	if onRealServer() { // miniredis keeps its keys on the same heap.
		assert.Less(t, after-before, int64(4<<20))
	}
	runtime.KeepAlive(p)
}

// libraryGoroutines returns the stacks of those that the library has started.
func libraryGoroutines() (stacks []string) {
	all := make([]byte, 8<<20)
	for stack := range strings.SplitSeq(string(all[:runtime.Stack(all, true)]), "\n\n") {
		_, creator, _ := strings.Cut(stack, "created by ")
		if strings.Contains(creator, "/rediscaps") && !strings.Contains(creator, "_test.") && !strings.Contains(creator, "redisproc") {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

func TestIdleLimiterKeepsNoGoroutineAndNoCounter(t *testing.T) {
	global := sliding
	global.Global = true
	w := newWorld(t, projects, calls, global)
	p := w.start(prefetchOf(100 * time.Millisecond))
	arrived, release := p.store.hold(settle)
	require.NoError(t, p.Do(w.ctx, acme, w.table.Create(acme)))
	<-arrived
	assert.NotEmpty(t, libraryGoroutines(), "the commit is under way")
	release()

	for len(p.eventsOf(rediscaps.OpPrefetch)) < 6 {
		p.mustCreate(acme, 1)
	}
	p.mustRefuse(acme.N(limit))
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Zero(t, p.control.Remains())
		assert.Empty(t, libraryGoroutines())
	}, patience, 20*time.Millisecond)
}
