package rediscaps_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// textsOf returns the files that match the patterns, by name.
func textsOf(t *testing.T, patterns ...string) map[string]string {
	t.Helper()
	texts := make(map[string]string)
	for _, pattern := range patterns {
		names, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, names, pattern)
		for _, name := range names {
			data, err := os.ReadFile(name)
			require.NoError(t, err)
			texts[name] = string(data)
		}
	}
	return texts
}

func TestTheManualsCodeIsCompiled(t *testing.T) {
	t.Parallel()
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	var compiled strings.Builder
	for _, source := range textsOf(t, "example*_test.go", "capstest/recipe_test.go", "contrib/*/example_test.go", "examples/saas/recipes/*.go") {
		compiled.WriteString(words(source))
	}
	for page, text := range textsOf(t, "README.md", "docs/*.md") {
		for _, block := range regexp.MustCompile("(?s)```go(.*?)```").FindAllStringSubmatch(text, -1) {
			assert.True(t, strings.Contains(compiled.String(), words(block[1])), "%s has code that is in no example: %s", page, block[1])
		}
	}
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	link, heading, notInAnchor := regexp.MustCompile(`\]\(([^):#\s]*)(#[^)]*)?\)`), regexp.MustCompile(`(?m)^#+ (.*)$`), regexp.MustCompile(`[^\w -]`)
	pages := textsOf(t, "*.md", "docs/*.md", "e2e/*.md", "examples/*/*.md")
	code := regexp.MustCompile("(?s)```.*?```")
	for page, text := range pages {
		for _, to := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			target := page
			if to[1] != "" {
				target = filepath.Join(filepath.Dir(page), to[1])
			}
			_, err := os.Stat(target)
			require.NoError(t, err, "a link in %s", page)
			anchors := []string{""}
			for _, title := range heading.FindAllStringSubmatch(pages[target], -1) {
				anchors = append(anchors, "#"+strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-"))
			}
			assert.Contains(t, anchors, to[2], "a link in %s to %s", page, target)
		}
	}
}
