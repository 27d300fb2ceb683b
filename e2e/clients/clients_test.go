package clients_test

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestALimiterRefusesAMultiDBClient(t *testing.T) {
	limits := []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 1, Window: time.Hour}}
	for name, client := range map[string]redis.UniversalClient{
		"plain":   new(redis.MultiDBClient),
		"wrapped": &struct{ redis.UniversalClient }{new(redis.MultiDBClient)},
	} {
		_, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: limits})
		require.ErrorIs(t, err, rediscaps.ErrConfig, name)
		require.ErrorContains(t, err, "moves keys", name)
	}
}
