package memstore

// This file is version 1 of what a journal holds.
//
// A counter, and the records of a request's ID, have the key that they have in Redis. One more
// key, headerKey, is in every write. Each value is one group:
//
//	number    a signed varint, as encoding/binary writes it; a boolean is 0 or 1
//	text      its length as a number, and its bytes
//	group     its length in bytes as a number, and its fields
//	list      the number of its items, and a group for each; so are a mapping and an optional value
//
// The functions below list the fields of each group in order. A field that is missing from
// the end of a group is zero, so add a field at the end, and never move or remove one. A reader
// takes more fields than it knows, or an unknown kind, for a later version.
//
// A time.Duration is in nanoseconds on the journal's clock, which is 0 when the journal is new.
// Other times are in Unix milliseconds.

import (
	"reflect"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

const (
	formatVersion = 1

	// headerKey, and the version at the start of its value, must stay the same in later versions.
	headerKey = "rc:header"
)

// header is what the whole store had reached at a write.
type header struct {
	version  int
	now      time.Duration
	wallNano int64 // the same moment in Unix nanoseconds
	lastID   uint64
	serial   int64
}

func (c *coder) header(h *header) {
	if number(c, &h.version); h.version > formatVersion {
		c.fail(errLater)
	}
	number(c, &h.now)
	number(c, &h.wallNano)
	number(c, &h.lastID)
	number(c, &h.serial)
}

// counter leaves the reservations that it reads for the caller to link.
func (c *coder) counter(v *counter, reservations *[]reservation) {
	c.kindName(&v.kind)
	c.group(func() { c.kind(v.kind) })
	number(c, &v.expires)
	number(c, &v.bound)
	number(c, &v.settled)
	number(c, &v.freed)
	number(c, &v.overlap)
	number(c, &v.doubled)
	number(c, &v.count)
	number(c, &v.due)
	number(c, &v.serial)
	c.group(func() { c.recount(&v.last) })
	optional(c, &v.lock, c.lock)
	optional(c, &v.lingering, c.lingering)
	list(c, reservations, c.reservation)
}

func (c *coder) kind(k kind) {
	switch k := k.(type) {
	case *window:
		number(c, &k.resets)
		number(c, &k.epoch)
	case *sliding:
		number(c, &k.epoch)
		list(c, &k.buckets, func(b *bucket) {
			number(c, &b.leaves)
			number(c, &b.amount)
		})
	case *tokenBucket:
		c.tokenBucket(k)
	case *budget:
		c.budget(k)
	}
}

func (c *coder) tokenBucket(b *tokenBucket) {
	number(c, &b.saved.at)
	number(c, &b.saved.missing)
	number(c, &b.saved.part)
	number(c, &b.saved.rate)
	number(c, &b.epoch)
	list(c, &b.lows, func(l *low) {
		number(c, &l.at)
		number(c, &l.missing)
	})
}

func (c *coder) budget(b *budget) {
	number(c, &b.period.Start)
	number(c, &b.period.End)
	number(c, &b.firstEnd)
	number(c, &b.nextEnd)
	number(c, &b.missed)
	number(c, &b.found)
	number(c, &b.peakMax)
	number(c, &b.peak)
	mapping(c, &b.charged, func(id *uint64, p *progress) {
		number(c, id)
		c.progress(p)
	})
	list(c, (*[]rise)(&b.rises), func(r *rise) {
		number(c, &r.at)
		number(c, &r.found)
	})
	number(c, &b.refunds.owed)
	number(c, &b.resets)
	optional(c, &b.credits, c.credits)
	number(c, &b.refunds.given)
	number(c, &b.refunds.doubted)
	number(c, &b.refunds.recountsDue)
}

func (c *coder) credits(cr *credits) {
	number(c, &cr.credit)
	number(c, &cr.until)
	text(c, &cr.log.Ledger)
	boolean(c, &cr.log.Started)
	number(c, &cr.log.UsedThen)
	list(c, &cr.log.Changes, c.charge)
	list(c, &cr.boundaries, func(at *int64) { number(c, at) })
	list(c, &cr.unread, c.charge)
}

func (c *coder) charge(charge *store.Charge) {
	number(c, &charge.At)
	number(c, &charge.Amount)
}

func (c *coder) recount(r *recount) {
	number(c, &r.serial)
	number(c, &r.began)
	number(c, &r.base.Max)
	text(c, &r.base.Plans)
	number(c, &r.max)
	boolean(c, &r.due)
}

func (c *coder) lock(l *lock) {
	number(c, &l.began)
	number(c, &l.deadline)
	number(c, &l.settled)
	number(c, &l.freed)
	number(c, &l.overlap)
}

func (c *coder) lingering(l *lingering) {
	number(c, &l.amount)
	number(c, &l.ends)
}

func (c *coder) reservation(r *reservation) {
	number(c, &r.id)
	number(c, &r.amount)
	number(c, &r.deadline)
	optional(c, &r.progress, c.progress)
}

func (c *coder) progress(p *progress) {
	number(c, &p.used)
	number(c, &p.at)
	number(c, &p.found)
}

// records are those of one ID.
func (c *coder) records(records *[]record) {
	list(c, records, func(r *record) {
		text(c, &r.names)
		number(c, &r.ends)
		text(c, &r.Version)
		text(c, &r.Body)
		number(c, &r.Written)
		number(c, &r.WallTime)
		list(c, &r.Stamps, c.stamp)
	})
}

func (c *coder) stamp(s *store.Stamp) {
	c.group(func() { c.ticket(&s.Ticket) })
	number(c, &s.Reset)
}

func (c *coder) ticket(t *store.Ticket) {
	number(c, &t.ID)
	boolean(c, &t.Leased)
	boolean(c, &t.Charged)
	number(c, &t.Epoch)
	number(c, &t.At)
	number(c, &t.Found)
}

var kindNames, kindsByName = func() (map[reflect.Type]string, map[string]func() kind) {
	names, byName := make(map[reflect.Type]string), make(map[string]func() kind)
	for k, create := range newKind {
		names[reflect.TypeOf(create())], byName[k.Name] = k.Name, create
	}
	return names, byName
}()

// kindName is the text of [store.Kind.Name].
func (c *coder) kindName(k *kind) {
	name := kindNames[reflect.TypeOf(*k)]
	if text(c, &name); !c.reading {
		return
	}
	if create := kindsByName[name]; create != nil {
		*k = create()
	} else {
		c.fail(errLater)
	}
}

// encode returns a value that is one group.
func encode(fields func(*coder)) []byte {
	c := coder{data: make([]byte, 0, 96)}
	c.group(func() { fields(&c) })
	return c.data
}

func decode(value []byte, fields func(*coder)) error {
	if len(value) < 2 { // No value is an empty group.
		return errDamaged
	}
	c := coder{data: value, reading: true}
	if c.group(func() { fields(&c) }); len(c.data) > 0 {
		c.fail(errDamaged)
	}
	return c.err
}
