package rediscaps

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/internal/cache"
)

// Codec turns a [HashStore]'s values into bytes and back. Marshal is given a
// value of the store's type, and Unmarshal a pointer to one, which for a
// HashStore[*T] is a **T. Both must be safe for concurrent use.
type Codec interface {
	Marshal(value any) ([]byte, error)
	Unmarshal(data []byte, into any) error
}

type jsonCodec struct{}

func (jsonCodec) Marshal(value any) ([]byte, error)     { return json.Marshal(value) }
func (jsonCodec) Unmarshal(data []byte, into any) error { return json.Unmarshal(data, into) }

func (s *HashStore[T]) encode(value T) cache.Result {
	var subject any = value
	if _, isDefault := s.cfg.Codec.(jsonCodec); isDefault {
		// encoding/json skips pointer methods on a value that has no address.
		subject = &value
	}
	data, err := s.cfg.Codec.Marshal(subject)
	if err != nil {
		return cache.Result{Err: configErrorf("store %q cannot encode a %T: %w", s.cfg.Name, value, err)}
	}
	return cache.Result{Body: string(data)}
}

func (s *HashStore[T]) decode(id, body string) (value T, err error) {
	err = s.unmarshal(id, []byte(body), &value)
	return value, err
}

// unmarshal leaves the zero value after an error.
func (s *HashStore[T]) unmarshal(id string, data []byte, into *T) error {
	if err := s.cfg.Codec.Unmarshal(data, into); err != nil {
		var zero T
		*into = zero
		return fmt.Errorf("%w: id %q in store %q, as a %T: %w", ErrDecode, id, s.cfg.Name, zero, err)
	}
	return nil
}

// decodedPage collects the values of many ids. It allocates for several at once,
// and reuses nothing, since a Codec may keep the memory that it is given.
type decodedPage[T any] struct {
	store  *HashStore[T]
	ids    []string
	values map[string]T

	targets []T    // one for each id
	spare   []byte // empty, with room for the next bodies
}

const decodeBufferSize = 2048

func (s *HashStore[T]) newPage(ids []string) *decodedPage[T] {
	return &decodedPage[T]{store: s, ids: ids, values: make(map[string]T, len(ids)), targets: make([]T, len(ids))}
}

// add decodes the result for the i-th id, unless it is "not found".
func (p *decodedPage[T]) add(i int, r cache.Result) error {
	if r.Err != nil {
		return nil //nolint:nilerr // an id that is not found is left out
	}
	if cap(p.spare) <= len(r.Body) {
		p.spare = make([]byte, 0, max(decodeBufferSize, len(r.Body)))
	}
	data := append(p.spare, r.Body...) //nolint:gocritic // it takes the start of spare
	p.spare = data[len(data):]
	if err := p.store.unmarshal(p.ids[i], slices.Clip(data), &p.targets[i]); err != nil {
		return err
	}
	p.values[p.ids[i]] = p.targets[i]
	return nil
}
