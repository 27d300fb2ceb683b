package rediscaps

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
)

// This file is version 1 of the keys, which docs/storage.md specifies:
//
//	rc1:{namespace:tenant}:kind:name...
//
// Every part is escaped, so none holds a brace, a colon or a glob character.

const keyPrefix = "rc1:{"

// keyKind keeps apart the keys of stores that have the same name.
type keyKind string

const (
	kindCount keyKind = "c"
	kindSize  keyKind = "s"
)

func escape(text string) string { return url.QueryEscape(text) }

// keyspace is the keys of one named thing, for any tenant.
type keyspace struct{ beforeTenant, afterTenant string }

func newKeyspace(namespace Namespace, kind keyKind, name string) keyspace {
	return keyspace{
		beforeTenant: keyPrefix + escape(string(namespace)) + ":",
		afterTenant:  "}:" + string(kind) + ":" + escape(name),
	}
}

// counterKeyspace adds the limit's meaning to its name.
func counterKeyspace(kind keyKind, limit Limit) keyspace {
	space := newKeyspace(limit.Namespace, kind, limit.Name)
	space.afterTenant += ":" + meaning(limit)
	return space
}

// key returns the tenant's key. rest is already escaped.
func (s keyspace) key(tenant, rest string) string {
	return s.beforeTenant + escape(tenant) + s.afterTenant + rest
}

// meaning is a digest of what a limit counts. It ignores the order of variables,
// conditions and values, which changes nothing that is counted.
func meaning(limit Limit) string {
	var lines []string
	for _, variable := range limit.Variables {
		lines = append(lines, "variable "+escape(variable))
	}
	for _, condition := range limit.Conditions {
		words := []string{string(condition.op), escape(condition.attr)}
		for _, value := range condition.sorted {
			words = append(words, escape(value))
		}
		lines = append(lines, strings.Join(words, " "))
	}
	lines = append(lines, fmt.Sprintf("window %d", limit.Window.Milliseconds()))
	slices.Sort(lines)
	digest := sha256.Sum256([]byte(strings.Join(slices.Compact(lines), "\n")))
	return hex.EncodeToString(digest[:4])
}

// encodeValue is one variable's part of a key. The parts go in order of name.
func encodeValue(variable, value string) string {
	return ":" + escape(variable) + "=" + escape(value)
}

func encodeValues(values map[string]string) string {
	var text strings.Builder
	for _, variable := range slices.Sorted(maps.Keys(values)) {
		text.WriteString(encodeValue(variable, values[variable]))
	}
	return text.String()
}

// decodeValues also reports whether text is just what encodeValues would write.
func decodeValues(text string) (map[string]string, bool) {
	values := make(map[string]string)
	for _, part := range strings.Split(text, ":")[1:] {
		variable, value, _ := strings.Cut(part, "=")
		values[unescape(variable)] = unescape(value)
	}
	return values, encodeValues(values) == text
}

// unescape returns "" for malformed text, which callers find by encoding again.
func unescape(text string) string {
	plain, _ := url.QueryUnescape(text)
	return plain
}

// decodeCounterKey returns the Key that a counter's key in Redis stands for. It
// does not check the kind and meaning: encode the result and compare for that.
func decodeCounterKey(stored string) (Key, bool) {
	rest, ok := strings.CutPrefix(stored, keyPrefix)
	tag, rest, closed := strings.Cut(rest, "}:")
	namespace, tenant, _ := strings.Cut(tag, ":")
	parts := strings.SplitN(rest, ":", 4) // kind, name, meaning, values
	if !ok || !closed || len(parts) < 3 {
		return Key{}, false
	}
	key := Key{Namespace: Namespace(unescape(namespace)), Limit: unescape(parts[1]), Tenant: unescape(tenant)}
	if len(parts) == 4 {
		key.values = ":" + parts[3]
	}
	if _, ok := decodeValues(key.values); !ok {
		return Key{}, false
	}
	return key, true
}

// countersPattern matches the counters of the tenants that tenantGlob matches.
func countersPattern(namespace Namespace, tenantGlob string) string {
	space := newKeyspace(namespace, kindCount, "")
	return space.beforeTenant + tenantGlob + space.afterTenant + "*"
}
