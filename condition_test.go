package rediscaps_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func TestConditionsDecideWhetherALimitApplies(t *testing.T) {
	t.Parallel()
	type all = []rediscaps.Condition
	kind := func(value string) rediscaps.Request { return rig.Acme.With("kind", value) }
	for name, c := range map[string]struct {
		conditions    all
		applies, free []rediscaps.Request
	}{
		"Equals": {
			all{rediscaps.Equals("kind", "gpu")},
			[]rediscaps.Request{kind("gpu")}, []rediscaps.Request{kind("GPU"), kind("gpu "), kind("")},
		},
		"NotEquals": {
			all{rediscaps.NotEquals("kind", "cpu")},
			[]rediscaps.Request{kind("gpu"), kind("")}, []rediscaps.Request{kind("cpu")},
		},
		"OneOf": {
			all{rediscaps.OneOf("kind", "gpu", "")},
			[]rediscaps.Request{kind("gpu"), kind("")}, []rediscaps.Request{kind("cpu")},
		},
		"NoneOf": {
			all{rediscaps.NoneOf("kind", "tpu", "cpu")},
			[]rediscaps.Request{kind("gpu"), kind("")}, []rediscaps.Request{kind("cpu"), kind("tpu")},
		},
		"Prefix": {
			all{rediscaps.Prefix("kind", "/v2/")},
			[]rediscaps.Request{kind("/v2/"), kind("/v2/a/b")}, []rediscaps.Request{kind("/v2"), kind("/V2/"), kind("/a/v2/"), kind("")},
		},
		"Has makes the attribute optional": {
			all{rediscaps.Has("kind"), rediscaps.NotEquals("kind", "cpu")},
			[]rediscaps.Request{kind("")}, []rediscaps.Request{rig.Acme, kind("cpu")},
		},
		"all must hold, in order": {
			all{rediscaps.Equals("kind", "gpu"), rediscaps.Equals("zone", "eu")},
			[]rediscaps.Request{kind("gpu").With("zone", "eu")}, []rediscaps.Request{kind("gpu").With("zone", "us"), kind("cpu")},
		},
	} {
		t.Run(name, func(t *testing.T) {
			limit := rig.OnlyIf(rig.Projects(0), c.conditions...)
			p := rig.NewShop(t, limit).Start()
			for _, req := range c.applies {
				applies, err := limit.Applies(req)
				require.NoError(t, err)
				assert.True(t, applies)
				p.MustRefuse(req)
			}
			for _, req := range c.free {
				applies, err := limit.Applies(req)
				require.NoError(t, err)
				assert.False(t, applies)
				assert.Empty(t, p.During(func() {
					p.MustCreate(req, 1)
					p.MustDelete(req)
					assert.Equal(t, rediscaps.Unlimited, p.MustAvailable(req))
				}), "no limit applies, so there is no I/O")
			}
		})
	}
}

func TestAMissingAttributeNeverLiftsALimit(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{
		"Equals":       rig.OnlyIf(rig.Projects(5), rediscaps.Equals("user", "ann")),
		"NotEquals":    rig.OnlyIf(rig.Projects(5), rediscaps.NotEquals("user", "ann")),
		"OneOf":        rig.OnlyIf(rig.Projects(5), rediscaps.OneOf("user", "ann")),
		"NoneOf":       rig.OnlyIf(rig.Projects(5), rediscaps.NoneOf("user", "ann")),
		"Prefix":       rig.OnlyIf(rig.Projects(5), rediscaps.Prefix("user", "ann")),
		"Has too late": rig.OnlyIf(rig.Projects(5), rediscaps.Equals("user", "ann"), rediscaps.Has("user")),
		"a variable":   rig.SplitBy(rig.Projects(5), "user"),
	} {
		t.Run(name, func(t *testing.T) {
			s := rig.NewShop(t, rig.Hourly(5), limit)
			p := s.Start()
			_, err := p.Available(t.Context(), rig.Acme)
			for _, err := range []error{err, p.Create(rig.Acme), p.Release(t.Context(), rig.Acme)} {
				require.ErrorIs(t, err, rediscaps.ErrConfig)
				require.ErrorContains(t, err, `limit "projects" needs the attribute "user"`)
				assert.Equal(t, http.StatusInternalServerError, rediscaps.StatusCode(err))
			}
			require.NoError(t, p.Refresh(t.Context(), rig.Acme))
			assert.Equal(t, rig.ByLimit{"hourly": 0}, p.Taken(rig.Acme), "Counters passes over it")
			assert.Empty(t, s.Keys())
		})
	}
}

func TestEachOperatorHasItsOwnCounterAndRoundTrips(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Hourly(1)).Start()
	for written, condition := range map[string]rediscaps.Condition{
		`"op": "equals", "value": "/v2/"`:       rediscaps.Equals("path", "/v2/"),
		`"op": "prefix", "value": "/v2/"`:       rediscaps.Prefix("path", "/v2/"),
		`"op": "prefix", "value": "/v"`:         rediscaps.Prefix("path", "/v"),
		`"op": "none_of", "values": ["b", "a"]`: rediscaps.NoneOf("path", "b", "a"),
	} {
		p.MustSetLimits(rig.OnlyIf(rig.Hourly(1), condition))
		p.MustCreate(rig.Acme.With("path", "/v2/"), 1)

		data, err := json.Marshal(condition)
		require.NoError(t, err)
		assert.JSONEq(t, `{"attr": "path", `+written+`}`, string(data))
		var read rediscaps.Condition
		require.NoError(t, json.Unmarshal(data, &read))
		assert.Equal(t, condition, read)
	}
}

func TestAConditionThatCannotMeanWhatItSaysIsAConfigError(t *testing.T) {
	t.Parallel()
	const advice = `begins with "/v2/" use the operator "prefix", and for the literal text "one_of" or "none_of"`
	for fields, want := range map[string]string{
		`"op": "equals", "value": "/v2/*"`:     advice,
		`"op": "not_equals", "value": "/v2/*"`: advice,
		`"op": "prefix", "value": "/v2/*"`:     "* is no wildcard: leave it out",
		`"op": "prefix", "value": ""`:          "empty prefix",
		`"op": "prefix", "values": ["/v2/"]`:   `takes a "value"`,
		`"op": "none_of", "values": []`:        `takes "values", at least one`,
	} {
		_, err := rediscaps.ParseLimits([]byte("[" + limitWithCondition(fields) + "]"))
		require.ErrorIs(t, err, rediscaps.ErrConfig, fields)
		require.ErrorContains(t, err, want)
	}
	_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{rig.OnlyIf(rig.Hourly(1), rediscaps.NoneOf("path"))}})
	require.ErrorContains(t, err, "would always hold")
}

func TestALiteralStarIsWrittenAsAListSoThatItLoads(t *testing.T) {
	t.Parallel()
	data, err := json.Marshal([]rediscaps.Limit{rig.OnlyIf(rig.Hourly(1), rediscaps.Equals("route", "/v2/*"), rediscaps.NotEquals("parent", "/*"))})
	require.NoError(t, err)
	limits, err := rediscaps.ParseLimits(data)
	require.NoError(t, err)
	assert.Equal(t, []rediscaps.Condition{rediscaps.OneOf("route", "/v2/*"), rediscaps.NoneOf("parent", "/*")}, limits[0].Conditions)
}

func TestVariablesSplitACounterAndOtherAttributesDoNot(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.Projects(9), rig.OnlyIf(rig.SplitBy(rig.CapNamed("own", 2), "user"), rediscaps.Has("user"))).Start()
	ann := rig.Acme.With("user", "ann")
	p.MustCreate(ann.With("color", "red"), 1)
	p.MustCreate(ann.With("color", "blue"), 1)
	assert.Equal(t, rig.ShopKey("own", "acme").With("user", "ann"), p.MustRefuse(ann).Counter.Key)

	p.MustCreate(rig.Acme.With("user", "bob"), 2)
	p.MustCreate(rediscaps.For("other").With("user", "ann"), 2)
	p.MustCreate(rig.Acme, 3)
	assert.Equal(t, rig.ByLimit{"projects": 7, "own": 2}, p.Taken(ann))
}

func TestAConditionsAttributeDoesNotSplitTheCounter(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.OnlyIf(rig.Hourly(1), rediscaps.OneOf("kind", "gpu", "tpu"))).Start()
	p.MustCreate(rig.Acme.With("kind", "gpu"), 1)
	p.MustRefuse(rig.Acme.With("kind", "tpu"))
}

func TestLimitsWithTheSameVariablesShareNoCounter(t *testing.T) {
	t.Parallel()
	twin := rig.Hourly(5)
	twin.Name = "twin"
	p := rig.NewShop(t, rig.SplitBy(rig.Hourly(5), "user"), rig.SplitBy(twin, "user")).Start()
	ann := rig.Acme.With("user", "ann")
	p.MustCreate(ann.NFor("twin", 3), 1)
	assert.Equal(t, rig.ByLimit{"hourly": 1, "twin": 3}, p.Taken(ann))
}

func TestAwkwardValuesNeverCollide(t *testing.T) {
	t.Parallel()
	pairs := [][2]string{
		{"a:b", "c"}, {"a", "b:c"}, {"a:y=b", "c"}, {"a", "b:y=c"}, {"", "a"}, {"a", ""}, {"", ""},
		{"a b", "c"}, {"a+b", "c"}, {"a%20b", "c"}, {"\xff", "}"}, {"\xfe", "}"},
	}
	p := rig.NewShop(t, rig.SplitBy(rig.Hourly(1), "y", "x")).Start()
	for _, pair := range pairs {
		req := rig.Acme.With("x", pair[0]).With("y", pair[1])
		p.MustCreate(req, 1)
		assert.Equal(t, map[string]string{"x": pair[0], "y": pair[1]}, p.MustRefuse(req).Counter.Key.Values())
	}
}

func TestAnOverlongValueIsTheClientsMistake(t *testing.T) {
	t.Parallel()
	p := rig.NewShop(t, rig.SplitBy(rig.Projects(1), "user")).Start()
	longest := strings.Repeat("x", rediscaps.MaxIDLength)
	p.MustCreate(rig.Acme.With("user", longest).With("ignored", longest+"x"), 1)
	err := p.Create(rig.Acme.With("user", longest+"x"))
	require.ErrorIs(t, err, rediscaps.ErrInvalid)
	require.ErrorContains(t, err, "value of user")
}
