// Package yamljson turns a YAML value into JSON, so that one strict decoder
// checks both forms.
//
// It imports no YAML library. It works through the function that a library
// passes to an UnmarshalYAML method.
//
// YAML guesses the type of unquoted text: 007 becomes 7, and 10.000 becomes 10.
// So this package goes by what was typed, and by what the field is meant to hold.
package yamljson

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Schema describes the fields of a form, by their names in lower case. A field
// that it does not list holds text, or lists or mappings of further fields.
type Schema struct {
	Numbers  []string
	Tables   []string // mappings from names of the user's own to numbers
	Booleans []string
	NotBlank []string          // fields for which no value is a mistake, and not the default
	Aliases  map[string]string // from another spelling to the name in JSON
}

// maxDepth is more than any form needs. It bounds the work, since every level
// decodes what is below it again.
const maxDepth = 6

// ToJSON returns the JSON for the value that unmarshal decodes.
func (s Schema) ToJSON(unmarshal func(any) error) ([]byte, error) {
	return s.convert(&node{unmarshal}, "", 0)
}

// node is a YAML value that is not decoded yet. A nil *node is null.
type node struct{ unmarshal func(any) error }

func (n *node) UnmarshalYAML(unmarshal func(any) error) error {
	n.unmarshal = unmarshal
	return nil
}

// source is a value as it was typed. go.yaml.in/yaml gives that to any string
// type, for a scalar. goccy/go-yaml gives it to this method, for any value.
type source string

func (s *source) UnmarshalYAML(text []byte) error {
	*s = source(text)
	return nil
}

func (s Schema) convert(n *node, field string, depth int) ([]byte, error) {
	if depth > maxDepth {
		return nil, errors.New("the value is nested too deeply")
	}
	var guess any
	if n != nil {
		if err := n.unmarshal(&guess); err != nil {
			return nil, err
		}
	}
	switch guess.(type) {
	case nil:
		if slices.Contains(s.NotBlank, field) {
			return nil, errors.New("it is blank: give it a value, or remove it")
		}
		return []byte("null"), nil
	case []any:
		return s.list(n, field, depth)
	case map[string]any, map[any]any:
		return s.mapping(n, field, depth)
	}
	return s.scalar(n, field, guess)
}

func (s Schema) list(n *node, field string, depth int) ([]byte, error) {
	var items []*node
	if err := n.unmarshal(&items); err != nil {
		return nil, err
	}
	parts := make([]string, len(items))
	for i, item := range items {
		part, err := s.convert(item, field, depth+1)
		if err != nil {
			return nil, err
		}
		parts[i] = string(part)
	}
	return []byte("[" + strings.Join(parts, ",") + "]"), nil
}

// mapping writes both spellings of a field if both are there, for the decoder to refuse.
func (s Schema) mapping(n *node, field string, depth int) ([]byte, error) {
	var fields map[string]*node
	if err := n.unmarshal(&fields); err != nil {
		return nil, err
	}
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		name := cmp.Or(s.Aliases[strings.ToLower(key)], key)
		schema := s
		if slices.Contains(s.Tables, field) { // Its keys are no fields, whatever they spell.
			name, schema = key, Schema{Numbers: []string{strings.ToLower(key)}}
		}
		value, err := schema.convert(fields[key], strings.ToLower(name), depth+1)
		if err != nil {
			return nil, fmt.Errorf("field %.40q: %w", key, err)
		}
		quoted, _ := json.Marshal(name) // A string always encodes.
		parts = append(parts, string(quoted)+":"+string(value))
	}
	// This comes last. An anchor that contains itself has failed on maxDepth by
	// now, and goccy would overflow the stack to print it.
	if err := checkSource(n, slices.Sorted(maps.Keys(fields))); err != nil {
		return nil, err
	}
	return []byte("{" + strings.Join(parts, ",") + "}"), nil
}

var (
	// lateMerge matches a merge key that comes after another field.
	lateMerge = regexp.MustCompile(`(?s):.*<<\s*:`)

	// taggedString matches !!str before unquoted text.
	taggedString = regexp.MustCompile(`(?:^|[\s\[,])(!!str +[^\s"'|>][^\s,\]}]{0,40})`)
)

// checkSource refuses three things in a mapping that goccy/go-yaml misreads. It
// reads !!str 007 as "7", and the key 007 too, and lets a merge key replace the
// fields written before it. Other libraries give no source for a mapping.
func checkSource(n *node, keys []string) error {
	var text source
	if n.unmarshal(&text) != nil {
		return nil //nolint:nilerr // This is another library.
	}
	if tagged := taggedString.FindStringSubmatch(string(text)); tagged != nil {
		return fmt.Errorf("%s: put the text in quotes instead", tagged[1])
	}
	for _, key := range keys {
		// A number or a boolean that the source lacks was typed in another way.
		if json.Valid([]byte(key)) && !regexp.MustCompile(`(^|[\s{,"'])`+regexp.QuoteMeta(key)+`["']?\s*:`).MatchString(string(text)) {
			return fmt.Errorf("a name was read as %.40s: put it in quotes", key)
		}
	}
	if lateMerge.MatchString(string(text)) {
		// goccy reports a field that is set twice only when it fills a struct.
		if err := n.unmarshal(new(struct{})); err != nil {
			return fmt.Errorf("write the merge key << before the other fields: %w", err)
		}
	}
	return nil
}

// booleans has the words of YAML 1.1 too, which most libraries still take.
var booleans = map[string]bool{
	"true": true, "yes": true, "y": true, "on": true,
	"false": false, "no": false, "n": false, "off": false,
}

// maybeOctal matches 010, which is 8 in YAML 1.1 and 10 in YAML 1.2.
var maybeOctal = regexp.MustCompile(`^[+-]?0[\d_]`)

// scalar returns a string unless the field wants another type and the text is
// clearly of that type. The decoder then says what is wrong with the string.
func (s Schema) scalar(n *node, field string, guess any) ([]byte, error) {
	text, isString := guess.(string)
	if !isString {
		var typed source
		if err := n.unmarshal(&typed); err != nil {
			return nil, err
		}
		text = bareText(typed)
	}
	if value, ok := booleans[strings.ToLower(text)]; ok && slices.Contains(s.Booleans, field) {
		return json.Marshal(value)
	}
	if slices.Contains(s.Numbers, field) && !maybeOctal.MatchString(text) {
		switch guess.(type) {
		case int, int64, uint64: // also 1_000 and 0x10
			return json.Marshal(guess)
		case float64:
			if json.Valid([]byte(text)) {
				return []byte(text), nil
			}
		}
	}
	return json.Marshal(text)
}

// decoration matches the comments, anchors and tags around an unquoted scalar.
var decoration = regexp.MustCompile(`(^|\s)(#.*|[&!]\S*)`)

func bareText(typed source) string {
	return strings.TrimSpace(decoration.ReplaceAllString(string(typed), ""))
}
