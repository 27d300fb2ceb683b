package compat_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/e2e/compat/internal/worker"
)

const (
	blockRoom  = 400 // enough for blocks
	leastBlock = 4   // that two creates are sure to get
)

// newPrefetchPair has today's worker first, with Prefetch, and the released one second.
func newPrefetchPair(t *testing.T, limit rediscaps.Limit) *pair {
	needsServer(t)
	p := newPair(t, today, released)
	limit.Max = blockRoom
	prefetching := settingsFor(limit)
	prefetching["Prefetch"] = lease / 3
	p.first.startLimiter(prefetching, false)
	p.second.startLimiter(settingsFor(limit), false)
	return p
}

// taken is what the released worker sees as used or reserved.
func (p *pair) taken() int {
	usage := p.second.usage("Read")[0]
	return int(usage.Used + usage.Reserved)
}

// takeBlock has the first worker create two, which gets it a block.
func (p *pair) takeBlock() {
	p.t.Helper()
	require.Equal(p.t, 2, p.first.create(1)+p.first.create(1))
	for deadline := time.Now().Add(worker.Patience); p.taken() < 2+leastBlock; time.Sleep(time.Millisecond) {
		require.True(p.t, time.Now().Before(deadline), "no block was taken")
	}
}

func TestTheReleasedWorkerRespectsABlock(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects, calls} {
		t.Run(limit.Name, func(t *testing.T) {
			p := newPrefetchPair(t, limit)
			p.takeBlock()
			p.second.do("Refresh", none)
			block := blockRoom - 2 - p.second.create(blockRoom)
			require.GreaterOrEqual(t, block, leastBlock)
			require.Equal(t, 1, p.first.create(1))
			p.first.do("Drain", none)
			assert.Equal(t, block-1, p.second.create(block))
			assert.Zero(t, p.first.create(1))
		})
	}
}

func TestTheReleasedWorkerSweepsADeadWorkersBlock(t *testing.T) {
	p := newPrefetchPair(t, projects)
	p.takeBlock()
	require.Equal(t, 1, p.first.create(1))
	p.first.Kill()
	p.Advance(lease + time.Second)
	assert.Equal(t, blockRoom-3, p.second.create(blockRoom))
}

func TestABlockFreesNothingOfAWindowThatTheReleasedWorkerOpened(t *testing.T) {
	p := newPrefetchPair(t, calls)
	p.takeBlock()
	p.Advance(window + time.Second)
	require.Equal(t, blockRoom, p.second.create(blockRoom))
	p.first.do("Drain", none)
	assert.Zero(t, p.race(4))
}

func TestRandomStepsWithBlocksFillTheLimitExactly(t *testing.T) {
	t.Parallel()
	for _, limit := range []rediscaps.Limit{projects, calls} {
		for seed := range uint64(2) {
			t.Run(fmt.Sprint(limit.Name, " seed ", seed), func(t *testing.T) {
				p, random := newPrefetchPair(t, limit), rand.New(rand.NewPCG(seed, 13))
				p.takeBlock()
				for range 50 {
					switch w, step := p.both()[random.IntN(2)], random.IntN(10); {
					case step < 6:
						p.race(1 + random.IntN(16))
					case step < 8:
						recount := begin[worker.None](w, "Refresh", none)
						p.first.create(5)
						recount()
					case step == 8:
						p.first.do("Drain", none)
					case limit.Window == 0:
						w.do("Release", int64(1+p.rows()/4))
					}
					require.LessOrEqual(t, p.rows(), blockRoom)
				}
				p.first.do("Drain", none)
				require.Equal(t, p.rows(), p.taken())
				p.second.do("Refresh", none)
				p.second.create(blockRoom)
				assert.Equal(t, blockRoom, p.rows())
			})
		}
	}
}
