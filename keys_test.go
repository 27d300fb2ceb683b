package rediscaps

import (
	"encoding/json"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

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
		r := (&limiter{kind: kindCount}).newRule(limit)
		made, applies, _, err := r.match(For(tenant).With(variable, first).With("zone", second))
		require.NoError(t, err)
		require.True(t, applies)

		key, ok := decodeCounterKey(made.redisKey)
		require.True(t, ok)
		require.Equal(t, Key{Namespace: limit.Namespace, Limit: name, Tenant: tenant}.With("zone", second).With(variable, first), key)
		require.Equal(t, map[string]string{variable: first, "zone": second}, key.Values())
		found, err := (&ruleSet{namespace: limit.Namespace, rules: []*rule{r}}).targetOf(key)
		require.NoError(t, err)
		require.Equal(t, made, found)

		tag := made.redisKey[strings.Index(made.redisKey, "{")+1 : strings.Index(made.redisKey, "}")]
		require.Equal(t, escape(namespace)+":"+escape(tenant), tag, "the hash tag")
		for glob, want := range map[string]bool{"*": true, escape(tenant): true, escape(tenant + "*"): false} {
			matches, err := path.Match(countersPattern(limit.Namespace, glob), made.redisKey)
			require.NoError(t, err)
			require.Equal(t, want, matches, glob)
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
		require.True(t, strings.HasPrefix(stored, keyPrefix))
		rebuilt := Key{Namespace: key.Namespace, Limit: key.Limit, Tenant: key.Tenant}
		for variable, value := range key.Values() {
			rebuilt = rebuilt.With(variable, value)
		}
		require.Equal(t, key, rebuilt)
	})
}
