package redistest_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
