package rediscaps_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

func TestAGrantGivesItsCountersWithNoFurtherRoundTrip(t *testing.T) {
	t.Parallel()
	server := redistest.New(t)
	limiter, err := rediscaps.NewCountLimiter(server.Client, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "shop", Name: "all", Max: 100, Window: time.Hour, Global: true},
			{Namespace: "shop", Name: "calls", Max: 10, Window: time.Hour, FailOpen: true},
			{Namespace: "shop", Name: "monthly", Max: 50, Period: rediscaps.Month},
			{Namespace: "shop", Name: "projects", Max: 5},
		},
		Counter: func(context.Context, rediscaps.Key) (int64, error) { return 1, nil },
	})
	require.NoError(t, err)
	left := func(counters []rediscaps.Counter) (left []string) {
		for _, c := range counters {
			left = append(left, fmt.Sprintf("%s %d/%d", c.Key.Limit, c.Available(), c.Max))
		}
		return left
	}
	req := rediscaps.For("acme")

	spent, err := limiter.SpendCounters(t.Context(), req.N(3).NFor("projects", 0))
	require.NoError(t, err)
	assert.Equal(t, []string{"all 97/100", "calls 7/10", "monthly 47/50"}, left(spent))
	assert.Positive(t, spent[1].ResetsIn)
	assert.NotZero(t, spent[2].PeriodEnd)

	_, err = limiter.SpendCounters(t.Context(), req.N(8).NFor("projects", 0))
	require.ErrorIs(t, err, rediscaps.ErrLimitExceeded)

	held, err := limiter.Reserve(t.Context(), req.N(2))
	require.NoError(t, err)
	server.SetDown(true)
	assert.Equal(t, []string{"all 95/100", "calls 5/10", "monthly 45/50", "projects 2/5"}, left(held.Counters()))

	spent, err = limiter.SpendCounters(t.Context(), req.N(0).NFor("calls", 1))
	require.NoError(t, err)
	assert.Empty(t, spent, "the limit failed open, so its numbers are not known")

	server.SetDown(false)
	require.NoError(t, held.Cancel(t.Context()))
	assert.Empty(t, held.Counters())
}
