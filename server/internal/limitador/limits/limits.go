// Package limits reads Limitador's limits file, and finds the limits that apply to a request.
//
// Expressions are CEL, or the syntax of Limitador 1. A plain lookup or comparison, which is
// nearly every expression in use, is evaluated without CEL's interpreter.
package limits

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rediscaps/rediscaps"
)

// Limit is one entry of a file. It is immutable.
type Limit struct {
	ID         *string  `json:"id" yaml:"id"`
	Namespace  string   `json:"namespace" yaml:"namespace"`
	Max        uint64   `json:"max_value" yaml:"max_value"`
	Seconds    uint64   `json:"seconds" yaml:"seconds"`
	Name       *string  `json:"name" yaml:"name"`
	Conditions []string `json:"conditions" yaml:"conditions"` // sorted, without repeats
	Variables  []string `json:"variables" yaml:"variables"`   // likewise

	// Identity is a digest of the namespace, seconds, conditions and variables.
	Identity string `json:"-" yaml:"-"`

	conditions []condition
	variables  []*Text
}

// compile checks the limit's expressions, and sets its identity.
func (l *Limit) compile() error {
	for _, list := range []*[]string{&l.Conditions, &l.Variables} {
		slices.Sort(*list)
		*list = slices.Compact(*list)
	}
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %d %q %q", l.Namespace, l.Seconds, l.Conditions, l.Variables))
	l.Identity = hex.EncodeToString(digest[:8])

	for i, source := range l.Conditions {
		c, err := compileCondition(source, l)
		if err != nil {
			return fmt.Errorf("condition %q: %w", source, err)
		}
		if other := slices.IndexFunc(l.conditions, c.contradicts); other >= 0 {
			return fmt.Errorf("conditions %q and %q never hold together", l.Conditions[other], l.Conditions[i])
		}
		l.conditions = append(l.conditions, c)
	}
	for _, source := range l.Variables {
		variable, err := compileVariable(source)
		if err != nil {
			return fmt.Errorf("variable %q: %w", source, err)
		}
		l.variables = append(l.variables, variable)
	}
	return nil
}

// Match reports whether the limit applies, and returns its variables' values as one text of at most
// [rediscaps.MaxIDLength] bytes. An expression that fails on the input is a [rediscaps.ErrInvalid].
func (l *Limit) Match(in *Input) (values string, applies bool, _ error) {
	for i := range l.conditions {
		if holds, err := l.conditions[i].holds(in); err != nil {
			return "", false, fmt.Errorf("%w: condition %q: %w", rediscaps.ErrInvalid, l.Conditions[i], err)
		} else if !holds {
			return "", false, nil
		}
	}
	for i, variable := range l.variables {
		value, ok, err := variable.Eval(in)
		if err != nil {
			return "", false, fmt.Errorf("%w: variable %q: %w", rediscaps.ErrInvalid, l.Variables[i], err)
		} else if !ok {
			return "", false, nil
		}
		values += strconv.Itoa(len(value)) + "." + value
	}
	if len(values) > rediscaps.MaxIDLength {
		digest := sha256.Sum256([]byte(values))
		values = digestPrefix + hex.EncodeToString(digest[:])
	}
	return values, true, nil
}

const digestPrefix = "sha256:"

// Values maps each variable to its value in a text from Match. If they were too long to
// keep, each has their digest.
func (l *Limit) Values(values string) map[string]string {
	set := make(map[string]string, len(l.Variables))
	for _, variable := range l.Variables {
		length, rest, _ := strings.Cut(values, ".")
		if n, err := strconv.Atoi(length); err == nil && n >= 0 && n <= len(rest) {
			set[variable], values = rest[:n], rest[n:]
		} else {
			set[variable] = values
		}
	}
	return set
}
