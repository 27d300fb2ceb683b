package cache_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestTheObserverOfACacheIsToldOfEachStep(t *testing.T) {
	t.Parallel()
	p, ctx := startCache(newServer(t)), t.Context()
	p.through("ann", "Ann")
	p.mustSet("bob", "Bob")
	_, err := p.GetMany(ctx, "acme", "ann", "bob", "cy")
	require.NoError(t, err)
	require.NoError(t, p.Delete(ctx, "acme", "ann", "bob"))
	require.NoError(t, p.Clear(ctx, "acme"))
	p.setDown(true)
	require.Error(t, p.Clear(ctx, "acme"))
	p.through("ann", "Ann")

	var steps []string
	for _, e := range p.events.all {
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
