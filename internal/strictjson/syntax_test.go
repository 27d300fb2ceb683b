package strictjson_test

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/strictjson"
)

// mistakes maps a file to how its error must begin.
var mistakes = map[string]string{
	"":                              "line 1, column 1: the file is empty",
	"\uFEFF \r\n":                   "line 1, column 1: the file is empty",
	"[\n  {“a”: 1}]":                "line 2, column 4: a curly quote, “",
	`[{"é": ‘b’}]`:                  "line 1, column 8: a curly quote, ‘",
	`[{"a”: "b"}]`:                  "line 1, column 5: a curly quote, ”",
	"[{\"a\": \"b”\n}]":             "line 1, column 10: a curly quote, ”",
	`[{"a": "it’s" "b": 1}]`:        `line 1, column 15: invalid character '"' after object key:value pair`,
	`[{'a': 1}]`:                    "line 1, column 3: a single quote",
	"[{\"a\":\u00a01}]":             "line 1, column 7: a no-break space, U+00A0",
	"[]\u00a0":                      "line 1, column 3: a no-break space",
	"[\u200b]":                      "line 1, column 2: an unusual or invisible space, U+200B",
	"[\r\n  {},\r\n]":               "line 2, column 5: a trailing comma before ]",
	`[{"a": 1, }]`:                  "line 1, column 9: a trailing comma before }",
	"[\n  // free plan\r\n  {}]":    `line 2, column 3: a comment, "// free plan"`,
	"[{} /* x */]":                  `line 1, column 5: a comment, "/* x */]"`,
	"# limits\n[]":                  `line 1, column 1: a comment, "# limits"`,
	"[] // end":                     `line 1, column 4: a comment`,
	"- name: a\n":                   `line 1, column 1: "- name: a" looks like YAML`,
	"---\n- name: a\n":              `line 1, column 1: "---" looks like YAML`,
	"# ours\n\nlimits:\n  - max: 1": `line 3, column 1: "limits:" looks like YAML`,
	"[{name: 1}]":                   `line 1, column 3: invalid character 'n' looking for beginning of object key string, at "name: 1}]"`,
	"[{\"a\": −1}]":                 `line 1, column 8: invalid character '−'`,
	"[\n{}\n":                       "line 2, column 3: the text ends too soon",
	"[]\n[]":                        "line 2, column 1: there is more after the end",
	"[\n\"si\xe8ges\"]":             "line 2, column 4: the byte 0xE8 is not UTF-8",
	"[\x00]\x00":                    "line 1, column 2: the byte 0x00 is not UTF-8",
}

func TestASyntaxErrorGivesItsPlaceAndWhatStandsThere(t *testing.T) {
	for file, want := range mistakes {
		_, err := strictjson.Array([]byte(file))
		if assert.Error(t, err, "%q", file) {
			assert.True(t, strings.HasPrefix(err.Error(), want), "%q: %v", file, err)
		}
	}
}

func TestTheSameCharactersAreFineInsideAString(t *testing.T) {
	const element = "\"“a”, // b\u00a0\uFFFD,]\""
	elements, err := strictjson.Array([]byte("[" + element + "]"))
	require.NoError(t, err)
	assert.Equal(t, []json.RawMessage{json.RawMessage(element)}, elements)
}

func FuzzArray(f *testing.F) {
	for file := range mistakes {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file string) {
		_, err := strictjson.Array([]byte(file))
		if !json.Valid([]byte(strings.TrimPrefix(file, "\uFEFF"))) || !utf8.ValidString(file) {
			require.Error(t, err)
			require.Regexp(t, `^line \d+, column \d+: `, err.Error())
		}
	})
}
