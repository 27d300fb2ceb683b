package memstore

import (
	"slices"

	"github.com/rediscaps/rediscaps/internal/keys"
)

// image returns the value of a key, or nil if the shard has none.
func (sh *shard) image(key string) []byte {
	if records := sh.records.byKey[key]; records != nil {
		return encode(func(c *coder) { c.records(&records) })
	}
	v := sh.counters[key]
	if v == nil {
		return nil
	}
	var reservations []reservation
	for r := v.reservations; r != nil; r = r.next {
		reservations = append(reservations, *r)
	}
	return encode(func(c *coder) { c.counter(v, &reservations) })
}

// restore makes a key hold what an image does. It reports false, and the key holds nothing,
// if that is nil or has expired.
func (st step) restore(key string, kind keys.Kind, image []byte) (live bool, err error) {
	st.erase(key)
	switch {
	case image == nil:
		return false, nil
	case kind == keys.ID:
		return st.restoreRecords(key, image)
	}
	v := new(counter)
	var reservations []reservation
	if err := decode(image, func(c *coder) { c.counter(v, &reservations) }); err != nil || !v.exists(st.now) {
		return false, err
	}
	if st.stored == nil && reservations != nil {
		st.stored = make(map[uint64]*reservation)
	}
	for _, stored := range slices.Backward(reservations) {
		r := new(stored)
		if r.shard, r.counter, r.next = st.shard, v, v.reservations; r.next != nil {
			r.next.prev = r
		}
		v.reservations, st.stored[r.id] = r, r
	}
	if st.counters == nil {
		st.counters = make(map[string]*counter)
		st.startCleaning()
	}
	st.counters[key] = v
	st.largest = max(st.largest, len(st.counters))
	return true, nil
}

func (st step) restoreRecords(key string, image []byte) (live bool, err error) {
	var stored []record
	if err := decode(image, func(c *coder) { c.records(&stored) }); err != nil {
		return false, err
	}
	for _, r := range stored {
		if r.ends > st.now {
			st.putRecord(key, -1, r)
			live = true
		}
	}
	return live, nil
}
