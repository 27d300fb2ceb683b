package strictjson

import (
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// String is for the elements of lists and maps, where encoding/json would take
// null for "".
type String string

// UnmarshalJSON takes only a string.
func (s *String) UnmarshalJSON(data []byte) error {
	if data[0] != '"' {
		return fmt.Errorf("%s is not a string", excerpt(data))
	}
	return json.Unmarshal(data, (*string)(s))
}

// Name is a string that the program must match exactly, so that a stray space
// would make it match nothing.
type Name string

// UnmarshalJSON refuses any kind of space at either end.
func (n *Name) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, (*string)(n)); err != nil {
		return err
	}
	if name := string(*n); strings.TrimFunc(name, isSpace) != name {
		return fmt.Errorf("the name %q begins or ends with a space: remove it", excerpt([]byte(name)))
	}
	return nil
}

// Keyword is one of a few fixed words, all in lower case.
type Keyword string

// UnmarshalJSON takes the word in any case, and with spaces around it.
func (k *Keyword) UnmarshalJSON(data []byte) error {
	var word string
	err := json.Unmarshal(data, &word)
	*k = Keyword(excerpt([]byte(strings.ToLower(strings.TrimFunc(word, isSpace)))))
	return err
}

// unquote returns the text of a string, and any other value as it is written.
func unquote(data []byte) (text string, quoted bool) {
	if data[0] == '"' && json.Unmarshal(data, &text) == nil {
		return strings.TrimFunc(text, isSpace), true
	}
	return string(data), false
}

// Amount is a whole number that JavaScript can hold, or the largest int64, which
// is written "unlimited".
type Amount int64

const (
	largestAmount = 1<<53 - 1
	unlimited     = math.MaxInt64
	unlimitedText = "unlimited"
)

// MarshalJSON writes a number or "unlimited".
func (a Amount) MarshalJSON() ([]byte, error) { return json.Marshal(a.written()) }

// MarshalYAML writes the same as MarshalJSON.
func (a Amount) MarshalYAML() (any, error) { return a.written(), nil }

func (a Amount) written() any {
	if a == unlimited {
		return unlimitedText
	}
	return int64(a)
}

// thousands matches 10.000, which in much of the world is ten thousand.
var thousands = regexp.MustCompile(`^\d+(\.\d{3})+$`)

// UnmarshalJSON also takes a whole number in quotes, or written as 1e6 or 100.0,
// as templates and converters from YAML make them.
func (a *Amount) UnmarshalJSON(data []byte) error {
	text, quoted := unquote(data)
	if strings.EqualFold(text, unlimitedText) {
		*a = unlimited
		return nil
	}
	n, whole := wholeNumber(text)
	if whole && (n >= 0 && n <= largestAmount || n == unlimited) && !thousands.MatchString(text) && (!quoted || !strings.Contains(text, ".")) {
		*a = Amount(n)
		return nil
	}
	var advice string
	switch {
	case thousands.MatchString(text):
		advice = ": a point before three digits may separate thousands, so write the number without it"
	case leadingZero.MatchString(text):
		advice = ": a leading zero may mean octal, so write the number without it"
	}
	return fmt.Errorf("%s is neither a whole number from 0 to %d nor %q%s", excerpt(data), largestAmount, unlimitedText, advice)
}

var leadingZero = regexp.MustCompile(`^0[\d_]+$`)

// wholeNumber reads a JSON number exactly.
func wholeNumber(text string) (int64, bool) {
	// ParseFloat goes first because it refuses a huge exponent quickly. A tiny
	// one gives a result below 1.
	rough, err := strconv.ParseFloat(text, 64)
	if err != nil || len(text) >= 32 || !json.Valid([]byte(text)) || rough < 1 && strings.ContainsAny(text, "eE") {
		return 0, false
	}
	exact, ok := new(big.Rat).SetString(text)
	if !ok || !exact.IsInt() || !exact.Num().IsInt64() {
		return 0, false
	}
	return exact.Num().Int64(), true
}

// Duration is written as text, such as "1m" or "1h30m".
type Duration time.Duration

// String leaves out the zeros that [time.Duration.String] ends with.
func (d Duration) String() string {
	text := time.Duration(d).String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}

// MarshalJSON writes what String returns.
func (d Duration) MarshalJSON() ([]byte, error) { return json.Marshal(d.String()) }

// MarshalYAML writes what String returns.
func (d Duration) MarshalYAML() (any, error) { return d.String(), nil }

var (
	// splitNumber finds a space within a number: "1 h 30 m" is clear, "1 30m" is not.
	splitNumber = regexp.MustCompile(`[\d.] +[\d.]`)

	// thousandsOfUnits finds "3.600s", which may be an hour. It leaves "1.234s",
	// since String writes that, but String never ends a fraction with 0.
	thousandsOfUnits = regexp.MustCompile(`[1-9]\d*\.\d\d0\D`)
)

// UnmarshalJSON reads what [time.ParseDuration] does, with spaces allowed around the units.
func (d *Duration) UnmarshalJSON(data []byte) error {
	text, _ := unquote(data)
	text = strings.Join(strings.FieldsFunc(text, isSpace), " ")
	parsed, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	switch {
	case err != nil || splitNumber.MatchString(text):
		return fmt.Errorf(`%s is not a duration such as "500ms", "30s", "1m" or "24h"`, excerpt(data))
	case thousandsOfUnits.MatchString(text):
		return fmt.Errorf(`%s is ambiguous: a point before three digits may separate thousands, so write it like "1500s" or "1.5s"`, excerpt(data))
	}
	*d = Duration(parsed)
	return nil
}
