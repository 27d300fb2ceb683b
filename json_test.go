package rediscaps_test

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/internal/rig"
)

func sampleLimitsFile(t testing.TB) []byte {
	data, err := os.ReadFile("testdata/limits.json")
	require.NoError(t, err)
	return data
}

// limitWith is the JSON of a limit with the given fields after its name.
func limitWith(fields string) string {
	return `{"namespace": "shop", "name": "projects", ` + fields + `}`
}

func limitWithCondition(fields string) string {
	return limitWith(`"max": 1, "conditions": [{"attr": "kind", ` + fields + `}]`)
}

func TestALimitsFileRoundTrips(t *testing.T) {
	t.Parallel()
	want := []rediscaps.Limit{
		rig.Projects(1000),
		rig.AsGlobal(rig.AsShadow(rig.CapNamed("sièges", rediscaps.Unlimited))),
		{
			Namespace: "shop", Name: "gpu-creates", Max: 60, Window: 90 * time.Minute, Variables: []string{"user"}, FailOpen: true,
			Conditions: []rediscaps.Condition{
				rediscaps.Has("user"), rediscaps.Equals("kind", "gpu"), rediscaps.NotEquals("role", ""), rediscaps.OneOf("zone", "eu", "us"),
			},
		},
	}
	file := sampleLimitsFile(t)
	fromWindows := append([]byte("\uFEFF"), bytes.ReplaceAll(file, []byte("\n"), []byte("\r\n"))...)
	for _, data := range [][]byte{file, fromWindows} {
		limits, err := rediscaps.ParseLimits(data)
		require.NoError(t, err)
		assert.Equal(t, want, limits)
	}

	written, err := json.Marshal(want)
	require.NoError(t, err)
	assert.JSONEq(t, string(file), string(written))
}

var limitSpellings = map[string]rediscaps.Limit{
	`"max": 0`:                  rig.Projects(0),
	`"max": 1e6`:                rig.Projects(1_000_000),
	`"max": 100.0`:              rig.Projects(100),
	`"max": " 100 "`:            rig.Projects(100),
	`"Max": "Unlimited"`:        rig.Projects(rediscaps.Unlimited),
	`"max": 9007199254740991`:   rig.Projects(rediscaps.MaxAmount),
	`"max": 1, "window": "0s"`:  rig.Projects(1),
	`"max": 1, "variables": []`: rig.Projects(1),
	`"max": 100.00`:             rig.Projects(100),
	`"max": 100.0000`:           rig.Projects(100),
	`"max": 1.234e3`:            rig.Projects(1234),
	`"max": "\u0031\u00a0"`:     rig.Projects(1),

	`"max": 1, "period": " Month"`: {Namespace: "shop", Name: "projects", Max: 1, Period: rediscaps.Month},
	`"max": 1, "window": "1.234s"`: {Namespace: "shop", Name: "projects", Max: 1, Window: 1234 * time.Millisecond},
	`"max": 1, "window": "0.500s"`: {Namespace: "shop", Name: "projects", Max: 1, Window: 500 * time.Millisecond},
	`"max": 1, "conditions": [{"attr": "user id", "op": "Equals", "value": " ann "}]`: rig.OnlyIf(rig.Projects(1), rediscaps.Equals("user id", " ann ")),

	`"max": 1, "window": null, "conditions": null`: rig.Projects(1),
	`"max": 1, "window": " 1 h 30 m "`:             {Namespace: "shop", Name: "projects", Max: 1, Window: 90 * time.Minute},
}

func TestOtherSpellingsOfALimit(t *testing.T) {
	t.Parallel()
	for fields, want := range limitSpellings {
		var limit rediscaps.Limit
		require.NoError(t, json.Unmarshal([]byte(limitWith(fields)), &limit), fields)
		assert.Equal(t, want, limit, fields)
	}
}

func TestLengthsAndSizesAreReadAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	read := func(fields string) (limit rediscaps.Limit) {
		assert.NoError(t, json.Unmarshal([]byte(limitWith(fields)), &limit), fields)
		return limit
	}
	const day = 24 * time.Hour
	for text, want := range map[string]time.Duration{
		"1d": day, "30d": 30 * day, "1w": 7 * day, "1.5D": 36 * time.Hour, "1d12h": 36 * time.Hour, "2 Weeks": 14 * day,
		"1 hour": time.Hour, "1 hour 05 mins": 65 * time.Minute, "0.5 s": 500 * time.Millisecond, "10 ms": 10 * time.Millisecond,
	} {
		assert.Equal(t, want, read(`"max": 1, "window": "`+text+`"`).Window, text)
	}
	for text, want := range map[string]rediscaps.Period{
		"daily": rediscaps.Day, "weekly": rediscaps.Week, "Monthly": rediscaps.Month, "yearly": rediscaps.Year, "annual": rediscaps.Year,
	} {
		assert.Equal(t, want, read(`"max": 1, "unit": "minute", "period": "`+text+`"`).Period, text)
	}
	for text, want := range map[string]int64{
		"10GB": 1e10, "10GiB": 10 << 30, "10 gb": 1e10, "1.5 MB": 1_500_000, "0.5KiB": 512, "2kB": 2000, "512Mi": 512 << 20, "7B": 7, "1TB": 1e12,
	} {
		assert.Equal(t, want, read(`"max": "`+text+`"`).Max, text)
	}
}

func TestWindowsAreWrittenShort(t *testing.T) {
	t.Parallel()
	for text, window := range map[string]time.Duration{
		"500ms": 500 * time.Millisecond, "10s": 10 * time.Second, "1m": time.Minute, "1m30s": 90 * time.Second,
		"10m": 10 * time.Minute, "1h10m": 70 * time.Minute, "1h0m10s": time.Hour + 10*time.Second, "720h": 720 * time.Hour,
	} {
		written, err := json.Marshal(rediscaps.Limit{Namespace: "shop", Name: "projects", Window: window})
		require.NoError(t, err)
		assert.JSONEq(t, limitWith(`"max": 0, "window": "`+text+`"`), string(written))
	}
}

// badLimits maps the JSON of a limit to what its error must say.
var badLimits = map[string]string{
	`null`:                            "null is not an object",
	`{"name": "projects", "max": 1}`:  `"namespace" is missing`,
	`{"namespace": "shop", "max": 1}`: `"name" is missing`,

	limitWith(`"window": "1m"`):                        `"max" is missing`,
	limitWith(`"max": null`):                           `"max" is missing`,
	limitWith(`"max": 1, "MAX": 9`):                    `"MAX" is given twice`,
	limitWith(`"max": 1, "windw": "1m"`):               `unknown field "windw"`,
	limitWith(`"max": -1`):                             `-1 is neither a whole number from 0 to 9007199254740991 nor "unlimited"`,
	limitWith(`"max": 1.5`):                            "1.5 is neither",
	limitWith(`"max": "1.000"`):                        `"1.000" is neither`,
	limitWith(`"max": "1,000"`):                        `"1,000" is neither`,
	limitWith(`"max": "0x10"`):                         `"0x10" is neither`,
	limitWith(`"max": ""`):                             `"" is neither`,
	limitWith(`"max": 9007199254740992`):               "9007199254740992 is neither",
	limitWith(`"max": 1e999999999`):                    "1e999999999 is neither",
	limitWith(`"max": 1e-999999999`):                   "1e-999999999 is neither",
	limitWith(`"max": 1, "window": 60`):                `"window": 60 is not a duration`,
	limitWith(`"max": 1, "window": "1 30m"`):           `"1 30m" is not a duration`,
	limitWith(`"max": 1, "window": "-1m"`):             "Window is -1m",
	limitWith(`"max": 1, "fail_open": true`):           "FailOpen needs a Window",
	limitWith(`"max": 1, "shadow": "no"`):              `field "shadow"`,
	limitWith(`"max": 1, "variables": "user"`):         `field "variables"`,
	limitWith(`"max": 1, "variables": [null]`):         "Variables[0] is empty",
	limitWith(`"max": 1, "conditions": [null]`):        "null is not an object",
	limitWith("\"max\": 1, \"variables\": [\"\xe8\"]"): "not UTF-8",

	limitWith(`"max": 10.000`):                     "may separate thousands",
	limitWith(`"max": 1.500`):                      "may separate thousands",
	limitWith(`"max": "1.000.000"`):                "may separate thousands",
	limitWith(`"max": "010"`):                      "may mean octal",
	limitWith(`"max": 1, "window": "3.600s"`):      "may separate thousands",
	limitWith(`"max": 1, "period": "hourly"`):      `for any other length use Window`,
	limitWith(`"max": 1, "sliding": true`):         "Sliding needs a Window",
	limitWith(`"max": 1, "concurrent": 5`):         `field "concurrent": found 5, expected true or false`,
	limitWith(`"max": 1, "unit": "tokens "`):       `"tokens " begins or ends with a space`,
	limitWith(`"max": 1, "variables": ["\tuser"]`): `"\tuser" begins or ends with a space`,

	limitWith(`"max": 1, "period": " "`):                 `field "period" is blank`,
	limitWith(`"max": 1, "unit": "second"`):              `for a limit per second`,
	limitWith(`"max": 1, "unit": "hour"`):                `for a limit per hour`,
	limitWith(`"max": 1, "unit": "minute"`):              `for a limit per minute, set "window" or "period"`,
	limitWith(`"max": 1, "unit": "DAY", "window": null`): `for a limit per DAY`,
	limitWith(`"max": 1, "window": "1M"`):                `set "period" instead`,
	limitWith(`"max": 1, "window": "1mo"`):               `set "period" instead`,
	limitWith(`"max": 1, "window": "2 Years"`):           `set "period" instead`,
	limitWith(`"max": 1, "window": ""`):                  "is not a duration",
	limitWith(`"max": 1, "window": "1d 12"`):             "is not a duration",
	limitWith(`"max": 1, "window": "1 fortnight"`):       "is not a duration",
	limitWith(`"max": 1, "window": "15000w 15000w 1w"`):  "is not a duration",
	limitWith(`"max": 1, "window": "1.000d"`):            "may separate thousands",
	limitWith(`"max": "1.000GB"`):                        "may separate thousands",
	limitWith(`"max": "10Gb"`):                           `such as "10GB" or "10GiB"`,
	limitWith(`"max": "10M"`):                            `"10M" is neither`,
	limitWith(`"max": "1.1KiB"`):                         "whole number of bytes",
	limitWith(`"max": "8PiB"`):                           `"8PiB" is neither`,

	limitWithCondition(`"value": "gpu"`):                          `"op" is missing`,
	limitWithCondition(`"op": "like", "value": "gpu"`):            `unknown operator "like"`,
	limitWithCondition(`"op": "equals", "val": "gpu"`):            `unknown field "val"`,
	limitWithCondition(`"op": "equals"`):                          `"equals" takes a "value"`,
	limitWithCondition(`"op": "equals", "value": 1`):              `field "value"`,
	limitWithCondition(`"op": "not_equals", "values": ["gpu"]`):   `"not_equals" takes a "value"`,
	limitWithCondition(`"op": "one_of", "values": []`):            `"one_of" takes "values"`,
	limitWithCondition(`"op": "one_of", "values": ["gpu", null]`): "null is not a string",
	limitWithCondition(`"op": "has", "value": "gpu"`):             `"has" takes no "value"`,
}

func TestBadJSONForALimitNamesTheCause(t *testing.T) {
	t.Parallel()
	for form, cause := range badLimits {
		limit := rig.Hourly(7)
		_, inFile := rediscaps.ParseLimits([]byte("[" + form + "]"))
		for _, err := range []error{inFile, json.Unmarshal([]byte(form), &limit)} {
			if assert.ErrorIs(t, err, rediscaps.ErrConfig, form) {
				assert.ErrorContains(t, err, cause)
			}
		}
		assert.Equal(t, rig.Hourly(7), limit)
	}
}

func TestABadLimitsFileSaysWhere(t *testing.T) {
	t.Parallel()
	good := limitWith(`"max": 1`)
	for data, cause := range map[string]string{
		"":                       "line 1",
		"[\n  {“name”: 1}]":      "line 2, column 4: a curly quote",
		"[]":                     "Limits is empty",
		good:                     "must be a JSON array",
		"[\n" + good + ",\n]":    "line 2, column 52: a trailing comma",
		"[" + good + "]\n[]":     "line 2",
		"\xff\xfe[\x00]\x00":     "not UTF-8",
		strings.Repeat(" ", 5e6): "the most is 4194304",

		"[" + good + "," + good + "]":                   `Limits[1].Name "projects" is also`,
		"[" + good + "," + limitWith(`"maxx": 1`) + "]": `Limits[1]: "projects": unknown field "maxx"`,
	} {
		limits, err := rediscaps.ParseLimits([]byte(data))
		assert.Nil(t, limits)
		require.ErrorIs(t, err, rediscaps.ErrConfig)
		require.ErrorContains(t, err, cause)
	}
}

func TestTheOtherKindsOfLimitInJSON(t *testing.T) {
	for fields, want := range map[string]rediscaps.Limit{
		`"window": "1m", "sliding": true`:       {Window: time.Minute, Sliding: true},
		`"concurrent": true, "fail_open": true`: {Concurrent: true, FailOpen: true},
		`"period": "month", "unit": "tokens"`:   {Period: rediscaps.Month, Unit: "tokens"},
	} {
		want.Namespace, want.Name, want.Max = "shop", "projects", 5
		form := limitWith(`"max": 5, ` + fields)
		written, err := json.Marshal(want)
		require.NoError(t, err)
		assert.JSONEq(t, form, string(written))

		var read rediscaps.Limit
		require.NoError(t, json.Unmarshal([]byte(form), &read))
		assert.Equal(t, want, read)
	}
}

func TestEveryDecoderRefusesASpaceAtTheEndOfAName(t *testing.T) {
	for _, space := range []string{" ", `\t`, `\n`, "\u00a0", "\u2009", "\u3000", "\u200b", "\ufeff"} {
		for _, name := range []string{space + "user", "user" + space} {
			condition := `{"attr": "` + name + `", "op": "has"}`
			errs := []error{json.Unmarshal([]byte(condition), new(rediscaps.Condition))}
			for _, fields := range []string{`"conditions": [` + condition + `]`, `"variables": ["` + name + `"]`} {
				form := limitWith(`"max": 1, ` + fields)
				_, inFile := rediscaps.ParseLimits([]byte("[" + form + "]"))
				errs = append(errs, inFile, json.Unmarshal([]byte(form), new(rediscaps.Limit)))
			}
			for _, err := range errs {
				require.ErrorIs(t, err, rediscaps.ErrConfig, "%q", name)
				assert.ErrorContains(t, err, "begins or ends with a space")
			}
		}
	}

	inGo := rig.OnlyIf(rig.Projects(1), rediscaps.Has("user "))
	inGo.Variables = []string{"user "}
	assert.NoError(t, rediscaps.ValidateLimit(inGo, "Limit"))
}

func TestNoDecoderRepeatsAHugeInput(t *testing.T) {
	huge := strings.Repeat("x", 1<<18)
	for _, form := range []string{
		`{"namespace": "shop", "max": 1, "name": "` + huge + `"}`,
		`{"name": "` + huge + `"}`,
		limitWith(`"` + huge + `": 1`),
		limitWith(`"max": 1, "shadow": "` + huge + `"`),
		limitWith(`"max": ` + huge),
		limitWithCondition(`"op": "` + huge + `"`),
	} {
		_, inFile := rediscaps.ParseLimits([]byte("[" + form + "]"))
		for _, err := range []error{inFile, new(rediscaps.Limit).UnmarshalJSON([]byte(form))} {
			require.Error(t, err)
			require.Less(t, len(err.Error()), 1000)
		}
	}
	err := new(rediscaps.Counter).UnmarshalJSON([]byte(`{"period_end": "` + huge + `"}`))
	require.ErrorContains(t, err, "RFC 3339")
	require.Less(t, len(err.Error()), 1000)
}

func TestAConditionAloneHasTheSameJSON(t *testing.T) {
	t.Parallel()
	const form = `{"attr": "kind", "op": "equals", "value": "gpu"}`
	var condition rediscaps.Condition
	require.NoError(t, json.Unmarshal([]byte(form), &condition))
	require.ErrorIs(t, json.Unmarshal([]byte(`{"attr": "kind", "op": "is"}`), &condition), rediscaps.ErrConfig)
	assert.Equal(t, rediscaps.Equals("kind", "gpu"), condition)
	written, err := json.Marshal(condition)
	require.NoError(t, err)
	assert.JSONEq(t, form, string(written))
}

// Whatever is read as a limit is one that a file accepts too, and is written so
// that it reads back the same.
func FuzzLimitJSON(f *testing.F) {
	var samples []json.RawMessage
	require.NoError(f, json.Unmarshal(sampleLimitsFile(f), &samples))
	for _, sample := range samples {
		f.Add(string(sample))
	}
	for fields := range limitSpellings {
		f.Add(limitWith(fields))
	}
	for form := range badLimits {
		f.Add(form)
	}
	f.Fuzz(func(t *testing.T, form string) {
		var limit, again rediscaps.Limit
		err := limit.UnmarshalJSON([]byte(form))
		inFile, fileErr := rediscaps.ParseLimits([]byte("[" + form + "]"))
		if err != nil {
			require.ErrorIs(t, err, rediscaps.ErrConfig)
			require.NotEqual(t, 1, len(inFile), "a file accepts it")
			return
		}
		require.NoError(t, fileErr)
		require.Equal(t, []rediscaps.Limit{limit}, inFile)

		written, err := json.Marshal(limit)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(written, &again))
		require.Equal(t, limit, again)
	})
}

func TestPlansRoundTripThroughJSON(t *testing.T) {
	t.Parallel()
	limits, err := rediscaps.ParseLimits([]byte("[" + limitWith(`"max": 1, "plans": {"pro": "2kB", "Pro": 0, "max": "unlimited"}`) + "]"))
	require.NoError(t, err)
	assert.Equal(t, rig.ByPlan(rig.Projects(1), map[string]int64{"pro": 2000, "Pro": 0, "max": rediscaps.Unlimited}), limits[0])
	written, err := json.Marshal(limits[0])
	require.NoError(t, err)
	assert.JSONEq(t, limitWith(`"max": 1, "plans": {"pro": 2000, "Pro": 0, "max": "unlimited"}`), string(written))

	for plans, want := range map[string]string{
		`{"pro": 1, "pro": 2}`: `"pro" is given twice`,
		`{"pro": null}`:        `"pro": null is neither a whole number`,
		`{"pro": 10.000}`:      "may separate thousands",
		`{"pro": -1}`:          "neither a whole number",
		`{"pro ": 1}`:          "begins or ends with a space",
		`["pro"]`:              `expected an object such as {"pro": 100}`,
	} {
		_, err := rediscaps.ParseLimits([]byte("[" + limitWith(`"max": 1, "plans": `+plans) + "]"))
		require.ErrorIs(t, err, rediscaps.ErrConfig, plans)
		require.ErrorContains(t, err, want)
	}
}
