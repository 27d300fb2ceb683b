package rediscaps_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

// fileStore allows 3 files and 100 bytes.
func fileStore(t *testing.T) *process {
	return newShop(t, capNamed("files", 3), capNamed("bytes", 100)).start()
}

func fileOf(size int64) rediscaps.Request { return acme.NFor("bytes", size) }

func TestNForGivesEachLimitItsOwnAmount(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	p.mustCreate(fileOf(60), 1)
	refusal := p.mustRefuse(fileOf(41))
	assert.Equal(t, shopKey("bytes", "acme"), refusal.Counter.Key)
	assert.EqualValues(t, 41, refusal.Requested)

	p.mustCreate(fileOf(40), 1)
	p.mustCreate(fileOf(0), 1)
	assert.Equal(t, byLimit{"files": 3, "bytes": 100}, p.taken(acme))

	p.mustDelete(fileOf(60))
	assert.Equal(t, byLimit{"files": 2, "bytes": 40}, p.taken(acme))
	p.mustCreate(fileOf(10).N(0), 1)
	assert.Equal(t, byLimit{"files": 2, "bytes": 50}, p.taken(acme))
}

func TestAnUnknownLimitsNameIsAConfigError(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.mustReserve(fileOf(10))
	for _, err := range []error{
		p.create(acme.NFor("bites", 1)),
		p.Release(t.Context(), acme.NFor("bites", 1)),
		r.GrowFor(t.Context(), "bites", 1),
		r.CommitFor(t.Context(), byLimit{"bites": 1}),
	} {
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, `"bites"`)
	}
	require.ErrorIs(t, r.GrowFor(t.Context(), "", 1), rediscaps.ErrConfig)
	assert.Equal(t, byLimit{"files": 1, "bytes": 10}, p.taken(acme))
}

func TestCommitNAndGrowRefuseWhatIsAmbiguous(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.mustReserve(fileOf(10))
	for instead, err := range map[string]error{"CommitFor": r.CommitN(t.Context(), 1), "GrowFor": r.Grow(t.Context(), 1)} {
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, "use "+instead)
	}
	assert.Equal(t, byLimit{"files": 1, "bytes": 10}, p.taken(acme), "the reservation is still open")

	require.NoError(t, r.CommitN(t.Context(), 0))
	assert.Equal(t, byLimit{"files": 0, "bytes": 0}, p.taken(acme))
}

func TestCommitNAndGrowApplyToAllLimitsOfOneAmount(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(9), asGlobal(capNamed("all", 9)), hourly(9)).start()
	r := p.mustReserve(acme.N(2))
	require.NoError(t, r.Grow(t.Context(), 3))
	assert.Equal(t, byLimit{"projects": 5, "all": 5, "hourly": 5}, p.taken(acme))

	p.shop.table.Insert(acme.N(4))
	require.NoError(t, r.CommitN(t.Context(), 4))
	assert.Equal(t, byLimit{"projects": 4, "all": 4, "hourly": 5}, p.taken(acme), "a window keeps its charge")
	assert.Zero(t, reservationsIn(p.shop))
}

func TestNForOnTheOnlyLimitIsNotAmbiguous(t *testing.T) {
	t.Parallel()
	p := newShop(t, capNamed("bytes", 100)).start()
	r := p.mustReserve(fileOf(10))
	require.NoError(t, r.Grow(t.Context(), 20))
	require.ErrorIs(t, r.CommitN(t.Context(), 31), rediscaps.ErrInvalid)
	p.shop.table.Insert(fileOf(25))
	require.NoError(t, r.CommitN(t.Context(), 25))
	assert.Equal(t, byLimit{"bytes": 25}, p.taken(acme))
}

func TestGrowForAndCommitForConcernOneLimit(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.mustReserve(fileOf(10))
	require.NoError(t, r.GrowFor(t.Context(), "bytes", 50))
	require.ErrorIs(t, r.GrowFor(t.Context(), "bytes", 41), rediscaps.ErrLimitExceeded)
	assert.Equal(t, byLimit{"files": 1, "bytes": 60}, p.taken(acme))

	for _, size := range []int64{-1, 61} {
		require.ErrorIs(t, r.CommitFor(t.Context(), byLimit{"bytes": size}), rediscaps.ErrInvalid)
	}
	p.shop.table.Insert(fileOf(45))
	require.NoError(t, r.CommitFor(t.Context(), byLimit{"bytes": 45}))
	assert.Equal(t, byLimit{"files": 1, "bytes": 45}, p.taken(acme))
	assert.Zero(t, reservationsIn(p.shop))
}

func TestGrowForCanStartFromNothing(t *testing.T) {
	t.Parallel()
	p := fileStore(t)
	r := p.mustReserve(fileOf(0))
	require.NoError(t, r.GrowFor(t.Context(), "bytes", 100))
	assert.Equal(t, "bytes", p.refusedBy(fileOf(1)))
	require.NoError(t, r.Cancel(t.Context()))
	p.mustCreate(fileOf(100), 1)
}

func TestARefusedGrowChargesNoLimit(t *testing.T) {
	t.Parallel()
	for _, narrow := range []rediscaps.Limit{capNamed("narrow", 2), asGlobal(capNamed("narrow", 2))} {
		p := newShop(t, projects(9), hourly(9), narrow).start()
		r := p.mustReserve(acme)
		require.ErrorIs(t, r.Grow(t.Context(), 2), rediscaps.ErrLimitExceeded)
		assert.Equal(t, byLimit{"projects": 1, "hourly": 1, "narrow": 1}, p.taken(acme))
	}
}
