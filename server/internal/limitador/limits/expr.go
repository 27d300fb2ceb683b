package limits

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"cel.dev/cel-go/common/types"
)

// condition has either a comparison or a program.
type condition struct {
	plain   *comparison
	program *program
}

func compileCondition(source string, of *Limit) (condition, error) {
	if plain := parseV1Condition(source); plain != nil {
		return condition{plain: plain}, nil
	}
	p, err := compile(source, of)
	if err != nil {
		return condition{}, err
	}
	if !slices.Contains([]types.Kind{types.BoolKind, types.DynKind}, p.result.Kind()) {
		return condition{}, fmt.Errorf("it gives a %v, and must be true or false", p.result)
	}
	if plain := asComparison(p.root); plain != nil {
		return condition{plain: plain}, nil
	}
	c := condition{program: p}
	if !p.readsDescriptors() {
		if holds, err := c.holds(new(Input)); err != nil || !holds {
			return c, errors.Join(errors.New("it holds for no request"), err)
		}
	}
	return c, nil
}

// holds is false if the condition needs a key or a descriptor that the input lacks.
func (c *condition) holds(in *Input) (bool, error) {
	if c.plain != nil {
		return c.plain.holds(in), nil
	}
	switch result, err := c.program.eval(in); {
	case isMissingKey(err), isMissingIndex(err):
		return false, nil
	case err != nil:
		return false, err
	case result.Type() != types.BoolType:
		return false, fmt.Errorf("it gives a %s, and must be true or false", result.Type().TypeName())
	default:
		return result == types.True, nil
	}
}

// contradicts reports whether it is plain to see that no input meets both conditions.
func (c *condition) contradicts(other condition) bool {
	a, b := c.plain, other.plain
	if a == nil || b == nil || a.lookup != b.lookup {
		return false
	}
	return a.equal && b.equal && a.value != b.value || a.equal != b.equal && a.value == b.value
}

// Text is an expression whose result is turned into text: a variable, or a metric's label.
type Text struct {
	plain   *lookup
	program *program
}

func compileVariable(source string) (*Text, error) {
	if plain := parseV1Variable(source); plain != nil {
		return &Text{plain: plain}, nil
	}
	return compileText(source)
}

var textKinds = []types.Kind{
	types.StringKind, types.IntKind, types.UintKind, types.DoubleKind, types.BoolKind, types.NullTypeKind, types.DynKind,
}

func compileText(source string) (*Text, error) {
	p, err := compile(source, nil)
	if err != nil {
		return nil, err
	}
	if !slices.Contains(textKinds, p.result.Kind()) {
		return nil, fmt.Errorf("it gives a %v, and must give a string, a number or a boolean", p.result)
	}
	t := &Text{plain: asLookup(p.root), program: p}
	if !p.readsDescriptors() {
		if _, ok, err := t.Eval(new(Input)); !ok {
			return nil, errors.Join(errors.New("it has a value for no request"), err)
		}
	}
	return t, nil
}

// Eval returns false if the expression needs a key that the input lacks. A missing descriptor is an error.
func (t *Text) Eval(in *Input) (text string, ok bool, _ error) {
	if t.plain != nil && t.plain.index < len(in.Descriptors) {
		text, ok = t.plain.in(in)
		return text, ok, nil
	}
	result, err := t.program.eval(in)
	if isMissingKey(err) {
		return "", false, nil
	} else if err != nil {
		return "", false, err
	}
	switch result := result.(type) {
	case types.String, types.Int, types.Uint, types.Bool:
		return fmt.Sprint(result.Value()), true, nil
	case types.Double:
		return strconv.FormatFloat(float64(result), 'f', -1, 64), true, nil
	case types.Null:
		return "null", true, nil
	}
	return "", false, fmt.Errorf("it gives a %s, and must give a string, a number or a boolean", result.Type().TypeName())
}

// Map is an expression that gives a map of strings, such as descriptors[1].
type Map struct{ program *program }

// CompileMap checks an expression.
func CompileMap(source string) (*Map, error) {
	p, err := compile(source, nil)
	if err != nil {
		return nil, err
	}
	if !slices.Contains([]types.Kind{types.MapKind, types.DynKind}, p.result.Kind()) {
		return nil, fmt.Errorf("it gives a %v, and must give a map", p.result)
	}
	return &Map{p}, nil
}

// Eval returns nil if the expression fails. The caller must not change the map.
func (m *Map) Eval(in *Input) map[string]string {
	result, err := m.program.eval(in)
	if err != nil {
		return nil
	}
	native, _ := result.ConvertToNative(reflect.TypeFor[map[string]string]())
	entries, _ := native.(map[string]string)
	return entries
}
