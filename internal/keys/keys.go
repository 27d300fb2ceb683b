// Package keys names what the stores keep. This is version 1 of the format,
// which docs/storage.md specifies:
//
//	rc1:{namespace:tenant}:kind:name...
//
// Every part is escaped, so none holds a brace, a colon or a glob character.
// The braces are a Redis hash tag: a tenant's keys share a Cluster slot, so one
// script can change several of them.
package keys

import (
	"maps"
	"net/url"
	"slices"
	"strings"
)

// Prefix begins every key.
const Prefix = "rc1:{"

// Kind keeps apart the keys of stores that have the same name.
type Kind string

// The kinds of key.
const (
	Count      Kind = "c"
	Size       Kind = "s"
	Generation Kind = "g"
	Entry      Kind = "e"
	Marker     Kind = "f" // says that an entry is fresh
	ID         Kind = "i"
)

// Escape makes any text safe as one part of a key.
func Escape(text string) string { return url.QueryEscape(text) }

// unescape returns "" for malformed text, which callers find by encoding again.
func unescape(text string) string {
	plain, _ := url.QueryUnescape(text)
	return plain
}

// Space is the keys of one limit or cache, for any tenant.
type Space struct{ beforeTenant, afterTenant string }

// NewSpace returns the space of a name. The suffix follows it as it is.
func NewSpace(namespace string, kind Kind, name, suffix string) Space {
	return Space{
		beforeTenant: Prefix + Escape(namespace) + ":",
		afterTenant:  "}:" + string(kind) + ":" + Escape(name) + suffix,
	}
}

// Key returns a tenant's key. rest is already escaped.
func (s Space) Key(tenant, rest string) string {
	return s.beforeTenant + Escape(tenant) + s.afterTenant + rest
}

// Append adds a tenant's key to a buffer.
func (s *Space) Append(buffer []byte, tenant, rest string) []byte {
	return append(append(append(append(buffer, s.beforeTenant...), Escape(tenant)...), s.afterTenant...), rest...)
}

// TenantPrefix begins every key of a tenant, and no other key.
func TenantPrefix(namespace, tenant string) string {
	return Prefix + Escape(namespace) + ":" + Escape(tenant) + "}:"
}

// IDPrefix begins the keys of a tenant's request IDs: those beside its own counters, or
// those beside the global ones.
func IDPrefix(namespace, tenant string, global bool) string {
	if global {
		return TenantPrefix(namespace, "") + string(ID) + ":" + Escape(tenant) + ":"
	}
	return TenantPrefix(namespace, tenant) + string(ID) + ":"
}

// Meaning returns the end of a limit's keys, before any values, which tells what it counts.
func (s Space) Meaning() string { return s.afterTenant[strings.LastIndexByte(s.afterTenant, ':')+1:] }

// OfKind describes a tenant's keys of one kind, or with "" all tenants': they
// begin with prefix, and later have infix.
func OfKind(namespace, tenant string, kind Kind) (prefix, infix string) {
	if tenant == "" {
		return Prefix + Escape(namespace) + ":", "}:" + string(kind) + ":"
	}
	return TenantPrefix(namespace, tenant) + string(kind) + ":", ""
}

// Split returns the tenant in a key's hash tag, and the key's kind.
func Split(key string) (tenant string, kind Kind) {
	tag, rest, _ := strings.Cut(strings.TrimPrefix(key, Prefix), "}:")
	_, tenant, _ = strings.Cut(tag, ":")
	name, _, _ := strings.Cut(rest, ":")
	return unescape(tenant), Kind(name)
}

// EncodeValue is one variable's part of a key. The parts go in order of name.
func EncodeValue(variable, value string) string {
	return ":" + Escape(variable) + "=" + Escape(value)
}

// EncodeValues is the part of a key for all its variables.
func EncodeValues(values map[string]string) string {
	var text strings.Builder
	for _, variable := range slices.Sorted(maps.Keys(values)) {
		text.WriteString(EncodeValue(variable, values[variable]))
	}
	return text.String()
}

// DecodeValues also reports whether text is just what EncodeValues would write.
func DecodeValues(text string) (map[string]string, bool) {
	values := make(map[string]string)
	for _, part := range strings.Split(text, ":")[1:] {
		variable, value, _ := strings.Cut(part, "=")
		values[unescape(variable)] = unescape(value)
	}
	return values, EncodeValues(values) == text
}

// Counter is what a counter's key says of it.
type Counter struct {
	Namespace, Limit, Tenant string
	Values                   string // as EncodeValues writes them
}

// DecodeCounter reads a counter's key. It does not check the kind or the limit's
// meaning: for that, encode the result and compare.
func DecodeCounter(key string) (Counter, bool) {
	rest, ok := strings.CutPrefix(key, Prefix)
	tag, rest, closed := strings.Cut(rest, "}:")
	namespace, tenant, _ := strings.Cut(tag, ":")
	parts := strings.SplitN(rest, ":", 4) // kind, name, meaning, values
	if !ok || !closed || len(parts) < 3 {
		return Counter{}, false
	}
	c := Counter{Namespace: unescape(namespace), Limit: unescape(parts[1]), Tenant: unescape(tenant)}
	if len(parts) == 4 {
		c.Values = ":" + parts[3]
	}
	if _, ok := DecodeValues(c.Values); !ok {
		return Counter{}, false
	}
	return c, true
}
