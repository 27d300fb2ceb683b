package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/rediscaps/rediscaps"
)

// fields has a pointer for each member that a JSON object may have.
type fields map[string]any

// escapes captures a surrogate that is not one of a pair.
var escapes = regexp.MustCompile(`\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)`)

// readBody reads a JSON object. It refuses what encoding/json would let pass with another meaning: a name in
// another case, a repeated name, and text that is not Unicode, which would make two tenants one.
func readBody(r *http.Request, into fields) error {
	data, err := io.ReadAll(r.Body)
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return problemf(http.StatusRequestEntityTooLarge, "The body is longer than %d bytes.", tooLarge.Limit)
	} else if err != nil {
		return invalidf("the body did not arrive whole")
	}
	if err := json.Unmarshal(data, new(json.RawMessage)); err != nil {
		return invalidf("the body is not JSON: %v", err)
	}
	if !utf8.Valid(data) || bytes.Contains(data, []byte(`\u`)) &&
		slices.ContainsFunc(escapes.FindAllSubmatchIndex(data, -1), func(match []int) bool { return match[2] >= 0 }) {
		return invalidf("the body has text that is not valid UTF-8")
	}
	err = eachMember(data, func(name string, value []byte) error {
		if into[name] == nil {
			return fmt.Errorf("is unknown: the fields are %q", slices.Sorted(maps.Keys(into)))
		}
		return decodeValue(value, into[name])
	})
	if errors.Is(err, errNotObject) {
		return invalidf("the body %v", err)
	} else if err != nil {
		return invalidf("the field %v", err)
	}
	return nil
}

var errNotObject = errors.New("must be a JSON object")

// eachMember takes valid JSON. It puts the member's name in front of f's error.
func eachMember(data []byte, f func(name string, value []byte) error) error {
	decoder, seen := json.NewDecoder(bytes.NewReader(data)), map[string]bool{}
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return errNotObject
	}
	for decoder.More() {
		token, _ := decoder.Token()
		name, _ := token.(string)
		if seen[name] {
			return fmt.Errorf("%s is there twice", quote(name))
		}
		seen[name] = true
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return err
		}
		if err := f(name, value); err != nil {
			return fmt.Errorf("%s %v", quote(name), err) //nolint:errorlint // An inner errNotObject is not the body's.
		}
	}
	return nil
}

func decodeValue(data []byte, into any) error {
	err := json.Unmarshal(data, into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("must be a %v", mismatch.Type)
	}
	return err
}

func isNull(data []byte) bool { return string(data) == "null" }

// object is a map in which no name is repeated. Only a pointer may be null.
type object[V any] map[string]V

func (o *object[V]) UnmarshalJSON(data []byte) error {
	if isNull(data) {
		return nil
	}
	*o = object[V]{}
	return eachMember(data, func(name string, data []byte) error {
		var value V
		err := decodeValue(data, &value)
		(*o)[name] = value
		return err
	})
}

// text is a string that is not null.
type text string

func (t *text) UnmarshalJSON(data []byte) error {
	if isNull(data) || json.Unmarshal(data, (*string)(t)) != nil {
		return errors.New("must be a string")
	}
	return nil
}

type amount int64

func (a *amount) UnmarshalJSON(data []byte) error {
	if isNull(data) || json.Unmarshal(data, (*int64)(a)) != nil || *a < 0 || int64(*a) > rediscaps.MaxAmount {
		return fmt.Errorf("must be a whole number from 0 to %d", rediscaps.MaxAmount)
	}
	return nil
}

type duration time.Duration

func (d *duration) UnmarshalJSON(data []byte) error {
	var written string
	if json.Unmarshal(data, &written) == nil {
		if parsed, err := time.ParseDuration(written); err == nil && parsed >= 0 {
			*d = duration(parsed)
			return nil
		}
	}
	return errors.New(`must be a duration such as "500ms", "30s" or "6h"`)
}

// instant is zero if it was null or left out.
type instant struct{ time.Time }

func (t *instant) UnmarshalJSON(data []byte) error {
	if t.Time.UnmarshalJSON(data) != nil || !isNull(data) && t.Year() <= 1970 {
		return errors.New(`must be a time after 1970, such as "2027-01-31T00:00:00Z"`)
	}
	return nil
}

// given tells a member that is null from one that was left out.
type given[V any] struct {
	value V
	ok    bool
}

func (g *given[V]) UnmarshalJSON(data []byte) error {
	g.ok = true
	return decodeValue(data, &g.value)
}

// notNull is for a member that may be left out. A client that sends null has lost the value that it meant to send.
type notNull struct{ into any }

func (n *notNull) UnmarshalJSON(data []byte) error {
	if isNull(data) {
		return errors.New("is null: give its value, or leave it out")
	}
	return decodeValue(data, n.into)
}

// checkID checks a tenant or an ID. JSON could not name one that is not UTF-8.
func checkID(what, id string) error {
	switch {
	case id == "":
		return invalidf("the %s is missing", what)
	case len(id) > rediscaps.MaxIDLength:
		return invalidf("the %s is %d bytes long, and the most is %d", what, len(id), rediscaps.MaxIDLength)
	case !utf8.ValidString(id):
		return invalidf("the %s is not valid UTF-8", what)
	}
	return nil
}
