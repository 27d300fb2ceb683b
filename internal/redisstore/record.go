package redisstore

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/rediscaps/rediscaps/internal/store"
)

// guard is the argument that lua/record.lua describes.
func guard(r *store.Record) string {
	keep := strconv.FormatInt(r.Keep.Milliseconds(), 10)
	return r.Expect + " " + cmp.Or(r.Version, store.NoRecord) + " " + keep + " " + cmp.Or(r.Names, ",") + " " + r.Owners + " " + r.Body
}

// readGuard reads a script's answer to the op's record, and reports whether its step has gone on.
func (o *op) readGuard(reply *reply) bool {
	text, stopped := reply.text()
	if stopped {
		o.Record.Found, o.err = parseRecord(text)
	}
	return !stopped
}

// parseRecord reads the key's time, and any line after it.
func parseRecord(text string) (*store.StoredRecord, error) {
	var bad error
	number := func(digits string) int64 {
		n, err := strconv.ParseInt(digits, 10, 64)
		bad = cmp.Or(bad, err)
		return n
	}
	milliseconds := func(digits string) time.Duration { return time.Duration(number(digits)) * time.Millisecond }

	words := strings.SplitN(text, " ", 8) // now, names, ends, version, written, wall, stamps, body
	r := &store.StoredRecord{Version: store.NoRecord, Now: milliseconds(words[0])}
	if len(words) < 8 {
		if len(words) > 2 {
			return nil, fmt.Errorf("an ID's record is cut short: %q", text)
		}
		return r, bad
	}
	r.Version, r.Written, r.WallTime, r.Body = words[3], milliseconds(words[4]), number(words[5]), words[7]
	for stamp := range strings.SplitSeq(strings.TrimSuffix(strings.TrimPrefix(words[6], ";"), ";"), ";") {
		var s store.Stamp
		switch values := strings.FieldsFunc(stamp, func(c rune) bool { return c == ',' || c == ':' }); len(values) {
		case 3:
			s = store.Stamp{Ticket: store.Ticket{Charged: true, Epoch: number(values[0]), At: milliseconds(values[1])}, Reset: number(values[2])}
		case 4: // "r", the id, the seat, found
			id, err := strconv.ParseUint(values[1], 32, 64)
			s.Ticket, bad = store.Ticket{Leased: true, ID: id, Seat: values[2][0], Found: number(values[3])}, cmp.Or(bad, err)
		}
		r.Stamps = append(r.Stamps, s)
	}
	if bad != nil {
		return nil, fmt.Errorf("an ID's record is garbled: %w", bad)
	}
	return r, nil
}
