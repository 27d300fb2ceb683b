package limits

import (
	"math"
	"strings"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

const (
	descriptorsRoot = "descriptors"
	limitRoot       = "limit"
)

var (
	variableEnv = sync.OnceValues(func() (*cel.Env, error) {
		return cel.NewEnv(
			cel.Variable(descriptorsRoot, cel.ListType(cel.MapType(cel.StringType, cel.StringType))),
			cel.CrossTypeNumericComparisons(true),
		)
	})
	conditionEnv = sync.OnceValues(func() (*cel.Env, error) {
		env, err := variableEnv()
		if err != nil {
			return nil, err
		}
		return env.Extend(cel.Variable(limitRoot+".name", cel.DynType), cel.Variable(limitRoot+".id", cel.DynType))
	})
)

// program is a checked CEL expression.
type program struct {
	root   ast.Expr
	result *cel.Type
	run    cel.Program
	limit  *Limit // for a condition
}

// compile checks names and types, so that a misspelt root is an error and not a limit that
// never applies. The expression can see the limit, if that is not nil.
func compile(source string, limit *Limit) (*program, error) {
	newEnv := variableEnv
	if limit != nil {
		newEnv = conditionEnv
	}
	env, err := newEnv()
	if err != nil {
		return nil, err
	}
	checked, issues := env.Compile(source)
	if issues.Err() != nil {
		return nil, issues.Err()
	}
	stopAtFirstError(checked.NativeRep())
	run, err := env.Program(checked, cel.EvalOptions(cel.OptOptimize))
	return &program{root: checked.NativeRep().Expr(), result: checked.OutputType(), run: run, limit: limit}, err
}

// stopAtFirstError turns && and || into ?:. In standard CEL "error || true" is true,
// but Limitador goes from left to right, and there a missing key ends the evaluation.
func stopAtFirstError(tree *ast.AST) {
	factory, nextID := ast.NewExprFactory(), ast.MaxID(tree)
	literal := func(value types.Bool) ast.Expr {
		nextID++
		return factory.NewLiteral(nextID, value)
	}
	ast.PostOrderVisit(tree.Expr(), ast.NewExprVisitor(func(e ast.Expr) {
		switch args := e.AsCall().Args(); e.AsCall().FunctionName() {
		case operators.LogicalAnd:
			e.SetKindCase(factory.NewCall(e.ID(), operators.Conditional, args[0], args[1], literal(types.False)))
		case operators.LogicalOr:
			e.SetKindCase(factory.NewCall(e.ID(), operators.Conditional, args[0], literal(types.True), args[1]))
		}
	}))
}

func (p *program) readsDescriptors() (reads bool) {
	ast.PostOrderVisit(p.root, ast.NewExprVisitor(func(e ast.Expr) { reads = reads || e.AsIdent() == descriptorsRoot }))
	return reads
}

func (p *program) eval(in *Input) (ref.Val, error) {
	result, _, err := p.run.Eval(&roots{in.forCEL(), p.limit})
	return result, err
}

// cel-go exports no types for these errors.
func isMissingKey(err error) bool { return err != nil && strings.HasPrefix(err.Error(), "no such key") }

func isMissingIndex(err error) bool {
	return err != nil && strings.HasPrefix(err.Error(), "index out of bounds")
}

// roots is a [cel.Activation].
type roots struct {
	descriptors []map[string]string
	limit       *Limit
}

func (r *roots) Parent() cel.Activation { return nil }

func (r *roots) ResolveName(name string) (any, bool) {
	var text *string
	switch name {
	case descriptorsRoot:
		return r.descriptors, true
	case limitRoot + ".name":
		text = r.limit.Name
	case limitRoot + ".id":
		text = r.limit.ID
	default:
		return nil, false
	}
	if text == nil {
		return types.NullValue, true
	}
	return *text, true
}

// asLookup returns nil unless e is descriptors[N].key or descriptors[N]['key'].
func asLookup(e ast.Expr) *lookup {
	var key types.String
	descriptor, literal := asIndex(e)
	if e.Kind() == ast.SelectKind && !e.AsSelect().IsTestOnly() {
		descriptor, key = e.AsSelect().Operand(), types.String(e.AsSelect().FieldName())
	} else if text, ok := literal.(types.String); ok {
		key = text
	} else {
		return nil
	}
	root, literal := asIndex(descriptor)
	if index, ok := literal.(types.Int); ok && index >= 0 && index <= math.MaxInt32 && root.AsIdent() == descriptorsRoot {
		return &lookup{int(index), string(key)}
	}
	return nil
}

// asIndex returns a nil index unless e is operand[literal].
func asIndex(e ast.Expr) (operand ast.Expr, index ref.Val) {
	if call := e.AsCall(); call.FunctionName() == operators.Index {
		return call.Args()[0], call.Args()[1].AsLiteral()
	}
	return nil, nil
}

// asComparison returns nil unless e compares a lookup with a string, either way round.
func asComparison(e ast.Expr) *comparison {
	operator, args := e.AsCall().FunctionName(), e.AsCall().Args()
	if operator != operators.Equals && operator != operators.NotEquals {
		return nil
	}
	for i := range args {
		if value, ok := args[1-i].AsLiteral().(types.String); ok && asLookup(args[i]) != nil {
			return &comparison{*asLookup(args[i]), operator == operators.Equals, string(value)}
		}
	}
	return nil
}
