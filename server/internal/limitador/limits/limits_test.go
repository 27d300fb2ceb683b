package limits_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/server/internal/limitador/limits"
	"github.com/rediscaps/rediscaps/server/internal/rls"
)

// input has a descriptor for each text, such as "a=1 b=2".
func input(descriptors ...string) *limits.Input {
	in := new(limits.Input)
	for _, text := range descriptors {
		descriptor := new(rls.Descriptor)
		for entry := range strings.FieldsSeq(text) {
			key, value, _ := strings.Cut(entry, "=")
			descriptor.Entries = append(descriptor.Entries, &commonv3.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		in.Descriptors = append(in.Descriptors, descriptor)
	}
	return in
}

func file(conditions, variables []string) []byte {
	data, _ := json.Marshal([]map[string]any{{
		"namespace": "shop", "name": "posts", "seconds": 60,
		"conditions": append([]string{}, conditions...), "variables": append([]string{}, variables...),
	}})
	return data
}

func parseOne(t *testing.T, conditions, variables []string) *limits.Limit {
	t.Helper()
	all, err := limits.Parse(file(conditions, variables))
	require.NoError(t, err)
	require.Len(t, all, 1)
	return all[0]
}

func TestConditions(t *testing.T) {
	for condition, want := range map[string]bool{
		`descriptors[0].a == '1'`:                                  true,
		`descriptors[0]["req.method"] == "GET"`:                    true,
		`'2' != descriptors[0]['a']`:                               true,
		`descriptors[0].a == '2'`:                                  false,
		`descriptors[1].a == '2'`:                                  true,
		`descriptors[0].empty == ''`:                               true,
		`descriptors[0].twice == 'last'`:                           true,
		`descriptors[0].twice.startsWith('la')`:                    true,
		`descriptors[0].a in ['1', '2']`:                           true,
		`int(descriptors[0].a) + 1 > 1.5`:                          true,
		`descriptors[1].path.matches('^/a+$')`:                     true,
		`descriptors.exists(d, 'path' in d)`:                       true,
		`descriptors.all(d, has(d.path))`:                          false,
		`limit.name == 'posts' && limit.id == null`:                true,
		`descriptors[0].a == '2' || descriptors[1].a == '2'`:       true,
		`descriptors[0].a == '1' && descriptors[1].a == '1'`:       false,
		`!has(descriptors[0].none)`:                                true,
		`descriptors[0].a == '1' || descriptors[0].none == 'x'`:    true,
		`descriptors[0].none == 'x' || descriptors[0].a == '1'`:    false,
		`!(descriptors[0].none == 'x' && descriptors[0].a == '2')`: false,
		`descriptors[0].none != 'x'`:                               false,
		`!(descriptors[0].none == 'x')`:                            false,
		`descriptors[2].a != 'x'`:                                  false,
		`!descriptors[2].a.contains('x')`:                          false,

		// Version 1.
		`req.method == 'GET'`: true,
		`"GET"==req.method`:   true,
		`req.method == GET`:   true,
		`req.method != "GET"`: false,
		`path != '/b'`:        true,
		`a == '2'`:            true,
		`none != 'x'`:         false,
	} {
		in := input("a=1 req.method=GET empty= twice=first twice=last", "a=2 path=/aa")
		_, applies, err := parseOne(t, []string{condition}, nil).Match(in)
		require.NoError(t, err, condition)
		assert.Equal(t, want, applies, condition)
	}
}

func TestVariables(t *testing.T) {
	const skipped = "(skipped)"
	for variable, want := range map[string]string{
		`descriptors[0].user`:            "3.ann",
		`descriptors[0]['empty']`:        "",
		`descriptors[0].user + '!'`:      "3.ann!",
		`size(descriptors[0].user)`:      "5",
		`has(descriptors[0].user)`:       "true",
		`double(descriptors[1].n) / 2.0`: "3.5",
		`descriptors[0].none`:            skipped,
		`descriptors[0].none + '!'`:      skipped,
		`n`:                              "7",
		`none`:                           skipped,
	} {
		limit := parseOne(t, nil, []string{variable})
		values, applies, err := limit.Match(input("user=3.ann empty=", "n=7"))
		require.NoError(t, err, variable)
		if assert.Equal(t, want != skipped, applies, variable) && applies {
			assert.Equal(t, map[string]string{variable: want}, limit.Values(values))
		}
	}
}

func TestDifferentValuesAreDifferentCounters(t *testing.T) {
	limit, long := parseOne(t, nil, []string{"a", "b"}), strings.Repeat("x", 2000)
	seen := map[string]bool{}
	for _, entries := range []string{"a=xy b=", "a=x b=y", "a= b=xy", "a=1.x b=", "a=1 b=" + long, "a=2 b=" + long} {
		values, _, err := limit.Match(input(entries))
		require.NoError(t, err)
		assert.LessOrEqual(t, len(values), rediscaps.MaxIDLength)
		assert.False(t, seen[values], entries)
		seen[values] = true
	}
}

func TestAnExpressionThatFailsIsTheRequestsMistake(t *testing.T) {
	for _, limit := range []*limits.Limit{
		parseOne(t, []string{"int(descriptors[0].a) > 1"}, nil),
		parseOne(t, []string{"dyn(descriptors[0].a)"}, nil),
		parseOne(t, nil, []string{"descriptors[1].a"}),
		parseOne(t, nil, []string{"dyn(descriptors[0])"}),
	} {
		_, _, err := limit.Match(input("a=x"))
		require.ErrorIs(t, err, rediscaps.ErrInvalid)
		assert.ErrorContains(t, err, "descriptors[")
	}
}

func TestALimitThatCouldNeverApplyIsAnError(t *testing.T) {
	for want, data := range map[string][]byte{
		"undeclared reference to 'descriptor'": file([]string{"descriptor[0].a == '1'"}, nil),
		"undeclared reference to 'limit'":      file(nil, []string{"limit.name"}),
		"Syntax error":                         file([]string{"descriptors[0].a = '1'"}, nil),
		"(string, int)":                        file([]string{"descriptors[0].a == 1"}, nil),
		"does not support field selection":     file([]string{"descriptors[0].req.method == 'GET'"}, nil),
		"must be true or false":                file([]string{"descriptors[0].a"}, nil),
		"holds for no request":                 file([]string{"limit.name == 'other'"}, nil),
		"never hold together":                  file([]string{"descriptors[0].a == '1'", "descriptors[0]['a'] == '2'"}, nil),
		"error parsing regexp":                 file([]string{"descriptors[0].a.matches('(')"}, nil),
		"must give a string":                   file(nil, []string{"descriptors[0]"}),
		"a value for no request":               file(nil, []string{"1 / 0"}),
	} {
		_, err := limits.Parse(data)
		assert.ErrorContains(t, err, want)
	}
}

func TestAMistakeInTheFileIsNamedWithItsLine(t *testing.T) {
	const good = "- {namespace: a, seconds: 1, conditions: [], variables: []}\n"
	for text, want := range map[string]string{
		"namespace: a":   "line 1: the file must be a list",
		good + "- 1":     "line 2: it must be a mapping",
		good + "---\n[]": "only one document",
		good + "- {seconds: 1, conditions: [], variables: []}":                 "line 2: namespace is missing",
		good + "- {namespace: a, conditions: [], variables: []}":               "seconds is missing",
		good + "- {namespace: a, seconds: 1, variables: []}":                   "conditions is missing",
		good + "- {namespace: a, seconds: 1, conditions: [], variables: null}": "variables must be a list",
		good + "- {namespace: a, seconds: 1, conditions: x, variables: []}":    "conditions must be a list",
		good + "- {namespace: a, seconds: -1, conditions: [], variables: []}":  `seconds is "-1"`,
		good + "- {namespace: a, seconds: 1.5, conditions: [], variables: []}": `seconds is "1.5"`,
		good + "- {namespace: a, seconds: 010, conditions: [], variables: []}": `seconds is "010"`,
	} {
		_, err := limits.Parse([]byte(text))
		assert.ErrorContains(t, err, want, text)
	}

	var many strings.Builder
	for i := range rediscaps.MaxLimits + 1 {
		fmt.Fprintf(&many, "- {namespace: a, seconds: %d, conditions: [], variables: []}\n", i)
	}
	_, err := limits.Parse([]byte(many.String()))
	assert.ErrorContains(t, err, "more than 256 limits")
}

func TestTheFirstLimitOfAnIdentityWins(t *testing.T) {
	all, err := limits.Parse([]byte(`
- &first {namespace: a, seconds: 1, max_value: 18446744073709551615, conditions: [], variables: [x, y], unknown: 1}
- {namespace: a, seconds: 1, max_value: 2, name: other, conditions: [], variables: [y, x, y]}
- {<<: *first, seconds: 2, max_value: 3, id: same}
- namespace: b
  seconds: 1
  name: null
  conditions:
  variables:
`))
	require.NoError(t, err)
	require.Len(t, all, 3)
	assert.Equal(t, []uint64{1<<64 - 1, 3, 0}, []uint64{all[0].Max, all[1].Max, all[2].Max})

	data, err := limits.Format(all)
	require.NoError(t, err)
	again, err := limits.Parse(data)
	require.NoError(t, err)
	assert.Equal(t, all, again)
}

// Stored counters are found by it.
func TestAnIdentityNeverChanges(t *testing.T) {
	assert.Equal(t, "5b085fb2441e0f29", parseOne(t, []string{"a == '1'"}, []string{"user"}).Identity)
}

func TestAnEmptyFileHasNoLimits(t *testing.T) {
	for _, text := range []string{"", "---\n", "# none\n", "[]"} {
		all, err := limits.Parse([]byte(text))
		require.NoError(t, err, text)
		assert.Empty(t, all)
	}
}
