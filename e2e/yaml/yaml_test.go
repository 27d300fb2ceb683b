package yaml_test

import (
	"cmp"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	goccy "github.com/goccy/go-yaml"
	"github.com/spf13/viper"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	yamlv3 "go.yaml.in/yaml/v3"
	sigs "sigs.k8s.io/yaml"

	"github.com/rediscaps/rediscaps"
)

type library struct {
	marshal   func(any) ([]byte, error)
	unmarshal func([]byte, any) error
}

var libraries = map[string]library{
	"yaml.v3": {yamlv3.Marshal, yamlv3.Unmarshal},
	"goccy":   {goccy.Marshal, goccy.Unmarshal},
	"sigs":    {sigs.Marshal, func(data []byte, into any) error { return sigs.Unmarshal(data, into) }},
}

func withEachLibrary(t *testing.T, test func(t *testing.T, name string, lib library)) {
	for name, lib := range libraries {
		t.Run(name, func(t *testing.T) { test(t, name, lib) })
	}
}

type config struct {
	Limits []rediscaps.Limit `json:"limits" yaml:"limits"`
}

var sample = config{[]rediscaps.Limit{
	{Namespace: "shop", Name: "projects", Max: 1000},
	{Namespace: "shop", Name: "sièges", Max: rediscaps.Unlimited, Global: true, Shadow: true},
	{
		Namespace: "shop", Name: "gpu-creates", Max: 60, Window: 90 * time.Minute, Sliding: true, Variables: []string{"user"}, FailOpen: true,
		Conditions: []rediscaps.Condition{
			rediscaps.Has("user"), rediscaps.Equals("kind", "gpu"), rediscaps.NotEquals("role", ""), rediscaps.OneOf("zone", "eu", "us"),
		},
	},
	{Namespace: "shop", Name: "exports", Max: 2, Concurrent: true},
	{Namespace: "shop", Name: "monthly", Max: 2_500_000, Unit: "tokens", Period: rediscaps.Month},
}}

func TestAConfigFileLoadsAndIsWrittenInTheSameForm(t *testing.T) {
	file, err := os.ReadFile("testdata/config.yaml")
	require.NoError(t, err)
	withEachLibrary(t, func(t *testing.T, _ string, lib library) {
		for _, text := range []string{string(file), strings.ReplaceAll(string(file), "\n", "\r\n"), strings.ReplaceAll(string(file), "\n", " # why\n")} {
			var read config
			require.NoError(t, lib.unmarshal([]byte(text), &read))
			assert.Equal(t, sample, read)
		}
		written, err := lib.marshal(sample)
		require.NoError(t, err)
		assert.YAMLEq(t, string(file), string(written))
	})
}

// Some Windows editors write one. goccy takes it for a part of the first key.
func TestAByteOrderMarkIsIgnoredOrStopsTheLimiter(t *testing.T) {
	withEachLibrary(t, func(t *testing.T, name string, lib library) {
		var read config
		require.NoError(t, lib.unmarshal([]byte("\ufefflimits: [{namespace: shop, name: calls, max: 5, window: 1m}]"), &read))
		_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: read.Limits})
		if name == "goccy" {
			assert.ErrorContains(t, err, "Limits is empty")
		} else {
			assert.NoError(t, err)
		}
	})
}

func TestWhatOneLibraryWritesAllRead(t *testing.T) {
	want := config{[]rediscaps.Limit{{
		Namespace: "no", Name: "007", Max: rediscaps.MaxAmount, Window: 1234 * time.Millisecond,
		Conditions: []rediscaps.Condition{
			rediscaps.OneOf("y", "no", "true", "null", "~", "", " a ", "010", "1e3", "10.000", "1_000", "2027-01-01", "a: #b", "*a", "&a"),
		},
	}}}
	withEachLibrary(t, func(t *testing.T, writer string, lib library) {
		written, err := lib.marshal(want)
		require.NoError(t, err)
		for reader, other := range libraries {
			var read config
			err := other.unmarshal(written, &read)
			if writer == "goccy" && reader == "sigs" { // goccy leaves 1e3 unquoted.
				assert.ErrorContains(t, err, `field "values"`)
			} else if assert.NoError(t, err, reader) {
				assert.Equal(t, want, read, reader)
			}
		}
	})
}

// An outcome is the JSON of a limit's fields after its name, or "error: " and
// what the error must say.
type outcome = string

func assertOutcome(t *testing.T, want outcome, got rediscaps.Limit, err error) {
	t.Helper()
	if cause, ok := strings.CutPrefix(want, "error: "); ok {
		assert.ErrorContains(t, err, cause)
		return
	}
	require.NoError(t, err)
	written, err := json.Marshal(got)
	require.NoError(t, err)
	assert.JSONEq(t, `{"namespace": "shop", "name": "x", `+want+`}`, string(written))
}

func equals(value string) outcome {
	return `"max": 1, "conditions": [{"attr": "a", "op": "equals", "value": "` + value + `"}]`
}

func TestAPlansNameIsReadAsTypedOrRefused(t *testing.T) {
	for _, name := range []string{"007", "1.10", "True"} {
		text := []byte("{namespace: shop, name: x, max: 1, plans: {" + name + ": 2}}")
		var limit rediscaps.Limit
		require.NoError(t, yamlv3.Unmarshal(text, &limit))
		assert.Equal(t, map[string]int64{name: 2}, limit.Plans)
		assert.ErrorContains(t, goccy.Unmarshal(text, &limit), "put it in quotes")
	}
}

func TestWhatYAMLMakesOfUnquotedText(t *testing.T) {
	const value = "max: 1\nconditions:\n- attr: a\n  op: equals\n  value: "
	const wantsQuotes = `error: field "value": found`
	// sigs.k8s.io/yaml converts the file to JSON before a Limit sees it.
	for fields, want := range map[string]struct{ all, sigs outcome }{
		"max: 1e3":                        {all: `"max": 1000`},
		"max: 1_000":                      {all: `"max": 1000`},
		"max: +5":                         {all: `"max": 5`},
		"max: 0x10":                       {all: `"max": 16`},
		"max: 0":                          {all: `"max": 0`},
		"max: 100.0":                      {all: `"max": 100`},
		"max: '100'":                      {all: `"max": 100`},
		"max: &n 100.0 # why":             {all: `"max": 100`},
		"max: 9007199254740991":           {all: `"max": 9007199254740991`},
		"max: 9223372036854775807":        {all: `"max": "unlimited"`},
		"max: 10.000":                     {all: `error: field "max": 10.000`, sigs: `"max": 10`},
		"max: 010":                        {all: `error: field "max": "010"`, sigs: `"max": 8`},
		"max: &n 010 # why":               {all: `error: field "max": "010"`, sigs: `"max": 8`},
		"max: '10.000'":                   {all: `error: field "max"`},
		"max: 1,000":                      {all: `error: field "max"`},
		"max: 1.5":                        {all: `error: field "max"`},
		"max: -1":                         {all: `error: field "max"`},
		"max: no":                         {all: `error: field "max"`},
		"max: [1]":                        {all: `error: field "max"`},
		"max: .inf":                       {all: `error: field "max"`, sigs: "error: +Inf"},
		"max:":                            {all: `error: "max" is missing`},
		"max: 1\nMax: 2":                  {all: "error: given twice"},
		"max: 1\nmax: 2":                  {all: `error: "max" already defined`, sigs: `"max": 2`},
		"max: 1\nwindw: 1m":               {all: `error: unknown field "windw"`},
		"max: 1\nwindow: 60":              {all: `error: field "window"`},
		"max: 1\nwindow: 1:30":            {all: `error: field "window"`},
		"max: 1\nsliding: true":           {all: "error: Sliding needs a Window"},
		"max: 1\nwindow: 1m\nrefill: yes": {all: `"max": 1, "window": "1m", "refill": true`},
		"max: 1\nwindow:":                 {`error: field "window": it is blank`, `"max": 1`},
		"max: 1\nperiod: # later":         {`error: field "period": it is blank`, `"max": 1`},
		"max: 1\nconcurrent: ~":           {`error: field "concurrent": it is blank`, `"max": 1`},
		"max: 1\nperiod: ''":              {all: `error: field "period" is blank`},
		"max: 1\nunit: minute":            {all: "error: for a limit per minute"},
		"max: 1\nwindow: 30d":             {all: `"max": 1, "window": "720h"`},
		"max: 1\nperiod: monthly":         {all: `"max": 1, "period": "month"`},
		"max: 10GB":                       {all: `"max": 10000000000`},
		"max: 1\nshadow: no":              {all: `"max": 1`},
		"max: 1\nshadow: Yes":             {all: `"max": 1, "shadow": true`},
		"max: 1\nshadow: maybe":           {all: `error: field "shadow"`},
		"max: 1\nvariables: user":         {all: `error: field "variables"`},
		"max: 1\nvariables: [~]":          {all: "error: Variables[0] is empty"},
		"max: 1\nvariables: ['a ']":       {all: "error: ends with a space"},
		"max: 1\nconditions: [~]":         {all: "error: null is not an object"},
		"max: 1\nconditions: [{}]":        {all: `error: "attr" is missing`},

		"max: 1\nplans: {pro: 1_000, Team: 2kB, all: unlimited}": {all: `"max": 1, "plans": {"pro": 1000, "Team": 2000, "all": "unlimited"}`},
		"max: 1\nplans: {failopen: 2, shadow: 3, plans: 4}":      {all: `"max": 1, "plans": {"failopen": 2, "shadow": 3, "plans": 4}`},
		"max: 1\nplans: {pro: 010}":                              {`error: field "plans": "pro": "010"`, `"max": 1, "plans": {"pro": 8}`},
		"max: 1\nplans: {pro: 10.000}":                           {`error: field "plans": "pro": 10.000`, `"max": 1, "plans": {"pro": 10}`},
		"max: 1\nplans: {2024: 2}":                               {all: `"max": 1, "plans": {"2024": 2}`},
		"max: 1\nplans:\n  pro:":                                 {all: `error: field "plans": "pro": null`},
		"max: 1\nplans: [pro]":                                   {all: `error: field "plans"`},

		"max: 1\nconcurrent: on\nfailopen: true":   {`"max": 1, "concurrent": true, "fail_open": true`, `error: unknown field "failopen"`},
		"max: 1\nfail_open: true\nfailopen: false": {"error: given twice", `error: unknown field "failopen"`},
		"max: 1\nvariables: [[[[[[[[a]]]]]]]]":     {all: `error: field "variables"`},

		value + "no":           {equals("no"), wantsQuotes},
		value + "True":         {equals("True"), wantsQuotes},
		value + "007":          {equals("007"), wantsQuotes},
		value + "007 # why":    {equals("007"), wantsQuotes},
		value + "1e3":          {equals("1e3"), wantsQuotes},
		value + "10.000":       {equals("10.000"), wantsQuotes},
		value + "1_000":        {equals("1_000"), wantsQuotes},
		value + "2027-01-01":   {all: equals("2027-01-01")},
		value + `"007"`:        {all: equals("007")},
		value + "'!!str 007'":  {all: equals("!!str 007")},
		value + "!!str 'a #b'": {all: equals("a #b")},
		value + "null":         {all: `error: takes a "value"`},
	} {
		t.Run(fields, func(t *testing.T) {
			withEachLibrary(t, func(t *testing.T, name string, lib library) {
				var limit rediscaps.Limit
				err := lib.unmarshal([]byte("namespace: shop\nname: x\n"+fields+"\n"), &limit)
				if name == "sigs" && want.sigs != "" {
					assertOutcome(t, want.sigs, limit, err)
				} else {
					assertOutcome(t, want.all, limit, err)
				}
			})
		})
	}
}

func TestAnchorsMergeKeysAndTags(t *testing.T) {
	const anchors = `
base: &base {namespace: shop, max: 5}
more: &more {window: 1m}
other: &other {max: 6}
ten: &ten 10
odd: &odd 10.000
bond: &bond 007
limits:
- &first
  namespace: &ns shop
  name: first
  max: &hundred 100
  conditions: &mine [{attr: a, op: has}]
- `
	const has = `, "conditions": [{"attr": "a", "op": "has"}]`
	for limit, want := range map[string]struct{ all, goccy, sigs outcome }{
		"<<: *base\n  name: x":           {all: `"max": 5`},
		"name: x\n  <<: *base":           {all: `"max": 5`},
		"<<: *base\n  name: x\n  max: 7": {all: `"max": 7`},
		"<<: *first\n  name: x":          {all: `"max": 100` + has},
		"<<: [*base, *more]\n  name: x":  {all: `"max": 5, "window": "1m"`},
		"<<: [*base, *other]\n  name: x": {all: `"max": 5`, goccy: `error: "max"`},
		"name: x\n  max: 7\n  <<: *base": {all: `"max": 7`, goccy: `error: before the other fields`, sigs: `"max": 5`},
		"{name: x, max: 7, <<: *base}":   {all: `"max": 7`, goccy: `error: before the other fields`, sigs: `"max": 5`},
		"{namespace: *ns, name: x, max: 1, conditions: [{attr: a, op: equals, value: !!str 007}]}": {all: equals("007"), goccy: "error: !!str 007: put the text in quotes"},
		"&self {namespace: *ns, name: x, max: 1, conditions: [*self]}":                             {all: "error: contains itself", goccy: `error: field "conditions"`},
		"{namespace: *ns, name: x, max: *ten}":                                                     {all: `"max": 10`},
		"{namespace: *ns, name: x, max: *odd}":                                                     {all: `error: field "max"`, sigs: `"max": 10`},
		"{namespace: *ns, name: x, max: *hundred, conditions: *mine}":                              {all: `"max": 100` + has},
		"{namespace: *ns, name: x, max: 1, conditions: [{attr: a, op: equals, value: *bond}]}":     {all: equals("007"), sigs: `error: field "value"`},
	} {
		t.Run(limit, func(t *testing.T) {
			withEachLibrary(t, func(t *testing.T, name string, lib library) {
				var read struct {
					Limits []rediscaps.Limit
					After  string
				}
				var last rediscaps.Limit
				err := lib.unmarshal([]byte(anchors+limit+"\nafter: *ns\n"), &read)
				if err == nil {
					last = read.Limits[1]
					assert.Equal(t, "shop", read.After, "an anchor inside a limit still serves the rest of the file")
				}
				special := map[string]outcome{"goccy": want.goccy, "sigs": want.sigs}
				assertOutcome(t, cmp.Or(special[name], want.all), last, err)
			})
		})
	}
}

// Without methods of its own, a Limit is written with its Go fields in lower case.
func TestAFileWrittenFromThePlainStructStillLoads(t *testing.T) {
	type plain rediscaps.Limit
	want := rediscaps.Limit{Namespace: "shop", Name: "x", Max: rediscaps.Unlimited, Window: time.Minute, FailOpen: true}
	for _, name := range []string{"yaml.v3", "goccy"} {
		written, err := libraries[name].marshal(plain(want))
		require.NoError(t, err)
		require.Contains(t, string(written), "failopen: true")
		var read rediscaps.Limit
		require.NoError(t, libraries[name].unmarshal(written, &read), name)
		assert.Equal(t, want, read, name)
	}
}

func TestAnErrorNamesTheLimitAndChangesNothing(t *testing.T) {
	withEachLibrary(t, func(t *testing.T, _ string, lib library) {
		limit := sample.Limits[0]
		err := lib.unmarshal([]byte("{max: lots, namespace: shop, name: seats}"), &limit)
		assert.ErrorIs(t, err, rediscaps.ErrConfig)
		assert.ErrorContains(t, err, `"seats": field "max"`)
		assert.Equal(t, sample.Limits[0], limit)
	})
}

func TestAConditionAlone(t *testing.T) {
	const form = "{attr: kind, op: equals, value: gpu}"
	withEachLibrary(t, func(t *testing.T, _ string, lib library) {
		var condition rediscaps.Condition
		require.NoError(t, lib.unmarshal([]byte(form), &condition))
		assert.Equal(t, rediscaps.Equals("kind", "gpu"), condition)
		written, err := lib.marshal(condition)
		require.NoError(t, err)
		assert.YAMLEq(t, form, string(written))
		assert.ErrorIs(t, lib.unmarshal([]byte("{attr: 'kind ', op: has}"), &condition), rediscaps.ErrConfig)
	})
}

// Viper fills in a Limit's fields by itself, and calls none of its methods.
func TestViperReadsFailOpenAndCannotDropACondition(t *testing.T) {
	read := func(fields string) []rediscaps.Limit {
		v := viper.New()
		v.SetConfigType("yaml")
		require.NoError(t, v.ReadConfig(strings.NewReader("limits: [{namespace: shop, name: calls, max: 5, window: 1m, "+fields+"}]")))
		var c config
		require.NoError(t, v.Unmarshal(&c))
		return c.Limits
	}
	assert.Equal(t, []rediscaps.Limit{{Namespace: "shop", Name: "calls", Max: 5, Window: time.Minute, FailOpen: true}}, read("fail_open: true"))

	conditional := read("conditions: [{attr: kind, op: equals, value: gpu}]")
	_, err := rediscaps.NewLocalCountLimiter(rediscaps.CountConfig{Limits: conditional})
	assert.ErrorIs(t, err, rediscaps.ErrConfig)
	assert.ErrorContains(t, err, "decode such a file with a YAML library")
	_, err = conditional[0].Applies(rediscaps.For("acme"))
	assert.ErrorContains(t, err, "decode such a file with a YAML library")
}
