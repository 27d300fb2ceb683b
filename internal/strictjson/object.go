// Package strictjson reads JSON that people write by hand.
//
// encoding/json ignores a field that is unknown, repeated or missing, and
// replaces text that is not UTF-8. In a file of limits, any of those could lift
// a limit without anyone noticing. Here each is an error that names the cause.
// The package knows nothing about limits: the root package lists the fields.
package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"
)

// Field is one field of a JSON object, and where its value goes.
type Field struct {
	name     string
	into     any
	required bool
}

// Required is a field that must be present. into is a pointer, as for [json.Unmarshal].
func Required(name string, into any) Field { return Field{name: name, into: into, required: true} }

// Optional is a field that may be left out.
func Optional(name string, into any) Field { return Field{name: name, into: into} }

// Object decodes an object that has the given fields and no others. Names match
// in any case, and a field that is null counts as left out.
//
// It returns the first error, but still decodes the other fields, so that the
// caller can say which object was wrong.
func Object(data []byte, fields ...Field) error {
	if err := checkSyntax(data); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') {
		return fmt.Errorf("%s is not an object", excerpt(data))
	}
	seen := make([]bool, len(fields))
	given := make([]bool, len(fields))
	var first error
	for decoder.More() {
		token, err := decoder.Token()
		var value json.RawMessage
		if err == nil {
			err = decoder.Decode(&value)
		}
		if err != nil {
			return err
		}
		name := fmt.Sprint(token)
		i := slices.IndexFunc(fields, func(f Field) bool { return strings.EqualFold(f.name, name) })
		switch {
		case i < 0:
			err = fmt.Errorf("unknown field %q (the fields are %s)", excerpt([]byte(name)), names(fields))
		case seen[i]:
			err = fmt.Errorf("field %q is given twice", name)
		case string(value) == "null":
			seen[i] = true
		default:
			seen[i], given[i] = true, true
			if err = decodeValue(value, fields[i].into); err != nil {
				err = fmt.Errorf("field %q: %w", name, err)
			}
		}
		if first == nil {
			first = err
		}
	}
	for i, field := range fields {
		if first == nil && field.required && !given[i] {
			return fmt.Errorf("field %q is missing", field.name)
		}
	}
	return first
}

// Array splits a file that holds one array into its elements.
func Array(file []byte) ([]json.RawMessage, error) {
	file = bytes.TrimPrefix(file, []byte("\uFEFF")) // Windows editors begin a file with one.
	if err := checkSyntax(file); err != nil {
		return nil, err
	}
	var elements []json.RawMessage
	if json.Unmarshal(file, &elements) != nil {
		return nil, errors.New("the file must be a JSON array, as in [{...}, {...}]")
	}
	return elements, nil
}

var kindNames = map[reflect.Kind]string{
	reflect.Bool:   "true or false",
	reflect.Int64:  "a whole number",
	reflect.String: "a string",
	reflect.Slice:  "a list",
	reflect.Map:    "an object",
}

// decodeValue describes a value of the wrong type without naming Go's types.
func decodeValue(value []byte, into any) error {
	err := json.Unmarshal(value, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if want, ok := kindNames[wrong.Type.Kind()]; ok {
			return fmt.Errorf("found %s, expected %s", excerpt(value), want)
		}
	}
	if _, ok := errors.AsType[*time.ParseError](err); ok { // It would quote the whole value.
		return fmt.Errorf("found %s, expected a time in RFC 3339", excerpt(value))
	}
	return err
}

func names(fields []Field) string {
	all := make([]string, len(fields))
	for i, field := range fields {
		all[i] = field.name
	}
	return strings.Join(all, ", ")
}

// excerpt returns the start of data, for an error to quote.
func excerpt(data []byte) string {
	const longest = 40
	if len(data) > longest {
		return strings.ToValidUTF8(string(data[:longest]), "") + "..."
	}
	return string(data)
}
