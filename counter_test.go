package rediscaps_test

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestKeysWithTheSameValuesAreEqual(t *testing.T) {
	t.Parallel()
	base := rig.ShopKey("own", "acme")
	key := base.With("zone", "eu").With("user", "bob").With("user", "a\nn:n")
	assert.Equal(t, base.With("user", "a\nn:n").With("zone", "eu"), key)
	assert.NotEqual(t, base, base.With("user", ""))

	key.Values()["zone"] = "us"
	assert.Equal(t, "eu", key.Value("zone"))
	assert.Empty(t, key.Value("team"))
	assert.Equal(t, `"own" in "shop" for tenant "acme", "user"="a\nn:n", "zone"="eu"`, key.String())
	assert.Equal(t, `"all" in "shop"`, rig.ShopKey("all", "").String())
}

func TestACountersJSON(t *testing.T) {
	t.Parallel()
	for form, counter := range map[string]rediscaps.Counter{
		`{"key": {"namespace": "shop", "limit": "own", "tenant": "acme", "variables": {"user": "ann"}},
		  "max": 10, "used": 3, "reserved": 2, "available": 5}`: {
			Key: rig.ShopKey("own", "acme").With("user", "ann"), Max: 10, Used: 3, Reserved: 2,
		},
		`{"key": {"namespace": "shop", "limit": "all"}, "max": "unlimited", "used": 3, "reserved": 0, "available": "unlimited"}`: {
			Key: rig.ShopKey("all", ""), Max: rediscaps.Unlimited, Used: 3,
		},
		`{"key": {"namespace": "shop", "limit": "rate", "tenant": "a b"},
		  "max": 2, "used": 3, "reserved": 0, "available": 0, "window": "1m", "resets_in": "41.5s"}`: {
			Key: rig.ShopKey("rate", "a b"), Max: 2, Used: 3, Window: time.Minute, ResetsIn: 41500 * time.Millisecond,
		},
		`{"key": {"namespace": "shop", "limit": "exports"}, "max": 2, "used": 0, "reserved": 1, "available": 1, "concurrent": true}`: {
			Key: rig.ShopKey("exports", ""), Max: 2, Reserved: 1, Concurrent: true,
		},
		`{"key": {"namespace": "shop", "limit": "tokens"}, "max": 9, "used": 4, "reserved": 0, "available": 5,
		  "resets_in": "1h0m1.234s", "period_start": "2027-01-01T00:00:00Z", "period_end": "2027-02-01T00:00:00Z"}`: {
			Key: rig.ShopKey("tokens", ""), Max: 9, Used: 4, ResetsIn: time.Hour + 1234*time.Millisecond,
			PeriodStart: time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC), PeriodEnd: time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC),
		},
		`{"key": {"namespace": "shop", "limit": "own", "tenant": "a+b", "variables": {"user": "%FF"}, "escaped": true},
		  "max": 0, "used": 0, "reserved": 0, "available": 0}`: {
			Key: rig.ShopKey("own", "a b").With("user", "\xff"),
		},
	} {
		written, err := json.Marshal(counter)
		require.NoError(t, err)
		assert.JSONEq(t, form, string(written))

		var read rediscaps.Counter
		require.NoError(t, json.Unmarshal([]byte(form), &read))
		assert.Equal(t, counter, read)
	}
}

func TestBadJSONForACounterNamesTheCause(t *testing.T) {
	t.Parallel()
	const key = `"key": {"namespace": "shop", "limit": "own"`
	for cause, form := range map[string]string{
		`"max" is missing`:      `{` + key + `}, "used": 1}`,
		`separate thousands`:    `{` + key + `}, "max": 10.000, "used": 1}`,
		`found 1.000, expected`: `{` + key + `}, "max": 10, "used": 1.000}`,
		`unknown field "left"`:  `{` + key + `}, "max": 1, "used": 1, "left": 0}`,
		`unknown field "user"`:  `{` + key + `, "user": "ann"}, "max": 1, "used": 1}`,
		`invalid URL escape`:    `{` + key + `, "tenant": "%", "escaped": true}, "max": 1, "used": 1}`,
		`null is not a string`:  `{` + key + `, "variables": {"user": null}}, "max": 1, "used": 1}`,
		`"limit" is missing`:    `{"key": {"namespace": "shop"}, "max": 1, "used": 1}`,
		`"soon" is not a durat`: `{` + key + `}, "max": 1, "used": 1, "resets_in": "soon"}`,
	} {
		counter := rediscaps.Counter{Max: 7}
		err := json.Unmarshal([]byte(form), &counter)
		require.ErrorIs(t, err, rediscaps.ErrConfig, cause)
		require.ErrorContains(t, err, cause)
		assert.Equal(t, rediscaps.Counter{Max: 7}, counter)
	}
}

func TestAGrantGivesItsCountersWithNoFurtherRoundTrip(t *testing.T) {
	t.Parallel()
	rig.MonthWithTimeLeft()
	server := redistest.New(t)
	limiter, err := rediscaps.NewCountLimiter(server.Client, rediscaps.CountConfig{
		Limits: []rediscaps.Limit{
			{Namespace: "shop", Name: "all", Max: 100, Window: time.Hour, Global: true},
			{Namespace: "shop", Name: "calls", Max: 10, Window: time.Hour, FailOpen: true},
			{Namespace: "shop", Name: "monthly", Max: 50, Period: rediscaps.Month},
			{Namespace: "shop", Name: "projects", Max: 5},
		},
		Counter: func(context.Context, rediscaps.Key) (int64, error) { return 1, nil },
		Timeout: rig.Patience,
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
