package rediscaps_test

import (
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestABadCountConfigNamesItsField(t *testing.T) {
	t.Parallel()
	type config = rediscaps.CountConfig
	s := rig.NewShop(t)
	w := s.Connect()
	for cause, spoil := range map[string]func(c *config, second *rediscaps.Limit){
		"Limits is empty":                    func(c *config, _ *rediscaps.Limit) { c.Limits = nil },
		"Limits has 257 limits":              func(c *config, _ *rediscaps.Limit) { c.Limits = make([]rediscaps.Limit, 257) },
		"Counter is nil":                     func(c *config, _ *rediscaps.Limit) { c.Counter = nil },
		"Lease is 30ns":                      func(c *config, _ *rediscaps.Limit) { c.Lease = 30 },
		"RefreshEvery is -1s":                func(c *config, _ *rediscaps.Limit) { c.RefreshEvery = -time.Second },
		"RecheckAfter is 1000000h":           func(c *config, _ *rediscaps.Limit) { c.RecheckAfter = 1e6 * time.Hour },
		": Timeout is 500ns":                 func(c *config, _ *rediscaps.Limit) { c.Timeout = 500 },
		"CallbackTimeout is -1ns":            func(c *config, _ *rediscaps.Limit) { c.CallbackTimeout = -1 },
		"MaxCallbacks is -1":                 func(c *config, _ *rediscaps.Limit) { c.MaxCallbacks = -1 },
		"Limits[1].Namespace is empty":       func(_ *config, l *rediscaps.Limit) { l.Namespace = "" },
		`Limits[1].Namespace is "sh\u043ep"`: func(_ *config, l *rediscaps.Limit) { l.Namespace = "sh\u043ep" },
		"Limits[1].Name is empty":            func(_ *config, l *rediscaps.Limit) { l.Name = "" },
		"Limits[1].Name is 257 bytes":        func(_ *config, l *rediscaps.Limit) { l.Name = strings.Repeat("x", 257) },
		`Limits[1].Name "\xff" is not`:       func(_ *config, l *rediscaps.Limit) { l.Name = "\xff" },
		"also the name of Limits[0]":         func(_ *config, l *rediscaps.Limit) { l.Name = "hourly" },
		"for no limit use Unlimited":         func(_ *config, l *rediscaps.Limit) { l.Max = -1 },
		"Limits[1].Max is 90071992547":       func(_ *config, l *rediscaps.Limit) { l.Max = rediscaps.MaxAmount + 1 },
		"Limits[1].Window is 60ns":           func(_ *config, l *rediscaps.Limit) { l.Window = 60 },
		"Limits[1].Window is -1m":            func(_ *config, l *rediscaps.Limit) { l.Window = -time.Minute },
		"Limits[1].Window is 1000000h":       func(_ *config, l *rediscaps.Limit) { l.Window = 1e6 * time.Hour },
		"Limits[1].FailOpen needs":           func(_ *config, l *rediscaps.Limit) { l.FailOpen = true },

		"Limits[1].Variables[1] is empty":    func(_ *config, l *rediscaps.Limit) { *l = rig.SplitBy(*l, "user", "") },
		`Limits[1].Variables has "a" twice`:  func(_ *config, l *rediscaps.Limit) { *l = rig.SplitBy(*l, "a", "b", "a") },
		"Limits[1].Conditions[0] is empty":   func(_ *config, l *rediscaps.Limit) { *l = rig.OnlyIf(*l, rediscaps.Condition{}) },
		"Conditions[0] lists no values":      func(_ *config, l *rediscaps.Limit) { *l = rig.OnlyIf(*l, rediscaps.OneOf("kind")) },
		"Conditions[0]'s attribute is empty": func(_ *config, l *rediscaps.Limit) { *l = rig.OnlyIf(*l, rediscaps.Has("")) },
		`Conditions[0] has the value "\xff"`: func(_ *config, l *rediscaps.Limit) { *l = rig.OnlyIf(*l, rediscaps.Equals("kind", "\xff")) },
	} {
		cfg := config{Limits: []rediscaps.Limit{rig.Hourly(1), rig.Projects(1)}, Counter: s.Count}
		assert.Empty(t, w.During(func() {
			_, err := rediscaps.NewCountLimiter(w.Client, cfg)
			require.NoError(t, err)
		}), "a constructor does no I/O")

		spoil(&cfg, &cfg.Limits[1])
		limiter, err := rediscaps.NewCountLimiter(w.Client, cfg)
		assert.Nil(t, limiter)
		require.ErrorIs(t, err, rediscaps.ErrConfig, cause)
		require.ErrorContains(t, err, cause)
	}
}

func TestACountLimiterRefusesAClientThatCannotKeepACount(t *testing.T) {
	t.Parallel()
	ring := redis.NewRing(&redis.RingOptions{})
	t.Cleanup(func() { _ = ring.Close() })
	for cause, client := range map[string]redis.UniversalClient{
		"client is nil":           nil,
		"the Redis client is nil": (*redis.Client)(nil),
		"*redis.Ring moves keys":  ring,
	} {
		_, err := rediscaps.NewCountLimiter(client, rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.Hourly(1)}})
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, cause)
	}
}

func TestPlansThatCannotWorkAreConfigErrors(t *testing.T) {
	t.Parallel()
	for want, limit := range map[string]rediscaps.Limit{
		"both Global and Plans": rig.AsGlobal(rig.ForPro(rig.Hourly(1), 5)),
		`Plans["pro"] is -1`:    rig.ForPro(rig.Hourly(1), -1),
		"a plan with no name":   rig.ByPlan(rig.Hourly(1), map[string]int64{"": 5}),
		"not valid UTF-8":       rig.ByPlan(rig.Hourly(1), map[string]int64{"\xff": 5}),
	} {
		_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{limit}, PlanFunc: rig.PlansOf().PlanFunc})
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, want)
	}

	counts, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.Hourly(1)}})
	require.NoError(t, err)
	_, sizeErr := rediscaps.NewLocalSizeLimiter(rediscaps.SizeConfig{Limits: []rediscaps.Limit{rig.ForPro(rig.UploadLimit(1), 5)}})
	for _, err := range []error{sizeErr, counts.SetLimits([]rediscaps.Limit{rig.ForPro(rig.Hourly(1), 5)})} {
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, "PlanFunc is nil")
	}
}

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
