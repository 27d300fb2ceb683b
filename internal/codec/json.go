package codec

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// JSON decodes a number in an interface as a float64, which is exact up to maxExact.
const (
	maxExact       = 1 << 53
	maxExactDigits = 16
)

var (
	errNotUTF8  = errors.New("it has text that is not UTF-8, which JSON would replace")
	replacement = []byte(string(utf8.RuneError))
)

func roundedError(integer string) error {
	return fmt.Errorf("it has the integer %.40s in an interface, where JSON rounds those past 2^53", integer)
}

// CheckJSON returns an error if decoding data, which is the JSON of what pointer
// points to, would change text or an integer.
func CheckJSON(pointer any, data []byte) error {
	if utf8.Valid(data) && !bytes.Contains(data, []byte(`\ufffd`)) && !bytes.Contains(data, replacement) && !hasLongNumber(data) {
		return nil
	}
	value := reflect.ValueOf(pointer).Elem()
	if err := checkValue(value, false); err != nil {
		return err
	}

	// What a marshaler holds can't be seen from outside, but its loss shows in the
	// JSON of a decoded copy.
	decoded := reflect.New(value.Type()).Interface()
	if json.Unmarshal(data, decoded) != nil {
		return nil //nolint:nilerr // whoever reads it gets that error
	}
	again, err := json.Marshal(decoded)
	if err != nil {
		return err
	}
	if bytes.Count(again, replacement) > bytes.Count(data, replacement) {
		return errNotUTF8
	}
	kept := inexactIntegers(again)
	for _, integer := range inexactIntegers(data) {
		if _, found := slices.BinarySearch(kept, integer); !found {
			return roundedError(integer)
		}
	}
	return nil
}

// hasLongNumber reports whether data may hold an integer past maxExact.
func hasLongNumber(data []byte) bool {
	digits := 0
	for i, c := range data {
		if c < '0' || c > '9' {
			digits = 0
		} else if digits++; digits == maxExactDigits && (i < digits || data[i-digits] != '.') {
			return true
		}
	}
	return false
}

// inexactIntegers returns the integers past maxExact in a JSON text, sorted as strings.
func inexactIntegers(data []byte) (integers []string) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	for token, err := decoder.Token(); err == nil; token, err = decoder.Token() {
		if number, ok := token.(json.Number); ok && !strings.ContainsAny(string(number), ".eE") {
			if n, _ := number.Int64(); n > maxExact || n < -maxExact { // Out of range, n is the nearest.
				integers = append(integers, string(number))
			}
		}
	}
	slices.Sort(integers)
	return integers
}

// checkValue goes where json.Marshal has gone, and so meets no cycle.
func checkValue(v reflect.Value, inInterface bool) error {
	kind := v.Kind()
	if kind == reflect.Pointer || kind == reflect.Interface {
		if v.IsNil() {
			return nil
		}
		return checkValue(v.Elem(), inInterface || kind == reflect.Interface)
	}
	if encoder, ok := ownEncoder(v); ok {
		return checkEncoder(encoder, inInterface)
	}
	switch {
	case kind == reflect.String && !utf8.ValidString(v.String()):
		return errNotUTF8
	case inInterface && v.CanInt() && (v.Int() > maxExact || v.Int() < -maxExact):
		return roundedError(strconv.FormatInt(v.Int(), 10))
	case inInterface && v.CanUint() && v.Uint() > maxExact:
		return roundedError(strconv.FormatUint(v.Uint(), 10))
	case kind == reflect.Struct:
		for _, f := range jsonFields(v.Type()) {
			inner, nilEmbedded := v.FieldByIndexErr(f.index)
			if nilEmbedded != nil {
				continue
			}
			if err := checkValue(inner, inInterface && !f.quoted); err != nil {
				return fmt.Errorf("field %s: %w", f.name, err)
			}
		}
	case kind == reflect.Map:
		for key, inner := range v.Seq2() {
			if err := checkValue(key, false); err != nil { // A key is always a string in JSON.
				return fmt.Errorf("a map's key: %w", err)
			}
			if err := checkValue(inner, inInterface); err != nil {
				return err
			}
		}
	case kind == reflect.Array, kind == reflect.Slice && v.Type() != reflect.TypeFor[[]byte]():
		for i := range v.Len() {
			if err := checkValue(v.Index(i), inInterface); err != nil {
				return err
			}
		}
	}
	return nil
}

// ownEncoder returns v, or its address, if JSON does not go by its kind.
func ownEncoder(v reflect.Value) (encoder any, ok bool) {
	if v.CanAddr() {
		v = v.Addr()
	}
	t := v.Type()
	isNumber := t == reflect.TypeFor[json.Number]() || t == reflect.TypeFor[*json.Number]()
	if v.CanInterface() && (isNumber || slices.ContainsFunc(jsonMarshalers, t.Implements)) {
		return v.Interface(), true
	}
	return nil, false
}

func checkEncoder(encoder any, inInterface bool) error {
	_, writesJSON := encoder.(json.Marshaler)
	if writer, ok := encoder.(encoding.TextMarshaler); ok && !writesJSON {
		text, err := writer.MarshalText()
		if err == nil && !utf8.Valid(text) {
			return errNotUTF8
		}
		return err
	}
	if !inInterface {
		return nil
	}
	data, err := json.Marshal(encoder)
	if integers := inexactIntegers(data); len(integers) > 0 {
		return roundedError(integers[0])
	}
	return err
}

// LacksJSONField reports whether the value at pointer, which was decoded from
// data, has a field that data lacks. It can't see one that JSON omits when empty.
func LacksJSONField(pointer any, data []byte) bool {
	again, err := json.Marshal(pointer)
	if err != nil || bytes.Equal(again, data) {
		return false
	}
	var stored, wanted any
	return json.Unmarshal(data, &stored) == nil && json.Unmarshal(again, &wanted) == nil && lacksKey(stored, wanted)
}

func lacksKey(stored, wanted any) bool {
	switch stored := stored.(type) {
	case map[string]any:
		object, _ := wanted.(map[string]any)
		for key, inner := range object {
			if storedInner, has := stored[key]; !has || lacksKey(storedInner, inner) {
				return true
			}
		}
	case []any:
		list, _ := wanted.([]any)
		for i := range min(len(stored), len(list)) {
			if lacksKey(stored[i], list[i]) {
				return true
			}
		}
	}
	return false
}
