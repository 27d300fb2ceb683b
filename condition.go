package rediscaps

import (
	"slices"
	"unicode/utf8"
)

// Condition is a test on one attribute of a [Request]. Make one with [Equals],
// [NotEquals], [OneOf] or [Has].
//
// Only Has accepts a request that lacks its attribute. For the others that is
// an [ErrConfig], so that a forgotten attribute never lifts a limit.
type Condition struct {
	attr   string
	op     operator
	values []string // as given, for the JSON form
	sorted []string // the same without repeats, for lookups and the key's digest
}

// newCondition takes ownership of values.
func newCondition(attr string, op operator, values ...string) Condition {
	return Condition{attr: attr, op: op, values: values, sorted: slices.Compact(slices.Sorted(slices.Values(values)))}
}

// lists reports whether value is one of the condition's values.
func (c *Condition) lists(value string) bool {
	_, found := slices.BinarySearch(c.sorted, value)
	return found
}

type operator string

const (
	opEquals    operator = "equals"
	opNotEquals operator = "not_equals"
	opOneOf     operator = "one_of"
	opHas       operator = "has"
)

// Equals holds if the attribute has the given value.
func Equals(attr, value string) Condition {
	return newCondition(attr, opEquals, value)
}

// NotEquals holds if the attribute has any other value.
func NotEquals(attr, value string) Condition {
	return newCondition(attr, opNotEquals, value)
}

// OneOf holds if the attribute has one of the given values.
func OneOf(attr string, values ...string) Condition {
	return newCondition(attr, opOneOf, slices.Clone(values)...)
}

// Has holds if the request has the attribute. Put before the conditions that
// need the attribute, it makes the attribute optional.
func Has(attr string) Condition { return Condition{attr: attr, op: opHas} }

// allHold checks conditions in order. If it reaches one whose attribute req
// lacks, it stops and returns that one as undecided.
func allHold(conditions []Condition, req Request) (hold bool, undecided *Condition) {
	for i := range conditions {
		c := &conditions[i]
		value, present := req.Attr(c.attr)
		switch {
		case c.op == opHas:
			if !present {
				return false, nil
			}
		case !present:
			return false, c
		case c.lists(value) == (c.op == opNotEquals):
			return false, nil
		}
	}
	return true, nil
}

func (c Condition) validate(field string) error {
	if c.op == "" {
		return configErrorf("%s is empty: use Equals, NotEquals, OneOf or Has. "+
			"Viper cannot read a condition, so decode such a file with a YAML library", field)
	}
	if c.op == opOneOf && len(c.values) == 0 {
		return configErrorf("%s lists no values for %q, so it could never hold", field, c.attr)
	}
	for _, value := range c.values {
		if !utf8.ValidString(value) {
			return configErrorf("%s has the value %q, which is not valid UTF-8", field, value)
		}
	}
	return checkName(field+"'s attribute", c.attr)
}
