package capstest_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

var monthly = rediscaps.Limit{Namespace: "ai", Name: "monthly", Max: 1000, Period: rediscaps.Month, Unit: "tokens"}

func TestABudgetStartsAgainEachMonth(t *testing.T) {
	redis, table := capstest.NewRedis(t), capstest.NewTable(monthly)
	redis.SetTime(time.Date(2031, time.January, 31, 23, 0, 0, 0, time.UTC))
	table.SetClock(redis.Now)
	ai, err := rediscaps.NewCountLimiter(redis.Client, rediscaps.CountConfig{
		Limits:    []rediscaps.Limit{monthly},
		SpentFunc: table.Spent,
		Timeout:   time.Minute,
	})
	require.NoError(t, err)
	req := rediscaps.For("acme").NFor("tokens", 600)
	call := func() error { return ai.Do(t.Context(), req, table.Create(req)) }

	require.NoError(t, call())
	redis.Flush() // The table remembers.
	var refusal *rediscaps.LimitError
	require.ErrorAs(t, call(), &refusal)
	require.Equal(t, time.Hour, refusal.RetryAfter)

	redis.Advance(time.Hour)
	require.NoError(t, call())
}

func TestAdvanceEndsAPeriodWithoutSetTime(t *testing.T) {
	rdb := capstest.NewRedis(t)
	rdb.Advance(40 * 24 * time.Hour)
	shown, err := rdb.Client.Time(t.Context()).Result()
	require.NoError(t, err)
	assert.WithinDuration(t, time.Now().Add(40*24*time.Hour), shown, time.Hour)
	assert.WithinDuration(t, rdb.Now(), shown, time.Hour)
}

func TestSetTimeAgesWhatIsStoredOnlyForward(t *testing.T) {
	rdb, create := spentWindow(t)
	start := time.Date(2001, time.March, 1, 0, 0, 0, 0, time.UTC)
	rdb.SetTime(start)
	rdb.SetTime(start.Add(59 * time.Minute))
	var refusal *rediscaps.LimitError
	require.ErrorAs(t, create(), &refusal)
	assert.Equal(t, time.Minute, refusal.RetryAfter)
	assert.Equal(t, start.Add(59*time.Minute), rdb.Now())
}

func TestALimitThatReturnsAfterAdvanceIsCountedAgain(t *testing.T) {
	rdb, table := capstest.NewRedis(t), capstest.NewTable()
	rdb.Advance(time.Hour)
	projects := []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 2}}
	limiter, err := rediscaps.NewCountLimiter(rdb.Client, rediscaps.CountConfig{Limits: projects, Counter: table.Counter, Timeout: time.Minute})
	require.NoError(t, err)
	create := func() error { return limiter.Do(t.Context(), acme, table.Create(acme)) }

	require.NoError(t, create())
	require.NoError(t, limiter.SetLimits([]rediscaps.Limit{{Namespace: "shop", Name: "other", Max: 9}}))
	require.NoError(t, create())
	require.NoError(t, limiter.SetLimits(projects))
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
}

func TestAdvanceRefillsABucketAtItsPlansRate(t *testing.T) {
	server := capstest.NewRedis(t)
	limits, err := rediscaps.NewCountLimiter(server.Client, rediscaps.CountConfig{
		Limits:   []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 1, Plans: map[string]int64{"pro": 60}, Window: time.Minute, Refill: true}},
		PlanFunc: func(context.Context, string) (string, error) { return "pro", nil },
		Timeout:  time.Minute,
	})
	require.NoError(t, err)
	acme := rediscaps.For("acme")
	require.NoError(t, limits.Spend(t.Context(), acme.N(60)))
	server.Advance(1999 * time.Millisecond)
	require.ErrorIs(t, limits.Spend(t.Context(), acme.N(2)), rediscaps.ErrLimitExceeded)
	server.Advance(time.Millisecond)
	require.NoError(t, limits.Spend(t.Context(), acme.N(2)))
}

func TestIDsLeasesAndTimesGoByTheClock(t *testing.T) {
	ctx, rdb := t.Context(), capstest.NewRedis(t)
	rdb.SetTime(time.Date(2031, time.February, 1, 12, 0, 0, 0, time.UTC))
	ai, err := rediscaps.NewCountLimiter(rdb.Client, rediscaps.CountConfig{Limits: []rediscaps.Limit{monthly}, Timeout: time.Minute})
	require.NoError(t, err)
	call := func(id string, tokens int64) rediscaps.Request { return acme.ID(id).NFor("tokens", tokens) }

	_, err = ai.Reserve(ctx, call("job", 900).Lease(6*time.Hour))
	require.NoError(t, err)
	rdb.Advance(6*time.Hour - time.Second)
	require.Equal(t, &rediscaps.DuplicateError{ID: "job", Running: true}, ai.Spend(ctx, call("job", 200)))
	require.ErrorIs(t, ai.Spend(ctx, call("other", 200)), rediscaps.ErrLimitExceeded)
	rdb.Advance(2 * time.Second)
	require.NoError(t, ai.Spend(ctx, call("job", 200)))

	rdb.Advance(24*time.Hour - time.Second)
	require.Equal(t, &rediscaps.DuplicateError{ID: "job"}, ai.Spend(ctx, call("job", 30)))
	rdb.Advance(2 * time.Second)
	require.NoError(t, ai.Spend(ctx, call("job", 30)))

	require.NoError(t, ai.Record(ctx, call("now", 4).At(rdb.Now())))
	require.NoError(t, ai.Record(ctx, call("january", 500).At(rdb.Now().AddDate(0, 0, -3))))
	require.ErrorIs(t, ai.Record(ctx, call("ahead", 500).At(rdb.Now().Add(time.Hour))), rediscaps.ErrInvalid)
	counters, err := ai.Counters(ctx, acme)
	require.NoError(t, err)
	assert.EqualValues(t, 234, counters[0].Used)
	assert.Zero(t, counters[0].Reserved)
}
