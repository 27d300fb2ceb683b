package rediscaps_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
)

func TestConditionsDecideWhetherALimitApplies(t *testing.T) {
	t.Parallel()
	type all = []rediscaps.Condition
	kind := func(value string) rediscaps.Request { return acme.With("kind", value) }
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
			[]rediscaps.Request{kind("")}, []rediscaps.Request{acme, kind("cpu")},
		},
		"all must hold, in order": {
			all{rediscaps.Equals("kind", "gpu"), rediscaps.Equals("zone", "eu")},
			[]rediscaps.Request{kind("gpu").With("zone", "eu")}, []rediscaps.Request{kind("gpu").With("zone", "us"), kind("cpu")},
		},
	} {
		t.Run(name, func(t *testing.T) {
			limit := onlyIf(projects(0), c.conditions...)
			p := newShop(t, limit).start()
			for _, req := range c.applies {
				applies, err := limit.Applies(req)
				require.NoError(t, err)
				assert.True(t, applies)
				p.mustRefuse(req)
			}
			for _, req := range c.free {
				applies, err := limit.Applies(req)
				require.NoError(t, err)
				assert.False(t, applies)
				assert.Empty(t, p.during(func() {
					p.mustCreate(req, 1)
					p.mustDelete(req)
					assert.Equal(t, rediscaps.Unlimited, p.available(req))
				}), "no limit applies, so there is no I/O")
			}
		})
	}
}

func TestAMissingAttributeNeverLiftsALimit(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]rediscaps.Limit{
		"Equals":       onlyIf(projects(5), rediscaps.Equals("user", "ann")),
		"NotEquals":    onlyIf(projects(5), rediscaps.NotEquals("user", "ann")),
		"OneOf":        onlyIf(projects(5), rediscaps.OneOf("user", "ann")),
		"NoneOf":       onlyIf(projects(5), rediscaps.NoneOf("user", "ann")),
		"Prefix":       onlyIf(projects(5), rediscaps.Prefix("user", "ann")),
		"Has too late": onlyIf(projects(5), rediscaps.Equals("user", "ann"), rediscaps.Has("user")),
		"a variable":   splitBy(projects(5), "user"),
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, hourly(5), limit)
			p := s.start()
			_, err := p.Available(t.Context(), acme)
			for _, err := range []error{err, p.create(acme), p.Release(t.Context(), acme)} {
				require.ErrorIs(t, err, rediscaps.ErrConfig)
				require.ErrorContains(t, err, `limit "projects" needs the attribute "user"`)
				assert.Equal(t, http.StatusInternalServerError, rediscaps.StatusCode(err))
			}
			require.NoError(t, p.Refresh(t.Context(), acme))
			assert.Equal(t, byLimit{"hourly": 0}, p.taken(acme), "Counters passes over it")
			assert.Empty(t, s.keys())
		})
	}
}

func TestEachOperatorHasItsOwnCounterAndRoundTrips(t *testing.T) {
	t.Parallel()
	p := newShop(t, hourly(1)).start()
	for written, condition := range map[string]rediscaps.Condition{
		`"op": "equals", "value": "/v2/"`:       rediscaps.Equals("path", "/v2/"),
		`"op": "prefix", "value": "/v2/"`:       rediscaps.Prefix("path", "/v2/"),
		`"op": "prefix", "value": "/v"`:         rediscaps.Prefix("path", "/v"),
		`"op": "none_of", "values": ["b", "a"]`: rediscaps.NoneOf("path", "b", "a"),
	} {
		p.mustSetLimits(onlyIf(hourly(1), condition))
		p.mustCreate(acme.With("path", "/v2/"), 1)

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
	_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: []rediscaps.Limit{onlyIf(hourly(1), rediscaps.NoneOf("path"))}})
	require.ErrorContains(t, err, "would always hold")
}

func TestALiteralStarIsWrittenAsAListSoThatItLoads(t *testing.T) {
	t.Parallel()
	data, err := json.Marshal([]rediscaps.Limit{onlyIf(hourly(1), rediscaps.Equals("route", "/v2/*"), rediscaps.NotEquals("parent", "/*"))})
	require.NoError(t, err)
	limits, err := rediscaps.ParseLimits(data)
	require.NoError(t, err)
	assert.Equal(t, []rediscaps.Condition{rediscaps.OneOf("route", "/v2/*"), rediscaps.NoneOf("parent", "/*")}, limits[0].Conditions)
}

func TestVariablesSplitACounterAndOtherAttributesDoNot(t *testing.T) {
	t.Parallel()
	p := newShop(t, projects(9), onlyIf(splitBy(capNamed("own", 2), "user"), rediscaps.Has("user"))).start()
	ann := acme.With("user", "ann")
	p.mustCreate(ann.With("color", "red"), 1)
	p.mustCreate(ann.With("color", "blue"), 1)
	assert.Equal(t, shopKey("own", "acme").With("user", "ann"), p.mustRefuse(ann).Counter.Key)

	p.mustCreate(acme.With("user", "bob"), 2)
	p.mustCreate(rediscaps.For("other").With("user", "ann"), 2)
	p.mustCreate(acme, 3)
	assert.Equal(t, byLimit{"projects": 7, "own": 2}, p.taken(ann))
}

func TestAConditionsAttributeDoesNotSplitTheCounter(t *testing.T) {
	t.Parallel()
	p := newShop(t, onlyIf(hourly(1), rediscaps.OneOf("kind", "gpu", "tpu"))).start()
	p.mustCreate(acme.With("kind", "gpu"), 1)
	p.mustRefuse(acme.With("kind", "tpu"))
}

func TestLimitsWithTheSameVariablesShareNoCounter(t *testing.T) {
	t.Parallel()
	twin := hourly(5)
	twin.Name = "twin"
	p := newShop(t, splitBy(hourly(5), "user"), splitBy(twin, "user")).start()
	ann := acme.With("user", "ann")
	p.mustCreate(ann.NFor("twin", 3), 1)
	assert.Equal(t, byLimit{"hourly": 1, "twin": 3}, p.taken(ann))
}

func TestAwkwardValuesNeverCollide(t *testing.T) {
	t.Parallel()
	pairs := [][2]string{
		{"a:b", "c"}, {"a", "b:c"}, {"a:y=b", "c"}, {"a", "b:y=c"}, {"", "a"}, {"a", ""}, {"", ""},
		{"a b", "c"}, {"a+b", "c"}, {"a%20b", "c"}, {"\xff", "}"}, {"\xfe", "}"},
	}
	p := newShop(t, splitBy(hourly(1), "y", "x")).start()
	for _, pair := range pairs {
		req := acme.With("x", pair[0]).With("y", pair[1])
		p.mustCreate(req, 1)
		assert.Equal(t, map[string]string{"x": pair[0], "y": pair[1]}, p.mustRefuse(req).Counter.Key.Values())
	}
}

func TestAnOverlongValueIsTheClientsMistake(t *testing.T) {
	t.Parallel()
	p := newShop(t, splitBy(projects(1), "user")).start()
	longest := strings.Repeat("x", rediscaps.MaxIDLength)
	p.mustCreate(acme.With("user", longest).With("ignored", longest+"x"), 1)
	err := p.create(acme.With("user", longest+"x"))
	require.ErrorIs(t, err, rediscaps.ErrInvalid)
	require.ErrorContains(t, err, "value of user")
}
