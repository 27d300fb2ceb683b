package redistest_test

import (
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
	"github.com/rediscaps/rediscaps/internal/redisproc/redistest"
)

func TestAnOutageFailsCommandsAndKeepsTheData(t *testing.T) {
	t.Parallel()
	r, ctx := redistest.New(t), t.Context()
	require.NoError(t, r.Client.Set(ctx, "key", "kept", 0).Err())

	r.SetDown(true)
	assert.ErrorContains(t, r.Client.Get(ctx, "key").Err(), "MASTERDOWN")
	r.SetDown(false)
	assert.Equal(t, "kept", r.Client.Get(ctx, "key").Val())
}

func TestAdvanceExpiresOnlyWhatIsDue(t *testing.T) {
	t.Parallel()
	r, ctx := redistest.New(t), t.Context()
	for key, ttl := range map[string]time.Duration{"minute": time.Minute, "day": 24 * time.Hour, "ever": 0} {
		require.NoError(t, r.Client.Set(ctx, key, 1, ttl).Err())
	}
	r.Advance(time.Hour)
	assert.ElementsMatch(t, []string{"day", "ever"}, r.Client.Keys(ctx, "*").Val())
	assert.LessOrEqual(t, r.Client.PTTL(ctx, "day").Val(), 23*time.Hour)
}

func TestAPoolLendsEachServerEmptyAndToOneTestAtATime(t *testing.T) {
	if os.Getenv(redisproc.EnvBinary) == "" {
		t.Skip("needs " + redisproc.EnvBinary)
	}
	t.Parallel()
	var pool redistest.Pool
	t.Cleanup(pool.Stop)
	kept := pool.Lend(t)

	var lent [][]string
	for range 2 {
		t.Run("borrower", func(t *testing.T) {
			addrs := pool.Lend(t)
			lent = append(lent, addrs)
			client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs})
			defer func() { _ = client.Close() }()
			assert.EqualValues(t, 1, client.Incr(t.Context(), "key").Val())
		})
	}
	assert.NotEqual(t, kept, lent[0])
	assert.Equal(t, lent[0], lent[1])
}
