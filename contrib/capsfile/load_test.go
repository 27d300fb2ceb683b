package capsfile_test

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps"
	"github.com/rediscaps/rediscaps/contrib/capsfile"
)

func write(t *testing.T, path, text string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func load(t *testing.T, name, text string) ([]rediscaps.Limit, error) {
	t.Helper()
	return capsfile.Load(write(t, filepath.Join(t.TempDir(), name), text))
}

func inUTF16(text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\uFEFF" + text)) {
		data = append(data, byte(unit), byte(unit>>8))
	}
	return string(data)
}

func TestAFileMeansTheSameHoweverItIsSaved(t *testing.T) {
	want := []rediscaps.Limit{
		{Namespace: "shop", Name: "projects", Max: 100},
		{
			Namespace: "shop", Name: "calls", Max: 6000, Window: time.Minute, Sliding: true, Variables: []string{"user"},
			Conditions: []rediscaps.Condition{rediscaps.OneOf("zone", "eu", "são paulo"), rediscaps.NotEquals("role", "admin")},
		},
		{Namespace: "ai", Name: "monthly", Max: 1_000_000, Period: rediscaps.Month, Unit: "tokens"},
	}
	data, err := os.ReadFile("testdata/limits.yaml")
	require.NoError(t, err)
	sample := string(data)
	data, err = json.MarshalIndent(want, "\t", "\t")
	require.NoError(t, err)

	for name, text := range map[string]string{
		"plain.yaml":           sample,
		"list.yaml":            strings.Replace(sample, "limits:\n", "", 1),
		"bom.yaml":             "\uFEFF" + sample,
		"crlf.yaml":            strings.ReplaceAll(sample, "\n", "\r\n"),
		"utf16.yaml":           inUTF16(sample),
		"empty-documents.yaml": "---\n# Source: chart\n---\n" + sample + "---\n",
		"other-settings.yaml":  "name: shop\npassword: !secret db\n" + sample + "port: 80\n",
		"tabs.json":            "\t" + string(data),
		"bom.json":             "\uFEFF" + `{"limits":` + string(data) + "}",
		"json.yaml":            string(data),
	} {
		got, err := load(t, name, text)
		require.NoError(t, err, name)
		assert.Equal(t, want, got, name)
	}
}

func TestTextIsReadAsItWasTyped(t *testing.T) {
	for typed, want := range map[string]string{
		"007": "007", "no": "no", "1.10": "1.10", "2026-01-02": "2026-01-02", "12:30": "12:30", "!!str 1e3": "1e3", `"!admin"`: "!admin",
	} {
		got, err := load(t, "limits.yaml", "- namespace: shop\n  name: a\n  max: 1\n  conditions:\n  - attr: x\n    op: equals\n    value: "+typed)
		require.NoError(t, err, typed)
		assert.Equal(t, []rediscaps.Condition{rediscaps.Equals("x", want)}, got[0].Conditions)
	}
	got, err := load(t, "limits.json",
		`[{"namespace":"shop","name":"a","max":1,"conditions":[{"attr":"x","op":"equals","value":"\/\ud83d\ude00\\u\"\t\u007f"}]}]`)
	require.NoError(t, err)
	assert.Equal(t, []rediscaps.Condition{rediscaps.Equals("x", "/😀\\u\"\t\x7f")}, got[0].Conditions)
}

func TestALimitsOwnFieldsWinOverMergedOnes(t *testing.T) {
	got, err := load(t, "limits.yaml", `
defaults: &rate {namespace: shop, max: 5, window: 1m}
limits:
  - {<<: *rate, name: a, variables: &who [user]}
  - {max: 7, name: b, <<: *rate, variables: *who}
  - {<<: *rate, namespace: blog, name: a}
`)
	require.NoError(t, err)
	assert.Equal(t, []rediscaps.Limit{
		{Namespace: "shop", Name: "a", Max: 5, Window: time.Minute, Variables: []string{"user"}},
		{Namespace: "shop", Name: "b", Max: 7, Window: time.Minute, Variables: []string{"user"}},
		{Namespace: "blog", Name: "a", Max: 5, Window: time.Minute},
	}, got)
}

func TestAMistakeIsNamedWithItsLine(t *testing.T) {
	const (
		head  = "- namespace: shop\n  name: a\n"
		limit = head + "  max: 1\n"
		oneOf = limit + "  conditions:\n  - attr: x\n    op: one_of\n    values:\n"
	)
	bomb := "a0: &a0 [x, x]\n"
	for i := range 40 {
		bomb += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	for _, c := range []struct{ file, text, where, says string }{
		{"a.yaml", "", "", "the file is empty"},
		{"a.yaml", "# nothing\n---\n", "", "the file is empty"},
		{"a.yaml", strings.Repeat("#", 4<<20+1), "", "larger than 4 MiB"},
		{"a.yaml", "limits:\n", "1:", "there are no limits"},
		{"a.yaml", "[]", "1:", "there are no limits"},
		{"a.yaml", "limit:\n" + limit, "1:", `under the key "limits"`},
		{"a.yaml", limit + "---\n" + limit, "4:", "a second document"},
		{"a.yaml", limit + "-\n", "4:", "not a limit"},
		{"a.yaml", head + "  max: 010\n", "3:", "octal"},
		{"a.yaml", head + "  max: 10.000\n", "3:", "thousands"},
		{"a.yaml", head, "1:", `"max" is missing`},
		{"a.yaml", limit + "  max: 2\n", "4:", `"max" is given twice, also on line 3`},
		{"a.yaml", "limits:\n" + limit + "limits:\n" + limit, "5:", `"limits" is given twice, also on line 1`},
		{"a.yaml", "limits:\n" + limit + "window: 1m\n", "5:", "outside the list"},
		{"a.yaml", limit + "  windw: 1m\n", "4:", `unknown field "windw"`},
		{"a.yaml", limit + "  window:\n", "4:", "blank"},
		{"a.yaml", limit + "  period: month\n  unit:\n", "5:", `"unit": it is blank`},
		{"a.yaml", limit + "  fail_open: true\n", "4:", "needs a Window"},
		{"a.yaml", head + "\tmax: 1\n", "3:", "no tabs"},
		{"a.yaml", head + "  max: \xff\n", "3:", "UTF-8"},
		{"a.yaml", head + "  max: *many\n", "3:", "many"},
		{"a.yaml", head + "  max: [1\n\n", "5:", "line 3"},
		{"a.yaml", oneOf + "    - eu\n      - us\n", "8:", "runs on"},
		{"a.yaml", oneOf + "    - “eu”\n", "8:", "curly quote"},
		{"a.yaml", oneOf + "    - eu\u00a0\n", "8:", "unusual space"},
		{"a.yaml", oneOf + "    - !eu\n", "8:", "YAML tag"},
		{"a.yaml", oneOf + "    - eu\n  - attr: y\n    op: is\n", "9:", `unknown operator "is"`},
		{"a.yaml", oneOf + "    - eu\n  - attr: y\n    op: has\n    vale: 1\n", "11:", `unknown field "vale"`},
		{"a.yaml", "- namespace:\u00a0shop\n  name: a\n", "1:", "only ordinary spaces"},
		{"a.yaml", "```yaml\n" + limit, "1:", "at '`' in column 1"},
		{"a.yaml", limit + "- {namespace: Shop, name: b, max: 1}", "4:", `spelled "shop" on line 1`},
		{"a.yaml", limit + limit, "4:", `already has a limit named "a", on line 1`},
		{"a.yaml", limit + "- {namespace: shop, name: b, max: 1, unit: a}\n- {namespace: shop, name: c, max: 1}", "4:", `Unit "a"`},
		{"a.yaml", "- &self {namespace: shop, name: a, max: 1, <<: *self}", "1:", "1: merge-key: cyclic"},
		{"a.yaml", bomb + "limits: [{namespace: shop, name: a, max: 1, variables: *a40}]", "42:", "alias"},
		{"a.json", "[\n{\"namespace\": \"shop\", // ours\n}]", "2:", "a comment"},
		{"a.json", "[{\"namespace\": \"shop\", \"name\": \"a\",\n\"max\": -1}]", "2:", `field "max"`},
		{"a.json", "[{\"namespace\": \"shop\",\n\"name\": \"\xe9\", \"max\": 1}]", "2:", "UTF-8"},
	} {
		limits, err := load(t, c.file, c.text)
		if assert.ErrorIs(t, err, rediscaps.ErrConfig, c.says) {
			assert.ErrorContains(t, err, c.file+":"+c.where+" ")
			assert.ErrorContains(t, err, c.says)
		}
		assert.Nil(t, limits)
	}
}

func TestAMissingFileIsNotAMistakeInOne(t *testing.T) {
	_, err := capsfile.Load(filepath.Join(t.TempDir(), "limits.yaml"))
	require.ErrorIs(t, err, fs.ErrNotExist)
	assert.NotErrorIs(t, err, rediscaps.ErrConfig)
}
