package capsfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"sort"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/rediscaps/rediscaps"
)

const maxFileSize = 4 << 20

// Load returns the limits in a file of at most 4 MiB, in their order. They may be of
// several namespaces, and each namespace's are checked as a set. A file whose
// name ends in .json must be JSON, and any other is read as YAML.
//
// A mistake is a [rediscaps.ErrConfig] whose text begins with the path and the line.
// So is a file with no limits, and one that may not mean what it seems to: it has a
// second document, a repeated key, a tag such as !admin, a max of 010, or unquoted text
// that runs on into the next line.
func Load(path string) ([]rediscaps.Limit, error) {
	data, err := read(path)
	if err != nil {
		return nil, err
	}
	return parse(path, data)
}

func read(path string) ([]byte, error) {
	file, err := os.Open(path) //nolint:gosec // The caller names the file.
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // It is only read.
	return io.ReadAll(io.LimitReader(file, maxFileSize+1))
}

// mistake is what is wrong with a file.
type mistake struct {
	line int // 0 if it is the whole file
	text string
}

func mistakeAt(n *yaml.Node, format string, args ...any) *mistake {
	return &mistake{line: n.Line, text: fmt.Sprintf(format, args...)}
}

func (m *mistake) Unwrap() error { return rediscaps.ErrConfig }

func (m *mistake) Error() string {
	if m.line == 0 {
		return " " + m.text
	}
	return fmt.Sprintf("%d: %s", m.line, m.text)
}

// reason is the text of an error from rediscaps or the YAML library, less their preambles.
func reason(err error) string {
	failed, ok := errors.AsType[*yaml.LoadError](err)
	switch {
	case !ok:
		return strings.TrimPrefix(err.Error(), rediscaps.ErrConfig.Error()+": ")
	case failed.Unwrap() != nil:
		return reason(failed.Unwrap())
	}
	return failed.Message
}

func parse(path string, data []byte) ([]rediscaps.Limit, error) {
	limits, wrong := decode(path, data)
	if wrong != nil {
		return nil, fmt.Errorf("%s:%w", path, wrong)
	}
	return limits, nil
}

func decode(path string, data []byte) ([]rediscaps.Limit, *mistake) {
	root, wrong := document(path, data)
	if wrong != nil {
		return nil, wrong
	}
	list, wrong := listIn(root)
	if wrong != nil {
		return nil, wrong
	}
	if wrong := checkNodes(list, data, map[*yaml.Node]bool{}); wrong != nil {
		return nil, wrong
	}
	limits := make([]rediscaps.Limit, len(list.Content))
	for i, item := range list.Content {
		if resolve(item).Kind != yaml.MappingNode {
			return nil, mistakeAt(item, "this item is not a limit, such as {namespace: shop, name: projects, max: 100}")
		}
		if err := item.Decode(&limits[i]); err != nil {
			return nil, mistakeAt(culprit(item, reason(err)), "%s", reason(err))
		}
	}
	return limits, checkNamespaces(limits, list.Content)
}

// listIn returns the document's list of limits, which is not empty.
func listIn(root *yaml.Node) (*yaml.Node, *mistake) {
	list := root
	if root.Kind == yaml.MappingNode {
		var found *yaml.Node
		for key, value := range pairs(root) {
			switch isList := sameName(key.Value, "limits"); {
			case isList && found != nil:
				return nil, repeated(key, found)
			case isList:
				found, list = key, resolve(value)
			case found != nil && isLimitField(key.Value):
				return nil, mistakeAt(key, `%q is outside the list of limits: indent it, or if it is another setting, move it above "limits"`, key.Value)
			}
		}
	}
	switch {
	case isNull(list) || list.Kind == yaml.SequenceNode && len(list.Content) == 0:
		return nil, mistakeAt(list, `there are no limits: to lift a limit, set its max to "unlimited"`)
	case list.Kind != yaml.SequenceNode:
		return nil, mistakeAt(list, `expected a list of limits, alone or under the key "limits"`)
	}
	return list, nil
}

// sameName takes fail_open and FailOpen for one name.
func sameName(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, "_", ""), strings.ReplaceAll(b, "_", ""))
}

func isLimitField(name string) bool {
	_, ok := reflect.TypeFor[rediscaps.Limit]().FieldByNameFunc(func(field string) bool { return sameName(field, name) })
	return ok
}

// namedField matches how the errors of rediscaps name a field: field "max", or Limit("calls").Max.
var namedField = regexp.MustCompile(`field "([^"]*)"|"\)\.(\w+)`)

// culprit returns the innermost node that an error about n names, or else n.
func culprit(n *yaml.Node, message string) *yaml.Node {
	at := n
	for _, match := range namedField.FindAllStringSubmatch(message, -1) {
		key, value := field(n, match[1]+match[2])
		if key == nil {
			break
		}
		if at, n = key, resolve(value); sameName(key.Value, "conditions") && n.Kind == yaml.SequenceNode {
			if i := slices.IndexFunc(n.Content, func(c *yaml.Node) bool { return c.Decode(new(rediscaps.Condition)) != nil }); i >= 0 {
				at, n = n.Content[i], n.Content[i]
			}
		}
	}
	return at
}

// checkNamespaces checks each namespace's limits as a limiter would.
func checkNamespaces(limits []rediscaps.Limit, nodes []*yaml.Node) *mistake {
	type set struct {
		limits []rediscaps.Limit
		nodes  []*yaml.Node
	}
	var sets []*set
	byName := make(map[string]*set)
	for i, limit := range limits {
		name := strings.ToLower(strings.TrimSpace(string(limit.Namespace)))
		s := byName[name]
		if s == nil {
			s = new(set)
			byName[name], sets = s, append(sets, s)
		} else if first := s.limits[0].Namespace; first != limit.Namespace { // No request would meet the misspelt one.
			return mistakeAt(nodes[i], "namespace %+q is spelled %+q on line %d", limit.Namespace, first, s.nodes[0].Line)
		}
		if first := slices.IndexFunc(s.limits, func(l rediscaps.Limit) bool { return l.Name == limit.Name }); first >= 0 {
			return mistakeAt(nodes[i], "namespace %q already has a limit named %q, on line %d", limit.Namespace, limit.Name, s.nodes[first].Line)
		}
		s.limits, s.nodes = append(s.limits, limit), append(s.nodes, nodes[i])
	}
	for _, s := range sets {
		if checkSet(s.limits) != nil {
			last := sort.Search(len(s.limits), func(i int) bool { return checkSet(s.limits[:i+1]) != nil })
			return mistakeAt(s.nodes[last], "in namespace %q, %s", s.limits[0].Namespace, reason(checkSet(s.limits[:last+1])))
		}
	}
	return nil
}

func checkSet(limits []rediscaps.Limit) error {
	data, err := json.Marshal(limits)
	if err == nil {
		_, err = rediscaps.ParseLimits(data)
	}
	return err
}
