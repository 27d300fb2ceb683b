package rediscaps_test

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestAppliesReportsAMissingAttribute(t *testing.T) {
	t.Parallel()
	_, err := rig.OnlyIf(rig.Projects(5), rediscaps.NotEquals("user", "ann")).Applies(rig.Acme)
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
	assert.ErrorContains(t, err, `limit "projects" needs the attribute "user"`)
}

func TestFailOpenOnASizeLimitGetsAdviceThatFits(t *testing.T) {
	t.Parallel()
	limit := rig.UploadLimit(5)
	limit.FailOpen = true
	_, err := rediscaps.NewSizeLimiter(rig.NewServer(t).Dial(), rediscaps.SizeConfig{Limits: []rediscaps.Limit{limit}})
	assert.ErrorContains(t, err, "a CountLimiter")
}

func TestALimitIsExactlyOneKind(t *testing.T) {
	type limit = rediscaps.Limit
	for name, test := range map[string]struct {
		limit limit
		want  string // empty if the limit is valid
	}{
		"cap with a unit":    {limit: limit{Unit: "bytes"}},
		"window":             {limit: limit{Window: time.Minute, FailOpen: true}},
		"sliding":            {limit: limit{Window: time.Minute, Sliding: true, FailOpen: true}},
		"concurrent":         {limit: limit{Concurrent: true, FailOpen: true}},
		"daily budget":       {limit: limit{Period: rediscaps.Day, FailOpen: true}},
		"weekly budget":      {limit: limit{Period: rediscaps.Week}},
		"monthly budget":     {limit: limit{Period: rediscaps.Month, Unit: "tokens"}},
		"yearly budget":      {limit: limit{Period: rediscaps.Year}},
		"unknown period":     {limit{Period: "hour"}, `Period is "hour", and must be "day", "week", "month", "year" or "lifetime"`},
		"window and period":  {limit{Window: time.Hour, Period: rediscaps.Day}, "both Window and Period"},
		"concurrent window":  {limit{Window: time.Hour, Concurrent: true}, "both Concurrent and Window"},
		"concurrent budget":  {limit{Period: rediscaps.Day, Concurrent: true}, "both Concurrent and Period"},
		"sliding cap":        {limit{Sliding: true}, "Sliding needs a Window"},
		"sliding budget":     {limit{Sliding: true, Period: rediscaps.Day}, "Sliding needs a Window"},
		"sliding concurrent": {limit{Sliding: true, Concurrent: true}, "Sliding needs a Window"},
		"fail-open cap":      {limit{FailOpen: true}, "FailOpen needs a Window, a Period or Concurrent"},
		"unit not in UTF-8":  {limit{Unit: "\xff"}, "Unit \"\\xff\" is not valid UTF-8"},
		"unit too long":      {limit{Unit: strings.Repeat("u", 257)}, "Unit is 257 bytes long"},
	} {
		t.Run(name, func(t *testing.T) {
			test.limit.Namespace, test.limit.Name = "shop", "calls"
			err := rediscaps.ValidateLimit(test.limit, "Limit")
			if test.want == "" {
				assert.NoError(t, err)
				return
			}
			assert.ErrorIs(t, err, rediscaps.ErrConfig)
			assert.ErrorContains(t, err, test.want)
		})
	}
}

func TestALimitHasAtMost64VariablesAnd64Conditions(t *testing.T) {
	t.Parallel()
	limit := rig.Hourly(1)
	for i := range 64 {
		limit.Variables = append(limit.Variables, strconv.Itoa(i))
		limit.Conditions = append(limit.Conditions, rediscaps.Has(strconv.Itoa(i)))
	}
	limiter, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{limit}})
	require.NoError(t, err)
	for cause, more := range map[string]rediscaps.Limit{
		"65 Variables, and the most is 64":  rig.SplitBy(limit, append(limit.Variables, "more")...),
		"65 Conditions, and the most is 64": rig.OnlyIf(limit, append(limit.Conditions, rediscaps.Has("more"))...),
	} {
		err := limiter.SetLimits([]rediscaps.Limit{more})
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, cause)
	}
}
