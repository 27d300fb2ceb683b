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

	for page, source := range map[string]string{"README.md": "example_test.go", "docs/testing.md": "capstest/recipe_test.go"} {
		blocks := regexp.MustCompile("(?s)```go(.*?)```").FindAllStringSubmatch(read(page), -1)
		require.NotEmpty(t, blocks, page)
		for _, block := range blocks {
			assert.Contains(t, words(read(source)), words(block[1]), "%s has code that is not in %s", page, source)
		}
	}
}
