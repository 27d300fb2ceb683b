package rediscaps

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// Condition is a test on one attribute of a [Request]. Make one with [Equals],
// [NotEquals], [OneOf], [NoneOf], [Prefix] or [Has].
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

// holdsFor reports whether the condition holds for an attribute that has the given value.
func (c *Condition) holdsFor(value string) bool {
	if c.op == opPrefix {
		return strings.HasPrefix(value, c.values[0])
	}
	_, listed := slices.BinarySearch(c.sorted, value)
	return listed != (c.op == opNotEquals || c.op == opNoneOf)
}

// looksLikeWildcard reports whether the condition's only value may be meant as a pattern of paths.
func (c *Condition) looksLikeWildcard() bool {
	return len(c.values) == 1 && strings.HasSuffix(c.values[0], "/*")
}

type operator string

const (
	opEquals    operator = "equals"
	opNotEquals operator = "not_equals"
	opOneOf     operator = "one_of"
	opNoneOf    operator = "none_of"
	opPrefix    operator = "prefix"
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

// NoneOf holds if the attribute has none of the given values.
func NoneOf(attr string, values ...string) Condition {
	return newCondition(attr, opNoneOf, slices.Clone(values)...)
}

// Prefix holds if the attribute's value begins with prefix, byte for byte: "/v2"
// matches "/v20" too, and "/v2/" does not. There are no wildcards, so a prefix that
// ends in "/*" is an [ErrConfig], and so is an empty one.
func Prefix(attr, prefix string) Condition {
	return newCondition(attr, opPrefix, prefix)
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
		case !c.holdsFor(value):
			return false, nil
		}
	}
	return true, nil
}

func (c Condition) validate(field string) error {
	if c.op == "" {
		return configErrorf("%s is empty: use Equals, NotEquals, OneOf, NoneOf, Prefix or Has. "+
			"Viper cannot read a condition, so decode such a file with a YAML library", field)
	}
	switch {
	case c.op == opOneOf && len(c.values) == 0:
		return configErrorf("%s lists no values for %q, so it could never hold", field, c.attr)
	case c.op == opNoneOf && len(c.values) == 0:
		return configErrorf("%s lists no values for %q, so it would always hold", field, c.attr)
	case c.op == opPrefix && c.values[0] == "":
		return configErrorf("%s has an empty prefix for %q, so it would always hold", field, c.attr)
	case c.op == opPrefix && c.looksLikeWildcard():
		return configErrorf("%s has the prefix %q, in which * is no wildcard: leave it out", field, c.values[0])
	}
	for _, value := range c.values {
		if !utf8.ValidString(value) {
			return configErrorf("%s has the value %q, which is not valid UTF-8", field, value)
		}
	}
	return checkName(field+"'s attribute", c.attr)
}
