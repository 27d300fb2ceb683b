package rediscaps

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rediscaps/rediscaps/internal/keys"
	"github.com/rediscaps/rediscaps/internal/store"
)

func decodeCounterKey(stored string) (Key, bool) {
	c, ok := keys.DecodeCounter(stored)
	return Key{Namespace: Namespace(c.Namespace), Limit: c.Limit, Tenant: c.Tenant, values: c.Values}, ok
}

// A key that decodes to what it was made from cannot collide with another.
func FuzzCounterKey(f *testing.F) {
	f.Add("shop", "projects", "acme", "user", "ann", "")
	f.Add("a:b", "c:d", "}:c:x", "x=y", "a:b", "c")
	f.Add("{}", "*", "[a]?\\", " ", "+", "%20")
	f.Add("é", "\n", "\xff\x00", "zone", "\xfe", ":")
	f.Add("shop", "all", "", "a", "", "")
	f.Fuzz(func(t *testing.T, namespace, name, tenant, variable, first, second string) {
		limit := Limit{Namespace: Namespace(namespace), Name: name, Variables: []string{"zone", variable}, Global: tenant == ""}
		if limit.validate("") != nil || max(len(tenant), len(first), len(second)) > MaxIDLength {
			return
		}
		r := (&limiter{keyKind: keys.Count}).newRule(limit)
		rules := &ruleSet{namespace: limit.Namespace, defined: []Limit{limit}, rules: []*store.Rule{r}}
		made, err := rules.match(r, new(For(tenant).With(variable, first).With("zone", second)), false)
		require.NoError(t, err)
		require.Same(t, r, made.Rule)

		key, ok := decodeCounterKey(made.Key())
		require.True(t, ok)
		require.Equal(t, Key{Namespace: limit.Namespace, Limit: name, Tenant: tenant}.With("zone", second).With(variable, first), key)
		require.Equal(t, map[string]string{variable: first, "zone": second}, key.Values())
		found, err := rules.counterNamed(key)
		require.NoError(t, err)
		require.Equal(t, made, found)

		tag := made.Key()[strings.Index(made.Key(), "{")+1 : strings.Index(made.Key(), "}")]
		require.Equal(t, keys.Escape(namespace)+":"+keys.Escape(tenant), tag, "the hash tag")
		for scanned, want := range map[string]bool{"": true, tenant: true, tenant + "*": false} {
			prefix, infix := keys.OfKind(namespace, scanned, keys.Count)
			rest, ok := strings.CutPrefix(made.Key(), prefix)
			require.Equal(t, want, ok && strings.Contains(rest, infix), scanned)
			require.False(t, strings.ContainsAny(prefix+infix, `*?[\`), "a glob takes them as they are")
		}

		var read Key
		written, err := json.Marshal(key)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(written, &read))
		require.Equal(t, key, read)
	})
}

// A scan can meet any key. What decodes must at least be a sound Key.
func FuzzForeignKey(f *testing.F) {
	for _, stored := range []string{
		"", "rc1:{", "rc1:{a:b}:c", "rc1:{a}:c:n:m", "rc2:{a:b}:c:n:m", "rc1:{a:%}:c:n:m", "rc1:{a:b}:c:n:m:",
		"rc1:{a:b}:c:n:m:x=1:y=", "rc1:{a:b}:c:n:m:y=1:x=2", "rc1:{a:b}:c:n:m:x=1:x=2", "rc1:{a:b}:c:n:m:x=%41",
	} {
		f.Add(stored)
	}
	f.Fuzz(func(t *testing.T, stored string) {
		key, ok := decodeCounterKey(stored)
		if !ok {
			require.Zero(t, key)
			return
		}
		require.True(t, strings.HasPrefix(stored, keys.Prefix))
		rebuilt := Key{Namespace: key.Namespace, Limit: key.Limit, Tenant: key.Tenant}
		for variable, value := range key.Values() {
			rebuilt = rebuilt.With(variable, value)
		}
		require.Equal(t, key, rebuilt)
	})
}
