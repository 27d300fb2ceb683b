package rediscaps_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheManualsCodeIsCompiled(t *testing.T) {
	t.Parallel()
	read := func(name string) string {
		data, err := os.ReadFile(name)
		require.NoError(t, err)
		return string(data)
	}
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }

	compiled := words(read("example_test.go") + read("example_manual_test.go") + read("capstest/recipe_test.go"))
	for _, page := range []string{"README.md", "docs/caps.md", "docs/http.md", "docs/local.md", "docs/testing.md"} {
		blocks := regexp.MustCompile("(?s)```go(.*?)```").FindAllStringSubmatch(read(page), -1)
		require.NotEmpty(t, blocks, page)
		for _, block := range blocks {
			assert.True(t, strings.Contains(compiled, words(block[1])), "%s has code that is in no example: %s", page, block[1])
		}
	}
}
