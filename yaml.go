package rediscaps

import "github.com/rediscaps/rediscaps/internal/yamljson"

var yamlSchema = yamljson.Schema{
	Numbers:  []string{"max"},
	Tables:   []string{"plans"},
	Booleans: []string{"sliding", "refill", "concurrent", "global", "shadow", "fail_open"},
	NotBlank: []string{"window", "period", "unit", "sliding", "refill", "concurrent", "global", "shadow", "fail_open"},
	Aliases:  map[string]string{"failopen": "fail_open"}, // the name that YAML libraries derive from the Go field
}

// MarshalYAML writes the form that [ParseLimits] describes, for a YAML library.
func (l Limit) MarshalYAML() (any, error) { return l.form(), nil }

// UnmarshalYAML reads and checks the form that [ParseLimits] describes. The common
// YAML libraries call it, or else [Limit.UnmarshalJSON]. After an error the limit
// is unchanged.
//
// Unquoted text is read as it was typed: a name or a value of 007 or no is that
// text, and a max of 010 or 10.000 is an [ErrConfig]. The field fail_open may be
// spelled failopen. A window, a period, a unit or a flag with no value is an ErrConfig too,
// except through sigs.k8s.io/yaml, which makes JSON's null of it first.
func (l *Limit) UnmarshalYAML(unmarshal func(any) error) error {
	data, err := yamlSchema.ToJSON(unmarshal)
	if err != nil {
		return asConfigError("limit", err)
	}
	return l.UnmarshalJSON(data)
}

// MarshalYAML writes the form that [ParseLimits] describes, for a YAML library.
func (c Condition) MarshalYAML() (any, error) { return c.form(), nil }

// UnmarshalYAML reads the form that [ParseLimits] describes, as [Limit.UnmarshalYAML] does.
func (c *Condition) UnmarshalYAML(unmarshal func(any) error) error {
	data, err := yamlSchema.ToJSON(unmarshal)
	if err != nil {
		return asConfigError("condition", err)
	}
	return c.UnmarshalJSON(data)
}
