package cache_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestACallerAfterAWriteNeverSharesALoadFromBeforeIt(t *testing.T) {
	t.Parallel()
	eachCacheWrite(t, func(t *testing.T, p *cacheProcess, write func(), _ string) {
		finish := p.slowLoad("ann", "old")
		write()
		assert.Equal(t, "new", p.through("ann", "new"))
		finish()
		assert.Equal(t, "new", p.cached("ann"))
	})
}

func TestAnOldLoadThatEndsDuringASecondLeavesItAlone(t *testing.T) {
	t.Parallel()
	eachCacheWrite(t, func(t *testing.T, p *cacheProcess, write func(), leaves string) {
		finishFirst := p.slowLoad("ann", "old")
		write()
		if leaves != "" {
			p.Server.Advance(time.Hour) // Only once the Set has expired can there be a second load.
		}
		finishSecond := p.slowLoad("ann", "new")
		finishFirst()
		assert.Empty(t, p.cached("ann"))

		late := p.join(t.Context(), cacheLoads("a third load"))
		assert.Equal(t, "new", finishSecond())
		assert.Equal(t, "new", late.value())
		assert.Equal(t, "new", p.cached("ann"))
	})
}

func TestAWriteDuringAnOutageStillRevokesTheLoadsOfItsProcess(t *testing.T) {
	t.Parallel()
	for name, write := range cacheWrites {
		t.Run(name, func(t *testing.T) {
			p := startCache(rig.NewServer(t))
			p.SetDown(true)
			finishFirst := p.slowLoad("ann", "old")
			early := p.join(t.Context(), cacheLoads("not shared"))
			require.ErrorIs(t, write.do(p), rediscaps.ErrUnavailable)

			finishSecond := p.slowLoad("ann", "new")
			finishFirst()
			late := p.join(t.Context(), cacheLoads("not shared"))
			p.SetDown(false)
			finishSecond()
			assert.Equal(t, "old", early.value())
			assert.Equal(t, "new", late.value())
			assert.Empty(t, p.Server.Keys(), "a load without a lease stores nothing")
		})
	}
}

func TestPagesShareTheirLoadsWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p, db := startCache(rig.NewServer(t)), new(rows)
	p.SetDown(true)
	first := p.holdPage(db.load, "ann", "bob")
	second := p.holdPage(db.load, "bob", "cy")
	assert.Equal(t, rowsOf("ann", "bob"), first())
	assert.Equal(t, rowsOf("bob", "cy"), second())
	assert.ElementsMatch(t, [][]string{{"ann", "bob"}, {"cy"}}, db.queries)
}
