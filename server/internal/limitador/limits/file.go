package limits

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"

	"go.yaml.in/yaml/v4"

	"github.com/rediscaps/rediscaps"
)

// Parse reads a limits file. Of limits with one identity it keeps the first. A limit
// that could never apply is an error, and an error gives the line of its limit.
func Parse(data []byte) ([]*Limit, error) {
	root, err := document(data)
	if err != nil || root == nil {
		return nil, err
	}
	if root.Kind != yaml.SequenceNode {
		return nil, fmt.Errorf("line %d: the file must be a list of limits", root.Line)
	}
	var all []*Limit
	seen, inNamespace := map[string]bool{}, map[string]int{}
	for _, node := range root.Content {
		limit, err := parseLimit(resolve(node))
		if err != nil {
			return nil, fmt.Errorf("the limit at line %d: %w", node.Line, err)
		}
		if seen[limit.Identity] {
			continue
		}
		if inNamespace[limit.Namespace]++; inNamespace[limit.Namespace] > rediscaps.MaxLimits {
			return nil, fmt.Errorf("the limit at line %d: namespace %q has more than %d limits", node.Line, limit.Namespace, rediscaps.MaxLimits)
		}
		seen[limit.Identity], all = true, append(all, limit)
	}
	return all, nil
}

// Format writes limits as a file that Parse reads.
func Format(limits []*Limit) ([]byte, error) { return yaml.Marshal(append([]*Limit{}, limits...)) }

// ParseLabels reads a file that maps the names of metrics' labels to expressions.
func ParseLabels(data []byte) (map[string]*Text, error) {
	root, err := document(data)
	if err != nil || root == nil {
		return nil, err
	}
	var sources map[string]string
	if err := root.Decode(&sources); err != nil {
		return nil, fmt.Errorf("the file must map labels to expressions: %w", err)
	}
	labels := make(map[string]*Text, len(sources))
	for label, source := range sources {
		if labels[label], err = compileText(source); err != nil {
			return nil, fmt.Errorf("label %q: %w", label, err)
		}
	}
	return labels, nil
}

// document returns the root of the only document in data, or nil if that is empty.
func document(data []byte) (*yaml.Node, error) {
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var next yaml.Node
		switch err := decoder.Decode(&next); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, err
		case len(next.Content) == 0 || isBlank(next.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: the file must have only one document", next.Line)
		default:
			root = next.Content[0]
		}
	}
}

func parseLimit(node *yaml.Node) (*Limit, error) {
	if node.Kind != yaml.MappingNode {
		return nil, errors.New("it must be a mapping")
	}
	var nodes map[string]yaml.Node
	if err := node.Decode(&nodes); err != nil {
		return nil, err
	}
	field := func(name string, required bool, read func(*yaml.Node) error) error {
		if value, ok := nodes[name]; ok {
			if err := read(resolve(&value)); err != nil {
				return fmt.Errorf("%s %w", name, err)
			}
		} else if required {
			return fmt.Errorf("%s is missing", name)
		}
		return nil
	}
	l := new(Limit)
	if err := cmp.Or(
		field("namespace", true, text(&l.Namespace)),
		field("seconds", true, number(&l.Seconds)),
		field("max_value", false, number(&l.Max)),
		field("conditions", true, texts(&l.Conditions)),
		field("variables", true, texts(&l.Variables)),
		field("name", false, optionalText(&l.Name)),
		field("id", false, optionalText(&l.ID)),
	); err != nil {
		return nil, err
	}
	return l, l.compile()
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

// isBlank reports whether nothing was written, not even "null".
func isBlank(node *yaml.Node) bool { return isNull(node) && node.Value == "" }

func text(into *string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if node.Kind != yaml.ScalarNode || isNull(node) {
			return errors.New("must be a string")
		}
		*into = node.Value
		return nil
	}
}

func optionalText(into **string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if isNull(node) {
			return nil
		}
		*into = new(string)
		return text(*into)(node)
	}
}

func texts(into *[]string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		valid := node.Kind == yaml.SequenceNode || isBlank(node)
		*into = make([]string, len(node.Content))
		for i, item := range node.Content {
			valid = valid && text(&(*into)[i])(resolve(item)) == nil
		}
		if !valid {
			return errors.New("must be a list of strings, such as []")
		}
		return nil
	}
}

func number(into *uint64) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		// YAML 1.1 reads 010 as 8, and YAML 1.2 as 10.
		ambiguous := len(node.Value) > 1 && node.Value[0] == '0' && node.Value[1] <= '9'
		if ambiguous || node.ShortTag() != "!!int" || node.Decode(into) != nil {
			return fmt.Errorf("is %q, and must be a whole number from 0 to 2^64-1, without quotes or a leading zero", node.Value)
		}
		return nil
	}
}
