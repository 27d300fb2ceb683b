package rediscaps

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"
)

// maxLimitsFile is far more than MaxLimits limits need.
const maxLimitsFile = 4 << 20

// ParseLimits reads a file of limits, a JSON array in UTF-8 of at most 4 MiB, and
// checks it as a set:
//
//	[
//	  {"namespace": "shop", "name": "projects", "max": 100},
//	  {"namespace": "shop", "name": "seats", "max": "unlimited"},
//	  {
//	    "namespace": "shop", "name": "gpu-creates", "max": 60, "window": "1m",
//	    "variables": ["user"],
//	    "conditions": [
//	      {"attr": "user", "op": "has"},
//	      {"attr": "kind", "op": "equals", "value": "gpu"},
//	      {"attr": "role", "op": "not_equals", "value": "admin"},
//	      {"attr": "zone", "op": "one_of", "values": ["eu", "us"]}
//	    ],
//	    "global": false, "shadow": false, "fail_open": true
//	  }
//	]
//
// The fields namespace, name and max are required. A field that is missing,
// unknown or repeated, or an unknown operator, is an [ErrConfig] that names it.
// A [Limit] inside a config struct of your own has the same form and checks.
func ParseLimits(data []byte) ([]Limit, error) {
	if len(data) > maxLimitsFile {
		return nil, configErrorf("the limits are %d bytes long, and the most is %d", len(data), maxLimitsFile)
	}
	if !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return nil, configErrorf("the limits are not UTF-8 text: save the file with that encoding")
	}
	data = bytes.TrimPrefix(data, []byte("\uFEFF")) // Windows editors begin with one.

	var items []json.RawMessage
	if err := json.Unmarshal(data, &items); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			line := 1 + bytes.Count(data[:max(0, syntax.Offset-1)], []byte("\n"))
			return nil, configErrorf("the limits are not valid JSON: line %d: %w", line, err)
		}
		return nil, configErrorf("the limits must be a JSON array, as in [{...}, {...}]")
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

type limitJSON struct {
	Namespace  Namespace       `json:"namespace"`
	Name       string          `json:"name"`
	Max        jsonMax         `json:"max"`
	Window     jsonDuration    `json:"window,omitempty"`
	Variables  []string        `json:"variables,omitempty"`
	Conditions []conditionJSON `json:"conditions,omitempty"`
	Global     bool            `json:"global,omitempty"`
	Shadow     bool            `json:"shadow,omitempty"`
	FailOpen   bool            `json:"fail_open,omitempty"`
}

// MarshalJSON writes the form that [ParseLimits] describes.
func (l Limit) MarshalJSON() ([]byte, error) {
	form := limitJSON{
		Namespace: l.Namespace, Name: l.Name, Max: jsonMax(l.Max), Window: jsonDuration(l.Window),
		Variables: l.Variables, Global: l.Global, Shadow: l.Shadow, FailOpen: l.FailOpen,
	}
	for _, condition := range l.Conditions {
		form.Conditions = append(form.Conditions, conditionJSON(condition))
	}
	return json.Marshal(form)
}

// UnmarshalJSON reads and checks the form that [ParseLimits] describes. After
// an error the limit is unchanged.
func (l *Limit) UnmarshalJSON(data []byte) error {
	var limit Limit
	if err := limit.decode(data); err != nil {
		return asConfigError("limit", err)
	}
	if err := limit.validate(fmt.Sprintf("Limit(%q)", limit.Name)); err != nil {
		return err
	}
	*l = limit
	return nil
}

func (l *Limit) decode(data []byte) error {
	var conditions []conditionJSON
	err := decodeObject(data,
		member{"namespace", &l.Namespace, true},
		member{"name", &l.Name, true},
		member{"max", (*jsonMax)(&l.Max), true},
		member{"window", (*jsonDuration)(&l.Window), false},
		member{"variables", &l.Variables, false},
		member{"conditions", &conditions, false},
		member{"global", &l.Global, false},
		member{"shadow", &l.Shadow, false},
		member{"fail_open", &l.FailOpen, false},
	)
	if len(l.Variables) == 0 {
		l.Variables = nil
	}
	for _, condition := range conditions {
		l.Conditions = append(l.Conditions, Condition(condition))
	}
	if err != nil && l.Name != "" {
		return fmt.Errorf("%q: %w", l.Name, err)
	}
	return err
}

// MarshalJSON writes the form that [ParseLimits] describes.
func (c Condition) MarshalJSON() ([]byte, error) { return conditionJSON(c).MarshalJSON() }

// UnmarshalJSON reads the form that [ParseLimits] describes.
func (c *Condition) UnmarshalJSON(data []byte) error {
	return asConfigError("condition", (*conditionJSON)(c).UnmarshalJSON(data))
}

// conditionJSON returns bare errors, for a limit to put in its own.
type conditionJSON Condition

func (c conditionJSON) MarshalJSON() ([]byte, error) {
	form := struct {
		Attr   string   `json:"attr"`
		Op     operator `json:"op"`
		Value  *string  `json:"value,omitempty"`
		Values []string `json:"values,omitempty"`
	}{Attr: c.attr, Op: c.op}
	if c.op == opEquals || c.op == opNotEquals {
		form.Value = &c.values[0]
	} else {
		form.Values = c.values
	}
	return json.Marshal(form)
}

func (c *conditionJSON) UnmarshalJSON(data []byte) error {
	var (
		read   conditionJSON
		value  *string
		values []jsonString
	)
	err := decodeObject(data,
		member{"attr", &read.attr, true},
		member{"op", &read.op, true},
		member{"value", &value, false},
		member{"values", &values, false},
	)
	if err != nil {
		return err
	}
	for _, value := range values {
		read.values = append(read.values, string(value))
	}
	switch read.op {
	case opEquals, opNotEquals:
		if value == nil || values != nil {
			return fmt.Errorf(`operator %q takes a "value" and no "values"`, read.op)
		}
		read.values = []string{*value}
	case opOneOf:
		if value != nil || len(values) == 0 {
			return fmt.Errorf(`operator %q takes "values", at least one, and no "value"`, read.op)
		}
	case opHas:
		if value != nil || values != nil {
			return fmt.Errorf(`operator %q takes no "value" or "values"`, read.op)
		}
	default:
		return fmt.Errorf("unknown operator %q (the operators are %s, %s, %s, %s)", read.op, opEquals, opNotEquals, opOneOf, opHas)
	}
	*c = conditionJSON(newCondition(read.attr, read.op, read.values...))
	return nil
}
