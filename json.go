package rediscaps

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// This file has what the JSON forms share: strict objects, limits and durations.

const unlimitedText = "unlimited"

// member is one field of a JSON object, and where its value goes.
type member struct {
	name     string
	into     any
	required bool
}

// decodeObject is stricter than encoding/json, which passes over a field that is
// unknown, repeated or missing, and replaces text that is not UTF-8. Any of those
// could silently lift a limit. A field that is null counts as missing.
func decodeObject(data []byte, members ...member) error {
	if !utf8.Valid(data) {
		return errors.New("the text is not UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	if open, err := decoder.Token(); err != nil || open != json.Delim('{') || !json.Valid(data) {
		return fmt.Errorf("%s is not an object", excerpt(data))
	}
	seen := make([]bool, len(members))
	given := make([]bool, len(members))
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
		i := slices.IndexFunc(members, func(m member) bool { return strings.EqualFold(m.name, name) })
		switch {
		case i < 0:
			return fmt.Errorf("unknown field %q (the fields are %s)", name, memberNames(members))
		case seen[i]:
			return fmt.Errorf("field %q is given twice", name)
		}
		seen[i], given[i] = true, string(value) != "null"
		if given[i] {
			if err := json.Unmarshal(value, members[i].into); err != nil {
				return fmt.Errorf("field %q: %w", name, err)
			}
		}
	}
	for i, m := range members {
		if m.required && !given[i] {
			return fmt.Errorf("field %q is missing", m.name)
		}
	}
	return nil
}

func memberNames(members []member) string {
	names := make([]string, len(members))
	for i, m := range members {
		names[i] = m.name
	}
	return strings.Join(names, ", ")
}

func excerpt(data []byte) string {
	const longest = 40
	if len(data) > longest {
		return strings.ToValidUTF8(string(data[:longest]), "") + "..."
	}
	return string(data)
}

// asConfigError makes err an ErrConfig, once.
func asConfigError(what string, err error) error {
	if err == nil || errors.Is(err, ErrConfig) {
		return err
	}
	return configErrorf("%s: %w", what, err)
}

// jsonString is for the elements of lists and maps, where encoding/json would
// take null for "".
type jsonString string

func (s *jsonString) UnmarshalJSON(data []byte) error {
	if data[0] != '"' {
		return fmt.Errorf("%s is not a string", excerpt(data))
	}
	return json.Unmarshal(data, (*string)(s))
}

// jsonMax spells Unlimited out, since JavaScript cannot hold it.
type jsonMax int64

func (m jsonMax) MarshalJSON() ([]byte, error) {
	if int64(m) == Unlimited {
		return json.Marshal(unlimitedText)
	}
	return json.Marshal(int64(m))
}

// UnmarshalJSON also takes a whole number in quotes, or written as 1e6 or 100.0,
// as templates and converters from YAML make them.
func (m *jsonMax) UnmarshalJSON(data []byte) error {
	text := strings.TrimSpace(strings.Trim(string(data), `"`))
	if strings.EqualFold(text, unlimitedText) {
		*m = jsonMax(Unlimited)
		return nil
	}
	// ParseFloat goes first because it refuses a huge exponent quickly.
	rough, err := strconv.ParseFloat(text, 64)
	if err == nil && len(text) < 32 && json.Valid([]byte(text)) && (rough >= 1 || !strings.ContainsAny(text, "eE")) {
		// In quotes "1.000" may be a thousand.
		grouped := data[0] == '"' && strings.Contains(text, ".")
		if exact, ok := new(big.Rat).SetString(text); ok && !grouped && exact.IsInt() && exact.Num().IsInt64() {
			if n := exact.Num().Int64(); checkMax("", n) == nil {
				*m = jsonMax(n)
				return nil
			}
		}
	}
	return fmt.Errorf("%s is neither a whole number from 0 to %d nor %q", excerpt(data), MaxAmount, unlimitedText)
}

// jsonDuration is text such as "1m" or "1h30m".
type jsonDuration time.Duration

func (d jsonDuration) MarshalJSON() ([]byte, error) {
	return json.Marshal(formatDuration(time.Duration(d)))
}

// splitNumber finds a space within a number: "1 h 30 m" is clear, "1 30m" is not.
var splitNumber = regexp.MustCompile(`[\d.] +[\d.]`)

func (d *jsonDuration) UnmarshalJSON(data []byte) error {
	text := strings.ReplaceAll(strings.Trim(string(data), `"`), " ", "")
	parsed, err := time.ParseDuration(text)
	if err != nil || splitNumber.Match(data) {
		return fmt.Errorf(`%s is not a duration such as "500ms", "30s", "1m" or "24h"`, excerpt(data))
	}
	*d = jsonDuration(parsed)
	return nil
}

// formatDuration leaves out the zeros that Duration.String ends with.
func formatDuration(d time.Duration) string {
	text := d.String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}
