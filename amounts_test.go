package rediscaps_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// fileStore allows 3 files and 100 bytes.
func fileStore(t *testing.T) *rig.Process {
	return rig.NewShop(t, rig.CapNamed("files", 3), rig.CapNamed("bytes", 100)).Start()
}

func TestNForGivesEachLimitItsOwnAmount(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	p.MustCreate(rig.FileOf(60), 1)
	refusal := p.MustRefuse(rig.FileOf(41))
	assert.Equal(t, rig.ShopKey("bytes", "acme"), refusal.Counter.Key)
	assert.EqualValues(t, 41, refusal.Requested)

	p.MustCreate(rig.FileOf(40), 1)
	p.MustCreate(rig.FileOf(0), 1)
	assert.Equal(t, rig.ByLimit{"files": 3, "bytes": 100}, p.Taken(rig.Acme))

	p.MustDelete(rig.FileOf(60))
	assert.Equal(t, rig.ByLimit{"files": 2, "bytes": 40}, p.Taken(rig.Acme))
	p.MustCreate(rig.FileOf(10).N(0), 1)
	assert.Equal(t, rig.ByLimit{"files": 2, "bytes": 50}, p.Taken(rig.Acme))
}

func TestAnUnknownLimitsNameIsAConfigError(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.MustReserve(rig.FileOf(10))
	for _, err := range []error{
		p.Create(rig.Acme.NFor("bites", 1)),
		p.Release(t.Context(), rig.Acme.NFor("bites", 1)),
		r.GrowFor(t.Context(), "bites", 1),
		r.CommitFor(t.Context(), rig.ByLimit{"bites": 1}),
	} {
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, `"bites"`)
	}
	require.ErrorIs(t, r.GrowFor(t.Context(), "", 1), rediscaps.ErrConfig)
	assert.Equal(t, rig.ByLimit{"files": 1, "bytes": 10}, p.Taken(rig.Acme))
}

func TestCommitNAndGrowRefuseWhatIsAmbiguous(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.MustReserve(rig.FileOf(10))
	for instead, err := range map[string]error{"CommitFor": r.CommitN(t.Context(), 1), "GrowFor": r.Grow(t.Context(), 1)} {
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, "use "+instead)
	}
	assert.Equal(t, rig.ByLimit{"files": 1, "bytes": 10}, p.Taken(rig.Acme), "the reservation is still open")

	require.NoError(t, r.CommitN(t.Context(), 0))
	assert.Equal(t, rig.ByLimit{"files": 0, "bytes": 0}, p.Taken(rig.Acme))
}

func TestCommitNAndGrowApplyToAllLimitsOfOneAmount(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(9), rig.AsGlobal(rig.CapNamed("all", 9)), rig.Hourly(9)).Start()
	r := p.MustReserve(rig.Acme.N(2))
	require.NoError(t, r.Grow(t.Context(), 3))
	assert.Equal(t, rig.ByLimit{"projects": 5, "all": 5, "hourly": 5}, p.Taken(rig.Acme))

	p.Shop.Table.Insert(rig.Acme.N(4))
	require.NoError(t, r.CommitN(t.Context(), 4))
	assert.Equal(t, rig.ByLimit{"projects": 4, "all": 4, "hourly": 5}, p.Taken(rig.Acme), "a window keeps its charge")
	assert.Zero(t, rig.ReservationsIn(p.Shop))
}

func TestNForOnTheOnlyLimitIsNotAmbiguous(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.CapNamed("bytes", 100)).Start()
	r := p.MustReserve(rig.FileOf(10))
	require.NoError(t, r.Grow(t.Context(), 20))
	require.ErrorIs(t, r.CommitN(t.Context(), 31), rediscaps.ErrInvalid)
	p.Shop.Table.Insert(rig.FileOf(25))
	require.NoError(t, r.CommitN(t.Context(), 25))
	assert.Equal(t, rig.ByLimit{"bytes": 25}, p.Taken(rig.Acme))
}

func TestGrowForAndCommitForConcernOneLimit(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.MustReserve(rig.FileOf(10))
	require.NoError(t, r.GrowFor(t.Context(), "bytes", 50))
	require.ErrorIs(t, r.GrowFor(t.Context(), "bytes", 41), rediscaps.ErrLimitExceeded)
	assert.Equal(t, rig.ByLimit{"files": 1, "bytes": 60}, p.Taken(rig.Acme))

	for _, size := range []int64{-1, 61} {
		require.ErrorIs(t, r.CommitFor(t.Context(), rig.ByLimit{"bytes": size}), rediscaps.ErrInvalid)
	}
	p.Shop.Table.Insert(rig.FileOf(45))
	require.NoError(t, r.CommitFor(t.Context(), rig.ByLimit{"bytes": 45}))
	assert.Equal(t, rig.ByLimit{"files": 1, "bytes": 45}, p.Taken(rig.Acme))
	assert.Zero(t, rig.ReservationsIn(p.Shop))
}

func TestGrowForCanStartFromNothing(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.MustReserve(rig.FileOf(0))
	require.NoError(t, r.GrowFor(t.Context(), "bytes", 100))
	assert.Equal(t, "bytes", p.RefusedBy(rig.FileOf(1)))
	require.NoError(t, r.Cancel(t.Context()))
	p.MustCreate(rig.FileOf(100), 1)
}

func TestARefusedGrowChargesNoLimit(t *testing.T) {
	t.Parallel()
	for _, narrow := range []rediscaps.Limit{rig.CapNamed("narrow", 2), rig.AsGlobal(rig.CapNamed("narrow", 2))} {
		p := rig.NewShop(t, rig.Projects(9), rig.Hourly(9), narrow).Start()
		r := p.MustReserve(rig.Acme)
		require.ErrorIs(t, r.Grow(t.Context(), 2), rediscaps.ErrLimitExceeded)
		assert.Equal(t, rig.ByLimit{"projects": 1, "hourly": 1, "narrow": 1}, p.Taken(rig.Acme))
	}
}
