package cache_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestCacheReturnsWhatWasSetUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	a, b := startCache(s), startCache(s)
	assert.Empty(t, b.cached("ann"))
	assert.Empty(t, s.Keys(), "a miss writes nothing")

	for _, id := range []string{"ann", "bob", "cy"} {
		a.mustSet(id, "first")
		a.mustSet(id, "Dr "+id)
	}
	assert.Equal(t, "Dr ann", b.cached("ann"))
	require.NoError(t, a.Delete(t.Context(), "acme", "ann", "cy", "nobody"))

	values, err := b.GetMany(t.Context(), "acme", "ann", "bob", "cy", "bob")
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"bob": "Dr bob"}, values)
}

func TestCacheCallsTakeOneRoundTrip(t *testing.T) {
	t.Parallel()
	p, ctx := startCache(rig.NewServer(t)), t.Context()
	ids := make([]string, 3900) // The most that one command takes.
	for i := range ids {
		ids[i] = strconv.Itoa(i)
	}
	p.mustDelete("0") // Redis learns the scripts.
	p.mustSet("0", "first")

	assert.Equal(t, [][]string{{"set"}}, p.During(func() { p.mustSet("3899", "last") }))
	assert.Equal(t, [][]string{{"mget"}}, p.During(func() { assert.Equal(t, "first", p.cached("0")) }))
	assert.Equal(t, [][]string{{"mget"}}, p.During(func() { assert.Equal(t, "first", p.through("0", "loaded")) }))
	assert.Equal(t, [][]string{{"mget"}}, p.During(func() {
		values, err := p.GetMany(ctx, "acme", ids...)
		assert.NoError(t, err)
		assert.Equal(t, map[string]string{"0": "first", "3899": "last"}, values)
	}))
	assert.Equal(t, [][]string{{"unlink"}}, p.During(func() { assert.NoError(t, p.Delete(ctx, "acme", ids...)) }))
	assert.Empty(t, p.cached("3899"))
	assert.Empty(t, p.During(func() {
		values, err := p.GetMany(ctx, "acme")
		assert.NoError(t, err)
		assert.Empty(t, values)
		assert.NoError(t, p.Delete(ctx, "acme"))
	}), "no ids, no I/O")
}

func TestClearRemovesOneKeyAndSparesOtherTenantsAndStores(t *testing.T) {
	t.Parallel()
	s, ctx := rig.NewServer(t), t.Context()
	p := startCache(s)
	otherStore := startCache(s, func(cfg *rediscaps.HashConfig) { cfg.Name = "teams" })
	otherNamespace := startCache(s, func(cfg *rediscaps.HashConfig) { cfg.Namespace = "blog" })
	ids := strings.Split("abcdefghijklmnopqrstuvwxyz", "")
	for _, id := range ids {
		p.mustSet(id, "cleared")
	}
	otherStore.mustSet("a", "team")
	otherNamespace.mustSet("a", "author")
	require.NoError(t, p.Set(ctx, "acme2", "a", "neighbour"))
	p.mustDelete("nobody") // Redis learns the script.
	before := len(s.Keys())

	assert.Equal(t, [][]string{{"unlink"}}, p.During(func() { require.NoError(t, p.Clear(ctx, "acme")) }))
	assert.Len(t, s.Keys(), before-1, "the work does not grow with the entries")

	p.mustSet("a", "fresh")
	values, err := p.GetMany(ctx, "acme", ids...)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"a": "fresh"}, values, "a new entry brings no old one back")
	assert.Equal(t, "loaded", p.through("b", "loaded"))
	assert.Equal(t, "team", otherStore.cached("a"))
	assert.Equal(t, "author", otherNamespace.cached("a"))
	neighbour, err := p.Get(ctx, "acme2", "a")
	require.NoError(t, err)
	assert.Equal(t, "neighbour", neighbour)
}

func TestEachCacheEntryHasItsOwnTTL(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	require.NoError(t, p.SetTTL(t.Context(), "acme", "day", "x", 24*time.Hour))
	p.mustSet("hour", "x")
	p.through("loaded", "x")
	require.NoError(t, p.SetTTL(t.Context(), "acme", "minutes", "x", 5*time.Minute))
	left := func() map[string]string {
		values, err := p.GetMany(t.Context(), "acme", "day", "hour", "loaded", "minutes")
		require.NoError(t, err)
		return values
	}

	s.Advance(4 * time.Minute)
	assert.Len(t, left(), 4)
	s.Advance(time.Minute)
	assert.Equal(t, map[string]string{"day": "x", "hour": "x", "loaded": "x"}, left())
	s.Advance(55 * time.Minute)
	assert.Equal(t, map[string]string{"day": "x"}, left())
	s.Advance(23 * time.Hour)
	assert.Empty(t, s.Keys(), "every key had a TTL")
}

func TestACacheTTLIsExactToTheMillisecond(t *testing.T) {
	t.Parallel()
	const ttl = time.Hour + 750*time.Millisecond
	s := rig.NewServer(t)
	p := startCache(s)
	began := time.Now()
	require.NoError(t, p.SetTTL(t.Context(), "acme", "ann", "x", ttl))
	keys := s.Keys()
	require.Len(t, keys, 2, "the entry and its generation")
	for _, key := range keys {
		left := s.Admin.PTTL(t.Context(), key).Val()
		assert.LessOrEqual(t, left, ttl)
		assert.GreaterOrEqual(t, left, ttl-time.Since(began)-time.Millisecond)
	}

	require.NoError(t, p.SetTTL(t.Context(), "acme", "ann", "x", 250*time.Millisecond))
	s.Advance(249 * time.Millisecond)
	if s.Mini != nil { // Elsewhere real time passes too.
		assert.Equal(t, "x", p.cached("ann"))
	}
	s.Advance(time.Millisecond)
	assert.Empty(t, p.cached("ann"))
}

// verbatimCodec stores a string's bytes as they are.
type verbatimCodec struct{}

func (verbatimCodec) Marshal(value any) ([]byte, error) { return fmt.Append(nil, value), nil }

func (verbatimCodec) Unmarshal(data []byte, into any) error {
	text, ok := into.(*string)
	if !ok {
		return fmt.Errorf("a %T is no *string", into)
	}
	*text = string(data)
	return nil
}

func cacheVerbatim(cfg *rediscaps.HashConfig) { cfg.Codec = verbatimCodec{} }

func TestEmptyAndBinaryValuesRoundTrip(t *testing.T) {
	t.Parallel()
	s, ctx := rig.NewServer(t), t.Context()
	verbatim := startCache(s, cacheVerbatim)
	asJSON := cacheOf[[]byte](s, func(cfg *rediscaps.HashConfig) { cfg.Name = "blobs" })
	for i, value := range []string{"", "\x00", "\xff\xfe\r\n\x00", "n", "l" + strings.Repeat("0", 32)} {
		id := strconv.Itoa(i)
		verbatim.mustSet(id, value)
		assert.Equal(t, value, verbatim.through(id, "a miss"))
		assert.Equal(t, value, verbatim.through("loaded"+id, value))
		assert.Equal(t, value, verbatim.through("loaded"+id, "a miss"))

		require.NoError(t, asJSON.Set(ctx, "acme", id, []byte(value)))
		got, err := asJSON.Get(ctx, "acme", id)
		require.NoError(t, err)
		assert.Equal(t, []byte(value), got)
	}
}

func TestAnEntryOfAnotherTypeIsAnErrorAndIsLoadedAgain(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s)
	require.NoError(t, cacheOf[int](s).Set(t.Context(), "acme", "ann", 7))
	p.mustSet("bob", "Bob")

	_, err := p.Get(t.Context(), "acme", "ann")
	require.ErrorIs(t, err, rediscaps.ErrDecode)
	assert.NotErrorIs(t, err, rediscaps.ErrMiss)
	assert.ErrorContains(t, err, `id "ann" in store "users", as a string`)

	values, err := p.GetMany(t.Context(), "acme", "ann", "bob")
	assert.ErrorIs(t, err, rediscaps.ErrDecode)
	assert.Equal(t, map[string]string{"bob": "Bob"}, values)

	assert.Equal(t, "Ann", p.through("ann", "Ann"))
	assert.Equal(t, "Ann", p.cached("ann"))
}

func TestAValueOverMaxValueSizeIsNotCached(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	p := startCache(s, cacheVerbatim)
	most := strings.Repeat("x", 1<<20)

	p.mustDelete("nobody") // Redis learns the script.
	var refusal *rediscaps.SizeError
	assert.Equal(t, [][]string{{"unlink"}}, p.During(func() { require.ErrorAs(t, p.Set(t.Context(), "acme", "ann", most+"x"), &refusal) }))
	assert.Equal(t, [2]int64{1 << 20, 1<<20 + 1}, [2]int64{refusal.Max, refusal.Size})

	assert.Len(t, p.through("ann", most+"x"), 1<<20+1)
	assert.Empty(t, p.cached("ann"))
	discarded := p.events.Of(rediscaps.OpFill, rediscaps.OutcomeDiscarded)
	require.Len(t, discarded, 1)
	assert.ErrorIs(t, discarded[0].Err, rediscaps.ErrTooLarge)

	assert.Len(t, startCache(s, cacheVerbatim).through("ann", most), 1<<20, "no lease is left")
	assert.Len(t, p.cached("ann"), 1<<20)
}

func TestAwkwardTenantsAndIDsNeverShareAnEntry(t *testing.T) {
	t.Parallel()
	p, ctx := startCache(rig.NewServer(t), cacheVerbatim), t.Context()
	names := []string{
		"a", "a:b", "b", ":", "}", "{}", "{a}", "}:e:users:a", "*", "a b", "a+b", "a%3Ab", "\n", "\xff", "\xfe",
		strings.Repeat("é", rediscaps.MaxIDLength/2),
	}
	for _, tenant := range names {
		for _, id := range names {
			require.NoError(t, p.Set(ctx, tenant, id, tenant+"/"+id))
		}
	}
	for _, tenant := range names {
		values, err := p.GetMany(ctx, tenant, names...)
		require.NoError(t, err)
		for _, id := range names {
			assert.Equal(t, tenant+"/"+id, values[id])
		}
		require.NoError(t, p.Clear(ctx, tenant))
	}
}

func TestDeleteAndClearWorkUnderACancelledContext(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	p.mustSet("ann", "Ann")
	p.mustSet("bob", "Bob")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()

	_, err := p.Get(ctx, "acme", "ann")
	assert.Equal(t, context.Canceled, err)
	require.NoError(t, p.Delete(ctx, "acme", "ann"))
	assert.Empty(t, p.cached("ann"))
	require.NoError(t, p.Clear(ctx, "acme"))
	assert.Empty(t, p.cached("bob"))
}

func TestCacheCallsWithoutALoaderFailWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	p := startCache(rig.NewServer(t))
	p.mustSet("ann", "Ann")
	p.SetDown(true)
	for name, write := range cacheWrites {
		assert.ErrorIs(t, write.do(p), rediscaps.ErrUnavailable, name)
	}
	_, err := p.Get(t.Context(), "acme", "ann")
	assert.ErrorIs(t, err, rediscaps.ErrUnavailable)
	assert.NotErrorIs(t, err, rediscaps.ErrMiss)
	_, err = p.GetMany(t.Context(), "acme", "ann")
	assert.ErrorIs(t, err, rediscaps.ErrUnavailable)

	p.SetDown(false)
	assert.Empty(t, p.cached("ann"))
}
