package cache_test

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

// gobCodec stands for a codec of which the store knows nothing.
type gobCodec struct{}

func (gobCodec) Marshal(value any) ([]byte, error) {
	var data bytes.Buffer
	err := gob.NewEncoder(&data).Encode(value)
	return data.Bytes(), err
}

func (gobCodec) Unmarshal(data []byte, into any) error {
	return gob.NewDecoder(bytes.NewReader(data)).Decode(into)
}

// Two releases of a service's type.
type (
	userBefore struct{ Name string }
	userAfter  struct {
		Name  string
		Email string `json:",omitempty"`
	}
)

// readThrough returns what GetOrLoad gives for "ann", if the database has row.
func readThrough[T any](t *testing.T, store *rediscaps.HashStore[T], row T) (value T, loaded bool) {
	t.Helper()
	value, err := store.GetOrLoad(t.Context(), "acme", "ann", func(context.Context) (T, error) {
		loaded = true
		return row, nil
	})
	require.NoError(t, err)
	return value, loaded
}

func TestAnEntryWhoseWriterLackedAFieldIsLoadedAgainOnce(t *testing.T) {
	t.Parallel()
	for name, codec := range map[string]rediscaps.Codec{"JSON": nil, "gob": gobCodec{}} {
		t.Run(name, func(t *testing.T) {
			s, ctx := rig.NewServer(t), t.Context()
			withCodec := func(cfg *rediscaps.HashConfig) { cfg.Codec = codec }
			before, after := cacheOf[userBefore](s, withCodec), cacheOf[*userAfter](s, withCodec)
			readThrough(t, before, userBefore{"Ann"})

			row := &userAfter{"Ann", "ann@example.com"}
			for turn := range 3 {
				user, loaded := readThrough(t, after, row)
				assert.Equal(t, row, user)
				assert.Equal(t, turn == 0, loaded)
				old, _ := readThrough(t, before, userBefore{"a load by turns"})
				assert.Equal(t, "Ann", old.Name)
			}

			require.NoError(t, before.Set(ctx, "acme", "bob", userBefore{"Bob"}))
			require.NoError(t, after.Set(ctx, "acme", "cy", &userAfter{Name: "Cy"}))
			page, err := after.GetOrLoadMany(ctx, "acme", []string{"ann", "bob", "cy"},
				func(_ context.Context, missing []string) (map[string]*userAfter, error) {
					assert.Equal(t, []string{"bob"}, missing, "an empty field is not a lacking one")
					return map[string]*userAfter{"bob": {"Bob", "bob@example.com"}}, nil
				})
			require.NoError(t, err)
			assert.Equal(t, map[string]*userAfter{"ann": row, "bob": {"Bob", "bob@example.com"}, "cy": {Name: "Cy"}}, page)
		})
	}
}

func TestACallerWhoWaitsForAnOlderReleasesLoadDoesNotTakeItsValue(t *testing.T) {
	t.Parallel()
	s, loading := rig.NewServer(t), rig.NewGate(t)
	var seen rig.Events
	before, after := cacheOf[userBefore](s), cacheOf[userAfter](s, func(cfg *rediscaps.HashConfig) { cfg.Observer = seen.Observe })
	first := rig.Background(t, func() error {
		_, err := before.GetOrLoad(t.Context(), "acme", "ann", func(context.Context) (userBefore, error) {
			loading.Pass()
			return userBefore{"Ann"}, nil
		})
		return err
	})
	loading.Await()
	row := userAfter{"Ann", "ann@example.com"}
	second := rig.Background(t, func() error {
		user, err := after.GetOrLoad(t.Context(), "acme", "ann", func(context.Context) (userAfter, error) { return row, nil })
		assert.Equal(t, row, user)
		return err
	})
	rig.Eventually(t, "it has missed", func() bool { return len(seen.Of(rediscaps.OpGet, rediscaps.OutcomeMiss)) == 1 })
	loading.Open()
	require.NoError(t, errors.Join(first(), second()))
}

func TestGetReturnsWhatAWriterWithFewerFieldsStored(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	require.NoError(t, cacheOf[userBefore](s).Set(t.Context(), "acme", "ann", userBefore{"Ann"}))
	user, err := cacheOf[userAfter](s).Get(t.Context(), "acme", "ann")
	require.NoError(t, err)
	assert.Equal(t, userAfter{Name: "Ann"}, user)
}

// Entries outlive releases, so this form must stay readable.
func TestAnEntryListsItsWritersFieldsBeforeItsValue(t *testing.T) {
	t.Parallel()
	s := rig.NewServer(t)
	require.NoError(t, cacheOf[userBefore](s).Set(t.Context(), "acme", "ann", userBefore{"Ann"}))
	generation, entry := cacheKeys(s)
	assert.Equal(t, s.Admin.Get(t.Context(), generation).Val()+`s3NHVI; {"Name":"Ann"}`, s.Admin.Get(t.Context(), entry).Val())
}

func TestAnEntryThatDoesNotListItsFieldsIsJudgedByItsJSON(t *testing.T) {
	t.Parallel()
	type (
		pet   struct{ Kind, Name string }
		owner struct {
			Name string
			Note string `json:",omitempty"`
			Pets []pet
		}
	)
	for stored, complete := range map[string]bool{
		`{"Name":"Ann","Pets":[{"Kind":"cat","Name":""}]}`:         true,
		`{"Pets":[{"Name":"","Kind":"cat","Age":3}],"Name":"Ann"}`: true,
		`{"Name":"Ann","Pets":null}`:                               true,
		`{"Name":"Ann"}`:                                           false,
		`{"Name":"Ann","Pets":[{"Kind":"cat"}]}`:                   false,
	} {
		s, generation := rig.NewServer(t), strings.Repeat("0", 16)
		require.NoError(t, s.Admin.MSet(t.Context(),
			"rc1:{shop:acme}:g:users", generation, "rc1:{shop:acme}:e:users:ann", generation+"v"+stored).Err())
		value, loaded := readThrough(t, cacheOf[owner](s), owner{Name: "Ann"})
		assert.Equal(t, "Ann", value.Name)
		assert.Equal(t, !complete, loaded, stored)
	}
}

func TestAValueThatJSONWouldChangeIsReturnedButNeverCached(t *testing.T) {
	t.Parallel()
	for cause, row := range map[string]map[string]any{
		"not UTF-8":        {"name": "Ren\xe9"},
		"9007199254740993": {"id": int64(1<<53 + 1)},
	} {
		var seen rig.Events
		s, ctx := rig.NewServer(t), t.Context()
		store := cacheOf[map[string]any](s, func(cfg *rediscaps.HashConfig) { cfg.Observer = seen.Observe })
		fine := map[string]any{"name": "Bob"}
		require.NoError(t, store.Set(ctx, "acme", "ann", fine))
		err := store.Set(ctx, "acme", "ann", row)
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, cause)

		for range 2 {
			value, loaded := readThrough(t, store, row)
			assert.Equal(t, row, value)
			assert.True(t, loaded)
		}
		rows := map[string]map[string]any{"ann": row, "bob": fine}
		page, err := store.GetOrLoadMany(ctx, "acme", []string{"ann", "bob"},
			func(context.Context, []string) (map[string]map[string]any, error) { return rows, nil })
		require.NoError(t, err)
		assert.Equal(t, rows, page)
		page, err = store.GetMany(ctx, "acme", "ann", "bob")
		require.NoError(t, err)
		assert.Equal(t, map[string]map[string]any{"bob": fine}, page)
		assert.Len(t, s.Keys(), 2, "no lease is left")

		discarded := seen.Of(rediscaps.OpFill, rediscaps.OutcomeDiscarded)
		require.Len(t, discarded, 3)
		assert.ErrorContains(t, discarded[0].Err, cause)
	}
}

func TestCallersNeverShareAValueThatTheCodecCannotCopy(t *testing.T) {
	t.Parallel()
	for _, maxLoads := range []int{0, 1} {
		var seen rig.Events
		store := cacheOf[[]string](rig.NewServer(t), func(cfg *rediscaps.HashConfig) { cfg.Observer, cfg.MaxLoads = seen.Observe, maxLoads })
		values, loading, loads := make([][]string, 8), rig.NewGate(t), new(atomic.Int32)
		wait := rig.Background(t, func() error {
			return errors.Join(rig.Together(len(values), func(i int) (err error) {
				values[i], err = store.GetOrLoad(t.Context(), "acme", "ann", func(context.Context) ([]string, error) {
					loads.Add(1)
					loading.Pass()
					return []string{"\xff"}, nil
				})
				return err
			})...)
		})
		rig.Eventually(t, "all have missed", func() bool { return len(seen.Of(rediscaps.OpGet, rediscaps.OutcomeMiss)) == len(values) })
		loading.Open()
		require.NoError(t, wait())
		for _, own := range values {
			assert.Equal(t, []string{"\xff"}, own)
			own[0] = "changed by its caller"
		}
		assert.EqualValues(t, len(values), loads.Load())
	}
}

func TestARefreshToAValueThatJSONWouldChangeDropsTheEntry(t *testing.T) {
	t.Parallel()
	p := dueCache(t)
	p.holdRefresh(cacheLoads("\xff"))()
	assert.Empty(t, p.cached("ann"))
}
