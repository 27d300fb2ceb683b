package rediscaps_test

import (
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestARequestReadsBack(t *testing.T) {
	t.Parallel()
	assert.EqualValues(t, 1, rig.Acme.Amount())
	req := rig.Acme.NFor("bytes", 1).N(2).NFor("bytes", 5).With("user", "ann").With("user", "")

	assert.Equal(t, "acme", req.Tenant())
	assert.Equal(t, []int64{2, 2, 5}, []int64{req.Amount(), req.AmountFor("files"), req.AmountFor("bytes")})
	user, ok := req.Attr("user")
	assert.True(t, ok)
	assert.Empty(t, user)
	_, ok = req.Attr("team")
	assert.False(t, ok)
}

func TestRequestsMadeFromOneDoNotChangeItOrEachOther(t *testing.T) {
	t.Parallel()
	fresh := func() rediscaps.Request {
		return rig.Acme.With("a", "0").With("b", "0").With("a", "1").NFor("x", 1).NFor("x", 2)
	}
	base := fresh()
	first := base.With("c", "first").NFor("y", 3)
	base.With("c", "second").NFor("y", 4)
	base.With("b", "changed").NFor("x", 9).N(9)

	assert.Equal(t, fresh(), base)
	assert.Equal(t, fresh().With("c", "first").NFor("y", 3), first)
}

// allocated returns the bytes that f allocates. Its callers must not be parallel tests.
func allocated(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestALongChainOfWithAndNForStaysSmallAndUnchanged(t *testing.T) {
	const n = 10_000
	chain := append(make([]rediscaps.Request, 0, n+1), rig.Acme)
	assert.Less(t, allocated(func() {
		for i := range n {
			name := strconv.Itoa(i)
			chain = append(chain, chain[i].With(name, name).NFor(name, int64(i)))
		}
	}), uint64(40<<20))

	for i := range n {
		name := strconv.Itoa(i)
		changed, _ := chain[n].With(name, "changed").Attr(name)
		value, _ := chain[n].Attr(name)
		_, early := chain[i].Attr(name)
		require.Equal(t, []any{"changed", name, false, int64(i)}, []any{changed, value, early, chain[n].AmountFor(name)})
	}
}

func TestEveryAmountOfALargeRequestIsChecked(t *testing.T) {
	t.Parallel()
	var limits []rediscaps.Limit
	req := rig.Acme
	for i := range 50 {
		limits = append(limits, rig.CapNamed(strconv.Itoa(i), 1))
		req = req.NFor(strconv.Itoa(i), -1).NFor(strconv.Itoa(i), 0)
	}
	p := rig.NewShop(t, limits...).Start()
	p.MustReserve(req)
	for _, limit := range limits {
		_, err := p.Reserve(t.Context(), req.NFor(limit.Name, -1))
		require.ErrorIs(t, err, rediscaps.ErrInvalid)
	}
}

func TestOneOfWithManyValuesStaysSmall(t *testing.T) {
	values := make([]string, 40_000)
	for i := range values {
		values[i] = strconv.Itoa(len(values) - i)
	}
	p, limit := rig.NewShop(t, rig.Projects(1)).Start(), rig.Projects(0)
	assert.Less(t, allocated(func() {
		limit.Conditions = []rediscaps.Condition{rediscaps.OneOf("user", values...)}
		require.NoError(t, p.SetLimits([]rediscaps.Limit{limit}))
	}), uint64(20<<20))

	for _, value := range append(values, "0") {
		applies, err := limit.Applies(rig.Acme.With("user", value))
		require.NoError(t, err)
		require.Equal(t, value != "0", applies)
	}
}
