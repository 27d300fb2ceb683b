package redisproc_test

import (
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/redisproc"
)

func binary(t *testing.T) string {
	t.Helper()
	path := os.Getenv(redisproc.EnvBinary)
	if path == "" {
		t.Skip(redisproc.EnvBinary + " is not set")
	}
	t.Parallel()
	return path
}

func TestRestartKeepsOnlyWhatWasSaved(t *testing.T) {
	s, err := redisproc.Start(binary(t))
	require.NoError(t, err)
	defer s.Stop()

	require.NoError(t, s.Do("SET", "saved", 1).Err())
	require.NoError(t, s.Do("SAVE").Err())
	require.NoError(t, s.Do("SET", "lost", 1).Err())
	require.NoError(t, s.Restart())
	require.Equal(t, []any{"saved"}, s.Do("KEYS", "*").Val())

	s.Stop()
	require.NoDirExists(t, s.Dir)
}

func TestStartReportsWhyTheServerExited(t *testing.T) {
	_, err := redisproc.Start(binary(t), "--no-such-option", "1")
	require.ErrorContains(t, err, "no-such-option")
}

func TestClusterServesFromEveryPrimary(t *testing.T) {
	c, err := redisproc.StartCluster(binary(t), 3, 1)
	require.NoError(t, err)
	defer c.Stop()

	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs()})
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	for i := range 100 {
		require.NoError(t, client.Set(t.Context(), strconv.Itoa(i), i, 0).Err())
	}
	for _, primary := range c.Servers[:3] {
		require.Positive(t, primary.Do("DBSIZE").Val())
	}
}

func TestSentinelsPromoteTheReplica(t *testing.T) {
	d, err := redisproc.StartSentinel(binary(t), 3)
	require.NoError(t, err)
	defer d.Stop()

	d.Primary.Kill()
	require.Eventually(t, func() bool { return d.Replica.Do("SET", "k", 1).Err() == nil }, time.Minute, 50*time.Millisecond)
}
