package memstore

import (
	"slices"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// record is one limiter's record of a request's ID, as in lua/record.lua.
type record struct {
	store.StoredRecord
	names string
	ends  time.Duration
}

// records are a shard's, by key.
type records struct {
	byKey map[string][]record

	// due lists the keys by the minute in which they may expire, so that cleaning looks at no others.
	due map[time.Duration][]string
}

// own returns the place of the caller's record among a key's, or -1.
func (st step) own(r *store.Record) int {
	return slices.IndexFunc(st.records.byKey[r.Key], func(stored record) bool {
		for name := range strings.SplitSeq(strings.Trim(stored.names, ","), ",") {
			if stored.ends > st.now && strings.Contains(r.Owners, ","+name+",") {
				return true
			}
		}
		return false
	})
}

// passes reports whether a step with the given record, which may be nil, may run.
func (st step) passes(r *store.Record) bool {
	if r == nil {
		return true
	}
	found := store.StoredRecord{Version: store.NoRecord}
	if i := st.own(r); i >= 0 {
		found = st.records.byKey[r.Key][i].StoredRecord
	}
	if r.Found, found.Now = nil, st.now; found.Version != r.Expect {
		r.Found = new(found)
	}
	return r.Found == nil
}

func (st step) saveRecord(r *store.Record, stamps []store.Stamp) {
	saved := record{names: r.Names, ends: st.now + r.Keep, StoredRecord: store.StoredRecord{
		Version: r.Version, Body: r.Body, Written: st.now, WallTime: st.wallTime(), Stamps: stamps,
	}}
	st.putRecord(r.Key, st.own(r), saved)
}

// putRecord replaces the key's record at a place, or with -1 adds one.
func (st step) putRecord(key string, place int, saved record) {
	if st.records.byKey == nil {
		st.records = records{byKey: make(map[string][]record), due: make(map[time.Duration][]string)}
		st.startCleaning()
	}
	if place >= 0 {
		st.records.byKey[key][place] = saved
	} else {
		st.records.byKey[key] = append(st.records.byKey[key], saved)
	}
	minute := saved.ends.Truncate(cleanEvery) + cleanEvery
	st.records.due[minute] = append(st.records.due[minute], key)
}

// clean drops the records that have expired.
func (rs *records) clean(now time.Duration) {
	for minute, due := range rs.due {
		if minute > now {
			continue
		}
		for _, key := range due {
			if rs.byKey[key] = slices.DeleteFunc(rs.byKey[key], func(r record) bool { return r.ends <= now }); len(rs.byKey[key]) == 0 {
				delete(rs.byKey, key)
			}
		}
		delete(rs.due, minute)
	}
	if len(rs.byKey) == 0 {
		*rs = records{} // A map never shrinks.
	}
}

// stampOf returns the stamp for a ticket on the counter.
func stampOf(c *counter, ticket store.Ticket) store.Stamp {
	if b, ok := c.kind.(*budget); ok {
		return store.Stamp{Ticket: ticket, Reset: b.resets}
	}
	return store.Stamp{Ticket: ticket}
}
