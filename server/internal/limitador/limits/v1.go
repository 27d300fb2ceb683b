package limits

import (
	"regexp"
	"strings"
)

const (
	v1Key      = `([\pL\pN_.-]+)`
	v1Quoted   = `('[^']*'|"[^"]*")`
	v1Operator = `\s*(==|!=)\s*`
)

var (
	v1KeyFirst = regexp.MustCompile(`^\s*` + v1Key + v1Operator + v1Quoted + `\s*$`)
	v1KeyLast  = regexp.MustCompile(`^\s*` + v1Quoted + v1Operator + v1Key + `\s*$`)
	v1Unquoted = regexp.MustCompile(`^\s*` + v1Key + `\s*==\s*([^\s'"\[\]()=&|]+)\s*$`)
	v1Variable = regexp.MustCompile(`^` + v1Key + `$`)

	// These would pass for keys, but have a meaning in CEL or are mistakes in it.
	celWord = regexp.MustCompile(`^(descriptors(\..*)?|limit\.(name|id)|true|false|null|-?[0-9.]+)$`)
)

// parseV1Condition returns nil unless source is a condition of Limitador 1.
func parseV1Condition(source string) *comparison {
	unquote := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	var key, operator, value string
	if m := v1KeyFirst.FindStringSubmatch(source); m != nil {
		key, operator, value = m[1], m[2], unquote(m[3])
	} else if m := v1KeyLast.FindStringSubmatch(source); m != nil {
		key, operator, value = m[3], m[2], unquote(m[1])
	} else if m := v1Unquoted.FindStringSubmatch(source); m != nil {
		key, operator, value = m[1], "==", m[2]
	}
	if key == "" || celWord.MatchString(key) {
		return nil
	}
	return &comparison{lookup{merged, key}, operator == "==", value}
}

// parseV1Variable returns nil unless source is a variable of Limitador 1: a bare key.
func parseV1Variable(source string) *lookup {
	if key := strings.TrimSpace(source); v1Variable.MatchString(key) && !celWord.MatchString(key) {
		return &lookup{merged, key}
	}
	return nil
}
