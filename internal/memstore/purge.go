package memstore

import (
	"context"
	"strings"
)

// Purge deletes the counters and records whose keys begin with prefix. tenant is that of their hash tag.
func (s *Store) Purge(_ context.Context, tenant, prefix string) error {
	st := s.begin(tenant)
	defer st.mu.Unlock()
	for _, key := range st.withPrefix(prefix) {
		st.erase(key)
	}
	return nil
}

func (sh *shard) withPrefix(prefix string) (keys []string) {
	for key := range sh.counters {
		if strings.HasPrefix(key, prefix) {
			keys = append(keys, key)
		}
	}
	for key := range sh.records.byKey {
		if strings.HasPrefix(key, prefix) {
			keys = append(keys, key)
		}
	}
	return keys
}

func (sh *shard) erase(key string) {
	for c := sh.counters[key]; c != nil && c.reservations != nil; {
		sh.remove(c.reservations)
	}
	delete(sh.counters, key)
	delete(sh.records.byKey, key)
}
