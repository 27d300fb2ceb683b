package rediscaps

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/rediscaps/rediscaps/internal/cache"
	"github.com/rediscaps/rediscaps/internal/codec"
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

func (cfg *HashConfig) usesJSON() bool {
	_, isDefault := cfg.Codec.(jsonCodec)
	return isDefault
}

func (s *HashStore[T]) encode(value T) cache.Result {
	var subject any = value
	if s.cfg.usesJSON() {
		// encoding/json skips pointer methods on a value that has no address.
		subject = &value
	}
	refusal := func(cause error) error {
		return configErrorf("store %q cannot encode a %T: %w", s.cfg.Name, value, cause)
	}
	data, err := s.cfg.Codec.Marshal(subject)
	if err != nil {
		return cache.Result{Err: refusal(err)}
	}
	if s.cfg.usesJSON() {
		if err := codec.CheckJSON(subject, data); err != nil {
			return cache.Result{Lossy: &cache.Lossy{Value: value, Cause: refusal(err)}}
		}
	}
	return cache.Result{Body: string(data), Shape: s.shape.Text()}
}

// decoder fills in a zero value from a result, whose body is data. It leaves the
// zero value after an error.
type decoder[T any] func(id string, r cache.Result, data []byte, into *T) error

// decode is the decoder for callers who have no loader.
func (s *HashStore[T]) decode(id string, _ cache.Result, data []byte, into *T) error {
	if err := s.cfg.Codec.Unmarshal(data, into); err != nil {
		var zero T
		*into = zero
		return fmt.Errorf("%w: id %q in store %q, as a %T: %w", ErrDecode, id, s.cfg.Name, zero, err)
	}
	return nil
}

var errFewerFields = errors.New("rediscaps: the cached entry was written from a type that lacks a field of this one")

// decodeWhole is the decoder for callers who can load what an entry lacks.
func (s *HashStore[T]) decodeWhole(id string, r cache.Result, data []byte, into *T) error {
	if r.Lossy != nil {
		*into, _ = r.Lossy.Value.(T)
		return nil
	}
	if r.Shape != "" && !s.shape.Within(r.Shape) {
		return errFewerFields
	}
	if err := s.decode(id, r, data, into); err != nil {
		return err
	}
	// If an entry does not list its writer's fields, only its JSON can tell.
	if r.Shape == "" && s.shape.Text() != "" && s.cfg.usesJSON() && codec.LacksJSONField(into, data) {
		*into = *new(T)
		return errFewerFields
	}
	return nil
}

func decodeOne[T any](id string, r cache.Result, decode decoder[T]) (value T, err error) {
	err = decode(id, r, []byte(r.Body), &value)
	return value, err
}

// decodedPage collects the values of many ids. It allocates for several at once,
// and reuses nothing, since a Codec may keep the memory that it is given.
type decodedPage[T any] struct {
	decode decoder[T]
	ids    []string
	values map[string]T

	targets []T    // one for each id
	spare   []byte // empty, with room for the next bodies
}

const decodeBufferSize = 2048

func newPage[T any](ids []string, decode decoder[T]) *decodedPage[T] {
	return &decodedPage[T]{decode: decode, ids: ids, values: make(map[string]T, len(ids)), targets: make([]T, len(ids))}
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
	if err := p.decode(p.ids[i], r, slices.Clip(data), &p.targets[i]); err != nil {
		return err
	}
	p.values[p.ids[i]] = p.targets[i]
	return nil
}
