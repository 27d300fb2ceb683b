package cache_test

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/cache"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestTheObserverOfACacheIsToldOfEachStep(t *testing.T) {
	t.Parallel()
	p, ctx := startCache(rig.NewServer(t)), t.Context()
	p.through("ann", "Ann")
	p.mustSet("bob", "Bob")
	_, err := p.GetMany(ctx, "acme", "ann", "bob", "cy")
	require.NoError(t, err)
	require.NoError(t, p.Delete(ctx, "acme", "ann", "bob"))
	require.NoError(t, p.Clear(ctx, "acme"))
	p.SetDown(true)
	require.Error(t, p.Clear(ctx, "acme"))
	p.through("ann", "Ann")

	var steps []string
	for _, e := range p.events.All {
		assert.Equal(t, rediscaps.StoreHash, e.Store)
		assert.Equal(t, rediscaps.Key{Namespace: "shop", Limit: "users", Tenant: "acme"}, e.Counter.Key)
		assert.Equal(t, e.Outcome == rediscaps.OutcomeFailed || e.Outcome == rediscaps.OutcomeFallback, e.Err != nil)
		steps = append(steps, fmt.Sprint(e.Op, " ", e.Outcome, " ", e.Amount))
	}
	assert.Equal(t, []string{
		"get miss 1", "load ok 1", "fill ok 1", "set ok 1", "get hit 2", "get miss 1", "delete ok 2", "clear ok 1",
		"clear failed 1", "get fallback 1", "load ok 1",
	}, steps)
}

func TestWithNoObserverOnlyTheEventsThatCarryAnErrorGoOut(t *testing.T) {
	t.Parallel()
	w, ctx := rig.NewServer(t).Connect(), t.Context()
	var steps []string
	c := cache.New(w.Client, cache.Config{
		Namespace: "shop", Name: "users", TTL: time.Hour, Timeout: rig.Patience, MaxValueSize: 3, Lua: os.DirFS("../.."),
		Errors:     cache.Errors{Unavailable: func(_ context.Context, cause error) error { return cause }},
		ErrorsOnly: true,
		Observe: func(_ context.Context, e cache.Event) {
			assert.Zero(t, e.Start)
			assert.ErrorIs(t, e.Err, rig.ErrSwitchedOff)
			steps = append(steps, fmt.Sprint(e.Op, " ", e.Outcome))
		},
	})
	get := func() error {
		return c.Get(ctx, "acme", []string{"ann", "bob"}, func(int, cache.Result) error { return nil })
	}
	require.NoError(t, c.Set(ctx, "acme", "ann", cache.Result{Body: "Ann"}, time.Hour))
	require.NoError(t, get())
	w.SetDown(true)
	require.Error(t, get())
	assert.Equal(t, []string{"get failed"}, steps)
}
