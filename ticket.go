package rediscaps

import (
	"math/rand/v2"
	"strconv"
)

// seats name the requests of a group, as in lua/reserve.lua. With no more than
// these, a field stays under the 64 bytes that Redis stores compactly.
const seats = "abcdefghijklmnopqrstuvwxyzABCDEF"

// ticket says where a reservation is on its counters: a seat in the field of the
// group that it was granted with.
type ticket struct {
	group uint64
	seat  byte
	alone bool // its group had no other request
}

func newGroupID() uint64 {
	return rand.Uint64() //nolint:gosec // it must be unique, not secret
}

// appendField adds the name of the group's field.
func (t ticket) appendField(text []byte) []byte {
	return strconv.AppendUint(append(text, "r:"...), t.group, 32)
}

func (t ticket) appendJSON(text []byte) []byte {
	return append(t.appendField(append(text, '"')), '"', ',')
}

func (t ticket) args() []any { return []any{t.appendField(nil), []byte{t.seat}} }
