package rediscaps

import (
	"reflect"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

const (
	defaultLease           = 30 * time.Second
	defaultRefreshEvery    = time.Minute
	defaultRecheckAfter    = 5 * time.Second
	defaultTimeout         = 500 * time.Millisecond
	defaultCallbackTimeout = 10 * time.Second
	defaultMaxCallbacks    = 32
)

// quickRecount is how long a recount's token covers the callbacks at first, so
// that a process that dies or loses Redis holds the others up only briefly.
// Halfway through, it is prolonged once. Steady renewals would turn a hung
// database into a flood of calls to Redis.
const quickRecount = time.Second

func (cfg *CountConfig) firstTokenLife() time.Duration {
	return min(quickRecount, cfg.CallbackTimeout) + cfg.Timeout
}

func (cfg *CountConfig) longestTokenLife() time.Duration { return cfg.CallbackTimeout + cfg.Timeout }

// defaultDuration gives a zero setting its default, and checks any other.
func defaultDuration(field string, d *time.Duration, fallback time.Duration) error {
	if *d == 0 {
		*d = fallback
		return nil
	}
	return checkDuration(field, *d)
}

// checkDuration also catches a bare number, which Go takes for nanoseconds.
func checkDuration(field string, d time.Duration) error {
	if d < time.Millisecond || d > longestDuration {
		return configErrorf("%s is %v, and must be from 1ms to 10 years", field, d)
	}
	return nil
}

func checkClient(client redis.UniversalClient) error {
	if value := reflect.ValueOf(client); !value.IsValid() || value.Kind() == reflect.Pointer && value.IsNil() {
		return configErrorf("the Redis client is nil")
	}
	return nil
}

// checkLimiterClient refuses clients that can show a counter's old state again.
func checkLimiterClient(client redis.UniversalClient) error {
	if link.MovesKeys(client) {
		return configErrorf("a %T moves keys to another server without their data: "+
			"use a Client, a failover client or a ClusterClient", client)
	}
	return checkClient(client)
}
