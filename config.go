package rediscaps

import (
	"cmp"
	"context"
	"net/http"
	"reflect"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rediscaps/rediscaps/internal/link"
)

// CountConfig configures a [CountLimiter]. A zero setting has its default.
type CountConfig struct {
	// Limits are the definitions, at least one, all in one Namespace.
	Limits []Limit

	// Counter reads what exists from the source of truth. It is required if any
	// limit is a cap.
	Counter CounterFunc

	// MaxFunc, if set, gives each counter its own limit.
	MaxFunc MaxFunc

	// Lease is how long a reservation is held without a renewal, and so how long
	// a crashed process keeps its slots. The default is 30 s.
	Lease time.Duration

	// RefreshEvery is the age at which a count and limit are no longer used
	// without being read again. A lowered limit holds after this. A counter in
	// use is read again in the background a little earlier. The default is 1 min.
	RefreshEvery time.Duration

	// RecheckAfter is the age at which they are read again before a refusal.
	// A raised limit holds after this. The default is 5 s.
	RecheckAfter time.Duration

	// Timeout is how long Redis may be silent before it counts as down. A call
	// waits longer while the delay may be this process's own, and gives
	// [ErrUnavailable] after 20 times as long. The default is 500 ms.
	Timeout time.Duration

	// CallbackTimeout is the deadline for one run of a counter's callbacks,
	// including any wait under MaxCallbacks. The default is 10 s.
	CallbackTimeout time.Duration

	// MaxCallbacks is how many counters may be in their callbacks at once, so
	// that a flush or an outage does not stampede the database. One tenant gets
	// at most about a third. Shadow limits get as many again. The default is 32.
	MaxCallbacks int

	// RequireRedis refuses with [ErrUnavailable] while Redis is down. Without it
	// Counter decides, and processes that race may together pass the limit.
	RequireRedis bool

	// ErrorHandler answers the requests that Middleware turns away. The default
	// is [WriteError].
	ErrorHandler func(http.ResponseWriter, *http.Request, error)

	// Observer, if set, is told of every [Event]. Without it, warnings and errors go to
	// [log/slog.Default].
	Observer func(context.Context, Event)

	// SpentFunc, if set, re-seeds budgets as Counter does caps. Without it, a budget that
	// a restart or failover has lost comes back only as far as running processes have seen it.
	SpentFunc SpentFunc

	// AnchorFunc, if set, gives each budget's counter its own billing dates.
	// Without it periods are the UTC calendar's, and weeks begin on Monday.
	AnchorFunc AnchorFunc

	// Prefetch, if set, lets Do, Middleware and Spend decide in memory. The process
	// reserves a block of a busy cap or window, and draws from it for at most this
	// long. Nobody passes a limit, but a change of plan, a Release elsewhere and
	// the numbers that are shown can be late by this much. Call
	// [CountLimiter.Drain] before the process exits.
	//
	// It must be at most a third of Lease. 1 s suits most services.
	Prefetch time.Duration

	// PlanFunc names each tenant's plan. It is required if any limit has Plans.
	PlanFunc PlanFunc

	// CreditFunc, if set, gives budgets amounts on top of their Max, which outlast a period.
	CreditFunc CreditFunc

	// RememberIDs is how long a request's ID is kept after its end or its lease, and so how
	// late a retry or a Refund may come. The default is 24 h.
	RememberIDs time.Duration

	// Journal, if set, keeps the state across restarts. It is for [NewLocalCountLimiter] only.
	Journal Journal
}

const (
	defaultLease           = 30 * time.Second
	defaultRefreshEvery    = time.Minute
	defaultRecheckAfter    = 5 * time.Second
	defaultTimeout         = 500 * time.Millisecond
	defaultCallbackTimeout = 10 * time.Second
	defaultRememberIDs     = 24 * time.Hour
	defaultMaxCallbacks    = 32
)

// applyDefaults also checks the settings that were given.
func (cfg *CountConfig) applyDefaults() error {
	err := cmp.Or(
		defaultDuration("Lease", &cfg.Lease, defaultLease),
		defaultDuration("RefreshEvery", &cfg.RefreshEvery, defaultRefreshEvery),
		defaultDuration("RecheckAfter", &cfg.RecheckAfter, defaultRecheckAfter),
		defaultDuration("Timeout", &cfg.Timeout, defaultTimeout),
		defaultDuration("CallbackTimeout", &cfg.CallbackTimeout, defaultCallbackTimeout),
		defaultDuration("RememberIDs", &cfg.RememberIDs, defaultRememberIDs),
		defaultDuration("Prefetch", &cfg.Prefetch, 0),
	)
	switch {
	case err != nil:
		return err
	case cfg.MaxCallbacks < 0:
		return configErrorf("MaxCallbacks is %d, and must not be negative", cfg.MaxCallbacks)
	case cfg.Prefetch > cfg.Lease/3:
		return configErrorf("Prefetch is %v, and must be at most a third of Lease, which is %v", cfg.Prefetch, cfg.Lease)
	}
	cfg.MaxCallbacks = cmp.Or(cfg.MaxCallbacks, defaultMaxCallbacks)
	if cfg.ErrorHandler == nil {
		cfg.ErrorHandler = WriteError
	}
	return nil
}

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
