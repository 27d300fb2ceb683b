package limits

import "github.com/rediscaps/rediscaps/server/internal/rls"

// Input is what expressions see of one request. It is not safe for concurrent use.
type Input struct {
	Descriptors []*rls.Descriptor

	maps []map[string]string // made when CEL first needs them
}

func (in *Input) forCEL() []map[string]string {
	if in.maps == nil {
		in.maps = make([]map[string]string, len(in.Descriptors))
		for i, descriptor := range in.Descriptors {
			in.maps[i] = make(map[string]string, len(descriptor.GetEntries()))
			for _, entry := range descriptor.GetEntries() {
				in.maps[i][entry.GetKey()] = entry.GetValue()
			}
		}
	}
	return in.maps
}

// lookup is descriptors[index][key].
type lookup struct {
	index int
	key   string
}

// merged is the index for Limitador 1's keys, which may be in any descriptor. The last wins.
const merged = -1

func (l *lookup) in(in *Input) (value string, ok bool) {
	if l.index >= len(in.Descriptors) {
		return "", false
	} else if l.index != merged {
		return rls.Value(in.Descriptors[l.index], l.key)
	}
	for i := len(in.Descriptors) - 1; i >= 0 && !ok; i-- {
		value, ok = rls.Value(in.Descriptors[i], l.key)
	}
	return value, ok
}

// comparison is a lookup with == or != and a literal. Without the key, both are false.
type comparison struct {
	lookup
	equal bool
	value string
}

func (c *comparison) holds(in *Input) bool {
	value, ok := c.in(in)
	return ok && (value == c.value) == c.equal
}
