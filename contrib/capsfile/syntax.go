package capsfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"

	"github.com/rediscaps/rediscaps"
)

// document returns the content of the file's one document that has any.
func document(path string, data []byte) (*yaml.Node, *mistake) {
	if len(data) > maxFileSize {
		return nil, &mistake{text: fmt.Sprintf("the file is larger than %d MiB", maxFileSize>>20)}
	}
	if text := bytes.TrimPrefix(data, []byte("\uFEFF")); json.Valid(text) {
		data = jsonAsYAML(text)
	} else if strings.EqualFold(filepath.Ext(path), ".json") { // YAML would take a // comment for text.
		return nil, jsonMistake(data)
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var next yaml.Node
		switch err := decoder.Decode(&next); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, &mistake{text: "the file is empty"}
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, yamlMistake(err, data)
		case len(next.Content) == 0 || isNull(next.Content[0]):
		case root != nil:
			return nil, mistakeAt(&next, "a second document begins here: put all the limits in one list")
		default:
			root = next.Content[0]
		}
	}
}

var jsonString = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// jsonAsYAML rewrites what JSON allows and YAML does not, and keeps each value on its line:
// tabs between values, and escapes such as \ud83d\ude00.
func jsonAsYAML(data []byte) []byte {
	return jsonString.ReplaceAllFunc(bytes.ReplaceAll(data, []byte("\t"), []byte(" ")), func(quoted []byte) []byte {
		var text string
		if !utf8.Valid(quoted) || json.Unmarshal(quoted, &text) != nil {
			return quoted // The parser will refuse it.
		}
		return strconv.AppendQuote(nil, text)
	})
}

var jsonPosition = regexp.MustCompile(`^.*?line (\d+), `)

// jsonMistake has rediscaps say why data is not JSON.
func jsonMistake(data []byte) *mistake {
	_, err := rediscaps.ParseLimits(data)
	wrong := &mistake{text: reason(err)}
	if match := jsonPosition.FindStringSubmatch(wrong.text); match != nil {
		wrong.line, _ = strconv.Atoi(match[1])
		wrong.text = "not valid JSON at " + wrong.text[len(match[0]):]
	}
	return wrong
}

func yamlMistake(err error, data []byte) *mistake {
	wrong := &mistake{text: "not valid YAML: " + reason(err)}
	failed, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return wrong
	}
	if wrong.line = failed.Mark.Line; wrong.line == 0 { // Bytes that are no text have only an offset.
		wrong.line = 1 + bytes.Count(data[:min(failed.Mark.Index, len(data))], []byte("\n"))
	}
	if began := failed.ContextMark.Line; began != 0 && began != wrong.line {
		wrong.text += fmt.Sprintf(", %s that begins on line %d", failed.ContextMsg, began)
	}
	lines := strings.Split(string(data), "\n")
	if wrong.line > len(lines) || !utf8.Valid(data) {
		return wrong
	}
	// A colon with no plain space after it is text, so the parser may stop only in the next line.
	for n := max(1, wrong.line-1); n <= wrong.line; n++ {
		if match := oddSpace.FindStringSubmatch(lines[n-1]); match != nil {
			return &mistake{line: n, text: fmt.Sprintf("not valid YAML: %+q stands where YAML takes only ordinary spaces, and no tabs", match[1]+match[2])}
		}
	}
	if line, column := []rune(lines[wrong.line-1]), failed.Mark.Column; column > 0 && column <= len(line) {
		wrong.text += fmt.Sprintf(", at %q in column %d", line[column-1], column)
	}
	return wrong
}

// oddSpace matches a tab in an indentation, or a space that is not ASCII there or after a colon or a dash.
var oddSpace = regexp.MustCompile(`^ *(\t)|(?:^ *|[:-])([^\P{Zs} ])`)

// checkNodes refuses what is valid YAML, but is seldom what its writer meant.
func checkNodes(n *yaml.Node, data []byte, seen map[*yaml.Node]bool) *mistake {
	if n = resolve(n); seen[n] {
		return nil
	}
	seen[n] = true
	if n.Style&yaml.TaggedStyle != 0 && n.ShortTag() != "!!str" {
		return mistakeAt(n, "%.40q is a YAML tag, and means nothing here: if it is text, put it in quotes", n.Tag)
	}
	if n.Kind == yaml.ScalarNode && n.Style == 0 {
		return checkUnquoted(n, data)
	}
	keys := make(map[string]*yaml.Node)
	for key := range pairs(n) {
		if first := keys[key.Value]; first != nil {
			return repeated(key, first)
		}
		keys[key.Value] = key
	}
	for _, child := range n.Content {
		if wrong := checkNodes(child, data, seen); wrong != nil {
			return wrong
		}
	}
	return nil
}

func checkUnquoted(n *yaml.Node, data []byte) *mistake {
	first, _ := utf8.DecodeRuneInString(n.Value)
	switch {
	case strings.ContainsRune("“”„‘’‚«»", first):
		return mistakeAt(n, `%.40q begins with a curly quote: use a straight one, "`, n.Value)
	case strings.TrimSpace(n.Value) != n.Value:
		return mistakeAt(n, "%+.40q begins or ends with an unusual space: use an ordinary one", n.Value)
	case utf8.Valid(data) && strings.ContainsAny(n.Value, " \n") && !bytes.Contains(data, []byte(n.Value)):
		return mistakeAt(n, "%.40q runs on into the next line: check that line's indentation, or put the text in quotes", n.Value)
	}
	return nil
}

func repeated(key, first *yaml.Node) *mistake {
	return mistakeAt(key, "%.40q is given twice, also on line %d", key.Value, first.Line)
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// resolve returns what an alias stands for, and any other node as it is.
func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// pairs yields a mapping's keys and values, and nothing for any other node.
func pairs(n *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		for i := 0; n.Kind == yaml.MappingNode && i < len(n.Content); i += 2 {
			if !yield(resolve(n.Content[i]), n.Content[i+1]) {
				return
			}
		}
	}
}

// field returns a mapping's key and value of that name, or nil. It does not look into merged mappings.
func field(n *yaml.Node, name string) (key, value *yaml.Node) {
	for key, value := range pairs(resolve(n)) {
		if sameName(key.Value, name) {
			return key, value
		}
	}
	return nil, nil
}
