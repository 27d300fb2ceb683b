package rediscaps

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/strictjson"
)

// maxLimitsFile is far more than MaxLimits limits need.
const maxLimitsFile = 4 << 20

// ParseLimits reads a file of limits, a JSON array in UTF-8 of at most 4 MiB, and
// checks it as a set:
//
//	[
//	  {"namespace": "shop", "name": "projects", "max": 100},
//	  {"namespace": "shop", "name": "seats", "max": "unlimited"},
//	  {"namespace": "shop", "name": "hooks", "max": 1, "plans": {"pro": 20, "business": "unlimited"}},
//	  {"namespace": "shop", "name": "calls", "max": 600, "window": "1m", "sliding": true},
//	  {"namespace": "shop", "name": "searches", "max": 20, "window": "10s", "refill": true},
//	  {"namespace": "shop", "name": "exports", "max": 2, "concurrent": true},
//	  {"namespace": "shop", "name": "monthly", "max": 1000000, "period": "month", "unit": "tokens"},
//	  {
//	    "namespace": "shop", "name": "gpu-creates", "max": 60, "window": "1m",
//	    "variables": ["user"],
//	    "conditions": [
//	      {"attr": "user", "op": "has"},
//	      {"attr": "kind", "op": "equals", "value": "gpu"},
//	      {"attr": "role", "op": "not_equals", "value": "admin"},
//	      {"attr": "zone", "op": "one_of", "values": ["eu", "us"]},
//	      {"attr": "team", "op": "none_of", "values": ["qa", "ops"]},
//	      {"attr": "path", "op": "prefix", "value": "/v2/"}
//	    ],
//	    "global": false, "shadow": false, "fail_open": true
//	  }
//	]
//
// A window can also be "30d", "1w" or "1 hour", and a period "monthly" and the like.
// A max, also a plan's, can be a size: "10GB" is 10^10, and "10GiB" is 10 × 2^30.
//
// The fields namespace, name and max are required. A field that is missing,
// unknown or repeated, or an unknown operator, is an [ErrConfig] that names it.
// So is text that may not mean what it seems to: the number 10.000, a window of
// "1M", a unit of "minute" with no window or period, an attribute's name with a space
// at one end, or an "equals" or "not_equals" whose value ends in "/*", which is no wildcard.
// A field that is null is left out. A syntax error gives its line and column.
//
// A [Limit] inside a config struct of your own has the same form and checks, in
// JSON and in YAML. Viper goes around them: it cannot read conditions, and it ignores
// a misspelt field. So decode the file that has the limits with a YAML library.
func ParseLimits(data []byte) ([]Limit, error) {
	if len(data) > maxLimitsFile {
		return nil, configErrorf("the limits are %d bytes long, and the most is %d", len(data), maxLimitsFile)
	}
	items, err := strictjson.Array(data)
	if err != nil {
		return nil, configErrorf("the limits are not valid JSON: %w", err)
	}
	if len(items) > MaxLimits {
		return nil, configErrorf("Limits has %d limits, and the most is %d", len(items), MaxLimits)
	}
	limits := make([]Limit, len(items))
	for i, item := range items {
		if err := limits[i].decode(item); err != nil {
			return nil, configErrorf("Limits[%d]: %w", i, err)
		}
	}
	if err := validateLimits(limits); err != nil {
		return nil, err
	}
	return limits, nil
}

// limitForm is how a Limit is written, in JSON and in YAML.
type limitForm struct {
	Namespace  Namespace           `json:"namespace" yaml:"namespace"`
	Name       string              `json:"name" yaml:"name"`
	Max        strictjson.Amount   `json:"max" yaml:"max"`
	Plans      strictjson.Amounts  `json:"plans,omitempty" yaml:"plans,omitempty"`
	Unit       string              `json:"unit,omitempty" yaml:"unit,omitempty"`
	Window     strictjson.Duration `json:"window,omitempty" yaml:"window,omitempty"`
	Sliding    bool                `json:"sliding,omitempty" yaml:"sliding,omitempty"`
	Refill     bool                `json:"refill,omitempty" yaml:"refill,omitempty"`
	Concurrent bool                `json:"concurrent,omitempty" yaml:"concurrent,omitempty"`
	Period     Period              `json:"period,omitempty" yaml:"period,omitempty"`
	Variables  []string            `json:"variables,omitempty" yaml:"variables,omitempty"`
	Conditions []Condition         `json:"conditions,omitempty" yaml:"conditions,omitempty"`
	Global     bool                `json:"global,omitempty" yaml:"global,omitempty"`
	Shadow     bool                `json:"shadow,omitempty" yaml:"shadow,omitempty"`
	FailOpen   bool                `json:"fail_open,omitempty" yaml:"fail_open,omitempty"`
}

func (l Limit) form() limitForm {
	return limitForm{
		Namespace: l.Namespace, Name: l.Name, Max: strictjson.Amount(l.Max), Plans: strictjson.AmountsOf(l.Plans), Unit: l.Unit,
		Window: strictjson.Duration(l.Window), Sliding: l.Sliding, Refill: l.Refill, Concurrent: l.Concurrent, Period: l.Period,
		Variables: l.Variables, Conditions: l.Conditions, Global: l.Global, Shadow: l.Shadow, FailOpen: l.FailOpen,
	}
}

// MarshalJSON writes the form that [ParseLimits] describes.
func (l Limit) MarshalJSON() ([]byte, error) { return json.Marshal(l.form()) }

// UnmarshalJSON reads and checks the form that [ParseLimits] describes. After
// an error the limit is unchanged.
func (l *Limit) UnmarshalJSON(data []byte) error {
	var limit Limit
	if err := limit.decode(data); err != nil {
		return asConfigError("limit", err)
	}
	if err := limit.validate(fmt.Sprintf("Limit(%q)", clip(limit.Name))); err != nil {
		return err
	}
	*l = limit
	return nil
}

var periodWords = map[strictjson.Keyword]Period{
	"daily": Day, "weekly": Week, "monthly": Month, "yearly": Year, "annual": Year, "annually": Year,
}

// unitOfTime matches the values of "unit" in Envoy's rate limits, where it is the window.
var unitOfTime = regexp.MustCompile(`(?i)^(second|minute|hour|day|week|month|year)$`)

func (l *Limit) decode(data []byte) error {
	var (
		variables  []strictjson.Name
		conditions []conditionJSON
		plans      strictjson.Amounts
		window     *strictjson.Duration
		period     *strictjson.Keyword
	)
	err := strictjson.Object(data,
		strictjson.Required("namespace", &l.Namespace),
		strictjson.Required("name", &l.Name),
		strictjson.Required("max", (*strictjson.Amount)(&l.Max)),
		strictjson.Optional("plans", &plans),
		strictjson.Optional("unit", (*strictjson.Name)(&l.Unit)),
		strictjson.Optional("window", &window),
		strictjson.Optional("sliding", &l.Sliding),
		strictjson.Optional("refill", &l.Refill),
		strictjson.Optional("concurrent", &l.Concurrent),
		strictjson.Optional("period", &period),
		strictjson.Optional("variables", &variables),
		strictjson.Optional("conditions", &conditions),
		strictjson.Optional("global", &l.Global),
		strictjson.Optional("shadow", &l.Shadow),
		strictjson.Optional("fail_open", &l.FailOpen),
	)
	l.Plans = plans.Numbers()
	if window != nil {
		l.Window = time.Duration(*window)
	}
	if period != nil {
		l.Period = cmp.Or(periodWords[*period], Period(*period))
	}
	// Either of these would make a cap, which never resets, of what was meant as a rate.
	if period != nil && *period == "" && window == nil {
		err = cmp.Or(err, errors.New(`field "period" is blank: give it a value, or remove it`))
	}
	if l.Window == 0 && l.Period == "" && unitOfTime.MatchString(l.Unit) {
		err = cmp.Or(err, fmt.Errorf(`field "unit" names what is counted, such as "tokens": for a limit per %s, set "window" or "period"`, l.Unit))
	}
	for _, variable := range variables {
		l.Variables = append(l.Variables, string(variable))
	}
	for _, condition := range conditions {
		l.Conditions = append(l.Conditions, Condition(condition))
	}
	if err != nil && l.Name != "" {
		return fmt.Errorf("%q: %w", clip(l.Name), err)
	}
	return err
}

// conditionForm is how a Condition is written, in JSON and in YAML.
type conditionForm struct {
	Attr   string   `json:"attr" yaml:"attr"`
	Op     operator `json:"op" yaml:"op"`
	Value  *string  `json:"value,omitempty" yaml:"value,omitempty"`
	Values []string `json:"values,omitempty" yaml:"values,omitempty"`
}

func (c Condition) form() conditionForm {
	switch {
	// A file can have such a value only in a list, where it is plainly literal.
	case c.op == opEquals && c.looksLikeWildcard():
		c.op = opOneOf
	case c.op == opNotEquals && c.looksLikeWildcard():
		c.op = opNoneOf
	case c.op == opEquals, c.op == opNotEquals, c.op == opPrefix:
		return conditionForm{Attr: c.attr, Op: c.op, Value: &c.values[0]}
	}
	return conditionForm{Attr: c.attr, Op: c.op, Values: c.values}
}

// MarshalJSON writes the form that [ParseLimits] describes.
func (c Condition) MarshalJSON() ([]byte, error) { return json.Marshal(c.form()) }

// UnmarshalJSON reads the form that [ParseLimits] describes.
func (c *Condition) UnmarshalJSON(data []byte) error {
	return asConfigError("condition", (*conditionJSON)(c).UnmarshalJSON(data))
}

// conditionJSON decodes a Condition with errors that are not yet an ErrConfig,
// so that a limit can put its own name before them.
type conditionJSON Condition

func (c *conditionJSON) UnmarshalJSON(data []byte) error {
	var (
		read   conditionJSON
		value  *string
		values []strictjson.String
	)
	err := strictjson.Object(data,
		strictjson.Required("attr", (*strictjson.Name)(&read.attr)),
		strictjson.Required("op", (*strictjson.Keyword)(&read.op)),
		strictjson.Optional("value", &value),
		strictjson.Optional("values", &values),
	)
	if err != nil {
		return err
	}
	for _, value := range values {
		read.values = append(read.values, string(value))
	}
	switch read.op {
	case opEquals, opNotEquals, opPrefix:
		if value == nil || values != nil {
			return fmt.Errorf(`operator %q takes a "value" and no "values"`, read.op)
		}
		read.values = []string{*value}
		if read.op != opPrefix && (*Condition)(&read).looksLikeWildcard() {
			return fmt.Errorf("the * in %q is no wildcard: to match all that begins with %q use the operator %q, and for the literal text %q or %q",
				clip(*value), clip(strings.TrimSuffix(*value, "*")), opPrefix, opOneOf, opNoneOf)
		}
	case opOneOf, opNoneOf:
		if value != nil || len(values) == 0 {
			return fmt.Errorf(`operator %q takes "values", at least one, and no "value"`, read.op)
		}
	case opHas:
		if value != nil || values != nil {
			return fmt.Errorf(`operator %q takes no "value" or "values"`, read.op)
		}
	default:
		return fmt.Errorf("unknown operator %q (the operators are %s, %s, %s, %s, %s, %s)",
			read.op, opEquals, opNotEquals, opOneOf, opNoneOf, opPrefix, opHas)
	}
	*c = conditionJSON(newCondition(read.attr, read.op, read.values...))
	return nil
}

type keyJSON struct {
	Namespace Namespace         `json:"namespace"`
	Limit     string            `json:"limit"`
	Tenant    string            `json:"tenant,omitempty"`
	Variables map[string]string `json:"variables,omitempty"`
	Escaped   bool              `json:"escaped,omitempty"`
}

// MarshalJSON writes the key as
//
//	{"namespace": "shop", "limit": "keys", "tenant": "acme", "variables": {"user": "ann"}}
//
// JSON cannot hold text that is not UTF-8. If the key has any, its tenant and
// values are escaped as in a URL's query, and "escaped" is true.
func (k Key) MarshalJSON() ([]byte, error) {
	form := keyJSON{Namespace: k.Namespace, Limit: k.Limit, Tenant: k.Tenant, Variables: k.Values()}
	form.Escaped = !utf8.ValidString(k.Tenant)
	for _, value := range form.Variables {
		form.Escaped = form.Escaped || !utf8.ValidString(value)
	}
	if form.Escaped {
		form.Tenant = keys.Escape(form.Tenant)
		for variable, value := range form.Variables {
			form.Variables[variable] = keys.Escape(value)
		}
	}
	return json.Marshal(form)
}

// UnmarshalJSON reads what [Key.MarshalJSON] writes.
func (k *Key) UnmarshalJSON(data []byte) error {
	var (
		form      keyJSON
		variables map[string]strictjson.String
	)
	err := strictjson.Object(data,
		strictjson.Required("namespace", &form.Namespace),
		strictjson.Required("limit", &form.Limit),
		strictjson.Optional("tenant", &form.Tenant),
		strictjson.Optional("variables", &variables),
		strictjson.Optional("escaped", &form.Escaped),
	)
	plain := func(text string) string {
		if form.Escaped && err == nil {
			text, err = url.QueryUnescape(text)
		}
		return text
	}
	values := make(map[string]string, len(variables))
	for variable, value := range variables {
		values[variable] = plain(string(value))
	}
	key := Key{Namespace: form.Namespace, Limit: form.Limit, Tenant: plain(form.Tenant), values: keys.EncodeValues(values)}
	if err == nil {
		*k = key
	}
	return asConfigError("key", err)
}

type counterJSON struct {
	Key         Key                 `json:"key"`
	Max         strictjson.Amount   `json:"max"`
	Used        int64               `json:"used"`
	Reserved    int64               `json:"reserved"`
	Available   strictjson.Amount   `json:"available"`
	Window      strictjson.Duration `json:"window,omitempty"`
	ResetsIn    strictjson.Duration `json:"resets_in,omitempty"`
	Concurrent  bool                `json:"concurrent,omitempty"`
	PeriodStart time.Time           `json:"period_start,omitzero"`
	PeriodEnd   time.Time           `json:"period_end,omitzero"`
	Credit      int64               `json:"credit,omitempty"`
}

// MarshalJSON writes the counter as
//
//	{"key": {...}, "max": 60, "used": 12, "reserved": 0, "available": 48, "window": "1m", "resets_in": "41.5s"}
//
// "max" and "available" may be "unlimited". The fields "window", "resets_in",
// "concurrent", "period_start" and "period_end" are left out when they are unset.
// Times are in RFC 3339.
func (c Counter) MarshalJSON() ([]byte, error) {
	return json.Marshal(counterJSON{
		Key: c.Key, Max: strictjson.Amount(c.Max), Used: c.Used, Reserved: c.Reserved, Available: strictjson.Amount(c.Available()),
		Window: strictjson.Duration(c.Window), ResetsIn: strictjson.Duration(c.ResetsIn),
		Concurrent: c.Concurrent, PeriodStart: c.PeriodStart, PeriodEnd: c.PeriodEnd, Credit: c.Credit,
	})
}

// UnmarshalJSON reads what [Counter.MarshalJSON] writes.
func (c *Counter) UnmarshalJSON(data []byte) error {
	var counter Counter
	err := strictjson.Object(data,
		strictjson.Required("key", &counter.Key),
		strictjson.Required("max", (*strictjson.Amount)(&counter.Max)),
		strictjson.Required("used", &counter.Used),
		strictjson.Optional("reserved", &counter.Reserved),
		strictjson.Optional("available", new(strictjson.Amount)), // It follows from the others.
		strictjson.Optional("window", (*strictjson.Duration)(&counter.Window)),
		strictjson.Optional("resets_in", (*strictjson.Duration)(&counter.ResetsIn)),
		strictjson.Optional("concurrent", &counter.Concurrent),
		strictjson.Optional("period_start", &counter.PeriodStart),
		strictjson.Optional("period_end", &counter.PeriodEnd),
		strictjson.Optional("credit", &counter.Credit),
	)
	if err == nil {
		*c = counter
	}
	return asConfigError("counter", err)
}

// asConfigError wraps err in ErrConfig, unless it is nil or already is one.
func asConfigError(what string, err error) error {
	if err == nil || errors.Is(err, ErrConfig) {
		return err
	}
	return configErrorf("%s: %w", what, err)
}
