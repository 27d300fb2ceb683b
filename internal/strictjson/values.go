package strictjson

import (
	"cmp"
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
	return n.check()
}

func (n Name) check() error {
	if name := string(n); strings.TrimFunc(name, isSpace) != name {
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

// size matches a number of bytes, such as "10GB", "1.5 MiB" or "512Mi".
var size = regexp.MustCompile(`(?i)^([\d.]+)[\s\pZ]*(?:b|([kmgtp])(b|ib?))$`)

// splitSize returns the number in text, and the bytes in its unit, or else 1.
func splitSize(text string) (number string, unit int64) {
	parts := size.FindStringSubmatch(text)
	if parts == nil || parts[3] == "b" && parts[2] != strings.ToLower(parts[2]) { // 10Gb may be bits.
		return text, 1
	}
	base := int64(1000)
	if strings.ContainsAny(parts[3], "iI") {
		base = 1024
	}
	unit = 1
	for range strings.IndexAny("kmgtp", strings.ToLower(parts[2])) + 1 {
		unit *= base
	}
	return parts[1], unit
}

// UnmarshalJSON also takes a size, and a whole number in quotes or written as 1e6
// or 100.0, as templates and converters from YAML make them.
func (a *Amount) UnmarshalJSON(data []byte) error {
	text, quoted := unquote(data)
	if strings.EqualFold(text, unlimitedText) {
		*a = unlimited
		return nil
	}
	text, unit := splitSize(text)
	n, whole := wholeNumber(text, unit)
	if whole && (n >= 0 && n <= largestAmount || n == unlimited) && !thousands.MatchString(text) && (!quoted || unit > 1 || !strings.Contains(text, ".")) {
		*a = Amount(n)
		return nil
	}
	advice := `, nor a whole number of bytes such as "10GB" or "10GiB"`
	switch {
	case thousands.MatchString(text):
		advice = ": a point before three digits may separate thousands, so write the number without it"
	case leadingZero.MatchString(text):
		advice = ": a leading zero may mean octal, so write the number without it"
	}
	return fmt.Errorf("%s is neither a whole number from 0 to %d nor %q%s", excerpt(data), largestAmount, unlimitedText, advice)
}

var leadingZero = regexp.MustCompile(`^0[\d_]+$`)

// wholeNumber reads a JSON number exactly, and multiplies it by unit.
func wholeNumber(text string, unit int64) (int64, bool) {
	// ParseFloat goes first because it refuses a huge exponent quickly. A tiny
	// one gives a result below 1.
	rough, err := strconv.ParseFloat(text, 64)
	if err != nil || len(text) >= 32 || !json.Valid([]byte(text)) || rough < 1 && strings.ContainsAny(text, "eE") {
		return 0, false
	}
	exact, ok := new(big.Rat).SetString(text)
	if !ok || !exact.Mul(exact, big.NewRat(unit, 1)).IsInt() || !exact.Num().IsInt64() {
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
	// term matches a number and its unit. "1 h 30 m" is two terms, and "1 30m" is a mistake.
	term = regexp.MustCompile(`^ ?0*(\d[\d.]*) ?(\pL+)`)

	// calendar matches the units that have no fixed length. "1M" may be a month.
	calendar = regexp.MustCompile(`(^|[\d ])(M|(?i:mos?|mon|months?|monthly|y|yrs?|years?|yearly))($|[\d ])`)

	// thousandsOfUnits finds "3.600s", which may be an hour. It leaves "1.234s",
	// since String writes that, but String never ends a fraction with 0.
	thousandsOfUnits = regexp.MustCompile(`[1-9]\d*\.\d\d0\D`)
)

// units maps the names of each unit, in the singular, to its length.
var units = map[string]time.Duration{
	"ns": time.Nanosecond, "us": time.Microsecond, "µs": time.Microsecond, "μs": time.Microsecond,
	"ms": time.Millisecond, "millisecond": time.Millisecond,
	"s": time.Second, "sec": time.Second, "second": time.Second,
	"m": time.Minute, "min": time.Minute, "minute": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hour": time.Hour,
	"d": 24 * time.Hour, "day": 24 * time.Hour,
	"w": 7 * 24 * time.Hour, "wk": 7 * 24 * time.Hour, "week": 7 * 24 * time.Hour,
}

// UnmarshalJSON reads what [time.ParseDuration] does, and also days, weeks and units
// that are spelled out, with spaces allowed around them.
func (d *Duration) UnmarshalJSON(data []byte) error {
	text, _ := unquote(data)
	text = strings.Join(strings.FieldsFunc(text, isSpace), " ")
	parsed, ok := parseDuration(text)
	switch {
	case calendar.MatchString(text):
		return fmt.Errorf(`%s is no fixed length: for a month or a year set "period" instead, and for minutes write "m"`, excerpt(data))
	case !ok:
		return fmt.Errorf(`%s is not a duration such as "500ms", "30s", "1m", "24h" or "7d"`, excerpt(data))
	case thousandsOfUnits.MatchString(text):
		return fmt.Errorf(`%s is ambiguous: a point before three digits may separate thousands, so write it like "1500s" or "1.5s"`, excerpt(data))
	}
	*d = Duration(parsed)
	return nil
}

func parseDuration(text string) (sum time.Duration, ok bool) {
	if sum, err := time.ParseDuration(text); err == nil {
		return sum, true
	}
	for ok = text != ""; ok && text != ""; {
		parts := term.FindStringSubmatch(text)
		if parts == nil {
			return 0, false
		}
		name := strings.ToLower(parts[2])
		unit := cmp.Or(units[name], units[strings.TrimSuffix(name, "s")])
		n, whole := wholeNumber(parts[1], int64(unit))
		sum, text = sum+time.Duration(n), text[len(parts[0]):]
		ok = whole && unit != 0 && sum >= 0
	}
	return sum, ok
}
