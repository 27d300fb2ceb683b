package memstore

import (
	"cmp"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
)

var (
	errDamaged = errors.New("it is damaged")
	errLater   = errors.New("it was written by a later version of rediscaps")
)

// coder writes values or reads them, so that one list of fields serves for both.
// format.go describes the encoding.
type coder struct {
	data    []byte // what has been written, or what is left to read of the innermost group
	reading bool
	err     error
}

func (c *coder) fail(err error) { c.err, c.data = cmp.Or(c.err, err), nil }

func number[T ~int | ~int64 | ~uint64 | ~uint8](c *coder, n *T) {
	if !c.reading {
		c.data = binary.AppendVarint(c.data, int64(*n))
		return
	}
	value, size := binary.Varint(c.data)
	if size <= 0 && len(c.data) > 0 {
		c.fail(errDamaged)
		return
	}
	*n, c.data = T(value), c.data[size:]
}

// length is the number of bytes or groups that follow.
func (c *coder) length(n int) int {
	if number(c, &n); c.reading && (n < 0 || n > len(c.data)) {
		c.fail(errDamaged)
		return 0
	}
	return n
}

func boolean(c *coder, b *bool) {
	var n int
	if *b {
		n = 1
	}
	if number(c, &n); c.reading {
		*b = n != 0
	}
}

func text(c *coder, s *string) {
	if n := c.length(len(*s)); c.reading {
		*s, c.data = string(c.data[:n]), c.data[n:]
	} else {
		c.data = append(c.data, *s...)
	}
}

// group puts the fields' length before them, so that a later version can add to them.
func (c *coder) group(fields func()) {
	if !c.reading {
		start := len(c.data)
		fields()
		var size [binary.MaxVarintLen64]byte
		c.data = slices.Insert(c.data, start, binary.AppendVarint(size[:0], int64(len(c.data)-start))...)
		return
	}
	n := c.length(0)
	rest := c.data[n:]
	c.data = c.data[:n]
	if fields(); len(c.data) > 0 {
		c.fail(errLater)
	}
	c.data = rest
}

func list[T any](c *coder, items *[]T, fields func(*T)) {
	if n := c.length(len(*items)); c.reading && n > 0 {
		*items = make([]T, n)
	}
	for i := range *items {
		c.group(func() { fields(&(*items)[i]) })
	}
}

// optional is a list of at most one.
func optional[T any](c *coder, item **T, fields func(*T)) {
	present := *item != nil
	if boolean(c, &present); present && c.reading {
		*item = new(T)
	}
	if present {
		c.group(func() { fields(*item) })
	}
}

// mapping is a list in the order of the keys. fields must code the key too.
func mapping[K cmp.Ordered, V any](c *coder, m *map[K]V, fields func(*K, *V)) {
	n := c.length(len(*m))
	if n == 0 {
		return
	}
	keys := make([]K, n)
	if c.reading {
		*m = make(map[K]V, n)
	} else {
		keys = slices.Sorted(maps.Keys(*m))
	}
	for _, key := range keys {
		var value V
		if !c.reading {
			value = (*m)[key]
		}
		if c.group(func() { fields(&key, &value) }); c.reading {
			(*m)[key] = value
		}
	}
}
