package capstest_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/capstest"
)

// docs/testing.md shows this test.

func TestTheThirdProjectIsRefused(t *testing.T) {
	redis, table := capstest.NewRedis(t), capstest.NewTable()
	projects, err := rediscaps.NewCountLimiter(redis.Client, rediscaps.CountConfig{
		Limits:  []rediscaps.Limit{{Namespace: "shop", Name: "projects", Max: 2}},
		Counter: table.Counter,
	})
	require.NoError(t, err)
	acme := rediscaps.For("acme")
	create := func() error { return projects.Do(t.Context(), acme, table.Create(acme)) }

	require.NoError(t, create())
	require.NoError(t, create())
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)

	table.Delete(acme) // with no Release
	redis.Advance(5 * time.Second)
	require.NoError(t, create())

	redis.SetDown(true)
	require.ErrorIs(t, create(), rediscaps.ErrLimitExceeded)
	table.SetError(errors.New("the database is down too"))
	require.ErrorIs(t, create(), rediscaps.ErrUnavailable)
}
