package recipes

import (
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps"
)

// newRegionLimiter runs in every region, with a client for the one home Redis.
func newRegionLimiter(home redis.UniversalClient, limits []rediscaps.Limit, count rediscaps.CounterFunc) (*rediscaps.CountLimiter, error) {
	return rediscaps.NewCountLimiter(home, rediscaps.CountConfig{
		Limits:       limits,
		Counter:      count, // It reads the primary database, not the region's replica.
		Prefetch:     time.Second,
		Timeout:      time.Second, // at least six round trips from the furthest region
		RequireRedis: true,        // A region that is cut off admits nothing beyond its blocks.
	})
}
